"""A member's lease, computed from the times of its writes that the server acknowledged. No I/O."""

RENEWALS_PER_LEASE = 5


class Lease:
    def __init__(self, length_s: float, now: float) -> None:
        self.length_s = length_s
        self.period_s = length_s / RENEWALS_PER_LEASE
        self.until = 0.0
        self._sent_at = self._answered_at = self._steady_since = now
        self._server_time_ms = 0
        self._revoked = False

    @property
    def renew_at(self) -> float:
        return self._sent_at + self.period_s

    @property
    def give_up_at(self) -> float:
        """When the incarnation ends, even if the server still knows its session.

        A server that returns may have been restored to a time before this member was dropped. Nothing on
        it would show that, and carrying on would split the group.
        """
        return self._sent_at + 2 * self.length_s

    def revoke(self) -> None:
        """Ends the lease permanently: not even a write that is still in flight renews it."""
        self.until, self._revoked = 0.0, True

    def has_lapsed(self, now: float) -> bool:
        """Whether the others may have dropped this member for its silence."""
        return now >= self._sent_at + self.length_s

    def renew(self, sent_at: float, now: float, server_time_ms: int) -> bool:
        """Counts a fenced write that a quorum has answered, unless the answer has come too late."""
        if now >= self.give_up_at:
            return False
        if not self._is_steady(now):
            self._steady_since = now
        self._sent_at, self._answered_at, self._server_time_ms = sent_at, now, server_time_ms
        self.until = 0.0 if self._revoked else sent_at + self.length_s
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
        return now - self._answered_at <= self.length_s / 2
