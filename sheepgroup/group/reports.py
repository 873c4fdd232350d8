"""What the storage nodes say of their data. The fields are those of DataReport in group.proto."""

from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping
from enum import IntEnum

from msgspec import Struct

from sheepgroup.group.records import NodeId, Record, Start

MAX_NAMED = 8
"""The most nodes that a report may wait for, or complain of."""
MAX_DEPENDENCIES = 64

Path = tuple[NodeId, NodeId]
"""From a storage node that complains, to the one that it cannot reach."""


class DataState(IntEnum):
    UNKNOWN = 0
    UNAVAILABLE = 1
    RECOVERING = 2
    RECOVERED = 3


class Space(IntEnum):
    ENOUGH = 0
    NEARLY_FULL = 1
    FULL = 2


class ComplaintKind(IntEnum):
    UNREACHABLE = 0


class Complaint(Struct, frozen=True, array_like=True):
    node_id: NodeId
    kind: ComplaintKind = ComplaintKind.UNREACHABLE


class Dependency(Struct, frozen=True, array_like=True):
    node_id: NodeId
    needed: bool = False
    held_shards: int = 0
    lost_shards: int = 0
    at_risk_shards: int = 0


class ShardReport(Struct, frozen=True, array_like=True):
    total: int = 0
    peering: int = 0
    unavailable: int = 0
    recovering: int = 0
    deferred: int = 0
    undersized: int = 0
    unreadable_objects: int = 0
    bytes_left: int = 0
    dependencies: tuple[Dependency, ...] = ()
    truncated: bool = False
    """There were too many dependencies to list, so any node may be needed."""

    def dependency(self, node: NodeId) -> Dependency:
        return next((each for each in self.dependencies if each.node_id == node), Dependency(node))


class DataReport(Struct, frozen=True, array_like=True):
    forced_starts: int = 0
    term: int = 0
    state: DataState = DataState.UNKNOWN
    redundant: bool = False
    waits_for: tuple[NodeId, ...] = ()
    problem: str = ""
    missing_copies: int = 0
    space: Space = Space.ENOUGH
    slow_disk: bool = False
    complaints: tuple[Complaint, ...] = ()
    shards: ShardReport | None = None

    @property
    def is_unserved(self) -> bool:
        """Whether some data is not served, as against single objects that have no good copy."""
        return self.shards.unavailable > 0 if self.shards else self.state is DataState.UNAVAILABLE


def cut_paths(reports: Mapping[NodeId, DataReport]) -> set[Path]:
    return {(node, each.node_id) for node, report in reports.items() for each in report.complaints}


def blame(cut: Iterable[Path], needed: Container[NodeId] = ()) -> Iterator[tuple[NodeId, list[Path]]]:
    """Few nodes that explain all the cuts, each with its own. One that complains of all is at fault."""
    paths = sorted(cut)
    while paths:
        accused = Counter(node for _, node in paths)
        involved = accused + Counter(node for node, _ in paths)
        blamed = max(involved, key=lambda node: (involved[node], node not in needed, accused[node], node))
        yield blamed, [path for path in paths if blamed in path]
        paths = [path for path in paths if blamed not in path]


def keeps_reports(before: Record, record: Record) -> bool:
    """Whether reports on the one record hold for the next: placement and incarnations are the same."""
    return (
        record.term == before.term + 1
        and record.start is Start.NONE
        and record.epoch == before.epoch
        and all(change.kind == "changed" for change in record.changes)
    )


class ReportTable:
    """The reports that hold for the active record.

    It is no part of the replicated state: every join voids the reports, so a joiner has no use for them.
    """

    def __init__(self) -> None:
        self.reports: dict[NodeId, DataReport] = {}
        self.reporters: frozenset[NodeId] = frozenset()
        self.first_term = 0
        """The term at which the table was last emptied."""
        self.version = 0
        """Raised by every report."""
        self.complainers: set[NodeId] = set()
        self._record: Record | None = None
        self._needed_before: set[NodeId] = set()

    @property
    def complete(self) -> bool:
        return len(self.reports) == len(self.reporters)

    def begin_term(self, record: Record) -> None:
        """Call it at each activation."""
        reporters = frozenset(member.id for member in record.members if member.reports_data)
        if not (self._record and keeps_reports(self._record, record) and reporters == self.reporters):
            self._needed_before = self.needed()
            self.reports, self.complainers, self.first_term = {}, set(), record.term
        self._record, self.reporters = record, reporters

    def needed(self) -> set[NodeId]:
        """The nodes that the data needs, by the reports. Until all have peered, earlier terms count too."""
        storing = {m.id for m in (self._record.members if self._record else ()) if m.stores_data}
        found, settled = set[NodeId](), self.complete
        for report in self.reports.values():
            settled &= report.state is not DataState.UNKNOWN
            if report.shards and not report.shards.truncated:
                found.update(each.node_id for each in report.shards.dependencies if each.needed)
            elif report.shards or (report.state and not report.redundant):
                return storing
        return found if settled else found | (self._needed_before & storing)

    def is_current(self, report: DataReport) -> bool:
        return (
            self._record is not None
            and report.forced_starts == self._record.forced_starts
            and self.first_term <= report.term <= self._record.term
        )

    def put(self, node: NodeId, report: DataReport) -> bool:
        """Takes a reporting member's report, unless it is on a term that no longer counts."""
        if taken := node in self.reporters and self.is_current(report):
            self.reports[node] = report
            (self.complainers.add if report.complaints else self.complainers.discard)(node)
            self.version += 1
        return taken

    def forget(self, node: NodeId) -> None:
        self.complainers.discard(node)
        if self.reports.pop(node, None):
            self.version += 1
