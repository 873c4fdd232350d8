"""A store client's stream of gets, puts and deletes to one storage node, and what its failures mean."""

import asyncio
from collections.abc import Iterator

import grpc

from sheepgroup.errors import SheepgroupError, Unavailable, WrongState
from sheepgroup.rpc import store_pb2 as wire
from sheepgroup.rpc.channels import explain
from sheepgroup.rpc.multiplexer import Multiplexer
lazy from sheepgroup.rpc.store_pb2_grpc import StoreAsyncStub


class Retryable(Unavailable):
    """A failure that another attempt may get past."""


class RequestStream:
    """One Do call. A failure ends it for good, and fails every request on it."""

    def __init__(self, address: str, store: StoreAsyncStub, cluster_id: str) -> None:
        self.clock = b""
        """The node's clock in its latest reply, which dates a write in case it must be sent again."""
        self.failure: SheepgroupError | None = None
        self.ready = asyncio.Event()
        """Set when the node has sent its clock, or the stream has failed."""
        self._address, self._cluster_id = address, cluster_id
        self._requests = Multiplexer[wire.Request, asyncio.Future[wire.Reply]]()
        self._loop = asyncio.get_running_loop()
        self._call = store.Do()
        self._task = asyncio.create_task(self._run())

    def send(self, request: wire.Request, size: int, deadline: float) -> asyncio.Future[wire.Reply]:
        reply = self._loop.create_future()
        self._requests.send(request.tag, request, size, reply, deadline)
        return reply

    def oldest_sent_at(self) -> float:
        return self._requests.oldest_sent_at()

    def expire(self, now: float) -> None:
        silent = Retryable(f"The storage node at {self._address} does not answer.")
        _fail_each(self._requests.expire(now), silent)

    def fail(self, failure: SheepgroupError) -> None:
        self.failure = self.failure or failure
        self.ready.set()
        self._call.cancel()
        self._task.cancel()
        _fail_each(self._requests.reset(), self.failure)

    async def _run(self) -> None:
        try:
            await self._requests.run(self._call, self._encode, self._receive)
        except grpc.aio.AioRpcError as error:
            self.fail(explain_store_error(error, self._address))
        finally:
            self.fail(Retryable(f"The storage node at {self._address} closed the connection."))

    def _encode(self, batch: list[wire.Request]) -> Iterator[wire.Requests]:
        self._requests.queue.hold_for(batch[0].tag)
        requests = [request for request in batch if self._requests.is_pending(request.tag)]
        yield wire.Requests(requests=requests, cluster_id=self._cluster_id)

    def _receive(self, batch: wire.Replies) -> None:
        self.clock = batch.clock
        self.ready.set()
        for reply in batch.replies:
            if (waiter := self._requests.match(reply.tag)) and not waiter.done():
                waiter.set_result(reply)


def _fail_each(waiters: list[asyncio.Future[wire.Reply]], failure: SheepgroupError) -> None:
    for waiter in waiters:
        if not waiter.done():
            waiter.set_exception(type(failure)(str(failure)))  # A copy, so that tracebacks do not mix.


def explain_store_error(error: grpc.aio.AioRpcError, address: str) -> SheepgroupError:
    """As `explain`, but `Retryable` if the node has gone, since another may take over its shards."""
    explained = explain(error, address)
    if "Connection refused" in (error.details() or ""):
        return Retryable(f"The storage node at {address} is not running.")
    if isinstance(explained, WrongState):
        return Unavailable(str(explained))
    # A call that is cut off as its server stops may end with any of these.
    cut_off = type(explained) is SheepgroupError and error.code() in (
        grpc.StatusCode.INTERNAL,
        grpc.StatusCode.UNKNOWN,
    )
    return Retryable(str(explained)) if cut_off or isinstance(explained, Unavailable) else explained
