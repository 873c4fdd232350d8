"""A member's lease, computed from the times of its writes that the server acknowledged. No I/O."""

import math

RENEWALS_PER_LEASE = 5
UNNOTICED_OUTAGE = 0.3
"""How late an answer may be, as a part of a lease, before the server counts as having been away."""


class Lease:
    def __init__(self, session_s: float, now: float) -> None:
        self.session_s = session_s
        """The session timeout, as the server granted it."""
        self.length_s = session_s
        """May be shortened until the member asks to join, which tells it to the others."""
        self.watched_length_s = math.inf
        """The lease of the member whose silence this one judges."""
        self.confirmed_at = -math.inf
        self.sent_at = self._answered_at = self._steady_since = now
        self._server_time_ms = 0
        self._revoked = False

    @property
    def until(self) -> float:
        return max(0.0, self.confirmed_at + self.length_s)

    @property
    def period_s(self) -> float:
        return self.length_s / RENEWALS_PER_LEASE

    @property
    def renew_at(self) -> float:
        return self.sent_at + self.period_s

    @property
    def give_up_at(self) -> float:
        """When the incarnation ends, even if the server still knows its session.

        A server that returns may have been restored to a time before this member was dropped. Nothing on
        it would show that, and carrying on would split the group.
        """
        return self.sent_at + 2 * self.session_s

    def revoke(self) -> None:
        """Ends the lease permanently: not even a write that is still in flight renews it."""
        self.confirmed_at, self._revoked = -math.inf, True

    def has_lapsed(self, now: float) -> bool:
        """Whether the others may have dropped this member for its silence."""
        return now >= self.sent_at + self.length_s

    def renew(self, sent_at: float, now: float, server_time_ms: int) -> bool:
        """Counts a fenced write that a quorum has answered, unless the answer has come too late."""
        if now >= self.give_up_at:
            return False
        if not self._is_steady(now):
            self._steady_since = now
        self.sent_at, self._answered_at, self._server_time_ms = sent_at, now, server_time_ms
        self.confirmed_at = -math.inf if self._revoked else sent_at
        return True

    def to_local_time(self, server_time_ms: int, earliest: float, latest: float) -> float:
        """Converts a server timestamp to our clock, within bounds in case the server's clock has jumped."""
        return min(max(self._answered_at + (server_time_ms - self._server_time_ms) / 1000, earliest), latest)

    def observed_s(self, since: float, now: float) -> float:
        """The time since `since` in which our own writes were answered without a gap.

        Only this counts as another member's silence, since at other times the server may have been down.
        """
        return now - max(since, self._steady_since) if self._is_steady(now) else 0.0

    def _is_steady(self, now: float) -> bool:
        # An outage that is short for our own lease may be long enough to end the watched member's.
        late_s = UNNOTICED_OUTAGE * min(self.length_s, self.watched_length_s)
        return now - self._answered_at <= self.period_s + late_s
