"""What simulated hosts report and forecast, in cases that a random schedule does not check."""

import pytest

from sheepgroup.group.health import loss_without
from sheepgroup.rpc.group_pb2 import Forecast
from sheepgroup.store.core.forecast import forecast, newest_histories
from sheepgroup.store.core.peering import Term
from sheepgroup.store.messages import Failure
from sheepgroup.store.placement import Layout, StorageMember
from tests.unit.store.test_corners import change, read, started, write


def troubles(cluster, after_s=1):
    cluster.world.run(after_s)
    return [(each.code, each.node and each.node.id) for each in cluster.env.monitor.assessment.troubles]


def test_an_idle_node_that_is_cut_off_is_named_until_the_path_is_mended():
    cluster, (_, _, last) = started(3, 3)
    assert troubles(cluster) == []
    cluster.env.cut_off = {last.id}
    assert troubles(cluster, 3.2) == [("storage-unreachable", last.id)]
    cluster.env.cut_off = set()
    assert troubles(cluster, 1.2) == []


def test_a_node_that_wakes_from_a_pause_blames_nobody():
    cluster, (first, *_) = started(3, 3)
    cluster.world.run(2, lambda: any(host.unanswered for host in cluster.hosts if host is not first))
    first.paused_until = cluster.world.now + 10
    assert not cluster.env.monitor.wait(13, lambda facts: facts.reports[first.id].complaints)


@pytest.mark.parametrize("delete", [False, True])
def test_an_unreadable_object_is_reported_until_it_is_written_again(delete):
    cluster, hosts = started(2, 2)
    write(cluster, b"value")
    for host in hosts:
        host.disk.database.execute("UPDATE bodies SET data = x'00'")
    assert read(cluster) == Failure.DAMAGED
    assert troubles(cluster)[0] == ("objects-unreadable", None)
    write(cluster, b"again", delete=delete)
    assert troubles(cluster) == []


def test_the_loss_of_one_of_two_absent_replicas_is_only_a_risk():
    cluster, replicas = started(4, 2)
    write(cluster, b"value")
    change(cluster, [host for host in cluster.hosts if host not in replicas])
    loss = loss_without(cluster.env.monitor.facts, replicas[0].id)
    assert (loss.lost_shards, loss.at_risk_shards) == (0, 1)


@pytest.mark.parametrize(
    ("copies", "kept_replicas", "copied", "available"),
    [
        (2, 1, False, True),
        (2, 0, False, False),
        (2, 1, True, False),
        (3, 1, False, True),
        (3, 0, False, False),
    ],
)
def test_a_forecast_says_what_the_forced_start_then_does(copies, kept_replicas, copied, available):
    cluster, replicas = started(4, copies)
    write(cluster, b"value")
    kept = [host for host in cluster.hosts if host not in replicas[kept_replicas:]]
    for host in cluster.hosts:
        host.crash()
    for host in kept:
        host.disk.copied = copied
        host.start()
    layout = Layout([StorageMember(host.id, "", 1) for host in kept], copies, shards=1)
    infos = {host.id: host.core.preview(2) for host in kept}
    said = forecast(Term(2, 1, layout, {}, forced=True), cluster.env.log, newest_histories(1, infos), infos)
    assert (said.outcome == Forecast.OUTCOME_ALL_AVAILABLE) == available == (not said.unavailable_shards)
    assert available or replicas[-1].id in said.reason

    cluster.new_term(kept, forced=True)
    cluster.world.run(1)
    assert read(cluster) == (b"value" if available else Failure.UNAVAILABLE)
