"""Concurrent clients under faults, on every driver. Their history must be linearizable."""

import socket

import pytest

from sheepgroup.errors import Unavailable
from sheepgroup.testing import needs
from sheepgroup.testing.network import Network
from sheepgroup.testing.store_load import Load
from sheepgroup.testing.zookeeper import ZooKeeperServer

TIMEOUT_S = 2


def load_on(cluster):
    return Load([node.address for node in cluster.nodes.values()], cluster.credentials())


def finish(cluster, load, store):
    load.check()
    outcomes = {(each.kind, each.outcome) for each in load.history}
    assert outcomes >= {("get", "ok"), ("put", "ok"), ("put", "conflict"), ("delete", "ok")}
    result = store.check()
    assert (result.degraded, result.unavailable) == (0, 0)


@pytest.mark.cluster(timeout_s=TIMEOUT_S, config="[store]\ngrace_s = 0\ntombstone_s = 0.5")
def test_kills_pauses_and_a_power_cut(cluster, connect):
    cluster.start(0, 1, 2, 3).format(copies=3)
    with load_on(cluster) as load:
        for step in (
            lambda: None,
            lambda: cluster.kill(0),
            lambda: cluster.launch(0),
            lambda: cluster.wait_running().freeze(1).wait_running(),
            lambda: cluster.thaw(1),
            lambda: cluster.wait_running().crash().start(0, 1, 2, 3),
        ):
            step()
            load.wait_for_progress()
    finish(cluster.wait_running(), load, connect(cluster))


class ReachableZooKeeper(ZooKeeperServer):
    """Listens on this process's end of the test network."""

    def __init__(self, folder, host):
        super().__init__(folder, {"clientPortAddress": host})
        self.host, self.address = host, f"{host}:{self.port}"

    def role(self):
        with socket.socket() as probe:
            return "" if probe.connect_ex((self.host, self.port)) else "standalone"


@pytest.fixture
def network():
    needs.namespaces()
    with Network(3) as hosts:
        yield hosts


def test_a_partition(network, make_cluster, cluster_driver, request, tmp_path, connect):
    """Clients reach both sides. Shared memory cannot be cut, so `local` parts only the storage nodes."""
    options = {}
    if cluster_driver == "zookeeper":
        needs.zookeeper()
        options["zookeeper"] = server = ReachableZooKeeper(tmp_path, network.observer)
        request.addfinalizer(server.close)
        server.start()
    cluster = make_cluster(cluster_driver, timeout_s=TIMEOUT_S, **options)
    network.seat(cluster)
    cluster.start(0, 1, 2).format(copies=3)
    with load_on(cluster) as load:
        load.wait_for_progress()
        network.partition([0, 1], [2], reject=cluster_driver == "local")
        if cluster_driver == "zookeeper":
            network[2].nft(f"add rule inet faults input tcp sport {server.port} drop")
        if cluster_driver == "local":
            # A write says for whom it waits, until that node is set aside.
            with pytest.raises(Unavailable, match="storage node"):
                connect(cluster, timeout=1).put("key", b"x")
        cluster.wait_running(0, 1)
        load.wait_for_progress()
        network.heal()
        cluster.wait_running()
        load.wait_for_progress()
    finish(cluster, load, connect(cluster))
