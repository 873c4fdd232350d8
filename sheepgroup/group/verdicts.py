"""Who is set aside, who returns and who is spared. A wrong verdict costs epochs, and never data."""

from collections.abc import Collection, Iterable, Mapping, Sequence, Set

from msgspec import Struct

from sheepgroup.group.check_messages import Checked, Mark, Verdict
from sheepgroup.group.records import Member, NodeId, names_of
from sheepgroup.group.reports import DataReport, DataState, Path, blame

STALLING = "its disk or its storage node stalls again and again"


class Findings(Struct, frozen=True, kw_only=True):
    """What the leader knows at the end of a check."""

    nodes: Sequence[Member]
    """All that are in the group, whether members of the record or not."""
    aside: Mapping[NodeId, Mark]
    answers: Mapping[NodeId, Checked]
    """A node that has not answered is neither well nor sick."""
    returning: Collection[NodeId] = ()
    needed: Set[NodeId] = frozenset()
    """Those without which, by the reports, some data would be unavailable."""
    cut: Set[Path] = frozenset()
    lasting: Set[Path] = frozenset()
    """The cuts that have lasted long enough to act on. The younger ones only help to find the culprit."""


def judge(findings: Findings) -> Verdict:
    answers = findings.answers
    nodes = {node: mark.member for node, mark in findings.aside.items()} | {m.id: m for m in findings.nodes}
    groups = (set(nodes), {node for node, member in nodes.items() if member.stores_data})
    well = {node for node, answer in answers.items() if answer.well}
    aside = {node: mark for node, mark in findings.aside.items() if not _may_return(node, findings)}
    unwell = [m.id for m in findings.nodes if m.id in answers and m.id not in well and m.id not in aside]
    if any(2 * len(group & well) < len(group) for group in groups):
        # So many are slow that the cause is a shared one, which no change of members would cure.
        spared, accused = unwell, {}
    else:
        spared = [node for node in unwell if node in findings.needed]
        accused = {node: STALLING for node in unwell if answers[node].sick}
    accused |= _cut_off(findings, nodes)
    # Without reports any storage node may be needed, and nothing would call it back.
    unreported = any(member.stores_data and not member.reports_data for member in findings.nodes)
    leaving_zones = set[tuple[str, str]]()
    for node, reason in accused.items():
        member = nodes[node]
        if node in findings.needed or (unreported and member.stores_data):
            continue
        # The reports say whom the data can do without singly. Two zones may hold all copies of a shard.
        zones = leaving_zones | {_zone_of(member)} if member.stores_data else leaving_zones
        is_few = all(_is_minority(group & {node, *aside}, group) for group in groups if node in group)
        if is_few and len(zones) <= 1:
            aside[node], leaving_zones = Mark(member, reason), zones
        elif node not in well:
            spared.append(node)
    return Verdict(aside, sorted({*spared} - aside.keys()))


def wanted_back(
    aside: Mapping[NodeId, Mark], members: Sequence[Member], reports: Iterable[DataReport]
) -> set[NodeId]:
    """The nodes that must return at once, sick or not, because data or the group would wait for them."""
    staying = [member for member in members if member.id not in aside]
    if not staying:
        return set(aside)
    storing = {node for node, mark in aside.items() if mark.member.stores_data}
    if not any(member.stores_data for member in staying):
        return storing
    present, wanted = {member.id for member in members}, set[NodeId]()
    for report in reports:
        # A report that waits only for members tells of a fault that more nodes would not mend.
        if report.is_unserved and not (report.waits_for and present.issuperset(report.waits_for)):
            wanted |= storing
        elif report.state is DataState.UNAVAILABLE:
            wanted |= storing.intersection(report.waits_for)
    return wanted - present


def _may_return(node: NodeId, findings: Findings) -> bool:
    answer = findings.answers.get(node)
    if node not in findings.returning or not answer or not answer.well:
        return False
    # A dial says nothing of a disk, and fails for ever at a storage node that only its peers can reach.
    if findings.aside[node].reason == STALLING:
        return True
    peers = {m.id for m in findings.nodes if m.stores_data} - findings.aside.keys()
    accusers = {peer for peer, each in findings.answers.items() if node in each.unreached}
    failed = peers & {*answer.unreached, *accusers}
    # A member that is cut off from other members may be the one at fault, if the node gets on with another.
    suspects = {end for path in findings.lasting for end in path}
    return not failed or (failed <= suspects and bool(peers - failed))


def _cut_off(findings: Findings, nodes: Mapping[NodeId, Member]) -> dict[NodeId, str]:
    # A node that stalls looks unreachable, and may complain of the others when it wakes.
    steady = {node for node, answer in findings.answers.items() if not answer.stalled}
    sound = (steady & nodes.keys()) - findings.aside.keys()
    reasons = {}
    for node, paths in blame([path for path in findings.cut if sound >= {*path}], findings.needed):
        if not findings.lasting.isdisjoint(paths):
            peers = {nodes[end] for path in paths for end in path if end != node}
            where = f" at {nodes[node].store_address}" if nodes[node].store_address else ""
            reasons[node] = f"its storage node{where} is cut off from {names_of(peers)}"
    return reasons


def _zone_of(member: Member) -> tuple[str, str]:
    """A node without a zone is its own."""
    return member.zone, "" if member.zone else member.id


def _is_minority(part: Set[NodeId], whole: Set[NodeId]) -> bool:
    """One of two counts as one."""
    return 2 * len(part) < len(whole) or (len(part), len(whole)) == (1, 2)
