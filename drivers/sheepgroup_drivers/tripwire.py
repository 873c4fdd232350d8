"""Learns at once that a daemon has died, from a connection to its TCP port, which the kernel then closes."""

import asyncio
import contextlib
import socket
import time

from sheepgroup_drivers.hosts import is_ipv6, look_up

FIRST_PAUSE_S = 0.001
LONGEST_PAUSE_S = 1.0

Answer = bool | None
"""True if the port took a connection, False if it refused at each address, None if there is no telling."""


async def dial(host: str, port: int, timeout_s: float, *, hold: bool = False) -> Answer:
    """With `hold`, a connection is kept until the other end closes it."""
    loop = asyncio.get_running_loop()
    reached = None
    with contextlib.suppress(OSError):
        async with asyncio.timeout(timeout_s) as deadline:
            for address in await look_up(host, port):
                family = socket.AF_INET6 if is_ipv6(address) else socket.AF_INET
                with socket.socket(family) as connection, contextlib.suppress(ConnectionRefusedError):
                    connection.setblocking(False)
                    await loop.sock_connect(connection, address)
                    reached = True
                    deadline.reschedule(None)
                    while hold and await loop.sock_recv(connection, 4096):
                        pass
                    return True
        return False
    return reached


class Tripwire:
    def __init__(self, host: str, port: int, timeout_s: float) -> None:
        self._host, self._port, self._timeout_s = host, port, timeout_s
        self._pause_s = self._dial_at = 0.0

    async def wait(self) -> Answer:
        """Returns when a connection has ended, or could not be made. Neither proves a death.

        A dying process closes its sockets one by one, so tries follow each other closely at first.
        """
        await asyncio.sleep(self._dial_at - time.monotonic())
        dialled_at = time.monotonic()
        answer = await dial(self._host, self._port, self._timeout_s, hold=True)
        lasted = answer and time.monotonic() > dialled_at + LONGEST_PAUSE_S
        self._pause_s = 0.0 if lasted else min(max(2 * self._pause_s, FIRST_PAUSE_S), LONGEST_PAUSE_S)
        self._dial_at = dialled_at + self._pause_s
        return answer
