"""Tries this node's disk, and other nodes' storage ports, when the group layer asks."""

import asyncio
import os
import tempfile
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from sheepgroup.daemon.probes import probe
from sheepgroup.group.records import NodeId
from sheepgroup.group.self_check import ANSWER_WITHIN_S
from sheepgroup.rpc.diagnostics_pb2 import Probe, Target

_DIAL_S = 0.8 * ANSWER_WITHIN_S


def probe_disk(folder: Path, done: Callable[[], object]) -> None:
    """Writes and syncs one byte, and then calls `done` in the event loop."""
    loop = asyncio.get_running_loop()

    def sync_a_byte() -> None:
        # Only the time matters. A disk that is full or fails is reported by those that need it.
        with suppress(OSError), tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(b"\0")
            os.fdatasync(file.fileno())
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(done)

    # Not a pool's thread: a sync that hangs must hold up neither other work nor the daemon's exit.
    threading.Thread(target=sync_a_byte, name="disk probe", daemon=True).start()


async def find_unreached(addresses: Mapping[NodeId, str]) -> list[NodeId]:
    """The nodes whose addresses take no TCP connection."""
    reached = await asyncio.gather(*map(_takes_connection, addresses.values()))
    return [node for node, took in zip(addresses, reached, strict=True) if not took]


async def _takes_connection(address: str) -> bool:
    with suppress(TimeoutError):
        return (
            await asyncio.wait_for(probe(Target(address=address), b""), _DIAL_S)
        ).outcome == Probe.OUTCOME_OPEN
    return False
