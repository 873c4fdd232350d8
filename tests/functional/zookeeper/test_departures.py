import asyncio
import time

from sheepgroup.driver import Departure
from sheepgroup.testing.cluster_host import wait_until
from sheepgroup.testing.zookeeper import ZooKeeperServer
from sheepgroup_drivers.zookeeper import failure_detector
from sheepgroup_drivers.zookeeper.driver import RETRY_S
from tests.functional.zookeeper.rig import Rig


def departure(watcher, incarnation):
    return wait_until(
        lambda: next((v.left[incarnation] for v in watcher.views if incarnation in v.left), None)
    )


def test_a_killed_node_does_not_wait_out_its_session(make_cluster):
    cluster = make_cluster("zookeeper", store=False, timeout_s=100).start(0, 1, 2, 3).format()
    cluster.kill(0).wait_running()
    cluster.kill(1, 2).wait_running()
    assert cluster.info().members == ["n3"]


def test_the_dead_of_a_power_cut_do_not_hold_up_the_first_node_back(make_cluster):
    cluster = make_cluster("zookeeper", store=False, timeout_s=100).start(0, 1, 2).format()
    assert cluster.crash().start(1).info().missing == ["n0", "n2"]
    cluster.start(0, 2).wait_running()


def test_a_node_paused_past_its_session_finds_out_and_comes_back(make_cluster):
    cluster = make_cluster("zookeeper", store=False, timeout_s=2).start(0, 1).format()
    cluster.freeze(1).wait_running(0)
    cluster.thaw(1).wait_running().wait_log(1, "paused")


def test_a_node_whose_event_loop_is_stuck_is_dropped_though_its_session_lives(rig):
    rig.timeout_s = 2
    elsewhere = Rig(rig.server)
    elsewhere.timeout_s = 2
    try:
        watcher, stuck = rig.start(), elsewhere.start(path=rig.path)
        rig.gather(watcher, stuck)
        assert elsewhere.do(departure, watcher, stuck.incarnation) is Departure.SILENT
        wait_until(lambda: stuck.evictions)
        rig.gather(watcher, stuck)
    finally:
        elsewhere.close()


def test_a_live_node_whose_port_closes_is_expelled_once_and_then_spared(rig):
    watcher, victim = rig.form(2)
    wait_until(lambda: victim.listener.connections)
    rig.exchange(watcher, victim)
    first = victim.incarnation
    rig.do(victim.listener.close)
    assert departure(watcher, first) is Departure.GONE
    view = rig.gather(watcher, victim)
    for _ in range(3):
        rig.do(victim.listener.open)
        rig.do(asyncio.sleep, failure_detector.PING_S)
        rig.do(victim.listener.close)
        rig.do(asyncio.sleep, 2 * failure_detector.PING_S)
    rig.exchange(watcher, victim)
    assert watcher.view == view
    assert "taken for dead" in rig.do(victim.driver.report).notices[0]


def test_a_node_that_every_port_refuses_expels_nobody(rig):
    nodes = rig.form(3, listen=False)
    wait_until(lambda: all(len(rig.do(node.driver.report).notices) == 2 for node in nodes))
    assert "firewall" in rig.do(nodes[0].driver.report).notices[0]
    assert not any(node.evictions for node in nodes)


def test_two_live_nodes_with_one_address_do_not_evict_each_other_for_ever(rig):
    first = rig.form(1)[0]
    second = rig.start(port=first.listener.port, listen=False)
    wait_until(lambda: first.evictions)
    rig.gather(first, second)
    rig.exchange(first, second)
    assert (len(first.evictions), len(second.evictions)) == (1, 0)


def test_a_node_whose_session_expires_is_evicted_and_comes_back(rig):
    rig.timeout_s = 3
    relay = rig.relay()
    other, victim = rig.start(), rig.start(via=relay.address)
    rig.gather(other, victim)
    client, session_node = rig.client(), rig.layout.session_node(victim.incarnation)
    rig.do(other.driver.close)
    rig.gather(victim)
    rig.do(relay.close)
    wait_until(lambda: not client.exists(session_node))
    assert not victim.leased
    rig.do(relay.open)
    wait_until(lambda: victim.evictions)
    view = rig.gather(victim)
    assert view.joined == view.members


def test_behind_a_black_hole_the_lease_ends_although_the_node_keeps_sending(rig):
    rig.timeout_s = 2
    relay = rig.relay()
    other, victim = rig.start(), rig.start(via=relay.address)
    rig.gather(other, victim)
    first = victim.incarnation
    relay.black_hole = True
    began = time.monotonic()
    wait_until(lambda: victim.send(b"anyone?") or not victim.leased)
    assert victim.driver.lease_until() <= began + rig.timeout_s
    assert "ZooKeeper" in rig.do(victim.driver.report).trouble
    assert departure(other, first) is Departure.SILENT
    rig.do(victim.driver.drain)
    wait_until(lambda: victim.evictions)
    relay.black_hole = False
    rig.gather(other, victim)
    assert b"anyone?" not in other.payloads


def test_leaving_and_closing_do_not_hang_behind_a_black_hole(rig):
    rig.timeout_s = 2
    relay = rig.relay()
    (node,) = rig.form(1, via=relay.address)
    relay.black_hole = True
    node.send(*[bytes(500_000)] * 4)
    rig.do(asyncio.wait_for, node.driver.leave(), 5 * rig.timeout_s)
    rig.do(asyncio.wait_for, node.driver.close(), 5 * rig.timeout_s)
    assert not node.evictions and not node.leased


def test_silence_is_timed_by_the_members_and_not_by_the_servers_tick(make_rig, tmp_path):
    rig = make_rig(ZooKeeperServer(tmp_path, {"tickTime": 3_600_000, "minSessionTimeout": 1000}).start())
    rig.timeout_s = 2
    relay = rig.relay()
    other, victim = rig.start(), rig.start(via=relay.address)
    rig.gather(other, victim)
    silenced, relay.black_hole = victim.incarnation, True
    assert departure(other, silenced) is Departure.SILENT


def test_a_node_that_is_dropped_again_and_again_waits_longer_each_time(rig):
    other, victim = rig.form(2)
    for _ in range(4):
        began, dropped = time.monotonic(), victim.incarnation
        rig.do(other.driver.expel, dropped)
        departure(other, dropped)
        rig.gather(other, victim)
    assert time.monotonic() - began >= 4 * RETRY_S
