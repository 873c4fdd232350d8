"""The gather rule, case by case. A log is written as its records' members: "abc ab" is two records."""

import pytest

from sheepgroup.group.gather import EnteredTerm, gather
from sheepgroup.group.hint import Hint
from sheepgroup.group.log import Tip
from sheepgroup.group.records import Branch, Entry, Member, Record, Start


def chain(text, cluster="c"):
    """A record that ends in ! is a forced start."""
    entries, lineage = [], (Branch(1, cluster),)
    for term, word in enumerate(text.split(), 1):
        if word.endswith("!"):
            lineage += (Branch(term, word),)
        members = tuple(Member(name, name, "", 1, "", "") for name in word.rstrip("!"))
        parent = entries[-1].hash if entries else b""
        entries.append(Entry.of(Record(term, term, parent, lineage, 1, members, 0, Start.NONE, "", (), 3)))
    return entries


def log(text, unserved=0, cluster="c"):
    entries = chain(text, cluster)
    return entries, len(entries) - unserved


def tip(entries, served):
    if not entries:
        return Tip()
    last = entries[-1]
    served_hash = entries[served - 1].hash if served else b""
    return Tip(len(entries), last.hash, last.record.parent, last.record.lineage, served, served_hash)


def histories(**logs):
    """For each history, best first: its last members, the absent ones, and those that lost state."""
    entries = {entry.hash: entry for its_entries, _ in logs.values() for entry in its_entries}
    gathering = gather({node: tip(*its_log) for node, its_log in logs.items()}, entries)
    return [
        tuple("".join(m.id for m in group) for group in (h.last.record.members, h.absent, h.lost_state))
        for h in gathering.histories
    ]


def test_blank_nodes_have_no_history():
    assert histories(a=log(""), b=log("")) == []


def test_waits_for_the_members_of_the_longest_log():
    assert histories(a=log("abc"), b=log("abc bc")) == [("bc", "c", "")]


def test_an_unserved_record_is_waited_for_while_nobody_here_lacks_it():
    assert histories(a=log("a ab", unserved=1)) == [("ab", "b", "")]


def test_an_unserved_record_that_a_member_lacks_is_dropped():
    assert histories(a=log("ab abc", unserved=1), b=log("ab")) == [("ab", "", "")]


def test_rival_records_refute_each_other():
    assert histories(a=log("ab abc", unserved=1), b=log("ab abd", unserved=1)) == [("ab", "", "")]


def test_an_interrupted_format_leaves_no_history():
    assert histories(a=log("ab", unserved=1), b=log("")) == []


def test_a_served_record_stands_and_the_member_that_lacks_it_has_lost_state():
    assert histories(a=log("ab ab"), b=log("ab")) == [("ab", "", "b")]


def test_a_record_that_was_built_on_stands():
    assert histories(a=log("ab ab abc", unserved=2), b=log("ab")) == [("ab", "", "b")]


def test_a_restored_node_cannot_start_from_a_record_that_another_has_replaced():
    assert histories(a=log("abc ab"), b=log("abc b", unserved=1)) == [("ab", "", "b")]


def test_a_node_that_a_forced_start_left_out_is_part_of_its_history():
    assert histories(a=log("ab a!"), b=log("ab")) == [("a", "", "")]


def test_of_two_complete_histories_the_forced_one_starts_though_it_is_shorter():
    assert histories(a=log("ab a!"), b=log("ab b b b")) == [("a", "", ""), ("b", "", "")]


def test_a_stranger_with_a_longer_log_does_not_hold_up_a_complete_cluster():
    assert histories(x=log("xy xy xy", cluster="other"), a=log("a")) == [("a", "", ""), ("xy", "y", "")]


def test_asks_a_holder_for_the_one_record_that_it_needs():
    tips = {"a": tip(*log("ab")), "b": tip(*log("ab b"))}
    assert {node: end.term for node, end in gather(tips, {}).needed_records.items()} == {"b": 2}


@pytest.mark.parametrize(
    ("here", "remembered", "starts"),
    [
        ("ab", chain("ab"), True),
        ("ab ab", chain("ab"), True),
        ("ab", chain("ab ac"), False),
        ("ab ab", chain("ab ac"), False),
        ("ab ab ab", chain("ab c!"), False),
        ("ab ab!", chain("ab ac ac"), True),
        ("ab ab!", chain("ab c! c!"), True),
        ("ab", chain("xy xy", cluster="other"), True),
    ],
)
def test_a_remembered_record_holds_up_only_a_start_that_would_fork_its_history(here, remembered, starts):
    last, entries = remembered[-1], chain(here)
    hint = Hint(last.record.term, last.record.epoch, last.hash, last.record.lineage, 0, last.record.members)
    tips = dict.fromkeys("ab", tip(*log(here)))
    (history,) = gather(tips, {entry.hash: entry for entry in entries}, [hint]).histories
    assert history.complete == starts


@pytest.mark.parametrize(
    ("other", "entered", "waits"),
    [
        (log("ab"), (0, 2), False),
        (log("ab"), (0, 3), True),
        (log("ab"), (1, 2), True),
        (log(""), (0, 3), False),
        (log("b", cluster="another"), (0, 3), False),
    ],
)
def test_a_history_waits_for_a_later_term_that_one_of_its_storage_nodes_entered(other, entered, waits):
    ours = log("ab a")
    entries = {entry.hash: entry for entry in (*ours[0], *other[0])}
    gathering = gather({"a": tip(*ours), "b": tip(*other)}, entries, entered={"b": EnteredTerm(*entered)})
    assert gathering.history_for(tip(*ours)).complete is not waits
