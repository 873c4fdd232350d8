"""The group layer's records as the messages of the public services."""

from enum import StrEnum
from functools import lru_cache

from sheepgroup.group.records import Entry, Member, Start
from sheepgroup.rpc import group_pb2

_STARTS = {start: group_pb2.Start.Value(f"START_{start.name}") for start in Start}


def node_message(member: Member) -> group_pb2.Node:
    return group_pb2.Node(
        id=member.id,
        name=member.name,
        address=member.address,
        store_address=member.store_address,
        zone=member.zone,
        weight=member.weight,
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
    )
    message.MergeFromString(b"".join(map(_member_field, record.members)))
    for c in record.changes:
        message.changes.add(id=c.id, name=c.name, kind=c.kind, detail=c.detail)
    return message


@lru_cache(maxsize=4096)
def _member_field(member: Member) -> bytes:
    """A member is in record after record, and parsing it is much quicker than building it."""
    return group_pb2.Epoch(members=[node_message(member)]).SerializeToString()
