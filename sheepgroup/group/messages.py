"""What members say to each other through the driver's ordered stream."""

from msgspec import Struct

from sheepgroup.codec import Codec
from sheepgroup.driver import Incarnation
from sheepgroup.group.hint import Hint
from sheepgroup.group.log import Tip
from sheepgroup.group.records import Entry, Member, NodeId

PROTOCOLS = (2, 2)
"""The oldest and the newest protocol that this version speaks."""


class _Message(Struct, array_like=True, tag=True):
    pass


class Welcome(_Message):
    """A part of the group's state as of a view, for its joiners. This message never changes its form."""

    view: int
    protocols: tuple[int, int]
    part: bytes
    last: bool


class Hello(_Message):
    """A member's identity and the tip of its log. Its size does not depend on the cluster's."""

    hello_round: int
    protocols: tuple[int, int]
    member: Member
    tip: Tip
    lease_s: float
    knows_cluster: bool
    """Whether it has waited beside a formatted node."""
    absence_reason: str
    """Why it was away, if it knows."""
    hint: Hint | None = None
    """What its driver remembers, if its log does not show that."""


class Refuse(_Message):
    member: Incarnation
    code: str
    detail: str = ""
    common_term: int = 0
    """For `diverged`: the last term that the two histories may share."""


class ShareRecord(_Message):
    """A record that the gather rule needs, sent once by a node that has it."""

    entry: Entry


class CatchUp(_Message):
    """Old records for a joiner that lacks too many to get them with a proposal."""

    member: Incarnation
    first_term: int
    entries: list[Entry]


class Proposal(_Message):
    round: int
    members: list[Incarnation]
    history: list[Entry]
    """The records just before `entry` that some member lacks."""
    entry: Entry


class Ack(_Message):
    round: int


class Overdue(_Message):
    """Asks whether the wait still stands. Through the stream, so that a slow reader accuses nobody."""

    progress: int


class StartOrder(_Message):
    """An operator's format, or forced start from the record `parent`. Any change voids it."""

    progress: int
    branch_id: str
    ordered_by: str
    copies: int = 0
    parent: bytes = b""


class SetPlacement(_Message):
    node: NodeId
    zone: str | None
    weight: float | None


class Remove(_Message):
    node: NodeId
    name: str
    ordered_by: str


class LeaveReason(_Message):
    reason: str


class Shutdown(_Message):
    pass


class Notes(_Message):
    payloads: list[bytes]


class Acquire(_Message):
    name: str
    claim: bytes
    shared: bool
    process: str


class Release(_Message):
    name: str
    claim: bytes


class Break(_Message):
    name: str
    ordered_by: str
    last_token: int = 1 << 63
    """Spares whoever got the lock after the operator had looked."""


class LeaseOver(_Message):
    owner: bytes


ProposerMessage = Hello | Refuse | ShareRecord | CatchUp | Proposal | StartOrder | LeaseOver
"""What a member sends because the state calls for it. It decides anew only once these have come back."""

GroupMessage = (
    ProposerMessage
    | Welcome
    | Ack
    | Overdue
    | SetPlacement
    | Remove
    | LeaveReason
    | Shutdown
    | Notes
    | Acquire
    | Release
    | Break
)

MESSAGES = Codec[GroupMessage](GroupMessage)
