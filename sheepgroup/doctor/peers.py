"""Examines the peers, all at once. Every step has a deadline."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any

import grpc

from sheepgroup.daemon.probes import ANSWER_S, MTU_SEARCH_S, probe
from sheepgroup.doctor.observations import Clock, Peer
from sheepgroup.errors import Denied, SheepgroupError
from sheepgroup.hosts import explain_loopback, is_loopback, look_up
from sheepgroup.rpc import diagnostics_pb2 as pb
from sheepgroup.rpc.address import split_address
from sheepgroup.rpc.channels import explain, open_channel
from sheepgroup.rpc.credentials import Credentials
from sheepgroup.rpc.diagnostics_pb2_grpc import DiagnosticsStub
from sheepgroup.rpc.keys import derive

CALL_S = 3.0
_DIAL_BACK_S = ANSWER_S + MTU_SEARCH_S + 1.5
_PINGS = 3
_LARGE_BYTES = 128 << 10


@asynccontextmanager
async def diagnostics(address: str, credentials: Credentials) -> AsyncIterator[Any]:
    """A stub whose failed calls leave the block as a `SheepgroupError`."""
    async with open_channel(address, credentials) as channel:
        try:
            yield DiagnosticsStub(channel)
        except grpc.aio.AioRpcError as error:
            if error.code() == grpc.StatusCode.UNIMPLEMENTED:
                raise SheepgroupError(f"{address} is no daemon, or one of an older version.") from None
            raise explain(error, address) from None


def targets_of(description: pb.Description) -> list[pb.Target]:
    """A node's ports. One that is chosen only at the start is left out."""
    node = description.node
    tcp = [address for address in (node.address, node.store_address) if address and split_address(address)[1]]
    return [
        *(pb.Target(address=address) for address in tcp),
        *(pb.Target(address=address, udp=True) for address in description.udp_addresses),
    ]


class PeerExaminer:
    def __init__(self, own: pb.Description, keys: tuple[bytes, ...], *, ask_back: bool) -> None:
        """Without keys, only TCP connections are tried."""
        self._own = own
        self._credentials = Credentials.issue(keys) if keys else None
        self._driver_key = derive(keys[0], "driver") if keys else b""
        self._ask_back = ask_back
        self._peers: dict[str, Peer] = {}
        self._tasks = asyncio.TaskGroup()

    async def examine(self, addresses: Iterable[str]) -> list[Peer]:
        """These peers, and those that they know. It follows no further, which bounds the time."""
        async with self._tasks:
            self._add(addresses, follow=True)
        return [peer for _, peer in sorted(self._peers.items()) if not self._is_own(peer)]

    def _add(self, addresses: Iterable[str], *, follow: bool) -> None:
        for address in addresses:
            if address != self._own.node.address and address not in self._peers:
                self._peers[address] = peer = Peer(address)
                self._tasks.create_task(self._examine(peer, follow))
                self._tasks.create_task(_check_name(peer))

    def _is_own(self, peer: Peer) -> bool:
        return peer.description is not None and peer.description.instance == self._own.instance

    async def _examine(self, peer: Peer, follow: bool) -> None:
        first = [pb.Target(address=peer.address)]
        if self._own.udp_addresses and self._credentials:
            first.append(pb.Target(address=peer.address, udp=True))
        async with asyncio.TaskGroup() as tasks:
            tcp, *udp = [tasks.create_task(probe(target, self._driver_key)) for target in first]
            is_open = (await tcp).outcome == pb.Probe.OUTCOME_OPEN
            further = await self._call(peer, first, follow) if is_open else []
        peer.outward = [tcp.result(), *(each.result() for each in udp), *further]

    async def _call(self, peer: Peer, tried: Sequence[pb.Target], follow: bool) -> list[pb.Probe]:
        """Fills in what only the peer can tell, and returns the probes of its other ports."""
        if not self._credentials:
            return []
        further = []
        async with asyncio.TaskGroup() as tasks:
            try:
                async with diagnostics(peer.address, self._credentials) as stub:
                    peer.description = told = await stub.Describe(pb.DescribeRequest(), timeout=CALL_S)
                    if self._is_own(peer):
                        return []
                    if follow:
                        nodes = (*told.present, *told.members)
                        self._add((node.address for node in nodes), follow=False)
                    further = [
                        tasks.create_task(probe(target, self._driver_key))
                        for target in targets_of(told)
                        if target not in tried
                    ]
                    peer.clock = await _read_clock(stub)
                    if self._ask_back:
                        request = pb.DialBackRequest(targets=targets_of(self._own))
                        peer.back = list((await stub.DialBack(request, timeout=_DIAL_BACK_S)).probes)
                    # Last, since a black hole for large packets stalls the whole connection.
                    peer.large_call_passed = await _large_call_passes(stub)
            except SheepgroupError as error:
                peer.other_key, peer.call_error = isinstance(error, Denied), str(error)
        return [each.result() for each in further]


async def _check_name(peer: Peer) -> None:
    host, port = split_address(peer.address)
    with suppress(OSError):  # The probe of its port reports that.
        (number, *_), *_ = await asyncio.wait_for(look_up(host, port), ANSWER_S)
        if is_loopback(number) and not is_loopback(host):
            peer.loopback = explain_loopback(host, number)


async def _read_clock(stub: Any) -> Clock:
    """As NTP does: the peer read its clock during the call, so the quickest call gives the best bound."""
    readings, deadline = [], time.monotonic() + CALL_S
    for _ in range(_PINGS):
        began, began_ns = time.monotonic(), time.time_ns()
        reply = await stub.Ping(pb.PingRequest(), timeout=deadline - began)
        half_s = (time.monotonic() - began) / 2
        readings.append(Clock((reply.time_ns - began_ns) / 1e9 - half_s, half_s))
    return min(readings, key=lambda reading: reading.error_s)


async def _large_call_passes(stub: Any) -> bool:
    try:
        await stub.Ping(pb.PingRequest(padding=bytes(_LARGE_BYTES)), timeout=CALL_S)
    except grpc.aio.AioRpcError as error:
        if error.code() != grpc.StatusCode.DEADLINE_EXCEEDED:
            raise
        return False
    return True
