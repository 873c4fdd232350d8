"""The blocking client: the asyncio one, run on a background thread. Any thread may use it."""

import asyncio
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Self

from sheepgroup.client.attachment import AsyncAttachment, ReportCallback
from sheepgroup.client.connection import DEFAULT_TIMEOUT_S
from sheepgroup.client.group import BLOCK_LOCK, AsyncClient
from sheepgroup.client.locks import AsyncLock
from sheepgroup.client.runner import Blocking, blocking, entered, run, streaming
from sheepgroup.client.sender import AsyncSender
from sheepgroup.rpc.credentials import Credentials
from sheepgroup.rpc.group_pb2 import Forecast, ForecastRequest, StorageReport


class _Lost(threading.Event):
    def __init__(self, lock: AsyncLock) -> None:
        super().__init__()
        self._lock = lock
        lock.on_lost(self.set)

    def is_set(self) -> bool:
        return super().is_set() or self._lock.lost.is_set()

    def wait(self, timeout: float | None = None) -> bool:
        return self.is_set() or super().wait(timeout) or self.is_set()


class Lock(Blocking[AsyncLock]):
    """As `AsyncLock`, with a `threading.Event` for `lost`."""

    def __init__(self, inner: AsyncLock) -> None:
        super().__init__(inner)
        self.name, self.token = inner.name, inner.token
        self.check = inner.check
        self.lost: threading.Event = _Lost(inner)

    @property
    def held(self) -> bool:
        return self.inner.held

    @property
    def valid_until(self) -> float:
        return self.inner.valid_until

    @property
    def why_lost(self) -> str:
        return self.inner.why_lost

    release = blocking(AsyncLock.release)


class Sender(Blocking[AsyncSender]):
    @property
    def delivered(self) -> int:
        return self.inner.delivered

    def send(self, payload: bytes) -> None:
        if not self.inner.offer(payload):
            run(self.inner.send(payload))

    flush = blocking(AsyncSender.flush)


class Attachment(Blocking[AsyncAttachment]):
    def __init__(self, inner: AsyncAttachment) -> None:
        super().__init__(inner)
        self.node_id, self.name, self.timeout_s = inner.node_id, inner.name, inner.timeout_s
        self.report_data = inner.report_data

    ended = blocking(AsyncAttachment.ended)
    fail = blocking(AsyncAttachment.fail)


class Client(Blocking[AsyncClient]):
    """Has the methods of `AsyncClient`, which describes them."""

    def __init__(
        self,
        address: str | Sequence[str] | None = None,
        credentials: Credentials | None = None,
        *,
        timeout: float = DEFAULT_TIMEOUT_S,
        keepalive: bool = True,
        discover: bool = False,
    ) -> None:
        super().__init__(
            AsyncClient(address, credentials, timeout=timeout, keepalive=keepalive, discover=discover)
        )
        self.credentials = self.inner.credentials

    @property
    def address(self) -> str:
        return self.inner.address

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    close = blocking(AsyncClient.close)
    info = blocking(AsyncClient.info)
    wait = blocking(AsyncClient.wait)
    health = blocking(AsyncClient.health)
    wait_recovered = blocking(AsyncClient.wait_recovered)
    can_stop = blocking(AsyncClient.can_stop)
    format = blocking(AsyncClient.format)
    shutdown = blocking(AsyncClient.shutdown)
    recover = blocking(AsyncClient.recover)
    absent_nodes = blocking(AsyncClient.absent_nodes)
    remove_node = blocking(AsyncClient.remove_node)
    retire_node = streaming(AsyncClient.retire_node)
    set_placement = blocking(AsyncClient.set_placement)
    links = blocking(AsyncClient.links)
    epochs = blocking(AsyncClient.epochs)
    epoch_batches = streaming(AsyncClient.epoch_batches)
    copy_log = streaming(AsyncClient.copy_log)
    watch = streaming(AsyncClient.watch)
    notify = blocking(AsyncClient.notify)
    list_locks = blocking(AsyncClient.list_locks)
    break_lock = blocking(AsyncClient.break_lock)

    @contextmanager
    def sender(self) -> Iterator[Sender]:
        with entered(self.inner.sender()) as sender:
            yield Sender(sender)

    def acquire(
        self, name: str, *, shared: bool = False, wait: float | None = None, process: str | None = None
    ) -> Lock:
        return Lock(run(self.inner.acquire(name, shared=shared, wait=wait, process=process)))

    @contextmanager
    def lock(
        self, name: str, *, shared: bool = False, wait: float | None = None, process: str | None = None
    ) -> Iterator[Lock]:
        with entered(self.inner.lock(name, shared=shared, wait=wait, process=process)) as lock:
            yield Lock(lock)

    def block(self, name: str = BLOCK_LOCK, *, wait: float | None = None) -> Lock:
        return Lock(run(self.inner.block(name, wait=wait)))

    def unblock(self, turn: Lock, result: bytes) -> None:
        run(self.inner.unblock(turn.inner, result))

    @contextmanager
    def attach(
        self,
        store_address: str = "",
        report: ReportCallback = StorageReport,
        *,
        reports_data: bool = False,
        forecast: Callable[[ForecastRequest], Forecast] | None = None,
    ) -> Iterator[Attachment]:
        in_thread = (lambda request: asyncio.to_thread(forecast, request)) if forecast else None
        attaching = self.inner.attach(store_address, report, reports_data=reports_data, forecast=in_thread)
        with entered(attaching) as attachment:
            yield Attachment(attachment)
