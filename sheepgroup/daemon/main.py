"""The life of a daemon: take the directory and the port, run until told to stop, and put everything back."""

import asyncio
import gc
import logging
import os
import shlex
import signal
import time
from collections.abc import Callable, Coroutine
from contextlib import AsyncExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from sheepgroup import __version__
from sheepgroup.daemon import systemd
from sheepgroup.daemon.address_checks import loopback_host, wait_for_addresses, watch_address
from sheepgroup.daemon.addresses import Listener
from sheepgroup.daemon.admin_service import AdminService
from sheepgroup.daemon.attachment import StorageAttachment
from sheepgroup.daemon.diagnostics_service import DiagnosticsService
from sheepgroup.daemon.group_service import GroupService
from sheepgroup.daemon.health_monitor import HealthMonitor
from sheepgroup.daemon.reload import Reloader
from sheepgroup.daemon.runner import Runner
from sheepgroup.daemon.services import add_services
from sheepgroup.daemon.settings import Configuration, Settings
from sheepgroup.daemon.store_process import StoreProcess
from sheepgroup.disk.directory import Identity, open_node
from sheepgroup.disk.epoch_log import EpochLog
from sheepgroup.driver import DEFAULT_PATIENCE_S, Driver, DriverSettings
from sheepgroup.errors import SheepgroupError
from sheepgroup.group.context import Context
from sheepgroup.group.locks import lock_lease_s
from sheepgroup.group.node import Node
from sheepgroup.group.records import Member, StorageKind
from sheepgroup.logs import log_as, set_log_style
from sheepgroup.rpc import keys
from sheepgroup.rpc.address import join_address
from sheepgroup.rpc.credentials import Credentials
from sheepgroup.rpc.server import allow_many_clients, make_server, stop_server
lazy from sheepgroup.daemon.metrics import serve_metrics

logger = logging.getLogger(__name__)

STORE_START_S = 10.0
"""For this long the status says "starting"; after it, that the node waits for its storage node."""
LAST_ANSWERS_S = 0.25
"""How long calls may still finish once the node has left."""


async def run_daemon(
    configuration: Configuration, read_again: Callable[[], Configuration], store: StoreProcess | None
) -> None:
    settings = configuration.settings
    set_log_style(settings.log_format, settings.log_level)
    allow_many_clients()
    key_file = Path(settings.key_file) if settings.key_file else keys.key_path()
    async with AsyncExitStack() as stack:
        identity, log = stack.enter_context(open_node(Path(settings.dir), settings.name))
        made_key = keys.ensure_keys(key_file)
        cluster_keys = keys.read_keys(key_file)
        credentials = Credentials.issue(cluster_keys)
        addresses, loopback = await wait_for_addresses(settings), loopback_host()
        server, port = make_server(settings.listen, credentials)
        servers, inner_port = [server], 0
        if store:
            # The storage node gets a server without keepalive, which would cut it off when it is only paused.
            inner_server, inner_port = make_server(join_address(loopback, 0), credentials, keepalive=False)
            servers.append(inner_server)
        runner = _make_runner(
            configuration, identity, log, replace(addresses.daemon, port=port), cluster_keys
        )
        attachment = StorageAttachment(runner, wanted=not settings.no_store)
        monitor = HealthMonitor(runner)
        if settings.metrics:
            serve_metrics(settings.metrics, runner, attachment, monitor)
        admin = AdminService(runner, attachment, monitor, credentials, settings.driver)
        diagnostics = DiagnosticsService.of_daemon(configuration, cluster_keys, runner)
        await add_services(servers, runner, GroupService(runner, attachment), admin, diagnostics)
        log_as(runner.node.context.member.name)
        await runner.driver.open()
        _log_start(runner, settings, key_file if made_key else None)
        # The stack unwinds in reverse: leave the group, end the last calls, then stop the storage node.
        ends_last = await stack.enter_async_context(AsyncExitStack())
        stack.push_async_callback(
            lambda: asyncio.gather(*(stop_server(each, LAST_ANSWERS_S) for each in servers))
        )
        stack.push_async_callback(runner.close)
        for each in servers:
            await each.start()
        reloader = Reloader(runner, configuration, read_again)
        if settings.no_store:
            runner.enter("", StorageKind.NONE)
        elif store and addresses.store:
            runner.starting_until = time.monotonic() + STORE_START_S
            address = join_address(loopback, inner_port)
            await ends_last.enter_async_context(
                store.running(configuration, addresses.store, address, credentials, runner, attachment)
            )
            reloader.log_stylers.append(store.set_log_style)
        await _run(runner, reloader, monitor, addresses.daemon)


