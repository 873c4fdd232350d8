"""A tap device that gives every frame back after a delay. Arguments: its name, and the delay in seconds."""

import fcntl
import os
import select
import struct
import sys
import time
from collections import deque
from contextlib import suppress

TUNSETIFF = 0x400454CA
IFF_TAP, IFF_NO_PI = 0x0002, 0x1000


def relay(name: str, delay_s: float) -> None:
    tap = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(tap, TUNSETIFF, struct.pack("16sH22x", name.encode(), IFF_TAP | IFF_NO_PI))
    print(flush=True)
    held: deque[tuple[float, bytes]] = deque()
    while True:
        wait_s = max(0.0, held[0][0] - time.monotonic()) if held else None
        readable, _, _ = select.select([tap, sys.stdin.fileno()], [], [], wait_s)
        if sys.stdin.fileno() in readable:
            return
        if readable:
            held.append((time.monotonic() + delay_s, os.read(tap, 1 << 17)))
        while held and held[0][0] <= time.monotonic():
            with suppress(OSError):
                os.write(tap, held.popleft()[1])


if __name__ == "__main__":
    relay(sys.argv[1], float(sys.argv[2]))
