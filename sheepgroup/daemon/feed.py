"""Hands states, epochs and messages to subscribers, none of whom can hold up another."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache

from sheepgroup.daemon.translate import epoch_message
from sheepgroup.errors import LimitReached, WrongState
from sheepgroup.group.lock_messages import Fence
from sheepgroup.group.log import Log
from sheepgroup.limits import MAX_SUBSCRIBER_BACKLOG_BYTES, MAX_SUBSCRIBERS
from sheepgroup.rpc.group_pb2 import STATUS_RUNNING, STATUS_SHUTDOWN, Event, Events

BATCH_BYTES = 256 << 10
_EVENT_OVERHEAD_BYTES = 512
_SHARED_EPOCHS = 16
"""Epochs kept in translated form: more than a large cluster's batch holds, so subscribers share them."""


class Subscriber:
    def __init__(self, read_epoch: Callable[[int], tuple[Event, int]], from_term: int, notes: bool) -> None:
        self.wants_notes = notes
        self._read_epoch = read_epoch
        self._next_term = from_term
        self._queue: deque[tuple[Event | int, int]] = deque()
        """Events and their sizes. A term stands for the epochs up to it, to be read from the log."""
        self._backlog_bytes = 0
        self._cut_off = False
        self._more = asyncio.Event()

    def put(self, item: Event | int, size: int) -> None:
        if self._cut_off:
            return
        self._queue.append((item, size))
        self._backlog_bytes += size
        if self._backlog_bytes > MAX_SUBSCRIBER_BACKLOG_BYTES:
            self._cut_off = True
            self._queue.clear()
        self._more.set()

    async def stream(self, write: Callable[[Events], Awaitable[None]], heartbeat_s: float = 0) -> None:
        if heartbeat_s:
            await write(Events())
        while True:
            try:
                async with asyncio.timeout(heartbeat_s or None):
                    await self._more.wait()
            except TimeoutError:
                await write(Events())
            if self._cut_off:
                raise LimitReached(
                    f"This subscriber fell {MAX_SUBSCRIBER_BACKLOG_BYTES >> 20} MiB behind, and was cut off. "
                    "It has missed messages; subscribe again."
                )
            if batch := self._next_batch():
                await write(Events(events=batch))
                if batch[-1].state.status == STATUS_SHUTDOWN:
                    return

    def _next_batch(self) -> list[Event]:
        batch: list[Event] = []
        room = BATCH_BYTES
        while self._queue and room > 0:
            item, size = self._queue[0]
            if isinstance(item, int) and (term := self._next_term or item) <= item:
                epoch, epoch_bytes = self._read_epoch(term)
                batch.append(epoch)
                room -= epoch_bytes
                self._next_term = term + 1
                continue
            self._queue.popleft()
            self._backlog_bytes -= size
            if not isinstance(item, int):
                self._check_not_ahead(item)
                batch.append(item)
                room -= size
        if not self._queue:
            self._more.clear()
        return batch

    def _check_not_ahead(self, event: Event) -> None:
        """Fails a watch that begins beyond the running term.

        It would get no epoch, and the subscriber would believe that the last one that it saw is still
        running.
        """
        if event.state.status == STATUS_RUNNING and event.state.term < self._next_term - 1:
            raise WrongState(
                f"This watch begins at term {self._next_term}, but the node runs term {event.state.term}: "
                "the cluster was restored, or forced to start from an older log, or has dropped this node. "
                "Compare its history with what you have seen, and watch again."
            )


class Feed:
    def __init__(self, log: Log) -> None:
        self.subscribers: set[Subscriber] = set()
        self._log = log
        self._served_term = log.served_term
        self._state = Event()
        self._read_epoch = lru_cache(maxsize=_SHARED_EPOCHS)(self._epoch_and_size)

    @contextmanager
    def subscribe(self, from_term: int, notes: bool) -> Iterator[Subscriber]:
        if len(self.subscribers) >= MAX_SUBSCRIBERS:
            raise LimitReached(f"This node has {MAX_SUBSCRIBERS} subscribers, which is the limit.")
        subscriber = Subscriber(self._read_epoch, from_term, notes)
        if self._served_term:
            subscriber.put(self._served_term, 0)
        subscriber.put(self._state, 0)
        self.subscribers.add(subscriber)
        try:
            yield subscriber
        finally:
            self.subscribers.remove(subscriber)

    def publish_epoch(self, term: int) -> None:
        self._served_term = term
        for subscriber in self.subscribers:
            subscriber.put(term, _EVENT_OVERHEAD_BYTES)

    def publish_state(self, event: Event) -> None:
        self._state = event
        for subscriber in self.subscribers:
            subscriber.put(event, _EVENT_OVERHEAD_BYTES)

    def publish_notes(self, sender_id: str, payloads: list[bytes], fence: Fence | None = None) -> None:
        if listeners := [subscriber for subscriber in self.subscribers if subscriber.wants_notes]:
            event = Event()
            event.notes.sender_id = sender_id
            event.notes.payloads.extend(payloads)
            if fence:
                event.notes.fence.lock, event.notes.fence.token = fence.lock, fence.token
            size = sum(map(len, payloads)) + 16 * len(payloads) + _EVENT_OVERHEAD_BYTES
            for subscriber in listeners:
                subscriber.put(event, size)

    def _epoch_and_size(self, served_term: int) -> tuple[Event, int]:
        entry = self._log.entry(served_term)
        return Event(epoch=epoch_message(entry)), len(entry.raw) + _EVENT_OVERHEAD_BYTES
