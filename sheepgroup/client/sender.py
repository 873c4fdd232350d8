"""Sends messages at a high rate, by batching whatever has piled up while earlier batches travel."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable

from sheepgroup.client.connection import Connection, Outbox
from sheepgroup.errors import SheepgroupError, Unavailable
from sheepgroup.limits import check_note
from sheepgroup.rpc.group_pb2 import Notes
lazy from sheepgroup.rpc.group_pb2_grpc import GroupAsyncStub

_BATCH_BYTES = 256 << 10
_FRAMING_BYTES = 4
_BATCHES_IN_FLIGHT = 4


class AsyncSender:
    """Messages keep their order. After a failure, only the first `delivered` are known to have arrived."""

    def __init__(self, connection: Connection, group: GroupAsyncStub) -> None:
        self.delivered = 0
        self._connection = connection
        self._loop = asyncio.get_running_loop()
        self._batch_lock = threading.Lock()
        self._batch: list[bytes] = []
        self._batch_bytes = 0
        self._accepted = 0
        self._in_flight: deque[int] = deque()  # The value of `delivered` that ends each batch.
        self._progress = asyncio.Event()
        self._failure: SheepgroupError | None = None
        self._outbox = Outbox[Notes]()
        self._call = group.NotifyStream(self._outbox.requests())
        self._reader = asyncio.create_task(self._read())

    def offer(self, payload: bytes) -> bool:
        """Queues a message unless the batch is full. Any thread may call this."""
        check_note(payload)
        if self._failure:
            raise self._failure
        with self._batch_lock:
            if self._batch_bytes >= _BATCH_BYTES:
                return False
            self._batch.append(bytes(payload))
            self._batch_bytes += len(payload) + _FRAMING_BYTES
            self._accepted += 1
            if len(self._batch) == 1:
                self._loop.call_soon_threadsafe(self._send_batch)
        return True

    async def send(self, payload: bytes) -> None:
        """Queues a message, and waits only while the cluster is slower than the caller."""
        while not self.offer(payload):
            await self._until(lambda: self._batch_bytes < _BATCH_BYTES)

    async def flush(self) -> None:
        """Returns when all that was queued has its place in the order."""
        accepted = self._accepted
        await self._until(lambda: self.delivered >= accepted)

    def close(self) -> None:
        self._failure = self._failure or SheepgroupError("The sender is closed.")
        self._reader.cancel()
        self._call.cancel()
        self._outbox.close()
        self._progress.set()

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            if self._failure:
                raise self._failure
            self._progress.clear()
            await self._connection.answer(self._progress.wait())

    def _send_batch(self) -> None:
        if not self._batch or len(self._in_flight) >= _BATCHES_IN_FLIGHT:
            return
        with self._batch_lock:
            batch, self._batch, self._batch_bytes = self._batch, [], 0
            self._in_flight.append(self._accepted)
        self._outbox.put(Notes(payloads=batch))
        self._progress.set()

    async def _read(self) -> None:
        try:
            async with self._connection.within(None):
                async for reply in self._call:
                    self.delivered = reply.delivered
                    while self._in_flight and self._in_flight[0] <= self.delivered:
                        self._in_flight.popleft()
                    self._send_batch()
                    self._progress.set()
            self._failure = Unavailable(f"The node at {self._connection.address} has stopped.")
        except SheepgroupError as error:
            self._failure = error
        self._progress.set()
