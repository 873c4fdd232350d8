import itertools
import shutil
from functools import partial

import pytest

from sheepgroup.errors import Unavailable
from sheepgroup.testing.cluster_host import wait_until
from sheepgroup.testing.zookeeper import QUICK_START, ZooKeeperEnsemble, ZooKeeperServer
from sheepgroup_drivers.zookeeper import member
from tests.functional.zookeeper.rig import LONG_TIMEOUT_S


def back_up(server):
    server.pause()
    shutil.copytree(server.data, server.folder / "backup")
    server.resume()


def restore(rig):
    """The server refuses a client that has seen a later transaction, but only until it has made as many."""
    server = rig.server.wipe()
    shutil.copytree(server.folder / "backup", server.data, dirs_exist_ok=True)
    server.start()
    client = rig.client()
    client.create("/other-work")
    for result in [client.set_async("/other-work", b"") for _ in range(200)]:
        result.get()


def test_without_the_server_a_node_is_isolated_and_it_rejoins_one_that_has_lost_everything(
    own_rig, make_cluster
):
    cluster = make_cluster("zookeeper", zookeeper=own_rig.server, store=False, timeout_s=2)
    history = cluster.start(0, 1).format().history()
    own_rig.server.wipe()
    cluster.wait_status("isolated")
    assert f"Cannot reach ZooKeeper at {own_rig.server.address}" in cluster.info().reason
    with pytest.raises(Unavailable):
        cluster.client().notify(b"anyone?")
    own_rig.server.start()
    cluster.wait_running()
    assert cluster.history()[: len(history)] == history
    assert cluster.info().epoch == history[-1].epoch


def test_a_server_that_is_not_up_yet_is_waited_for_with_a_log_line(make_rig, make_cluster, tmp_path):
    server = make_rig(ZooKeeperServer(tmp_path)).server
    cluster = make_cluster("zookeeper", zookeeper=server, store=False).launch(0)
    cluster.wait_log(0, f"Cannot reach ZooKeeper at {server.address}: Connection refused. Waiting for it.")
    server.start()
    cluster.settle().format()
    assert cluster[0].log().count("Connection refused. Waiting for it") == 1


def test_a_connection_that_is_taken_and_never_answered_does_not_use_up_the_timeout(rig):
    relay = rig.relay()
    (node,) = rig.form(1, via=relay.address)
    view, relay.black_hole = node.view, True
    lost = set(relay.connections)
    rig.do(relay.hang_up)
    wait_until(lambda: len(lost.update(relay.connections.copy()) or lost) >= 3)
    relay.black_hole = False
    rig.exchange(node)
    assert node.view == view


def test_an_ensemble_loses_its_leader_under_traffic_and_no_message_or_epoch(make_rig, make_cluster, tmp_path):
    rig = make_rig(ZooKeeperEnsemble(tmp_path).start())
    cluster = make_cluster("zookeeper", zookeeper=rig.server, store=False, timeout_s=rig.timeout_s)
    cluster.start(0, 1).format()
    nodes = [rig.start(via=via) for via in (rig.server.address, *(s.address for s in rig.server.servers))]
    view, serial, sent = rig.gather(*nodes), itertools.count(), {node: [] for node in nodes}

    def traffic_has_passed(count):
        for node in nodes:
            sent[node].append(next(serial).to_bytes(4))
            node.send(sent[node][-1])
        return len(nodes[0].payloads) >= count

    for _ in range(2):
        leader = rig.server.leader()
        wait_until(partial(traffic_has_passed, len(nodes[0].payloads) + 40))
        traffic_has_passed(0)
        leader.kill()
        wait_until(partial(traffic_has_passed, len(nodes[0].payloads) + 40))
        rig.server.start()
    wait_until(lambda: all(len(node.payloads) >= sum(map(len, sent.values())) for node in nodes))
    for node in nodes:
        assert node.payloads == nodes[0].payloads
        assert [payload for payload in node.payloads if payload in sent[node]] == sent[node]
        assert node.view == view
    cluster.client().notify(b"still here")
    assert cluster.wait_running().info().term == 1


def test_a_server_that_has_lost_its_quorum_renews_no_lease(make_rig, tmp_path):
    rig = make_rig(ZooKeeperEnsemble(tmp_path, {"syncLimit": 1000}).start())
    rig.timeout_s = 2
    leader = rig.server.leader()
    (node,) = rig.form(1, via=leader.address)
    followers = [server for server in rig.server.servers if server is not leader]
    for follower in followers:
        follower.pause()
    wait_until(lambda: not node.leased)
    assert leader.role() == "leader"
    for follower in followers:
        follower.resume()
    rig.gather(node)


@pytest.mark.parametrize("witness", ["sender", "reader"])
def test_a_group_does_not_go_on_from_a_backup_that_lacks_what_it_delivered(own_rig, witness):
    relays = {role: own_rig.relay() for role in ("sender", "reader", "behind")}
    nodes = {role: own_rig.start(via=relay.address) for role, relay in relays.items()}
    old = own_rig.gather(*nodes.values())
    own_rig.exchange(*nodes.values())
    own_rig.do(relays["behind"].close)
    back_up(own_rig.server)
    nodes["sender"].send(b"lost")
    wait_until(lambda: b"lost" in nodes["reader"].payloads and b"lost" in nodes["sender"].payloads)
    for relay in relays.values():
        own_rig.do(relay.close)
    restore(own_rig)
    own_rig.do(relays.pop(witness).open)
    assert "has lost" in wait_until(lambda: nodes[witness].evictions)[0]
    own_rig.gather(nodes[witness])
    for relay in relays.values():
        own_rig.do(relay.open)
    assert set(old.members).isdisjoint(own_rig.gather(*nodes.values()).members)


