"""What knet daemons say to each other. Inside a view, a member is named by its place in the roster."""

from typing import ClassVar

import msgspec

from sheepgroup.driver import Departure, Incarnation

PeerId = bytes
"""One daemon process, through all its incarnations."""
GroupId = bytes
"""The incarnation that founded the group."""

# A beat holds a byte for each member, and must fit the smallest datagram.
MAX_MEMBERS = 256
MAX_EXPELS = 32


class _Value(msgspec.Struct, frozen=True, array_like=True, gc=False):
    pass


class Member(_Value, frozen=True):
    incarnation: Incarnation
    peer: PeerId
    generation: int
    """Grows whenever an incarnation of this process ends, so a greater one proves that this one has."""
    name: str
    addresses: tuple[str, ...]
    timeout_s: float


class Standing(_Value, frozen=True):
    admitted: tuple[Incarnation, ...] = ()
    running: bool = False
    basis: tuple[int, int] = (0, 0)
    """The view and slot that its author had delivered, so that a slow member cannot undo a later standing."""


class Part(_Value, frozen=True):
    sender: int
    payloads: tuple[bytes, ...] | None
    """None in the copy for the sender, who has them."""


class HealthReport(_Value, frozen=True):
    """What a member has to say about itself and the others."""

    suspicions: bytes = b""
    """An `Suspicion` of each member; empty when all is well."""
    expels: tuple[int, ...] = ()
    promised: int = 0
    recently_isolated: bool = False
    leaving: bool = False


HEALTHY = HealthReport()


class GroupInfo(_Value, frozen=True):
    """A group, as it is shown to outsiders."""

    group: GroupId
    view: int
    size: int
    running: bool
    open: bool
    """Whether it can decide views, as far as the speaker knows."""

    @property
    def precedence(self) -> tuple[bool, int, bytes]:
        """When groups meet, the one of highest rank stays."""
        return self.running, self.size, self.group


class Packet(_Value, frozen=True):
    reliable: ClassVar[bool] = True


class Hello(Packet, frozen=True, tag=1):
    reliable: ClassVar[bool] = False
    generation: int
    incarnation: Incarnation | None
    group_info: GroupInfo | None
    wants_reply: bool
    is_reply: bool


class ConfigRequest(Packet, frozen=True, tag=2):
    pass


class ViewConfig(Packet, frozen=True, tag=3):
    """A view: proposed inside a ballot, and decided when it travels alone."""

    group: GroupId
    view: int
    members: tuple[Member, ...]
    joined: int
    """How many members, counted from the end, are new."""
    left: tuple[tuple[Incarnation, Departure], ...]
    cut: int
    """The last slot of the view before that is delivered."""
    standing: Standing


class JoinRequest(Packet, frozen=True, tag=4):
    group: GroupId
    since: int
    """A view that the applicant was not in, and before which it had not applied."""
    member: Member
    merging_peers: tuple[PeerId, ...]
    """Those who come from the same dissolved group."""


class JoinDeferred(Packet, frozen=True, tag=5):
    reliable: ClassVar[bool] = False
    reason: str


class Dropped(Packet, frozen=True, tag=6):
    reliable: ClassVar[bool] = False
    incarnation: Incarnation
    departure: Departure | None


class InView(Packet, frozen=True):
    """Means something only to members of the same view."""

    group: GroupId
    view: int


class Heartbeat(InView, frozen=True, tag=7):
    reliable: ClassVar[bool] = False
    incarnation: Incarnation
    timestamp: float
    echo: float | None
    """The receiver's latest stamp: the sender had then accepted no successor of this view."""
    wants_reply: bool
    health: HealthReport


class Submit(InView, frozen=True, tag=8):
    number: int
    standing: Standing | None
    payloads: tuple[bytes, ...]


class Order(InView, frozen=True, tag=9):
    slot: int
    standing: Standing | None
    parts: tuple[Part, ...]


class SlotAck(InView, frozen=True, tag=10):
    slot: int


class Stable(InView, frozen=True, tag=11):
    slot: int


class Prepare(InView, frozen=True, tag=12):
    ballot: int


class Promise(InView, frozen=True, tag=13):
    ballot: int
    received: int
    accepted_ballot: int
    accepted: ViewConfig | None


class Accept(InView, frozen=True, tag=14):
    ballot: int
    config: ViewConfig


class Accepted(InView, frozen=True, tag=15):
    ballot: int


class Disband(InView, frozen=True, tag=16):
    """Asks the members to end their incarnations: to follow `introducer` into its group, or to end a stall."""

    introducer: tuple[PeerId, tuple[str, ...]] | None


AnyPacket = (
    Hello
    | ConfigRequest
    | ViewConfig
    | JoinRequest
    | JoinDeferred
    | Dropped
    | Heartbeat
    | Submit
    | Order
    | SlotAck
    | Stable
    | Prepare
    | Promise
    | Accept
    | Accepted
    | Disband
)
