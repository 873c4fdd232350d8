"""What members say to each other about locks, and what a node tells its lock clients."""

from enum import StrEnum

from msgspec import Struct


class _Message(Struct, array_like=True, tag=True):
    pass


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
    """Later holders are spared, since the operator has not seen them."""


class LeaseOver(_Message):
    owner: bytes


LockMessage = Acquire | Release | Break | LeaseOver


class LockOutcome(StrEnum):
    GRANTED = "granted"
    RELEASED = "released"
    LOST = "lost"
    TIMED_OUT = "timed out"
    UNAVAILABLE = "unavailable"
    OVER_LIMIT = "over limit"


class SessionReply(Struct, frozen=True):
    session: int
    request: int
    outcome: LockOutcome
    token: int = 0
    reason: str = ""
