"""Pauses, losses and restarts of real daemons on loopback."""

import time

import pytest

from bench.membership import resident_mib
from sheepgroup.errors import Unavailable
from tests.functional.knet.traffic import Traffic

pytestmark = [pytest.mark.drivers("knet"), pytest.mark.cluster(store=False)]


def pause(cluster, numbers, duration_s):
    cluster.freeze(*numbers)
    time.sleep(duration_s)
    cluster.thaw(*numbers)


@pytest.mark.cluster(store=True, timeout_s=2)
def test_a_paused_node_serves_nothing_stale_logs_its_pause_and_rejoins(cluster):
    term = cluster.start(0, 1, 2).format(copies=3).info().term
    for number in range(3):
        cluster.objects(number).put(f"key {number}", b"old")
    cluster.freeze(2).wait_running()
    for number in range(3):
        cluster.objects(0).put(f"key {number}", b"new")
    info = cluster.thaw(2).info(2)
    assert info.status != "running" or info.term > term
    assert [cluster.objects(2).get(f"key {number}") for number in range(3)] == [b"new"] * 3
    cluster.wait_running().wait_log(2, "This node was paused")


@pytest.mark.cluster(timeout_s=3)
def test_a_short_pause_of_one_node_and_a_long_one_of_all_change_nothing(cluster):
    term = cluster.start(0, 1, 2).format().info().term
    pause(cluster, [1], 2)
    cluster.client(1).wait()
    pause(cluster, [0, 1, 2], 4)
    cluster.wait_running().client().notify(b"all hold this")
    assert cluster.info().term == term


def test_a_blank_node_that_sees_a_stalled_group_waits_and_cannot_be_formatted(cluster):
    cluster.start(0).format().start(1).freeze(0).wait_status("isolated", 1)
    cluster.launch(2).wait_status("waiting", 2)
    assert "cannot be joined: n1" in cluster.client(2).info().reason
    assert "cannot be joined: n1" in cluster.run("cluster", "format", node=2, status=1).stderr
    assert cluster.thaw(0).wait_running().info(2).members == ["n0", "n1", "n2"]


def test_pauses_under_traffic_leave_memory_flat(cluster):
    cluster.start(0).format().start(1, 2)
    with Traffic(cluster, [0, 1], (128 << 10,)) as traffic:
        sizes = []
        for _ in range(12):
            pause(cluster, [2], 0.1)
            traffic.flows(10)
            sizes.append(max(resident_mib(pid) for pid in cluster.pids(0, 1, 2)))
    # More than 20 MiB have passed since the third round.
    assert sizes[-1] - sizes[2] < 8


@pytest.mark.cluster(timeout_s=1.5)
def test_nodes_that_fail_together_leave_in_one_epoch(cluster):
    cluster.start(0).format().start(1, 2, 3, 4)
    for fail, victims in (cluster.kill, (0, 3)), (cluster.freeze, (1, 2)):
        epoch = cluster.start(*{0, 3} - set(cluster.up)).wait_running().info().epoch
        assert fail(*victims).wait_running().info().epoch == epoch + 1


def test_a_rolling_restart_needs_no_operator(cluster):
    cluster.start(0, 1, 2).format()
    for number in range(3):
        cluster.stop(number).start(number).wait_running()
    for number in range(3):
        cluster.kill(number).start(number).wait_running()
    assert not any(record.forced_starts for record in cluster.history())


@pytest.mark.cluster(store=True)
def test_two_storage_nodes_and_a_witness_survive_the_loss_of_any_one(cluster):
    cluster[2].store = False
    cluster.start(0, 1, 2).format(copies=2)
    assert not any("two nodes" in notice for notice in cluster.info().reply.notices)
    for victim in range(3):
        cluster.objects(0).put("key", b"before %d" % victim)
        objects = cluster.kill(victim).wait_running().objects(1 if victim == 0 else 0)
        assert objects.get("key") == b"before %d" % victim
        objects.put("key", b"without %d" % victim)
        cluster.start(victim).run("cluster", "wait", "--recovered")


@pytest.mark.cluster(timeout_s=1.5)
def test_two_nodes_are_told_which_loss_stops_them_and_force_ends_the_wait(cluster):
    formatted = cluster.start(0, 1).run("cluster", "format")
    (notice,) = cluster.wait_running().info().reply.notices
    oldest, other = (0, 1) if "stops if n0 is lost" in notice else (1, 0)
    for shown in formatted, cluster.run("cluster", "info"):
        assert f"stops if n{oldest} is lost" in shown.stdout + shown.stderr

    cluster.kill(other).wait_running().start(other)
    cluster.kill(oldest).wait_status("isolated")
    with pytest.raises(Unavailable, match="1 of 2 votes"):
        cluster.client().notify(b"nobody")
    assert cluster.recover().info().members == [f"n{other}"]


@pytest.mark.cluster(store=True)
def test_two_zones_go_on_when_the_host_of_the_oldest_node_and_another_dies(cluster):
    for number, zone in enumerate("aabc"):
        cluster[number].args = ["--zone", zone]
    cluster.start(0).start(1, 2, 3).format(copies=3).objects(2).put("key", b"before")
    objects = cluster.kill(0, 1).wait_running().objects(2)
    assert objects.get("key") == b"before"
    objects.put("key", b"after")


def test_a_group_with_relays_loses_both_and_then_a_silent_member(cluster):
    cluster.start(0).format().start(1).start(*range(2, 11))
    cluster.kill(0, 1).wait_running().freeze(10).wait_running().client().notify(b"eight are left")
    assert cluster.thaw(10).wait_running().info().members == sorted(f"n{number}" for number in range(2, 11))


def test_a_silent_node_is_dropped_after_the_short_default_timeout(cluster):
    cluster.start(0).format().start(1, 2).freeze(2).wait_running().thaw(2).wait_running()
    cluster.wait_log(2, "the timeout is 0.75 s")
