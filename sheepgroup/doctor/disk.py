"""Reads the node's directory and measures its disk. It takes no lock, and leaves no file."""

import asyncio
import os
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

from sheepgroup.daemon.translate import node_message
from sheepgroup.disk.directory import explain_os_errors, is_blank, read_identity, read_log
from sheepgroup.doctor.observations import Disk
from sheepgroup.errors import TimedOut
from sheepgroup.rpc.diagnostics_pb2 import Description
from sheepgroup.rpc.group_pb2 import Node
from sheepgroup.store.space import FreeSpace

DISK_S = 5.0
_SYNCS = 5
_SYNCING_S = 1.0


async def read_directory(folder: Path) -> Description:
    """The node and the members of its last epoch. Both are empty for a new node."""

    def read() -> Description:
        if not os.path.lexists(folder) or is_blank(folder):
            return Description()
        identity, log = read_identity(folder), read_log(folder)
        members = [*map(node_message, log.entry(log.last_term).record.members)] if log.last_term else []
        new = Node(id=identity.id, name=identity.first_name)
        return Description(node=next((node for node in members if node.id == new.id), new), members=members)

    return await _unless_stuck(folder, read)


async def measure_disk(folder: Path, reserve_bytes: int | None) -> Disk:
    def measure() -> Disk:
        nearest = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
        space = FreeSpace(nearest, reserve_bytes)
        try:
            times_s, error = _time_syncs(nearest), ""
        except OSError as failure:
            times_s, error = (), str(failure.strerror)
        return Disk(str(nearest), space.free, space.check(used_bytes=0), times_s, error)

    return await _unless_stuck(folder, measure)


def _time_syncs(folder: Path) -> tuple[float, ...]:
    times_s: list[float] = []
    with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
        while len(times_s) < _SYNCS and sum(times_s) < _SYNCING_S:
            began = time.monotonic()
            file.write(os.urandom(4096))
            os.fdatasync(file.fileno())
            times_s.append(time.monotonic() - began)
    return tuple(times_s)


async def _unless_stuck[T](folder: Path, work: Callable[[], T]) -> T:
    """Runs `work` in a daemon thread, so that the report does not wait for a disk that hangs."""
    result: Future[T] = Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            with explain_os_errors(folder):
                result.set_result(work())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    try:
        return await asyncio.wait_for(asyncio.wrap_future(result), DISK_S)
    except TimeoutError:
        raise TimedOut(f"The disk of {folder} has not answered in {DISK_S:.0f} s.") from None
