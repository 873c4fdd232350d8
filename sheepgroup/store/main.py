"""The storage node's process: open the disk, listen, attach, and serve until the daemon stops."""

import asyncio
import gc
import logging
import signal
import sys
from contextlib import AsyncExitStack, aclosing
from pathlib import Path
from typing import Any

import msgspec

from sheepgroup.client import AsyncAttachment, AsyncClient
from sheepgroup.errors import SheepgroupError, Unavailable, WrongState
from sheepgroup.logs import follow_log_styles, log_as, set_log_style, start_logging
from sheepgroup.rpc import group_pb2 as group
from sheepgroup.rpc.address import join_address
from sheepgroup.rpc.server import allow_many_clients, make_server, stop_server
from sheepgroup.rpc.store_pb2_grpc import add_StorePeerServicer_to_server, add_StoreServicer_to_server
from sheepgroup.store.disk import DISK_ERRORS, Disk, cause_of
from sheepgroup.store.messages import Refused
from sheepgroup.store.node import StorageNode
from sheepgroup.store.service import PeerService, StoreService
from sheepgroup.store.startup import StartupSettings

log = logging.getLogger(__name__)


def main(folder: Path) -> int:
    if not (line := sys.stdin.readline()):
        return 0  # The daemon could not start, and has said why.
    startup = msgspec.json.decode(line, type=StartupSettings)
    start_logging("store")
    set_log_style(startup.log_format, startup.log_level)
    follow_log_styles(sys.stdin)
    # Requests make many short-lived objects and no cycles.
    gc.freeze()
    gc.set_threshold(20_000)
    gc.enable()
    allow_many_clients()
    try:
        asyncio.new_event_loop().run_until_complete(_serve(folder, startup))
    except SheepgroupError as error:
        log.error("%s", error)
        return error.exit_status
    except asyncio.CancelledError, KeyboardInterrupt:
        pass
    return 0


async def _serve(folder: Path, startup: StartupSettings) -> None:
    stopped = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stopped.set)
    async with AsyncExitStack() as stack:
        disk = Disk(folder, startup.options)
        stack.callback(disk.close)
        daemon = await stack.enter_async_context(
            AsyncClient(startup.node, startup.credentials, keepalive=False)
        )
        server, port = make_server(startup.listen, daemon.credentials)
        node = StorageNode(disk, daemon, startup.options)
        from_term = await _start(node, daemon)
        add_StoreServicer_to_server(StoreService(node), server)  # type: ignore[arg-type]
        add_StorePeerServicer_to_server(PeerService(node), server)  # type: ignore[arg-type]
        await server.start()
        stack.push_async_callback(stop_server, server, 0)
        stack.push_async_callback(node.close)
        attachment = await stack.enter_async_context(
            daemon.attach(
                join_address(startup.advertise, port), node.report, reports_data=True, forecast=node.forecast
            )
        )
        log_as(f"{attachment.name} store")
        await _run(node, attachment, from_term, stopped)


async def _start(node: StorageNode, daemon: AsyncClient) -> int:
    """Checks the store against the node beside it, and returns the term from which to read the epochs."""
    info, disk, superblock = await daemon.info(), node.disk, node.disk.index.superblock
    if superblock.node and superblock.node != info.node.id:
        raise WrongState(
            f"The store in {disk.folder} belongs to the node {superblock.node}, not to {info.node.name}. "
            "Put it back beside that node's files, or move it away."
        )
    async with aclosing(daemon.watch()) as events:
        state = group.State()
        async for event in events:
            if event.HasField("state"):
                state = event.state
                break
    try:
        from_term = node.core.start(info.node.id, state.term)
    except (*DISK_ERRORS, Refused) as error:
        raise SheepgroupError(f"Cannot open the store in {disk.folder}: {cause_of(error)}.") from None
    checked = disk.index.superblock
    if checked.lost_through > superblock.lost_through:
        how = "an old copy" if superblock.node else "empty"
        log.warning("The store in %s is %s, so it vouches for no earlier data.", disk.folder, how)
    elif checked.missed != superblock.missed:
        log.warning("The store in %s is back, after the node ran without it.", disk.folder)
    elif superblock.node and checked.copied != superblock.copied:
        log.warning("The store in %s was copied or restored; it waits to meet the other copies.", disk.folder)
    elif checked.interrupted != superblock.interrupted:
        log.info("The store in %s did not stop cleanly; it waits to meet the other copies.", disk.folder)
    return from_term


async def _run(
    node: StorageNode, attachment: AsyncAttachment, from_term: int, stopped: asyncio.Event
) -> None:
    node.begin(attachment)
    following, ended = asyncio.create_task(node.follow(from_term)), asyncio.create_task(attachment.ended())
    tasks = (following, ended, asyncio.create_task(stopped.wait()))
    endings: list[asyncio.Future[Any]] = [*tasks, node.failure]
    await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
    errors = [error for task in tasks if task.done() and (error := task.exception())]
    for task in tasks:
        task.cancel()
    node.serving.clear()
    if errors:
        # No clean stop is marked: without its daemon, the node cannot know whether it had been dropped.
        node.fail(errors[0])
        if isinstance(errors[0], Unavailable):
            raise Unavailable(f"The storage node stops, because its group daemon is gone. {errors[0]}")
    if node.failure.done():
        failure = node.failure.result()
        await attachment.fail(str(failure) or type(failure).__name__)
        raise (
            SheepgroupError(f"The storage node stops: {failure}.")
            if isinstance(failure, SheepgroupError)
            else failure
        )
    node.core.stop()
