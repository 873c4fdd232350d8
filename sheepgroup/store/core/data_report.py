"""What a node tells its daemon about its shards and its disk. The cluster's health is the sum of these.

A report is made from memory alone, so that it can be made when the other nodes do not answer.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from sheepgroup.rpc import group_pb2 as group
from sheepgroup.store.core import peering, stats
from sheepgroup.store.core.pings import Pings
from sheepgroup.store.core.primary import PEERING_WAIT_S, Primary
from sheepgroup.store.core.shard import Shard
from sheepgroup.store.placement import Layout

_LEAST_GAP_S = 0.05
_GREATEST_GAP_S = 1.0
"""Free space and the time of a sync change without any event."""
_MAX_NAMED = 8


class DiskStatus(NamedTuple):
    missing_copies: int
    space: group.Space.ValueType
    slowest_sync_s: float


async def keep_reporting(
    primary: Primary,
    pings: Pings,
    disk_status: Callable[[], DiskStatus],
    send: Callable[[group.DataReport], None],
) -> None:
    tasks, sent = primary.tasks, None
    # Peering usually takes milliseconds, and to report it would cost every failover a round of messages.
    deadline = tasks.now + PEERING_WAIT_S
    while tasks.now < deadline and not all(shard.plan or shard.blocked for shard in primary.shards.values()):
        await primary.opened.wait(deadline)
    while True:
        primary.report_is_stale = False
        if (report := make_report(primary, pings.unreachable(), disk_status())) != sent:
            send(sent := report)
        deadline = tasks.now + _GREATEST_GAP_S
        await tasks.sleep(_LEAST_GAP_S)
        if not primary.report_is_stale:
            await primary.changed.wait(deadline)


def make_report(primary: Primary, unreachable: Sequence[str], disk: DiskStatus) -> group.DataReport:
    shards = primary.shards.values()
    served = [shard for shard in shards if shard.plan]
    states = Counter(map(stats.state_of, shards))
    counts = group.ShardReport(
        total=len(shards),
        peering=states["peering"],
        unavailable=states["unavailable"],
        recovering=states["recovering"],
        deferred=states["deferred"],
        undersized=sum(len(shard.replicas) < primary.layout.copies for shard in served),
        unreadable_objects=sum(shard.findings.unreadable for shard in served),
        bytes_left=sum(shard.bytes_left for shard in served),
        dependencies=_dependencies(primary, served),
    )
    problems = [shard.blocked.reason for shard in shards if shard.blocked] or stats.problems(primary)
    return group.DataReport(
        forced_starts=primary.term.forced_starts,
        term=primary.term.number,
        state=_overall_state(counts),
        waits_for=sorted(set(_awaited_nodes(primary)))[:_MAX_NAMED],
        problem=min(problems, default=""),
        missing_copies=disk.missing_copies,
        space=disk.space,
        slowest_sync_s=disk.slowest_sync_s,
        complaints=[group.Complaint(node_id=node) for node in unreachable[:_MAX_NAMED]],
        shards=counts,
    )


def _overall_state(counts: group.ShardReport) -> group.DataState.ValueType:
    if counts.unavailable or counts.unreadable_objects:
        return group.DATA_STATE_UNAVAILABLE
    if counts.peering:
        return group.DATA_STATE_UNKNOWN
    return group.DATA_STATE_RECOVERING if counts.recovering or counts.deferred else group.DATA_STATE_RECOVERED


def _awaited_nodes(primary: Primary) -> Iterator[str]:
    for shard in primary.shards.values():
        yield from stats.awaited_nodes(primary, shard)
        if shard.findings.unreadable:
            yield from peering.absent(shard.history, primary.layout)


def _dependencies(primary: Primary, served: list[Shard]) -> list[group.Dependency]:
    found: defaultdict[str, group.Dependency] = defaultdict(group.Dependency)
    for node in (*(_needed_for_quorum(primary.layout) if served else ()), *_needed_to_peer(primary, served)):
        found[node].needed = True
    with_share = {member.id for member in primary.layout.storage_members if member.weight}
    for shard in served:
        assert shard.plan
        # After a forced removal, recovery also reads from nodes that the history no longer names.
        for node in {*peering.holders(shard.history), *shard.plan.sources} - with_share:
            found[node].held_shards += 1
    for shard in primary.shards.values():
        lost, at_risk = stats.sole_holders(primary, shard)
        for node in lost:
            found[node].lost_shards += 1
        for node in at_risk:
            found[node].at_risk_shards += 1
    for node, dependency in found.items():
        dependency.node_id = node
    return [found[node] for node in sorted(found)]


def _needed_for_quorum(layout: Layout) -> list[str]:
    """The nodes without which too few zones would be left to serve any shard."""
    zones: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    for member in layout.storage_members:
        if member.weight:
            zones[member.failure_domain].append(member.id)
    return [nodes[0] for nodes in zones.values() if len(nodes) == 1 and len(zones) <= layout.quorum]


def _needed_to_peer(primary: Primary, served: Iterable[Shard]) -> Iterator[str]:
    """The nodes for which the next term's peering would wait, even if the replicas have all the data now."""
    for replica_set in {each for shard in served for each in shard.history.sets}:
        here = {node: primary.infos[node] for node in replica_set.nodes if node in primary.infos}
        for node in here:
            if not peering.authoritative_nodes(
                replica_set, {n: each for n, each in here.items() if n != node}
            ):
                yield node
