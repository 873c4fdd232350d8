"""What the group layer asks of the shell around it. Effects are carried out in order."""

from msgspec import Struct

from sheepgroup.driver import Incarnation
from sheepgroup.group.lock_messages import Fence, SessionReply
from sheepgroup.group.log import LogWrite
from sheepgroup.group.records import Entry, Member, NodeId


class Join(Struct, frozen=True):
    incarnation: Incarnation


class Leave(Struct, frozen=True):
    """Answered with `Node.left`."""


class Send(Struct, frozen=True):
    payload: bytes


class Expel(Struct, frozen=True):
    member: Incarnation


class SetStanding(Struct, frozen=True):
    admitted: frozenset[Incarnation]
    running: bool
    zones: frozendict[Incarnation, str] = frozendict()
    """Of those that are admitted and have one."""


class Remember(Struct, frozen=True):
    hint: bytes


class WriteLog(Struct, frozen=True):
    """Answered with `Node.stored` once the write is synced and shows in the log. One is out at a time."""

    write: LogWrite


class ProbeDisk(Struct, frozen=True):
    """Answered with `Node.probed` once a byte is synced in the node's directory. One is out at a time."""


class DialStorage(Struct, frozen=True):
    """Answered with `Node.dialled`, which is told the nodes whose addresses took no connection."""

    check: bytes
    addresses: dict[NodeId, str]


class Serve(Struct, frozen=True):
    """Tells the shell that this record is active and marked served on disk, so clients may use it."""

    entry: Entry


class Deliver(Struct, frozen=True):
    sender: Member
    payloads: list[bytes]
    fence: Fence | None = None


class Answer(Struct, frozen=True):
    """Ends the request that was given this ticket; with an error if it failed, or if its fate is unknown."""

    ticket: int
    error: Exception | None = None


class LogWarning(Struct, frozen=True):
    """A line for the node's log."""

    text: str


class Exit(Struct, frozen=True):
    """The node has left, and no write is under way. `refusal` is set if a join check turned it away."""

    refusal: str | None


Effect = (
    Join
    | Leave
    | Send
    | Expel
    | SetStanding
    | Remember
    | WriteLog
    | ProbeDisk
    | DialStorage
    | Serve
    | Deliver
    | Answer
    | SessionReply
    | LogWarning
    | Exit
)
