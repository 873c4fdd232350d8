"""The parent of a `lock run` command. It ends the command in time even if `lock run` is killed or paused.

It is run as a script, with the standard library only, so that it starts quickly. Its arguments are a socket,
the process group for the command (0 for a new one), the ends of a `KillSwitch` that it shares with
`lock run`, and the command. `lock run` sends heartbeats, and closes the socket to have everything killed.

The guardian may fail too. If it is paused, a kernel timer wakes it. If it is killed, its pipes close, which
makes the kernel kill the command's processes.
"""

import ctypes
import fcntl
import os
import resource
import select
import signal
import socket
import struct
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress

HEARTBEAT = struct.Struct("=qdi")
"""The lock's token; the CLOCK_BOOTTIME by which the command must be dead; a signal for it, STOP_ALL, or 0."""
STOP_ALL = -1
EXPIRED = b"expired"

_SCAN_INTERVAL_S = 0.05
_SLEEP_PER_SCAN = 20
"""With very many processes, the guardian sleeps this many times as long as a scan of /proc took."""
_TIMER_ABSTIME = 1
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_prctl = ctypes.CDLL(None).prctl


def die_with_parent(number: int = signal.SIGKILL) -> None:
    _prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(number), 0, 0, 0)


def adopt_orphans() -> None:
    """Keeps all descendants below this process, however they detach."""
    _prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), 0, 0, 0)


class KillSwitch:
    """A pipe whose closing makes the kernel send SIGKILL, so it works even if its owner is killed."""

    def __init__(self, ends: Sequence[int] = ()) -> None:
        self.ends = ends or os.pipe()

    def arm(self, target: int) -> None:
        """The target is as for `kill`: a process, or the negative of a process group."""
        # Only the end that is still open sends the signal, and either may be closed first.
        for end in self.ends:
            fcntl.fcntl(end, fcntl.F_SETOWN, target)
            fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)

    def close(self) -> None:
        """Disarms it, for all processes that share it."""
        for end in self.ends:
            fcntl.fcntl(end, fcntl.F_SETFL, 0)
        for end in self.ends:
            os.close(end)
        self.ends = ()


class _Descendants:
    def __init__(self) -> None:
        self._unrelated = {0}
        """Processes that are known not to be descendants, and so need not be read again."""
        self._switches: dict[int, KillSwitch] = {}

    def find(self) -> dict[int, tuple[int, int]]:
        """Each descendant's pid, with its process group and session."""
        pids = {0, *map(int, filter(str.isdigit, os.listdir("/proc")))}
        self._unrelated &= pids
        children: dict[int, dict[int, tuple[int, int]]] = {}
        for pid in pids - self._unrelated - {os.getpid()}:
            with suppress(OSError), open(f"/proc/{pid}/stat", "rb") as stat:
                parent, group, session = map(int, stat.read().rpartition(b")")[2].split()[1:4])
                children.setdefault(parent, {})[pid] = group, session

        def below(parents: list[int]) -> dict[int, tuple[int, int]]:
            found: dict[int, tuple[int, int]] = {}
            for parent in parents:
                parents += (more := children.pop(parent, {}))
                found |= more
            return found

        self._unrelated.update(below(list(self._unrelated)))
        return below([os.getpid()])

    def arm_switches(self) -> None:
        """Arms a switch for each descendant and each of their groups, which covers later forks too."""
        found, our_session = self.find(), os.getsid(0)
        targets = set(found) | {
            -group
            for group, session in found.values()
            if group in found or session != our_session or -group in self._switches
        }
        for target in self._switches.keys() - targets:
            self._switches.pop(target).close()
        # Groups come first, in case the descriptors run out. Some are kept back to read /proc with.
        room = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 3 - len(self._switches)
        for target in sorted(targets - self._switches.keys())[:room]:
            with suppress(OSError):
                self._switches.setdefault(target, KillSwitch()).arm(target)


class _Alarm:
    """SIGCONT from a kernel timer. It wakes this process if it is stopped, and at the end of a suspend."""

    def __init__(self) -> None:
        self._library, self._timer = ctypes.CDLL("librt.so.1", use_errno=True), ctypes.c_void_p()
        event = struct.pack("Pi", 0, signal.SIGCONT).ljust(64, b"\0")
        if self._library.timer_create(time.CLOCK_BOOTTIME, event, ctypes.byref(self._timer)):
            raise OSError(ctypes.get_errno(), f"no timer: {os.strerror(ctypes.get_errno())}")

    def set(self, when: float) -> None:
        """Fires at `when` and then every 10 ms, in case this process is stopped once more."""
        times = struct.pack("4l", 0, 10**7, *divmod(max(1, int(when * 1e9)), 10**9))
        self._library.timer_settime(self._timer, _TIMER_ABSTIME, times, None)


