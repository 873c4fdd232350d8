"""Gathers the observations: this machine first, and then the peers."""

import asyncio
import errno
import os
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from copy import deepcopy
from pathlib import Path

from sheepgroup.daemon.address_checks import loopback_warning, why_not_ready
from sheepgroup.daemon.addresses import Addresses, plan_addresses
from sheepgroup.daemon.diagnostics_service import DiagnosticsService, seeds, udp_addresses
from sheepgroup.daemon.probes import ANSWER_S, probe
from sheepgroup.daemon.settings import Configuration
from sheepgroup.doctor.disk import measure_disk, read_directory
from sheepgroup.doctor.observations import Observations
from sheepgroup.doctor.peers import CALL_S, PeerExaminer, diagnostics
from sheepgroup.doctor.stand_in import stand_in
from sheepgroup.errors import Denied, SheepgroupError
from sheepgroup.hosts import is_wildcard
from sheepgroup.rpc.address import check_free, join_address, split_address
from sheepgroup.rpc.credentials import Credentials
from sheepgroup.rpc.diagnostics_pb2 import DescribeRequest, Description, Target
from sheepgroup.rpc.keys import fingerprint, key_path, read_keys
from sheepgroup.rpc.server import allow_many_clients


@asynccontextmanager
async def examine(configuration: Configuration, more_peers: Sequence[str]) -> AsyncIterator[Observations]:
    """If the node has not started, its ports are answered until the block ends."""
    settings = configuration.settings
    addresses = plan_addresses(settings)
    named = [*more_peers, *seeds(configuration)]
    for address in (*named, *udp_addresses(configuration, addresses.daemon.published)):
        split_address(address)
    allow_many_clients()
    key_file = Path(settings.key_file) if settings.key_file else key_path()
    seen = Observations(configuration.driver_name, Description(), str(key_file))
    seen.stores_data = addresses.store is not None
    seen.fixed_mtu = getattr(configuration.driver_options, "mtu", 0) if seen.driver == "knet" else 0
    keys = _read_keys(seen, key_file)
    async with AsyncExitStack() as resources:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(_measure_disk(seen, configuration))
            tasks.create_task(_try_servers(seen, configuration))
            await asyncio.gather(_read_node(seen, configuration, addresses), _check_names(seen, addresses))
            if keys and not seen.address_error:
                await _find_or_stand_in(seen, configuration, addresses, keys, resources)
            known = [
                node.address for node in (*seen.own.present, *seen.own.members) if node.id != seen.own.node.id
            ]
            examiner = PeerExaminer(seen.own, keys, ask_back=seen.answering)
            seen.peers = await examiner.examine([*named, *known])
        yield seen


def _read_keys(seen: Observations, key_file: Path) -> tuple[bytes, ...]:
    try:
        keys = read_keys(key_file)
    except SheepgroupError as error:
        seen.key_missing, seen.key_error = not os.path.lexists(key_file), str(error)
        return ()
    seen.fingerprints = tuple(map(fingerprint, keys))
    return keys


async def _read_node(seen: Observations, configuration: Configuration, addresses: Addresses) -> None:
    """Works out the node as it would start: the settings, over what its last epoch recorded."""
    settings = configuration.settings
    try:
        seen.own = await read_directory(Path(settings.dir))
    except SheepgroupError as error:
        seen.directory_error = str(error)
    node = seen.own.node
    node.name = settings.name or node.name
    node.zone = node.zone if settings.zone is None else settings.zone
    node.address = addresses.daemon.published
    node.store_address = addresses.store.published if addresses.store else ""


async def _measure_disk(seen: Observations, configuration: Configuration) -> None:
    try:
        folder = Path(configuration.settings.dir)
        seen.disk = await measure_disk(folder, configuration.store_options.reserve_bytes)
    except SheepgroupError as error:
        seen.disk_error = str(error)


async def _try_servers(seen: Observations, configuration: Configuration) -> None:
    if configuration.driver_name == "zookeeper":
        servers = configuration.driver_target.partition("/")[0].split(",")
        seen.servers = await asyncio.gather(*(probe(Target(address=server), b"") for server in servers))


async def _check_names(seen: Observations, addresses: Addresses) -> None:
    published = [listener for listener in addresses.listeners if listener.published_host]
    try:
        async with asyncio.timeout(ANSWER_S):
            seen.address_error = await why_not_ready(addresses)
            warnings = [await loopback_warning(listener) for listener in published]
    except TimeoutError:
        seen.address_error = "The name server does not answer for this node's own name."
    except SheepgroupError as error:
        seen.address_error = str(error)
    else:
        # The store usually has the daemon's host, and one warning says enough.
        seen.loopback_warnings = [*filter(None, warnings)][:1]


async def _find_or_stand_in(
    seen: Observations,
    configuration: Configuration,
    addresses: Addresses,
    keys: tuple[bytes, ...],
    resources: AsyncExitStack,
) -> None:
    """Asks whoever has the node's port. Trying the directory's lock could make a starting node fail."""
    daemon = addresses.daemon
    try:
        check_free(daemon.host, daemon.port)
    except OSError as error:
        host = ("::1" if ":" in daemon.host else "127.0.0.1") if is_wildcard(daemon.host) else daemon.host
        taken = error.errno == errno.EADDRINUSE
        holder = await _ask_holder(seen, join_address(host, daemon.port), keys) if taken else ""
        if not seen.answering:
            seen.listen_errors = [f"Cannot listen on {daemon.address}: {error.strerror}. {holder}".strip()]
        return
    planned = seen.own
    service = DiagnosticsService(configuration, keys, lambda: deepcopy(planned))
    seen.own = service.describe()
    seen.listen_errors = await stand_in(resources, addresses, service, keys)
    seen.answering = not seen.listen_errors and daemon.port != 0


async def _ask_holder(seen: Observations, address: str, keys: tuple[bytes, ...]) -> str:
    """Takes the description if it is this node that answers. Otherwise says who does."""
    try:
        async with diagnostics(address, Credentials.issue(keys)) as stub:
            told: Description = await stub.Describe(DescribeRequest(), timeout=CALL_S)
    except Denied:
        return f"A node with another key than that in {seen.key_file} runs there."
    except SheepgroupError:
        return "What has the port is another program, an older version, or a node that is paused."
    if not told.started:
        return "Another `sheepgroup doctor` is listening there."
    if told.node.id != seen.own.node.id:
        return f"The node {told.node.name} runs there, from another directory."
    seen.own, seen.answering = told, True
    return ""
