"""How a store client finds the nodes, follows the epochs, and gets a request to a shard's primary."""

import asyncio
import itertools
import math
import random
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from contextlib import suppress
from typing import Any

import grpc

from sheepgroup.client.connection import CLOSED, Connection
from sheepgroup.client.store.request_stream import RequestStream, Retryable, explain_store_error
from sheepgroup.errors import SheepgroupError, TimedOut, Unavailable, WrongState
from sheepgroup.rpc import group_pb2 as group
from sheepgroup.rpc import store_pb2 as wire
from sheepgroup.rpc.admin_pb2 import ClusterInfo, InfoRequest
from sheepgroup.rpc.admin_pb2_grpc import AdminStub
from sheepgroup.rpc.credentials import Credentials
from sheepgroup.rpc.store_pb2_grpc import StoreStub
from sheepgroup.store_protocol import shard_of
lazy from sheepgroup.rpc.admin_pb2_grpc import AdminAsyncStub
lazy from sheepgroup.rpc.store_pb2_grpc import StoreAsyncStub

_OVERDUE_S = 0.25
"""After this long without an answer, the client looks whether the node is still a member."""
_LOOKUP_TIMEOUT_S = 2.0
_LOOKUP_FANOUT = 3
_MAX_DAEMON_CONNECTIONS = 32
"""Connecting to every daemon of a large cluster could exceed the usual limit of 1,024 descriptors."""


async def _first_success[T](attempts: Iterable[Coroutine[Any, Any, T]]) -> T:
    """Runs all at once, and returns the first success. If all fail, raises the first one's failure."""
    tasks = [asyncio.create_task(attempt) for attempt in attempts]
    try:
        for finished in asyncio.as_completed(tasks):
            with suppress(SheepgroupError):
                return await finished
        return tasks[0].result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def _sample(items: Sequence[str]) -> list[str]:
    return random.sample(items, min(len(items), _LOOKUP_FANOUT))


