"""An incarnation's own messages, from `send` until they are delivered. It outlives views."""

from collections import deque

from sheepgroup_drivers.send_queue import SendQueue

BATCH_BYTES = 128 << 10
QUEUE_BYTES = 2 << 20
_OVERHEAD_BYTES = 32

Batch = tuple[bytes, ...]


def batch_bytes(batch: Batch) -> int:
    return sum(map(len, batch)) + _OVERHEAD_BYTES * len(batch)


class ResendQueue(SendQueue):
    """Also keeps the batches in flight, to send them again after a view change."""

    def __init__(self) -> None:
        super().__init__(QUEUE_BYTES, _OVERHEAD_BYTES)
        self._in_flight: deque[tuple[Batch, int]] = deque()
        self.in_flight_bytes = 0

    @property
    def empty(self) -> bool:
        return not self.waiting and not self._in_flight

    def take_batch(self) -> Batch:
        """The next batch to submit. It is kept until it is delivered, in case a view change discards it."""
        batch = tuple(self.take(BATCH_BYTES))
        size = batch_bytes(batch)
        self._in_flight.append((batch, size))
        self.in_flight_bytes += size
        return batch

    def pop_delivered(self) -> Batch:
        batch, size = self._in_flight.popleft()
        self.in_flight_bytes -= size
        return batch

    def requeue_in_flight(self) -> None:
        """Puts the batches that the old view did not deliver back at the front, for the next view."""
        while self._in_flight:
            self.put_back(self._in_flight.pop()[0])
        self.in_flight_bytes = 0
