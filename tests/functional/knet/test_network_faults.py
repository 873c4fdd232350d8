"""Whole clusters on a network that breaks. n0 is always the oldest member, and so the sequencer."""

import time

import pytest

from bench.membership import cpu_s
from sheepgroup.errors import Unavailable
from sheepgroup.testing import needs
from sheepgroup.testing.cluster_host import wait_until
from sheepgroup.testing.network import Network
from tests.functional.knet.traffic import Traffic

LARGE = (8 << 10, 128 << 10)
SHORT_TIMEOUT_S = 1.5


@pytest.fixture
def network():
    needs.namespaces()
    with Network(3, mtu=9000, offload=False) as network:
        yield network


@pytest.fixture
def cluster_on_network(network, make_cluster):
    cluster = make_cluster("knet", store=False)
    network.seat(cluster)
    return cluster


def run_three(cluster, timeout_s=None):
    cluster.timeout_s = timeout_s
    return cluster.start(0).format().start(1, 2)


def wait_mtu(cluster, sender, receiver, mtu):
    def shown():
        return next(link.mtu for link in cluster.client(sender).links() if link.peer == f"n{receiver}")

    wait_until(lambda: abs(shown() - mtu) <= 32, lambda: f"an MTU of {mtu}, not {shown()}")


def departures(cluster, number):
    changes = [change for record in cluster.history(number) for change in record.changes]
    return [(change.name, change.kind) for change in changes if change.kind in ("silent", "gone", "expelled")]


@pytest.mark.parametrize("limit", [1500, 600])
def test_a_node_behind_a_small_path_joins_a_jumbo_cluster(network, cluster_on_network, limit):
    network[2].drop_above(limit)
    term = cluster_on_network.start(0).format().start(1).start(2).info().term
    with Traffic(cluster_on_network, [0, 1, 2], LARGE):
        wait_mtu(cluster_on_network, 0, 2, limit)
        wait_mtu(cluster_on_network, 2, 0, 9000)
    assert cluster_on_network.info().term == term and not departures(cluster_on_network, 0)


def test_no_change_of_the_mtu_under_a_running_cluster_costs_an_epoch(network, cluster_on_network):
    term = run_three(cluster_on_network).info().term

    def each_direction_differs():
        network[2].drop_above(4000)
        network[0].drop_above(1300)

    faults = [
        (lambda: network[2].drop_above(1500), 1500, 9000),
        (lambda: network[0].drop_above(2000, hook="output"), 2000, 9000),
        (each_direction_differs, 4000, 1300),
        (lambda: network[0].set_mtu(1400), 1400, 1400),
    ]
    with Traffic(cluster_on_network, [0, 1, 2], LARGE) as traffic:
        for inject, outwards, inwards in faults:
            network.heal()
            wait_mtu(cluster_on_network, 0, 2, 9000)
            inject()
            wait_mtu(cluster_on_network, 0, 2, outwards)
            wait_mtu(cluster_on_network, 2, 0, inwards)
            traffic.flows()
    assert cluster_on_network.wait_running().info().term == term and not traffic.refused


@pytest.mark.parametrize(
    "fault", [lambda host: host.lose(0.2), lambda host: host.delay(0.05)], ids=["loss", "delay"]
)
def test_a_lossy_or_distant_node_stays_a_member(network, cluster_on_network, fault):
    term = run_three(cluster_on_network).info().term
    fault(network[1])
    until = time.monotonic() + 4
    with Traffic(cluster_on_network, [0, 1, 2], (100, 8 << 10)) as traffic:
        while time.monotonic() < until:
            traffic.flows()
    assert cluster_on_network.wait_running().info().term == term


def test_the_sequencer_is_killed_under_traffic(cluster_on_network):
    run_three(cluster_on_network, timeout_s=60)
    with Traffic(cluster_on_network, [1, 2], (100, *LARGE)) as traffic:
        cluster_on_network.kill(0).wait_running()
        traffic.flows()
    assert departures(cluster_on_network, 1) == [("n0", "gone")]


@pytest.mark.parametrize("reject", [False, True], ids=["drop", "reject"])
def test_a_node_that_is_cut_off_says_what_it_lacks_and_rejoins_when_the_link_is_back(
    network, cluster_on_network, reject
):
    run_three(cluster_on_network, SHORT_TIMEOUT_S)
    network.isolate(0, reject=reject)
    cluster_on_network.wait_running(1, 2).wait_status("isolated", 0)
    reason = cluster_on_network.info(0).reason
    assert "cannot reach n1, n2" in reason and "1 of 3 votes, and lacks 1" in reason
    with pytest.raises(Unavailable):
        cluster_on_network.client(0).notify(b"lost")
    if not reject:
        wait_until(lambda: len(cluster_on_network.client(1).links()) == 1, "the majority to forget n0")
    network.heal()
    assert [name for name, _ in departures(cluster_on_network.wait_running(), 0)] == ["n0"]


def test_a_cluster_split_three_ways_resumes_in_the_same_epoch(network, cluster_on_network):
    term = run_three(cluster_on_network, SHORT_TIMEOUT_S).info().term
    # Firewall rules are changed one by one. Freeze the nodes meanwhile, or two of them would drop the first
    # that is cut off.
    cluster_on_network.freeze(0, 1, 2)
    network.partition([0], [1], [2], reject=True)
    cluster_on_network.thaw(0, 1, 2).wait_status("isolated").freeze(0, 1, 2)
    network.heal()
    assert cluster_on_network.thaw(0, 1, 2).wait_running().info().term == term


@pytest.mark.parametrize(
    ("senders", "receivers", "lost"),
    [([1], [0], 1), ([1, 2], [0], 0)],
    ids=["one direction", "deaf sequencer"],
)
def test_a_one_way_fault_costs_one_node_once(network, cluster_on_network, senders, receivers, lost):
    run_three(cluster_on_network, SHORT_TIMEOUT_S)
    rest = [number for number in range(3) if number != lost]
    network.block(senders, receivers)
    cluster_on_network.wait_running(*rest).wait_status("isolated", lost)
    with Traffic(cluster_on_network, rest) as traffic:
        traffic.flows(20)
    network.heal()
    assert departures(cluster_on_network.wait_running(), 2) == [(f"n{lost}", "silent")]


def test_a_daemon_stays_idle_while_its_interface_is_down(network, cluster_on_network):
    run_three(cluster_on_network, SHORT_TIMEOUT_S)
    network[2].set_up(False)
    began, used_s = time.monotonic(), cpu_s(cluster_on_network[2].pid)
    cluster_on_network.wait_running(0, 1).wait_log(2, "solated")
    assert cpu_s(cluster_on_network[2].pid) - used_s < 0.15 * (time.monotonic() - began)
    network[2].set_up(True)
    cluster_on_network.wait_running()