async def _run(runner: Runner, reloader: Reloader, monitor: HealthMonitor, listener: Listener) -> None:
    loop, tasks = asyncio.get_running_loop(), set[asyncio.Task[None]]()

    def begin(job: Coroutine[Any, Any, None]) -> None:
        tasks.add(task := loop.create_task(job))
        task.add_done_callback(tasks.discard)

    def on_error(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        if "handle" in context:
            # A callback that raised has left a driver in a state that nobody planned for.
            runner.fail(context["exception"])
        elif not isinstance(context.get("exception"), SheepgroupError):  # An answer whose caller has gone.
            loop.default_exception_handler(context)

    loop.set_exception_handler(on_error)
    for stop in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(stop, runner.step, lambda now: runner.node.stop(now, "It was told to."))
    loop.add_signal_handler(signal.SIGHUP, lambda: begin(reloader.reload()))
    # Exempt the objects made at start-up from garbage collection, whose scan of them would pause the node.
    gc.freeze()
    gc.enable()
    runner.step()
    systemd.notify(READY="1")
    begin(systemd.feed_watchdog())
    begin(watch_address(listener, runner.abandon))
    begin(monitor.watch())
    try:
        await runner.finished
    finally:
        systemd.notify(STOPPING="1")


def _make_runner(
    configuration: Configuration,
    identity: Identity,
    log: EpochLog,
    listener: Listener,
    cluster_keys: tuple[bytes, ...],
) -> Runner:
    settings = configuration.settings
    member = _member(settings, identity, log, listener.published)
    last_members = log.entry(log.last_term).record.members if log.last_term else ()
    timeout_s = settings.timeout or configuration.driver_type.default_timeout_s
    adaptive = settings.timeout is None and timeout_s < DEFAULT_PATIENCE_S
    driver_settings = DriverSettings(
        target=configuration.driver_target,
        name=member.name,
        host=listener.published_host,
        port=listener.port,
        keys=tuple(keys.derive(key, "driver") for key in cluster_keys),
        timeout_s=timeout_s,
        known_peers=tuple(other.address for other in last_members if other.id != identity.id),
        listen_host="" if listener.host == listener.published_host else listener.host,
        options=configuration.driver_options,
        adaptive=adaptive,
    )

    def make_driver(runner: Runner) -> Driver:
        return configuration.driver_type(driver_settings, runner.deliver, runner.fail)

    context = Context(
        member,
        log,
        driver_settings.patience_s,
        random_bytes=os.urandom,
        time_ms=lambda: time.time_ns() // 1_000_000,
        lease_s=lambda: lock_lease_s(runner.driver.timeout_s) if adaptive else runner.driver.lease_s,
        timeout_s=lambda: runner.driver.timeout_s,
        folder=shlex.quote(settings.dir),
        recall=lambda: runner.driver.recall(),
    )
    runner: Runner = Runner(Node(context), log, make_driver)
    return runner


def _member(settings: Settings, identity: Identity, log: EpochLog, address: str) -> Member:
    """What the settings leave open stays as it was in the node's last epoch."""
    was = log.entry(log.served_term).record.member(identity.id) if log.served_term else None
    was = was or Member(identity.id, identity.first_name, "", 1.0, address, "")
    # A witness has weight 0 only because it has no store. Given one, it gets the default weight.
    weight = was.weight if was.stores_data else 1.0
    return Member(
        identity.id,
        settings.name or was.name,
        was.zone if settings.zone is None else settings.zone,
        0.0 if settings.no_store else weight if settings.weight is None else settings.weight,
        address,
        store_address="",
    )


def _log_start(runner: Runner, settings: Settings, new_key_file: Path | None) -> None:
    member = runner.node.context.member
    logger.info(
        "Sheepgroup %s, node %s, at %s, on %s.", __version__, member.id, member.address, settings.driver
    )
    if new_key_file:
        logger.warning("Made the cluster key %s. Every other node needs a copy of it.", new_key_file)
    if restored := runner.log.restored_bytes:
        logger.warning("The epoch log had lost its end; %d bytes were restored from their copy.", restored)
    if runner.log.torn_bytes:
        logger.warning("Dropped a torn last record of %d bytes from the epoch log.", runner.log.torn_bytes)
