"""Turns a host into socket addresses."""

import asyncio
import socket
import threading
from concurrent.futures import Future
from typing import Any

Endpoint = tuple[Any, ...]
"""A socket address, which begins with the numeric host and the port."""


def is_ipv6(endpoint: Endpoint) -> bool:
    return ":" in endpoint[0]


def look_up_number(host: str, port: int) -> list[Endpoint]:
    """Parses a numeric address without asking a resolver. Empty if the host is a name."""
    try:
        return _getaddrinfo(host, port, socket.AI_NUMERICHOST)
    except OSError:
        return []


async def look_up(host: str, port: int) -> list[Endpoint]:
    """IPv4 comes first, so that all nodes choose alike when a name has both kinds. Raises `OSError`."""
    if endpoints := look_up_number(host, port):
        return endpoints
    answer: Future[list[Endpoint]] = Future()
    answer.set_running_or_notify_cancel()

    def ask() -> None:
        try:
            answer.set_result(_getaddrinfo(host, port))
        except OSError as error:
            answer.set_exception(error)

    # Lookups that hang on a dead name server would fill the loop's executor and delay the daemon's exit, so
    # each gets a thread of its own.
    threading.Thread(target=ask, daemon=True).start()
    return await asyncio.wrap_future(answer)


def _getaddrinfo(host: str, port: int, flags: int = 0) -> list[Endpoint]:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM, flags=flags)
    except UnicodeError:
        raise socket.gaierror(socket.EAI_NONAME, "Not a valid name") from None
    return sorted((entry[4] for entry in found), key=is_ipv6)
