"""What an administrator sees of the links, and how knet.mtu is changed, on whole daemons."""

import signal

import pytest

from sheepgroup.testing import needs
from sheepgroup.testing.cluster_host import wait_until
from sheepgroup.testing.network import Network

pytestmark = pytest.mark.cluster(store=False)


@pytest.fixture
def network():
    needs.namespaces()
    with Network(2, links=2, mtu=9000) as network:
        yield network


def wait_links(cluster, number, fields, expected):
    def shown():
        return [tuple(getattr(link, field) for field in fields) for link in cluster.client(number).links()]

    wait_until(lambda: shown() == expected, lambda: f"{expected}, not {shown()}")


def test_node_links_shows_each_links_state_mtu_and_last_error(network, make_cluster):
    cluster = make_cluster("knet")
    network.seat(cluster)
    for host in network.hosts:
        cluster[host.number].config = f'[[knet.links]]\nhost = "{host.addresses[1]}"\npriority = 1\n'
    network[1].drop_above(1400, link=0)
    term = cluster.start(0, 1).format().info().term
    wait_links(cluster, 0, ["active", "mtu", "mtu_in"], [(False, 1400, 9000), (True, 9000, 9000)])

    network.partition([0], [1], link=1)
    wait_links(cluster, 0, ["up", "active", "mtu"], [(True, True, 1400), (False, False, 576)])
    # Traffic moves before a ping is old enough to count as lost.
    wait_until(lambda: cluster.client(0).links()[1].loss > 0, "the lost pings to show")
    first, second = cluster.json("node", "links")
    assert first.items() >= {"peer": "n1", "link": 0, "up": True, "mtu": 1400, "mtu_in": 9000}.items()
    assert first["latency_s"] > 0 and second["loss"] > 0
    table = cluster.run("node", "links").stdout.splitlines()
    assert table[2].split()[3] == "down" and table[2].endswith("Pings were not answered")
    cluster.wait_log(0, "Link 0 to n1 takes the traffic over from link 1.")
    assert cluster.info().term == term


def test_a_reload_changes_and_removes_the_mtu_and_refuses_one_that_cannot_work(make_cluster):
    cluster = make_cluster("knet", config="[knet]\nmtu = 1400\n")
    term = cluster.start(0, 1).format().info().term

    def reload(config, mtu, logged=""):
        cluster[0].config_file.write_text(config)
        cluster[0].process.send_signal(signal.SIGHUP)
        cluster.wait_log(0, logged)
        wait_links(cluster, 0, ["mtu", "mtu_in"], [(mtu, 1400)])
        cluster.client(0).notify(bytes(128 << 10))

    wait_links(cluster, 0, ["mtu"], [(1400,)])
    reload("[knet]\nmtu = 4000\n", 4000)
    reload("[knet]\nmtu = 100\n", 4000, "100 cannot work")
    reload("", 65_520)
    assert cluster.info().term == term


def test_a_start_with_an_mtu_that_cannot_work_is_refused(make_cluster):
    cluster = make_cluster("knet", config="[knet]\nmtu = 70000\n")
    assert cluster.launch(0).wait_exit(0) == 2
    assert "knet.mtu is 0 (automatic) or from 576 to 65520" in cluster[0].log()
