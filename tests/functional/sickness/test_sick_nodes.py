"""One sick node of three costs only that node, and it is the one that is named."""

import threading
from contextlib import ExitStack, closing, suppress

import pytest

from sheepgroup.client.store import StoreClient
from sheepgroup.errors import SheepgroupError
from sheepgroup.rpc.admin_pb2 import HEALTH_DEGRADED, HEALTH_OK
from sheepgroup.rpc.group_pb2 import StorageReport
from sheepgroup.testing.cluster import wait_until
from tests.functional.store.disks import contents, put_all, read_all

pytestmark = pytest.mark.drivers("knet", "zookeeper")


def write(cluster, name, count=30):
    """So many objects that every node is the primary of some."""
    with closing(StoreClient(cluster[0].address, cluster.credentials(), timeout=60)) as store:
        return put_all(store, {f"{name}/{n}": contents(f"{name}{n}") for n in range(count)})


def wait_aside(cluster, number, asked=0):
    """Gives the text of the trouble, once the others run without the node and blame nobody else."""

    def named():
        health = cluster.client(asked).health()
        return health.health == HEALTH_DEGRADED and health.troubles[0].code == "set-aside" and health.troubles

    troubles = wait_until(named, "a node to be set aside")
    assert {each.node for each in troubles} - {""} == {f"n{number}"}
    cluster.wait_info(number, lambda info: info.status == "waiting" and "set aside" in info.reason)
    return troubles[0].text


def departed(cluster):
    history = cluster.history(0)
    return [each.name for record in history for each in record.changes if each.kind != "joined"]


def test_a_node_with_slow_syncs_is_set_aside_and_returns_once_it_is_well(cluster, slow):
    slow[2].touch()
    objects = write(cluster, "first")
    assert "stalls again and again" in wait_aside(cluster, 2)
    term = cluster.info(0).term
    objects |= write(cluster, "without it")
    assert cluster.info(0).term == term and "set aside" in cluster.run("epoch", "list").stdout

    slow[2].unlink()
    assert cluster.wait_running().client().wait_recovered().health == HEALTH_OK
    assert departed(cluster) in (["n2"], ["n2", "n2"]) and read_all(cluster.objects(2)) == objects


def test_when_all_disks_are_slow_nobody_is_set_aside(cluster, slow):
    term = cluster.info().term
    for switch in slow:
        switch.touch()
    for name in ("first", "second"):
        write(cluster, name, count=1)
    for number in range(3):
        cluster.wait_log(number, "is not set aside")
    for switch in slow:
        switch.unlink()
    wait_until(lambda: cluster.client().health().health == HEALTH_OK, "the disks to count as well")
    assert cluster.wait_running().info().term == term


def test_a_node_whose_storage_port_nobody_reaches_is_kept_aside_until_it_opens(machines):
    network, cluster = machines
    network[2].rule("tcp dport 7100 drop")
    objects = write(cluster, "first")
    assert f"{network[2].address}:7100 is cut off from" in wait_aside(cluster, 2)

    term = cluster.info(0).term
    wait_until(lambda: "n2 stays aside: a storage port" in cluster.logs(), "its return to be refused")
    assert cluster.info(0).term == term
    network.heal()
    assert cluster.wait_running().client().wait_recovered().health == HEALTH_OK
    assert departed(cluster) == ["n2"] and read_all(cluster.objects(2)) == objects


def test_of_two_storage_nodes_that_are_cut_apart_one_is_set_aside(machines):
    network, cluster = machines
    network[1].rule(f"{network.sent_by([2])} tcp dport 7100 drop")
    objects = write(cluster, "first")
    assert "cut off from n2" in wait_aside(cluster, 1)
    assert {each["name"]: each["state"] for each in cluster.json("node", "list")}["n1"] == "set-aside"
    assert departed(cluster) == ["n1"] and read_all(cluster.objects(0)) == objects

    # It has kept its vote, and is called back since the data needs it.
    cluster.kill(2).wait_running()


@pytest.mark.cluster(store=False)
def test_a_node_whose_storage_fails_at_every_start_backs_off_and_says_so_once(cluster):
    cluster[1].args = ["--attach"]
    cluster.start(0).format().launch(1)
    wait_until(lambda: cluster.info(1))
    for _ in range(60):
        with suppress(SheepgroupError), cluster.client(1).attach() as attachment:
            attachment.fail("the disk is on fire")
            attachment.ended()
    reason = cluster.info(1).reason
    assert "failed 60 times" in reason and "the disk is on fire" in reason
    log = cluster[1].log()
    assert log.count("backs off") == 1 and len(log.splitlines()) < 30 and cluster.info(0).term < 8

    with cluster.client(1).attach():
        cluster.wait_running()


@pytest.mark.drivers("local")
@pytest.mark.cluster(store=False)
def test_a_storage_node_that_makes_no_data_reports_and_hangs_gets_one_timeout(cluster):
    works = threading.Event()
    works.set()

    def report():
        works.wait()
        return StorageReport()

    with ExitStack() as stack:
        for number in range(2):
            cluster[number].args = ["--attach"]
            cluster.launch(number)
        for number in range(2):
            wait_until(lambda number=number: cluster.info(number))
            stack.enter_context(cluster.client(number).attach(report=report if number else StorageReport))
        stack.callback(works.set)
        cluster.settle().format()
        works.clear()
        cluster.wait_log(1, "its storage node was silent")
        assert "its storage node was silent for 3.0 s" in cluster[1].log()


@pytest.mark.drivers("local")
def test_a_node_that_is_aside_explains_itself_and_can_be_removed(cluster, slow):
    slow[2].touch()
    wait_aside(cluster, 2)
    assert "set aside" in cluster.run("cluster", "info", node=2, status=None).stdout
    for command in ("format", "recover"):
        cluster.run("cluster", command, node=2, status=1)
    slow[2].unlink()
    cluster.run("node", "remove", "n2", "--force")
    assert cluster.wait_exit(2) == 0 and not cluster.wait_running().info().reply.last.set_aside
