"""What the group layer asks of the shell around it. Effects are carried out in order."""

from dataclasses import dataclass
from enum import StrEnum

from sheepgroup.driver import Incarnation
from sheepgroup.group.log import LogWrite
from sheepgroup.group.records import Entry, Member


@dataclass(frozen=True, slots=True)
class Join:
    incarnation: Incarnation


@dataclass(frozen=True, slots=True)
class Leave:
    """Answered with `Node.left`."""


@dataclass(frozen=True, slots=True)
class Send:
    payload: bytes


@dataclass(frozen=True, slots=True)
class Expel:
    member: Incarnation


@dataclass(frozen=True, slots=True)
class SetStanding:
    admitted: frozenset[Incarnation]
    running: bool


@dataclass(frozen=True, slots=True)
class Store:
    """Answered with `Node.stored` once the write is synced and shows in the log. One is out at a time."""

    write: LogWrite


@dataclass(frozen=True, slots=True)
class Serve:
    """This record is active, and marked served on disk."""

    entry: Entry


@dataclass(frozen=True, slots=True)
class Deliver:
    sender: Member
    payloads: list[bytes]


@dataclass(frozen=True, slots=True)
class Answer:
    """Ends the request that was given this ticket; with an error if it failed, or if its fate is unknown."""

    ticket: int
    error: Exception | None = None


class LockNews(StrEnum):
    GRANTED = "granted"
    RELEASED = "released"
    LOST = "lost"
    TIMED_OUT = "timed out"
    UNAVAILABLE = "unavailable"
    OVER_LIMIT = "over limit"


@dataclass(frozen=True, slots=True)
class TellSession:
    session: int
    request: int
    news: LockNews
    token: int = 0
    reason: str = ""


@dataclass(frozen=True, slots=True)
class Say:
    """A line for the node's log."""

    text: str


@dataclass(frozen=True, slots=True)
class Exit:
    """The node has left and its disk is quiet. `refusal` is set if a join check turned it away."""

    refusal: str | None


Effect = (
    Join | Leave | Send | Expel | SetStanding | Store | Serve | Deliver | Answer | TellSession | Say | Exit
)
