"""The lock sessions of one node's clients: their leases, their deadlines, and when a lock may pass on."""

import heapq
import itertools
import math
from collections.abc import Callable

from msgspec import Struct

from sheepgroup.driver import Incarnation
from sheepgroup.group.context import Context
from sheepgroup.group.lock_messages import (
    Acquire,
    Break,
    LeaseOver,
    LockMessage,
    LockOutcome,
    Release,
    SessionReply,
)
from sheepgroup.group.locks import Claim, LockTable
from sheepgroup.group.records import NAMES_IN_A_LINE, list_names
from sheepgroup.group.state import GroupState
from sheepgroup.limits import MAX_LOCK_REQUESTS_PER_NODE


class _Session(Struct, eq=False):
    id: int
    lease_until: float = -math.inf
    """The latest time until which the client may believe that it holds its locks."""
    requests: dict[int, _Request] = {}


class _Request(Struct, eq=False):
    session: _Session
    id: int
    name: str
    claim: bytes
    wait_until: float
    held: bool = False
    stop_by: float | None = None
    """When the lock passes on, once the holder is told to stop. Later renewals do not extend it."""

    @property
    def due(self) -> float:
        if not self.held:
            return self.wait_until
        return self.session.lease_until if self.stop_by is None else self.stop_by


class Sessions:
    def __init__(self, context: Context, send: Callable[[LockMessage], None]) -> None:
        self._context = context
        self._effects = context.effects
        self._me = b""
        self._state: GroupState | None = None
        self._stopping = False
        self._send = send
        self._sessions: dict[int, _Session] = {}
        self._requests: dict[bytes, _Request] = {}
        self._alarms: list[tuple[float, bytes]] = []
        """When to look at a request again. An alarm may be early, or for a request that is gone."""
        self._serials = itertools.count()

    @property
    def idle(self) -> bool:
        return not self._requests

    def wake_at(self) -> float:
        return self._alarms[0][0] if self._alarms else math.inf

    def open(self) -> int:
        session = _Session(next(self._serials))
        self._sessions[session.id] = session
        return session.id

    def has(self, session_id: int, request_id: int) -> bool:
        return request_id in self._sessions[session_id].requests

    def close(self, session_id: int) -> None:
        """Cancels the session's waits. Held locks stay until the lease ends, as the client may still run."""
        for request in list(self._sessions.pop(session_id).requests.values()):
            if not request.held:
                self._end(request)

    def renew(self, session_id: int, now: float, confirmed_at: float) -> float:
        """For how long the session's locks are safe."""
        self.tick(now, self._me, self._state)  # Expire locks first, so that a late renewal cannot revive one.
        member = self._state is not None and not self._stopping
        node_lease_until = confirmed_at + self._context.lease_s() if member else -math.inf
        session = self._sessions[session_id]
        session.lease_until = max(session.lease_until, node_lease_until)
        return max(0.0, node_lease_until - now)

    def acquire(self, session_id: int, request_id: int, wanted: Acquire, wait_until: float) -> None:
        session = self._sessions[session_id]
        claim = self._me + next(self._serials).to_bytes(8)
        request = _Request(session, request_id, wanted.name, claim, wait_until)
        if not self._state or self._stopping:
            self._tell(request, LockOutcome.UNAVAILABLE, "This node is not a member of a running cluster.")
            return
        if len(self._requests) >= MAX_LOCK_REQUESTS_PER_NODE:
            reason = (
                f"This node has {MAX_LOCK_REQUESTS_PER_NODE} locks held or waited for, which is the limit."
            )
            self._tell(request, LockOutcome.OVER_LIMIT, reason)
            return
        session.requests[request_id] = self._requests[claim] = request
        self._send(Acquire(wanted.name, claim, wanted.shared, wanted.process))

    def release(self, session_id: int, request_id: int) -> None:
        if request := self._sessions[session_id].requests.get(request_id):
            self._end(request)
        self._effects.append(SessionReply(session_id, request_id, LockOutcome.RELEASED))

    def apply(self, now: float, state: GroupState, sender: Incarnation, message: LockMessage) -> bool:
        """Applies a message from an active member, and says whether the proposer must look at the state."""
        table, time_ms = state.locks, self._context.time_ms()
        match message:
            case Acquire():
                hello = state.announced[sender]
                table.acquire(message, sender, hello.member.name, hello.lease_s, time_ms)
                self.queued(message.claim)
            case Release():
                table.release(message.name, message.claim, time_ms)
            case Break():
                for claim in table.mark_broken(message):
                    self.revoke(claim.id, f"It was broken by {message.ordered_by or 'an operator'}.")
            case LeaseOver():
                table.lease_over(message.owner, time_ms)
        return not table.tokens_left

    def pass_on_grants(self, state: GroupState) -> None:
        for claim in state.locks.granted:
            self.granted(claim)
        state.locks.granted.clear()

    def stopping(self, reason: str, *, whole_cluster: bool) -> None:
        self._stopping = True
        self.revoke_all(reason)

    def queued(self, claim: bytes) -> None:
        """Starts the deadline once the request is in the table, so that a wait of 0 gets one try."""
        if request := self._requests.get(claim):
            self._set_alarm(request)

    def granted(self, claim: Claim) -> None:
        """A session whose lease has lapsed loses the lock at the next tick, and may ask again."""
        if not (request := self._requests.get(claim.id)):
            return
        request.held = True
        self._set_alarm(request)
        self._effects.append(SessionReply(request.session.id, request.id, LockOutcome.GRANTED, claim.token))

    def revoke(self, claim: bytes, reason: str) -> None:
        if not (request := self._requests.get(claim)):
            return
        if not request.held:
            self._end(request)
            self._tell(request, LockOutcome.UNAVAILABLE, reason)
        elif request.stop_by is None:
            request.stop_by = request.session.lease_until
            self._tell(request, LockOutcome.LOST, reason)

    def revoke_all(self, reason: str) -> None:
        for claim in list(self._requests):
            self.revoke(claim, reason)

    def participation_ended(self, reason: str) -> None:
        """Drops every request when the node has left. The group keeps the locks until its lease ends."""
        self.revoke_all(reason)
        for request in self._requests.values():
            request.session.requests.clear()
        self._requests.clear()
        self._alarms.clear()
        self._state = None

    def tick(self, now: float, me: Incarnation, state: GroupState | None) -> None:
        """`state` is given only while this node is an active member."""
        self._me, self._state = me, state
        while self._alarms and self._alarms[0][0] <= now:
            if not (request := self._requests.get(heapq.heappop(self._alarms)[1])):
                continue
            if request.due > now:
                self._set_alarm(request)
                continue
            if request.held:
                self.revoke(request.claim, "The session did not renew its lease in time.")
            else:
                self._tell(
                    request,
                    LockOutcome.TIMED_OUT,
                    _why_waiting(request, state.locks if state else LockTable()),
                )
            self._end(request)

    def _set_alarm(self, request: _Request) -> None:
        if len(self._alarms) > 4 * len(self._requests) + 64:
            self._alarms = sorted({alarm for alarm in self._alarms if alarm[1] in self._requests})
        if request.due < math.inf:
            heapq.heappush(self._alarms, (request.due, request.claim))

    def _end(self, request: _Request) -> None:
        del self._requests[request.claim]
        request.session.requests.pop(request.id, None)
        self._send(Release(request.name, request.claim))

    def _tell(self, request: _Request, outcome: LockOutcome, reason: str) -> None:
        self._effects.append(SessionReply(request.session.id, request.id, outcome, reason=reason))


def _why_waiting(request: _Request, table: LockTable) -> str:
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
