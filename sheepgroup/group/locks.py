"""The table of locks. All members apply the same messages to it, so their copies are equal."""

from functools import cached_property

from msgspec import Struct, field

from sheepgroup.driver import Incarnation
from sheepgroup.group import tokens
from sheepgroup.group.lock_messages import Acquire, Break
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


class LockTable(Struct, array_like=True, dict=True):
    locks: dict[str, Lock] = {}
    owners: dict[Incarnation, float] = {}
    """The length of the lease of each member that has asked for a lock."""
    leases: dict[bytes, float] = {}
    """The length of each lease to wait out: of owners that left holding locks, and of `earlier_run`."""
    earlier_run: bytes = b""
    """Set after a cold start, while clients may still hold locks from before it. No lock is granted."""
    next_token: int = 0
    tokens_left: int = 0
    granted: list[Claim] = field(default_factory=list)
    """The grants made since the node last emptied this list."""

    @property
    def longest_lease_s(self) -> float:
        return max((*self.owners.values(), *self.leases.values()), default=0.0)

    @cached_property
    def _left_behind(self) -> dict[bytes, list[Claim]]:
        """The locks that each departed owner holds, so that the end of a lease needs no scan of the table."""
        held: dict[bytes, list[Claim]] = {}
        for lock in self.locks.values():
            for claim in lock.holders.values():
                if claim.owner in self.leases:
                    held.setdefault(claim.owner, []).append(claim)
        return held

    def begin_term(self, record: Record, time_ms: int) -> None:
        self.next_token = max(self.next_token, record.token_limit - tokens.RESERVED)
        self.tokens_left = record.token_limit - self.next_token
        self._grant_all(time_ms)

    def wait_out_earlier_run(self, run: bytes, lease_s: float) -> None:
        self.earlier_run = run
        self.leases[run] = lease_s

    def acquire(self, request: Acquire, owner: Incarnation, node: str, lease_s: float, time_ms: int) -> None:
        self.owners[owner] = lease_s
        lock = self.locks.setdefault(request.name, Lock())
        lock.waiters[request.claim] = Claim(
            request.claim, request.name, owner, node, request.shared, request.process, time_ms
        )
        self._grant(request.name, time_ms)

    def release(self, name: str, claim: bytes, time_ms: int) -> None:
        if lock := self.locks.get(name):
            lock.holders.pop(claim, None)
            lock.waiters.pop(claim, None)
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
        gone = {owner: self.owners.pop(owner) for owner in left if owner in self.owners}
        if not gone:
            return
        vars(self).pop("_left_behind", None)
        for lock in self.locks.values():
            lock.waiters = {key: claim for key, claim in lock.waiters.items() if claim.owner not in gone}
            self.leases |= {
                claim.owner: gone[claim.owner] for claim in lock.holders.values() if claim.owner in gone
            }
        self._grant_all(time_ms)

    def lease_over(self, owner: bytes, time_ms: int) -> None:
        for claim in self._left_behind.pop(owner, ()):
            self.release(claim.name, claim.id, time_ms)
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
