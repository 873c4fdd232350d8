"""Leases across a suspend: `time.monotonic` stands still while a machine sleeps, and the others go on."""

import asyncio
import math
import os
import time
from collections.abc import Callable

_NOISE_S = 0.001
"""Two clocks cannot be read at one instant, so a smaller difference between them is not a suspend."""
_suspended_s = -math.inf


def boot_time() -> float:
    """As `time.monotonic`, but it goes on during a suspend."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def suspended_s() -> float:
    """For how long the machine has been suspended since it booted. Between suspends it stays the same."""
    global _suspended_s
    # A thread that is held up between two readings sees too little, so the best of several counts.
    measured_s = max(boot_time() - time.monotonic(), boot_time() - time.monotonic())
    if measured_s > _suspended_s + _NOISE_S:
        _suspended_s = measured_s
    return _suspended_s


class BootTimer:
    """Calls back on the event loop at a `boot_time`, or on waking if the machine was suspended then."""

    def __init__(self, callback: Callable[[], object]) -> None:
        self._callback = callback
        self._loop = asyncio.get_running_loop()
        descriptor = os.timerfd_create(time.CLOCK_BOOTTIME, flags=os.TFD_NONBLOCK)
        self._file = open(descriptor, "rb", buffering=0)  # noqa: SIM115 - until `close`
        self._loop.add_reader(self._file, self._ring)

    def set(self, when: float) -> None:
        # A time of 0 would turn the timer off.
        os.timerfd_settime(self._file.fileno(), flags=os.TFD_TIMER_ABSTIME, initial=max(when, _NOISE_S))

    def close(self) -> None:
        if not self._loop.is_closed():
            self._loop.remove_reader(self._file)
        self._file.close()

    def _ring(self) -> None:
        if self._file.read(8):  # Nothing, if it was set anew in the meantime.
            self._callback()


class SuspendWatch:
    """Shortens leases that were counted on `time.monotonic` from before a suspend."""

    def __init__(self) -> None:
        self._suspended_s = suspended_s()
        self._noticed_at = -math.inf
        self._slept_s = 0.0

    def corrected(self, lease_until: float, lease_s: float) -> float:
        """When a lease of at most `lease_s` really ends."""
        if (total_s := suspended_s()) > self._suspended_s:
            now = time.monotonic()
            earlier_s = self._slept_s if now < self._noticed_at + lease_s else 0
            self._slept_s = total_s - self._suspended_s + earlier_s
            self._noticed_at, self._suspended_s = now, total_s
        return lease_until - self._slept_s if lease_until <= self._noticed_at + lease_s else lease_until
