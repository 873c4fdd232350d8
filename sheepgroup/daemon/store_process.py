"""The storage node that `serve` starts, and that it lives and dies with."""

import asyncio
import json
import os
import signal
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from sheepgroup.daemon.attachment import StorageAttachment
from sheepgroup.daemon.runner import Runner
from sheepgroup.daemon.settings import Configuration
from sheepgroup.disk.directory import STORE_FOLDER
from sheepgroup.errors import SheepgroupError
from sheepgroup.rpc.address import join_address, split_address

EXIT_WAIT_S = 10.0
_LOOPBACKS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


@asynccontextmanager
async def storage_node(
    configuration: Configuration, key_file: Path, runner: Runner, attachment: StorageAttachment
) -> AsyncIterator[Callable[[str, str], None]]:
    """Gives a function that sets its log format and level."""
    settings, member = configuration.settings, runner.node.context.member
    listen_host, _ = split_address(settings.listen)
    host, port = split_address(member.address)
    arguments = {
        "dir": Path(settings.dir) / STORE_FOLDER,
        "node": join_address(_LOOPBACKS.get(listen_host, listen_host), port),
        "listen": settings.store_listen or join_address(listen_host, 0),
        "advertise": host,
        "options": json.dumps(configuration.store_options),
        "log-format": settings.log_format,
        "log-level": settings.log_level,
    }
    environment = {k: v for k, v in os.environ.items() if k not in ("SHEEPGROUP_CERT_DIR", "NOTIFY_SOCKET")}
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", "sheepgroup.store", "--log-styles"),
        *(f"--{flag}={value}" for flag, value in arguments.items()),
        stdin=asyncio.subprocess.PIPE,
        env=environment | {"SHEEPGROUP_KEY_FILE": str(key_file)},
    )

    def set_log_style(log_format: str, level: str) -> None:
        assert process.stdin
        process.stdin.write(f"{log_format} {level}\n".encode())

    watching = asyncio.create_task(_watch(process, runner, attachment))
    try:
        yield set_log_style
    finally:
        watching.cancel()
        with suppress(ProcessLookupError):
            process.terminate()
            try:
                await asyncio.wait_for(process.wait(), EXIT_WAIT_S)
            except TimeoutError:
                process.kill()
                await process.wait()


async def _watch(process: asyncio.subprocess.Process, runner: Runner, attachment: StorageAttachment) -> None:
    status = await process.wait()
    # Ctrl-C reaches both processes, and either may act on it first.
    if runner.node.stopping or (status in (0, -signal.SIGINT, -signal.SIGTERM) and not attachment.failure):
        runner.step(lambda now: runner.node.stop(now, "Its storage node was told to stop."))
        return
    how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"ended with status {status}"
    reason = f"storage failed: {attachment.failure}" if attachment.failure else f"storage node {how}"
    runner.abandon(f"its {reason}", SheepgroupError(f"This node has left the cluster, because its {reason}."))
