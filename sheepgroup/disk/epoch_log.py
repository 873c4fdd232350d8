"""The epoch log on disk. Frames are only appended; a later frame may replace records not yet served.

The file's header holds the floor: the offset of the last frame with records. All before it was synced
earlier, so a bad frame there is damage, and not a torn write. For the last frame, the tail file tells which
of the two it is.
"""

import struct
from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from zlib import crc32

from sheepgroup.codec import DecodeError
from sheepgroup.disk import frames
from sheepgroup.disk.files import HOW_TO_MEND, PREAMBLE_BYTES, File, check_preamble, preamble
from sheepgroup.disk.tail import Tail, read_tail, write_tail
from sheepgroup.errors import Damaged
from sheepgroup.group.log import LogWrite
from sheepgroup.group.records import Entry

_MAGIC = b"SHEEPGRP LOG"
_SCAN_BYTES = 2 * frames.MAX_FRAME_BYTES
_USUAL_FRAME_BYTES = 2048
_FLOOR = struct.Struct("<QI")
_HEAD_BYTES = PREAMBLE_BYTES + _FLOOR.size


def _encode_floor(floor: int) -> bytes:
    return _FLOOR.pack(floor, crc32(floor.to_bytes(8, "little")))


def read_floor(head: bytes) -> int:
    """The offset up to which the log must be intact; 0 if a torn write has made the field unreadable."""
    stored = head[PREAMBLE_BYTES:_HEAD_BYTES]
    floor = int.from_bytes(stored[:8], "little")
    return floor if stored == _encode_floor(floor) else 0


def whole_log(writes: Sequence[LogWrite]) -> bytes:
    """The content of a log that is written in one piece, and so has nothing that could be torn."""
    content = b"".join(map(frames.encode_frame, writes))
    return preamble(_MAGIC) + _encode_floor(_HEAD_BYTES + len(content)) + content


EMPTY_LOG = whole_log(())