class Routes:
    """The shard map, kept up to date, and the connections to the nodes in it."""

    def __init__(self, seeds: Sequence[str | None], credentials: Credentials | None, timeout: float) -> None:
        self.credentials = credentials or Credentials.find()
        self.timeout = timeout
        self.map = wire.ShardMap()
        self.cluster_id = ""
        """The first cluster that answered. Another that later uses the same addresses is refused."""
        self.stores: list[str] = []
        self._connections = {c.address: c for c in (Connection(seed, self.credentials) for seed in seeds)}
        self.seeds = list(self._connections)
        self._primaries: list[str] = []
        self._streams: dict[str, RequestStream] = {}
        self._tags = itertools.count(1)
        self._refreshing: asyncio.Task[SheepgroupError | None] | None = None
        self._watching: asyncio.Task[None] | None = None
        self._closed = False

    async def close(self) -> None:
        self._closed = True
        for task in filter(None, (self._refreshing, self._watching)):
            task.cancel()
        await self._disconnect(list(self._connections), Unavailable(CLOSED))

    def _connection(self, address: str) -> Connection:
        if self._closed:
            raise Unavailable(CLOSED)
        if address not in self._connections:
            self._connections[address] = Connection(address, self.credentials)
        return self._connections[address]

    def store(self, address: str) -> StoreAsyncStub:
        return self._connection(address).stub(StoreStub)

    def primary(self, key: str) -> str:
        return self._primaries[shard_of(key, len(self._primaries))]

    async def _disconnect(self, addresses: list[str], why: SheepgroupError) -> None:
        for address in addresses:
            if stream := self._streams.pop(address, None):
                stream.fail(why)
        for connection in [self._connections.pop(address) for address in addresses]:
            await connection.close()

    async def retrying[T](self, attempt: Callable[[], Awaitable[T]], deadline: float | None = None) -> T:
        """Retries after `Retryable`, with a fresh map. The default deadline counts from the first failure."""
        for failures in itertools.count():
            try:
                if failures or not self._primaries:
                    await self.refresh()
                return await attempt()
            except Retryable as failure:
                self.credentials.check_expiry()  # A node that refuses the certificate may just hang up.
                deadline = deadline or time.monotonic() + self.timeout
                if time.monotonic() >= deadline:
                    raise TimedOut(f"Gave up after {self.timeout:g} s. {failure}") from None
                await asyncio.sleep(min(0.005 * failures, 0.1))
        raise AssertionError

    async def refresh(self) -> None:
        if failure := await asyncio.shield(self._start_refresh()):
            raise type(failure)(str(failure))

    def _start_refresh(self) -> asyncio.Task[SheepgroupError | None]:
        if not self._refreshing or self._refreshing.done():
            self._refreshing = asyncio.create_task(self._refresh())
        return self._refreshing

    async def _refresh(self) -> SheepgroupError | None:
        known = [node.address for node in self.map.nodes if node.address not in self.seeds]
        if len(idle := list(self._connections.keys() & known)) > _MAX_DAEMON_CONNECTIONS:
            await self._disconnect(idle, Retryable(CLOSED))
        try:
            found = await _first_success(
                (
                    *map(self._map_via_daemon, (*self.seeds, *_sample(known))),
                    *(self._map_from_store(address, self.cluster_id) for address in _sample(self.stores)),
                )
            )
            self.pin_cluster(found.cluster_id)
        except SheepgroupError as error:
            # With no map yet, the address is likely wrong or the cluster not started, so fail at once.
            return Retryable(str(error)) if self.stores else error
        if found.fence > self.map.fence:
            self.map, self.stores = found, [node.store_address for node in found.nodes]
            self._primaries = [self.stores[index] for index in found.primaries]
            needed = {*self.seeds, *self.stores, *(node.address for node in found.nodes)}
            await self._disconnect(
                [a for a in self._connections if a not in needed], Retryable("A storage node left.")
            )
        return None

    def pin_cluster(self, cluster_id: str) -> None:
        self.cluster_id = self.cluster_id or cluster_id
        if cluster_id != self.cluster_id:
            raise Unavailable("The node that answered belongs to another cluster than the one before it.")

    async def info(self, address: str) -> ClusterInfo:
        connection = self._connection(address)
        admin: AdminAsyncStub = connection.stub(AdminStub)
        return await connection.answer(
            admin.Info(InfoRequest()), _LOOKUP_TIMEOUT_S if self.stores else self.timeout
        )

    async def _map_via_daemon(self, address: str) -> wire.ShardMap:
        info = await self.info(address)
        stores = [node.store_address for node in info.last.members if node.store_address]
        if info.status not in (group.STATUS_RUNNING, group.STATUS_CHANGING):
            status = group.Status.Name(info.status).removeprefix("STATUS_").lower()
            raise Unavailable(
                f"The store cannot be used through {info.node.name}, which is {status}. {info.reason}"
            )
        if not stores:
            if info.status == group.STATUS_RUNNING:
                raise WrongState("No member of this cluster has a storage node.")
            raise Retryable(info.reason)
        own = info.node.store_address
        cluster_id = self.cluster_id or info.last.cluster_id
        asked = [own] if own in stores else _sample(stores)
        return await _first_success(self._map_from_store(store, cluster_id) for store in asked)

    async def _map_from_store(self, address: str, cluster_id: str) -> wire.ShardMap:
        try:
            found = await self.store(address).Map(
                wire.MapRequest(), timeout=_LOOKUP_TIMEOUT_S if self.stores else self.timeout
            )
        except grpc.aio.AioRpcError as error:
            raise explain_store_error(error, address) from None
        if found.cluster_id != cluster_id:
            raise Unavailable(f"The storage node at {address} belongs to another cluster now.")
        return found

    async def watched[T](self, address: str, call: Awaitable[T], timeout_s: float | None = None) -> T:
        """Awaits a call to a storage node, unless that node stops being a member, or takes too long."""
        loop, task = asyncio.get_running_loop(), asyncio.current_task()
        assert task
        timer: asyncio.TimerHandle

        def overdue() -> None:
            nonlocal timer
            timer = loop.call_later(_OVERDUE_S, overdue)
            if self.stores and not self._closed:
                self._start_refresh()

        timer, cancellations = loop.call_later(_OVERDUE_S, overdue), task.cancelling()
        try:
            async with asyncio.timeout(None if timeout_s == math.inf else timeout_s or self.timeout):
                return await call
        except TimeoutError:
            raise Retryable(f"The storage node at {address} does not answer.") from None
        except asyncio.CancelledError:
            # Closing a channel, as a new map does, cancels its calls.
            if task.cancelling() > cancellations:
                raise
            raise Retryable(
                f"The storage node at {address} has left the cluster, or does not answer."
            ) from None
        except grpc.aio.AioRpcError as error:
            raise explain_store_error(error, address) from None
        finally:
            timer.cancel()

    async def do(self, key: str, request: wire.Request, size: int, timeout_s: float) -> wire.Reply:
        """The reply of the key's primary.

        A write with an unknown outcome is resent with `retry_after`, the node's clock before it was first
        sent, so that the node can check whether it was applied already.
        """
        deadline = time.monotonic() + timeout_s
        is_write = request.HasField("write")

        async def attempt() -> wire.Reply:
            stream = self._streams.get(address := self.primary(key))
            fence = self.map.fence
            if not stream or stream.failure or not stream.clock:
                stream = await self._open_stream(address)
            request.tag, request.fence, clock = next(self._tags), fence, stream.clock
            if not self._watching:
                self._watching = asyncio.create_task(self._watch_deadlines())
            reply = None
            try:
                reply = await stream.send(request, size, deadline)
            finally:
                if is_write and (not reply or reply.failure not in (wire.FAILURE_NONE, wire.FAILURE_MOVED)):
                    request.write.retry_after = min(request.write.retry_after or clock, clock)
            if reply.failure in (wire.FAILURE_RETRY, wire.FAILURE_MOVED):
                raise Retryable(reply.reason)
            return reply

        return await self.retrying(attempt, deadline)

    async def _open_stream(self, address: str) -> RequestStream:
        stream = self._streams.get(address)
        if not stream or stream.failure:
            stream = self._streams[address] = RequestStream(address, self.store(address), self.cluster_id)
        await self.watched(address, stream.ready.wait())
        if stream.failure:
            raise type(stream.failure)(str(stream.failure))
        return stream

    async def _watch_deadlines(self) -> None:
        """Expires requests, and refreshes the map when one is slow: a frozen node keeps its connection."""
        while True:
            await asyncio.sleep(_OVERDUE_S)
            now = time.monotonic()
            oldest = min((stream.oldest_sent_at() for stream in self._streams.values()), default=math.inf)
            for stream in self._streams.values():
                stream.expire(now)
            if oldest == math.inf:
                self._watching = None
                return
            if now - oldest >= _OVERDUE_S:
                self._start_refresh()
