"""The order log: records of one size in segments of one length, ordered by `O_APPEND`.

A segment starts with the membership at that point, so a joiner reads only the latest. A record that lands
past a segment's end is ignored, and its author appends it again to the next segment.
"""

import os
import zlib
from collections.abc import Iterator

from sheepgroup.codec import Codec
from sheepgroup.driver import Incarnation, View
from sheepgroup_drivers.local.folder import PRIVATE_FILE, Folder
from sheepgroup_drivers.local.records import RECORD_BYTES, Membership, Record

SEGMENT_RECORDS = 4096
HEADER_BYTES = 8192
_SEGMENT_BYTES = HEADER_BYTES + SEGMENT_RECORDS * RECORD_BYTES
_MAGIC = b"sheepgroup local 1\n"
_MEMBERSHIP = Codec[Membership](Membership)


class LogLost(Exception):
    """The part of the log that this reader needs has been removed."""


class Unreadable(Exception):
    def __init__(self, segment: int) -> None:
        self.segment = segment


def start_segment(folder: Folder, number: int, membership: Membership, author: Incarnation) -> None:
    """Makes the segment, whole or not at all, unless it is there."""
    if folder.segment(number).exists():
        return
    body = _MEMBERSHIP.encode(membership)
    header = _MAGIC + len(body).to_bytes(4) + zlib.crc32(body).to_bytes(4) + body
    temporary = folder.temporary(author)
    try:
        with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, PRIVATE_FILE), "wb") as file:
            file.write(header.ljust(HEADER_BYTES, b"\0"))
        os.link(temporary, folder.segment(number))
    except FileExistsError:
        pass
    finally:
        temporary.unlink(missing_ok=True)


def _read_membership(descriptor: int) -> Membership | None:
    header = os.pread(descriptor, HEADER_BYTES, 0)
    if len(header) < HEADER_BYTES or not header.startswith(_MAGIC):
        return None
    rest = header[len(_MAGIC) :]
    body = rest[8 : 8 + int.from_bytes(rest[:4])]
    whole = body and zlib.crc32(body).to_bytes(4) == rest[4:8]
    return _MEMBERSHIP.decode(body) if whole and os.fstat(descriptor).st_size % RECORD_BYTES == 0 else None


class OrderLog:
    def __init__(self, folder: Folder, reader: Incarnation) -> None:
        """Opens the log at the start of its latest segment."""
        self._folder, self._reader = folder, reader
        if not folder.segments():
            start_segment(folder, 1, Membership(), reader)
        self._segment = max(folder.segments(), default=1)
        self._file = self._open(self._segment)
        try:
            # A member that was paused for long may have recreated a removed segment. Such a copy is never the
            # latest, so check that this one is.
            if folder.segments()[-1:] != [self._segment]:
                raise LogLost
            membership = _read_membership(self._file)
            if membership is None:
                raise Unreadable(self._segment)
        except BaseException:
            self.close()
            raise
        self.membership = membership
        self.position = self._segment * SEGMENT_RECORDS
        """The position of the next record to read. `membership` reflects all records before it."""

    def close(self) -> None:
        os.close(self._file)

    def append(self, record: Record) -> int | None:
        """The record's position, or None if the segment is full: then read on, and append again."""
        os.write(self._file, record.pack())
        end = os.lseek(self._file, 0, os.SEEK_CUR)
        if end > _SEGMENT_BYTES:
            return None
        return self._segment * SEGMENT_RECORDS + (end - HEADER_BYTES) // RECORD_BYTES - 1

    def read(self) -> Iterator[tuple[int, Record, View | None]]:
        """Each new record up to the end of the log, with its position and the view that it makes."""
        while True:
            status = os.fstat(self._file)
            start = HEADER_BYTES + self.position % SEGMENT_RECORDS * RECORD_BYTES
            size = min(status.st_size, _SEGMENT_BYTES) - start
            data = os.pread(self._file, size, start) if size > 0 else b""
            for offset in range(0, len(data), RECORD_BYTES):
                self.position += 1
                if record := Record.unpack(data[offset : offset + RECORD_BYTES]):
                    yield self.position - 1, record, self.membership.apply(record)
            if not status.st_nlink or size < 0:
                raise LogLost
            if start + len(data) < _SEGMENT_BYTES:
                return
            self._open_next_segment()

    def _open_next_segment(self) -> None:
        start_segment(self._folder, self._segment + 1, self.membership, self._reader)
        previous, self._file = self._file, self._open(self._segment + 1)
        self._segment += 1
        removed = not os.fstat(previous).st_nlink
        os.close(previous)
        if removed:
            # The previous segment was removed, so the next may have been too. Then the file just opened is an
            # empty one that `start_segment` has recreated.
            raise LogLost

    def _open(self, segment: int) -> int:
        try:
            return os.open(self._folder.segment(segment), os.O_RDWR | os.O_APPEND)
        except FileNotFoundError:
            raise LogLost from None
