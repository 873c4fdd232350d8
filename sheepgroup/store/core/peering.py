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


def newest_lineage(shard: int, reports: Iterable[Report]) -> Lineage:
    known = [report.lineages[shard] for report in reports if shard in report.lineages]
    if not known:
        return Lineage()
    newest = max(known, key=lambda lineage: (lineage.at, lineage.whole))
    collected = max(lineage.collected for lineage in known)
    return newest if collected == newest.collected else replace(newest, collected=collected)


def witnesses(replica_set: ReplicaSet, reports: Mapping[str, Report]) -> list[str]:
    """The nodes of the set that have answered, and still have what they had in its term."""
    return [n for n in replica_set.nodes if n in reports and reports[n].lost_through < replica_set.term]


def trace(
    shard: int,
    lineage: Lineage,
    since: list[Term],
    removals: Mapping[str, int],
    reports: Mapping[str, Report],
) -> Past:
    """`since` holds the terms between the lineage's and this one; `removals` each node's last removal."""

    def remaining(replica_set: ReplicaSet) -> ReplicaSet:
        nodes = tuple(node for node in replica_set.nodes if removals.get(node, 0) <= replica_set.term)
        return ReplicaSet(replica_set.term, nodes)

    sets = [remaining(each) for each in lineage.sets] if removals else list(lineage.sets)
    if sets and not sets[0].nodes:
        lineage = replace(lineage, whole=0)
    for candidate in _may_have_peered(shard, lineage, since, removals):
        # A witness would have reported a newer lineage, had its set ever served.
        if not witnesses(candidate, reports):
            sets.append(remaining(candidate))
    distinct = _distinct(sets)
    unheard = tuple(each for each in distinct if not witnesses(each, reports))
    return Past(replace(lineage, sets=distinct), unheard)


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
            yield ReplicaSet(term.number, replicas)


def _distinct(sets: Iterable[ReplicaSet]) -> tuple[ReplicaSet, ...]:
    """Of sets with the same nodes the first is kept: who vouches for it vouches for the later ones."""
    first: dict[frozenset[str], ReplicaSet] = {}
    for each in sets:
        if each.nodes:
            first.setdefault(frozenset(each.nodes), each)
    return tuple(first.values())


def extend(lineage: Lineage, term: Term, replicas: tuple[str, ...], now_ms: int) -> Lineage:
    """The lineage that the replicas record before they serve."""
    sets = _distinct((*lineage.sets, ReplicaSet(term.number, replicas)))
    absent = not term.layout.present.issuperset(sets[0].nodes)
    since_ms = (lineage.absent_since_ms or now_ms) if absent else 0
    return Lineage(term.number, replicas, lineage.whole, sets, since_ms, lineage.collected)


def made_whole(lineage: Lineage) -> Lineage:
    return Lineage(
        lineage.at, lineage.last, lineage.at, (ReplicaSet(lineage.at, lineage.last),), 0, lineage.collected
    )


def holders(lineage: Lineage) -> list[str]:
    """Every node on which the shard counts, the replicas first."""
    return list(dict.fromkeys((*lineage.last, *(node for each in lineage.sets for node in each.nodes))))


def may_become_whole(lineage: Lineage, copies: int) -> bool:
    """Other nodes' copies stop counting then, so it takes a set of full size unless there are none."""
    return len(lineage.last) == copies or len(holders(lineage)) == len(lineage.last)


def already_level(
    shard: int, lineage: Lineage, sources: Iterable[str], reports: Mapping[str, Report]
) -> bool:
    """Whether the digests show that each replica holds all there is, with no need to compare keys."""
    tallies = {node: reports[node].tallies.get(shard, NOTHING) for node in sources}
    model = tallies[lineage.last[0]]
    return (
        not model.hollow
        and all(
            tally.matches(model) or (not tally.rows and n not in lineage.last) for n, tally in tallies.items()
        )
        and all(
            any(tallies[node].matches(model) for node in witnesses(each, reports)) for each in lineage.sets
        )
    )
