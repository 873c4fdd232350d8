"""Health, and the leave to stop or remove a node, as functions of a record and the reports on it."""

import pytest
from msgspec.structs import replace

from sheepgroup.daemon.translate import data_report
from sheepgroup.group.health import (
    Facts,
    Loss,
    assess,
    drain_refusal,
    is_drained,
    loss_without,
    stop_refusal,
)
from sheepgroup.group.records import Branch, Change, Draining, Member, Record, Start, StorageKind
from sheepgroup.group.reports import (
    Complaint,
    DataReport,
    DataState,
    Dependency,
    ReportTable,
    ShardReport,
    Space,
)
from sheepgroup.rpc import group_pb2

SIMPLE = DataReport(term=5, state=DataState.RECOVERED, redundant=True)


def node(name, weight=1.0, storage=StorageKind.REPORTING, zone=""):
    return Member(name, name, zone, weight, "", "", storage)


def witness(name):
    return node(name, 0.0, StorageKind.NONE)


A, B, C = map(node, "abc")


def record(*members, copies=2, **fields):
    first = Record(5, 3, b"", (Branch(1, "id"),), copies, members, 0, Start.NONE, "", (), 1.0)
    return replace(first, **fields)


def counted(state=DataState.RECOVERED, *dependencies, **counts):
    return DataReport(term=5, state=state, shards=ShardReport(total=10, dependencies=dependencies, **counts))


def facts(members=(A, B, C), *, former=(), usual=counted(), copies=2, draining=(), **reports):  # noqa: B008
    every = {member.id: usual for member in members if member.reports_data} | reports
    present = {name: report for name, report in every.items() if report}
    return Facts(record=record(*members, copies=copies, draining=draining), reports=present, former=former)


def troubles(known):
    return [(trouble.code, trouble.node and trouble.node.id) for trouble in assess(known).troubles]


UNSERVED = replace(counted(DataState.UNAVAILABLE, unavailable=2), waits_for=("c",))
DEFERRED = counted(DataState.RECOVERING, Dependency("c", held_shards=1), deferred=1)


@pytest.mark.parametrize(
    ("known", "health", "recovered", "expected"),
    [
        (facts(), "ok", True, []),
        (facts(usual=SIMPLE), "ok", True, []),
        (facts([witness("a")]), "ok", True, []),
        (Facts(record=None, reports={}, former=()), "unavailable", False, [("not-running", None)]),
        (facts([witness("a")], former=None), "unavailable", False, [("changing", None)]),
        (facts([witness("a")], former=[B]), "unavailable", False, [("no-storage", "b")]),
        (facts(b=None), "unavailable", False, [("no-report", "b")]),
        (facts(b=DataReport(term=5)), "unavailable", False, [("no-report", "b")]),
        (facts(b=counted(DataState.UNKNOWN, peering=1)), "unavailable", False, [("peering", None)]),
        (facts([A, B], former=[C], a=UNSERVED), "unavailable", False, [("data-unavailable", "c")]),
        (
            facts(a=DataReport(state=DataState.UNAVAILABLE)),
            "unavailable",
            False,
            [("data-unavailable", None)],
        ),
        (facts([node("a", 0)]), "unavailable", False, [("data-unavailable", None)]),
        (facts(a=counted(unreadable_objects=1)), "unavailable", False, [("objects-unreadable", None)]),
        (facts(a=replace(SIMPLE, space=Space.FULL)), "unavailable", True, [("disk-full", "a")]),
        (facts(a=replace(SIMPLE, space=Space.NEARLY_FULL)), "degraded", True, [("disk-nearly-full", "a")]),
        (facts(a=replace(SIMPLE, slow_disk=True)), "degraded", True, [("disk-slow", "a")]),
        (facts(a=replace(SIMPLE, missing_copies=1)), "degraded", False, [("copies-missing", "a")]),
        (facts([A, B], former=[C], usual=SIMPLE, copies=3), "degraded", False, [("too-few-zones", "c")]),
        (facts([node(n, zone="z") for n in "ab"]), "degraded", False, [("too-few-zones", None)]),
        (facts([A, B], former=[C], a=DEFERRED), "degraded", False, [("recovery-deferred", "c")]),
        (facts(a=DataReport(state=DataState.RECOVERING)), "degraded", False, [("recovering", None)]),
        (facts([A, node("b", 1, StorageKind.NONE)]), "degraded", False, [("storage-unreported", "b")]),
        (facts(former=[replace(A, id="old")]), "ok", True, [("name-taken", "old")]),
        (facts([A, B], former=[C], draining=(Draining("c", ""),)), "ok", True, [("draining", "c")]),
    ],
)
def test_each_trouble_is_named_and_bounds_health(known, health, recovered, expected):
    assert (assess(known).health, assess(known).recovered, troubles(known)) == (health, recovered, expected)


def test_a_broken_path_is_blamed_on_the_node_that_explains_most_complaints():
    def of(*nodes):
        return replace(SIMPLE, complaints=tuple(map(Complaint, nodes)))

    assert troubles(facts(a=of("b"))) == [("storage-unreachable", "b")]
    assert troubles(facts(a=of("c"), b=of("c"))) == [("storage-unreachable", "c")]
    assert troubles(facts(a=of("b", "c"))) == [("storage-unreachable", "a")]
    assert troubles(facts(a=of("gone"))) == []


