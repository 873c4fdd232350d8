"""Turns addresses into endpoints, and never makes the event loop wait for a name server."""

import asyncio
from collections.abc import Callable
from math import inf

from msgspec import Struct

from sheepgroup.driver import BadDriverSpec
from sheepgroup.hosts import Endpoint, look_up, look_up_number
from sheepgroup_drivers.knet.transport.address import parse_address

FRESH_S = 2.0
"""How long a result is cached. It can be short: only addresses that do not answer are looked up."""
MAX_ENTRIES = 1024
MAX_WAITERS = 8


class _Entry(Struct):
    endpoints: list[Endpoint] = []
    fresh_until: float = -inf
    waiters: list[Callable[[list[Endpoint]], None]] = []
    asking: asyncio.Task[None] | None = None
    """Held here, since the loop does not keep a task alive."""


class Resolver:
    def __init__(self, warn: Callable[[str], None]) -> None:
        self._loop = asyncio.get_running_loop()
        self._warn = warn
        self._entries: dict[str, _Entry] = {}

    def resolve(self, address: str, then: Callable[[list[Endpoint]], None]) -> None:
        """Calls `then` at once with what is known, or later, or never if the name cannot be found."""
        entry = self._entries.setdefault(address, _Entry())
        if len(self._entries) > MAX_ENTRIES:
            del self._entries[next(iter(self._entries))]
        if entry.fresh_until <= self._loop.time():
            entry.fresh_until = inf
            self._refresh(address, entry)
        if entry.endpoints:
            then(entry.endpoints)
        else:
            entry.waiters = [*entry.waiters, then][-MAX_WAITERS:]

    def _refresh(self, address: str, entry: _Entry) -> None:
        try:
            host, port = parse_address(address)
        except BadDriverSpec as error:
            self._warn(str(error))
            return
        if endpoints := look_up_number(host, port):
            entry.endpoints = endpoints
        else:
            entry.asking = self._loop.create_task(self._ask(host, port, entry))

    async def _ask(self, host: str, port: int, entry: _Entry) -> None:
        try:
            entry.endpoints = await look_up(host, port)
        except OSError as error:
            self._warn(f"The peer {host} cannot be resolved: {error.strerror}.")
        else:
            for waiter in entry.waiters:
                waiter(entry.endpoints)
        entry.waiters, entry.fresh_until = [], self._loop.time() + FRESH_S
