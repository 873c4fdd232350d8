"""What storage nodes keep, and what they ask of one another."""

from enum import IntEnum
from typing import Any

from msgspec import Struct

from sheepgroup.codec import Codec

STAMP_BYTES = 12
COUNT_BITS = 48

TermRanges = tuple[tuple[int, int], ...]
"""Runs of terms, each as its first and its last."""


def make_fence(forced_starts: int, term: int) -> int:
    return forced_starts << 32 | term


def forced_starts_in(fence: int) -> int:
    return fence >> 32


def term_in(fence: int) -> int:
    return fence & 0xFFFFFFFF


def make_stamp(fence: int, count: int) -> bytes:
    """Stamps order the writes to a key. As bytes they compare like (forced starts, term, count)."""
    return (fence << COUNT_BITS | count).to_bytes(STAMP_BYTES)


def term_of(stamp: bytes) -> int:
    return int.from_bytes(stamp[2:6])


class Value(Struct, array_like=True, frozen=True, gc=False):
    pass


class Row(Value, frozen=True):
    """A key's state, without the object's bytes."""

    key: str
    stamp: bytes
    """The greatest wins. Recovery never copies a stamp: it writes the row to all replicas with a new one."""
    version: bytes
    """The stamp with which this value was first written. It identifies the bytes."""
    deleted: bool
    size: int
    crc32: int
    file: bytes
    """The name of the file that holds a large object."""
    time_ms: int
    writes: tuple[tuple[bytes, bytes], ...]
    """The ids and versions of the key's latest writes, by which a retry is recognised."""
    forgotten: bytes
    """No write with a greater version has dropped out of `writes`."""


class ReplicaSet(Value, frozen=True):
    term: int
    nodes: tuple[str, ...]
    until: int = 0
    """The last term in which the set may have served, as `term` is the first; 0 if that is not known."""
    left_out: tuple[str, ...] = ()
    """The nodes of the set that a later forced start went on without."""


class ShardHistory(Value, frozen=True):
    """The past replica sets of a shard, as its primary worked them out in term `at`.

    They may have its data.
    """

    at: int = 0
    last: tuple[str, ...] = ()
    """The replicas in that term."""
    last_clean: int = 0
    """The last term in which each replica had all the data; 0 if none, or if all those nodes are lost."""
    sets: tuple[ReplicaSet, ...] = ()
    """The replicas of term `last_clean`, and each later set that may have taken writes."""
    absent_since_ms: int = 0
    """Since when a node of the first set has been away."""
    collected: bytes = b""
    """No tombstone with a greater stamp has been collected."""


class ShardSummary(Struct, array_like=True, gc=False):
    """What one node has of one shard."""

    rows: int = 0
    tombstones: int = 0
    missing: int = 0
    """Rows whose bytes this node lacks."""
    size: int = 0
    digest: int = 0
    """Equal on two nodes if their rows have the same stamps."""
    collected: bytes = b""
    """The greatest stamp of a tombstone that this node itself has dropped."""

    def matches(self, other: ShardSummary) -> bool:
        return (self.rows, self.missing, self.digest) == (other.rows, other.missing, other.digest)


class Failure(IntEnum):
    """As in store.proto."""

    RETRY = 1
    UNAVAILABLE = 2
    NOT_FOUND = 3
    CONFLICT = 4
    FULL = 5
    DAMAGED = 6
    INVALID = 7
    DENIED = 8
    MOVED = 9


class Message(Struct, array_like=True, frozen=True, gc=False, tag=True):
    pass


class Request[A](Message, frozen=True):
    """Is answered with an `A`, or with a `Refusal`."""


class Refusal(Message, frozen=True):
    failure: Failure
    reason: str


class Refused(Exception):
    def __init__(self, failure: Failure, reason: str) -> None:
        super().__init__(reason)
        self.refusal = Refusal(failure, reason)


class Done(Message, frozen=True):
    more: bool = False
    """The work was cut short to keep the node responsive; ask again."""
    full: bool = False
    """The node has reached its reserve of free space."""
    missing: bool = False
    """The row was saved without its bytes."""


# From a primary to any node's disk.


