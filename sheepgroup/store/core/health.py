"""Reports for people: the state of the shards, a full check, and where a key is."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from sheepgroup.store.core import peering
from sheepgroup.store.core.keys import Keys, Survey
from sheepgroup.store.core.peering import NOTHING
from sheepgroup.store.core.primary import Primary
from sheepgroup.store.core.recovery import Recovery
from sheepgroup.store.core.shard import Shard
from sheepgroup.store.messages import (
    Audit,
    Figures,
    Inspect,
    Query,
    Refusal,
    Report,
    Row,
    ScrubNow,
    Tally,
)

_MAX_TROUBLES = 8


async def cluster_health(primary: Primary, without: str) -> Figures:
    figures = _total((await primary.tasks.ask_each(primary.members, Inspect(without))).values())
    figures.counts["term"] = primary.term.number
    return figures


async def cluster_check(primary: Primary) -> Figures:
    before = await cluster_health(primary, "")
    await primary.tasks.ask_each(primary.members, ScrubNow())
    after = _total((await primary.tasks.ask_each(primary.members, Audit())).values())
    after.counts["repaired"] -= before.counts["repaired"]
    return after


def _total(parts: Iterable[Figures]) -> Figures:
    counts: Counter[str] = Counter()
    troubles, waits_for, grace_left_s, seconds_left = set(), {}, 0.0, 0.0
    for part in parts:
        counts.update(part.counts)
        troubles.update(part.troubles)
        waits_for.update(part.waits_for)
        grace_left_s, seconds_left = (
            max(grace_left_s, part.grace_left_s),
            max(seconds_left, part.seconds_left),
        )
    return Figures(dict(counts), sorted(troubles)[:_MAX_TROUBLES], waits_for, grace_left_s, seconds_left)


def _fullest(shard: Shard, reports: Iterable[Report]) -> Tally:
    return max((r.tallies.get(shard.number, NOTHING) for r in reports), key=lambda t: t.rows, default=NOTHING)


def troubles(primary: Primary) -> list[str]:
    found = {
        shard.blocked.reason
        if shard.blocked
        else shard.findings.trouble
        if shard.view
        else primary.peering_wait()
        for shard in primary.shards.values()
    }
    if any(shard.findings.unreadable for shard in primary.shards.values()):
        found.add("Some objects have no good copy at hand.")
    return sorted(found - {""})[:_MAX_TROUBLES]


async def inspect(primary: Primary, recovery: Recovery, without: str) -> Figures:
    shards = primary.shards.values()
    answers = await primary.tasks.poll(dict.fromkeys(_worth_asking(primary), Query(tuple(primary.shards))))
    reports = [answer for answer in answers.values() if not isinstance(answer, Refusal)]
    counts = Counter(repaired=recovery.repaired)
    waits_for: dict[str, str] = {}
    grace_left_s = 0.0
    for shard in shards:
        counts.update(("shards", *_states(primary, shard, without)))
        if shard.view:
            tally = _fullest(shard, reports)
            counts.update(
                objects=tally.rows - tally.tombstones, bytes=tally.size, bytes_left=shard.bytes_left
            )
        if shard.deferred and shard.due:
            grace_left_s = max(grace_left_s, shard.due - primary.tasks.now)
        waits_for.update({node: primary.name(node) for node in awaited_nodes(primary, shard)})
    seconds_left = recovery.seconds_for(sum(shard.bytes_left for shard in shards if not shard.deferred))
    return Figures(dict(counts), troubles(primary), waits_for, grace_left_s, seconds_left)


def _worth_asking(primary: Primary) -> list[str]:
    """Who may have the fullest copy of a shard. Every primary asks at once, so none may ask every member."""
    nodes = {primary.node}
    for shard in primary.shards.values():
        if not (shard.view and shard.view.level):
            nodes.update(shard.replicas, peering.holders(shard.lineage), shard.strays)
    return [node for node in primary.reports if node in nodes]


def state_of(shard: Shard) -> str:
    if not shard.view:
        return "unavailable" if shard.blocked else "peering"
    if shard.deferred:
        return "deferred"
    unfinished = not shard.view.level or shard.suspect or shard.busy or shard.due is not None
    return "recovering" if unfinished else "recovered"


def _states(primary: Primary, shard: Shard, without: str) -> Iterable[str]:
    if (state := state_of(shard)) != "recovered":
        yield state
    if shard.view and len(shard.replicas) < primary.layout.copies:
        yield "undersized"
    if shard.view and any(without in each.nodes for each in shard.lineage.sets):
        yield "held"
    if without and without in sole_holders(primary, shard)[0]:
        yield "lost"


def awaited_nodes(primary: Primary, shard: Shard) -> list[str]:
    """Those for which an unavailable shard waits."""
    if not (shard.blocked and shard.past):
        return []
    unheard = [node for nodes in shard.past.awaited for node in nodes]
    return unheard or peering.absent(shard.past.lineage, primary.layout)


def sole_holders(primary: Primary, shard: Shard) -> tuple[set[str], set[str]]:
    """The nodes whose loss would lose data, and those whose loss would unless an absent node returns."""
    sets = (shard.lineage if shard.view or not shard.past else shard.past.lineage).sets
    if shard.findings.unreadable:
        return {node for each in sets for node in each.nodes}, set()
    level = shard.view and shard.view.level
    lost, at_risk = set[str](), set[str]()
    for replica_set in () if level and len(shard.replicas) > 1 else sets:
        witnesses = set(peering.witnesses(replica_set, primary.reports))
        away = {node for node in replica_set.nodes if node not in primary.reports}
        for node in replica_set.nodes:
            if witnesses <= {node} and not (level and node not in shard.replicas):
                (lost if away <= {node} else at_risk).add(node)
    return lost, at_risk - lost


async def audit(primary: Primary, recovery: Recovery) -> Figures:
    """Compares every shard's copies now, and counts what is left wrong."""
    wanted = {}
    for shard in primary.shards.values():
        await primary.decided(shard)
    for shard in primary.shards.values():
        if shard.view:
            shard.suspect, shard.due = True, primary.tasks.now
            wanted[shard] = shard.passes + 1 + shard.busy
    primary.work.fire()
    counts = Counter(repaired=0)
    for shard, passes in wanted.items():
        while shard.passes < passes:
            await recovery.passed.wait()
        found = shard.findings
        short = len(shard.replicas) < primary.layout.copies or (found.trouble and not found.degraded)
        counts.update(objects=found.objects, unavailable=found.unreadable)
        counts.update(
            degraded=max(found.objects - found.unreadable, bool(found.trouble)) if short else found.degraded
        )
    for shard in primary.shards.values():
        if shard not in wanted:
            tally = _fullest(shard, primary.reports.values())
            known = tally.rows - tally.tombstones
            counts.update(objects=known, unavailable=max(known, 1), unavailable_shards=1)
    counts["repaired"] = recovery.repaired
    return Figures(dict(counts), troubles(primary))


@dataclass
class Location:
    shard: int
    copies: list[tuple[str, str, str, str]]
    """Id, name, role and state."""
    row: Row | None
    reason: str


async def locate(primary: Primary, keys: Keys, key: str) -> Location:
    shard = primary.shard(key)
    await primary.decided(shard)
    survey = await keys.survey(shard, key) if shard.view else None
    lineage = shard.past.lineage if shard.past and not survey else shard.lineage
    copies = []
    for node in dict.fromkeys((*shard.replicas, *peering.holders(lineage))):
        role = (
            "primary" if node == primary.node else "replica" if node in shard.replicas else "earlier replica"
        )
        state = _state(node, survey) if node in primary.layout.present else "away"
        copies.append((node, primary.name(node), role, state))
    return Location(
        shard.number, copies, survey.live if survey else None, shard.blocked.reason if shard.blocked else ""
    )


def _state(node: str, survey: Survey | None) -> str:
    if not survey or node not in survey.found:
        return "unknown"
    row = survey.found[node].row
    if not row or (row.deleted and not survey.live):
        return "none"
    if not survey.live or row.version != survey.live.version:
        return "outdated"
    return "current" if node in survey.holders else "missing"
