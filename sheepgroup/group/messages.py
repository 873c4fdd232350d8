"""What members say to each other through the driver's ordered stream."""

from msgspec import Struct

from sheepgroup.codec import Codec
from sheepgroup.driver import Incarnation
from sheepgroup.group.check_messages import CheckMessage
from sheepgroup.group.gather import EnteredTerm
from sheepgroup.group.hint import Hint
from sheepgroup.group.lock_messages import Fence, LeaseOver, LockMessage
from sheepgroup.group.log import Tip
from sheepgroup.group.records import Entry, Member, NodeId
from sheepgroup.group.reports import DataReport

PROTOCOLS = (2, 2)
"""The oldest and the newest protocol that this version speaks."""


class _Message(Struct, array_like=True, tag=True):
    pass


class Welcome(_Message):
    """A part of the snapshot of the group's state that the joiners of a view get.

    Every version must be able to read it, to learn which protocols the group speaks. So neither its fields
    nor its class name, which is its tag on the wire, may change.
    """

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
    """The length of the leases that it grants to lock sessions."""
    knows_cluster: bool
    """Whether it has met a formatted node, and so must not be formatted into a second cluster."""
    absence_reason: str
    """Why it dropped out of the group, if it knows."""
    hint: Hint | None = None
    """The last active record that its driver remembers, unless its log has that as served."""
    timeout_s: float = 0.0
    """For how long it may be silent; for people only."""
    entered: EnteredTerm = EnteredTerm()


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
    """Says that an answer is late. Its sender expels the late members if `progress` still holds.

    It goes through the stream so that the sender first reads all answers that were sent before it. Otherwise
    a slow reader would expel members that had answered in time.
    """

    progress: int
    spared_too: bool = False


class StartOrder(_Message):
    """An operator's format, or forced start from the record `parent`. It is void once `progress` moves."""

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


class Drain(_Message):
    """Marks a member to be emptied, and then removed."""

    node: NodeId
    ordered_by: str


class Drained(_Message):
    """The leader's word that no report on this term counts on the node."""

    node: NodeId
    term: int


class Poll(_Message):
    """Asks every member for a Report."""

    id: bytes
    fresh: bool = False
    """Whether each must first hear from its storage node again, which shows that that does not hang."""


class Report(_Message):
    data: DataReport | None
    """None if the sender has no report that holds for the active record."""
    poll: bytes = b""


class LeaveReason(_Message):
    reason: str


class Shutdown(_Message):
    pass


class Notes(_Message):
    payloads: list[bytes]
    fence: Fence | None = None
    """If set, they are dropped unless that grant still holds at their place in the order."""


ProposerMessage = Hello | Refuse | ShareRecord | CatchUp | Proposal | StartOrder | LeaseOver | Drained
"""What the proposer sends. It waits for these to come back in the stream, so as to send none twice."""

GroupMessage = (
    ProposerMessage
    | Welcome
    | Ack
    | Overdue
    | SetPlacement
    | Remove
    | Drain
    | Poll
    | Report
    | LeaveReason
    | Shutdown
    | Notes
    | LockMessage
    | CheckMessage
)

MESSAGES = Codec[GroupMessage](GroupMessage)
