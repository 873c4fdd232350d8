"""Items that go out on one stream. Whatever gathers while a batch is being written makes the next."""

import asyncio
from collections import deque
from typing import Generic, TypeVar

from sheepgroup.client.store_rules import MAX_BATCH_BYTES, MAX_BATCH_REQUESTS

T = TypeVar("T")


class Batches(Generic[T]):
    def __init__(self) -> None:
        self._items: deque[tuple[T, int]] = deque()
        self._more = asyncio.Event()

    def put(self, item: T, size: int = 0) -> None:
        self._items.append((item, size))
        self._more.set()

    async def take(self) -> list[T]:
        await self._more.wait()
        batch: list[T] = []
        items, room = self._items, MAX_BATCH_BYTES
        while items and len(batch) < MAX_BATCH_REQUESTS and (not batch or items[0][1] <= room):
            item, size = items.popleft()
            batch.append(item)
            room -= size
        if not items:
            self._more.clear()
        return batch
