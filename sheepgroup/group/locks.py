"""The table of locks. All members apply the same messages to it, so their copies are equal."""

from functools import cached_property

from msgspec import Struct, field

from sheepgroup.driver import Incarnation
from sheepgroup.group import tokens
from sheepgroup.group.lock_messages import SESSION_BYTES, Acquire, Break, Fence, Open
from sheepgroup.group.records import Record

MAX_FORCED_STARTS = tokens.MAX_RANK


def lock_lease_s(timeout_s: float) -> float:
    """A lease long enough for a silent node to be dropped, and for its sessions to move after that."""
    return 2 * timeout_s + 1.5


class Claim(Struct, array_like=True):
    id: bytes
    name: str
    owner: Incarnation
    node: str
    shared: bool
    process: str
    since_ms: int
    """On the clock of the member that keeps this table; for people only."""
    token: int = 0
    broken_by: str | None = None


class Lock(Struct, array_like=True):
    holders: dict[bytes, Claim] = {}
    waiters: dict[bytes, Claim] = {}
    """In order of arrival."""

    def admits(self, claim: Claim) -> bool:
        return not self.holders or (claim.shared and next(iter(self.holders.values())).shared)


class SessionEntry(Struct, array_like=True):
    home: Incarnation
    attempt: int
    claims: dict[bytes, str] = {}
    """The name of the lock that each of its claims is for."""