def _now() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def signal_descendants(number: int) -> set[int]:
    """Returns the pids that this user has no permission to signal."""
    refused = set()
    for pid in _Descendants().find():
        try:
            os.kill(pid, number)
        except PermissionError:
            refused.add(pid)
        except ProcessLookupError:
            pass
    return refused


def kill_descendants() -> None:
    """Returns when none is left."""
    told = False
    with suppress(ChildProcessError):
        while True:
            if os.waitpid(-1, os.WNOHANG)[0]:
                continue
            refused = signal_descendants(signal.SIGKILL)
            if refused and not told:
                told = True
                warning = f"Cannot kill the command's process {min(refused)}, which is another user's."
                with suppress(OSError):
                    os.write(2, f"{warning} It may outlive the lock; end it as that user.\n".encode())
            time.sleep(_SCAN_INTERVAL_S if refused else 0.002)


def _start(command: list[str], token: int, group: int) -> subprocess.Popen[bytes]:
    switch = KillSwitch()  # It stays open for as long as this process lives.

    def prepare() -> None:
        die_with_parent()
        if not group:
            switch.arm(-os.getpid())

    return subprocess.Popen(
        command,
        env=os.environ | {"SHEEPGROUP_LOCK_TOKEN": str(token)},
        close_fds=False,
        process_group=group,
        preexec_fn=prepare,  # noqa: PLW1509 - this script has no threads, and no gRPC
    )


def _reap(child: int) -> int | None:
    """Collects adopted orphans too, and returns the child's status as a shell gives it, if it has ended."""
    while (ended := os.waitpid(-1, os.WNOHANG))[0]:
        if ended[0] == child:
            status = os.waitstatus_to_exitcode(ended[1])
            return status if status >= 0 else 128 - status
    return None


def _watch(child: int, control: socket.socket, deadline: float, alarm: _Alarm, signals: int) -> int:
    descendants = _Descendants()
    while (status := _reap(child)) is None:
        alarm.set(deadline)
        began = time.process_time()
        if _now() < deadline:
            descendants.arm_switches()
        sleep_s = max(_SCAN_INTERVAL_S, _SLEEP_PER_SCAN * (time.process_time() - began))
        ready, _, _ = select.select([control.fileno(), signals], [], [], sleep_s)
        if signals in ready:
            os.read(signals, 4096)
        if control.fileno() in ready:
            if not (heartbeat := control.recv(HEARTBEAT.size)):
                return 1
            _, deadline, number = HEARTBEAT.unpack(heartbeat)
            if number == STOP_ALL:
                signal_descendants(signal.SIGTERM)
            elif number:
                with suppress(PermissionError):
                    os.kill(child, number)
        elif _now() >= deadline:
            return _expire(control)
    return status


def _expire(control: socket.socket) -> int:
    with suppress(OSError):
        control.send(EXPIRED)
    return 1


def _guard(control: socket.socket, group: int, command: list[str]) -> int:
    control.set_inheritable(False)
    adopt_orphans()
    signals, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
    # SIGHUP comes if `lock run` dies while this process is stopped. Survive it, to kill the command.
    for number in (signal.SIGCHLD, signal.SIGCONT, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda *_: None)
    if not (heartbeat := control.recv(HEARTBEAT.size)):
        return 1
    token, deadline, _ = HEARTBEAT.unpack(heartbeat)
    if _now() >= deadline:
        return _expire(control)
    try:
        alarm = _Alarm()
        alarm.set(deadline)
        child = _start(command, token, group)
    except OSError as error:
        control.send(f"Cannot run {command[0]!a:.300}: {error.strerror}.".encode())
        return 127 if isinstance(error, FileNotFoundError) else 126
    try:
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        return _watch(child.pid, control, deadline, alarm, signals)
    finally:
        kill_descendants()


def _main(control: str, group: str, switch_ends: str, *command: str) -> int:
    switch = KillSwitch(list(map(int, switch_ends.split())))
    for end in switch.ends:
        os.set_inheritable(end, False)
    status = _guard(socket.socket(fileno=int(control)), int(group), list(command))
    switch.close()
    return status


if __name__ == "__main__":
    sys.exit(_main(*sys.argv[1:]))
