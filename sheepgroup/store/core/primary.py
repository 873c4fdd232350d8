"""One node's shards in one term, and the peering that opens them."""

from collections.abc import Iterable, Iterator
from datetime import UTC, datetime

from sheepgroup.store.core import peering
from sheepgroup.store.core.peering import NOTHING, ReadTerms, Term
from sheepgroup.store.core.shard import Shard, View
from sheepgroup.store.core.tasks import Signal, Tasks
from sheepgroup.store.messages import (
    Failure,
    Lineage,
    Query,
    Record,
    Refusal,
    Refused,
    Report,
    Request,
    make_stamp,
)
from sheepgroup.store.options import StoreOptions
from sheepgroup.store_protocol import shard_of

PATIENCE_S = 1.0
"""How long peering waits for nodes that it may not need, and a request for peering."""
_LONG_HISTORY = 100
_IDS_IN_A_RECORD = 20_000
"""About 1 MiB at most. A node refuses a request of more than 4 MiB, however often it is sent."""


class Primary:
    def __init__(self, node: str, term: Term, tasks: Tasks, options: StoreOptions, first_count: int) -> None:
        self.node, self.term, self.tasks, self.options = node, term, tasks, options
        self.fence, self.layout = term.fence, term.layout
        self.members = [seat.id for seat in self.layout.seats]
        self.shards = {
            number: Shard(number, self.layout.replicas(number))
            for number, primary in enumerate(self.layout.primaries)
            if primary == node
        }
        self.reports: dict[str, Report] = {}
        self.full: set[str] = set()
        """The nodes that were last heard to be short of room."""
        self.opened = Signal(tasks)
        """A shard is now served, or known to be unavailable."""
        self.work = Signal(tasks)
        """A shard has become due for recovery."""
        self.changed = Signal(tasks)
        self.report_is_stale = False
        self._count = first_count
        self.names = dict(term.names)
        self._history: list[Term] = []
        """The terms before this one, as far back as was needed."""
        self._answered = Signal(tasks)

    def inherit(self, earlier: Primary) -> None:
        """Keeps what was read from the epoch log, which does not change, if it may be needed again."""
        self.names = earlier.names | self.names
        if earlier.term.number == self.term.number - 1 and not all(s.view for s in earlier.shards.values()):
            self._history = [*earlier._history, earlier.term]

    def note_change(self) -> None:
        """Has the next data report made soon, and not only at its regular time."""
        self.report_is_stale = True
        self.changed.fire()

    def next_stamp(self) -> bytes:
        self._count += 1
        return make_stamp(self.fence, self._count)

    @property
    def clock(self) -> bytes:
        """Less than every stamp to come."""
        return make_stamp(self.fence, self._count)

    @property
    def now_ms(self) -> int:
        return int(self.tasks.now * 1000)

    def name(self, node: str) -> str:
        return self.names.get(node, node)

    def shard(self, key: str) -> Shard:
        if shard := self.shards.get(shard_of(key, self.layout.shards)):
            return shard
        raise Refused(Failure.RETRY, f"{self.name(self.node)} is not the primary of this key.")

    async def decided(self, shard: Shard) -> None:
        deadline = self.tasks.now + PATIENCE_S
        while not (shard.view or shard.blocked):
            if self.tasks.now >= deadline:
                raise Refused(Failure.RETRY, self.peering_wait())
            await self.opened.wait(deadline)

    async def view(self, shard: Shard) -> View:
        await self.decided(shard)
        if shard.view:
            return shard.view
        assert shard.blocked
        raise Refused(shard.blocked.failure, shard.blocked.reason)

    def peering_wait(self) -> str:
        silent = [self.name(node) for node in self.members if node not in self.reports]
        whom = f"the storage node of {', '.join(silent)}" if silent else "its replicas"
        return f"{self.name(self.node)} waits for an answer from {whom}."

    def suspect(self, shard: Shard, *, damaged: bool = False) -> None:
        """Damage ends the grace time, since the data may be down to one copy."""
        shard.suspect = True
        self.note_change()
        if shard.view and (shard.due is None or (damaged and shard.deferred)):
            shard.due = self.tasks.now
            self.work.fire()

    async def peer(self) -> None:
        if not self.shards:
            return
        for node in self.members:
            self.tasks.spawn(self._query(node))
        deadline = self.tasks.now + PATIENCE_S
        while len(self.reports) < len(self.members) and self.tasks.now < deadline:
            await self._answered.wait(deadline)
        while True:
            reports = dict(self.reports)
            await self._decide([s for s in self.shards.values() if s.lineage.at != self.term.number], reports)
            if len(reports) == len(self.members):
                return
            if len(reports) == len(self.reports):
                await self._answered.wait()

    async def insist[T](self, node: str, request: Request[T]) -> T:
        pause_s = 0.01
        while isinstance(answer := await self.tasks.post(node, request), Refusal):
            await self.tasks.sleep(pause_s)
            pause_s = min(2 * pause_s, 1)
        return answer

    async def _query(self, node: str) -> None:
        report = await self.insist(node, Query(tuple(self.shards)))
        self.reports[node] = report
        if report.full:
            self.full.add(node)
        self._answered.fire()

    async def _read_history(self, first: int) -> None:
        known = self._history[0].number if self._history else self.term.number
        if first < known:
            terms = await self.insist(self.node, ReadTerms(first, known - 1))
            self._history[:0] = terms
            for names in {id(term.names): term.names for term in reversed(terms)}.values():
                self.names = {**names, **self.names}

    def _since(self, lineage: Lineage) -> list[Term]:
        """The terms between the lineage's and this one."""
        return self._history[len(self._history) - (self.term.number - 1 - lineage.at) :]

    async def _decide(self, shards: list[Shard], reports: dict[str, Report]) -> None:
        # No shard is decided without its replicas, whose lineages may spare reading the whole epoch log.
        shards = [shard for shard in shards if all(node in reports for node in shard.replicas)]
        lineages = {shard: peering.newest_lineage(shard.number, reports.values()) for shard in shards}
        # Shards that have long been unavailable take long to trace, and must not hold up the others.
        for long_ago in (False, True):
            horizon = self.term.number - _LONG_HISTORY
            await self._trace(
                {s: each for s, each in lineages.items() if (each.at < horizon) == long_ago}, reports
            )

    async def _trace(self, lineages: dict[Shard, Lineage], reports: dict[str, Report]) -> None:
        await self._read_history(min((each.at + 1 for each in lineages.values()), default=self.term.number))
        removals = {node: term.number for term in (*self._history, self.term) for node in term.removed}
        forced = [term for term in (*self._history, self.term) if term.forced]
        ready = []
        for shard, lineage in lineages.items():
            since = self._since(lineage)
            past = shard.past = peering.trace(shard.number, lineage, since, removals, reports, forced)
            needed = peering.holders(past.lineage)
            if len(since) > _LONG_HISTORY:
                await self.tasks.sleep(0)
            if any(node in self.layout.present and node not in reports for node in needed):
                continue
            await self._learn_names(past.lineage)
            if past.unheard or len(shard.replicas) < self.layout.quorum:
                self._block(shard, past)
            else:
                ready.append((shard, self._plan(shard, past, reports)))
        self.opened.fire()
        self.note_change()
        for part in _by_record(ready):
            self._activate(part)

    async def _learn_names(self, lineage: Lineage) -> None:
        for each in lineage.sets:
            if any(node not in self.names for node in each.nodes):
                (term,) = await self.insist(self.node, ReadTerms(each.term, each.term))
                self.names = {node: node for node in each.nodes} | {**term.names, **self.names}

    def _block(self, shard: Shard, past: peering.Past) -> None:
        if past.unheard:
            waits = " and for ".join(map(self._either, past.awaited))
            doubts = []
            if past.copied:
                doubts.append(
                    f"the files of {self._all(past.copied)} were copied or restored, and may be old"
                )
            if past.interrupted:
                doubts.append(
                    f"{self._all(past.interrupted)} crashed or dropped out, and may have been rolled back"
                )
            if doubts:
                waits += f", since {', and '.join(doubts)}"
            reason = f"waits for {waits}; start what is missing, or give it up with `sheepgroup node remove`"
        else:
            away = peering.absent(past.lineage, self.layout)
            reason = f"needs {self.layout.quorum} zones that store data, and has {len(shard.replicas)}"
            reason += f"; it waits for {self._either(away)}" if away else ""
        # No term since the lineage's has served it, as far as anyone here knows.
        since_ms = next(iter(self._since(past.lineage)), self.term).time_ms
        since = datetime.fromtimestamp(since_ms // 1000, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        shard.blocked = Refusal(Failure.UNAVAILABLE, f"The data is unavailable since {since}: it {reason}.")

    def _all(self, nodes: Iterable[str]) -> str:
        return " and ".join(sorted(map(self.name, nodes)))

    def _either(self, nodes: Iterable[str]) -> str:
        lost = " (which is here, but has lost its data)"
        return " or ".join(sorted(self.name(n) + (lost if n in self.layout.present else "") for n in nodes))

    def _plan(self, shard: Shard, past: peering.Past, reports: dict[str, Report]) -> View:
        lineage = peering.extend(past.lineage, self.term, shard.replicas, self.now_ms)
        tallies = {
            n: report.tallies[shard.number] for n, report in reports.items() if shard.number in report.tallies
        }
        shard.strays = [node for node, tally in tallies.items() if tally.rows and node not in shard.replicas]
        shard.has_tombstones = any(tally.tombstones for tally in tallies.values())
        # With the whole set lost, whatever copy is left anywhere is the best there is.
        candidates = (*peering.holders(lineage), *(() if lineage.whole else shard.strays))
        sources = tuple(node for node in dict.fromkeys(candidates) if node in reports)
        level = peering.already_level(shard.number, lineage, sources, reports)
        if level and peering.may_become_whole(lineage, self.layout.copies):
            lineage = peering.made_whole(lineage)
        shard.lineage, shard.blocked = lineage, None
        if level:
            shard.copies = len(shard.replicas)
            return View(shard.replicas, shard.replicas, level=True)
        shard.suspect = True
        shard.copies = min(len(peering.witnesses(each, reports)) for each in lineage.sets)
        most = max(tally.size for tally in (NOTHING, *tallies.values()))
        shard.bytes_left = sum(most - tallies.get(node, NOTHING).size for node in shard.replicas)
        base = {n: tallies.get(n, NOTHING).collected for n in peering.keepers(lineage.sets[0], reports)}
        groups = tuple(group for each in lineage.sets for group in peering.in_step(each, reports))
        unsure = lineage.sets[0].nodes if peering.is_in_doubt(lineage.sets[0], reports) else ()
        return View(shard.replicas, sources, False, base if lineage.whole else {}, lineage, groups, unsure)

    def _activate(self, ready: list[tuple[Shard, View]]) -> None:
        """Every member records the lineages, so that any of them can later say for whom a shard waits."""
        record = Record({shard.number: shard.lineage for shard, _ in ready})
        recorded: set[str] = set()

        async def record_on(node: str) -> None:
            await self.insist(node, record)
            recorded.add(node)
            for shard, view in ready:
                if node in shard.replicas and recorded.issuperset(shard.replicas):
                    self._open(shard, view)
            self.opened.fire()
            self.work.fire()

        for node in self.members:
            self.tasks.spawn(record_on(node))

    def _open(self, shard: Shard, view: View) -> None:
        shard.view, lineage, now = view, shard.lineage, self.tasks.now
        self.note_change()
        if shard.suspect or (shard.strays and lineage.whole == self.term.number):
            shard.due = now
        stand_in = not set(lineage.sets[0].nodes).issuperset(shard.replicas)
        if not view.level and lineage.absent_since_ms and stand_in and shard.copies > 1:
            grace_s = self.options.grace_s
            shard.due = now + min(grace_s, lineage.absent_since_ms / 1000 + grace_s - now)
            shard.deferred = shard.due > now


def _by_record(ready: list[tuple[Shard, View]]) -> Iterator[list[tuple[Shard, View]]]:
    """The shards, in groups whose lineages fit in one request."""
    part, ids = [], 0
    for shard, view in ready:
        part.append((shard, view))
        ids += len(shard.lineage.last) + sum(len(each.nodes) for each in shard.lineage.sets)
        if ids >= _IDS_IN_A_RECORD:
            yield part
            part, ids = [], 0
    if part:
        yield part
