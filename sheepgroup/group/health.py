"""How the cluster's data is, and whether a node may stop or go, from the storage nodes' reports.

A missing report is never good news: it makes health unavailable, and every other answer no.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from enum import StrEnum

from msgspec import Struct

from sheepgroup.group.records import Member, NodeId, Record, names_of
from sheepgroup.group.reports import MAX_NAMED, DataReport, DataState, ShardReport, Space, blame, cut_paths


class Health(StrEnum):
    OK = "ok"
    DEGRADED = "degraded"
    UNAVAILABLE = "unavailable"


CODES = frozendict(
    {
        "not-running": Health.UNAVAILABLE,
        "changing": Health.UNAVAILABLE,
        "data-unavailable": Health.UNAVAILABLE,
        "objects-unreadable": Health.UNAVAILABLE,
        "no-storage": Health.UNAVAILABLE,
        "storage-unreachable": Health.UNAVAILABLE,
        "disk-full": Health.UNAVAILABLE,
        "no-report": Health.UNAVAILABLE,
        "peering": Health.UNAVAILABLE,
        "set-aside": Health.DEGRADED,
        "too-few-zones": Health.DEGRADED,
        "recovery-stuck": Health.DEGRADED,
        "recovery-deferred": Health.DEGRADED,
        "recovering": Health.DEGRADED,
        "copies-missing": Health.DEGRADED,
        "storage-unreported": Health.DEGRADED,
        "disk-nearly-full": Health.DEGRADED,
        "disk-slow": Health.DEGRADED,
        "draining": Health.OK,
        "name-taken": Health.OK,
    }
)
"""Each trouble's code, the worst first, and the best that health can be while it lasts."""
SETTLING = frozenset({"changing", "no-report", "peering"})
"""The troubles that every change of members brings for a moment."""
_NO_COPY_LACKS = frozenset(
    {"disk-full", "disk-nearly-full", "disk-slow", "set-aside", "draining", "name-taken"}
)
"""The troubles that leave every object served, with all its copies: the cluster is still recovered."""


class Facts(Struct, frozen=True, kw_only=True):
    record: Record | None
    """The active one; None unless this node is running."""
    changing: bool = False
    reason: str = ""
    """Why there is no record."""
    reports: Mapping[NodeId, DataReport]
    former: Sequence[Member] | None
    """Those that stored data, are no storage members now and were not removed. None until the log is read."""


class Trouble(Struct, frozen=True):
    code: str
    health: Health
    node: Member | None
    text: str

    @classmethod
    def of(cls, code: str, node: Member | None, text: str) -> Trouble:
        return cls(code, CODES[code], node, text)


class Assessment(Struct, frozen=True):
    health: Health
    troubles: tuple[Trouble, ...]
    recovered: bool
    settling: bool
    shards: ShardReport | None
    counts: Mapping[str, int]
    """How many troubles of each code stand. `troubles` lists only the first few."""

    @classmethod
    def of(cls, troubles: Iterable[Trouble], shards: ShardReport | None = None) -> Assessment:
        by_code: dict[str, dict[Member | None, Trouble]] = {code: {} for code in CODES}
        for trouble in troubles:
            by_code[trouble.code].setdefault(trouble.node, trouble)
        listed: list[Trouble] = []
        for code, by_node in by_code.items():
            alike = list(by_node.values())
            listed += alike[:MAX_NAMED]
            if rest := [trouble.node for trouble in alike[MAX_NAMED:] if trouble.node]:
                listed.append(Trouble.of(code, None, f"The same holds for {names_of(rest)}."))
        codes = {trouble.code for trouble in listed}
        health = listed[0].health if listed else Health.OK
        counts = {code: len(by_node) for code, by_node in by_code.items()}
        return cls(health, tuple(listed), codes <= _NO_COPY_LACKS, bool(codes & SETTLING), shards, counts)


class Loss(Struct, frozen=True):
    lost_shards: int
    at_risk_shards: int
    held_shards: int


def count_zones(members: Iterable[Member]) -> int:
    """Those that take a share of the data. A node without a zone is its own."""
    return len({(m.zone, "" if m.zone else m.id) for m in members if m.weight})


