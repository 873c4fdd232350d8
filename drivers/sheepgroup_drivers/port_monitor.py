"""Detects a crashed daemon at once: the kernel closes the connection that we hold to its TCP port."""

import asyncio
import contextlib
import socket
import time

from sheepgroup.hosts import is_ipv6, look_up

FIRST_PAUSE_S = 0.001
LONGEST_PAUSE_S = 1.0

ProbeResult = bool | None
"""True if the port accepted a connection, False if every address refused it, and None on any other failure.
"""


async def probe_port(host: str, port: int, timeout_s: float, *, hold: bool = False) -> ProbeResult:
    """Connects to the port. With `hold`, it returns only when the other end closes the connection."""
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


class PortMonitor:
    def __init__(self, host: str, port: int, timeout_s: float) -> None:
        self._host, self._port, self._timeout_s = host, port, timeout_s
        self._pause_s = self._probe_at = 0.0

    async def wait(self) -> ProbeResult:
        """Returns when a connection has ended or could not be made. Neither proves that the daemon is dead.

        A dying process may accept one more connection before its listener closes, so the first retries are
        quick.
        """
        await asyncio.sleep(self._probe_at - time.monotonic())
        probed_at = time.monotonic()
        answer = await probe_port(self._host, self._port, self._timeout_s, hold=True)
        lasted = answer and time.monotonic() > probed_at + LONGEST_PAUSE_S
        self._pause_s = 0.0 if lasted else min(max(2 * self._pause_s, FIRST_PAUSE_S), LONGEST_PAUSE_S)
        self._probe_at = probed_at + self._pause_s
        return answer
