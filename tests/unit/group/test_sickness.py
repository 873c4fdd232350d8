"""What counts as a stall, and what the leader makes of the answers to a check."""

import pytest

from sheepgroup.group.check_messages import Checked, Mark
from sheepgroup.group.records import Member, StorageKind
from sheepgroup.group.reports import DataReport, DataState, ShardReport
from sheepgroup.group.stalls import Source, Stalls
from sheepgroup.group.verdicts import STALLING, Findings, judge, wanted_back


def run(stalls, *waits):
    """Each wait is a source, a beginning and an end, in whole quarters of a second."""
    for now in (quarter / 4 for quarter in range(int(4 * max(end for *_, end in waits)) + 1)):
        for source, began, end in waits:
            if now in (began, end):
                stalls.watch(now, source, now if now == began else None)
        stalls.look(now)
    return stalls


def test_waits_that_overlap_are_one_stall_and_a_later_one_is_another():
    together = (Source.LOG, 0, 4), (Source.PROBE, 1, 6), (Source.STORAGE_REPORT, 3, 5)
    assert not run(Stalls(3), *together).are_repeated(6)
    stalls = run(Stalls(3), *together, (Source.LOG, 5, 6))
    assert stalls.are_repeated(6) and not stalls.are_repeated(70)
    assert stalls.was_slow(15) and not stalls.was_slow(16)


def test_a_long_timeout_allows_for_slow_disks():
    assert not run(Stalls(30), (Source.LOG, 0, 4), (Source.LOG, 5, 9)).was_slow(9)


def test_a_pause_of_the_whole_node_is_no_stall():
    stalls = Stalls(3)
    stalls.watch(0, Source.STORAGE_REPORT, 0.5)
    stalls.watch(8, Source.STORAGE_REPORT, 8.5)
    stalls.take_slowest_sync(8.5, 8)
    assert not stalls.total and not stalls.was_slow(8.5)


def test_a_sync_that_is_reported_while_it_lasts_is_one_stall():
    stalls = Stalls(3)
    for now, length_s in [(1, 1), (2, 2), (3, 3), (14, 2)]:
        stalls.take_slowest_sync(now, length_s)
    assert stalls.total == 1
    stalls.take_slowest_sync(20, 2.5)
    assert stalls.total == 2


def test_a_storage_node_whose_syncs_are_nearly_stalls_is_not_well():
    """Or on a disk that all share, the node whose syncs took a little longer would be blamed."""
    stalls = Stalls(3)
    stalls.take_slowest_sync(5, 0.4)
    assert not stalls.was_slow(5)
    stalls.take_slowest_sync(6, 0.9)
    assert stalls.was_slow(15) and not stalls.has_stalled(6) and not stalls.total


def member(node):
    """Those in capitals are witnesses, `u` makes no reports, and `y` and `z` share a zone."""
    storage = {"u": StorageKind.UNREPORTED}.get(node, StorageKind.REPORTING)
    zone = "rack" if node in "yz" else ""
    return Member(
        node, node, zone, float(node.islower()), "", "", storage if node.islower() else StorageKind.NONE
    )


def marks(nodes, reason=""):
    return {node: Mark(member(node), reason) for node in nodes}


def verdict(
    nodes,
    *,
    sick="",
    unwell="",
    slow="",
    mute="",
    aside="",
    because="",
    needed="",
    cut=(),
    unreached=frozendict(),
    **more,
):
    answers = {
        node: Checked(
            b"",
            node not in sick + unwell + slow,
            node in sick + unwell,
            node in sick,
            [*unreached.get(node, "")],
        )
        for node in nodes
        if node not in mute
    }
    paths = {tuple(path) for path in cut}
    known = {
        "aside": marks(aside, because),
        "answers": answers,
        "needed": set(needed),
        "cut": paths,
        "lasting": paths,
    }
    result = judge(Findings(nodes=[*map(member, nodes)], **known | more))
    return "".join(sorted(result.aside)), "".join(sorted(result.spared))


