"""What a test cluster borrows from its machine: ports, processes and time."""

import os
import random
import signal
import socket
import subprocess
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from sheepgroup.errors import Unavailable

PATIENCE_S = 60.0
"""How long a condition may take. It is long because only a failing test waits it out."""


def wait_until[T](
    condition: Callable[[], T | None], what: str | Callable[[], str] = "", timeout_s: float = PATIENCE_S
) -> T:
    """Polls until `condition` returns something true, and returns that. `Unavailable` counts as not yet."""
    began = time.monotonic()
    while True:
        error = None
        try:
            if value := condition():
                return value
        except Unavailable as unavailable:
            error = unavailable
        waited_s = time.monotonic() - began
        if waited_s > timeout_s:
            wanted = what() if callable(what) else what or "a condition"
            raise AssertionError(f"Waited {timeout_s:g} s in vain for {wanted}") from error
        time.sleep(min(0.2, 0.005 + waited_s / 10))


class Ports:
    """Ports that stay ours, for TCP and UDP, while the node that listens on them is down.

    They lie outside the range from which the kernel serves outgoing connections. An abstract Unix socket
    named after the port keeps other test processes away, and vanishes with its owner.
    """

    def __init__(self) -> None:
        self._claims: list[socket.socket] = []

    def reserve(self) -> int:
        low, high = map(int, Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split())
        candidates = max(range(10_000, low), range(high + 1, 65_536), key=len) or range(10_000, 65_536)
        for port in random.SystemRandom().choices(candidates, k=200):
            claim = socket.socket(socket.AF_UNIX)
            try:
                claim.bind(f"\0sheepgroup-test-port-{port}")
                for kind in (socket.SOCK_STREAM, socket.SOCK_DGRAM):
                    with socket.socket(type=kind) as probe:
                        probe.bind(("", port))
            except OSError:
                claim.close()
            else:
                self._claims.append(claim)
                return port
        raise RuntimeError(f"Found no free port from {candidates[0]} to {candidates[-1]}.")

    def close(self) -> None:
        for claim in self._claims:
            claim.close()


class Processes:
    """Child processes that end with `close`, and also when this process is killed."""

    def __init__(self) -> None:
        # The leader of their process group kills the group when its input closes.
        self._leader = subprocess.Popen(
            ["sh", "-c", "read -r line; kill -KILL 0"], stdin=subprocess.PIPE, process_group=0
        )
        self._children: list[subprocess.Popen[Any]] = []

    def spawn(self, command: Sequence[object], **options: Any) -> subprocess.Popen[Any]:
        options.setdefault("stdin", subprocess.DEVNULL)
        # A `preexec_fn` would make Python really fork, and gRPC's fork handlers may kill the child.
        child = subprocess.Popen(
            list(map(str, command)), process_group=self._leader.pid, preexec_fn=None, **options
        )
        self._children = [*filter(_holds_something, self._children), child]
        return child

    def close(self) -> None:
        kill_all(families(*self._children))
        for child in (*self._children, self._leader):
            with suppress(BrokenPipeError), child:
                pass


def _holds_something(child: subprocess.Popen[Any]) -> bool:
    pipes = (child.stdin, child.stdout, child.stderr)
    return child.poll() is None or any(pipe and not pipe.closed for pipe in pipes)


def families(*processes: subprocess.Popen[Any]) -> list[int]:
    """The ids of the processes that live, and after them those of all their descendants."""
    pids = [process.pid for process in processes if process.poll() is None]
    children = defaultdict(list)
    for entry in filter(str.isdigit, os.listdir("/proc") if pids else ()):
        with suppress(FileNotFoundError, ProcessLookupError):
            children[int(process_stat(int(entry))[1])].append(int(entry))
    for pid in pids:
        pids += children[pid]
    return pids


def process_stat(pid: int) -> list[bytes]:
    """The fields of /proc/PID/stat after the name: the state, the parent and so on."""
    return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()


def is_alive(pid: int) -> bool:
    try:
        stat = process_stat(pid)
    except FileNotFoundError, ProcessLookupError:
        return False
    # A process shows as a zombie as soon as its first thread has ended.
    return stat[0] != b"Z" or int(stat[17]) > 1


def signal_all(pids: Iterable[int], number: signal.Signals) -> None:
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)


def kill_all(pids: Iterable[int]) -> None:
    """Kills processes so that none sees another die, and returns when their files are closed."""
    doomed = list(pids)
    for number in (signal.SIGSTOP, signal.SIGKILL):
        signal_all(doomed, number)
    wait_until(lambda: not any(map(is_alive, doomed)), "killed processes to end")
