"""Moves a member's queued messages into its ring, and frees their space once all members have read them."""

from collections import deque

from sheepgroup.codec import Codec
from sheepgroup_drivers.local.records import Span
from sheepgroup_drivers.local.ring import RING_BYTES, Ring
from sheepgroup_drivers.send_queue import SendQueue

BATCH = Codec[list[bytes]](list[bytes])
BATCH_BYTES = 128 << 10
QUEUE_BYTES = 1 << 20
MAX_UNREAD_BATCHES = 256
_OVERHEAD_BYTES = 64


class RingWriter:
    def __init__(self) -> None:
        self.queue = SendQueue(QUEUE_BYTES, _OVERHEAD_BYTES)
        self._next_batch = b""
        self._unread: deque[tuple[int, int]] = deque()
        """For each batch in the ring, its position in the order log and where it ends."""
        self._head = self._tail = 0

    def __bool__(self) -> bool:
        return bool(self.queue.waiting or self._next_batch)

    def write_batch(self, ring: Ring) -> Span | None:
        """Copies the next batch into the ring, if it fits. The caller must then call `set_log_position`."""
        if len(self._unread) >= MAX_UNREAD_BATCHES:
            return None
        self._next_batch = self._next_batch or BATCH.encode(self.queue.take(BATCH_BYTES))
        if self._head + len(self._next_batch) - self._tail > RING_BYTES:
            return None
        span = ring.write(self._head, self._next_batch)
        self._head += span.size
        self._next_batch = b""
        return span

    def set_log_position(self, position: int) -> None:
        self._unread.append((position, self._head))

    def reclaim(self, slowest_cursor: int) -> None:
        while self._unread and self._unread[0][0] < slowest_cursor:
            self._tail = self._unread.popleft()[1]
