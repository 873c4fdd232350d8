"""What the znodes hold. A later version may add fields at the end, which this one ignores."""

import msgspec

from sheepgroup.codec import Codec
from sheepgroup.driver import Departure, Incarnation
from sheepgroup_drivers.zookeeper.layout import Position


class MemberInfo(msgspec.Struct, frozen=True, array_like=True):
    incarnation: Incarnation
    name: str
    host: str
    port: int
    process: bytes
    """The same for all incarnations of one daemon process, of which only the newest lives."""
    lease_s: float
    probe_exempt: bool = False
    """Its port is not probed, because a refused connection recently had it taken for dead by mistake."""
    key_id: bytes = b""
    """Identifies its first key."""


class JoinRequest(msgspec.Struct, frozen=True, array_like=True):
    """A request to join."""

    info: MemberInfo
    restarted: bool
    """True until this process has been a member. A member at its address is then its dead predecessor."""
    broken_group: bytes = b""
    """A group that must end, because the server has lost a part of its queue."""
    last_view: tuple[bytes, int] = (b"", 0)
    """The group and the number of the last view that this process has read."""


class ViewRecord(msgspec.Struct, frozen=True, array_like=True, tag=0):
    """A view. It is both the `view` znode and an entry of the queue."""

    group: bytes
    number: int
    segment: int
    infos: tuple[MemberInfo, ...]
    joined: tuple[Incarnation, ...]
    left: tuple[tuple[Incarnation, Departure], ...]
    version: int = 0
    """The version of the `view` znode, so that a member can replace it without reading it."""

    @property
    def members(self) -> tuple[Incarnation, ...]:
        return tuple(info.incarnation for info in self.infos)


class Stamp(msgspec.Struct, frozen=True, array_like=True):
    """Where an entry belongs, as its sender saw the queue."""

    since: int
    """The number of the last view with joiners, from which the other fields count."""
    count: int
    """How many entries the sender has appended before this one."""
    read: int
    """How many entries the sender had read; `digest` covers them."""
    digest: bytes


class Batch(msgspec.Struct, frozen=True, array_like=True, tag=1):
    sender: Incarnation
    stamp: Stamp
    payloads: list[bytes]
    barrier: int = 0
    """If not 0, the number of a barrier request: each other member is to append an entry."""


class Fragment(msgspec.Struct, frozen=True, array_like=True, tag=2):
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


Entry = ViewRecord | Batch | Fragment | SegmentEnd


class FenceData(msgspec.Struct, frozen=True, array_like=True):
    """The data of a fence."""

    writes: int
    cursor: Position
    """The member has read all before this position, which may be trimmed."""


JOIN_REQUEST = Codec[JoinRequest](JoinRequest)
ENTRY = Codec[Entry](Entry)
PACK = Codec[list[bytes]](list[bytes])
FENCE_DATA = Codec[FenceData](FenceData)
FLOOR = Codec[Position](Position)
