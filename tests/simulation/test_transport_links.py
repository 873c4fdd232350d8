"""The MTU, failover and congestion, in virtual time, where a bound on a delay is exact."""

import itertools
from functools import partial
from math import inf

import msgspec
import pytest

from sheepgroup_drivers.knet.transport import wire
from sheepgroup_drivers.knet.transport.events import PeerUp, Reset
from simulators.network import DatagramNetwork, Path
from simulators.world import World
from tests.simulation.transport_rig import Talker, longest_stall_s, pair

JUMBO = partial(Path, mtu=9000)


@pytest.fixture
def world():
    return World(1)


def count_datagrams(network):
    sizes = []
    network.taps.append(lambda source, destination, datagram: sizes.append(len(datagram)))
    return sizes


@pytest.mark.parametrize("limit", [576, 600, 1499, 1500, 8999, 40_000, 65_535])
@pytest.mark.parametrize("filters_trains", [False, True])
def test_the_first_large_message_passes_a_black_hole_without_a_resend(world, limit, filters_trains):
    network = DatagramNetwork(world, partial(Path, mtu=limit, filters_trains=filters_trains))
    data = []
    network.taps.append(lambda source, _, datagram: datagram[0] == wire.DATA and data.append(datagram))
    a, b = Talker(network, 0), Talker(network, 1)
    a.connect(b.id, b.addresses)
    a.say(b, 1 << 20)
    assert world.run(0.02, lambda: b.has_all_from(a))
    assert sum(len(datagram) - wire.OVERHEAD_BYTES for datagram in data) < (1 << 20) + 100
    world.run(0.2)
    assert a.link(b).mtu == b.link(a).mtu_in == min(limit, 65_520)


@pytest.mark.parametrize("limit", [600, 1500, 8990])
@pytest.mark.parametrize("filters_trains", [False, True])
def test_a_black_hole_under_traffic_costs_a_short_stall_and_heals(world, limit, filters_trains):
    network, a, b = pair(world, JUMBO)
    longest_stall_s(world, a, b, 0.2)
    network.both_ways(a.hosts[0], b.hosts[0], mtu=limit, filters_trains=filters_trains)
    assert longest_stall_s(world, a, b, 0.5) < 0.1
    link = a.link(b)
    assert (link.up, link.mtu, link.last_error) == (
        True,
        limit,
        f"Packets above {limit} bytes stopped passing",
    )
    network.both_ways(a.hosts[0], b.hosts[0], mtu=9000)
    assert world.run(2, lambda: a.link(b).mtu == 9000)


def test_a_filter_that_begins_to_drop_only_trains_costs_a_short_stall(world):
    network, a, b = pair(world)
    longest_stall_s(world, a, b, 0.2)
    network.both_ways(a.hosts[0], b.hosts[0], filters_trains=True)
    assert longest_stall_s(world, a, b, 0.1) < 0.1
    assert longest_stall_s(world, a, b, 3) < 0.02


def test_an_idle_link_shows_the_limit_of_each_direction(world):
    network, a, b = pair(world, JUMBO)
    network.paths[a.hosts[0], b.hosts[0]].mtu = 1400
    network.paths[b.hosts[0], a.hosts[0]].mtu = 4321
    world.run(2)
    assert (a.link(b).mtu, a.link(b).mtu_in) == (b.link(a).mtu_in, b.link(a).mtu) == (1400, 4321)


def test_loss_is_measured_and_is_not_taken_for_a_black_hole(world):
    network, a, b = pair(world, partial(Path, mtu=9000, delay_s=0.005))
    network.paths[a.hosts[0], b.hosts[0]].loss = 0.2
    for _ in range(20):
        longest_stall_s(world, a, b, 0.5)
        assert a.link(b).mtu == 9000
    assert 0.1 < a.link(b).loss < 0.3
    assert a.link(b).latency_s == pytest.approx(0.01)


def test_a_fixed_mtu_is_kept_changed_and_removed(world):
    network, a, b = pair(world, JUMBO, mtu=1400)
    sizes = count_datagrams(network)
    longest_stall_s(world, a, b, 2)
    assert a.link(b).mtu == max(sizes) + 28 == 1400
    for setting, expected in [(4000, 4000), (700, 700), (0, 9000)]:
        a.reconfigure(msgspec.structs.replace(a.options, mtu=setting))
        world.run(0.1)
        assert (a.link(b).mtu, b.link(a).mtu_in, a.link(b).last_error) == (expected, expected, "")


