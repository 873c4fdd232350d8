"""One node's shards in one term, and the peering that opens them."""

from collections.abc import Iterable, Iterator
from datetime import UTC, datetime

from sheepgroup.store.core import peering
from sheepgroup.store.core.peering import EMPTY_SUMMARY, ReadTerms, Term
from sheepgroup.store.core.shard import ReadPlan, Shard
from sheepgroup.store.core.tasks import Signal, Tasks
from sheepgroup.store.messages import (
    Failure,
    PeerInfo,
    Query,
    Refusal,
    Refused,
    Request,
    SaveHistories,
    ShardHistory,
    make_stamp,
)
from sheepgroup.store.options import StoreOptions
from sheepgroup.store_protocol import shard_of

PEERING_WAIT_S = 1.0
"""How long peering waits for nodes that it may not need, and how long a request waits for peering."""
SILENT_GRACE_S = 5.0
"""How long a shard that is down to one copy waits for a node that fell silent, and may only be paused."""
_MANY_TERMS = 100
_IDS_IN_A_REQUEST = 20_000
"""Node ids, which come to about 1 MiB. A request of more than 4 MiB would be refused at every retry."""


class Primary:
    def __init__(self, node: str, term: Term, tasks: Tasks, options: StoreOptions, first_count: int) -> None:
        self.node, self.term, self.tasks, self.options = node, term, tasks, options
        self.fence, self.layout = term.fence, term.layout
        self.members = [member.id for member in self.layout.storage_members]
        self.shards = {
            number: Shard(number, self.layout.replicas(number))
            for number, primary in enumerate(self.layout.primaries)
            if primary == node
        }
        self.infos: dict[str, PeerInfo] = {}
        self.full: set[str] = set()
        """The nodes that were last heard to be short of room."""
        self.opened = Signal(tasks)
        """Fires when a shard is served, or is known to be unavailable."""
        self.work = Signal(tasks)
        """Fires when a shard becomes due for recovery."""
        self.changed = Signal(tasks)
        self.report_is_stale = False
        self.date_ms = 0
        """The wall clock, as of this turn. Timers go by `tasks.now`."""
        self._count = first_count
        self.names = dict(term.names)
        self._past_terms: list[Term] = []
        """The terms before this one, as far back as was needed."""
        self._answered = Signal(tasks)

    def inherit(self, earlier: Primary) -> None:
        """Keeps the terms that were read from the epoch log, if an unserved shard will need them again."""
        self.names = earlier.names | self.names
        if earlier.term.number == self.term.number - 1 and not all(s.plan for s in earlier.shards.values()):
            self._past_terms = [*earlier._past_terms, earlier.term]

    def note_change(self) -> None:
        """Has the next data report made soon, and not only at its regular time."""
        self.report_is_stale = True
        self.changed.fire()

    def next_stamp(self) -> bytes:
        self._count += 1
        return make_stamp(self.fence, self._count)

    @property
    def clock(self) -> bytes:
        """A stamp that is less than all that this primary will give."""
        return make_stamp(self.fence, self._count)

    def name(self, node: str) -> str:
        return self.names.get(node, node)

    def shard(self, key: str) -> Shard:
        if shard := self.shards.get(shard_of(key, self.layout.shards)):
            return shard
        raise Refused(Failure.RETRY, f"{self.name(self.node)} is not the primary of this key.")

    async def decided(self, shard: Shard) -> None:
        deadline = self.tasks.now + PEERING_WAIT_S
        while not (shard.plan or shard.blocked):
            if self.tasks.now >= deadline:
                raise Refused(Failure.RETRY, self.peering_wait())
            await self.opened.wait(deadline)

    async def plan(self, shard: Shard) -> ReadPlan:
        await self.decided(shard)
        if shard.plan:
            return shard.plan
        assert shard.blocked
        raise Refused(shard.blocked.failure, shard.blocked.reason)

    def peering_wait(self) -> str:
        silent = [self.name(node) for node in self.members if node not in self.infos]
        whom = f"the storage node of {', '.join(silent)}" if silent else "its replicas"
        return f"{self.name(self.node)} waits for an answer from {whom}."

    def request_compare(self, shard: Shard, *, damaged: bool = False) -> None:
        """Has recovery compare the copies. Damage ends the grace time, since only one may be left."""
        shard.needs_compare = True
        self.note_change()
        if shard.plan and (shard.due is None or (damaged and shard.deferred)):
            shard.due = self.tasks.now
            self.work.fire()

    async def peer(self) -> None:
        if not self.shards:
            return
        for node in self.members:
            self.tasks.spawn(self._query(node))
        deadline = self.tasks.now + PEERING_WAIT_S
        while len(self.infos) < len(self.members) and self.tasks.now < deadline:
            await self._answered.wait(deadline)
        while True:
            infos = dict(self.infos)
            await self._decide([s for s in self.shards.values() if s.history.at != self.term.number], infos)
            if len(infos) == len(self.members):
                return
            if len(infos) == len(self.infos):
                await self._answered.wait()

    async def ask_until_answered[T](self, node: str, request: Request[T]) -> T:
        pause_s = 0.01
        while isinstance(answer := await self.tasks.post(node, request), Refusal):
            await self.tasks.sleep(pause_s)
            pause_s = min(2 * pause_s, 1)
        return answer

    async def _query(self, node: str) -> None:
        info = await self.ask_until_answered(node, Query(tuple(self.shards)))
        self.infos[node] = info
        if info.full:
            self.full.add(node)
        self._answered.fire()

    async def _read_past_terms(self, first: int) -> None:
        known = self._past_terms[0].number if self._past_terms else self.term.number
        if first < known:
            terms = await self.ask_until_answered(self.node, ReadTerms(first, known - 1))
            self._past_terms[:0] = terms
            for names in {id(term.names): term.names for term in reversed(terms)}.values():
                self.names = {**names, **self.names}

    def _since(self, history: ShardHistory) -> list[Term]:
        """The terms between the history's and this one."""
        return self._past_terms[len(self._past_terms) - (self.term.number - 1 - history.at) :]

    async def _decide(self, shards: list[Shard], infos: dict[str, PeerInfo]) -> None:
        # Wait for a shard's replicas. A recent history from one saves reading the whole epoch log.
        shards = [shard for shard in shards if all(node in infos for node in shard.replicas)]
        histories = {shard: peering.newest_history(shard.number, infos.values()) for shard in shards}
        # Shards that have long been unavailable take long to trace, and must not hold up the others.
        for long_ago in (False, True):
            horizon = self.term.number - _MANY_TERMS
            await self._trace(
                {s: each for s, each in histories.items() if (each.at < horizon) == long_ago}, infos
            )

    async def _trace(self, histories: dict[Shard, ShardHistory], infos: dict[str, PeerInfo]) -> None:
        await self._read_past_terms(
            min((each.at + 1 for each in histories.values()), default=self.term.number)
        )
        removals = {node: term.number for term in (*self._past_terms, self.term) for node in term.removed}
        forced = [term for term in (*self._past_terms, self.term) if term.forced]
        ready = []
        for shard, history in histories.items():
            since = self._since(history)
            prior = shard.prior = peering.trace(shard.number, history, since, removals, infos, forced)
            needed = peering.holders(prior.history)
            if len(since) > _MANY_TERMS:
                await self.tasks.sleep(0)
            if any(node in self.layout.present and node not in infos for node in needed):
                continue
            await self._learn_names(prior.history)
            if prior.unheard or len(shard.replicas) < self.layout.quorum:
                self._block(shard, prior)
            else:
                ready.append((shard, self._make_plan(shard, prior, infos)))
        self.opened.fire()
        self.note_change()
        for part in _by_request(ready):
            self._activate(part)

    async def _learn_names(self, history: ShardHistory) -> None:
        for each in history.sets:
            if any(node not in self.names for node in each.nodes):
                (term,) = await self.ask_until_answered(self.node, ReadTerms(each.term, each.term))
                self.names = {node: node for node in each.nodes} | {**term.names, **self.names}

    def _block(self, shard: Shard, prior: peering.PriorSet) -> None:
        if prior.unheard:
            waits = " and for ".join(map(self._either, prior.awaited))
            doubts = []
            if prior.copied:
                doubts.append(
                    f"the files of {self._all(prior.copied)} were copied or restored, and may be old"
                )
            if prior.interrupted:
                doubts.append(
                    f"{self._all(prior.interrupted)} crashed or dropped out, and may have been rolled back"
                )
            if doubts:
                waits += f", since {', and '.join(doubts)}"
            reason = f"waits for {waits}; start what is missing, or give it up with `sheepgroup node remove`"
        else:
            away = peering.absent(prior.history, self.layout)
            reason = f"needs {self.layout.quorum} zones that store data, and has {len(shard.replicas)}"
            reason += f"; it waits for {self._either(away)}" if away else ""
        # The outage began with the first term after the last one in which the shard is known to have served.
        since_ms = next(iter(self._since(prior.history)), self.term).time_ms
        since = datetime.fromtimestamp(since_ms // 1000, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        shard.blocked = Refusal(Failure.UNAVAILABLE, f"The data is unavailable since {since}: it {reason}.")

    def _all(self, nodes: Iterable[str]) -> str:
        return " and ".join(sorted(map(self.name, nodes)))

    def _either(self, nodes: Iterable[str]) -> str:
        lost = " (which is here, but has lost its data)"
        return " or ".join(sorted(self.name(n) + (lost if n in self.layout.present else "") for n in nodes))

    def _make_plan(self, shard: Shard, prior: peering.PriorSet, infos: dict[str, PeerInfo]) -> ReadPlan:
        history = peering.extend(prior.history, self.term, shard.replicas, self.date_ms)
        summaries = {
            n: info.summaries[shard.number] for n, info in infos.items() if shard.number in info.summaries
        }
        shard.strays = [
            node for node, summary in summaries.items() if summary.rows and node not in shard.replicas
        ]
        shard.has_tombstones = any(summary.tombstones for summary in summaries.values())
        # If no clean set is left, any copy on any node is better than none.
        candidates = (*peering.holders(history), *(() if history.last_clean else shard.strays))
        sources = tuple(node for node in dict.fromkeys(candidates) if node in infos)
        in_sync = peering.already_in_sync(shard.number, history, sources, infos)
        if in_sync and peering.may_become_clean(history, self.layout.copies):
            history = peering.marked_clean(history)
        shard.history, shard.blocked = history, None
        if in_sync:
            shard.copies = len(shard.replicas)
            return ReadPlan(shard.replicas, shard.replicas, in_sync=True)
        shard.needs_compare = True
        shard.copies = min(len(peering.authoritative_nodes(each, infos)) for each in history.sets)
        most = max(summary.size for summary in (EMPTY_SUMMARY, *summaries.values()))
        shard.bytes_left = sum(most - summaries.get(node, EMPTY_SUMMARY).size for node in shard.replicas)
        base = {
            n: summaries.get(n, EMPTY_SUMMARY).collected for n in peering.intact_nodes(history.sets[0], infos)
        }
        groups = tuple(group for each in history.sets for group in peering.ack_groups(each, infos))
        unsure = history.sets[0].nodes if peering.is_in_doubt(history.sets[0], infos) else ()
        return ReadPlan(
            shard.replicas, sources, False, base if history.last_clean else {}, history, groups, unsure
        )

    def _activate(self, ready: list[tuple[Shard, ReadPlan]]) -> None:
        """Serves each shard once its replicas have saved its history.

        All other members save it too, so that a later primary can say for whom the shard waits.
        """
        request = SaveHistories({shard.number: shard.history for shard, _ in ready})
        saved: set[str] = set()

        async def save_on(node: str) -> None:
            await self.ask_until_answered(node, request)
            saved.add(node)
            for shard, plan in ready:
                if node in shard.replicas and saved.issuperset(shard.replicas):
                    self._open(shard, plan)
            self.opened.fire()
            self.work.fire()

        for node in self.members:
            self.tasks.spawn(save_on(node))

    def _open(self, shard: Shard, plan: ReadPlan) -> None:
        shard.plan, history, now = plan, shard.history, self.tasks.now
        self.note_change()
        if shard.needs_compare or (shard.strays and history.last_clean == self.term.number):
            shard.due = now
        stand_in = not set(history.sets[0].nodes).issuperset(shard.replicas)
        if not plan.in_sync and history.absent_since_ms and stand_in and (grace_s := self._grace_s(shard)):
            shard.due = now + min(grace_s, grace_s - (self.date_ms - history.absent_since_ms) / 1000)
            shard.deferred = shard.due > now

    def _grace_s(self, shard: Shard) -> float:
        if shard.copies > 1:
            return self.options.grace_s
        only_silent = self.term.silent.issuperset(peering.absent(shard.history, self.layout))
        return min(self.options.grace_s, SILENT_GRACE_S) if only_silent else 0


def _by_request(ready: list[tuple[Shard, ReadPlan]]) -> Iterator[list[tuple[Shard, ReadPlan]]]:
    """The shards, in groups whose histories fit in one request."""
    part, ids = [], 0
    for shard, plan in ready:
        part.append((shard, plan))
        ids += len(shard.history.last) + sum(len(each.nodes) for each in shard.history.sets)
        if ids >= _IDS_IN_A_REQUEST:
            yield part
            part, ids = [], 0
    if part:
        yield part
