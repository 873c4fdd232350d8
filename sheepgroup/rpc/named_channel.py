"""A channel to a host name, which finds the host as soon as the name resolves again.

After failed lookups gRPC waits ever longer, up to two minutes, and has no setting for that. A container's
name is gone for as long as the container is, so it would be out of reach long after its return.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partialmethod
from typing import Any, Self

import grpc

from sheepgroup.hosts import Endpoint, look_up

_LOOKUP_EVERY_S = 1.0


class NamedChannel:
    """Has what stubs need of `grpc.aio.Channel`. While calls fail it looks the name up itself."""

    def __init__(self, host: str, open_channel: Callable[[], grpc.aio.Channel]) -> None:
        self._host, self._open = host, open_channel
        self._channel = open_channel()
        self._previous: grpc.aio.Channel | None = None
        """Kept open, since closing it would cancel a call that is just ending."""
        self._found: set[Endpoint] = set()
        self._lookup: asyncio.Task[None] | None = None
        self._next_lookup_at = time.monotonic() + _LOOKUP_EVERY_S

    def _method(self, kind: str, *method: Any, **options: Any) -> Callable[..., Any]:
        def call(*request: Any, **call_options: Any) -> Any:
            due = time.monotonic() >= self._next_lookup_at and (not self._lookup or self._lookup.done())
            if due and self._is_failing():
                self._next_lookup_at = time.monotonic() + _LOOKUP_EVERY_S
                self._lookup = asyncio.create_task(self._reopen_if_moved())
            return getattr(self._channel, kind)(*method, **options)(*request, **call_options)

        return call

    unary_unary = partialmethod(_method, "unary_unary")
    unary_stream = partialmethod(_method, "unary_stream")
    stream_unary = partialmethod(_method, "stream_unary")
    stream_stream = partialmethod(_method, "stream_stream")

    def _is_failing(self) -> bool:
        return self._channel.get_state() == grpc.ChannelConnectivity.TRANSIENT_FAILURE

    async def _reopen_if_moved(self) -> None:
        before, self._found = self._found, set()
        with suppress(OSError):
            self._found = set(await look_up(self._host, 0))
        if self._found and self._found != before and self._is_failing():
            oldest, self._previous, self._channel = self._previous, self._channel, self._open()
            if oldest:
                await oldest.close()

    async def close(self) -> None:
        self._next_lookup_at = float("inf")
        if self._lookup:
            self._lookup.cancel()
        for channel in filter(None, (self._channel, self._previous)):
            await channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