def test_a_fixed_mtu_that_the_path_cannot_carry_is_named_and_stops_nothing(world):
    _, a, b = pair(world)
    a.reconfigure(msgspec.structs.replace(a.options, mtu=9000))
    assert longest_stall_s(world, a, b, 0.5) < 0.02
    assert a.link(b).mtu == 1500
    assert a.link(b).last_error == "knet.mtu is 9000, but packets above 1500 bytes do not pass"


@pytest.mark.parametrize("phase_s", [0, 0.03, 0.06])
@pytest.mark.parametrize("direction", ["there", "back", "both"])
def test_traffic_leaves_a_failed_link_quickly_and_returns_once_it_has_stayed_up(world, phase_s, direction):
    network, a, b = pair(world, JUMBO, priorities=(0, 5))
    network.both_ways(a.hosts[0], b.hosts[0], mtu=1400)
    longest_stall_s(world, a, b, 2 + phase_s)
    assert a.link(b, 1).active
    network.paths[a.hosts[1], b.hosts[1]].cut = direction != "back"
    network.paths[b.hosts[1], a.hosts[1]].cut = direction != "there"
    assert longest_stall_s(world, a, b, 1) < 0.25
    assert longest_stall_s(world, b, a, 0.1) < 0.02
    assert [(link.up, link.active, link.mtu) for link in a.links()] == [
        (True, True, 1400),
        (False, False, 576),
    ]

    network.both_ways(a.hosts[1], b.hosts[1], cut=False)
    assert longest_stall_s(world, a, b, 2.5) < 0.02
    assert a.link(b, 1).up and not a.link(b, 1).active
    assert longest_stall_s(world, a, b, 1.5) < 0.02
    assert a.link(b, 1).active


def test_datagrams_alone_move_to_the_last_of_eight_links(world):
    network, a, b = pair(world, priorities=(0,) * 8)
    for beat in range(20):
        if beat == 10:
            for hosts in list(zip(a.hosts, b.hosts, strict=True))[:7]:
                network.both_ways(*hosts, cut=True)
        a.send_datagram(b.id, bytes([beat]))
        world.run(0.1)
    assert len(b.datagrams[a.id]) >= 16
    assert [link.link for link in a.links() if link.up] == [7]


def test_a_reload_of_priorities_moves_the_traffic(world):
    _, a, b = pair(world, priorities=(0, 0))
    links = (a.options.links[0], msgspec.structs.replace(a.options.links[1], priority=1))
    a.reconfigure(msgspec.structs.replace(a.options, links=links))
    assert world.run(0.01, lambda: a.link(b, 1).active)


def test_peers_meet_while_their_first_link_is_down(world):
    network = DatagramNetwork(world)
    a, b = Talker(network, 0, (0, 0)), Talker(network, 1, (0, 0, 0))
    network.both_ways(a.hosts[0], b.hosts[0], cut=True)
    a.contact(b.addresses[1])
    assert longest_stall_s(world, a, b, 0.1) < 0.05
    assert [link.up for link in b.links()] == [False, True]


def test_an_hour_of_outage_loses_nothing_and_costs_little(world):
    network, a, b = pair(world)
    network.both_ways(a.hosts[0], b.hosts[0], cut=True)
    for _ in range(10):
        a.say(b, 1 << 20)
    began = world.now
    world.run(1)
    sizes = count_datagrams(network)
    world.run(3600)
    assert len(sizes) < 3600 * 15 and sum(sizes) < 3600 * 4000
    assert not a.link(b).up and a.stalled_since(b.id) == began
    network.both_ways(a.hosts[0], b.hosts[0], cut=False)
    assert world.run(0.5, lambda: b.has_all_from(a))
    assert [type(event) for event in a.events + b.events] == [PeerUp, PeerUp]
    assert world.run(0.6, lambda: a.link(b).up) and a.link(b).loss < 0.1
    assert world.run(0.01, lambda: a.stalled_since(b.id) == inf)


