"""This process's timeout: the one that its heartbeats announce, and the length of its lease."""

from collections import deque

from sheepgroup_drivers.knet.timing import LONG_AGO, Timing
from sheepgroup_drivers.timeouts import AdaptiveTimeout

_AGE_SAMPLES = 15
# A lease must also last through a view change, in which nothing renews it.
_AGE_MARGIN = 2.0


class OwnTimeout:
    def __init__(self, timing: Timing) -> None:
        self._patience_s = timing.patience_s
        self.adaptive = AdaptiveTimeout(timing.timeout_s, timing.adaptive)
        self.seconds = self._before_s = timing.timeout_s
        self._changed_at = self._renewed_at = LONG_AGO
        self._ages: deque[float] = deque(maxlen=_AGE_SAMPLES)
        """How old each recent renewal of the lease was when it was seen."""

    def begin(self, now: float, members: int) -> None:
        """A first view. The others allow a member its patience until they hear its timeout."""
        self._ages.clear()
        self._before_s, self._changed_at, self._renewed_at = self._patience_s, now, now
        self.seconds = self.adaptive.seconds(now, members)

    def update(self, now: float, members: int, renewed_at: float) -> None:
        seconds = self.adaptive.seconds(now, members)
        # Over a far link a short lease is spent when it arrives. That drops nobody, so no false alarm would
        # ever lengthen it.
        median_age_s = sorted(self._ages)[(len(self._ages) - 1) // 2] if self._ages else 0.0
        while seconds < min(self._patience_s, _AGE_MARGIN * median_age_s):
            seconds = min(self._patience_s, 2 * seconds)
        if seconds != self.seconds:
            self._before_s, self._changed_at, self.seconds = self.lease_s(renewed_at), now, seconds

    def lease_s(self, renewed_at: float) -> float:
        """A new timeout counts only for a renewal from after the change, since the others then know of it."""
        return self.seconds if renewed_at >= self._changed_at else self._before_s

    def note_renewal(self, now: float, renewed_at: float) -> None:
        if renewed_at > self._renewed_at:
            self._renewed_at = renewed_at
            self._ages.append(now - renewed_at)