def assess(facts: Facts) -> Assessment:
    if not (record := facts.record):
        code = "changing" if facts.changing else "not-running"
        return Assessment.of([Trouble.of(code, None, facts.reason or "This node is not running.")])
    if facts.former is None:
        return Assessment.of([Trouble.of("changing", None, "This node is still reading its epoch log.")])
    survey = _Survey(record, facts.reports, facts.former)
    troubles = (*survey.unserved(), *survey.unreachable(), *survey.short_of_copies(), *survey.of_nodes())
    return Assessment.of(troubles, survey.shards if survey.counts_all_shards else None)


def stop_refusal(facts: Facts, node: NodeId) -> str:
    """Why data or the group would be unavailable if the member stopped; empty if neither would."""
    for trouble in assess(facts).troubles:
        own_disk = trouble.code == "disk-full" and trouble.node and trouble.node.id == node
        if trouble.health is Health.UNAVAILABLE and not own_disk:
            return trouble.text
    assert facts.record
    members, copies = facts.record.members, facts.record.copies
    if not (member := facts.record.member(node)):
        return "It is not a member."
    if len(members) == 1:
        return "It is the only member. To stop the cluster, use `sheepgroup cluster shutdown`."
    if not member.stores_data:
        return ""
    if refusal := unreported(members):
        return refusal
    zones = count_zones(members)
    if member.weight and copies == 1:
        return "The cluster keeps one copy of each object, and this node holds a share of them."
    for other in (other for other in members if other.stores_data):
        report = facts.reports[other.id]
        if report.missing_copies and other.id != node:
            return f"{other.name} has damaged or missing copies. Wait until they are repaired."
        if report.shards:
            needed = report.shards.truncated or report.shards.dependency(node).needed
        else:
            spare = report.redundant or not member.weight
            needed = not (report.state is DataState.RECOVERED and spare and zones >= copies)
            if report.state is DataState.RECOVERED and not spare:
                return f"The storage node of {other.name} does not say that any node can be spared."
        if needed:
            remedy = "Bring back the nodes that are away, and wait" if zones < copies else "Wait"
            return f"Some data would be unavailable. {remedy} for `sheepgroup cluster wait --recovered`."
    return ""


def drain_refusal(members: Sequence[Member], copies: int, node: NodeId) -> str:
    """Why the member cannot be emptied; empty if that may begin."""
    if (zones := count_zones(member for member in members if member.id != node)) < copies:
        return (
            f"The cluster keeps {copies} of each object, and only {_count(zones, 'zone')} would be left. "
            "Add a node first; or stop this one, and remove it with --force."
        )
    return unreported(members)


def is_drained(record: Record, reports: Mapping[NodeId, DataReport], node: NodeId) -> bool:
    return not drain_wait(record, reports, node)


def drain_wait(record: Record, reports: Mapping[NodeId, DataReport], node: NodeId) -> str:
    """What keeps the node from being removed with no loss; empty once nothing does."""
    member, survey = record.member(node), _Survey(record, reports, ())
    if not member:
        return "It is away, and must come back first."
    if member.weight:
        return "It still has a weight."
    if survey.zones < record.copies:
        return f"Only {survey.zones} of the {record.copies} zones that it needs are here; add a node."
    if refusal := unreported(record.members):
        return refusal
    if survey.silent:
        return f"It waits for the report of {names_of(survey.silent)}."
    if survey.shards.peering:
        return "It waits for the replicas to compare their data."
    if any(report.is_unserved and node in report.waits_for for _, report in survey.reports):
        return f"It has lost data. To give that up, run `sheepgroup node remove {member.name} --force`."
    if any(report.is_unserved for _, report in survey.reports):
        return "It waits while some data is unavailable."
    if not any(_counts_on(report, node) for _, report in survey.reports):
        return ""
    if full := [each for each, report in survey.reports if report.space is Space.FULL and each.weight]:
        return f"It waits for room on {names_of(full)}."
    if problem := next((report.problem for _, report in survey.reports if report.problem), ""):
        return problem
    if survey.shards.deferred:
        return "It waits out the grace time of a node that is away."
    return "Its data is being copied to the others."


def loss_without(facts: Facts, node: NodeId) -> Loss | None:
    """What would be lost if the node were given up now. None means that nobody can say."""
    if not facts.record:
        return None
    survey = _Survey(facts.record, facts.reports, ())
    if not survey.counts_all_shards or survey.silent or survey.shards.peering or survey.shards.truncated:
        return None
    each = [report.shards.dependency(node) for _, report in survey.reports if report.shards]
    return Loss(
        sum(d.lost_shards for d in each),
        sum(d.at_risk_shards for d in each),
        sum(d.held_shards for d in each),
    )


