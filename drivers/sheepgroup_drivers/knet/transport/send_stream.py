"""The sending end of a stream.

Messages become one run of bytes, which is cut into packets only as it is sent. That packs small messages,
splits large ones, and lets what was lost be cut anew for a smaller MTU or another link.
"""

from collections import deque
from math import inf

from msgspec import Struct

from sheepgroup_drivers.knet.transport.congestion import CongestionController
from sheepgroup_drivers.knet.transport.wire import MESSAGE_LENGTH, STREAM_WINDOW_BYTES, Ack, Range

MAX_PTO_S = 0.25
MIN_REORDER_S = 0.001


class SentRange(Struct):
    """Packets with successive numbers, of `chunk_bytes` each."""

    number: int
    start: int
    end: int
    chunk_bytes: int
    sent_at: float


class SendStream:
    """Loss recovery, much as in QUIC. An unacknowledged byte is unsent, in flight, maybe lost, or lost.

    Data counts as lost only after a later packet has been acknowledged. If no acknowledgement comes within
    the probe timeout (PTO), one small packet is sent to draw one. So a pause or an outage causes no flood of
    retransmissions, and the loss shows even on a path that drops all large packets.
    """

    def __init__(self) -> None:
        self.congestion = CongestionController()
        self.pto_at = inf
        self.stalled_since = inf
        self._buffer = bytearray()
        self._complete = 0
        """Where the buffer begins in the stream."""
        self._sent = 0
        self._held: list[Range] = []
        self._largest_number = -1
        self._in_flight: deque[SentRange] = deque()
        self._in_flight_bytes = 0
        self._maybe_lost: deque[tuple[float, SentRange]] = deque()
        """Ranges that a later packet overtook, each with the time when it counts as lost, not reordered."""
        self._lost: deque[Range] = deque()
        self._pto_s = 0.0

    @property
    def backlog_bytes(self) -> int:
        return len(self._buffer)

    @property
    def deadline(self) -> float:
        return min(self.pto_at, self._maybe_lost[0][0]) if self._maybe_lost else self.pto_at

    def add(self, message: bytes) -> None:
        self._buffer += MESSAGE_LENGTH.pack(len(message))
        self._buffer += message

    def take(self, now: float, number: int, chunk_bytes: int) -> tuple[int, bytes] | None:
        """The offset and the bytes to send next, in packets from `number` on."""
        room = self.congestion.window_bytes - self._in_flight_bytes
        start, end = self._next_lost() or (
            self._sent,
            self._complete + min(len(self._buffer), STREAM_WINDOW_BYTES),
        )
        if end - start > room:
            # Whole packets only, unless not even one fits the window.
            end = start + (room - room % chunk_bytes or (0 if self._in_flight else room))
        if end <= start:
            return None
        if start == self._sent:
            self._sent = end
        elif end < (lost_end := self._lost.popleft()[1]):
            self._lost.appendleft((end, lost_end))
        self._in_flight.append(SentRange(number, start, end, chunk_bytes, now))
        self._in_flight_bytes += end - start
        if self.pto_at == inf:
            self._restart_pto(now)
        return start, self._read(start, end)

    def pto_data(self, now: float, size_bytes: int) -> tuple[int, bytes]:
        """The offset and first bytes that the peer lacks, to send at `pto_at`. Doubles the timeout."""
        self._pto_s = min(2 * self._pto_s, MAX_PTO_S)
        self.pto_at = now + self._pto_s
        return self._complete, self._read(self._complete, min(self._sent, self._complete + size_bytes))

    def acknowledged(self, now: float, ack: Ack) -> bool:
        """Takes an acknowledgement, and returns whether it covers anything new."""
        is_news = ack.largest_number > self._largest_number or ack.complete > self._complete
        if not self._complete <= ack.complete <= self._sent or ack.largest_number < self._largest_number:
            return False
        if ack.complete > self._complete:
            self.stalled_since = now if ack.complete < self._complete + len(self._buffer) else inf
        del self._buffer[: ack.complete - self._complete]
        self._complete, self._largest_number, self._held = ack.complete, ack.largest_number, ack.held
        self._process_acked(now)
        if self._complete == self._sent:
            self._in_flight.clear()
            self._maybe_lost.clear()
            self._in_flight_bytes, self.pto_at = 0, inf
        elif is_news:
            self._restart_pto(now)
        return is_news

    def find_losses(self, now: float) -> int:
        """Queues lost data for retransmission. Returns the size of the largest range that lost some, or 0."""
        largest = 0
        while self._maybe_lost and self._maybe_lost[0][0] <= now:
            _, sent_range = self._maybe_lost.popleft()
            if gaps := self._gaps(sent_range.start, sent_range.end):
                self._lost += gaps
                self.congestion.lost_at = now
                self.congestion.back_off(now, sent_range.sent_at)
                largest = max(largest, sent_range.end - sent_range.start)
        if largest:
            self._restart_pto(now)
        return largest

    def change_path(self, now: float, round_trip_s: float) -> None:
        self.congestion = CongestionController(round_trip_s)
        if self.pto_at < inf:
            self._restart_pto(now)
            self.pto_at = now

    def _restart_pto(self, now: float) -> None:
        self._pto_s = min(self.congestion.pto_s(now), MAX_PTO_S)
        self.pto_at = now + self._pto_s

    def _process_acked(self, now: float) -> None:
        """Packets up to the largest acknowledged are no longer in flight: each arrived or may be lost."""
        in_flight, congestion, in_flight_bytes = self._in_flight, self.congestion, self._in_flight_bytes
        while in_flight and in_flight[0].number <= self._largest_number:
            sent_range = in_flight.popleft()
            passed = (
                sent_range.start + (self._largest_number + 1 - sent_range.number) * sent_range.chunk_bytes
            )
            if passed < sent_range.end:
                in_flight.appendleft(
                    SentRange(
                        self._largest_number + 1,
                        passed,
                        sent_range.end,
                        sent_range.chunk_bytes,
                        sent_range.sent_at,
                    )
                )
                sent_range.end = passed
            if passed - sent_range.chunk_bytes < sent_range.end:
                congestion.on_round_trip(now, sent_range.sent_at)
            self._in_flight_bytes -= sent_range.end - sent_range.start
            if sent_range.end > self._complete and self._gaps(sent_range.start, sent_range.end):
                self._maybe_lost.append((now + max(MIN_REORDER_S, congestion.round_trip_s / 4), sent_range))
            else:
                congestion.on_acked(sent_range.end - sent_range.start, in_flight_bytes, sent_range.sent_at)

    def _next_lost(self) -> Range | None:
        while self._lost:
            if gaps := self._gaps(*self._lost.popleft()):
                self._lost.extendleft(reversed(gaps))
                return gaps[0]
        return None

    def _gaps(self, start: int, end: int) -> list[Range]:
        """The parts of a range that the peer is not known to have."""
        gaps, start = [], max(start, self._complete)
        for held_start, held_end in self._held:
            if held_start >= end:
                break
            if held_start > start:
                gaps.append((start, held_start))
            start = max(start, held_end)
        return [*gaps, (start, end)] if start < end else gaps

    def _read(self, start: int, end: int) -> bytes:
        return memoryview(self._buffer)[start - self._complete : end - self._complete].tobytes()
