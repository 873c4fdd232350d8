"""An incarnation's own messages, from `send` until they are delivered. It outlives views."""

from collections import deque

BATCH_BYTES = 128 << 10
QUEUE_BYTES = 2 << 20
_OVERHEAD_BYTES = 32

Batch = tuple[bytes, ...]


def batch_bytes(batch: Batch) -> int:
    return sum(map(len, batch)) + _OVERHEAD_BYTES * len(batch)


class SendQueue:
    def __init__(self) -> None:
        self.waiting: deque[bytes] = deque()
        self._waiting_bytes = 0
        self._in_flight: deque[tuple[Batch, int]] = deque()
        self.in_flight_bytes = 0

    @property
    def empty(self) -> bool:
        return not self.waiting and not self._in_flight

    @property
    def full(self) -> bool:
        return self._waiting_bytes >= QUEUE_BYTES

    def add(self, payload: bytes) -> None:
        self.waiting.append(payload)
        self._waiting_bytes += len(payload) + _OVERHEAD_BYTES

    def take_batch(self) -> Batch:
        """The next batch to submit. It is kept until it is delivered, in case a view change discards it."""
        waiting, payloads, size = self.waiting, [], 0
        while waiting and size < BATCH_BYTES:
            payloads.append(payload := waiting.popleft())
            size += len(payload) + _OVERHEAD_BYTES
        batch = tuple(payloads)
        self._in_flight.append((batch, size))
        self._waiting_bytes -= size
        self.in_flight_bytes += size
        return batch

    def pop_delivered(self) -> Batch:
        batch, size = self._in_flight.popleft()
        self.in_flight_bytes -= size
        return batch

    def requeue_in_flight(self) -> None:
        """Puts the batches that the old view did not deliver back at the front, for the next view."""
        while self._in_flight:
            self.waiting.extendleft(reversed(self._in_flight.pop()[0]))
        self._waiting_bytes += self.in_flight_bytes
        self.in_flight_bytes = 0
