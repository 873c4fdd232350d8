"""A member's messages on their way: queued, then in its ring until every member has read them."""

from collections import deque

from sheepgroup.codec import Codec
from sheepgroup_drivers.local.records import Span
from sheepgroup_drivers.local.ring import RING_BYTES, Ring

BATCH = Codec[list[bytes]](list[bytes])
BATCH_BYTES = 128 << 10
QUEUE_BYTES = 1 << 20
MAX_UNREAD_BATCHES = 256
_COST_OF_A_MESSAGE = 64
"""Counted on top of its length, so that a flood of empty messages is bounded as well."""


class Outbox:
    def __init__(self) -> None:
        self._queue: deque[bytes] = deque()
        self._queued_bytes = 0
        self._next_batch = b""
        self._unread: deque[tuple[int, int]] = deque()
        """For each batch in the ring, its position in the order log and where it ends."""
        self._head = self._tail = 0

    def __bool__(self) -> bool:
        return bool(self._queue or self._next_batch)

    def has_room(self) -> bool:
        return self._queued_bytes < QUEUE_BYTES

    def add(self, payload: bytes) -> None:
        self._queue.append(payload)
        self._queued_bytes += len(payload) + _COST_OF_A_MESSAGE

    def write_batch(self, ring: Ring) -> Span | None:
        """Copies the next batch into the ring, if it fits. The caller then says where it was `ordered`."""
        if len(self._unread) >= MAX_UNREAD_BATCHES:
            return None
        self._next_batch = self._next_batch or self._take_batch()
        if self._head + len(self._next_batch) - self._tail > RING_BYTES:
            return None
        span = ring.write(self._head, self._next_batch)
        self._head += span.size
        self._next_batch = b""
        return span

    def ordered(self, position: int) -> None:
        self._unread.append((position, self._head))

    def reclaim(self, slowest_cursor: int) -> None:
        while self._unread and self._unread[0][0] < slowest_cursor:
            self._tail = self._unread.popleft()[1]

    def _take_batch(self) -> bytes:
        queue, payloads, size = self._queue, [], 0
        while queue and size < BATCH_BYTES:
            payloads.append(queue.popleft())
            size += len(payloads[-1]) + _COST_OF_A_MESSAGE
        self._queued_bytes -= size
        return BATCH.encode(payloads)
