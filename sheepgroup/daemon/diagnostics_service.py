"""The Diagnostics service. The daemon serves it, and so does the doctor for a node that has not started."""

import asyncio
import hashlib
import ipaddress
import os
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from urllib.parse import unquote

from sheepgroup.daemon.probes import probe
from sheepgroup.daemon.runner import Runner
from sheepgroup.daemon.settings import Configuration
from sheepgroup.daemon.translate import node_message
from sheepgroup.errors import InvalidInput
from sheepgroup.rpc import diagnostics_pb2 as pb
from sheepgroup.rpc.address import join_address, split_address
from sheepgroup.rpc.credentials import Role
from sheepgroup.rpc.diagnostics_pb2_grpc import DiagnosticsServicer
from sheepgroup.rpc.keys import derive, fingerprint
from sheepgroup.rpc.server import Context, requires
lazy from sheepgroup_drivers.knet.transport.options import KnetOptions, plan_links

MAX_TARGETS = 16
MAX_PADDING_BYTES = 1 << 20
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


class DiagnosticsService(DiagnosticsServicer):
    def __init__(
        self,
        configuration: Configuration,
        keys: Sequence[bytes],
        describe_node: Callable[[], pb.Description],
        link_addresses: Callable[[], Iterable[str]] = tuple,
    ) -> None:
        """`describe_node` gives `started`, `node`, `present` and `members`; the rest is added here."""
        self._configuration = configuration
        self._driver_key = derive(keys[0], "driver")
        self._describe_node = describe_node
        self._link_addresses = link_addresses
        self._process = pb.Description(
            instance=os.urandom(16).hex(), key_fingerprints=map(fingerprint, keys), host_id=_host_id()
        )

    @classmethod
    def of_daemon(
        cls, configuration: Configuration, keys: Sequence[bytes], runner: Runner
    ) -> DiagnosticsService:
        def describe_node() -> pb.Description:
            report = runner.status_report()
            return pb.Description(
                started=True,
                node=node_message(runner.node.context.member),
                present=map(node_message, report.present),
                members=map(node_message, report.last.record.members if report.last else ()),
            )

        return cls(
            configuration,
            keys,
            describe_node,
            lambda: (link.address for link in runner.driver.report().links),
        )

    def describe(self) -> pb.Description:
        description = self._describe_node()
        description.MergeFrom(self._process)
        description.udp_addresses.extend(udp_addresses(self._configuration, description.node.address))
        return description

    @requires(Role.READER)
    async def Describe(self, request: pb.DescribeRequest, context: Context) -> pb.Description:
        return self.describe()

    @requires(Role.READER)
    async def Ping(self, request: pb.PingRequest, context: Context) -> pb.PingReply:
        if len(request.padding) > MAX_PADDING_BYTES:
            raise InvalidInput(f"A ping has {MAX_PADDING_BYTES} bytes of padding at most.")
        return pb.PingReply(time_ns=time.time_ns(), padding=request.padding)

    @requires(Role.ADMIN)
    async def DialBack(self, request: pb.DialBackRequest, context: Context) -> pb.DialBackReply:
        if len(request.targets) > MAX_TARGETS:
            raise InvalidInput(f"A call has {MAX_TARGETS} targets at most, not {len(request.targets)}.")
        for target in request.targets:
            split_address(target.address)
        description = self._describe_node()
        nodes = (*description.present, *description.members)
        known = {*seeds(self._configuration), *self._link_addresses()}
        known.update(address for node in nodes for address in (node.address, node.store_address))
        # gRPC names the caller as ipv4:HOST:PORT, or as ipv6:[HOST]:PORT with the brackets escaped.
        caller = _plain_host(unquote(context.peer()).partition(":")[2].rpartition(":")[0].strip("[]"))

        async def dial(target: pb.Target) -> pb.Probe:
            is_known = target.address in known
            return await probe(target, self._driver_key, lambda host: is_known or _plain_host(host) == caller)

        return pb.DialBackReply(probes=await asyncio.gather(*map(dial, request.targets)))


def seeds(configuration: Configuration) -> list[str]:
    """The nodes that the driver spec names."""
    return configuration.driver_target.split(",") if configuration.driver_name == "knet" else []


def udp_addresses(configuration: Configuration, address: str) -> list[str]:
    """The knet links of the node that publishes `address`."""
    options = configuration.driver_options
    if configuration.driver_name != "knet" or not isinstance(options, KnetOptions):
        return []
    host, port = split_address(address)
    return [join_address(link.host, port) for link in plan_links(options, host)]


def _plain_host(number: str) -> str:
    """One spelling for each numeric host. A server on IPv6 sees an IPv4 caller as ::ffff:A.B.C.D."""
    address = ipaddress.ip_address(number.partition("%")[0])
    return str(getattr(address, "ipv4_mapped", None) or address)


def _host_id() -> str:
    try:
        return hashlib.sha256(_BOOT_ID.read_bytes()).hexdigest()[:32]
    except OSError:
        return ""
