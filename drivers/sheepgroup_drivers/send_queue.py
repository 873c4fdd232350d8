"""The messages that a member has been given to send, oldest first, with a limit on their size."""

from collections import deque
from collections.abc import Sequence


class SendQueue:
    def __init__(self, limit_bytes: int, overhead_bytes: int) -> None:
        """Each message counts for `overhead_bytes` more than its length, so empty ones fill the queue too."""
        self.waiting: deque[bytes] = deque()
        self._limit_bytes = limit_bytes
        self._overhead_bytes = overhead_bytes
        self._waiting_bytes = 0

    @property
    def full(self) -> bool:
        """Whether bulk senders should wait. `add` never refuses a message."""
        return self._waiting_bytes >= self._limit_bytes

    def add(self, payload: bytes) -> None:
        self.waiting.append(payload)
        self._waiting_bytes += len(payload) + self._overhead_bytes

    def take(self, target_bytes: int) -> list[bytes]:
        """Removes messages until their size reaches the target, which the last one may exceed."""
        waiting, overhead, payloads, size = self.waiting, self._overhead_bytes, [], 0
        while waiting and size < target_bytes:
            payloads.append(payload := waiting.popleft())
            size += len(payload) + overhead
        self._waiting_bytes -= size
        return payloads

    def put_back(self, payloads: Sequence[bytes]) -> None:
        """Undoes a `take`."""
        self.waiting.extendleft(reversed(payloads))
        self._waiting_bytes += sum(map(len, payloads)) + self._overhead_bytes * len(payloads)

    def peek(self, most_bytes: int) -> list[bytes]:
        """The oldest messages that fit in `most_bytes`, which may be none. They stay queued."""
        payloads, size = [], 0
        for payload in self.waiting:
            size += len(payload) + self._overhead_bytes
            if size > most_bytes:
                break
            payloads.append(payload)
        return payloads

    def discard(self, count: int) -> None:
        for _ in range(count):
            self._waiting_bytes -= len(self.waiting.popleft()) + self._overhead_bytes
