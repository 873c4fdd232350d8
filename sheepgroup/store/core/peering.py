"""The rule by which a primary decides, in a new term, whether it has heard from enough of a shard's past.

A replica set takes writes only after each of its nodes has recorded the lineage of its term, and every
acknowledged write is on each of its nodes. So one node of each such set is enough to find every write. To
answer is also to refuse older terms from then on, so the same node stops that set from taking any more.

That node must not be doubted for the set's terms. One that crashed or was dropped then, or whose files were
copied, may have gone back in time. If the set has no other kind, all of its nodes must be heard.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from sheepgroup.store.messages import Lineage, ReplicaSet, Report, Request, Spans, Tally, make_fence
from sheepgroup.store.placement import Layout

NOTHING = Tally()


@dataclass(frozen=True, slots=True)
class Term:
    """A record of the epoch log, as far as the store cares."""

    number: int
    forced_starts: int
    layout: Layout
    names: Mapping[str, str]
    removed: tuple[str, ...] = ()
    """The nodes whose data was declared lost in this record."""
    time_ms: int = 0
    forced: bool = False
    """This very record is a forced start."""

    @property
    def fence(self) -> int:
        return make_fence(self.forced_starts, self.number)


class ReadTerms(Request[list[Term]], frozen=True):
    """A chore for the node itself: read the epoch log."""

    first: int
    last: int


@dataclass(frozen=True, slots=True)
class Past:
    """A shard's lineage brought up to the present, and the sets in it of which nobody has been heard."""

    lineage: Lineage
    unheard: tuple[ReplicaSet, ...]
    awaited: list[list[str]]
    """For each unheard set, the nodes that must come back or be given up."""
    copied: frozenset[str]
    """The nodes of those sets that have answered, but may be old backups."""
    interrupted: frozenset[str]
    """The others that have answered, which may be old snapshots."""


def newest_lineage(shard: int, reports: Iterable[Report]) -> Lineage:
    known = [report.lineages[shard] for report in reports if shard in report.lineages]
    if not known:
        return Lineage()
    newest = max(known, key=lambda lineage: (lineage.at, lineage.whole))
    collected = max(lineage.collected for lineage in known)
    return newest if collected == newest.collected else replace(newest, collected=collected)


def keepers(replica_set: ReplicaSet, reports: Mapping[str, Report]) -> list[str]:
    """The nodes of the set that have answered, and are not known to have lost its data."""
    return [node for node in replica_set.nodes if node in reports and _keeps(reports[node], replica_set.term)]


def _keeps(report: Report, term: int) -> bool:
    missed = report.missed and any(first <= term <= last for first, last in report.missed)
    return report.lost_through < term and not missed


def witnesses(replica_set: ReplicaSet, reports: Mapping[str, Report]) -> list[str]:
    """The keepers that have all that the set acknowledged.

    Doubted nodes count only together, and only when no other is left to hear from. A node that a forced
    start has left out counts as heard, or no data would be served after a power cut that it did not survive.
    That is not enough for nodes that are all known to be copies.
    """
    kept = keepers(replica_set, reports)
    if sure := [node for node in kept if not _is_doubted(replica_set, reports[node])]:
        return sure
    return [] if _still_needed(replica_set, reports) else kept


def _still_needed(replica_set: ReplicaSet, reports: Mapping[str, Report]) -> list[str]:
    """The nodes that must answer before the set's doubted keepers count."""
    all_copied = all(_overlaps(replica_set, reports[node].copied) for node in keepers(replica_set, reports))
    left_out = () if all_copied else replica_set.left_out
    return [node for node in replica_set.nodes if node not in reports and node not in left_out]


def in_step(replica_set: ReplicaSet, reports: Mapping[str, Report]) -> list[list[str]]:
    """The witnesses, in groups of which each node has all that any of the group saw acknowledged."""
    nodes = witnesses(replica_set, reports)
    return [[node] for node in nodes] if is_in_doubt(replica_set, reports) else [nodes]


def is_in_doubt(replica_set: ReplicaSet, reports: Mapping[str, Report]) -> bool:
    """Whether every keeper of the set may have gone back in time."""
    return all(_is_doubted(replica_set, reports[node]) for node in keepers(replica_set, reports))


def _is_doubted(replica_set: ReplicaSet, report: Report) -> bool:
    return _overlaps(replica_set, report.interrupted + report.copied)


def _overlaps(replica_set: ReplicaSet, spans: Spans) -> bool:
    return any(replica_set.term <= last and first <= (replica_set.until or first) for first, last in spans)


