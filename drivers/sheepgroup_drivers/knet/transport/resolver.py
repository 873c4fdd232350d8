"""Turns addresses into endpoints, and never makes the event loop wait for a name server."""

import asyncio
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from math import inf

from sheepgroup.driver import BadDriverSpec
from sheepgroup_drivers.knet.transport.address import Endpoint, is_ipv6, parse_address

FRESH_S = 2.0
"""Only addresses that do not answer are asked for again, so this can be short."""
MAX_ENTRIES = 1024
MAX_WAITERS = 8


def look_up(host: str, port: int, flags: int = 0) -> list[Endpoint]:
    """IPv4 comes first, so that all nodes choose alike when a name has both kinds. Raises `OSError`."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM, flags=flags)
    except UnicodeError:
        raise socket.gaierror(socket.EAI_NONAME, "Not a valid name") from None
    return sorted((entry[4] for entry in found), key=is_ipv6)


@dataclass(slots=True)
class _Entry:
    endpoints: list[Endpoint] = field(default_factory=list)
    fresh_until: float = -inf
    waiters: list[Callable[[list[Endpoint]], None]] = field(default_factory=list)


class Resolver:
    def __init__(self, complain: Callable[[str], None]) -> None:
        self._loop = asyncio.get_running_loop()
        self._complain = complain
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
            entry.endpoints = look_up(host, port, socket.AI_NUMERICHOST)
        except BadDriverSpec as error:
            self._complain(str(error))
        except OSError:
            # Not the loop's executor: a dead name server would fill it, and hold up the daemon's exit.
            threading.Thread(target=self._ask, args=(host, port, entry), daemon=True).start()

    def _ask(self, host: str, port: int, entry: _Entry) -> None:
        try:
            endpoints, trouble = look_up(host, port), ""
        except OSError as error:
            endpoints, trouble = [], f"The peer {host} cannot be resolved: {error.strerror}."
        with suppress(RuntimeError):  # The loop has closed meanwhile.
            self._loop.call_soon_threadsafe(self._answered, entry, endpoints, trouble)

    def _answered(self, entry: _Entry, endpoints: list[Endpoint], trouble: str) -> None:
        entry.fresh_until = self._loop.time() + FRESH_S
        waiters, entry.waiters = entry.waiters, []
        if trouble:
            self._complain(trouble)
            return
        entry.endpoints = endpoints
        for waiter in waiters:
            waiter(endpoints)
