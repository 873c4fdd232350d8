"""With `serve --attach`, a node is a member only while someone else's storage node is there and well."""

import threading

import pytest

from sheepgroup.errors import SheepgroupError, WrongState
from sheepgroup.rpc.group_pb2 import StorageReport
from sheepgroup.testing.cluster import wait_until
from sheepgroup.testing.cluster_host import is_alive, kill_all

pytestmark = [pytest.mark.drivers("local"), pytest.mark.cluster(store=False, timeout_s=2)]


@pytest.fixture
def client(cluster):
    """A client of n1, which waits for its storage node beside a running n0."""
    cluster[1].args = ["--attach"]
    cluster.start(0).format().launch(1)
    wait_until(lambda: cluster.info(1))
    return cluster.client(1)


def test_a_node_is_a_member_only_while_a_storage_node_is_attached(cluster, client):
    info = cluster.info(1)
    assert (info.status, cluster.info(0).present) == ("waiting", ["n0"])
    assert "storage node" in info.reason

    for address in ("127.0.0.1:9001", "127.0.0.1:9002"):
        with client.attach(address) as attachment:
            members = cluster.wait_running().info(0).reply.last.members
            assert [node.store_address for node in members if node.id == attachment.node_id] == [address]
            with pytest.raises(WrongState, match="attached"), client.attach("127.0.0.1:9003"):
                pass
        cluster.wait_running(0).wait_status("waiting", 1)


def test_a_storage_node_that_fails_takes_its_node_out_with_the_reason(cluster, client):
    with client.attach() as attachment:
        cluster.wait_running()
        attachment.fail("the disk is on fire")
        assert "the disk is on fire" in cluster.wait_running(0).info(0).reply.last.cause


def test_a_report_that_raises_ends_the_attachment_with_its_cause(cluster, client):
    disk_works = threading.Event()
    disk_works.set()

    def report():
        if not disk_works.is_set():
            raise OSError("the disk is on fire")
        return StorageReport()

    with client.attach(report=report) as attachment:
        cluster.wait_running()
        disk_works.clear()
        with pytest.raises(SheepgroupError, match="the disk is on fire"):
            attachment.ended()
    assert "the disk is on fire" in cluster.wait_running(0).info(0).reply.last.cause


def test_a_storage_node_whose_disk_hangs_takes_its_node_out(cluster, client):
    disk_works = threading.Event()
    disk_works.set()
    with client.attach(report=lambda: disk_works.wait() and StorageReport()):
        cluster.wait_running()
        disk_works.clear()
        try:
            assert "storage node" in cluster.wait_running(0).info(0).reply.last.cause
        finally:
            disk_works.set()


def test_a_storage_node_is_told_when_its_daemon_stops(cluster, client):
    with client.attach() as attachment:
        cluster.wait_running()[1].process.terminate()
        attachment.ended()
    assert cluster.wait_exit(1) == 0
    assert [change.kind for change in cluster.wait_running().history()[-1].changes] == ["goodbye"]


@pytest.mark.cluster(store=True)
@pytest.mark.parametrize("victim", [0, 1], ids=["daemon", "store"])
def test_the_built_in_storage_node_and_its_daemon_die_together(cluster, victim):
    pids = cluster.start(0, 1).format().pids(1)
    kill_all([pids[victim]])
    assert cluster.wait_exit(1) != 0
    wait_until(lambda: not any(map(is_alive, pids)))
    assert cluster.wait_running().start(1).info().members == ["n0", "n1"]