class PeerInfo(Message, frozen=True):
    lost_through: int
    """This node may have lost any write of this term or an earlier one."""
    histories: dict[int, ShardHistory]
    summaries: dict[int, ShardSummary]
    full: bool = False
    copied: TermRanges = ()
    """The terms whose writes it may lack, because its files were copied then and may be an old backup."""
    interrupted: TermRanges = ()
    """The same, because it crashed or was dropped then, which is how a rolled-back snapshot looks."""
    missed: TermRanges = ()
    """The terms in which the store was not in its place, and the node ran with another."""


class Query(Request[PeerInfo], frozen=True):
    shards: tuple[int, ...]


class SaveHistories(Request[Done], frozen=True):
    histories: dict[int, ShardHistory]


class Release(Request[Done], frozen=True):
    """Drops a stray copy of a shard that is clean on its replicas."""

    shard: int
    history: ShardHistory


class Found(Message, frozen=True):
    row: Row | None
    missing: bool = False
    data: bytes | None = None


class Lookup(Request[Found], frozen=True):
    key: str
    with_data: bool = False
    reject_through: bytes = b""
    """From now on, refuse the shard's writes up to this stamp: one that timed out may yet arrive."""


class Save(Request[Done], frozen=True):
    """Stores a row. Its bytes are `data`, a staged file, or those that the node has of the same version."""

    row: Row
    data: bytes | None = None
    may_be_missing: bool = False


class CheckSpace(Request[Done], frozen=True):
    """Is refused if so many bytes do not fit.

    With no size it only shows that the node is up and in this term.
    """

    size: int | None = None


class Collect(Request[Done], frozen=True):
    key: str
    stamp: bytes


class Stamps(Message, frozen=True):
    entries: list[tuple[str, bytes, bool, bool]]
    """For each row: its key, its stamp, whether it is a tombstone, and whether its bytes are missing."""
    through: str | None
    """The last key that was looked at, or None at the end."""


class ScanShard(Request[Stamps], frozen=True):
    shard: int
    after: str
    limit: int


class Rows(Message, frozen=True):
    rows: list[Row]
    through: str | None


class ScanPrefix(Request[Rows], frozen=True):
    prefix: str
    after: str
    limit: int
    shards: tuple[int, ...]


class ScanTombstones(Request[Rows], frozen=True):
    """The oldest first."""

    shard: int
    limit: int


# Jobs: work that a node does beside its other requests, mostly because it is slow.


class Pull(Request[Done], frozen=True):
    """Stages a file, from the first of the holders that has a good copy."""

    file: bytes
    size: int
    crc32: int
    holders: tuple[str, ...]
    throttled: bool = False


class Discard(Request[Done], frozen=True):
    """Drops a staged file that no put will claim."""

    file: bytes


class ScrubNow(Request[Done], frozen=True):
    pass


class Preview(Request[PeerInfo], frozen=True):
    """What the node would say of all shards after a forced start into this term.

    It changes nothing, so it is answered whatever term the node is in.
    """

    term: int


# To a primary, about all its shards or one.


class CompareShard(Request[Done], frozen=True):
    """A copy in this shard was found damaged, or good after all."""

    shard: int


class ListShards(Request[Rows], frozen=True):
    prefix: str
    after: str
    limit: int


class Stats(Message, frozen=True):
    counts: dict[str, int]
    """By the names of the fields in StoreHealth or CheckResult."""
    problems: list[str]
    waits_for: dict[str, str] = {}
    grace_left_s: float = 0
    seconds_left: float = 0


class GetStats(Request[Stats], frozen=True):
    without: str = ""


class CompareAll(Request[Stats], frozen=True):
    pass


DiskRequest = (
    Query
    | SaveHistories
    | Release
    | Lookup
    | Save
    | CheckSpace
    | Collect
    | ScanShard
    | ScanPrefix
    | ScanTombstones
)
Job = Pull | Discard | ScrubNow | Preview
PrimaryRequest = CompareShard | ListShards | GetStats | CompareAll

REQUESTS = Codec[Request[Any]](DiskRequest | Job | PrimaryRequest)
ANSWERS = Codec[Message](Refusal | Done | PeerInfo | Found | Stamps | Rows | Stats)
