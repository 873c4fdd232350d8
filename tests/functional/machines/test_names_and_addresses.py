"""Nodes on machines of their own, with the names, addresses and firewalls that people have."""

import socket
import sys

import pytest

from sheepgroup.testing.cluster import wait_until
from tests.functional.checks import exits_with, one_sentence
from tests.functional.machines.machine import (
    ServiceManager,
    give_names,
    hosts_of,
    listen_on,
    stores_and_reads,
    troubles,
)


def published(cluster):
    return {each.name: (each.address, each.store_address) for each in cluster.info().reply.last.members}


def test_nodes_behind_nat_publish_only_the_advertised_address(machines):
    network, cluster = machines(2)
    for host in network.hosts:
        private = f"10.1.{host.number}.2"
        host.ip(f"address add {private}/32 dev eth0")
        inward = f"ip daddr {host.address} dnat to {private}"
        host.nft(
            "table ip nat {",
            f"chain in {{ type nat hook prerouting priority -100; {inward}; }}",
            f"chain own {{ type nat hook output priority -100; {inward}; }}",
            f"chain out {{ type nat hook postrouting priority 100; oifname eth0 snat to {host.address}; }}",
            "}",
        )
        listen_on(cluster[host.number], private, "--advertise", host.address)
    cluster.start(0, 1).format(copies=2)
    assert published(cluster) == {
        f"n{host.number}": (f"{host.address}:7000", f"{host.address}:7100") for host in network.hosts
    }
    cluster.objects().put("key", b"value")
    assert cluster.objects(1).get("key") == b"value"


def test_the_documented_ports_are_enough_and_a_closed_one_is_named(machines):
    network, cluster = machines(2)
    for host in network.hosts:
        host.rule("tcp flags syn / syn,ack tcp dport != { 7000, 7100 } drop")
        host.rule("udp dport != 7000 drop")
    cluster.start(0, 1).format(copies=2)
    assert stores_and_reads(cluster, 0, 1)
    network[1].rule("tcp dport 7100 drop")
    text = wait_until(lambda: troubles(cluster).get("storage-unreachable"), "the closed port to be named")
    assert f"{network[1].address}:7100" in text


def test_a_closed_port_of_the_daemon_is_named(machines):
    network, cluster = machines(2, store=False)
    cluster.start(0, 1).format().shutdown()
    network[1].rule("udp dport 7000 drop")
    cluster.launch(0, 1)
    wait_until(lambda: cluster[1].address in cluster.info(0).reason, "the UDP port to be named")
    network[1].heal()
    cluster.wait_running()
    network[1].rule("tcp dport 7000 reject with tcp reset")
    said = cluster.run("cluster", "info", "--node", cluster[1].address, status=1)
    assert cluster[1].address in one_sentence(said)


def test_a_name_that_the_hosts_file_maps_to_loopback_is_explained(machines):
    network, cluster = machines(2, store=False)
    give_names(cluster, 0, f"127.0.0.1 localhost\n127.0.1.1 m0.example m0\n{network[1].address} m1\n")
    listen_on(cluster[0], "m0")
    line = "line 2 of /etc/hosts maps m0 to 127.0.1.1"
    cluster.launch(0).wait_log(0, f"No other machine can reach m0:7000, because {line}")
    cluster.wait_log(0, "cannot reach its peers")
    shown = cluster.run("cluster", "info", "--node", "m0:7000", status=None).stdout
    assert line in " ".join(shown.split())


def test_a_wildcard_works_though_the_hosts_file_maps_the_name_to_loopback(machines):
    network, cluster = machines(2)
    for number in (0, 1):
        give_names(cluster, number, hosts_of(network).replace(f"{network[number].address} ", "127.0.1.1 "))
        listen_on(cluster[number], "0.0.0.0")
    cluster.start(0, 1).format(copies=2)
    assert published(cluster)["n1"] == ("m1:7000", "m1:7100")
    assert stores_and_reads(cluster, 0, 1)


@pytest.mark.parametrize("host", ["m0", "0.0.0.0"])
def test_waits_for_its_name_and_then_for_its_address(machines, host):
    network, cluster = machines(1, store=False)
    hosts = give_names(cluster, 0)
    listen_on(cluster[0], host, "--metrics", f"{network[0].address}:9000")
    network[0].remove_address()
    with ServiceManager(cluster[0]) as systemd:
        cluster.launch(0).wait_log(0, "The name m0 does not resolve")
        assert "EXTEND_TIMEOUT_USEC=" in systemd.wait_for("STATUS=starting: The name m0 does not resolve")
        hosts.write_text(hosts_of(network))
        lacking = f"No interface of this machine has the address {network[0].address}"
        cluster.wait_log(0, lacking)
        systemd.wait_for(lacking)
        assert "READY=1" not in systemd.heard
        network[0].add_address()
        systemd.wait_for("READY=1")
    cluster.settle().format()
    assert cluster[0].log().count(lacking) == 1


