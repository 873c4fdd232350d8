"""The daemons' part in health: it builds each term's record, and passes reports to the shipped table."""

import itertools
from collections.abc import Callable

from sheepgroup.daemon.translate import data_report
from sheepgroup.group.health import Assessment, Facts, assess
from sheepgroup.group.records import Branch, Change, Member, Record, Start, StorageKind
from sheepgroup.group.reports import ReportTable
from sheepgroup.rpc import group_pb2 as group
from simulators.world import World


class Monitor:
    def __init__(self, world: World) -> None:
        self.table = ReportTable()
        self.record: Record | None = None
        self._world = world
        self._known: dict[str, Member] = {}
        """Every node that has been a member, and was not removed since."""
        self._numbers = itertools.count(1)
        self._delivered: dict[str, int] = {}
        self._version = 0

    def begin_term(self, epoch: group.Epoch) -> None:
        members = tuple(
            Member(node.id, node.name, node.zone, node.weight, "", node.store_address, StorageKind.REPORTING)
            for node in epoch.members
        )
        before = self.record
        self.record = Record(
            term=epoch.term,
            epoch=before.epoch + (members != before.members) if before else 1,
            parent=b"",
            lineage=(Branch(0, ""),) * (epoch.forced_starts + 1),
            copies=epoch.copies,
            members=members,
            time_ms=0,
            start=Start.FORCED if epoch.start == group.START_FORCED else Start.NONE,
            ordered_by="",
            changes=tuple(Change(change.id, change.id, change.kind) for change in epoch.changes),
            lease_s=0,
        )
        removed = {change.id for change in epoch.changes if change.kind == "removed"}
        self._known = {node: each for node, each in self._known.items() if node not in removed}
        self._known |= {member.id: member for member in members}
        self.table.begin_term(self.record)
        self._version += 1

    def send(self, node: str, report: group.DataReport, delay_s: float) -> None:
        self._world.after(delay_s, self._deliver, node, report, next(self._numbers))

    def _deliver(self, node: str, message: group.DataReport, number: int) -> None:
        # The group's stream is ordered, so a node's report never replaces a later one.
        if number > self._delivered.get(node, 0):
            self._delivered[node] = number
            self._world.note("%s has reported %s", node, report := data_report(message))
            self._version += self.table.put(node, report)

    @property
    def facts(self) -> Facts:
        assert self.record
        former = [member for node, member in self._known.items() if not self.record.member(node)]
        return Facts(record=self.record, reports=self.table.reports, former=former)

    @property
    def assessment(self) -> Assessment:
        return assess(self.facts)

    def wait(self, duration_s: float, until: Callable[[Facts], object]) -> bool:
        """Lets time pass, and stops at the very report that makes the condition hold."""
        seen = -1

        def holds() -> bool:
            nonlocal seen
            changed, seen = seen != self._version, self._version
            return changed and bool(until(self.facts))

        return self._world.run(duration_s, holds)
