"""Two transports in network namespaces, with 8 KiB and 128 KiB messages flowing both ways throughout."""

import json
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from sheepgroup.testing import needs
from sheepgroup.testing.cluster_host import wait_until
from sheepgroup.testing.network import Network
from sheepgroup_drivers.knet.transport.address import format_address

DEFAULT_TIMEOUT_S = 3


class End:
    def __init__(self, host, resources):
        self.host = host
        options = json.dumps({"links": [{"host": address} for address in host.addresses]})
        command = [
            sys.executable,
            "-m",
            "tests.functional.transport.talker",
            f"n{host.number}",
            host.address,
            options,
        ]
        self.process = resources.enter_context(
            subprocess.Popen(
                [*host.prefix, *command], stdin=-1, stdout=-1, text=True, cwd=Path(__file__).parents[3]
            )
        )
        resources.callback(self.process.kill)

    def ask(self, **command):
        print(json.dumps(command), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())

    def wait_link(self, number=0, **fields):
        def link():
            links = self.ask()["links"]
            return links and fields.items() <= links[number].items() and links[number]

        return wait_until(link, lambda: f"{fields} in {self.ask()}")


class Wire:
    def __init__(self, resources, **options):
        needs.namespaces()
        self.network = resources.enter_context(Network(2, **{"mtu": 9000, **options}))
        self.ends = self.a, self.b = [End(host, resources) for host in self.network.hosts]

    def start(self):
        self.b.ask(talking=True)
        self.a.ask(talking=True, contact=format_address((self.b.host.address, 7000)))
        return self.wait_flow()

    def wait_flow(self):
        """Until messages of both sizes that are sent from now on have arrived at both ends."""
        a_sent, b_sent = (end.ask()["sent"] for end in self.ends)
        wait_until(
            lambda: self.b.ask()["heard"] >= a_sent + 2 and self.a.ask()["heard"] >= b_sent + 2, "messages"
        )
        return self

    def wait_mtu(self, there, back, link=0):
        self.wait_flow()
        self.a.wait_link(link, up=True, mtu=there, mtu_in=back)
        self.b.wait_link(link, up=True, mtu=back, mtu_in=there)
        return self.wait_flow()

    def finish(self, *, outage=False):
        sent = [end.ask(talking=False)["sent"] for end in self.ends]
        wait_until(lambda: [self.b.ask()["heard"], self.a.ask()["heard"]] == sent, "the last messages")
        for state in (end.ask() for end in self.ends):
            assert (state["events"], state["faults"]) == (["PeerUp"], [])
            assert outage or state["longest_silence_s"] < DEFAULT_TIMEOUT_S


@pytest.fixture
def make_wire(capfd):
    with ExitStack() as resources:
        yield lambda **options: Wire(resources, **options)
    assert "Traceback" not in capfd.readouterr().err


@pytest.mark.parametrize(("limit", "ipv6"), [(1500, False), (600, False), (1300, True)])
def test_a_peer_that_drops_large_packets_comes_up(make_wire, limit, ipv6):
    wire = make_wire(ipv6=ipv6)
    wire.b.host.drop_above(limit)
    wire.start().wait_mtu(limit, 9000).finish()


@pytest.mark.parametrize("offload", [True, False])
def test_a_black_hole_opens_under_traffic_and_closes_again(make_wire, offload):
    wire = make_wire(offload=offload).start().wait_mtu(9000, 9000)
    wire.b.host.drop_above(1500)
    wire.wait_mtu(1500, 9000).a.wait_link(last_error="Packets above 1500 bytes stopped passing")
    wire.network.heal()
    wire.wait_mtu(9000, 9000).finish()


def test_a_local_rule_makes_large_sends_fail(make_wire):
    wire = make_wire().start().wait_mtu(9000, 9000)
    wire.a.host.drop_above(1500, hook="output")
    wire.wait_mtu(1500, 9000)
    wire.a.wait_link(last_error="Packets above 1500 bytes stopped passing: Operation not permitted")
    wire.finish()


