"""How long a member may be silent: longer in a large group, and for a while after a false alarm."""

import math

from sheepgroup.driver import DEFAULT_PATIENCE_S

FALSE_ALARM_MEMORY_S = 300.0


class AdaptiveTimeout:
    """One for the process, since it must outlive the incarnation that was dropped."""

    def __init__(self, base_s: float, adaptive: bool) -> None:
        self._base_s = base_s
        self._longest_s = max(base_s, DEFAULT_PATIENCE_S) if adaptive else base_s
        self._stretched_s = base_s
        self._stretched_until = -math.inf

    def seconds(self, now: float, members: int) -> float:
        size_factor = 1 if members <= 16 else 2 if members <= 32 else 4
        return min(self._longest_s, size_factor * self._stretched(now))

    def dropped(self, now: float, confirmed_at: float) -> None:
        """Notes a drop for silence. It was a false alarm if the longest timeout would have avoided it."""
        if now - confirmed_at < self._longest_s:
            self._stretched_s = min(self._longest_s, 2 * self._stretched(now))
            self._stretched_until = now + FALSE_ALARM_MEMORY_S

    def _stretched(self, now: float) -> float:
        return self._stretched_s if now < self._stretched_until else self._base_s
