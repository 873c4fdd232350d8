"""The storage node that `serve` starts, and that it lives and dies with.

It imports little, so that the process can start while the daemon still imports the rest of itself.
"""

import asyncio
import os
import signal
import subprocess
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Self

import msgspec

from sheepgroup.daemon.settings import Configuration
from sheepgroup.errors import SheepgroupError
from sheepgroup.rpc.credentials import Credentials
from sheepgroup.store.startup import StartupSettings
lazy from sheepgroup.daemon.addresses import Listener
lazy from sheepgroup.daemon.attachment import StorageAttachment
lazy from sheepgroup.daemon.runner import Runner

EXIT_WAIT_S = 10.0
_MALLOC = "glibc.malloc.trim_threshold=16777216:glibc.malloc.mmap_threshold=4194304:glibc.malloc.arena_max=2"
"""Without these, malloc returns each block of a large object to the kernel, and faults it in again."""


class StoreProcess:
    """The child process. It opens no file or port until `running` sends it its settings."""

    def __init__(self, folder: Path) -> None:
        command = [sys.executable, "-P", "-m", "sheepgroup.store", str(folder)]
        environment = {"GLIBC_TUNABLES": _MALLOC, **os.environ}
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0, env=environment)
        self.pid = self._process.pid

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.wait()

    @asynccontextmanager
    async def running(
        self,
        configuration: Configuration,
        listener: Listener,
        daemon_address: str,
        credentials: Credentials,
        runner: Runner,
        attachment: StorageAttachment,
    ) -> AsyncIterator[None]:
        settings = configuration.settings
        startup = StartupSettings(
            node=daemon_address,
            credentials=credentials,
            listen=listener.address,
            advertise=listener.published_host,
            options=configuration.store_options,
            log_format=settings.log_format,
            log_level=settings.log_level,
        )
        self._tell(msgspec.json.encode(startup))
        ended = asyncio.create_task(asyncio.to_thread(self._process.wait))
        watching = asyncio.create_task(_watch(ended, runner, attachment))
        try:
            yield
        finally:
            watching.cancel()
            self._process.terminate()
            await asyncio.wait([ended], timeout=EXIT_WAIT_S)
            self._process.kill()

    def set_log_style(self, log_format: str, level: str) -> None:
        self._tell(f"{log_format} {level}".encode())

    def _tell(self, line: bytes) -> None:
        assert self._process.stdin
        with suppress(BrokenPipeError):  # `_watch` says how it ended.
            self._process.stdin.write(line + b"\n")


async def _watch(ended: asyncio.Task[int], runner: Runner, attachment: StorageAttachment) -> None:
    status = await asyncio.shield(ended)
    # Ctrl-C reaches both processes, and either may act on it first.
    if runner.node.stopping or (status in (0, -signal.SIGINT, -signal.SIGTERM) and not attachment.failure):
        runner.step(lambda now: runner.node.stop(now, "Its storage node was told to stop."))
        return
    how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"ended with status {status}"
    reason = f"storage failed: {attachment.failure}" if attachment.failure else f"storage node {how}"
    runner.abandon(f"its {reason}", SheepgroupError(f"This node has left the cluster, because its {reason}."))