def test_a_backlog_past_the_limit_resets_the_stream_on_both_sides(world):
    _, a, b = pair(world)
    for _ in range(wire.MAX_BACKLOG_BYTES // wire.MAX_MESSAGE_BYTES):
        a.say(b, wire.MAX_MESSAGE_BYTES)
    assert a.backlog(b.id) < 100
    world.run(0.1)
    assert [type(event) for event in a.events + b.events] == [PeerUp, Reset, PeerUp] * 2
    assert longest_stall_s(world, a, b, 0.01, [wire.MAX_MESSAGE_BYTES]) < 0.1


def test_small_messages_share_packets(world):
    network, a, b = pair(world)
    sizes = count_datagrams(network)
    for _ in range(1000):
        a.say(b, 100)
    assert world.run(0.01, lambda: b.has_all_from(a))
    assert sum(sizes) < 1000 * 110 + wire.MAX_MTU and len(sizes) < 150


@pytest.mark.parametrize("queue_s", [0.01, 10])
def test_a_slow_path_is_filled_and_datagrams_do_not_wait_for_the_backlog(world, queue_s):
    _, a, b = pair(world, partial(Path, bytes_per_s=2e6, queue_s=queue_s, delay_s=0.005))
    began, sent_at = world.now, {}
    for _ in range(8):
        a.say(b, 1 << 20)
    while not world.run(0.05, lambda: b.has_all_from(a)):
        beat = len(sent_at).to_bytes(4)
        sent_at[beat] = world.now
        a.send_datagram(b.id, beat)
    assert (8 << 20) / (world.now - began) > 0.75 * 2e6
    assert len(b.datagrams[a.id]) > 0.9 * len(sent_at)
    assert max(arrived - sent_at[beat] for beat, arrived in b.datagrams[a.id].items()) < 0.15


def test_a_path_that_becomes_longer_is_still_filled(world):
    network, a, b = pair(world, JUMBO)
    longest_stall_s(world, a, b, 0.1)
    network.both_ways(a.hosts[0], b.hosts[0], delay_s=0.05)
    longest_stall_s(world, a, b, 10, [1 << 20])
    assert longest_stall_s(world, a, b, 0.1, [1 << 20]) < 0.7


@pytest.mark.parametrize("size", [12, 32])
def test_the_idle_cost_of_a_node_does_not_grow_with_the_cluster(world, size):
    network = DatagramNetwork(world)
    nodes = [Talker(network, number) for number in range(size)]
    for one, other in itertools.combinations(nodes, 2):
        one.contact(other.addresses[0])
    world.run(1)
    assert [link.mtu for node in nodes for link in node.links() if link.up] == [1500] * size * (size - 1)
    sizes = count_datagrams(network)
    world.run(20)
    assert len(sizes) < size * 20 * 30


def test_a_peer_that_pauses_briefly_costs_no_link(world):
    network, a, b = pair(world, priorities=(0, 0))
    longest_stall_s(world, a, b, 0.5)
    for hosts in zip(a.hosts, b.hosts, strict=True):
        network.paths[hosts].busy_until = world.now + 1
    assert 1 <= longest_stall_s(world, a, b, 3) < 1.1
    assert a.logged == b.logged == []


def test_a_lost_resend_waits_for_no_delayed_acknowledgement(world):
    network, a, b = pair(world, partial(Path, delay_s=0.0001))
    longest_stall_s(world, a, b, 1, [8 << 10])
    path, lost = network.paths[a.hosts[0], b.hosts[0]], []

    def lose_the_first_packet_twice(source, destination, datagram):
        kind, *_, offset = wire.HEADER.unpack_from(datagram)
        path.cut = kind == wire.DATA and lost in ([], [offset])
        if path.cut:
            lost.append(offset)

    network.taps.append(lose_the_first_packet_twice)
    a.say(b, 100)
    a.flush()
    assert longest_stall_s(world, a, b, 0.001, [100]) < wire.ACK_DELAY_S
    assert len(lost) == 2


def test_datagrams_do_not_wait_for_a_failover_between_far_links(world):
    network, a, b = pair(world, partial(Path, delay_s=0.08), priorities=(0, 0))
    for beat in range(80):
        if beat == 50:
            network.both_ways(a.hosts[0], b.hosts[0], cut=True)
        a.send_datagram(b.id, bytes([beat]))
        world.run(0.075)
    arrivals = sorted(b.datagrams[a.id].values())
    assert max(later - earlier for earlier, later in itertools.pairwise(arrivals)) < 0.7
    assert a.link(b, 1).active
