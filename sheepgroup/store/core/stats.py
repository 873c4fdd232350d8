"""Answers to an operator's calls: the state of the shards, a full check, and where a key is."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from sheepgroup.store.core import peering
from sheepgroup.store.core.keys import Keys, KeyState
from sheepgroup.store.core.peering import EMPTY_SUMMARY
from sheepgroup.store.core.primary import Primary
from sheepgroup.store.core.recovery import Recovery
from sheepgroup.store.core.shard import Shard
from sheepgroup.store.messages import (
    CompareAll,
    GetStats,
    PeerInfo,
    Query,
    Refusal,
    Row,
    ScrubNow,
    ShardSummary,
    Stats,
)

_MAX_PROBLEMS = 8


async def cluster_stats(primary: Primary, without: str) -> Stats:
    total = _total((await primary.tasks.ask_each(primary.members, GetStats(without))).values())
    total.counts["term"] = primary.term.number
    return total


async def cluster_check(primary: Primary) -> Stats:
    before = await cluster_stats(primary, "")
    await primary.tasks.ask_each(primary.members, ScrubNow())
    after = _total((await primary.tasks.ask_each(primary.members, CompareAll())).values())
    after.counts["repaired"] -= before.counts["repaired"]
    return after


def _total(parts: Iterable[Stats]) -> Stats:
    counts: Counter[str] = Counter()
    problems, waits_for, grace_left_s, seconds_left = set(), {}, 0.0, 0.0
    for part in parts:
        counts.update(part.counts)
        problems.update(part.problems)
        waits_for.update(part.waits_for)
        grace_left_s, seconds_left = (
            max(grace_left_s, part.grace_left_s),
            max(seconds_left, part.seconds_left),
        )
    return Stats(dict(counts), sorted(problems)[:_MAX_PROBLEMS], waits_for, grace_left_s, seconds_left)


def _fullest(shard: Shard, infos: Iterable[PeerInfo]) -> ShardSummary:
    return max(
        (r.summaries.get(shard.number, EMPTY_SUMMARY) for r in infos),
        key=lambda t: t.rows,
        default=EMPTY_SUMMARY,
    )


def problems(primary: Primary) -> list[str]:
    found = {
        shard.blocked.reason
        if shard.blocked
        else shard.findings.problem
        if shard.plan
        else primary.peering_wait()
        for shard in primary.shards.values()
    }
    if any(shard.findings.unreadable for shard in primary.shards.values()):
        found.add("Some objects have no good copy at hand.")
    return sorted(found - {""})[:_MAX_PROBLEMS]


async def shard_stats(primary: Primary, recovery: Recovery, without: str) -> Stats:
    shards = primary.shards.values()
    answers = await primary.tasks.poll(dict.fromkeys(_worth_asking(primary), Query(tuple(primary.shards))))
    infos = [answer for answer in answers.values() if not isinstance(answer, Refusal)]
    counts = Counter(repaired=recovery.repaired)
    waits_for: dict[str, str] = {}
    grace_left_s = 0.0
    for shard in shards:
        counts.update(("shards", *_states(primary, shard, without)))
        if shard.plan:
            summary = _fullest(shard, infos)
            counts.update(
                objects=summary.rows - summary.tombstones, bytes=summary.size, bytes_left=shard.bytes_left
            )
        if shard.deferred and shard.due:
            grace_left_s = max(grace_left_s, shard.due - primary.tasks.now)
        waits_for.update({node: primary.name(node) for node in awaited_nodes(primary, shard)})
    seconds_left = recovery.seconds_for(sum(shard.bytes_left for shard in shards if not shard.deferred))
    return Stats(dict(counts), problems(primary), waits_for, grace_left_s, seconds_left)


def _worth_asking(primary: Primary) -> list[str]:
    """The nodes that may have the fullest copy of a shard. To ask all members would not scale."""
    nodes = {primary.node}
    for shard in primary.shards.values():
        if not (shard.plan and shard.plan.in_sync):
            nodes.update(shard.replicas, peering.holders(shard.history), shard.strays)
    return [node for node in primary.infos if node in nodes]


def state_of(shard: Shard) -> str:
    if not shard.plan:
        return "unavailable" if shard.blocked else "peering"
    if shard.deferred:
        return "deferred"
    unfinished = not shard.plan.in_sync or shard.needs_compare or shard.busy or shard.due is not None
    return "recovering" if unfinished else "recovered"


def _states(primary: Primary, shard: Shard, without: str) -> Iterable[str]:
    if (state := state_of(shard)) != "recovered":
        yield state
    if shard.plan and len(shard.replicas) < primary.layout.copies:
        yield "undersized"
    if shard.plan and any(without in each.nodes for each in shard.history.sets):
        yield "held"
    if without and without in sole_holders(primary, shard)[0]:
        yield "lost"


def awaited_nodes(primary: Primary, shard: Shard) -> list[str]:
    """The nodes for which the shard waits, if it is unavailable."""
    if not (shard.blocked and shard.prior):
        return []
    unheard = [node for nodes in shard.prior.awaited for node in nodes]
    return unheard or peering.absent(shard.prior.history, primary.layout)


def sole_holders(primary: Primary, shard: Shard) -> tuple[set[str], set[str]]:
    """The nodes whose loss would lose data, and those whose loss would unless an absent node returns."""
    sets = (shard.history if shard.plan or not shard.prior else shard.prior.history).sets
    if shard.findings.unreadable:
        return {node for each in sets for node in each.nodes}, set()
    in_sync = shard.plan and shard.plan.in_sync
    lost, at_risk = set[str](), set[str]()
    for replica_set in () if in_sync and len(shard.replicas) > 1 else sets:
        authoritative_nodes = set(peering.authoritative_nodes(replica_set, primary.infos))
        away = {node for node in replica_set.nodes if node not in primary.infos}
        for node in replica_set.nodes:
            if authoritative_nodes <= {node} and not (in_sync and node not in shard.replicas):
                (lost if away <= {node} else at_risk).add(node)
    return lost, at_risk - lost


async def compare_all(primary: Primary, recovery: Recovery) -> Stats:
    """Compares every shard's copies now, and counts what is left wrong."""
    wanted = {}
    for shard in primary.shards.values():
        await primary.decided(shard)
    for shard in primary.shards.values():
        if shard.plan:
            shard.needs_compare, shard.due = True, primary.tasks.now
            wanted[shard] = shard.passes + 1 + shard.busy
    primary.work.fire()
    counts = Counter(repaired=0)
    for shard, passes in wanted.items():
        while shard.passes < passes:
            await recovery.passed.wait()
        found = shard.findings
        short = len(shard.replicas) < primary.layout.copies or (found.problem and not found.degraded)
        counts.update(objects=found.objects, unavailable=found.unreadable)
        counts.update(
            degraded=max(found.objects - found.unreadable, bool(found.problem)) if short else found.degraded
        )
    for shard in primary.shards.values():
        if shard not in wanted:
            summary = _fullest(shard, primary.infos.values())
            known = summary.rows - summary.tombstones
            counts.update(objects=known, unavailable=max(known, 1), unavailable_shards=1)
    counts["repaired"] = recovery.repaired
    return Stats(dict(counts), problems(primary))


@dataclass
class Location:
    shard: int
    copies: list[tuple[str, str, str, str]]
    """For each copy: the node's id, its name, its role, and the state of the copy."""
    row: Row | None
    reason: str


async def locate(primary: Primary, keys: Keys, key: str) -> Location:
    shard = primary.shard(key)
    await primary.decided(shard)
    key_state = await keys.read_state(shard, key) if shard.plan else None
    history = shard.prior.history if shard.prior and not key_state else shard.history
    copies = []
    for node in dict.fromkeys((*shard.replicas, *peering.holders(history))):
        role = (
            "primary" if node == primary.node else "replica" if node in shard.replicas else "earlier replica"
        )
        state = _state(node, key_state) if node in primary.layout.present else "away"
        copies.append((node, primary.name(node), role, state))
    return Location(
        shard.number,
        copies,
        key_state.live if key_state else None,
        shard.blocked.reason if shard.blocked else "",
    )


def _state(node: str, key_state: KeyState | None) -> str:
    if not key_state or node not in key_state.found:
        return "unknown"
    row = key_state.found[node].row
    if not row or (row.deleted and not key_state.live):
        return "none"
    if not key_state.live or row.version != key_state.live.version:
        return "outdated"
    return "current" if node in key_state.holders else "missing"
