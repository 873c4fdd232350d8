"""What a node alone knows of its clients' lock sessions, beside the table that all members share."""

import itertools
import math

from msgspec import Struct

from sheepgroup.group.locks import LockTable
from sheepgroup.group.records import NAMES_IN_A_LINE, list_names


class Kept(Struct, frozen=True):
    """A request that a client brings along when its session moves."""

    id: int
    token: int
    """0 while it waits."""
    wait_until: float = math.inf


class Session(Struct, eq=False):
    """A session, as seen through one stream."""

    stream: int
    id: bytes
    attempt: int = 0
    movable: bool = False
    """Whether the client has named the session, and so can take it to another member."""
    connected: bool = True
    ended: bool = False
    """Whether this node has dropped the session. Its stream is then only waiting to be closed."""
    leaving: bool = False
    """Whether the node is stopping, and waits for the session to move."""
    arriving: bool = False
    """Set until the first `Open` of a session that has moved here is delivered. Only that tells for how long
    the client may believe in another home's lease, so nothing may expire before."""
    open_sent: bool = False
    """By this incarnation."""
    at_home: bool = False
    """Whether that `Open` has been delivered, and stands."""
    unconfirmed: list[Request] = []
    """Requests from before that `Open`, which the table may have lost. There is no lease while any are."""
    lease_until: float = -math.inf
    """The latest time until which the client may believe that it holds its locks."""
    requests: dict[int, Request] = {}
    last_request: int = -1


class Request(Struct, eq=False):
    session: Session
    id: int
    name: str
    claim: bytes
    wait_until: float
    token: int = 0
    stop_by: float | None = None
    """When the lock passes on, once the holder is told to stop. Later renewals do not extend it."""

    @property
    def due(self) -> float:
        session = self.session
        if self.token:
            return session.lease_until if self.stop_by is None else self.stop_by
        if session.connected and not session.leaving and not session.unconfirmed:
            return self.wait_until
        return min(self.wait_until, session.lease_until)


def why_waiting(request: Request, table: LockTable) -> str:
    lock = table.locks.get(request.name)
    why = f"The lock {request.name!r} was not free in time"
    if lock and lock.holders:
        first = itertools.islice(lock.holders.values(), NAMES_IN_A_LINE)
        holders = list_names(
            (f"{c.process or 'a client'} through {c.node}" for c in first), len(lock.holders)
        )
        why_blocked = table.why_blocked(next(iter(lock.holders.values())))
        return f"{why}: it is held by {holders}" + (f"; {why_blocked}." if why_blocked else ".")
    why_blocked = (
        table.why_blocked(lock.waiters[request.claim]) if lock and request.claim in lock.waiters else ""
    )
    return f"{why}: {why_blocked}." if why_blocked else f"{why}."
