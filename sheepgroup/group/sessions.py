"""The lock sessions of one node's clients: their leases, their deadlines, and when a lock may pass on.

A session belongs to the cluster, and has one home at a time. Moves go through the ordered stream, but
renewals do not, or any silent member would stall them. A claim leaves the table in four ways: its client
releases it; its home does, after every lease that the client may believe in; a full lease has passed since
its home was dropped; or a cold start has waited out the last record's lease. A move that comes before one of
these in the stream takes the claim out of its reach, and one that comes after gets `LOST` before any lease.
"""

import heapq
import itertools
import math
from collections.abc import Callable, Sequence

from msgspec import structs

from sheepgroup.driver import Incarnation
from sheepgroup.group.context import Context
from sheepgroup.group.lock_messages import (
    SESSION_BYTES,
    Acquire,
    Break,
    Close,
    LeaseOver,
    Lengthen,
    LockMessage,
    LockOutcome,
    Open,
    Release,
    SessionReply,
)
from sheepgroup.group.locks import Claim, LockTable
from sheepgroup.group.session_state import Kept, Request, Session, why_waiting
from sheepgroup.group.state import GroupState
from sheepgroup.limits import MAX_LOCK_REQUESTS_PER_NODE

_LENGTHEN_STEP_S = 1.5
"""Each longer lease costs a record, so a timeout that creeps up is announced in steps."""
_NO_MEMBER = "This node is not a member of a running cluster."
_MOVED = "The session has moved to a later stream."
_OVER_LIMIT = f"This node has {MAX_LOCK_REQUESTS_PER_NODE} locks held or waited for, which is the limit."


