"""Turns a host into socket addresses, by the system's resolver: as `getent ahosts` does."""

import asyncio
import ipaddress
import socket
import threading
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any

Endpoint = tuple[Any, ...]
"""A socket address, which begins with the numeric host and the port."""

HOSTS_FILE = Path("/etc/hosts")


def is_ipv6(endpoint: Endpoint) -> bool:
    return ":" in endpoint[0]


def is_wildcard(host: str) -> bool:
    """Whether listening there means listening on every interface."""
    return any(ipaddress.ip_address(each[0]).is_unspecified for each in look_up_number(host, 0))


def is_loopback(host: str) -> bool:
    """Judges by the text, without a resolver: a loopback address, or a name that is reserved for one."""
    if f".{host.lower().removesuffix('.')}".endswith(".localhost"):
        return True
    return any(ipaddress.ip_address(each[0]).is_loopback for each in look_up_number(host, 0))


def explain_loopback(name: str, number: str) -> str:
    """Says why a name means a loopback address here. Debian's installer maps the machine's own name so."""
    with suppress(OSError):
        for count, line in enumerate(HOSTS_FILE.read_text(errors="replace").splitlines(), 1):
            words = line.partition("#")[0].lower().split()
            if words[:1] == [number] and name.lower() in words[1:]:
                return f"line {count} of {HOSTS_FILE} maps {name} to {number}"
    return f"{name} resolves to {number}"


def look_up_number(host: str, port: int) -> list[Endpoint]:
    """Parses a numeric address without asking a resolver. Empty if the host is a name."""
    try:
        return look_up_blocking(host, port, socket.AI_NUMERICHOST)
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
            answer.set_result(look_up_blocking(host, port))
        except OSError as error:
            answer.set_exception(error)

    # Lookups that hang on a dead name server would fill the loop's executor and delay the daemon's exit, so
    # each gets a thread of its own.
    threading.Thread(target=ask, daemon=True).start()
    return await asyncio.wrap_future(answer)


def look_up_blocking(host: str, port: int, flags: int = 0) -> list[Endpoint]:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM, flags=flags)
    except UnicodeError:
        raise socket.gaierror(socket.EAI_NONAME, "Not a valid name") from None
    return sorted((entry[4] for entry in found), key=is_ipv6)
