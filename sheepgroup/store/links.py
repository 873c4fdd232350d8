"""One long-lived stream of batched requests to each other storage node."""

import asyncio
import itertools
import math
import time
from collections.abc import Callable, Iterator

import grpc

from sheepgroup.rpc.channels import explain, open_channel
from sheepgroup.rpc.credentials import Credentials
from sheepgroup.rpc.group_pb2 import Node
from sheepgroup.rpc.multiplexer import Multiplexer
from sheepgroup.rpc.store_pb2 import Envelope
from sheepgroup.rpc.store_pb2_grpc import StorePeerStub, StoreStub
from sheepgroup.store.core.tasks import Respond
from sheepgroup.store.messages import ANSWERS, Failure, Refusal
lazy from sheepgroup.rpc.store_pb2_grpc import StoreAsyncStub, StorePeerAsyncStub

_STAGE = "/sheepgroup.v1.StorePeer/Stage"
_Request = tuple[int, int, bytes]
"""The fence, the tag and the encoded message."""


class Link:
    """Answers each request once: with the peer's answer, or with a refusal if none comes."""

    def __init__(
        self, peer: Node, credentials: Credentials, timeout_s: float, answered: Callable[[], None]
    ) -> None:
        self.peer = peer
        self.closed = asyncio.Event()
        self._channel = open_channel(peer.store_address, credentials)
        self.store: StoreAsyncStub = StoreStub(self._channel)
        self.peers: StorePeerAsyncStub = StorePeerStub(self._channel)
        self.stage: grpc.aio.StreamUnaryMultiCallable[bytes, bytes] = self._channel.stream_unary(_STAGE)
        """`peers.Stage` for parts that are encoded already, since each goes to several nodes."""
        self._timeout_s, self._answered = timeout_s, answered
        self._loop = asyncio.get_running_loop()
        self._tags = itertools.count()
        self._requests = Multiplexer[_Request, Respond]()
        self._stream: asyncio.Task[None] | None = None
        self._timer: asyncio.TimerHandle | None = None

    def send(self, fence: int, message: bytes, respond: Respond, *, slow: bool) -> None:
        tag = next(self._tags)
        deadline = math.inf if slow else time.monotonic() + self._timeout_s
        self._requests.send(tag, (fence, tag, message), len(message), respond, deadline)
        self._stream = self._stream or asyncio.create_task(self._exchange())
        self._timer = self._timer or self._loop.call_later(self._timeout_s, self._expire)

    async def close(self) -> None:
        self.closed.set()
        if self._stream:
            self._stream.cancel()
        await self._channel.close()

    def _expire(self) -> None:
        self._refuse(self._requests.expire(time.monotonic()), "it is silent")
        wait_s = self._requests.next_deadline() - time.monotonic()
        self._timer = None if wait_s == math.inf else self._loop.call_later(wait_s, self._expire)

    def _refuse(self, waiters: list[Respond], why: str) -> None:
        refusal = Refusal(
            Failure.RETRY, f"The request waits for the storage node of {self.peer.name}: {why}."
        )
        for respond in waiters:
            respond(refusal)
        self._answered()

    async def _exchange(self) -> None:
        why = "it closed the connection"
        try:
            await self._requests.run(self.peers.Exchange(), self._encode, self._receive)
        except grpc.aio.AioRpcError as error:
            why = f"{self.peer.store_address} cannot be reached"
            if error.code() != grpc.StatusCode.UNAVAILABLE:
                why = str(explain(error, self.peer.store_address)).rstrip(".")
        finally:
            self._stream = None
            self._refuse(self._requests.reset(), why)

    def _encode(self, batch: list[_Request]) -> Iterator[Envelope]:
        for fence, group in itertools.groupby(batch, lambda request: request[0]):
            _, tags, messages = zip(*group, strict=True)
            # A slow request has no deadline, and the next batch must not wait for its answer.
            if self._requests.has_deadline(tags[0]):
                self._requests.queue.hold_for(tags[0])
            yield Envelope(fence=fence, to=self.peer.id, tags=tags, messages=messages)

    def _receive(self, envelope: Envelope) -> None:
        for tag, message in zip(envelope.tags, envelope.messages, strict=True):
            if respond := self._requests.match(tag):
                respond(ANSWERS.decode(message))
        self._answered()
