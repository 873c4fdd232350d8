"""The group layer's records as the messages of the public services, and the storage nodes' reports."""

from enum import StrEnum
from functools import lru_cache
from typing import Any

from msgspec.structs import asdict

from sheepgroup import limits
from sheepgroup.group import reports
from sheepgroup.group.health import Assessment, Health
from sheepgroup.group.records import Entry, Member, Start, StorageKind
from sheepgroup.rpc import admin_pb2, group_pb2

_STARTS = {start: group_pb2.Start.Value(f"START_{start.name}") for start in Start}
_HEALTHS = {health: admin_pb2.Health.Value(f"HEALTH_{health.name}") for health in Health}
SLOW_SYNC_S = 1.0
_MAX_ID_BYTES = 32


def node_message(member: Member) -> group_pb2.Node:
    return group_pb2.Node(
        id=member.id,
        name=member.name,
        address=member.address,
        store_address=member.store_address,
        zone=member.zone,
        weight=member.weight,
        storage=group_pb2.StorageKind.ValueType(
            member.storage or (StorageKind.UNREPORTED if member.stores_data else StorageKind.NONE)
        ),
    )


def status_value(status: StrEnum) -> group_pb2.Status.ValueType:
    return group_pb2.Status.Value(f"STATUS_{status.name}")


def epoch_message(entry: Entry) -> group_pb2.Epoch:
    record = entry.record
    message = group_pb2.Epoch(
        term=record.term,
        epoch=record.epoch,
        forced_starts=record.forced_starts,
        time_ms=record.time_ms,
        cause=record.cause,
        start=_STARTS[record.start],
        ordered_by=record.ordered_by,
        cluster_id=record.cluster_id,
        copies=record.copies,
        hash=entry.hash,
        parent_hash=record.parent,
        draining=[mark.id for mark in record.draining],
    )
    message.MergeFromString(b"".join(map(_member_field, record.members)))
    for c in record.changes:
        message.changes.add(id=c.id, name=c.name, kind=c.kind, detail=c.detail)
    for c in record.set_aside:
        message.set_aside.add(id=c.id, name=c.name, kind=c.kind, detail=c.detail)
    return message


@lru_cache(maxsize=4096)
def _member_field(member: Member) -> bytes:
    """A member is in record after record, and parsing it is much quicker than building it."""
    return group_pb2.Epoch(members=[node_message(member)]).SerializeToString()


def health_message(assessment: Assessment, term: int) -> admin_pb2.ClusterHealth:
    message = admin_pb2.ClusterHealth(
        health=_HEALTHS[assessment.health], recovered=assessment.recovered, term=term
    )
    for each in assessment.troubles:
        name, node_id = (each.node.name, each.node.id) if each.node else ("", "")
        message.troubles.add(
            code=each.code, node=name, node_id=node_id, text=each.text, health=_HEALTHS[each.health]
        )
    if assessment.shards:
        counts = asdict(assessment.shards)
        del counts["dependencies"], counts["truncated"]
        # A sum of what strangers' nodes report may not fit its field.
        limit = {"unreadable_objects": 2**64 - 1, "bytes_left": 2**64 - 1}
        fitted: dict[str, Any] = {name: min(n, limit.get(name, 2**32 - 1)) for name, n in counts.items()}
        message.shards.CopyFrom(group_pb2.ShardReport(**fitted))
    return message


def data_report(message: group_pb2.DataReport) -> reports.DataReport:
    """Cuts the report to its limits, since it goes to every member. An unknown value gives no good news."""
    complaints = [each for each in message.complaints if each.kind in reports.ComplaintKind]
    return reports.DataReport(
        forced_starts=message.forced_starts,
        term=message.term,
        state=reports.DataState(message.state if message.state in reports.DataState else 0),
        redundant=message.redundant,
        waits_for=tuple(map(_node_id, message.waits_for[: reports.MAX_NAMED])),
        problem=sentence(message.problem),
        missing_copies=message.missing_copies,
        space=reports.Space(message.space) if message.space in reports.Space else reports.Space.NEARLY_FULL,
        slow_disk=message.slowest_sync_s >= SLOW_SYNC_S,
        complaints=tuple(
            reports.Complaint(_node_id(each.node_id), reports.ComplaintKind(each.kind))
            for each in complaints[: reports.MAX_NAMED]
        ),
        shards=_shard_report(message.shards) if message.HasField("shards") else None,
    )


def sentence(text: str) -> str:
    """A storage node's words, as one line of bounded length."""
    return " ".join(limits.fit_text(text, limits.MAX_SENTENCE_BYTES).split())


def _node_id(text: str) -> str:
    return limits.fit_text(text, _MAX_ID_BYTES)


def _shard_report(message: group_pb2.ShardReport) -> reports.ShardReport:
    listed = message.dependencies[: reports.MAX_DEPENDENCIES]
    dependencies = tuple(
        reports.Dependency(_node_id(d.node_id), d.needed, d.held_shards, d.lost_shards, d.at_risk_shards)
        for d in listed
    )
    return reports.ShardReport(
        total=message.total,
        peering=message.peering,
        unavailable=message.unavailable,
        recovering=message.recovering,
        deferred=message.deferred,
        undersized=message.undersized,
        unreadable_objects=message.unreadable_objects,
        bytes_left=message.bytes_left,
        dependencies=dependencies,
        # A second row for one node would go unread, so it counts as cut off too.
        truncated=len({each.node_id for each in dependencies}) < len(message.dependencies),
    )
