"""An incarnation's own messages, from `send` until they are delivered. It outlives views."""

from collections import deque

BATCH_BYTES = 128 << 10
QUEUE_BYTES = 2 << 20
_OVERHEAD_BYTES = 32

Batch = tuple[bytes, ...]


def weight(batch: Batch) -> int:
    return sum(map(len, batch)) + _OVERHEAD_BYTES * len(batch)


class SendQueue:
    def __init__(self) -> None:
        self.waiting: deque[bytes] = deque()
        self._waiting_bytes = 0
        self._flying: deque[tuple[Batch, int]] = deque()
        self.flying_bytes = 0

    @property
    def empty(self) -> bool:
        return not self.waiting and not self._flying

    @property
    def full(self) -> bool:
        return self._waiting_bytes >= QUEUE_BYTES

    def add(self, payload: bytes) -> None:
        self.waiting.append(payload)
        self._waiting_bytes += len(payload) + _OVERHEAD_BYTES

    def launch(self) -> Batch:
        """The next batch, which is kept until it has landed."""
        waiting, payloads, size = self.waiting, [], 0
        while waiting and size < BATCH_BYTES:
            payloads.append(payload := waiting.popleft())
            size += len(payload) + _OVERHEAD_BYTES
        batch = tuple(payloads)
        self._flying.append((batch, size))
        self._waiting_bytes -= size
        self.flying_bytes += size
        return batch

    def land(self) -> Batch:
        batch, size = self._flying.popleft()
        self.flying_bytes -= size
        return batch

    def recall(self) -> None:
        """What a view has not delivered is sent again in the next."""
        while self._flying:
            self.waiting.extendleft(reversed(self._flying.pop()[0]))
        self._waiting_bytes += self.flying_bytes
        self.flying_bytes = 0
