"""The core's one face: it fences requests by term, and hands each to the part that answers it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from sheepgroup.store.core import health, listing
from sheepgroup.store.core.keys import Keys
from sheepgroup.store.core.peering import ReadTerms, Term
from sheepgroup.store.core.primary import PATIENCE_S, Primary
from sheepgroup.store.core.recovery import Recovery, RecoveryTotals
from sheepgroup.store.core.tasks import TERM_ENDED, Respond, Task, Tasks
from sheepgroup.store.core.writes import Write, Writes
from sheepgroup.store.messages import (
    Audit,
    Chore,
    Done,
    Failure,
    Inspect,
    ListShards,
    Preview,
    PrimaryRequest,
    Refusal,
    Request,
    Suspect,
)
from sheepgroup.store.options import StoreOptions

_BEHIND = Refusal(Failure.RETRY, "A storage node has not yet reached the latest epoch.")
_CHORES = frozenset((*Chore.__args__, ReadTerms))
_FOR_PRIMARY = frozenset(PrimaryRequest.__args__)


class Call(NamedTuple):
    request: Request[Any]
    respond: Respond


@dataclass
class Duties:
    """All that a node does as a primary in one term. None of it outlives the term."""

    primary: Primary
    keys: Keys
    writes: Writes
    recovery: Recovery


class Router:
    """Give it terms, requests and answers, call `run`, and then carry out `sends`, `disk` and `chores`."""

    def __init__(self, node: str, options: StoreOptions) -> None:
        self.node = node
        self.fence = 0
        self.duties: Duties | None = None
        self.sends: list[tuple[str, Call]] = []
        """For other nodes, under `fence`."""
        self.disk: list[Call] = []
        """For this node's replica, in this order. Answer them only after a sync."""
        self.chores: list[Call] = []
        self.recovery_totals = RecoveryTotals()
        self._options = options
        self._early: list[tuple[float, int, Call]] = []
        self._now = 0.0

    def enter(self, term: Term, now: float, first_count: int = 0) -> None:
        """From here on older terms are refused. What `disk` holds already comes before any report.

        The counts of this node's stamps in the term go on from `first_count`.
        """
        assert term.fence > self.fence
        self.fence, self._now = term.fence, now
        self.sends.clear()
        if self.duties:
            self.duties.primary.tasks.close()
        tasks = Tasks(self._send, now)
        primary = Primary(self.node, term, tasks, self._options, first_count)
        if self.duties:
            primary.inherit(self.duties.primary)
        keys = Keys(primary)
        self.duties = Duties(
            primary, keys, Writes(primary, keys), Recovery(primary, keys, self.recovery_totals)
        )
        tasks.spawn(primary.peer())
        tasks.spawn(self.duties.recovery.run())
        early, self._early = self._early, []
        for _, fence, call in early:
            self.receive(fence, *call)

    def close(self) -> None:
        """Nothing more is done or answered in the present term."""
        duties, self.duties, self.fence = self.duties, None, 0
        self.sends.clear()
        if duties:
            duties.primary.tasks.close()

    def run(self, now: float) -> float | None:
        """Says when it next wants to be called."""
        self._now = now
        wake_at = self.duties.primary.tasks.run(now) if self.duties else None
        if not self._early:
            return wake_at
        self._early = [(deadline or now + PATIENCE_S, fence, call) for deadline, fence, call in self._early]
        while self._early and self._early[0][0] <= now:
            self._early.pop(0)[2].respond(_BEHIND)
        return min(self._early[0][0], wake_at or math.inf) if self._early else wake_at

    def start(self, fence: int, work: Callable[[Duties], Task], respond: Respond) -> None:
        """Runs a client's request, which was routed by the map of this fence."""
        if self.duties and fence == self.fence:
            self.duties.primary.tasks.spawn(work(self.duties), respond)
        else:
            respond(Refusal(Failure.MOVED, (_BEHIND if fence > self.fence else TERM_ENDED).reason))

    def write(self, fence: int, write: Write, respond: Respond) -> None:
        self.start(
            fence, lambda duties: duties.writes.perform(write), lambda result: respond(write.answer(result))
        )

    def get(self, fence: int, key: str, with_data: bool, respond: Respond) -> None:
        self.start(fence, lambda duties: duties.keys.get(key, with_data), respond)

    def receive(self, fence: int, request: Request[Any], respond: Respond) -> None:
        if type(request) is Preview:
            self.chores.append(Call(request, respond))
        elif fence > self.fence:
            self._early.append((0, fence, Call(request, respond)))
        elif fence < self.fence:
            respond(TERM_ENDED)
        elif type(request) in _FOR_PRIMARY:
            self.start(fence, lambda duties: _answer(duties, request), respond)
        else:
            (self.chores if type(request) in _CHORES else self.disk).append(Call(request, respond))

    def report_damage(self, shard: int) -> None:
        if self.duties:
            primary = self.duties.primary
            primary.tasks.spawn(primary.insist(primary.layout.primaries[shard], Suspect(shard)))

    def _send(self, node: str, request: Request[Any], respond: Respond) -> None:
        if node == self.node:
            self.receive(self.fence, request, respond)
        else:
            self.sends.append((node, Call(request, respond)))


async def _answer(duties: Duties, request: Request[Any]) -> object:
    match request:
        case ListShards():
            return await listing.list_shards(duties.primary, request)
        case Inspect(without):
            return await health.inspect(duties.primary, duties.recovery, without)
        case Audit():
            return await health.audit(duties.primary, duties.recovery)
        case Suspect(shard):
            duties.primary.suspect(duties.primary.shards[shard], damaged=True)
    return Done()
