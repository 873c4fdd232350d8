"""The group layer's records as the messages of the public services."""

from enum import StrEnum

from sheepgroup.group.records import Entry, Member
from sheepgroup.rpc import group_pb2


def node_message(member: Member) -> group_pb2.Node:
    return group_pb2.Node(
        id=member.id,
        name=member.name,
        address=member.address,
        store_address=member.store_address,
        zone=member.zone,
        weight=member.weight,
    )


def status_value(status: StrEnum) -> "group_pb2.Status.ValueType":
    return group_pb2.Status.Value(f"STATUS_{status.name}")


def epoch_message(entry: Entry) -> group_pb2.Epoch:
    record = entry.record
    return group_pb2.Epoch(
        term=record.term,
        epoch=record.epoch,
        forced_starts=record.forced_starts,
        members=map(node_message, record.members),
        time_ms=record.time_ms,
        cause=record.cause,
        changes=[
            group_pb2.Change(id=c.id, name=c.name, kind=c.kind, detail=c.detail) for c in record.changes
        ],
        start=group_pb2.Start.Value(f"START_{record.start.name}"),
        ordered_by=record.ordered_by,
        cluster_id=record.cluster_id,
        copies=record.copies,
        hash=entry.hash,
        parent_hash=record.parent,
    )
