"""The records of the epoch log. Their fields are the on-disk format: add at the end, with a default."""

import hashlib
from collections.abc import Iterable
from enum import IntEnum, StrEnum
from functools import cached_property

from msgspec import Struct

from sheepgroup.codec import Codec

NodeId = str
NAMES_IN_A_LINE = 8
SET_ASIDE = "set aside"
EMPTIED = "emptied"
"""Begins the detail of a removal that ended a drain, and so lost nothing."""


class StorageKind(IntEnum):
    NONE = 0
    UNREPORTED = 1
    REPORTING = 2


class Member(Struct, frozen=True, array_like=True):
    id: NodeId
    name: str
    zone: str
    weight: float
    address: str
    store_address: str
    storage: StorageKind = StorageKind.NONE
    """NONE in every record of format 1, so ask `stores_data` and `reports_data`."""

    @property
    def stores_data(self) -> bool:
        return bool(self.storage or self.store_address or self.weight)

    @property
    def reports_data(self) -> bool:
        return self.storage is StorageKind.REPORTING


class Draining(Struct, frozen=True, array_like=True):
    """A node that is being emptied, and is removed once it is."""

    id: NodeId
    ordered_by: str


class Change(Struct, frozen=True, array_like=True):
    id: NodeId
    name: str
    kind: str
    detail: str = ""


class Start(StrEnum):
    NONE = "none"
    FORMAT = "format"
    GATHERED = "gathered"
    FORCED = "forced"


class Branch(Struct, frozen=True, array_like=True):
    """A format or a forced start: the only places where histories may part."""

    term: int
    id: str


Lineage = tuple[Branch, ...]
"""The format, whose id is the cluster's, and then each forced start."""


class Record(Struct, frozen=True, array_like=True):
    term: int
    epoch: int
    parent: bytes
    lineage: Lineage
    copies: int
    members: tuple[Member, ...]
    time_ms: int
    start: Start
    ordered_by: str
    changes: tuple[Change, ...]
    lease_s: float
    """The longest that a lock holder may go on after its node was last heard."""
    token_limit: int = 0
    """Lock tokens stay below this until the next record. 0 in a record of format 1."""
    draining: tuple[Draining, ...] = ()
    failed_joins: tuple[str, ...] = ()
    """The names of a few joiners that left while a record that admitted them was being stored."""
    set_aside: tuple[Change, ...] = ()
    """Sick nodes that are kept out until they are well, each with the reason as its detail."""

    @property
    def cluster_id(self) -> str:
        return self.lineage[0].id

    @property
    def forced_starts(self) -> int:
        return len(self.lineage) - 1

    def member(self, node_id: NodeId) -> Member | None:
        return next((member for member in self.members if member.id == node_id), None)

    def removes(self, node_id: NodeId) -> bool:
        return any((change.id, change.kind) == (node_id, "removed") for change in self.changes)

    @property
    def cause(self) -> str:
        by = f" by {self.ordered_by}" if self.ordered_by else ""
        if self.start is Start.FORMAT:
            return f"formatted{by}"
        alike: dict[tuple[str, str], list[str]] = {}
        for change in self.changes:
            alike.setdefault((_VERBS.get(change.kind, "left"), change.detail), []).append(change.name)
        parts = [
            f"{list_names(names)} {verb}" + (f" ({detail})" if detail else "")
            for (verb, detail), names in alike.items()
        ]
        if self.failed_joins:
            parts.append(f"{list_names(self.failed_joins)} failed to join")
        told = {change.id for change in self.changes if change.detail.startswith(SET_ASIDE)}
        if kept_out := [mark.name for mark in self.set_aside if mark.id not in told]:
            parts.append(f"{list_names(kept_out)} {'is' if len(kept_out) == 1 else 'are'} {SET_ASIDE}")
        if self.start is not Start.NONE:
            parts.insert(0, f"forced start{by}" if self.start is Start.FORCED else "restart, all gathered")
        return "; ".join(parts) or "renewed with the same members"


_VERBS = {
    "joined": "joined",
    "rejoined": "rejoined",
    "changed": "changed",
    "left-out": "left out",
    "removed": "removed for good",
}
_RECORDS = Codec[Record](Record)


class Entry(Struct, frozen=True, array_like=True, dict=True):
    """A record as it was first encoded. The hash is of these bytes, so they are never encoded again."""

    raw: bytes

    @classmethod
    def of(cls, record: Record) -> Entry:
        return cls(_RECORDS.encode(record))

    @cached_property
    def record(self) -> Record:
        return _RECORDS.decode(self.raw)

    @cached_property
    def hash(self) -> bytes:
        return hashlib.sha256(self.raw).digest()


def lineage_at(lineage: Lineage, term: int) -> Lineage:
    return tuple(branch for branch in lineage if branch.term <= term)


def list_names(names: Iterable[str], total: int = 0) -> str:
    """Lists a few names and counts the rest. If `total` is given, `names` need hold only the first few."""
    ordered = sorted(names, key=lambda name: (len(name), name))
    rest = (total or len(ordered)) - NAMES_IN_A_LINE
    return ", ".join(ordered[:NAMES_IN_A_LINE]) + (f" and {rest} more" if rest > 0 else "")


def names_of(members: Iterable[Member]) -> str:
    return list_names(member.name for member in members)
