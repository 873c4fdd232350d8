"""Keeps a node whose storage node fails at every start from joining and leaving without end."""

import logging
import math

logger = logging.getLogger(__name__)

FIRST_DELAY_S = 0.25
LONGEST_DELAY_S = 30.0
STABLE_AFTER_S = 30.0
"""A failure after so long in the group is no repeat."""


class JoinBackoff:
    def __init__(self) -> None:
        self.delay_s = 0.0
        """How long the storage node must work before the node joins."""
        self._failures = 0
        self._cause = ""
        self._entered_at: float | None = None
        self._logged = ("", -math.inf)

    @property
    def explanation(self) -> str:
        return (
            f"Its storage node has failed {self._failures:,} times in a row; last, {self._cause}. "
            f"The node joins again once that has worked for {self.delay_s:g} s."
            if self.delay_s
            else ""
        )

    def entered(self, now: float) -> None:
        # A return after silence follows no failure, so the time that has passed without one still counts.
        if self._entered_at is None:
            self._entered_at = now

    def failed(self, now: float, cause: str) -> None:
        """The delay grows only if it was too short to keep the node out, so a cure takes effect quickly."""
        entered_at, self._entered_at = self._entered_at, None
        if entered_at is not None and now - entered_at >= STABLE_AFTER_S:
            self._failures, self.delay_s, self._logged = 0, 0.0, ("", -math.inf)
        if self._failures and (entered_at is not None or not self.delay_s):
            self.delay_s = min(max(2 * self.delay_s, FIRST_DELAY_S), LONGEST_DELAY_S)
        self._failures, self._cause = self._failures + 1, cause
        logged_cause, logged_at = self._logged
        # A cause may differ each time, by a process id or a time in it.
        if self.delay_s and cause != logged_cause and now - logged_at >= STABLE_AFTER_S:
            self._logged = cause, now
            logger.warning(
                "The storage node fails again and again, so this node backs off: %s. "
                "See its log. `sheepgroup cluster info` shows the count and the delay.",
                cause,
            )
