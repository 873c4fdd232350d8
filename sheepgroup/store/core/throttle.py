"""Keeps background work to a rate."""

from collections.abc import Callable


class Throttle:
    def __init__(self, bytes_per_s: int, clock: Callable[[], float]) -> None:
        self._bytes_per_s, self._clock = bytes_per_s, clock
        self._free_at = 0.0

    def reserve(self, size: int) -> float:
        """Charges for so many bytes, and returns the seconds to wait first."""
        now = self._clock()
        start = max(self._free_at, now)
        self._free_at = start + size / self._bytes_per_s
        return start - now
