"""The packets that knet daemons exchange. Within a view a member is named by its rank: 0 is the oldest.

Structs are encoded as arrays with integer tags. The order of fields is on the wire; their names are not.

A daemon of another version must be able to enter one view, to learn there that it is refused. So a new field
goes last, with a default, and none goes into `Member`, `Standing` or `ViewConfig`: an older daemon would send
those on without it.
"""

from typing import ClassVar

import msgspec

from sheepgroup.driver import Departure, Incarnation

PeerId = bytes
"""One daemon process, through all its incarnations."""
GroupId = bytes
"""The incarnation that founded the group."""

# A heartbeat holds a byte for each member, and must fit the smallest datagram.
MAX_MEMBERS = 256
MAX_EXPELS = 32


class _Value(msgspec.Struct, frozen=True, array_like=True, gc=False):
    pass


class Member(_Value, frozen=True):
    incarnation: Incarnation
    peer: PeerId
    generation: int
    """How many incarnations this process has ended. Seeing a higher number proves that this one is over."""
    name: str
    addresses: tuple[str, ...]
    patience_s: float
    """The longest that its timeout can be, and its timeout until a heartbeat names another."""


class Standing(_Value, frozen=True):
    """What the group layer last gave to `set_standing`: which members vote, and whether the group runs."""

    admitted: tuple[bytes, ...] = ()
    """The voters' incarnations. If zones are counted, each comes once more, followed by its zone's number."""
    running: bool = False
    basis: tuple[int, int] = (0, 0)
    """The view and slot that its author had delivered, so a slow member cannot undo a newer standing."""


class Part(_Value, frozen=True):
    """One sender's messages within a slot."""

    sender: int
    payloads: tuple[bytes, ...] | None
    """None in the copy that goes back to their sender, which still has them."""


class HealthReport(_Value, frozen=True):
    """What a member reports in each heartbeat: whom it suspects or wants expelled, and its own state."""

    suspicions: bytes = b""
    """One byte for each rank: its `Suspicion`, or 0. Empty if nobody is suspected."""
    expels: tuple[int, ...] = ()
    promised: int = 0
    recently_isolated: bool = False
    leaving: bool = False
    watches_all: bool = False
    """From a member that would rely on the relays, but cannot now."""
    excluded: bool = False
    """From a relay that expects the next view to leave it out, and so will not propose it."""


HEALTHY = HealthReport()


class GroupInfo(_Value, frozen=True):
    """What a member tells non-members about its group."""

    group: GroupId
    view: int
    size: int
    running: bool
    open: bool
    """Whether it has a quorum and can take joiners, as far as the sender knows."""

    @property
    def precedence(self) -> tuple[bool, int, bytes]:
        """When two groups meet, the one with the lower precedence dissolves and joins the other."""
        return self.running, self.size, self.group


class Packet(_Value, frozen=True):
    reliable: ClassVar[bool] = True


class Hello(Packet, frozen=True, tag=1):
    """Discovery: who the sender is, and which group it is in, if any."""

    reliable: ClassVar[bool] = False
    generation: int
    incarnation: Incarnation | None
    group_info: GroupInfo | None
    wants_reply: bool
    is_reply: bool


class ConfigRequest(Packet, frozen=True, tag=2):
    pass


class ViewConfig(Packet, frozen=True, tag=3):
    """The members of a view. Inside a Paxos message it is a proposal; sent alone, it is decided."""

    group: GroupId
    view: int
    members: tuple[Member, ...]
    joined: int
    """How many members, counted from the end, are new."""
    left: tuple[tuple[Incarnation, Departure], ...]
    cut: int
    """The last slot of the previous view that is delivered. Later slots are discarded."""
    standing: Standing


class JoinRequest(Packet, frozen=True, tag=4):
    group: GroupId
    since: int
    """The group's view when the joiner first asked. It was not a member of that or any earlier one."""
    member: Member
    merging_peers: tuple[PeerId, ...]
    """The members of the joiner's dissolved group, which will ask to join too."""


class JoinDeferred(Packet, frozen=True, tag=5):
    reliable: ClassVar[bool] = False
    reason: str


class Dropped(Packet, frozen=True, tag=6):
    reliable: ClassVar[bool] = False
    incarnation: Incarnation
    departure: Departure | None


class InView(Packet, frozen=True):
    """A packet that is valid only between members of the same view."""

    group: GroupId
    view: int


class Heartbeat(InView, frozen=True, tag=7):
    reliable: ClassVar[bool] = False
    incarnation: Incarnation
    timestamp: float
    echo: float | None
    """The receiver's latest timestamp, to renew its lease. None once the sender accepts a next view."""
    wants_reply: bool
    health: HealthReport
    timeout_s: float = 0.0
    """How long the sender may be silent. 0 stands for its patience."""
    confirmed: float | None = None
    """From a relay: a timestamp of the receiver's from which its lease may count."""


class Submit(InView, frozen=True, tag=8):
    """From a member to the sequencer: messages to put in order."""

    number: int
    standing: Standing | None
    payloads: tuple[bytes, ...]


class Order(InView, frozen=True, tag=9):
    """From the sequencer to all members: the contents of one slot."""

    slot: int
    standing: Standing | None
    parts: tuple[Part, ...]


class SlotAck(InView, frozen=True, tag=10):
    """From a member to the sequencer: it holds every slot up to this one."""

    slot: int


class Stable(InView, frozen=True, tag=11):
    """From the sequencer to all members: all hold every slot up to this one, so those may be delivered."""

    slot: int


class Prepare(InView, frozen=True, tag=12):
    ballot: int
    knows_zones: bool = False
    """False from a daemon of 0.1.1, which takes any plain majority for a quorum."""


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
    """Asks the members to end their incarnations: to join `introducer`'s group, or give up on a quorum."""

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