class EpochLog:
    """Checks every checksum on opening, and keeps only an index in memory."""

    def __init__(self, file: File, name: str, tail_file: File | None = None) -> None:
        self.name = name
        self.last_term = 0
        self.served_term = 0
        self.lost_term = 0
        self.torn_bytes = 0
        """What a broken last write left behind. It is ignored, and cut off by the next write."""
        self.restored_bytes = 0
        """How much the log's own file lacked, and was taken from the tail file."""
        self.create_tail_file: Callable[[], File] | None = None
        """Called before the first write, if there is no tail file yet."""
        self._file, self._tail_file = file, tail_file
        self._end = _HEAD_BYTES
        self._checksums = 0
        self._last_records = (_HEAD_BYTES, 0)
        """The offset of the last frame with records, and the sum of the checksums before it."""
        self._restored: dict[int, bytes] = {}
        """By offset, the frames that only the tail file has so far."""
        # Frame i lies at _offsets[i], and holds the terms from _first_terms[i] up to those of frame i + 1.
        self._first_terms = array("Q")
        self._offsets = array("Q")
        self._entries_at = lru_cache(maxsize=4)(self._read_frame)
        # Read the tail file first. A running daemon writes it last, so the log will not seem to lag it.
        self._found_tail = read_tail(tail_file) if tail_file else None
        self._scan()
        if self._found_tail:
            self._restore(self._found_tail)

    def entry(self, term: int) -> Entry:
        assert 1 <= term <= self.last_term
        frame = bisect_right(self._first_terms, term) - 1
        return self._entries_at(self._offsets[frame])[term - self._first_terms[frame]]

    def entries(self, first_term: int = 1, last_term: int | None = None) -> Iterator[Entry]:
        return map(self.entry, range(first_term, (self.last_term if last_term is None else last_term) + 1))

    def verify(self) -> None:
        """Checks that the records are one chain, which opening leaves out as too slow."""
        parent = b""
        for term, entry in enumerate(self.entries(), 1):
            try:
                chained = (entry.record.term, entry.record.parent) == (term, parent)
            except DecodeError:
                chained = False
            if not chained:
                raise Damaged(
                    f"{self.name} is damaged: record {term} does not follow from the one before it."
                )
            parent = entry.hash

    def make_durable(self) -> None:
        """Writes the end of the log again and syncs it. Call it before the node relies on what it read.

        After a failed sync the page cache shows bytes that the disk never got, and a further sync skips them.
        The node could then announce a record that the next power cut takes away.
        """
        head, own_end = self._file.read(0, _HEAD_BYTES), self._end - self.restored_bytes
        self._file.write(0, head)
        # With no tail file, rewrite it all: format 1 may have left unsynced bytes anywhere.
        for start in range(self._found_tail.start if self._found_tail else _HEAD_BYTES, own_end, _SCAN_BYTES):
            self._file.write(start, self._file.read(start, min(_SCAN_BYTES, own_end - start)))
        self._file.sync()
        for offset, frame in self._restored.items():
            self._append(offset, frame)
            self._file.sync()  # One at a time, since only the last frame may be torn.
        self._restored = {}
        if self._tail_file:
            found, tail = self._found_tail, self._tail_with(b"", self.served_term)
            # Rewrite a current tail byte for byte, so that a node which is refused has changed no file.
            write_tail(self._tail_file, found if found and found.frames == tail.frames else tail)
            self._tail_file.sync()

    def store(self, write: LogWrite) -> bytes:
        """Makes a write durable. It blocks, and may run in a thread while the log is read."""
        if not self._tail_file and self.create_tail_file:
            self._tail_file = self.create_tail_file()
        frame = frames.encode_frame(write)
        self._append(self._end, frame)
        if write.entries:
            self._file.write(PREAMBLE_BYTES, _encode_floor(self._end))
            tail = Tail(self._end, self._checksums, self._end, write.served_term, frame)
        else:
            tail = self._tail_with(frame, write.served_term)
        if not self._tail_file:
            self._file.sync()
            return frame
        # The two syncs may end in either order. If only the tail file's does, the next start completes the
        # log from it.
        write_tail(self._tail_file, tail)
        wait_for_tail = self._tail_file.start_sync()
        self._file.sync()
        wait_for_tail()
        return frame

    def commit(self, frame: bytes) -> None:
        """Shows readers what `store` has returned."""
        header = frames.header_at(frame, 0)
        assert header is not None
        self._index(header)

    def _append(self, offset: int, frame: bytes) -> None:
        if self.torn_bytes:
            self._file.truncate(offset)
            self._file.sync()
            self.torn_bytes = 0
        self._file.write(offset, frame)

    def _tail_with(self, frame: bytes, served_term: int) -> Tail:
        start, checksums = self._last_records
        return Tail(
            start, checksums, self._end, served_term, self._file.read(start, self._end - start) + frame
        )

    def _restore(self, tail: Tail) -> None:
        if self._end < (tail.start if tail.frames else tail.synced_bytes):
            raise Damaged(
                f"{self.name} is damaged: this node has lost state. The log is cut short or is an older "
                f"copy: it ends at term {self.last_term}, and this node wrote more and served term "
                f"{tail.served_term}; {HOW_TO_MEND}."
            )
        while header := frames.header_at(tail.frames, offset := self._end - tail.start):
            size = frames.HEADER.size + header.body_bytes
            self._restored[self._end] = tail.frames[offset : offset + size]
            self.restored_bytes += size
            self._index(header)

    def _scan(self) -> None:
        # Read the floor before the size. In the other order, a running daemon could move the floor past the
        # size that was read, and the log would seem cut short.
        head = self._file.read(0, _HEAD_BYTES)
        size = self._file.size()
        check_preamble(head, _MAGIC, self.name, HOW_TO_MEND)
        while self._end < size:
            start = self._end
            data = self._file.read(start, min(_SCAN_BYTES, size - start))
            offset = 0
            while header := frames.header_at(data, offset):
                if header.body_bytes and not frames.body_at(data, offset, header):
                    break
                self._index(header)
                offset = self._end - start
            if not offset:
                if not frames.is_torn(data):
                    raise self._damage(start)
                self.torn_bytes = len(data)
                break
        if self._end < read_floor(head) or size < _HEAD_BYTES:
            raise self._damage(self._end)

    def _index(self, header: frames.Header) -> None:
        _, body_bytes, records, first_term, served_term, lost_term, _, checksum = header
        last_term, tail = first_term + records - 1, self._found_tail
        if not self.served_term < first_term <= self.last_term + 1 or not (
            self.served_term <= served_term <= last_term
        ):
            raise self._damage(self._end)
        end = self._end + frames.HEADER.size + body_bytes
        if tail and self._end <= tail.start < end and (self._end, self._checksums) != tail[:2]:
            raise Damaged(
                f"{self.name} is damaged: it is not the log that this node last wrote; {HOW_TO_MEND}."
            )
        if records:
            self._last_records = (self._end, self._checksums)
            while self._first_terms and self._first_terms[-1] >= first_term:
                self._first_terms.pop()
                self._offsets.pop()
            self._first_terms.append(first_term)
            self._offsets.append(self._end)
        self.last_term, self.served_term, self.lost_term = last_term, served_term, lost_term
        self._end, self._checksums = end, self._checksums + checksum

    def _read_frame(self, offset: int) -> list[Entry]:
        frame = self._restored.get(offset) or self._file.read(offset, _USUAL_FRAME_BYTES)
        if header := frames.header_at(frame, 0):
            if (size := frames.HEADER.size + header.body_bytes) > len(frame):
                frame = self._file.read(offset, size)
            if body := frames.body_at(frame, 0, header):
                return frames.decode_body(body)
        raise self._damage(offset)

    def _damage(self, offset: int) -> Damaged:
        return Damaged(f"{self.name} is damaged at byte {offset}; {HOW_TO_MEND}.")
