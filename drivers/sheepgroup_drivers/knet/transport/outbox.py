"""The sending end of a stream.

Messages become one run of bytes, which is cut into packets only as it is sent. That packs small messages,
splits large ones, and lets what was lost be cut anew for a smaller MTU or another link.
"""

from collections import deque
from math import inf

from msgspec import Struct

from sheepgroup_drivers.knet.transport.congestion import Congestion
from sheepgroup_drivers.knet.transport.wire import MESSAGE_LENGTH, STREAM_WINDOW_BYTES, Ack, Range

MAX_NUDGE_INTERVAL_S = 0.25
MIN_REORDER_S = 0.001


class Flight(Struct):
    """Packets with successive numbers, of `chunk_bytes` each."""

    number: int
    start: int
    end: int
    chunk_bytes: int
    sent_at: float


class Outbox:
    """A byte that the peer may lack is unsent, in flight, overtaken or lost.

    Only an acknowledgement of a later packet makes it lost. When none comes, one small packet nudges the
    peer for it; so a pause or an outage causes no flood, and a black hole cannot hide the loss.
    """

    def __init__(self) -> None:
        self.congestion = Congestion()
        self.nudge_at = inf
        self.stalled_since = inf
        self._buffer = bytearray()
        self._complete = 0
        """Where the buffer begins in the stream."""
        self._sent = 0
        self._held: list[Range] = []
        self._newest = -1
        self._flights: deque[Flight] = deque()
        self._in_flight_bytes = 0
        self._overtaken: deque[tuple[float, Flight]] = deque()
        """With the time at which each counts as lost."""
        self._lost: deque[Range] = deque()
        self._nudge_interval_s = 0.0

    @property
    def backlog_bytes(self) -> int:
        return len(self._buffer)

    @property
    def deadline(self) -> float:
        return min(self.nudge_at, self._overtaken[0][0]) if self._overtaken else self.nudge_at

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
            end = start + (room - room % chunk_bytes or (0 if self._flights else room))
        if end <= start:
            return None
        if start == self._sent:
            self._sent = end
        elif end < (lost_end := self._lost.popleft()[1]):
            self._lost.appendleft((end, lost_end))
        self._flights.append(Flight(number, start, end, chunk_bytes, now))
        self._in_flight_bytes += end - start
        if self.nudge_at == inf:
            self._expect_answer(now)
        return start, self._read(start, end)

    def nudge(self, now: float, size_bytes: int) -> tuple[int, bytes]:
        """The first bytes that the peer lacks. For when `nudge_at` has come."""
        self._nudge_interval_s = min(2 * self._nudge_interval_s, MAX_NUDGE_INTERVAL_S)
        self.nudge_at = now + self._nudge_interval_s
        return self._complete, self._read(self._complete, min(self._sent, self._complete + size_bytes))

    def acknowledged(self, now: float, ack: Ack) -> bool:
        """Whether it brought news."""
        is_news = ack.newest > self._newest or ack.complete > self._complete
        if not self._complete <= ack.complete <= self._sent or ack.newest < self._newest:
            return False
        if ack.complete > self._complete:
            self.stalled_since = now if ack.complete < self._complete + len(self._buffer) else inf
        del self._buffer[: ack.complete - self._complete]
        self._complete, self._newest, self._held = ack.complete, ack.newest, ack.held
        self._land_flights(now)
        if self._complete == self._sent:
            self._flights.clear()
            self._overtaken.clear()
            self._in_flight_bytes, self.nudge_at = 0, inf
        elif is_news:
            self._expect_answer(now)
        return is_news

    def find_losses(self, now: float) -> int:
        """Gives the size of the largest flight that has now lost something, or 0."""
        largest = 0
        while self._overtaken and self._overtaken[0][0] <= now:
            _, flight = self._overtaken.popleft()
            if gaps := self._gaps(flight.start, flight.end):
                self._lost += gaps
                self.congestion.lost_at = now
                self.congestion.back_off(now, flight.sent_at)
                largest = max(largest, flight.end - flight.start)
        if largest:
            self._expect_answer(now)
        return largest

    def change_path(self, now: float, round_trip_s: float) -> None:
        self.congestion = Congestion(round_trip_s)
        if self.nudge_at < inf:
            self._expect_answer(now)
            self.nudge_at = now

    def _expect_answer(self, now: float) -> None:
        self._nudge_interval_s = min(self.congestion.patience_s(now), MAX_NUDGE_INTERVAL_S)
        self.nudge_at = now + self._nudge_interval_s

    def _land_flights(self, now: float) -> None:
        """Whatever was sent before the newest packet that arrived has either arrived or been overtaken."""
        flights, congestion, in_flight_bytes = self._flights, self.congestion, self._in_flight_bytes
        while flights and flights[0].number <= self._newest:
            flight = flights.popleft()
            passed = flight.start + (self._newest + 1 - flight.number) * flight.chunk_bytes
            if passed < flight.end:
                flights.appendleft(
                    Flight(self._newest + 1, passed, flight.end, flight.chunk_bytes, flight.sent_at)
                )
                flight.end = passed
            if passed - flight.chunk_bytes < flight.end:
                congestion.measured(now, flight.sent_at)
            self._in_flight_bytes -= flight.end - flight.start
            if flight.end > self._complete and self._gaps(flight.start, flight.end):
                self._overtaken.append((now + max(MIN_REORDER_S, congestion.round_trip_s / 4), flight))
            else:
                congestion.delivered(flight.end - flight.start, in_flight_bytes, flight.sent_at)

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