def test_a_node_that_waits_for_its_storage_address_stops_when_told(machines):
    _, cluster = machines(1)
    cluster[0].args = ["--store-listen", "10.1.0.2:7100"]
    cluster.launch(0).wait_log(0, "the address 10.1.0.2. If it is wrong, set --store-listen.").stop(0)


def test_addresses_that_can_never_work_leave_no_directory_behind(machines):
    _, cluster = machines(1)
    listen_on(cluster[0], "0.0.0.0", "--advertise", "fd00::1")
    assert "answers only on IPv4" in exits_with(cluster, 0, 2)
    assert not cluster[0].dir.exists()


def test_every_part_asks_the_systems_resolver(machines):
    network, cluster = machines(2)
    for number in (0, 1):
        # Only c-ares heeds this line, and then lacks names that the system has, as with mDNS or LDAP.
        give_names(cluster, number, hosts_of(network), resolv="lookup bind\n", nsswitch="")
        listen_on(cluster[number], f"m{number}")
    cluster.start(0, 1).format(copies=2)
    assert stores_and_reads(cluster, 0, 1)
    cluster.run("cluster", "info", "--node", "m1:7000")
    said = one_sentence(cluster.run("cluster", "info", "--node", "m9:7000", status=1))
    assert "the name m9 does not resolve" in said


LATE_NAME = """
from sheepgroup import errors
from sheepgroup.client import Client
from sheepgroup.testing.cluster import wait_until

with Client("m0:7000") as client:
    try:
        client.info()
    except errors.Unavailable as error:
        print(error, flush=True)
    print(wait_until(client.info).node.name)
"""


def test_a_client_finds_a_name_that_comes_late(machines):
    network, cluster = machines(1, store=False)
    hosts = give_names(cluster, 0)
    client = cluster.start(0).spawn("-c", LATE_NAME, program=[sys.executable])
    assert "the name m0 does not resolve" in client.stdout.readline()
    hosts.write_text(hosts_of(network))
    assert client.communicate() == ("n0\n", "")


@pytest.mark.parametrize(("wildcard", "on_ipv6"), [("0.0.0.0", False), ("[::]", True)])
def test_only_the_ipv6_wildcard_answers_on_ipv6(machines, wildcard, on_ipv6):
    network, cluster = machines(1)
    listen_on(cluster[0], wildcard, "--advertise", network[0].address)
    cluster.start(0)
    for port in (7000, 7100):
        socket.create_connection((network[0].address, port)).close()
        assert bool(network[0].run("ss", "-Hltn6", f"sport = :{port}")) == on_ipv6


def test_machines_without_ipv4(machines):
    network, cluster = machines(2, ipv6=True)
    for host in network.hosts:
        host.ip("address delete 127.0.0.1/8 dev lo")
        give_names(cluster, host.number, hosts_of(network))
    listen_on(cluster[1], "0.0.0.0")
    cluster.launch(1).wait_log(1, "m1 has no IPv4 address; to answer on IPv6, give --listen [::]:7000").stop(
        1
    )
    listen_on(cluster[1], "[::]")
    cluster.start(0, 1).format(copies=2)
    assert stores_and_reads(cluster, 0, 1)


def test_the_store_may_have_an_interface_of_its_own(machines):
    network, cluster = machines(2, links=2)
    for host in network.hosts:
        storage = f"{host.addresses[1]}:7100"
        listen_on(cluster[host.number], "0.0.0.0", "--advertise", host.address, "--store-listen", storage)
        host.rule("tcp dport 7100 drop", link=0)
    cluster.start(0, 1).format(copies=2)
    assert stores_and_reads(cluster, 0, 1)


def test_an_address_that_goes_and_returns_is_logged(machines):
    network, cluster = machines(1, store=False)
    cluster.start(0).format()
    network[0].remove_address()
    cluster.wait_log(0, f"has lost the address {network[0].address}")
    network[0].add_address()
    cluster.wait_log(0, f"has the address {network[0].address} again").wait_running()


@pytest.mark.parametrize("host", ["m2", "0.0.0.0"])
def test_a_node_follows_its_name_to_another_address(machines, host):
    network, cluster = machines(3)
    files = [give_names(cluster, number, hosts_of(network)) for number in range(3)]
    listen_on(cluster[2], host)
    cluster.start(0, 1, 2).format(copies=3)
    assert stores_and_reads(cluster)
    old, new = network[2].address, network.address(9, 0)
    network[2].remove_address()
    network[2].ip(network.address_command(9, 0, "eth0"))
    for file in files:
        file.write_text(hosts_of(network).replace(f"{old} ", f"{new} "))
    if host == "m2":
        assert cluster.wait_exit(2) == 1
        assert f"its name m2 has moved from {old} to {new}; start it again" in cluster[2].log()
    cluster[2].host = new
    if host == "m2":
        cluster.start(2)
    # On a wildcard the node is dropped for its silence, and joins again from the new address.
    wait_until(lambda: cluster.info(0).term > 1, "a new term")
    cluster.run("cluster", "wait", "--recovered")
    cluster.run("cluster", "wait", node=2)
    assert stores_and_reads(cluster, 2, 0)