class LockTable(Struct, array_like=True, dict=True):
    locks: dict[str, Lock] = {}
    owners: dict[Incarnation, float] = {}
    """The length of the lease of each member that has had a session. It never falls while that stays."""
    leases: dict[bytes, float] = {}
    """The length of each lease to wait out: of owners that left with sessions, and of `earlier_run`."""
    earlier_run: bytes = b""
    """Set after a cold start, while clients may still hold locks from before it. No lock is granted."""
    next_token: int = 0
    tokens_left: int = 0
    granted: list[Claim] = field(default_factory=list)
    """The grants made since the node last emptied this list."""
    sessions: dict[bytes, SessionEntry] = {}

    @property
    def longest_lease_s(self) -> float:
        return max((*self.owners.values(), *self.leases.values()), default=0.0)

    @cached_property
    def _left_behind(self) -> dict[bytes, list[bytes]]:
        """The sessions that each departed owner had, so that the end of a lease needs no scan of them all."""
        sessions: dict[bytes, list[bytes]] = {}
        for session, entry in self.sessions.items():
            if entry.home in self.leases:
                sessions.setdefault(entry.home, []).append(session)
        return sessions

    def begin_term(self, record: Record, time_ms: int) -> None:
        self.next_token = max(self.next_token, record.token_limit - tokens.RESERVED)
        self.tokens_left = record.token_limit - self.next_token
        self._grant_all(time_ms)

    def wait_out_earlier_run(self, run: bytes, lease_s: float) -> None:
        self.earlier_run = run
        self.leases[run] = lease_s

    def lease_of(self, session: bytes) -> float:
        """The longest lease that any home of the session can have granted."""
        if not (entry := self.sessions.get(session)):
            return 0.0
        return self.owners.get(entry.home) or self.leases[entry.home]

    def holds(self, fence: Fence) -> bool:
        lock = self.locks.get(fence.lock)
        return lock is not None and any(claim.token == fence.token for claim in lock.holders.values())

    def is_home(self, session: bytes, member: Incarnation, attempt: int) -> bool:
        entry = self.sessions.get(session)
        return entry is not None and (entry.home, entry.attempt) == (member, attempt)

    def may_open(self, request: Open) -> bool:
        if not (entry := self.sessions.get(request.session)):
            return True
        # A node that was dropped opens its sessions again, on the streams that they had.
        return request.attempt > entry.attempt or (
            request.attempt == entry.attempt and entry.home in self.leases
        )

    def open(self, request: Open, home: Incarnation, node: str, lease_s: float) -> None:
        """The session's claims keep their tokens and their places in line."""
        self.lengthen(home, max(lease_s, self.lease_of(request.session)))
        entry = self.sessions.setdefault(request.session, SessionEntry(home, request.attempt))
        entry.home, entry.attempt = home, request.attempt
        for claim in filter(None, map(self.claim, entry.claims)):
            claim.owner, claim.node = home, node

    def close(self, session: bytes, time_ms: int) -> None:
        self._end_sessions([session], time_ms)

    def lengthen(self, owner: Incarnation, lease_s: float) -> None:
        self.owners[owner] = max(self.owners.get(owner, 0.0), lease_s)

    def claim(self, claim_id: bytes) -> Claim | None:
        entry = self.sessions.get(claim_id[:SESSION_BYTES])
        if not entry or claim_id not in entry.claims:
            return None
        lock = self.locks[entry.claims[claim_id]]
        return lock.holders.get(claim_id) or lock.waiters[claim_id]

    def acquire(self, request: Acquire, node: str, time_ms: int) -> None:
        entry = self.sessions[request.claim[:SESSION_BYTES]]
        if request.claim in entry.claims:
            return
        entry.claims[request.claim] = request.name
        lock = self.locks.setdefault(request.name, Lock())
        lock.waiters[request.claim] = Claim(
            request.claim, request.name, entry.home, node, request.shared, request.process, time_ms
        )
        self._grant(request.name, time_ms)

    def release(self, claim: bytes, time_ms: int) -> None:
        entry = self.sessions.get(claim[:SESSION_BYTES])
        if entry and claim in entry.claims:
            name = entry.claims.pop(claim)
            self._remove(name, claim)
            self._grant(name, time_ms)

    def mark_broken(self, order: Break) -> list[Claim]:
        """Marks the holders as broken, and returns them.

        They keep the lock until their own nodes have stopped them, or the next holder could overlap with
        them.
        """
        lock = self.locks.get(order.name, Lock())
        holders = [claim for claim in lock.holders.values() if claim.token <= order.last_token]
        for claim in holders:
            claim.broken_by = order.ordered_by
        return holders

    def owners_left(self, left: list[Incarnation], time_ms: int) -> None:
        """Their sessions stay for a lease, in which they may move to another member."""
        gone = {owner: self.owners.pop(owner) for owner in left if owner in self.owners}
        if gone:
            vars(self).pop("_left_behind", None)
            self.leases |= {
                entry.home: gone[entry.home] for entry in self.sessions.values() if entry.home in gone
            }

    def lease_over(self, owner: bytes, time_ms: int) -> None:
        self._end_sessions(self._not_moved(owner), time_ms)
        self.leases.pop(owner, None)
        if owner == self.earlier_run:
            self.earlier_run = b""
            self._grant_all(time_ms)

    def why_blocked(self, claim: Claim) -> str:
        """Why a claim is not moving, if the list of holders and waiters does not show it."""
        if claim.owner in self.leases:
            return f"{claim.node} has left, and its lease of {self.leases[claim.owner]:.1f} s must run out"
        if claim.broken_by is not None:
            return f"broken by {claim.broken_by or 'an operator'}, and being stopped"
        if self.earlier_run:
            return f"leases of {self.leases[self.earlier_run]:.1f} s from before the start must run out"
        return ""

    def _not_moved(self, owner: bytes) -> list[bytes]:
        had = self._left_behind.pop(owner, ())
        return [each for each in had if (entry := self.sessions.get(each)) and entry.home == owner]

    def _end_sessions(self, sessions: list[bytes], time_ms: int) -> None:
        """Removes all their claims before it grants, so that none of them is granted in passing."""
        claims = {claim: name for each in sessions for claim, name in self.sessions.pop(each).claims.items()}
        for claim, name in claims.items():
            self._remove(name, claim)
        for name in dict.fromkeys(claims.values()):
            self._grant(name, time_ms)

    def _remove(self, name: str, claim: bytes) -> None:
        self.locks[name].holders.pop(claim, None)
        self.locks[name].waiters.pop(claim, None)

    def _grant_all(self, time_ms: int) -> None:
        for name in list(self.locks):
            self._grant(name, time_ms)

    def _grant(self, name: str, time_ms: int) -> None:
        lock, earlier_grants = self.locks[name], len(self.granted)
        # Only the first waiter is ever served, so readers cannot starve a writer.
        for claim in lock.waiters.values():
            if not self.tokens_left or self.earlier_run or not lock.admits(claim):
                break
            lock.holders[claim.id] = claim
            claim.token, claim.since_ms = self.next_token, time_ms
            self.next_token += 1
            self.tokens_left -= 1
            self.granted.append(claim)
        for claim in self.granted[earlier_grants:]:
            del lock.waiters[claim.id]
        if not lock.holders and not lock.waiters:
            del self.locks[name]