class Sessions:
    def __init__(self, context: Context, send: Callable[[LockMessage], None]) -> None:
        self._context = context
        self._send = send
        self._me = b""
        self._state: GroupState | None = None
        """Set only while this node is an active member."""
        self._stopping = False
        self._why_away = _NO_MEMBER
        self._asked_lease_s = 0.0
        self._streams: dict[int, Session] = {}
        self._sessions: dict[bytes, Session] = {}
        self._requests: dict[bytes, Request] = {}
        self._alarms: list[tuple[float, bytes]] = []
        """When to look at a request again. An alarm may be early, or for a request that is gone."""
        self._serials = itertools.count()

    @property
    def idle(self) -> bool:
        return not self._requests

    @property
    def lease_s(self) -> float:
        """The length of the leases that this node grants now."""
        return min(self._context.lease_s(), self._covered_s(self._state) if self._state else math.inf)

    def wake_at(self) -> float:
        return self._alarms[0][0] if self._alarms else math.inf

    # What a client does on its stream

    def connect(self) -> int:
        session = Session(next(self._serials), self._context.random_bytes(SESSION_BYTES))
        self._streams[session.stream] = self._sessions[session.id] = session
        return session.stream

    def open(self, stream: int, opening: Open, kept: Sequence[Kept]) -> None:
        """Gives the stream the client's own session, which may have been anywhere. It must come first."""
        session, earlier = self._streams[stream], self._sessions.get(opening.session)
        if not self._state or self._stopping:
            return self._forget(session, _NO_MEMBER)
        if earlier and earlier.attempt >= opening.attempt:
            return self._forget(session, _MOVED)
        if (
            len(self._requests) - len(earlier.requests if earlier else ()) + len(kept)
            > MAX_LOCK_REQUESTS_PER_NODE
        ):
            return self._forget(session, _OVER_LIMIT)
        if earlier:
            self._forget(earlier, _MOVED)
        del self._sessions[session.id]
        session.id, session.attempt = opening.session, opening.attempt
        session.movable, session.arriving = True, bool(kept)
        self._sessions[session.id] = session
        for each in kept:
            claim = session.id + each.id.to_bytes(8)
            session.unconfirmed.append(Request(session, each.id, "", claim, each.wait_until, each.token))
            self._add(session.unconfirmed[-1])
        return self._send_open(session)

    def is_used(self, stream: int, request_id: int) -> bool:
        session = self._streams[stream]
        return request_id in session.requests or (session.movable and request_id <= session.last_request)

    def renew(self, stream: int, now: float, confirmed_at: float) -> float:
        """For how long the session's locks are safe."""
        self._expire(now)  # First, so that a late renewal cannot revive a lock.
        session = self._streams[stream]
        if not self._state or self._stopping or session.ended or session.unconfirmed:
            return 0.0
        # A member that is a quorum by itself is confirmed at the moment of asking, which is after `now`.
        until = min(confirmed_at, now) + self.lease_s
        session.lease_until = max(session.lease_until, until)
        return max(0.0, until - now)

    def acquire(self, stream: int, request_id: int, wanted: Acquire, now: float, wait_s: float) -> None:
        session = self._streams[stream]
        # Another member must be able to tell the claim from the request's id, but only if it can move.
        claim = session.id + (request_id if session.movable else next(self._serials)).to_bytes(8)
        request = Request(session, request_id, wanted.name, claim, now + wait_s)
        if not self._state or self._stopping or session.ended:
            self._tell(request, LockOutcome.UNAVAILABLE, _NO_MEMBER)
        elif not session.at_home and session.lease_until > now + self._covered_s(self._state):
            reason = "This node has joined again with a shorter lease; ask again in a moment."
            self._tell(request, LockOutcome.FORGOTTEN, reason)
        elif len(self._requests) >= MAX_LOCK_REQUESTS_PER_NODE:
            self._tell(request, LockOutcome.OVER_LIMIT, _OVER_LIMIT)
        else:
            self._add(request)
            self._send_open(session)
            self._send(structs.replace(wanted, claim=claim, attempt=session.attempt))

    def release(self, stream: int, request_id: int) -> None:
        if request := self._streams[stream].requests.get(request_id):
            self._end(request)
        self._context.effects.append(SessionReply(stream, request_id, LockOutcome.RELEASED))

    def disconnect(self, stream: int) -> None:
        """Held locks stay until the lease ends, as the client may still run; so do waits that may move."""
        session = self._streams.pop(stream)
        if not self._state:
            self._forget(session, "")
        for request in list(session.requests.values()):
            if not request.token and not session.movable:
                self._end(request)
        session.connected = False
        self._set_alarms(session)
        self._close_if_unused(session)

    # What happens to the node

    def tick(self, now: float, me: Incarnation, state: GroupState | None) -> None:
        """`state` is given only while this node is an active member."""
        admitted, self._me, self._state = state and not self._state, me, state
        if admitted:
            for session in self._sessions.values():
                if session.unconfirmed:
                    self._send_open(session)
        if state and self._streams:
            self._announce_lease(state)
        self._expire(now)

    def apply(self, now: float, state: GroupState, sender: Incarnation, message: LockMessage) -> bool:
        """Applies a message from an active member, and says whether the proposer must look at the state."""
        table, time_ms = state.locks, self._context.time_ms()
        match message:
            case Open():
                self._apply_open(now, state, sender, message)
            case Acquire() if table.is_home(message.claim[:SESSION_BYTES], sender, message.attempt):
                table.acquire(message, state.announced[sender].member.name, time_ms)
                # The deadline starts only now, so that a wait of 0 gets one try.
                if request := self._at_home(message.claim):
                    self._set_alarm(request)
            case Release() if table.is_home(message.claim[:SESSION_BYTES], sender, message.attempt):
                table.release(message.claim, time_ms)
            case Close() if table.is_home(message.session, sender, message.attempt):
                table.close(message.session, time_ms)
            case Break():
                for claim in table.mark_broken(message):
                    if request := self._at_home(claim.id):
                        self._revoke(request, _why_broken(claim))
            case LeaseOver():
                table.lease_over(message.owner, time_ms)
            case Lengthen():
                table.lengthen(sender, message.lease_s)
                state.round += 1  # A proposal that is on its way may have a shorter lease.
                return True
        return not table.tokens_left

    def pass_on_grants(self, state: GroupState) -> None:
        for claim in state.locks.granted:
            if (request := self._at_home(claim.id)) and not request.token:
                self._grant(request, claim.token)
        state.locks.granted.clear()

    def stopping(self, reason: str, *, whole_cluster: bool) -> None:
        """Grants no more leases. The node is `idle` once each session has moved, released or run out."""
        self._stopping, self._why_away = True, reason
        for session in list(self._sessions.values()):
            if session.arriving:
                self._forget(session, reason)
            elif session.movable and not whole_cluster:
                session.leaving = True
                self._tell_stream(session, LockOutcome.LEAVING, reason)
                self._set_alarms(session)
            else:
                for request in list(session.requests.values()):
                    self._revoke(request, reason)

    def participation_ended(self, reason: str) -> None:
        """The group keeps the sessions for a lease, in which they may move, or this node may come back."""
        self._me, self._state, self._asked_lease_s, self._why_away = b"", None, 0.0, reason
        for session in list(self._sessions.values()):
            if session.arriving or not session.connected:
                self._forget(session, reason)
                continue
            session.open_sent = session.at_home = False
            session.unconfirmed = list(session.requests.values())
            self._set_alarms(session)
            if session.movable and not self._stopping:
                self._tell_stream(session, LockOutcome.LEAVING, reason)

    # Moves

    def _send_open(self, session: Session) -> None:
        if not session.open_sent:
            session.open_sent = True
            self._send(Open(session.id, session.attempt))

    def _apply_open(self, now: float, state: GroupState, sender: Incarnation, opening: Open) -> None:
        table, hello = state.locks, state.announced[sender]
        stands, earlier_lease_s = table.may_open(opening), table.lease_of(opening.session)
        if stands:
            table.open(opening, sender, hello.member.name, hello.lease_s)
        session = self._sessions.get(opening.session)
        abandoned = sender == self._me and (not session or session.attempt < opening.attempt)
        if stands and abandoned and not self._stopping:
            # A later attempt has come and gone before this one, so nobody is left to end what it has begun.
            self._send(Close(opening.session, opening.attempt))
        if not session or session.attempt > opening.attempt:
            return
        ours = sender == self._me and session.attempt == opening.attempt
        if ours and stands:
            self._reconcile(session, table, now + earlier_lease_s)
        elif ours or stands:
            self._forget(session, _MOVED)

    def _reconcile(self, session: Session, table: LockTable, earlier_lease_until: float) -> None:
        """Compares what the client believes with the table, now that no other member can change it."""
        session.lease_until = max(session.lease_until, earlier_lease_until)
        unconfirmed, session.unconfirmed = session.unconfirmed, []
        session.at_home, session.arriving = True, False
        for claim_id in table.sessions[session.id].claims:
            if claim_id not in self._requests:
                self._send(Release(claim_id, session.attempt))
        for request in unconfirmed:
            if session.requests.get(request.id) is request:
                self._confirm(request, table.claim(request.claim))
        if session.movable:
            self._tell_stream(session, LockOutcome.OPENED)

    def _confirm(self, request: Request, claim: Claim | None) -> None:
        if request.token and (not claim or claim.token != request.token):
            self._revoke(request, "Its lease ran out before the session was open again.")
        elif not claim:
            self._tell(request, LockOutcome.FORGOTTEN, "The request has lost its place in line; ask again.")
            return self._end(request)
        else:
            request.name = claim.name
            if claim.token and not request.token:
                self._grant(request, claim.token)
            if claim.broken_by is not None:
                self._revoke(request, _why_broken(claim))
        return self._set_alarm(request)

    def _at_home(self, claim: bytes) -> Request | None:
        request = self._requests.get(claim)
        return request if request and request.session.at_home else None

    def _forget(self, session: Session, reason: str) -> None:
        """Ends the stream and releases nothing: the claims are another home's, or wait for `LeaseOver`."""
        if not session.ended:
            session.ended = True
            del self._sessions[session.id]
            for request in session.requests.values():
                del self._requests[request.claim]
            session.requests.clear()
            if reason:
                self._tell_stream(session, LockOutcome.ENDED, reason)

    def _close_if_unused(self, session: Session) -> None:
        if not (session.connected or session.requests or session.ended):
            self._forget(session, "")
            if session.open_sent:
                self._send(Close(session.id, session.attempt))

    # The length of a lease

    def _announced_s(self, state: GroupState) -> float:
        return max(state.announced[self._me].lease_s, state.locks.owners.get(self._me, 0.0))

    def _covered_s(self, state: GroupState) -> float:
        """The longest lease that is waited out both if this node is dropped and after a cold start."""
        entries = (state.active, state.proposal and state.proposal.entry)
        return min(self._announced_s(state), *(entry.record.lease_s for entry in entries if entry))

    def _announce_lease(self, state: GroupState) -> None:
        if (wanted_s := self._context.lease_s()) > max(self._announced_s(state), self._asked_lease_s):
            self._asked_lease_s = math.ceil(wanted_s / _LENGTHEN_STEP_S) * _LENGTHEN_STEP_S
            self._send(Lengthen(self._asked_lease_s))

    # Requests and their deadlines

    def _add(self, request: Request) -> None:
        session = request.session
        session.requests[request.id] = self._requests[request.claim] = request
        session.last_request = max(session.last_request, request.id)

    def _grant(self, request: Request, token: int) -> None:
        """A session whose lease has lapsed loses the lock at the next tick, and may ask again."""
        request.token = token
        self._set_alarm(request)
        self._tell(request, LockOutcome.GRANTED)

    def _revoke(self, request: Request, reason: str) -> None:
        if not request.token:
            self._tell(request, LockOutcome.UNAVAILABLE, reason)
            self._end(request)
        elif request.stop_by is None:
            request.stop_by = request.session.lease_until
            self._tell(request, LockOutcome.LOST, reason)

    def _expire(self, now: float) -> None:
        while self._alarms and self._alarms[0][0] <= now:
            request = self._requests.get(heapq.heappop(self._alarms)[1])
            if not request or request.session.arriving:
                continue
            if request.due > now:
                self._set_alarm(request)
                continue
            away = self._stopping or request.session.unconfirmed
            if request.token:
                self._revoke(
                    request, self._why_away if away else "The session did not renew its lease in time."
                )
            elif self._state and not away:
                self._tell(request, LockOutcome.TIMED_OUT, why_waiting(request, self._state.locks))
            else:
                self._tell(request, LockOutcome.UNAVAILABLE, self._why_away)
            self._end(request)

    def _set_alarms(self, session: Session) -> None:
        for request in session.requests.values():
            self._set_alarm(request)

    def _set_alarm(self, request: Request) -> None:
        if len(self._alarms) > 4 * len(self._requests) + 64:
            # An early alarm is set again, so the first for each request is enough.
            first = {claim: at for at, claim in sorted(self._alarms, reverse=True) if claim in self._requests}
            self._alarms = sorted((at, claim) for claim, at in first.items())
        if request.due < math.inf:
            heapq.heappush(self._alarms, (request.due, request.claim))

    def _end(self, request: Request) -> None:
        session = request.session
        del self._requests[request.claim], session.requests[request.id]
        if session.open_sent:
            self._send(Release(request.claim, session.attempt))
        self._close_if_unused(session)

    def _tell(self, request: Request, outcome: LockOutcome, reason: str = "") -> None:
        if request.session.connected:
            reply = SessionReply(request.session.stream, request.id, outcome, request.token, reason)
            self._context.effects.append(reply)

    def _tell_stream(self, session: Session, outcome: LockOutcome, reason: str = "") -> None:
        if session.connected:
            self._context.effects.append(SessionReply(session.stream, 0, outcome, reason=reason))


def _why_broken(claim: Claim) -> str:
    return f"It was broken by {claim.broken_by or 'an operator'}."
