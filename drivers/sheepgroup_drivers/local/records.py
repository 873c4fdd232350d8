"""What members append to the order log, and the rules by which all read the same views from it."""

import struct
import zlib
from collections.abc import Collection
from enum import IntEnum
from typing import NamedTuple

import msgspec

from sheepgroup.driver import Departure, Incarnation, View

MAX_MEMBERS = 256
RECORD_BYTES = 64
"""Divides the page size: the kernel cuts a write short only between pages, so no record is ever torn."""

_RANKS_BYTES = MAX_MEMBERS // 8
_FIELDS = struct.Struct(f"<B3x16sQ{_RANKS_BYTES}s")
_SPAN = struct.Struct("<QII")


class Kind(IntEnum):
    BATCH = 1
    RING_FULL = 2
    """The author's ring is full, and it wants to be woken by each member that has read this far."""
    JOIN = 3
    GOODBYE = 4
    GONE = 5
    SILENT = 6
    EXPELLED = 7


class Span(NamedTuple):
    """Where a batch lies in its author's ring."""

    start: int
    size: int
    checksum: int


class Record(NamedTuple):
    kind: int
    author: Incarnation
    view: int = 0
    """The view that the author had read. A join or a drop is ignored if another view came first."""
    body: bytes = b""

    def pack(self) -> bytes:
        fields = _FIELDS.pack(*self)
        return fields + zlib.crc32(fields).to_bytes(4)

    @staticmethod
    def unpack(data: bytes) -> Record | None:
        """None if the checksum is wrong, as it may be after a power cut."""
        fields = data[: _FIELDS.size]
        if zlib.crc32(fields).to_bytes(4) != data[_FIELDS.size :]:
            return None
        return Record(*_FIELDS.unpack(fields))

    @staticmethod
    def batch(author: Incarnation, span: Span) -> Record:
        return Record(Kind.BATCH, author, body=_SPAN.pack(*span))

    def span(self) -> Span:
        return Span(*_SPAN.unpack_from(self.body))


_DEPARTURES = {Kind[departure.name].value: departure for departure in Departure}


class Membership(msgspec.Struct):
    """The latest view at some point of the log."""

    number: int = 0
    members: tuple[Incarnation, ...] = ()

    def drop(self, author: Incarnation, kind: Kind, suspects: Collection[Incarnation]) -> Record:
        ranks = sum(1 << rank for rank, member in enumerate(self.members) if member in suspects)
        return Record(kind, author, self.number, ranks.to_bytes(_RANKS_BYTES))

    def apply(self, record: Record) -> View | None:
        """Moves on to the view that the record makes, if it makes one."""
        if record.kind == Kind.JOIN and record.view == self.number:
            return self._advance((record.author,), {})
        if record.kind == Kind.GOODBYE and record.author in self.members:
            return self._advance((), {record.author: Departure.GOODBYE})
        if record.kind > Kind.GOODBYE and record.view == self.number:
            ranks, why = int.from_bytes(record.body), _DEPARTURES[record.kind]
            return self._advance((), {who: why for rank, who in enumerate(self.members) if ranks >> rank & 1})
        return None

    def _advance(self, joined: tuple[Incarnation, ...], left: dict[Incarnation, Departure]) -> View:
        self.number += 1
        self.members = (*(member for member in self.members if member not in left), *joined)
        return View(self.number, self.members, joined, left)