@pytest.mark.parametrize("ipv6", [False, True])
def test_the_interfaces_mtu_is_lowered_and_raised_and_nothing_is_fragmented(make_wire, ipv6):
    wire = make_wire(ipv6=ipv6, offload=False).start().wait_mtu(9000, 9000)
    wire.a.host.set_mtu(1400)
    # An interface takes in as much more as a VLAN tag would need.
    wire.wait_mtu(1400, 1404)
    wire.a.host.set_mtu(9000)
    wire.wait_mtu(9000, 9000).finish()
    counters = wire.a.host.run("nstat", "-asz", "IpFragCreates", "Ip6FragCreates").splitlines()[1:]
    assert [line.split()[1] for line in counters] == ["0", "0"]


def test_each_direction_has_its_own_limit(make_wire):
    wire = make_wire()
    wire.a.host.drop_above(4000)
    wire.b.host.drop_above(1111)
    wire.start().wait_mtu(1111, 4000).finish()


def test_traffic_fails_over_to_a_link_with_a_smaller_limit_and_comes_back(make_wire):
    wire = make_wire(links=2)
    wire.b.host.drop_above(1400, link=1)
    wire.start().wait_mtu(9000, 9000).wait_mtu(1400, 9000, link=1).a.wait_link(0, active=True)
    wire.network.partition([0], [1], link=0)
    wire.wait_flow().a.wait_link(1, active=True, mtu=1400)
    wire.a.wait_link(0, up=False, last_error="Pings were not answered")
    wire.network.heal()
    wire.a.wait_link(0, active=True, mtu=9000)
    wire.wait_flow().finish()


@pytest.mark.parametrize("links", [1, 2])
@pytest.mark.parametrize("fault", ["down", "no address"])
def test_an_interface_fails_and_comes_back_and_the_process_idles_meanwhile(make_wire, fault, links):
    wire = make_wire(links=links).start().wait_mtu(9000, 9000)
    host, before = wire.a.host, [end.ask() for end in wire.ends]
    host.set_up(False) if fault == "down" else host.remove_address()
    wire.b.wait_link(up=False)
    wire.a.wait_link(up=False)
    assert "Network is unreachable" in wire.a.wait_link()["last_error"]
    if links > 1:
        wire.wait_flow()
    else:
        for then, now in zip(before, (end.ask() for end in wire.ends), strict=True):
            assert now["cpu_s"] - then["cpu_s"] < 0.1 * (now["clock_s"] - then["clock_s"])
    host.set_up(True) if fault == "down" else host.add_address()
    wire.wait_mtu(9000, 9000).finish(outage=links == 1)


def test_a_second_link_may_lack_its_address_at_the_start():
    needs.namespaces()
    with ExitStack() as resources:
        network = resources.enter_context(Network(2, links=2))
        network[0].remove_address(1)
        a, b = (End(host, resources) for host in network.hosts)
        b.ask(contact=f"{a.host.address}:7000")
        a.wait_link(1, up=False, last_error="Sending failed: Network is unreachable")
        network[0].add_address(1)
        a.wait_link(1, up=True, mtu=1500)


def test_messages_pass_loss_and_delay(make_wire):
    wire = make_wire(mtu=1500, offload=False)
    wire.a.host.delay(0.02)
    wire.start().b.host.lose(0.1)
    wire.wait_flow().wait_flow()
    assert wire.a.wait_link(up=True)["latency_s"] >= 0.02
    wire.network.heal()
    wire.finish()


def test_an_mtu_above_every_interfaces_is_refused_and_the_old_one_stays(make_wire):
    wire = make_wire(mtu=1500).start()
    assert wire.a.ask(options={"mtu": 1200})["refusal"] == ""
    refusal = wire.a.ask(options={"mtu": 1501})["refusal"]
    assert refusal == "knet.mtu cannot be 1501: no interface here has an MTU above 1500."
    wire.wait_mtu(1200, 1500).finish()
