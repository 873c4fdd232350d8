"""What storage nodes keep, and what they ask of one another."""

from enum import IntEnum
from typing import Any

from msgspec import Struct

from sheepgroup.codec import Codec

STAMP_BYTES = 12
COUNT_BITS = 48

Spans = tuple[tuple[int, int], ...]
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
    """The greatest wins. A row is never copied with its stamp: it is written anew, with a fresh one."""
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
    """The last term in which it may have served, as `term` is the first; 0 if that is not known."""
    left_out: tuple[str, ...] = ()
    """Its nodes that a forced start has since gone without."""


class Lineage(Value, frozen=True):
    """Where a shard's data may be, as its primary worked out in term `at`."""

    at: int = 0
    last: tuple[str, ...] = ()
    """The replicas in that term."""
    whole: int = 0
    """The last term in which each replica held everything; 0 if there was none, or all those are lost."""
    sets: tuple[ReplicaSet, ...] = ()
    """The replicas of term `whole`, and each later set that may have taken writes."""
    absent_since_ms: int = 0
    """Since when a node of the first set has been away."""
    collected: bytes = b""
    """No tombstone with a greater stamp has been collected."""


class Tally(Struct, array_like=True, gc=False):
    """What one node has of one shard."""

    rows: int = 0
    tombstones: int = 0
    hollow: int = 0
    """Rows whose bytes this node lacks."""
    size: int = 0
    digest: int = 0
    """Equal on two nodes if their rows have the same stamps."""
    collected: bytes = b""
    """The greatest stamp of a tombstone that this very copy has dropped."""

    def matches(self, other: Tally) -> bool:
        return (self.rows, self.hollow, self.digest) == (other.rows, other.hollow, other.digest)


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
    hollow: bool = False
    """The row was saved without its bytes."""


# From a primary to any node's disk.


class Report(Message, frozen=True):
    lost_through: int
    """This node's data cannot vouch for this term or an earlier one."""
    lineages: dict[int, Lineage]
    tallies: dict[int, Tally]
    full: bool = False
    copied: Spans = ()
    """The terms whose writes it may lack, because its files were copied then and may be an old backup."""
    interrupted: Spans = ()
    """The same, because it crashed or was dropped then, which is how a rolled-back snapshot looks."""
    missed: Spans = ()
    """The terms in which the store was not in its place, and the node ran with another."""


class Query(Request[Report], frozen=True):
    shards: tuple[int, ...]


class Record(Request[Done], frozen=True):
    lineages: dict[int, Lineage]


class Release(Request[Done], frozen=True):
    """Drops a copy of a shard that is whole elsewhere."""

    shard: int
    lineage: Lineage


class Found(Message, frozen=True):
    row: Row | None
    hollow: bool = False
    data: bytes | None = None


class Lookup(Request[Found], frozen=True):
    key: str
    with_data: bool = False
    bar: bytes = b""
    """From now on, refuse the shard's writes up to this stamp: one that was given up on may yet arrive."""


class Save(Request[Done], frozen=True):
    """The bytes are `data`, a staged file, or those that the node has already under the same version."""

    row: Row
    data: bytes | None = None
    may_be_hollow: bool = False


class Room(Request[Done], frozen=True):
    """Is refused if so many bytes do not fit. With no size it only confirms the term."""

    size: int | None = None


class Collect(Request[Done], frozen=True):
    key: str
    stamp: bytes


class Stamps(Message, frozen=True):
    entries: list[tuple[str, bytes, bool, bool]]
    """Key, stamp, deleted, hollow."""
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


# Chores: slow work on files, which a node does beside its other requests.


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


class Preview(Request[Report], frozen=True):
    """What the node would say of all shards after a forced start into this term.

    It changes nothing, so it is answered whatever term the node is in.
    """

    term: int


# To a primary, about all its shards or one.


class Suspect(Request[Done], frozen=True):
    """A copy in this shard was found damaged."""

    shard: int


class ListShards(Request[Rows], frozen=True):
    prefix: str
    after: str
    limit: int


class Figures(Message, frozen=True):
    counts: dict[str, int]
    """By the names of the fields in StoreHealth or CheckResult."""
    troubles: list[str]
    waits_for: dict[str, str] = {}
    grace_left_s: float = 0
    seconds_left: float = 0


class Inspect(Request[Figures], frozen=True):
    without: str = ""


class Audit(Request[Figures], frozen=True):
    pass


DiskRequest = (
    Query | Record | Release | Lookup | Save | Room | Collect | ScanShard | ScanPrefix | ScanTombstones
)
Chore = Pull | Discard | ScrubNow | Preview
PrimaryRequest = Suspect | ListShards | Inspect | Audit

REQUESTS = Codec[Request[Any]](DiskRequest | Chore | PrimaryRequest)
ANSWERS = Codec[Message](Refusal | Done | Report | Found | Stamps | Rows | Figures)
