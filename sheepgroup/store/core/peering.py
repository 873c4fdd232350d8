"""Peering: how a primary decides, in a new term, whether it has heard enough nodes to serve a shard.

A replica set takes writes only after each of its nodes has saved the shard's history for that term, and every
acknowledged write is on all of its nodes. So one node of each such set is enough to find every write. A node
that answers also refuses older terms from then on, which stops that set from taking more writes.

The node must not be doubted for the set's terms. One that crashed or was dropped then, or whose files were
copied, may have gone back in time. If all of a set's nodes are doubted, all must be heard.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from sheepgroup.store.messages import (
    PeerInfo,
    ReplicaSet,
    Request,
    ShardHistory,
    ShardSummary,
    TermRanges,
    make_fence,
)
from sheepgroup.store.placement import Layout

EMPTY_SUMMARY = ShardSummary()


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
    """Whether this record is itself a forced start."""
    silent: frozenset[str] = frozenset()
    """Only of the term that a node is in: the absent nodes that were dropped for silence."""

    @property
    def fence(self) -> int:
        return make_fence(self.forced_starts, self.number)


class ReadTerms(Request[list[Term]], frozen=True):
    """A job for the node itself: read these terms from the epoch log."""

    first: int
    last: int


@dataclass(frozen=True, slots=True)
class PriorSet:
    """The replica sets that may have a shard's writes, and those of them that have yet to be heard."""

    history: ShardHistory
    unheard: tuple[ReplicaSet, ...]
    awaited: list[list[str]]
    """For each unheard set, the nodes that must come back or be given up."""
    copied: frozenset[str]
    """The nodes of unheard sets that have answered, but may be old backups."""
    interrupted: frozenset[str]
    """The nodes of unheard sets that have answered, but may be old snapshots."""


def newest_history(shard: int, infos: Iterable[PeerInfo]) -> ShardHistory:
    known = [info.histories[shard] for info in infos if shard in info.histories]
    if not known:
        return ShardHistory()
    newest = max(known, key=lambda history: (history.at, history.last_clean))
    collected = max(history.collected for history in known)
    return newest if collected == newest.collected else replace(newest, collected=collected)


def intact_nodes(replica_set: ReplicaSet, infos: Mapping[str, PeerInfo]) -> list[str]:
    """The nodes of the set that have answered, and are not known to have lost its data."""
    return [node for node in replica_set.nodes if node in infos and _is_intact(infos[node], replica_set.term)]


def _is_intact(info: PeerInfo, term: int) -> bool:
    missed = info.missed and any(first <= term <= last for first, last in info.missed)
    return info.lost_through < term and not missed


def authoritative_nodes(replica_set: ReplicaSet, infos: Mapping[str, PeerInfo]) -> list[str]:
    """The nodes of the set whose answers are sure to include every write that it acknowledged.

    Doubted nodes count only together, and only when no other is left to hear from. A node that a forced start
    has left out counts as heard, or no data would be served after a power cut that it did not survive. That
    exception is not made if the files of all the remaining nodes are known to be copies.
    """
    intact = intact_nodes(replica_set, infos)
    if undoubted := [node for node in intact if not _is_doubted(replica_set, infos[node])]:
        return undoubted
    return [] if _still_needed(replica_set, infos) else intact


def _still_needed(replica_set: ReplicaSet, infos: Mapping[str, PeerInfo]) -> list[str]:
    """The nodes that must answer before the set's doubted nodes can be relied on."""
    all_copied = all(_overlaps(replica_set, infos[node].copied) for node in intact_nodes(replica_set, infos))
    left_out = () if all_copied else replica_set.left_out
    return [node for node in replica_set.nodes if node not in infos and node not in left_out]


def ack_groups(replica_set: ReplicaSet, infos: Mapping[str, PeerInfo]) -> list[list[str]]:
    """The authoritative nodes, in groups. A write that the set acknowledged is on every node of some group.

    An undoubted node has them all. Of doubted nodes only one may have it, so each is a group by itself.
    """
    nodes = authoritative_nodes(replica_set, infos)
    return [[node] for node in nodes] if is_in_doubt(replica_set, infos) else [nodes]


def is_in_doubt(replica_set: ReplicaSet, infos: Mapping[str, PeerInfo]) -> bool:
    """Whether every intact node of the set may have gone back in time."""
    return all(_is_doubted(replica_set, infos[node]) for node in intact_nodes(replica_set, infos))


def _is_doubted(replica_set: ReplicaSet, info: PeerInfo) -> bool:
    return _overlaps(replica_set, info.interrupted + info.copied)


def _overlaps(replica_set: ReplicaSet, spans: TermRanges) -> bool:
    return any(replica_set.term <= last and first <= (replica_set.until or first) for first, last in spans)