def trace(
    shard: int,
    lineage: Lineage,
    since: list[Term],
    removals: Mapping[str, int],
    reports: Mapping[str, Report],
    forced: Iterable[Term] = (),
) -> Past:
    """`since` holds the terms between the lineage's and this one, `removals` each node's last removal, and
    `forced` the forced starts from the lineage's term through this one."""

    def remaining(nodes: tuple[str, ...], term: int) -> tuple[str, ...]:
        return tuple(node for node in nodes if removals.get(node, 0) <= term)

    sets, candidates = list(lineage.sets), list(_may_have_peered(shard, lineage, since, removals))
    for start in forced:
        if start.number > lineage.at:
            sets, candidates = _note_left_out(sets, start), _note_left_out(candidates, start)
    sets += [each for each in candidates if not _never_served(each, reports)]
    if removals:
        sets = [replace(each, nodes=remaining(each.nodes, each.term)) for each in sets]
        whole = lineage.whole if sets and sets[0].nodes else 0
        lineage = replace(lineage, last=remaining(lineage.last, lineage.at), whole=whole)
    distinct = _distinct(sets)
    unheard = tuple(each for each in distinct if not witnesses(each, reports))
    # Beside a doubted keeper, a node that is here without its data is not waited for.
    awaited = [_still_needed(each, reports) if keepers(each, reports) else [*each.nodes] for each in unheard]
    doubted = [(each, node) for each in unheard for node in keepers(each, reports)]
    copied = frozenset(node for each, node in doubted if _overlaps(each, reports[node].copied))
    interrupted = frozenset(node for _, node in doubted) - copied
    return Past(replace(lineage, sets=distinct), unheard, awaited, copied, interrupted)


def _never_served(candidate: ReplicaSet, reports: Mapping[str, Report]) -> bool:
    """Had the set served, a witness would have reported a newer lineage, as would most other members.

    So a store that missed the set's term counts too, as a doubted one. Otherwise one start with the
    wrong store would block the shard for good.
    """
    its_reports = {node: replace(reports[node], missed=()) for node in candidate.nodes if node in reports}
    return bool(witnesses(candidate, its_reports))


def _note_left_out(sets: list[ReplicaSet], start: Term) -> list[ReplicaSet]:
    def noted(each: ReplicaSet) -> ReplicaSet:
        nodes = tuple(n for n in each.nodes if n in each.left_out or n not in start.layout.present)
        return replace(each, left_out=nodes)

    return [noted(each) if each.until < start.number else each for each in sets]


def _may_have_peered(
    shard: int, lineage: Lineage, since: list[Term], removals: Mapping[str, int]
) -> Iterable[ReplicaSet]:
    # No primary could finish without a node of the last set, or of a set that may have finished before it.
    gate = set(lineage.last)
    open_from = min((removals[n] for n in gate if removals.get(n, 0) > lineage.at), default=1 << 32)
    for term in since:
        if gate and term.number < open_from and gate.isdisjoint(term.layout.present):
            continue
        replicas = term.layout.replicas(shard)
        if len(replicas) >= term.layout.quorum:
            if gate:
                gate.update(replicas)
                later = (removals[n] for n in replicas if removals.get(n, 0) > term.number)
                open_from = min(open_from, min(later, default=open_from))
            yield ReplicaSet(term.number, replicas, term.number)


def _distinct(sets: Iterable[ReplicaSet]) -> tuple[ReplicaSet, ...]:
    """Sets with the same nodes become one, which spans the terms of them all."""
    merged: dict[frozenset[str], ReplicaSet] = {}
    for each in sets:
        if each.nodes:
            first = merged.setdefault(nodes := frozenset(each.nodes), each)
            if each.until > first.until:
                merged[nodes] = ReplicaSet(first.term, first.nodes, each.until, each.left_out)
    return tuple(merged.values())


def extend(lineage: Lineage, term: Term, replicas: tuple[str, ...], now_ms: int) -> Lineage:
    """The lineage that the replicas record before they serve."""
    sets = _distinct((*lineage.sets, ReplicaSet(term.number, replicas, term.number)))
    since_ms = 0 if term.layout.present.issuperset(sets[0].nodes) else lineage.absent_since_ms or now_ms
    return Lineage(term.number, replicas, lineage.whole, sets, since_ms, lineage.collected)


def made_whole(lineage: Lineage) -> Lineage:
    only = ReplicaSet(lineage.at, lineage.last, lineage.at)
    return Lineage(lineage.at, lineage.last, lineage.at, (only,), 0, lineage.collected)


def holders(lineage: Lineage) -> list[str]:
    """Every node on which the shard counts, the replicas first."""
    return list(dict.fromkeys((*lineage.last, *(node for each in lineage.sets for node in each.nodes))))


def absent(lineage: Lineage, layout: Layout) -> list[str]:
    return [node for node in holders(lineage) if node not in layout.present]


def may_become_whole(lineage: Lineage, copies: int) -> bool:
    """Other nodes' copies stop counting then, so it takes a set of full size unless there are none."""
    return len(lineage.last) == copies or len(holders(lineage)) == len(lineage.last)


def already_level(
    shard: int, lineage: Lineage, sources: Iterable[str], reports: Mapping[str, Report]
) -> bool:
    """Whether the digests show that each replica holds all there is, with no need to compare keys."""
    tallies = {node: reports[node].tallies.get(shard, NOTHING) for node in sources}
    model = tallies[lineage.last[0]]
    alike = {node for node, tally in tallies.items() if tally.matches(model)}
    # A stand-in may have got nothing. But a node that once had everything may have seen it all deleted.
    full = {*lineage.last, *(keepers(lineage.sets[0], reports) if lineage.whole else ())}
    return (
        not model.hollow
        and alike.issuperset(node for node, tally in tallies.items() if tally.rows or node in full)
        and all(alike.intersection(witnesses(each, reports)) for each in lineage.sets)
    )
