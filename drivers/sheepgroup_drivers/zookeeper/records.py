"""What the znodes hold. A later version may add fields at the end, which this one ignores."""

import msgspec

from sheepgroup.codec import Codec
from sheepgroup.driver import Departure, Incarnation
from sheepgroup_drivers.zookeeper.layout import Position


class Seat(msgspec.Struct, frozen=True, array_like=True):
    incarnation: Incarnation
    name: str
    host: str
    port: int
    process: bytes
    """The same for all incarnations of one daemon process, of which only the newest lives."""
    lease_s: float
    spared: bool = False
    """It was lately taken for dead by mistake, so a refused connection is no longer held against it."""
    key_id: bytes = b""
    """Of its first key."""


class Ticket(msgspec.Struct, frozen=True, array_like=True):
    """A request to join."""

    seat: Seat
    restarted: bool
    """This process has not been a member yet, so a member at its address is the one that ran before it."""
    broken_group: bytes = b""
    """A group whose queue the server has lost a part of, and which must not go on."""
    last_view: tuple[bytes, int] = (b"", 0)
    """The group and the number of the last view that this process has read."""


class Roster(msgspec.Struct, frozen=True, array_like=True, tag=0):
    """A view. It is both the `roster` znode and an entry of the queue."""

    group: bytes
    number: int
    segment: int
    seats: tuple[Seat, ...]
    joined: tuple[Incarnation, ...]
    left: tuple[tuple[Incarnation, Departure], ...]
    version: int = 0
    """Of the `roster` znode, so that a member can make the next view without reading it."""

    @property
    def members(self) -> tuple[Incarnation, ...]:
        return tuple(seat.incarnation for seat in self.seats)


class Stamp(msgspec.Struct, frozen=True, array_like=True):
    """Where an entry belongs, as its sender saw the queue."""

    since: int
    """The number of the last view with joiners, from which the other fields count."""
    count: int
    """Of the sender's entries before this one."""
    read: int
    """How many entries the sender had read; `digest` covers them."""
    digest: bytes


class Batch(msgspec.Struct, frozen=True, array_like=True, tag=1):
    sender: Incarnation
    stamp: Stamp
    payloads: list[bytes]
    roll_call: int = 0
    """Unless it is 0, each other member is to append an entry."""


class Piece(msgspec.Struct, frozen=True, array_like=True, tag=2):
    """A part of a message that is too large for one znode."""

    sender: Incarnation
    stamp: Stamp
    offset: int
    data: bytes
    last: bool


class SegmentEnd(msgspec.Struct, frozen=True, array_like=True, tag=3):
    """The queue goes on at the start of the next segment."""

    group: bytes
    segment: int


Entry = Roster | Batch | Piece | SegmentEnd


class Mark(msgspec.Struct, frozen=True, array_like=True):
    """The data of a fence."""

    writes: int
    cursor: Position
    """The member needs nothing before this."""


TICKET = Codec[Ticket](Ticket)
ENTRY = Codec[Entry](Entry)
PACK = Codec[list[bytes]](list[bytes])
MARK = Codec[Mark](Mark)
FLOOR = Codec[Position](Position)
