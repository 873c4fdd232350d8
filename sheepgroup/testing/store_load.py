"""Concurrent clients of a real cluster, whose history is checked for linearizability.

with Load(addresses, credentials) as load:
    ...  # faults
    load.wait_for_progress()
load.check()
"""

import asyncio
import itertools
import random
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager
from typing import Self

from sheepgroup.client.runner import entered
from sheepgroup.client.store import ABSENT, AsyncStoreClient, Conflict
from sheepgroup.errors import NotFound, Unavailable
from sheepgroup.rpc.credentials import Credentials
from sheepgroup.testing.cluster_host import wait_until
from sheepgroup.testing.linearizability import ANY, Operation, Value, check_history

_WORD_BYTES = 8


def _contents(value: int) -> bytes:
    """One value in eight is large enough to be a file."""
    return value.to_bytes(_WORD_BYTES) * (40_000 if value % 8 == 0 else 1 + value % 100)


def _value_of(data: bytes) -> Value:
    value = int.from_bytes(data[:_WORD_BYTES])
    return value if data == _contents(value) else f"{len(data)} bytes that nobody wrote"


class Load:
    """Each client gets, puts and deletes a few shared keys, with and without conditions."""

    def __init__(
        self,
        addresses: Sequence[str],
        credentials: Credentials,
        *,
        clients: int = 4,
        keys: int = 6,
        seed: int = 0,
        pause_s: float = 0.01,
        timeout: float = 10,
    ) -> None:
        self.history: list[Operation] = []
        self.keys = [f"load {seed}/{number}" for number in range(keys)]
        self._stores = [
            AsyncStoreClient(addresses[number % len(addresses)], credentials, timeout=timeout)
            for number in range(clients)
        ]
        self._random, self._pause_s = random.Random(seed), pause_s
        self._values = itertools.count(1)
        self._tasks: list[asyncio.Task[None]] = []
        self._resources = ExitStack()

    def __enter__(self) -> Self:
        self._resources.enter_context(entered(self._running()))
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    @asynccontextmanager
    async def _running(self) -> AsyncIterator[None]:
        self._tasks = [asyncio.create_task(self._client(store)) for store in self._stores]
        try:
            yield
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks)
            for store in self._stores:
                await store.close()
        self._raise_failures()

    def _raise_failures(self) -> None:
        for task in self._tasks:
            if task.done() and not task.cancelled() and (failure := task.exception()):
                raise AssertionError(f"A client failed: {failure!r}") from failure

    def wait_for_progress(self, timeout_s: float = 60) -> None:
        """Returns once every key has been both read and written, from now on."""
        first = len(self.history)

        def progressed() -> bool:
            self._raise_failures()
            done = {(each.key, each.kind == "get") for each in self.history[first:] if each.outcome == "ok"}
            return len(done) == 2 * len(self.keys)

        wait_until(progressed, "every key to be read and written", timeout_s)

    def check(self) -> None:
        check_history(self.history)

    async def _client(self, store: AsyncStoreClient) -> None:
        seen: dict[str, tuple[Value, str]] = {}
        while True:
            operation = Operation(self._random.choice(self.keys), "get", time.monotonic())
            version = None
            if (chance := self._random.random()) > 0.4:
                operation.kind, operation.value = (
                    ("delete", None) if chance > 0.9 else ("put", next(self._values))
                )
                conditional = self._random.random() < 0.4
                operation.expected, version = (
                    seen.get(operation.key, (None, ABSENT)) if conditional else (ANY, None)
                )
            self.history.append(operation)
            try:
                seen[operation.key] = await self._perform(store, operation, version)
                operation.outcome = "ok"
            except NotFound:
                seen.pop(operation.key, None)
                operation.outcome = "ok" if operation.kind == "get" else "not found"
            except Conflict:
                operation.outcome = "conflict"
            except Unavailable:
                await asyncio.sleep(0.1)
                continue
            operation.ended = time.monotonic()
            await asyncio.sleep(self._pause_s * self._random.random())

    @staticmethod
    async def _perform(
        store: AsyncStoreClient, operation: Operation, version: str | None
    ) -> tuple[Value, str]:
        if operation.kind == "delete":
            await store.delete(operation.key, if_version=version)
            return None, ABSENT
        if operation.kind == "get":
            data, info = await store.get_with_info(operation.key)
            operation.value = _value_of(data)
        else:
            assert isinstance(operation.value, int)
            info = await store.put(operation.key, _contents(operation.value), if_version=version)
        return operation.value, info.version
