"""The receiving end of a stream: puts bytes in order, cuts them into messages, and acknowledges."""

from bisect import bisect_left, bisect_right
from math import inf
from operator import itemgetter

from sheepgroup.codec import DecodeError
from sheepgroup_drivers.knet.transport.wire import (
    ACK_DELAY_S,
    MAX_ACK_RANGES,
    MAX_MESSAGE_BYTES,
    MESSAGE_LENGTH,
    STREAM_WINDOW_BYTES,
    Ack,
    Range,
)

ACK_EVERY_BYTES = 8 << 10
MAX_HELD_RANGES = 1024


class ReceiveStream:
    def __init__(self) -> None:
        self.ack_at = inf
        self._buffer = bytearray()
        """The stream from the first unfinished message on, with zeros in its gaps."""
        self._base = 0
        self._complete = 0
        self._held: list[Range] = []
        """The ranges that have arrived beyond the first gap: sorted, and merged where they touch."""
        self._largest_number = 0
        self._acknowledged = 0

    def add(self, now: float, number: int, offset: int, data: bytes) -> list[bytes]:
        """Gives the messages that are now whole. `number` is that of the last packet in `data`."""
        if number > self._largest_number:
            self._largest_number = number
        if offset == self._complete and not self._held:
            self._buffer += data
            self._complete += len(data)
            if self._complete - self._acknowledged >= ACK_EVERY_BYTES:
                self.ack_at = now
            elif self.ack_at == inf:
                self.ack_at = now + ACK_DELAY_S
        else:
            self._add_out_of_order(offset, data)
            self.ack_at = now
        return self._take_messages()

    def acknowledge(self) -> Ack:
        self.ack_at, self._acknowledged = inf, self._complete
        return Ack(self._complete, self._largest_number, self._held[:MAX_ACK_RANGES])

    def _add_out_of_order(self, offset: int, data: bytes) -> None:
        start, end, held = max(offset, self._complete), offset + len(data), self._held
        if not start < end <= self._complete + STREAM_WINDOW_BYTES:
            return
        first, past = bisect_left(held, start, key=itemgetter(1)), bisect_right(held, end, key=itemgetter(0))
        if first == past and start > self._complete and len(held) >= MAX_HELD_RANGES:
            return
        self._buffer += bytes(max(0, start - self._base - len(self._buffer)))
        self._buffer[start - self._base : end - self._base] = data[start - offset :]
        if first < past:
            start, end = min(start, held[first][0]), max(end, held[past - 1][1])
        held[first:past] = [(start, end)]
        if start == self._complete:
            self._complete = held.pop(0)[1]

    def _take_messages(self) -> list[bytes]:
        messages = []
        at, ready = 0, self._complete - self._base
        with memoryview(self._buffer) as view:
            while (start := at + MESSAGE_LENGTH.size) <= ready:
                (length,) = MESSAGE_LENGTH.unpack_from(view, at)
                if length > MAX_MESSAGE_BYTES:
                    raise DecodeError(f"a message of {length} bytes")
                if start + length > ready:
                    break
                at = start + length
                messages.append(view[start:at].tobytes())
        del self._buffer[:at]
        self._base += at
        return messages
