"""The rule by which a primary decides, in a new term, whether it has heard from enough of a shard's past.

A replica set takes writes only after each of its nodes has recorded the lineage of its term, and every
acknowledged write is on each of its nodes. So one node of each such set is enough to find every write. To
answer is also to refuse older terms from then on, so the same node stops that set from taking any more.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from sheepgroup.store.messages import Lineage, ReplicaSet, Report, Request, Tally, make_fence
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
    doubted: frozenset[str]
    """The nodes of those sets that have answered, but may be old backups."""

    def awaited(self) -> list[list[str]]:
        """For each unheard set, the nodes that must come back or be given up."""
        return [[node for node in each.nodes if node not in self.doubted] for each in self.unheard]


def newest_lineage(shard: int, reports: Iterable[Report]) -> Lineage:
    known = [report.lineages[shard] for report in reports if shard in report.lineages]
    if not known:
        return Lineage()
    newest = max(known, key=lambda lineage: (lineage.at, lineage.whole))
    collected = max(lineage.collected for lineage in known)
    return newest if collected == newest.collected else replace(newest, collected=collected)


def keepers(replica_set: ReplicaSet, reports: Mapping[str, Report]) -> list[str]:
    """The nodes of the set that have answered, and are not known to have lost its data."""
    return [n for n in replica_set.nodes if n in reports and reports[n].lost_through < replica_set.term]


def witnesses(replica_set: ReplicaSet, reports: Mapping[str, Report]) -> list[str]:
    """The keepers that have all that the set acknowledged.

    A node whose files were copied while the set served may be an old backup, or may only have been moved.
    Such nodes count only together, and only when no other is left to hear from.
    """
    kept = keepers(replica_set, reports)
    sure = [node for node in kept if not _is_doubted(replica_set, reports[node])]
    return kept if not sure and all(node in reports for node in replica_set.nodes) else sure


def in_step(replica_set: ReplicaSet, reports: Mapping[str, Report]) -> list[list[str]]:
    """The witnesses, in groups of which each node has all that any of the group saw acknowledged."""
    nodes = witnesses(replica_set, reports)
    return [[node] for node in nodes] if _is_doubted(replica_set, reports[nodes[0]]) else [nodes]


def _is_doubted(replica_set: ReplicaSet, report: Report) -> bool:
    return any(
        replica_set.term <= last and first <= (replica_set.until or first) for first, last in report.doubted
    )


def trace(
    shard: int,
    lineage: Lineage,
    since: list[Term],
    removals: Mapping[str, int],
    reports: Mapping[str, Report],
) -> Past:
    """`since` holds the terms between the lineage's and this one; `removals` each node's last removal."""

    def remaining(nodes: tuple[str, ...], term: int) -> tuple[str, ...]:
        return tuple(node for node in nodes if removals.get(node, 0) <= term)

    # A witness would have reported a newer lineage, had its set ever served.
    candidates = _may_have_peered(shard, lineage, since, removals)
    sets = [*lineage.sets, *(each for each in candidates if not witnesses(each, reports))]
    if removals:
        sets = [replace(each, nodes=remaining(each.nodes, each.term)) for each in sets]
        whole = lineage.whole if sets and sets[0].nodes else 0
        lineage = replace(lineage, last=remaining(lineage.last, lineage.at), whole=whole)
    distinct = _distinct(sets)
    unheard = tuple(each for each in distinct if not witnesses(each, reports))
    doubted = frozenset(node for each in unheard for node in keepers(each, reports))
    return Past(replace(lineage, sets=distinct), unheard, doubted)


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
                merged[nodes] = ReplicaSet(first.term, first.nodes, each.until)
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