@pytest.mark.parametrize(
    ("nodes", "facts", "aside", "spared"),
    [
        ("abc", {"sick": "c"}, "c", ""),
        ("ab", {"sick": "b"}, "b", ""),
        ("abc", {"unwell": "c"}, "", ""),
        ("abc", {"sick": "c", "needed": "c"}, "", "c"),
        ("abc", {"sick": "c", "unwell": "ab"}, "", "abc"),
        ("abc", {"sick": "c", "mute": "b"}, "", "c"),
        ("ABC", {"sick": "ABC"}, "", "ABC"),
        ("abXYZ", {"sick": "ab"}, "", "ab"),
        ("aXY", {"sick": "a"}, "", "a"),
        ("abcd", {"sick": "cd"}, "c", "d"),
        ("abcde", {"sick": "de"}, "d", "e"),
        ("abcde", {"cut": ["ad", "bd", "ae", "be", "ce", "cd"]}, "e", ""),
        ("abcyz", {"sick": "yz"}, "yz", ""),
        ("abcXY", {"sick": "cX"}, "Xc", ""),
        ("abu", {"sick": "u"}, "", ""),
        ("abu", {"sick": "b"}, "", ""),
        ("auX", {"sick": "X"}, "X", ""),
        ("ab", {"cut": ["ab"], "aside": "c"}, "c", ""),
        ("abc", {"cut": ["ac", "bc"]}, "c", ""),
        ("abc", {"cut": ["ca", "cb"]}, "c", ""),
        ("abc", {"cut": ["ac", "bc"], "slow": "abc"}, "c", "ab"),
        ("abc", {"cut": ["cb"]}, "b", ""),
        ("abc", {"cut": ["cb"], "needed": "b"}, "c", ""),
        ("abc", {"cut": ["cb"], "needed": "bc"}, "", ""),
        ("abc", {"cut": ["cb"], "lasting": set()}, "", ""),
        ("abc", {"cut": ["cb"], "unwell": "c"}, "", ""),
        ("abc", {"cut": ["ca", "cb"], "lasting": {("c", "a")}}, "c", ""),
        ("abc", {"aside": "c"}, "c", ""),
        ("abc", {"aside": "c", "returning": "c"}, "", ""),
        ("abc", {"aside": "c", "returning": "c", "unwell": "c"}, "c", ""),
        ("abc", {"aside": "c", "returning": "c", "unreached": {"a": "c"}}, "c", ""),
        ("abc", {"aside": "c", "returning": "c", "unreached": {"c": "a"}}, "c", ""),
        ("abc", {"aside": "c", "because": STALLING, "returning": "c", "unreached": {"a": "c"}}, "", ""),
        ("abc", {"aside": "c", "because": STALLING, "returning": "c", "unwell": "c"}, "c", ""),
    ],
)
def test_verdicts(nodes, facts, aside, spared):
    assert verdict(nodes, **facts) == (aside, spared)


def test_a_member_that_is_cut_off_itself_keeps_nobody_aside():
    facts = {"aside": "c", "returning": "c", "needed": "ab", "cut": ["ba"]}
    assert verdict("abc", **facts, unreached={"b": "c"}) == ("", "")
    assert verdict("abc", **facts, unreached={"b": "c"}, lasting=set()) == ("c", "")
    assert verdict("abc", **facts, unreached={"a": "c", "b": "c"}) == ("c", "")


def test_a_node_that_is_aside_keeps_no_other_aside():
    assert verdict("abcde", aside="de", returning="d", unreached={"e": "d"}) == ("e", "")


def test_a_node_is_called_back_when_data_or_the_group_would_wait_for_it():
    def wanted(members, waits_for="", unavailable=0, state=DataState.UNAVAILABLE):
        report = DataReport(state=state, waits_for=(*waits_for,), shards=ShardReport(unavailable=unavailable))
        return wanted_back(marks("cdZ"), [*map(member, members)], [report])

    assert wanted("ab", "c") == {"c"}
    assert wanted("a", "b", unavailable=1) == wanted("ab", unavailable=1) == wanted("X") == {"c", "d"}
    assert wanted("c") == {"c", "d", "Z"}
    assert not wanted("ab", "b", unavailable=1) and not wanted("ab", "c", state=DataState.RECOVERING)