@pytest.mark.parametrize("outage", ["short", "long"])
def test_a_dropped_member_does_not_come_back_to_life_with_a_backup_of_its_session(own_rig, outage):
    own_rig.timeout_s = 3
    relay = own_rig.relay()
    survivor, dropped = own_rig.start(), own_rig.start(via=relay.address)
    view = own_rig.gather(survivor, dropped)
    own_rig.do(relay.close)
    back_up(own_rig.server)
    own_rig.gather(survivor)
    own_rig.do(survivor.driver.close)
    if outage == "long":
        assert "answered no write" in wait_until(lambda: dropped.evictions)[0]
    restore(own_rig)
    own_rig.do(relay.open)
    own_rig.gather(dropped)
    assert dropped.incarnation not in view.members


def test_a_node_in_doubt_has_no_lease_until_all_the_others_have_answered(make_rig, tmp_path):
    # With so long a tick no session expires, as after a restart of the server.
    rig = make_rig(ZooKeeperServer(tmp_path, {"tickTime": 3_600_000, "minSessionTimeout": 1000}).start())
    relays = [rig.relay(), rig.relay()]
    rig.timeout_s = 2
    doubter = rig.start(via=relays[0].address)
    rig.timeout_s = LONG_TIMEOUT_S
    absent = rig.start(via=relays[1].address)
    view = rig.gather(doubter, absent)
    for relay in relays:
        rig.do(relay.close)
    wait_until(lambda: not doubter.leased)
    rig.do(relays[0].open)
    rig.exchange(doubter)
    rig.exchange(doubter)
    assert doubter.view == view and not doubter.leased
    assert f"Waiting to hear from {absent.driver.settings.name}" in rig.do(doubter.driver.report).trouble
    rig.do(relays[1].open)
    assert rig.gather(doubter, absent) == view


def test_a_node_that_connects_again_after_a_suspend_is_in_doubt(rig, monkeypatch):
    relays = [rig.relay(), rig.relay()]
    sleeper, absent = (rig.start(via=relay.address) for relay in relays)
    view = rig.gather(sleeper, absent)
    rig.do(relays[1].close)
    slept_s = member.suspended_s() + rig.timeout_s
    monkeypatch.setattr(member, "suspended_s", lambda: slept_s)
    rig.do(relays[0].hang_up)
    rig.exchange(sleeper)
    assert not sleeper.leased
    rig.do(relays[1].open)
    assert rig.gather(sleeper, absent) == view


def test_a_node_that_joins_again_ends_a_group_that_has_lost_a_view(own_rig):
    relays = [own_rig.relay(), own_rig.relay()]
    witness, expelled = (own_rig.start(via=relay.address) for relay in relays)
    old = own_rig.gather(witness, expelled)
    own_rig.do(relays[1].close)
    back_up(own_rig.server)
    own_rig.do(witness.driver.expel, expelled.incarnation)
    own_rig.gather(witness)
    own_rig.do(witness.driver.leave)
    restore(own_rig)
    own_rig.do(relays[1].open)
    own_rig.do(witness.join)
    assert set(old.members).isdisjoint(own_rig.gather(witness, expelled).members)


def test_giving_up_ends_the_wait_for_the_server(rig):
    rig.timeout_s = 3
    relay = rig.relay()
    (node,) = rig.form(1, via=relay.address)
    rig.do(relay.close)
    wait_until(lambda: rig.do(node.driver.give_up) or node.evictions)
    assert "operator" in node.evictions[0]


@pytest.mark.parametrize(("asked_s", "granted_s"), [(1, 4), (100, 40)])
def test_a_timeout_that_the_server_changed_is_used_and_logged(make_rig, tmp_path, caplog, asked_s, granted_s):
    rig = make_rig(ZooKeeperServer(tmp_path, {"tickTime": 2000, "maxSessionTimeout": -1}).start())
    rig.timeout_s = asked_s
    (node,) = rig.form(1)
    assert node.driver.lease_s == granted_s
    assert f"changed the timeout from {asked_s} s to {granted_s} s" in caplog.text
    assert "changed the timeout" in rig.do(node.driver.report).notices[0]


def test_a_server_with_too_many_clients_is_named_as_the_trouble(make_rig, tmp_path):
    rig = make_rig(ZooKeeperServer(tmp_path, {"maxClientCnxns": 1}).start())
    (first,) = rig.form(1)
    second = rig.start()
    wait_until(lambda: "too many clients" in rig.do(second.driver.report).trouble)
    rig.do(first.driver.leave)
    rig.gather(second)


def test_a_request_that_a_busy_server_throttles_is_made_again(make_rig, tmp_path):
    throttling = ("-Dzookeeper.throttled_op_wait_time=1", "-Dzookeeper.request_throttle_max_requests=1")
    rig = make_rig(ZooKeeperServer(tmp_path, java_options=QUICK_START + throttling).start())
    nodes = rig.form(3)
    view = nodes[0].view

    def throttled():
        return int(rig.server.figures()["zk_throttled_ops"])

    before = throttled()
    wait_until(lambda: rig.exchange(*nodes) or throttled() > before)
    rig.exchange(*nodes)
    assert all(node.view == view and node.payloads == nodes[0].payloads for node in nodes)
