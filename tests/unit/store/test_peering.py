"""Whom a shard waits for. Nodes are letters, and a term is written as replicas+other members."""

from sheepgroup.store.core import peering
from sheepgroup.store.core.shard import ReadPlan
from sheepgroup.store.messages import PeerInfo, ReplicaSet, ShardHistory, ShardSummary, make_fence, make_stamp
from sheepgroup.store.placement import Layout, StorageMember


def whole_on(nodes):
    return ShardHistory(1, tuple(nodes), 1, (ReplicaSet(1, tuple(nodes)),))


def waits(history, later, here, copies=1, removals=None, emptied=""):
    terms = []
    for number, text in enumerate(later, history.at + 1):
        replicas, _, others = text.partition("+")
        storage_members = [StorageMember(node, "", float(node in replicas)) for node in replicas + others]
        terms.append(peering.Term(number, 0, Layout(storage_members, copies, 1), {}))
    infos = {node: PeerInfo(99 if node in emptied else 0, {}, {}) for node in here}
    return [
        "".join(sorted(each.nodes))
        for each in peering.trace(0, history, terms, removals or {}, infos).unheard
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


def test_a_node_that_has_lost_its_data_has_lost_every_term():
    assert waits(whole_on("a"), [], here="a", emptied="a") == ["a"]


def test_a_removed_node_is_not_waited_for_but_whoever_took_over_is():
    assert waits(whole_on("a"), [], here="c", removals={"a": 2}) == []
    assert waits(whole_on("a"), ["b"], here="c", removals={"a": 2}) == ["b"]


def test_a_hundred_thousand_terms_leave_a_short_history():
    layouts = [Layout([StorageMember(node, "", 1) for node in nodes], 2, 1) for nodes in ("ab", "ac", "bc")]
    history = ShardHistory()
    for number in range(1, 100_001):
        layout = layouts[number % 3]
        history = peering.extend(history, peering.Term(number, 0, layout, {}), layout.replicas(0), 1)
    assert len(history.sets) == 3


def test_equal_digests_spare_a_comparison_only_if_every_set_has_them():
    history = ShardHistory(2, ("b",), 1, (ReplicaSet(1, ("a",)), ReplicaSet(2, ("b",))))

    def in_sync(a, b):
        return peering.already_in_sync(
            0, history, "ba", {"a": PeerInfo(0, {}, {0: a}), "b": PeerInfo(0, {}, {0: b})}
        )

    some = ShardSummary(rows=1, digest=5)
    assert in_sync(some, some) and in_sync(ShardSummary(), ShardSummary())
    assert not in_sync(some, ShardSummary()) and not in_sync(ShardSummary(), some)
    assert not in_sync(ShardSummary(rows=1, missing=1), ShardSummary(rows=1, missing=1))


def test_a_value_that_an_earlier_primary_may_have_missed_is_written_anew():
    history = ShardHistory(3, ("b", "d"), 1, (ReplicaSet(1, ("a", "b", "d")), ReplicaSet(2, ("a", "c"))))
    plan = ReadPlan(("b", "d"), ("b", "d", "a"), False, dict.fromkeys("abd", b""), history)
    old, unfinished = make_stamp(1, 1), make_stamp(1, 2)
    assert not plan.consistent({"a": old, "b": unfinished, "d": unfinished}, unfinished)
    assert plan.consistent(dict.fromkeys("abd", old), old)


def test_a_row_from_a_term_that_a_forced_start_gave_up_does_not_undo_a_delete():
    given_up, deleted, later = (make_stamp(make_fence(*term), 1) for term in ((0, 9), (1, 6), (1, 8)))
    sets = (ReplicaSet(7, ("b",), 7), ReplicaSet(8, ("a",), 8))
    plan = ReadPlan(
        ("a",), ("a", "b"), False, {"b": b""}, ShardHistory(8, ("a",), 7, sets, collected=deleted)
    )
    assert plan.newest({"a": given_up}) == b"" and plan.newest({"a": later}) == later


def test_a_copied_node_counts_only_beside_another_or_when_no_other_is_left():
    history = ShardHistory(5, ("a", "b"), 3, (ReplicaSet(3, ("a", "b"), 5),))

    def awaited(removals=None, **copied_in):
        infos = {node: PeerInfo(0, {}, {}, copied=((term, term),)) for node, term in copied_in.items()}
        return peering.trace(0, history, [], removals or {}, infos).awaited

    assert awaited(a=3) == awaited(a=5) == [["b"]]
    assert awaited(a=2) == awaited(a=6) == [], "the set did not serve then"
    assert awaited(a=5, b=0) == awaited(a=5, b=5) == awaited({"b": 6}, a=5) == []


def test_a_removed_node_is_not_named_as_absent():
    prior = peering.trace(0, whole_on("abc"), [], {"b": 2}, {"a": PeerInfo(0, {}, {})})
    assert peering.absent(prior.history, Layout([StorageMember("a", "", 1)], 3)) == ["c"]


def test_the_nodes_that_a_forced_start_left_out_count_as_heard_until_they_serve_again():
    history = ShardHistory(5, tuple("abc"), 5, (ReplicaSet(5, tuple("abc"), 5),))
    here = {"a": PeerInfo(0, {}, {}, interrupted=((5, 99),))}

    def term(number, nodes, forced=False):
        return peering.Term(
            number, 1, Layout([StorageMember(n, "", 1) for n in nodes], 3, 1), {}, forced=forced
        )

    assert peering.trace(0, history, [], {}, here).awaited == [["b", "c"]]
    assert peering.trace(0, history, [], {}, here, [term(6, "ab", forced=True)]).awaited == [["b"]]
    assert peering.trace(0, history, [], {}, {}, [term(6, "d", forced=True)]).awaited == [[*"abc"]]
    prior = peering.trace(0, history, [], {}, here, [term(6, "a", forced=True)])
    later = peering.extend(prior.history, term(6, "a"), ("a",), 1)
    assert prior.awaited == peering.trace(0, later, [], {}, here).awaited == []
    again = peering.extend(later, term(7, "abc"), tuple("abc"), 1)
    assert peering.trace(0, again, [], {}, here).awaited == [["b", "c"]]
