"""One channel to one node, on which every call has a deadline and fails with a `SheepgroupError`."""

import asyncio
import math
import os
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any

import grpc

from sheepgroup.errors import Denied, TimedOut, Unavailable, WrongState
from sheepgroup.rpc.address import DEFAULT_ADDRESS, split_address
from sheepgroup.rpc.channels import explain, open_channel
from sheepgroup.rpc.credentials import EXPORT_AGAIN, Credentials, expired, expiry_of

DEFAULT_TIMEOUT_S = 10.0
CLOSED = "The client was closed."


class Connection:
    def __init__(
        self,
        address: str | None = None,
        credentials: Credentials | None = None,
        timeout: float = DEFAULT_TIMEOUT_S,
        keepalive: bool = True,
    ) -> None:
        self.address = address or os.environ.get("SHEEPGROUP_NODE") or DEFAULT_ADDRESS
        split_address(self.address)
        self.credentials = credentials or Credentials.find()
        self.timeout = timeout
        self._keepalive = keepalive
        self._opened: tuple[grpc.aio.Channel, asyncio.AbstractEventLoop] | None = None
        self._stubs: dict[object, Any] = {}
        self.closed = False

    @property
    def channel(self) -> grpc.aio.Channel:
        """Opened at first use, since it belongs to the event loop that opens it."""
        if self.closed:
            raise Unavailable(CLOSED)
        loop = asyncio.get_running_loop()
        if not self._opened:
            self._opened = open_channel(self.address, self.credentials, keepalive=self._keepalive), loop
        if self._opened[1] is not loop:
            raise WrongState("A client belongs to the event loop that first used it; make one for each loop.")
        return self._opened[0]

    def stub[T](self, kind: Callable[[grpc.aio.Channel], T]) -> T:
        channel = self.channel
        stub: T = self._stubs.get(kind) or self._stubs.setdefault(kind, kind(channel))
        return stub

    async def close(self) -> None:
        self.closed = True
        if self._opened:
            await self._opened[0].close()

    @asynccontextmanager
    async def within(self, seconds: float | None) -> AsyncIterator[None]:
        """Gives the block a timeout (None for none), and turns its gRPC failures into our errors."""
        try:
            async with asyncio.timeout(seconds):
                yield
        except TimeoutError:
            raise TimedOut(f"The node at {self.address} did not answer within {seconds:g} s.") from None
        except grpc.aio.AioRpcError as error:
            raise self._certificate_error(error) or explain(error, self.address) from None
        except asyncio.CancelledError:
            # Closing a channel cancels its calls. Report that as an error, unless the task was cancelled.
            if self.closed and (task := asyncio.current_task()) and not task.cancelling():
                raise Unavailable(CLOSED) from None
            raise

    def _certificate_error(self, error: grpc.aio.AioRpcError) -> Denied | None:
        """A node that refuses a certificate just hangs up, so this checks ours for the likely reason."""
        # gRPC reports INTERNAL in place of the true status if a stream ends during a write.
        if error.code() not in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.INTERNAL):
            return None
        details = error.details() or ""
        try:
            expiry = expiry_of(self.credentials.certificate)
        except ValueError:
            expiry = None
        if expiry is None or "create security handshaker" in details:
            return Denied(f"The certificate's files are damaged, or do not belong together; {EXPORT_AGAIN}.")
        if expiry <= time.time():
            return expired(expiry)
        if expiry < math.inf and "CERTIFICATE_VERIFY_FAILED" in details:
            return Denied(f"The node at {self.address} has another key than the certificate; {EXPORT_AGAIN}.")
        return None

    async def answer[T](self, call: Awaitable[T], timeout: float | None = None) -> T:
        async with self.within(self.timeout if timeout is None else timeout):
            return await call

    async def replies[T](
        self,
        call: grpc.aio.UnaryStreamCall[Any, T] | grpc.aio.StreamStreamCall[Any, T],
        *,
        may_idle: bool = False,
        timeout: float | None = None,
    ) -> AsyncGenerator[T]:
        """A stream's replies. Each has the deadline, or with `may_idle` only the first."""
        seconds: float | None = self.timeout if timeout is None else timeout
        try:
            while True:
                async with self.within(seconds):
                    reply: Any = await call.read()
                if reply is grpc.aio.EOF:
                    return
                yield reply
                if may_idle:
                    seconds = None
        finally:
            call.cancel()


class Outbox[T]:
    """The requests of a stream, to which many tasks may add without waiting."""

    def __init__(self) -> None:
        self._requests: asyncio.Queue[T | None] = asyncio.Queue()

    def put(self, request: T) -> None:
        self._requests.put_nowait(request)

    def close(self) -> None:
        self._requests.put_nowait(None)

    async def requests(self) -> AsyncIterator[T]:
        while (request := await self._requests.get()) is not None:
            yield request
