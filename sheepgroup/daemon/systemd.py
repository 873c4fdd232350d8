"""Readiness, status and the watchdog, for a daemon that systemd has started."""

import asyncio
import os
import socket
from contextlib import suppress

from sheepgroup.logs import printable


def notify(**fields: str) -> None:
    if not (address := os.environ.get("NOTIFY_SOCKET")):
        return
    text = "\n".join(f"{name}={printable(value)}" for name, value in fields.items())
    with (
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as channel,
        suppress(OSError),
    ):
        channel.sendto(text.encode(), "\0" + address[1:] if address.startswith("@") else address)


async def feed_watchdog() -> None:
    """Pings systemd's watchdog from the daemon's event loop, so that systemd notices if the loop hangs."""
    if interval_us := int(os.environ.get("WATCHDOG_USEC", "0")):
        while True:
            notify(WATCHDOG="1")
            await asyncio.sleep(interval_us / 3e6)