def _counts_on(report: DataReport, node: NodeId) -> bool:
    if not report.shards:
        return report.state is not DataState.RECOVERED
    dependency = report.shards.dependency(node)
    return report.shards.truncated or dependency.needed or dependency.held_shards > 0


def unreported(members: Iterable[Member]) -> str:
    """Names the storage nodes that make no reports; empty if there are none."""
    names = names_of(member for member in members if member.stores_data and not member.reports_data)
    return names and f"The storage node of {names} makes no reports, so nobody can say where the copies are."


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


class _Survey:
    """The reports on one record, summed up, and the troubles that they show."""

    def __init__(
        self, record: Record, reports: Mapping[NodeId, DataReport], former: Sequence[Member]
    ) -> None:
        self._record, self._by_id, self._former = record, reports, former
        self._members = {member.id: member for member in record.members}
        self._known = {member.id: member for member in former} | self._members
        self._storage = [member for member in record.members if member.stores_data]
        self.zones = count_zones(record.members)
        self.reports = [(m, reports[m.id]) for m in self._storage if m.reports_data and m.id in reports]
        heard = {m.id for m, r in self.reports if r.state or (r.shards and r.shards.peering)}
        self.silent = [m for m in self._storage if m.reports_data and m.id not in heard]
        parts = [report.shards for _, report in self.reports if report.shards]
        self.counts_all_shards = 0 < len(parts) == len(self._storage)
        self.shards = ShardReport(
            total=sum(part.total for part in parts),
            peering=sum(part.peering for part in parts),
            unavailable=sum(part.unavailable for part in parts),
            recovering=sum(part.recovering for part in parts),
            deferred=sum(part.deferred for part in parts),
            undersized=sum(part.undersized for part in parts),
            unreadable_objects=sum(part.unreadable_objects for part in parts),
            bytes_left=sum(part.bytes_left for part in parts),
            truncated=any(part.truncated for part in parts),
        )

    def unserved(self) -> Iterator[Trouble]:
        for member in self.silent:
            text = f"{member.name} has not said how its data is in this term. If that lasts, see its log."
            yield Trouble.of("no-report", member, text)
        if self.shards.peering:
            text = f"{self._share(self.shards.peering)} wait for their replicas to compare their data."
            yield Trouble.of("peering", None, f"{text} If that lasts, see the storage nodes' logs.")
        for node in () if self._storage else self._former:
            text = f"No member stores data, and {node.name} did. {self._bring_back(node)}"
            yield Trouble.of("no-storage", node, text)
        if self._storage and not self.zones:
            text = "No storage node has a weight. Give one with `sheepgroup node set NAME --weight 1`."
            yield Trouble.of("data-unavailable", None, text)
        what = "Some data is unavailable"
        if self.shards.unavailable:
            what = f"{self._share(self.shards.unavailable)} are unavailable"
        for _, report in self.reports:
            shards = report.shards or ShardReport()
            if shards.unreadable_objects:
                holders = names_of(map(self._node, report.waits_for))
                remedy = (
                    f"Start {holders}, which may have one" if holders else "Put them again, or delete them"
                )
                text = f"There is no good copy at hand of {_count(self.shards.unreadable_objects, 'object')}."
                yield Trouble.of("objects-unreadable", None, f"{text} {remedy}.")
            if shards.unavailable or (
                report.state is DataState.UNAVAILABLE and not shards.unreadable_objects
            ):
                for node in map(self._node, report.waits_for):
                    text = f"{what}, for want of {node.name}. {self._bring_back(node)}"
                    yield Trouble.of("data-unavailable", node, text)
                if not report.waits_for:
                    why = report.problem or "See the storage nodes' logs."
                    yield Trouble.of("data-unavailable", None, f"{what}. {why}")

    def unreachable(self) -> Iterator[Trouble]:
        cut = cut_paths({member.id: report for member, report in self.reports})
        for blamed, paths in blame(path for path in cut if path[1] in self._members):
            peers = {self._members[a if b == blamed else b] for a, b in paths}
            member = self._members[blamed]
            where = f" at {member.store_address}" if member.store_address else ""
            text = f"The storage node of {member.name}{where} is cut off from {names_of(peers)}."
            yield Trouble.of("storage-unreachable", member, f"{text} Mend the path, or stop {member.name}.")

    def short_of_copies(self) -> Iterator[Trouble]:
        copies, shards = self._record.copies, self.shards
        if 0 < self.zones < copies or shards.undersized:
            text = (
                f"The cluster keeps {copies} of each object, and has {_count(self.zones, 'zone')} for them."
            )
            for node in self._former:
                yield Trouble.of("too-few-zones", node, f"{text} Bring {node.name} back, or add a node.")
            if not self._former:
                yield Trouble.of("too-few-zones", None, f"{text} Add a node in another zone.")
        if shards.deferred:
            text = f"{self._share(shards.deferred)} lack a copy, and wait out the grace time"
            held = {
                dependency.node_id
                for _, report in self.reports
                for dependency in (report.shards.dependencies if report.shards else ())
                if dependency.held_shards and dependency.node_id not in self._members
            }
            for node in map(self._node, sorted(held)):
                remedy = "Start it, or remove it to have them copied now."
                yield Trouble.of("recovery-deferred", node, f"{text} of {node.name}. {remedy}")
            if not held:
                yield Trouble.of("recovery-deferred", None, f"{text} of a node that is away. Start it.")
        moving = shards.recovering > 0
        for _, report in self.reports:
            if report.state is DataState.RECOVERING:
                moving |= not (report.shards and report.shards.deferred)
                if report.problem:
                    yield Trouble.of("recovery-stuck", None, report.problem)
        if moving:
            what = f"Copies of {self._share(shards.recovering)}" if shards.recovering else "Copies"
            left = (
                f", with about {math.ceil(shards.bytes_left / 2**20):,} MiB to copy"
                if shards.bytes_left
                else ""
            )
            text = f"{what} are being made or compared{left}. That needs only time."
            yield Trouble.of("recovering", None, text)

    def of_nodes(self) -> Iterator[Trouble]:
        for member in self._storage:
            if not member.reports_data:
                remedy = "Have it attach with `reports_data`."
                yield Trouble.of("storage-unreported", member, f"{unreported([member])} {remedy}")
        for member, report in self.reports:
            name, make_room = member.name, "Free some space, add a node, or lower its weight."
            if report.space is Space.FULL and member.weight:
                text = f"The disk of {name} is full, so writes that need it are refused. {make_room}"
                yield Trouble.of("disk-full", member, text)
            elif report.space:
                yield Trouble.of(
                    "disk-nearly-full", member, f"The disk of {name} is nearly full. {make_room}"
                )
            if report.slow_disk:
                text = f"The disk of {name} takes a second or more to sync. Check it, and what else uses it."
                yield Trouble.of("disk-slow", member, text)
            if report.missing_copies:
                text = f"{name} has damaged or missing copies of {_count(report.missing_copies, 'object')}."
                yield Trouble.of("copies-missing", member, f"{text} `sheepgroup cluster check` repairs them.")
        for mark in self._record.set_aside:
            text = f"{mark.name} is set aside, because {mark.detail}. Mend that, and it returns by itself."
            yield Trouble.of("set-aside", self._node(mark.id, mark.name), text)
        for node in (self._node(mark.id) for mark in self._record.draining):
            wait = drain_wait(self._record, self._by_id, node.id) or "That is done."
            cancel = f"`sheepgroup node set {node.name} --weight 1` cancels this."
            if node.id not in self._members:
                cancel = f"Start it; then {cancel} Or run `sheepgroup node remove {node.name} --force`."
            yield Trouble.of(
                "draining", node, f"{node.name} is being emptied, to be removed. {wait} {cancel}"
            )
        by_name = {member.name: member for member in self._record.members}
        for node in self._former:
            if node.id not in self._members and (namesake := by_name.get(node.name)):
                text = (
                    f"The name {node.name} now belongs to {namesake.id}, but {node.id}, which had it, was "
                    "never removed. If its disk is only not mounted, stop the node, mount it, and start it "
                    f"again. If its data is gone, run `sheepgroup node remove {node.id}`."
                )
                yield Trouble.of("name-taken", node, text)

    def _node(self, node: NodeId, name: str = "") -> Member:
        return self._known.get(node) or Member(node, name or node, "", 0.0, "", "")

    def _share(self, shards: int) -> str:
        return f"{shards} of {self.shards.total} shards"

    def _bring_back(self, node: Member) -> str:
        back = f"Give {node.name} its data back" if node.id in self._members else f"Start {node.name}"
        return (
            f"{back}; if that cannot be done, `sheepgroup node remove {node.name}` shows what would be lost."
        )
