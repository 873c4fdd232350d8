"""Many requests in flight on one stream. Replies come in any order, each with its request's tag."""

import asyncio
import math
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

import grpc

from sheepgroup.rpc.batches import BatchQueue


class Multiplexer[Request, Waiter]:
    """Hands each waiter back once: from `match`, `expire` or `reset`. Times are on `time.monotonic`."""

    def __init__(self) -> None:
        self.queue = BatchQueue[Request]()
        self._pending: dict[int, tuple[Waiter, float, float]] = {}
        """By tag: the waiter, when the request was queued, and its deadline."""

    def send(self, tag: int, request: Request, size: int, waiter: Waiter, deadline: float) -> None:
        self._pending[tag] = waiter, time.monotonic(), deadline
        self.queue.put(request, size)

    def is_pending(self, tag: int) -> bool:
        return tag in self._pending

    def has_deadline(self, tag: int) -> bool:
        return tag in self._pending and self._pending[tag][2] < math.inf

    def next_deadline(self) -> float:
        return min((deadline for _, _, deadline in self._pending.values()), default=math.inf)

    def oldest_sent_at(self) -> float:
        """Infinity if nothing is pending."""
        return next((sent_at for _, sent_at, _ in self._pending.values()), math.inf)

    def match(self, tag: int) -> Waiter | None:
        """The waiter for a reply that has arrived, or None if its request has expired."""
        self.queue.answered(tag)
        entry = self._pending.pop(tag, None)
        return entry[0] if entry else None

    def expire(self, now: float) -> list[Waiter]:
        overdue = [tag for tag, (_, _, deadline) in self._pending.items() if deadline <= now]
        return [self._pending.pop(tag)[0] for tag in overdue]

    def reset(self) -> list[Waiter]:
        """Gives up on every request, sent or not, once the stream has ended."""
        pending, self._pending, self.queue = self._pending, {}, BatchQueue()
        return [waiter for waiter, _, _ in pending.values()]

    async def run[Out, In](
        self,
        call: grpc.aio.StreamStreamCall[Out, In],
        encode: Callable[[list[Request]], Iterable[Out]],
        receive: Callable[[In], None],
    ) -> None:
        """Writes batches and reads replies until the stream ends. Raises the `AioRpcError` that ended it."""

        async def write(queue: BatchQueue[Request]) -> None:
            # A failed write is ignored, since the read below fails too, and with the true status.
            with suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
                while True:
                    for message in encode(await queue.take()):
                        await call.write(message)

        writer = asyncio.create_task(write(self.queue))
        try:
            async for replies in call:
                receive(replies)
        finally:
            writer.cancel()
            call.cancel()
