"""What members say to each other about locks, and what a node tells its lock clients."""

from enum import StrEnum

from msgspec import Struct

SESSION_BYTES = 16


class Fence(Struct, frozen=True, array_like=True):
    """One grant of a lock."""

    lock: str
    token: int


class _Message(Struct, array_like=True, tag=True):
    pass


class Open(_Message):
    """Makes the sender the session's home: the one member that may renew and release its locks."""

    session: bytes
    attempt: int
    """Raised by the client at each move. Other messages repeat it, which voids those of an old stream."""


class Close(_Message):
    session: bytes
    attempt: int


class Acquire(_Message):
    name: str
    claim: bytes
    """The session's id, and then the request's."""
    shared: bool
    process: str
    attempt: int = 0


class Release(_Message):
    claim: bytes
    attempt: int


class Lengthen(_Message):
    """Announces longer leases than the sender's `Hello` did. It grants them once a record covers them."""

    lease_s: float


class Break(_Message):
    name: str
    ordered_by: str
    last_token: int = 1 << 63
    """Later holders are spared, since the operator has not seen them."""


class LeaseOver(_Message):
    owner: bytes


LockMessage = Open | Close | Acquire | Release | Lengthen | Break | LeaseOver


class LockOutcome(StrEnum):
    GRANTED = "granted"
    RELEASED = "released"
    LOST = "lost"
    TIMED_OUT = "timed out"
    UNAVAILABLE = "unavailable"
    OVER_LIMIT = "over limit"
    FORGOTTEN = "forgotten"
    # These three are about the stream, and not about one request.
    OPENED = "opened"
    LEAVING = "leaving"
    ENDED = "ended"


class SessionReply(Struct, frozen=True):
    session: int
    request: int
    outcome: LockOutcome
    token: int = 0
    reason: str = ""
