"""The send queue of a store stream. What is queued while one batch is in flight forms the next."""

import asyncio
from collections import deque

from sheepgroup.store_protocol import MAX_BATCH_BYTES, MAX_BATCH_REQUESTS

_MIN_HOLD_S = 0.05
_MAX_HOLD_S = 1.0


class BatchQueue[T]:
    def __init__(self) -> None:
        self._items: deque[tuple[T, int]] = deque()
        self._size = 0
        self._more = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._awaited_tag = 0
        self._held_since = self._held_until = 0.0
        self._hold_s = _MIN_HOLD_S

    def put(self, item: T, size: int = 0) -> None:
        if not self._items or self._is_full():
            self._more.set()
        self._items.append((item, size))
        self._size += size

    def _is_full(self) -> bool:
        return self._size >= MAX_BATCH_BYTES or len(self._items) >= MAX_BATCH_REQUESTS

    def hold_for(self, tag: int) -> None:
        """Delays the next batch until it is full, this request or a later one is answered, or time is up.

        The other end reads one batch at a time and syncs once for each, so one large batch is much faster
        than many small ones.
        """
        self._awaited_tag, self._held_since = tag, self._loop.time()
        self._held_until = self._held_since + self._hold_s

    def answered(self, tag: int) -> None:
        if self._held_until and tag >= self._awaited_tag:
            # The delay follows the round trip, so that a busy or distant node gets large batches too.
            self._hold_s = min(max(4 * (self._loop.time() - self._held_since), _MIN_HOLD_S), _MAX_HOLD_S)
            self._held_until = 0
            if self._items:
                self._more.set()

    async def take(self) -> list[T]:
        items = self._items
        while not items or (self._loop.time() < self._held_until and not self._is_full()):
            self._more.clear()
            timer = self._loop.call_at(self._held_until, self._more.set) if items else None
            await self._more.wait()
            if timer:
                timer.cancel()
        batch: list[T] = []
        room = MAX_BATCH_BYTES
        while items and len(batch) < MAX_BATCH_REQUESTS and (not batch or items[0][1] <= room):
            item, size = items.popleft()
            batch.append(item)
            room -= size
        self._size -= MAX_BATCH_BYTES - room
        return batch
