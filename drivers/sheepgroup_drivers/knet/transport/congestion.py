"""Congestion control and round-trip estimation for one peer, much as in QUIC (RFC 9002)."""

from math import inf

from sheepgroup_drivers.knet.transport.wire import ACK_DELAY_S, STREAM_WINDOW_BYTES

MIN_WINDOW_BYTES = 16 << 10
INITIAL_WINDOW_BYTES = 64 << 10
GROWTH, MIN_GROWTH_BYTES = 1 / 32, 1500
"""How much the window grows in a round trip, once slow start is over."""
LOSS_REDUCTION_FACTOR = 0.7
MAX_QUEUE_S = 0.05
"""A longer queueing delay counts as congestion even without loss, because it delays heartbeats too."""
RECENT_LOSS_S = 0.25
MIN_SLACK_S = 0.0005


class CongestionController:
    def __init__(self, round_trip_s: float = 0.0) -> None:
        self.window_bytes = INITIAL_WINDOW_BYTES
        self.round_trip_s = round_trip_s
        self.lost_at = -inf
        self._variation_s = round_trip_s / 2
        self._min_round_trip_s = inf
        self._slow_start_threshold_bytes = STREAM_WINDOW_BYTES
        self._backed_off_at = -inf

    def pto_s(self, now: float) -> float:
        """The probe timeout (PTO): how long to wait for an acknowledgement.

        It is shorter just after a loss, when silence more likely means another loss than a delayed
        acknowledgement.
        """
        slack_s = MIN_SLACK_S if now - self.lost_at < RECENT_LOSS_S else 3 * ACK_DELAY_S
        return self.round_trip_s + 4 * self._variation_s + slack_s

    def on_round_trip(self, now: float, sent_at: float) -> None:
        sample_s = now - sent_at
        self._variation_s += (abs(sample_s - self.round_trip_s) - self._variation_s) / 4
        self.round_trip_s += (sample_s - self.round_trip_s) / 8
        # A delay that remains at the smallest window is not caused by our own data: the path has become
        # longer. Without a new minimum the window would never grow again.
        if sample_s < self._min_round_trip_s or self.window_bytes == MIN_WINDOW_BYTES:
            self._min_round_trip_s = sample_s
        if sample_s > self._min_round_trip_s + MAX_QUEUE_S:
            self.back_off(now, sent_at)

    def on_acked(self, size_bytes: int, in_flight_bytes: int, sent_at: float) -> None:
        """Grows the window if half was in use. Light traffic does not show what the path can carry."""
        if 2 * in_flight_bytes < self.window_bytes or sent_at <= self._backed_off_at:
            return
        if self.window_bytes >= self._slow_start_threshold_bytes:
            size_bytes = int(size_bytes * max(GROWTH, MIN_GROWTH_BYTES / self.window_bytes))
        self.window_bytes = min(self.window_bytes + size_bytes, STREAM_WINDOW_BYTES)

    def back_off(self, now: float, sent_at: float) -> None:
        """Shrinks the window once for all packets that were in flight together, not once for each loss."""
        if sent_at > self._backed_off_at:
            self._backed_off_at = now
            self.window_bytes = self._slow_start_threshold_bytes = max(
                MIN_WINDOW_BYTES, int(self.window_bytes * LOSS_REDUCTION_FACTOR)
            )
