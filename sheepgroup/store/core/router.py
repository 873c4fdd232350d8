"""The entry to the core: it refuses requests from other terms, and hands each of the rest to its handler."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from sheepgroup.store.core import listing, stats
from sheepgroup.store.core.keys import Keys
from sheepgroup.store.core.peering import ReadTerms, Term
from sheepgroup.store.core.primary import PEERING_WAIT_S, Primary
from sheepgroup.store.core.recovery import Recovery, RecoveryTotals
from sheepgroup.store.core.tasks import TERM_ENDED, Respond, Task, Tasks
from sheepgroup.store.core.writes import Write, Writes
from sheepgroup.store.messages import (
    CompareAll,
    CompareShard,
    Done,
    Failure,
    GetStats,
    Job,
    ListShards,
    Preview,
    PrimaryRequest,
    Refusal,
    Request,
)
from sheepgroup.store.options import StoreOptions

_BEHIND = Refusal(Failure.RETRY, "A storage node has not yet reached the latest epoch.")
_JOBS = frozenset((*Job.__args__, ReadTerms))
_FOR_PRIMARY = frozenset(PrimaryRequest.__args__)


class Call(NamedTuple):
    request: Request[Any]
    respond: Respond


@dataclass
class TermState:
    """All that a node does as a primary in one term. None of it outlives the term."""

    primary: Primary
    keys: Keys
    writes: Writes
    recovery: Recovery


class Router:
    """Give it terms, requests and answers, call `run`, and then carry out `sends`, `disk` and `jobs`."""

    def __init__(self, node: str, options: StoreOptions) -> None:
        self.node = node
        self.fence = 0
        self.term_state: TermState | None = None
        self.sends: list[tuple[str, Call]] = []
        """For other nodes, under `fence`."""
        self.disk: list[Call] = []
        """For this node's replica, in this order. Answer them only after a sync."""
        self.jobs: list[Call] = []
        self.recovery_totals = RecoveryTotals()
        self._options = options
        self._early: list[tuple[float, int, Call]] = []
        self._now = 0.0

    def enter(self, term: Term, now: float, first_count: int = 0) -> None:
        """Starts a term, and refuses older ones from here on.

        Writes that are queued in `disk` already are done before any query of the new term, so peering sees
        them. This node's stamps in the term count up from `first_count`.
        """
        assert term.fence > self.fence
        self.fence, self._now = term.fence, now
        self.sends.clear()
        if self.term_state:
            self.term_state.primary.tasks.close()
        tasks = Tasks(self._send, now)
        primary = Primary(self.node, term, tasks, self._options, first_count)
        if self.term_state:
            primary.inherit(self.term_state.primary)
        keys = Keys(primary)
        self.term_state = TermState(
            primary, keys, Writes(primary, keys), Recovery(primary, keys, self.recovery_totals)
        )
        tasks.spawn(primary.peer())
        tasks.spawn(self.term_state.recovery.run())
        early, self._early = self._early, []
        for _, fence, call in early:
            self.receive(fence, *call)

    def close(self) -> None:
        """Nothing more is done or answered in the present term."""
        term_state, self.term_state, self.fence = self.term_state, None, 0
        self.sends.clear()
        if term_state:
            term_state.primary.tasks.close()

    def run(self, now: float, date: float = 0.0) -> float | None:
        """Says when it next wants to be called. `date` is the wall clock, which may jump."""
        self._now = now
        if self.term_state:
            self.term_state.primary.date_ms = int(date * 1000)
        wake_at = self.term_state.primary.tasks.run(now) if self.term_state else None
        if not self._early:
            return wake_at
        self._early = [
            (deadline or now + PEERING_WAIT_S, fence, call) for deadline, fence, call in self._early
        ]
        while self._early and self._early[0][0] <= now:
            self._early.pop(0)[2].respond(_BEHIND)
        return min(self._early[0][0], wake_at or math.inf) if self._early else wake_at

    def start(self, fence: int, work: Callable[[TermState], Task], respond: Respond) -> None:
        """Runs a client's request, which was routed by the map of this fence."""
        if self.term_state and fence == self.fence:
            self.term_state.primary.tasks.spawn(work(self.term_state), respond)
        else:
            respond(Refusal(Failure.MOVED, (_BEHIND if fence > self.fence else TERM_ENDED).reason))

    def write(self, fence: int, write: Write, respond: Respond) -> None:
        self.start(
            fence,
            lambda term_state: term_state.writes.perform(write),
            lambda result: respond(write.answer(result)),
        )

    def get(self, fence: int, key: str, with_data: bool, respond: Respond) -> None:
        self.start(fence, lambda term_state: term_state.keys.get(key, with_data), respond)

    def receive(self, fence: int, request: Request[Any], respond: Respond) -> None:
        if type(request) is Preview:
            self.jobs.append(Call(request, respond))
        elif fence > self.fence:
            self._early.append((0, fence, Call(request, respond)))
        elif fence < self.fence:
            respond(TERM_ENDED)
        elif type(request) in _FOR_PRIMARY:
            self.start(fence, lambda term_state: _answer(term_state, request), respond)
        else:
            (self.jobs if type(request) in _JOBS else self.disk).append(Call(request, respond))

    def report_damage(self, shard: int) -> None:
        if self.term_state:
            primary = self.term_state.primary
            primary.tasks.spawn(
                primary.ask_until_answered(primary.layout.primaries[shard], CompareShard(shard))
            )

    def _send(self, node: str, request: Request[Any], respond: Respond) -> None:
        if node == self.node:
            self.receive(self.fence, request, respond)
        else:
            self.sends.append((node, Call(request, respond)))


async def _answer(term_state: TermState, request: Request[Any]) -> object:
    match request:
        case ListShards():
            return await listing.list_shards(term_state.primary, request)
        case GetStats(without):
            return await stats.shard_stats(term_state.primary, term_state.recovery, without)
        case CompareAll():
            return await stats.compare_all(term_state.primary, term_state.recovery)
        case CompareShard(shard):
            term_state.primary.request_compare(term_state.primary.shards[shard], damaged=True)
    return Done()
