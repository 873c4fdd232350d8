"""Leases across a suspend: `time.monotonic` stands still while a machine sleeps, and the others go on."""

import math
import time

_NOISE_S = 0.01
"""Two clocks cannot be read at one instant, so a smaller difference between them is not a suspend."""


def suspended_s() -> float:
    """For how long the machine has been suspended since it booted. It may err on the short side."""
    return time.clock_gettime(time.CLOCK_BOOTTIME) - time.monotonic()


class SuspendWatch:
    """Shortens leases that were counted on `time.monotonic` from before a suspend."""

    def __init__(self) -> None:
        self._suspended_s = suspended_s()
        self._noticed_at = -math.inf
        self._slept_s = 0.0

    def corrected(self, lease_until: float, lease_s: float) -> float:
        """When a lease of at most `lease_s` really ends."""
        if (slept_s := suspended_s() - self._suspended_s) > _NOISE_S:
            now = time.monotonic()
            earlier_s = self._slept_s if now < self._noticed_at + lease_s else 0
            self._suspended_s += slept_s
            self._noticed_at, self._slept_s = now, slept_s + earlier_s
        return lease_until - self._slept_s if lease_until <= self._noticed_at + lease_s else lease_until
