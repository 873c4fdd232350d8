"""One long-lived stream of batched requests to each other storage node."""

import asyncio
import itertools
import math
from collections.abc import Callable
from contextlib import suppress

import grpc

from sheepgroup.client.store.batches import Batches
from sheepgroup.rpc.channels import explain, open_channel
from sheepgroup.rpc.credentials import Credentials
from sheepgroup.rpc.group_pb2 import Node
from sheepgroup.rpc.store_pb2 import Envelope
from sheepgroup.rpc.store_pb2_grpc import StorePeerStub, StoreStub
from sheepgroup.store.core.tasks import Respond
from sheepgroup.store.messages import ANSWERS, Failure, Refusal
lazy from sheepgroup.rpc.store_pb2_grpc import StoreAsyncStub, StorePeerAsyncStub

_STAGE = "/sheepgroup.v1.StorePeer/Stage"
_Call = grpc.aio.StreamStreamCall[Envelope, Envelope]


class Link:
    """Answers each request once: with the peer's answer, or with a refusal if none comes."""

    def __init__(
        self, peer: Node, credentials: Credentials, patience_s: float, answered: Callable[[], None]
    ) -> None:
        self.peer = peer
        self.closed = asyncio.Event()
        self._channel = open_channel(peer.store_address, credentials)
        self.store: StoreAsyncStub = StoreStub(self._channel)
        self.peers: StorePeerAsyncStub = StorePeerStub(self._channel)
        self.stage: grpc.aio.StreamUnaryMultiCallable[bytes, bytes] = self._channel.stream_unary(_STAGE)
        """`peers.Stage` for parts that are encoded already, since each goes to several nodes."""
        self._patience_s, self._answered = patience_s, answered
        self._loop = asyncio.get_running_loop()
        self._tags = itertools.count()
        self._outbox = Batches[tuple[int, int, bytes]]()
        self._pending: dict[int, tuple[Respond, float]] = {}
        self._stream: asyncio.Task[None] | None = None
        self._timer: asyncio.TimerHandle | None = None

    def send(self, fence: int, message: bytes, respond: Respond, *, slow: bool) -> None:
        tag = next(self._tags)
        self._pending[tag] = respond, math.inf if slow else self._loop.time() + self._patience_s
        self._outbox.put((fence, tag, message), len(message))
        self._stream = self._stream or asyncio.create_task(self._exchange())
        self._timer = self._timer or self._loop.call_later(self._patience_s, self._expire)

    async def close(self) -> None:
        self.closed.set()
        if self._stream:
            self._stream.cancel()
        await self._channel.close()

    def _expire(self) -> None:
        now = self._loop.time()
        self._refuse([tag for tag, (_, deadline) in self._pending.items() if deadline <= now], "it is silent")
        deadline = min((deadline for _, deadline in self._pending.values()), default=math.inf)
        self._timer = None if deadline == math.inf else self._loop.call_at(deadline, self._expire)

    def _refuse(self, tags: list[int], why: str) -> None:
        refusal = Refusal(
            Failure.RETRY, f"The request waits for the storage node of {self.peer.name}: {why}."
        )
        for tag in tags:
            self._pending.pop(tag)[0](refusal)
        self._answered()

    async def _exchange(self) -> None:
        call = self.peers.Exchange()
        writing = asyncio.create_task(self._write(call))
        why = "it closed the connection"
        try:
            async for envelope in call:
                for tag, message in zip(envelope.tags, envelope.messages, strict=True):
                    self._outbox.answered(tag)
                    if waiting := self._pending.pop(tag, None):
                        waiting[0](ANSWERS.decode(message))
                self._answered()
        except grpc.aio.AioRpcError as error:
            why = f"{self.peer.store_address} cannot be reached"
            if error.code() != grpc.StatusCode.UNAVAILABLE:
                why = str(explain(error, self.peer.store_address)).rstrip(".")
        finally:
            writing.cancel()
            call.cancel()
            self._stream, self._outbox = None, Batches()
            self._refuse(list(self._pending), why)

    async def _write(self, call: _Call) -> None:
        outbox = self._outbox
        # The reader learns of a failure too, and says why.
        with suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
            while True:
                for fence, group in itertools.groupby(await outbox.take(), lambda item: item[0]):
                    _, tags, messages = zip(*group, strict=True)
                    if tags[0] in self._pending and self._pending[tags[0]][1] < math.inf:
                        outbox.hold_for(tags[0])
                    await call.write(Envelope(fence=fence, to=self.peer.id, tags=tags, messages=messages))