def trace(
    shard: int,
    history: ShardHistory,
    since: list[Term],
    removals: Mapping[str, int],
    infos: Mapping[str, PeerInfo],
    forced: Iterable[Term] = (),
) -> PriorSet:
    """Brings a shard's saved history up to the present, and finds the sets that have not been heard.

    `since` holds the terms between the history's and this one, `removals` the term of each node's last
    removal, and `forced` the forced starts from the history's term through this one.
    """

    def remaining(nodes: tuple[str, ...], term: int) -> tuple[str, ...]:
        return tuple(node for node in nodes if removals.get(node, 0) <= term)

    sets, candidates = list(history.sets), list(_may_have_peered(shard, history, since, removals))
    for start in forced:
        if start.number > history.at:
            sets, candidates = _note_left_out(sets, start), _note_left_out(candidates, start)
    sets += [each for each in candidates if not _never_served(each, infos)]
    if removals:
        sets = [replace(each, nodes=remaining(each.nodes, each.term)) for each in sets]
        last_clean = history.last_clean if sets and sets[0].nodes else 0
        history = replace(history, last=remaining(history.last, history.at), last_clean=last_clean)
    distinct = _distinct(sets)
    unheard = tuple(each for each in distinct if not authoritative_nodes(each, infos))
    # If a set has a doubted node with data, only absent nodes are waited for, not one that is here and empty.
    awaited = [_still_needed(each, infos) if intact_nodes(each, infos) else [*each.nodes] for each in unheard]
    doubted = [(each, node) for each in unheard for node in intact_nodes(each, infos)]
    copied = frozenset(node for each, node in doubted if _overlaps(each, infos[node].copied))
    interrupted = frozenset(node for _, node in doubted) - copied
    return PriorSet(replace(history, sets=distinct), unheard, awaited, copied, interrupted)


def _never_served(candidate: ReplicaSet, infos: Mapping[str, PeerInfo]) -> bool:
    """Whether a set from the epoch log is known to have taken no writes.

    To serve, it would have saved a newer history on its nodes, so one authoritative answer without that rules
    it out. A store that was out of its place in that term counts too, as a doubted one. Otherwise a single
    start with the wrong store would block the shard for good.
    """
    its_infos = {node: replace(infos[node], missed=()) for node in candidate.nodes if node in infos}
    return bool(authoritative_nodes(candidate, its_infos))


def _note_left_out(sets: list[ReplicaSet], start: Term) -> list[ReplicaSet]:
    def noted(each: ReplicaSet) -> ReplicaSet:
        nodes = tuple(n for n in each.nodes if n in each.left_out or n not in start.layout.present)
        return replace(each, left_out=nodes)

    return [noted(each) if each.until < start.number else each for each in sets]


def _may_have_peered(
    shard: int, history: ShardHistory, since: list[Term], removals: Mapping[str, int]
) -> Iterable[ReplicaSet]:
    # Peering cannot finish without a node of the last set that served, or of a later one that may have. So a
    # term with no node of `gate` present took no writes, unless one of them had been removed by then.
    gate = set(history.last)
    open_from = min((removals[n] for n in gate if removals.get(n, 0) > history.at), default=1 << 32)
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


def extend(history: ShardHistory, term: Term, replicas: tuple[str, ...], now_ms: int) -> ShardHistory:
    """The history with this term's replicas added. They save it before the shard is served."""
    sets = _distinct((*history.sets, ReplicaSet(term.number, replicas, term.number)))
    since_ms = 0 if term.layout.present.issuperset(sets[0].nodes) else history.absent_since_ms or now_ms
    return ShardHistory(term.number, replicas, history.last_clean, sets, since_ms, history.collected)


def marked_clean(history: ShardHistory) -> ShardHistory:
    only = ReplicaSet(history.at, history.last, history.at)
    return ShardHistory(history.at, history.last, history.at, (only,), 0, history.collected)


def holders(history: ShardHistory) -> list[str]:
    """Every node that may have data which the shard needs, the replicas first."""
    return list(dict.fromkeys((*history.last, *(node for each in history.sets for node in each.nodes))))


def absent(history: ShardHistory, layout: Layout) -> list[str]:
    return [node for node in holders(history) if node not in layout.present]


def may_become_clean(history: ShardHistory, copies: int) -> bool:
    """A clean shard's other copies are dropped, so it needs a full set unless there are no others."""
    return len(history.last) == copies or len(holders(history)) == len(history.last)


def already_in_sync(
    shard: int, history: ShardHistory, sources: Iterable[str], infos: Mapping[str, PeerInfo]
) -> bool:
    """Whether the digests show that each replica has all the data, so that no keys need to be compared."""
    summaries = {node: infos[node].summaries.get(shard, EMPTY_SUMMARY) for node in sources}
    model = summaries[history.last[0]]
    alike = {node for node, summary in summaries.items() if summary.matches(model)}
    # An empty temporary replica proves nothing, since it may have got no writes. But if a node that once had
    # everything is empty, the objects may have been deleted, so it must match too.
    full = {*history.last, *(intact_nodes(history.sets[0], infos) if history.last_clean else ())}
    return (
        not model.missing
        and alike.issuperset(node for node, summary in summaries.items() if summary.rows or node in full)
        and all(alike.intersection(authoritative_nodes(each, infos)) for each in history.sets)
    )
