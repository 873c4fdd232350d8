"""Between the messages of store.proto and the core's values."""

from collections.abc import Callable
from typing import Any

from zlib_ng.zlib_ng import crc32

from sheepgroup import store_protocol as rules
from sheepgroup.errors import Damaged, InvalidInput
from sheepgroup.rpc import group_pb2 as group
from sheepgroup.rpc import store_pb2 as wire
from sheepgroup.store.core.keys import KeyState
from sheepgroup.store.core.stats import Location
from sheepgroup.store.core.writes import Write
from sheepgroup.store.messages import STAMP_BYTES, Found, Refusal, Row, Stats


def write(message: wire.Write) -> Write:
    result = Write(rules.check_key(message.key), message.id, message.delete, retry_after=message.retry_after)
    if len(result.id) != rules.ID_BYTES or len(result.retry_after) not in (0, STAMP_BYTES):
        raise InvalidInput(f"A write needs an id of {rules.ID_BYTES} bytes, and a clock as it was given out.")
    if message.HasField("if_version"):
        result.if_version = bytes.fromhex(rules.check_version(message.if_version))
    if result.delete:
        return result
    if message.HasField("file"):
        file = message.file
        if len(file.name) != rules.ID_BYTES or len(file.node) > 32 or not 0 < file.size < 1 << 62:
            raise InvalidInput("A put needs the file as Upload returned it, with at least one byte.")
        result.file, result.size, result.crc32, result.uploaded_to = (
            file.name,
            file.size,
            file.crc32,
            file.node,
        )
        return result
    data = message.data
    if len(data) > rules.MAX_SMALL_BYTES:
        raise InvalidInput(f"An object of more than {rules.MAX_SMALL_BYTES} bytes must be uploaded.")
    if crc32(data) != message.crc32:
        raise Damaged("The bytes were damaged on their way to the storage node.")
    result.data, result.size, result.crc32 = data, len(data), message.crc32
    return result


def object_info(row: Row) -> wire.ObjectInfo:
    return wire.ObjectInfo(
        key=row.key, version=row.version.hex(), size=row.size, crc32=row.crc32, time_ms=row.time_ms
    )


def reply(tag: int, result: object, address_of: Callable[[str], str]) -> wire.Reply:
    if isinstance(result, Row):
        return wire.Reply(tag=tag, object=object_info(result))
    if isinstance(result, Refusal):
        return wire.Reply(tag=tag, failure=wire.Failure.ValueType(result.failure), reason=result.reason)
    assert isinstance(result, KeyState) and result.row
    holders = map(address_of, result.holders if result.row.file else ())
    return wire.Reply(
        tag=tag,
        object=object_info(result.row),
        data=result.data or b"",
        file=result.row.file,
        holders=holders,
    )


def stale_reply(key: str, found: Found) -> wire.Reply:
    if not found.row or found.missing:
        return wire.Reply(failure=wire.FAILURE_UNAVAILABLE, reason=f"No node at hand has a copy of {key!r}.")
    if found.row.deleted:
        reason = f"The latest word at hand is that {key!r} was deleted."
        return wire.Reply(failure=wire.FAILURE_NOT_FOUND, reason=reason, object=object_info(found.row))
    return wire.Reply(object=object_info(found.row), data=found.data or b"", file=found.row.file)


def location(found: Location) -> wire.Location:
    copies = [
        wire.Location.Copy(node_id=i, name=name, role=role, state=state)
        for i, name, role, state in found.copies
    ]
    info = object_info(found.row) if found.row else None
    return wire.Location(shard=found.shard, copies=copies, object=info, reason=found.reason)


def store_health(stats: Stats) -> wire.StoreHealth:
    counts: dict[str, Any] = {name: count for name, count in stats.counts.items() if name != "repaired"}
    return wire.StoreHealth(
        **counts,
        troubles=stats.problems,
        waits_for=[
            group.Node(id=i, name=name) for i, name in sorted(stats.waits_for.items(), key=lambda w: w[1])
        ],
        grace_left_s=stats.grace_left_s,
        seconds_left=stats.seconds_left,
    )
