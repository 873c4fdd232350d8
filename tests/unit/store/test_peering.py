"""Whom a shard waits for. Nodes are letters, and a term is written as replicas+other members."""

from sheepgroup.store.core import peering
from sheepgroup.store.core.shard import View
from sheepgroup.store.messages import Lineage, ReplicaSet, Report, Tally, make_fence, make_stamp
from sheepgroup.store.placement import Layout, Seat


def whole_on(nodes):
    return Lineage(1, tuple(nodes), 1, (ReplicaSet(1, tuple(nodes)),))


def waits(lineage, later, here, copies=1, removals=None, emptied=""):
    terms = []
    for number, text in enumerate(later, lineage.at + 1):
        replicas, _, others = text.partition("+")
        seats = [Seat(node, "", float(node in replicas)) for node in replicas + others]
        terms.append(peering.Term(number, 0, Layout(seats, copies, 1), {}))
    reports = {node: Report(99 if node in emptied else 0, {}, {}) for node in here}
    return [
        "".join(sorted(each.nodes))
        for each in peering.trace(0, lineage, terms, removals or {}, reports).unheard
    ]


def test_one_node_of_the_last_set_is_enough():
    assert waits(whole_on("abc"), [], here="cde", copies=3) == []
    assert waits(whole_on("abc"), [], here="de", copies=3) == ["abc"]


def test_a_set_that_may_have_served_is_waited_for():
    assert waits(whole_on("a"), ["b+a"], here="a") == ["b"]


def test_a_set_that_could_not_hear_from_the_last_one_is_not():
    assert waits(whole_on("a"), ["b", "c+b"], here="a") == []


def test_a_set_that_was_too_small_is_not():
    assert waits(whole_on("abc"), ["b"], here="ac", copies=3) == []


def test_a_set_of_which_one_node_never_recorded_it_is_not():
    assert waits(whole_on("ab"), ["cd+a"], here="ac", copies=2) == []


def test_a_set_that_never_served_may_still_have_passed_the_shard_on():
    assert waits(whole_on("ab"), ["cd+a", "ef+d"], here="ac", copies=2) == ["ef"]


def test_a_node_that_has_lost_its_data_vouches_for_nothing():
    assert waits(whole_on("a"), [], here="a", emptied="a") == ["a"]


def test_a_removed_node_is_not_waited_for_but_whoever_took_over_is():
    assert waits(whole_on("a"), [], here="c", removals={"a": 2}) == []
    assert waits(whole_on("a"), ["b"], here="c", removals={"a": 2}) == ["b"]


def test_a_hundred_thousand_terms_leave_a_short_lineage():
    layouts = [Layout([Seat(node, "", 1) for node in nodes], 2, 1) for nodes in ("ab", "ac", "bc")]
    lineage = Lineage()
    for number in range(1, 100_001):
        layout = layouts[number % 3]
        lineage = peering.extend(lineage, peering.Term(number, 0, layout, {}), layout.replicas(0), 1)
    assert len(lineage.sets) == 3


def test_equal_digests_spare_a_comparison_only_if_every_set_has_them():
    lineage = Lineage(2, ("b",), 1, (ReplicaSet(1, ("a",)), ReplicaSet(2, ("b",))))

    def level(a, b):
        return peering.already_level(
            0, lineage, "ba", {"a": Report(0, {}, {0: a}), "b": Report(0, {}, {0: b})}
        )

    some = Tally(rows=1, digest=5)
    assert level(some, some) and level(Tally(), Tally())
    assert not level(some, Tally()) and not level(Tally(), some)
    assert not level(Tally(rows=1, hollow=1), Tally(rows=1, hollow=1))


def test_a_value_that_an_earlier_primary_may_have_missed_is_written_anew():
    lineage = Lineage(3, ("b", "d"), 1, (ReplicaSet(1, ("a", "b", "d")), ReplicaSet(2, ("a", "c"))))
    view = View(("b", "d"), ("b", "d", "a"), False, dict.fromkeys("abd", b""), lineage)
    old, unfinished = make_stamp(1, 1), make_stamp(1, 2)
    assert not view.settled({"a": old, "b": unfinished, "d": unfinished}, unfinished)
    assert view.settled(dict.fromkeys("abd", old), old)


def test_a_row_from_a_term_that_a_forced_start_gave_up_does_not_undo_a_delete():
    given_up, deleted, later = (make_stamp(make_fence(*term), 1) for term in ((0, 9), (1, 6), (1, 8)))
    sets = (ReplicaSet(7, ("b",), 7), ReplicaSet(8, ("a",), 8))
    view = View(("a",), ("a", "b"), False, {"b": b""}, Lineage(8, ("a",), 7, sets, collected=deleted))
    assert view.newest({"a": given_up}) == b"" and view.newest({"a": later}) == later


def test_a_copied_node_counts_only_beside_another_or_when_no_other_is_left():
    lineage = Lineage(5, ("a", "b"), 3, (ReplicaSet(3, ("a", "b"), 5),))

    def awaited(removals=None, **copied_in):
        reports = {node: Report(0, {}, {}, copied=((term, term),)) for node, term in copied_in.items()}
        return peering.trace(0, lineage, [], removals or {}, reports).awaited

    assert awaited(a=3) == awaited(a=5) == [["b"]]
    assert awaited(a=2) == awaited(a=6) == [], "the set did not serve then"
    assert awaited(a=5, b=0) == awaited(a=5, b=5) == awaited({"b": 6}, a=5) == []


def test_a_removed_node_is_not_named_as_absent():
    past = peering.trace(0, whole_on("abc"), [], {"b": 2}, {"a": Report(0, {}, {})})
    assert peering.absent(past.lineage, Layout([Seat("a", "", 1)], 3)) == ["c"]


def test_the_nodes_that_a_forced_start_left_out_count_as_heard_until_they_serve_again():
    lineage = Lineage(5, tuple("abc"), 5, (ReplicaSet(5, tuple("abc"), 5),))
    here = {"a": Report(0, {}, {}, interrupted=((5, 99),))}

    def term(number, nodes, forced=False):
        return peering.Term(number, 1, Layout([Seat(n, "", 1) for n in nodes], 3, 1), {}, forced=forced)

    assert peering.trace(0, lineage, [], {}, here).awaited == [["b", "c"]]
    assert peering.trace(0, lineage, [], {}, here, [term(6, "ab", forced=True)]).awaited == [["b"]]
    assert peering.trace(0, lineage, [], {}, {}, [term(6, "d", forced=True)]).awaited == [[*"abc"]]
    past = peering.trace(0, lineage, [], {}, here, [term(6, "a", forced=True)])
    later = peering.extend(past.lineage, term(6, "a"), ("a",), 1)
    assert past.awaited == peering.trace(0, later, [], {}, here).awaited == []
    again = peering.extend(later, term(7, "abc"), tuple("abc"), 1)
    assert peering.trace(0, again, [], {}, here).awaited == [["b", "c"]]
