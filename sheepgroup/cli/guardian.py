"""The parent of a `lock run` command. It ends the command in time even if `lock run` is killed or paused.

It is run as a script, with the standard library only, so that it starts quickly. Its arguments are a socket
and the command. `lock run` sends orders, and closes the socket to have everything killed.
"""

import ctypes
import os
import select
import signal
import socket
import struct
import subprocess
import sys
import time
from contextlib import suppress

ORDER = struct.Struct("=qdi")
"""The token; the `time.monotonic()` by which the command must be dead; a signal for it, STOP_ALL, or 0."""
STOP_ALL = -1
EXPIRED = b"expired"

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_prctl = ctypes.CDLL(None).prctl


def die_with_parent(number: int = signal.SIGKILL) -> None:
    _prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(number), 0, 0, 0)


def adopt_orphans() -> None:
    """Keeps all descendants below this process, however they detach."""
    _prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), 0, 0, 0)


def signal_descendants(number: int) -> None:
    children: dict[int, list[int]] = {}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError), open(f"/proc/{pid}/stat", "rb") as stat:
            children.setdefault(int(stat.read().rpartition(b")")[2].split()[1]), []).append(int(pid))
    family = children.pop(os.getpid(), [])
    for member in family:
        family += children.pop(member, [])
        with suppress(ProcessLookupError, PermissionError):
            os.kill(member, number)


def kill_descendants() -> None:
    """Returns when none is left."""
    with suppress(ChildProcessError):
        while True:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                signal_descendants(signal.SIGKILL)
                time.sleep(0.002)


def _start(command: list[str], token: int, group: int) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        command,
        env=os.environ | {"SHEEPGROUP_LOCK_TOKEN": str(token)},
        close_fds=False,
        process_group=group,
        preexec_fn=die_with_parent,  # noqa: PLW1509 - this script has no threads, and no gRPC
    )


def _reap(child: int) -> int | None:
    """Collects adopted orphans too, and returns the child's status as a shell gives it, if it has ended."""
    while (ended := os.waitpid(-1, os.WNOHANG))[0]:
        if ended[0] == child:
            status = os.waitstatus_to_exitcode(ended[1])
            return status if status >= 0 else 128 - status
    return None


def _watch(child: int, orders: socket.socket, deadline: float, deaths: int) -> int:
    while (status := _reap(child)) is None:
        ready, _, _ = select.select([orders.fileno(), deaths], [], [], max(0, deadline - time.monotonic()))
        if deaths in ready:
            os.read(deaths, 4096)
        if orders.fileno() in ready:
            if not (order := orders.recv(ORDER.size)):
                return 1
            _, deadline, number = ORDER.unpack(order)
            if number == STOP_ALL:
                signal_descendants(signal.SIGTERM)
            elif number:
                with suppress(PermissionError):
                    os.kill(child, number)
        elif time.monotonic() >= deadline:
            return _expire(orders)
    return status


def _expire(orders: socket.socket) -> int:
    with suppress(OSError):
        orders.send(EXPIRED)
    return 1


def _guard(orders: socket.socket, group: int, command: list[str]) -> int:
    orders.set_inheritable(False)
    adopt_orphans()
    deaths, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    if not (order := orders.recv(ORDER.size)):
        return 1
    token, deadline, _ = ORDER.unpack(order)
    if time.monotonic() >= deadline:
        return _expire(orders)
    try:
        child = _start(command, token, group)
    except OSError as error:
        orders.send(f"Cannot run {command[0]!a:.300}: {error.strerror}.".encode())
        return 127 if isinstance(error, FileNotFoundError) else 126
    try:
        return _watch(child.pid, orders, deadline, deaths)
    finally:
        kill_descendants()


if __name__ == "__main__":
    sys.exit(_guard(socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2]), sys.argv[3:]))