def test_a_trouble_of_many_nodes_names_eight():
    many = [node(f"n{number}") for number in range(20)]
    assert [name for _, name in troubles(facts(many, usual=None))] == [*(m.id for m in many[:8]), None]


def test_a_node_may_stop_only_if_every_report_can_spare_it():
    assert not stop_refusal(facts(), "a") and not stop_refusal(facts(usual=SIMPLE), "a")
    assert not stop_refusal(facts(a=replace(counted(), space=Space.FULL)), "a")
    assert not stop_refusal(facts([A, witness("w")], copies=1), "w")
    for known in (
        facts(b=counted(DataState.RECOVERING, Dependency("a", needed=True))),
        facts(b=counted(truncated=True)),
        facts(b=None),
        facts(b=replace(counted(), missing_copies=1)),
        facts(b=replace(counted(), space=Space.FULL)),
        facts(b=replace(SIMPLE, redundant=False)),
        facts(b=replace(SIMPLE, state=DataState.RECOVERING)),
        facts([A, B], usual=SIMPLE, copies=3),
        facts(usual=SIMPLE, copies=1),
        facts([A, B, node("c", 1, StorageKind.UNREPORTED)]),
        facts([witness("a")]),
    ):
        assert stop_refusal(known, "a"), known


def test_a_drain_ends_only_when_every_report_is_decided_and_none_counts_on_the_node():
    def drained(members=(A, B, node("c", 0)), **reports):  # noqa: B008
        known = facts(members, **reports)
        return is_drained(known.record, known.reports, "c")

    assert drained() and drained(usual=SIMPLE) and drained(a=counted(DataState.RECOVERING, recovering=1))
    assert not any(drained(members) for members in ((A, B, C), (A, B), (A, node("c", 0))))
    for report in (
        None,
        DEFERRED,
        UNSERVED,
        counted(DataState.UNKNOWN, peering=1),
        counted(DataState.UNKNOWN),
        counted(truncated=True),
        replace(SIMPLE, state=DataState.RECOVERING),
    ):
        assert not drained(a=report) and not drained(c=report), report
    assert "Add a node first" in drain_refusal([A, B], 2, "a") and not drain_refusal([A, B, C], 2, "a")


def test_a_loss_is_stated_only_if_every_shard_is_counted():
    losing = counted(DataState.UNAVAILABLE, Dependency("x", lost_shards=2, at_risk_shards=1))
    assert loss_without(facts(a=losing, b=losing), "x") == Loss(4, 2, 0)
    for report in (None, SIMPLE, counted(DataState.UNKNOWN), counted(peering=1), counted(truncated=True)):
        assert loss_without(facts(a=report), "x") is None
    assert loss_without(facts([witness("a")]), "x") is None


@pytest.mark.parametrize(
    ("fields", "kept"),
    [
        ({}, True),
        ({"changes": (Change("a", "a", "changed"),)}, True),
        ({"changes": (Change("a", "a", "rejoined"),)}, False),
        ({"changes": (Change("x", "x", "removed"),)}, False),
        ({"epoch": 4}, False),
        ({"start": Start.GATHERED}, False),
        ({"term": 7}, False),
    ],
)
def test_reports_outlive_only_a_record_that_changes_nothing_for_the_data(fields, kept):
    table = ReportTable()
    table.begin_term(record(A, witness("w")))
    assert table.put("a", SIMPLE) and not table.put("w", SIMPLE)
    assert not table.put("a", replace(SIMPLE, term=6)) and not table.put(
        "a", replace(SIMPLE, forced_starts=1)
    )
    table.begin_term(record(A, witness("w"), **{"term": 6, **fields}))
    assert ("a" in table.reports, table.put("a", SIMPLE)) == (kept, kept)


def test_a_report_is_cut_to_its_limits_and_gives_no_good_news_by_that():
    ids = [f"{number:032}" for number in range(100)]
    shards = {"dependencies": [{"node_id": each, "needed": True} for each in ids]}
    complaints = [{"node_id": "a", "kind": 99}, *({"node_id": each * 9} for each in ids)]
    report = data_report(
        group_pb2.DataReport(
            state=99, space=99, waits_for=ids, problem="é\n" * 900, complaints=complaints, shards=shards
        )
    )
    assert report.state is DataState.UNKNOWN and report.space and report.shards.truncated
    assert list(report.waits_for) == [each.node_id for each in report.complaints] == ids[:8]
    assert len(report.problem.encode()) <= 500 and "\n" not in report.problem
    assert data_report(group_pb2.DataReport()).shards is None


def test_troubles_are_counted_before_their_list_is_cut():
    found = assess(facts([node(f"n{number}") for number in range(20)], usual=replace(SIMPLE, slow_disk=True)))
    assert (len(found.troubles), found.counts["disk-slow"], found.counts["peering"]) == (9, 20, 0)
