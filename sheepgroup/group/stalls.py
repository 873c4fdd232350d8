"""Counts the stalls of a node's own disk and storage node, and says from them whether the node is sick."""

import math
from collections import deque
from dataclasses import dataclass
from enum import Enum, auto

LOOK_EVERY_S = 0.25
WELL_AFTER_S = 10.0
SICK_STALLS = 2
SICK_WINDOW_S = 60.0
_LONGEST_STEP_S = 0.3
"""A longer gap between two looks is a pause of this process, for which the disk is not to blame."""
_REPORT_DELAY_S = 1.0
"""How long after a sync a storage node may tell of it."""


class Source(Enum):
    LOG = auto()
    PROBE = auto()
    STORAGE_REPORT = auto()


@dataclass(slots=True)
class _Wait:
    began: float
    seen_at: float
    length_s: float = 0.0


class Stalls:
    """A stall is a long wait for any source. Waits that overlap have one cause, and so count once."""

    def __init__(self, patience_s: float) -> None:
        self.stall_s = max(1.0, patience_s / 3)
        self.total = 0
        self._waits: dict[Source, _Wait] = {}
        self._recent = deque[float](maxlen=SICK_STALLS)
        self._counted: _Wait | None = None
        """The wait that was counted last, while it goes on."""
        self._count_from = -math.inf
        self._slow_at = self._stalled_at = -math.inf
        self._slowest_sync_s = 0.0

    def wake_at(self) -> float:
        return min((wait.seen_at for wait in self._waits.values()), default=math.inf) + LOOK_EVERY_S

    def watch(self, now: float, source: Source, since: float | None) -> float:
        """Waits for the source from `since`, or with None no longer. Returns the ended wait's length."""
        wait = self._waits.get(source)
        if since == (wait.began if wait else None):
            return 0.0
        if wait:
            self._advance(self._waits.pop(source), now)
            if wait is self._counted:
                self._counted, self._count_from = None, now
        if since is not None:
            self._waits[source] = _Wait(since, since)
        return wait.length_s if wait else 0.0

    def look(self, now: float) -> None:
        for wait in self._waits.values():
            self._advance(wait, now)

    def take_slowest_sync(self, now: float, length_s: float) -> None:
        """The storage node's longest sync of late. Only a rise is news."""
        rose, self._slowest_sync_s = length_s > self._slowest_sync_s, length_s
        self.look(now)
        if rose and length_s >= self.stall_s / 2 and self._is_new(now - length_s - _REPORT_DELAY_S):
            self._slow_at = now
            if length_s >= self.stall_s:
                self._count(now)
                self._stalled_at = self._count_from = now

    def forget(self) -> None:
        self._recent.clear()

    def was_slow(self, now: float) -> bool:
        """Whether anything has lately taken half as long as a stall."""
        return now - self._slow_at < WELL_AFTER_S

    def has_stalled(self, now: float) -> bool:
        return now - self._stalled_at < WELL_AFTER_S

    def are_repeated(self, now: float) -> bool:
        return len(self._recent) == SICK_STALLS and now - self._recent[0] < SICK_WINDOW_S

    def _advance(self, wait: _Wait, now: float) -> None:
        if (step_s := now - wait.seen_at) <= 0:
            return
        if step_s >= self.stall_s:
            self._count_from = now  # The storage node may have been paused too, in the middle of a sync.
        wait.seen_at = now
        wait.length_s += min(step_s, _LONGEST_STEP_S)
        if wait.length_s >= self.stall_s / 2:
            self._slow_at = now
        if wait.length_s >= self.stall_s:
            self._stalled_at = now
            if self._is_new(wait.began):
                self._count(now)
                self._counted = wait

    def _is_new(self, began: float) -> bool:
        return not self._counted and began >= self._count_from

    def _count(self, now: float) -> None:
        self.total += 1
        self._recent.append(now)
