"""Who gets a session, who gets nothing, and what ends one."""

import copy
import random
from math import inf

import pytest

from sheepgroup_drivers.knet.transport import wire
from sheepgroup_drivers.knet.transport.events import PeerUp, Replaced, Reset, Unreachable
from sheepgroup_drivers.knet.transport.notices import MAX_NOTICES
from simulators.network import KEY, DatagramNetwork
from simulators.world import World
from tests.simulation.transport_rig import NOISE, Talker, longest_stall_s, pair

RECORDER = ("10.9.9.9", 7000)


@pytest.fixture
def world():
    return World(2)


def record(network):
    recorded = []
    network.taps.append(lambda *sent: recorded.append(sent))
    return recorded


def recorded_conversation(world):
    network = DatagramNetwork(world)
    recorded = record(network)
    a, b = Talker(network, 0), Talker(network, 1)
    a.contact(b.addresses[0])
    b.contact(a.addresses[0])
    longest_stall_s(world, a, b, 0.1)
    a.send_datagram(b.id, b"beat")
    world.run(2)
    network.taps.clear()
    return network, a, b, recorded


@pytest.mark.parametrize("since", ["nothing", "sender died", "sender forgotten", "receiver restarted"])
def test_a_replay_changes_nothing_and_is_not_answered(world, since):
    network, a, b, recorded = recorded_conversation(world)
    if since != "nothing":
        a.close()
    if since == "sender forgotten":
        b.forget(a.id)
    if since == "receiver restarted":
        b.close()
        b = Talker(network, 1)
    b.flush()
    before = (b.last_heard(a.id), b.links(), b.notices())
    replays = [datagram for _, destination, datagram in recorded if destination[0] == b.hosts[0]]
    world.now += 0.001
    for datagram in replays:
        b.core.receive(world.now, 0, RECORDER, datagram)
    assert len(replays) > 100
    assert b.core.take_events() == []
    assert (b.last_heard(a.id), b.links(), b.notices()) == before
    answered = {transmit.destination for transmit in b.core.poll(world.now)}
    assert answered == ({a.addresses[0]} if since == "receiver restarted" else set())


def test_a_packet_reflected_to_its_sender_changes_nothing(world):
    _, a, b, recorded = recorded_conversation(world)
    before = a.last_heard(b.id)
    for source, destination, datagram in recorded:
        if source[0] == a.hosts[0]:
            a.core.receive(world.now, 0, destination, datagram)
    assert (a.core.take_events(), a.core.poll(world.now), a.last_heard(b.id)) == ([], [], before)


def test_nothing_is_sent_in_the_clear_and_no_nonce_repeats(world):
    _, a, _, recorded = recorded_conversation(world)
    assert not any(
        secret in sent for *_, sent in recorded for secret in (NOISE[300:316], b"beat", b"10.0.0.")
    )
    nonces = [
        sent[19:31] if sent.startswith(wire.MAGIC) else sent[wire.NONCE]
        for source, _, sent in recorded
        if source[0] == a.hosts[0]
    ]
    assert len(set(nonces)) == len(nonces) > 100


def test_machines_cloned_with_their_memory_use_different_nonces():
    def next_packet(fresh_randomness):
        world = World(3)
        _, a, b = pair(world)
        world.random.setstate(random.Random(fresh_randomness).getstate())
        a.say(b, 100)
        return a.core.poll(world.now)[0].datagrams[0]

    assert next_packet(1) == next_packet(1)
    assert next_packet(1)[wire.NONCE] != next_packet(2)[wire.NONCE]


def test_a_peer_with_another_key_gets_no_answer_and_one_log_line_a_minute(world):
    network = DatagramNetwork(world)
    recorded = record(network)
    member, stranger = Talker(network, 0), Talker(network, 1, keys=(b"another",))
    stranger.contact(member.addresses[0])
    world.run(150)
    assert {source[0] for source, _, _ in recorded} == {stranger.hosts[0]}
    assert member.events == []
    assert member.logged == [*member.notices()] * 3
    assert "The peer at 10.0.0.2:7000 has another cluster key" in member.logged[0]
    stranger.close()
    world.run(20)
    assert member.notices() == ()


def test_senders_without_the_key_can_neither_flood_the_log_nor_crowd_other_troubles_out(world):
    member = Talker(DatagramNetwork(world), 0)
    for port in range(1, 1000):
        member.core.receive(0, 0, (RECORDER[0], port), wire.MAGIC + bytes([port % 2]) + bytes(60))
    member.flush()
    assert len(member.logged) == MAX_NOTICES
    assert "speaks version 0" in member.logged[1]
    member.core.notices.warn(0, "A name cannot be resolved.")
    assert "A name cannot be resolved." in member.notices()


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [((KEY,), (KEY, b"new")), ((KEY, b"new"), (b"new", KEY)), ((b"new", KEY), (b"new",))],
)
def test_peers_talk_at_every_step_of_a_key_rotation(world, ours, theirs):
    network = DatagramNetwork(world)
    a, b = Talker(network, 0, keys=ours), Talker(network, 1, keys=theirs)
    a.contact(b.addresses[0])
    assert longest_stall_s(world, a, b, 0.01) < 0.01
    assert longest_stall_s(world, b, a, 0.01) < 0.01


def test_a_killed_peer_is_reported_unreachable_and_its_successor_is_a_new_peer(world):
    network, a, b = pair(world)
    b.close()
    a.send_datagram(b.id, b"")
    assert world.run(0.002, lambda: a.events[-1] == Unreachable(b.id))
    successor = Talker(network, 1)
    assert world.run(3, lambda: a.knows(successor))
    assert a.events[-2:] == [Replaced(b.id), PeerUp(successor.id, "n1", successor.addresses)]
    assert [link.peer for link in a.links()] == ["n1"]


@pytest.mark.parametrize("notice_is_lost", [False, True])
def test_a_peer_that_is_forgotten_is_told_and_gets_a_fresh_stream(world, notice_is_lost):
    network, a, b = pair(world)
    network.both_ways(a.hosts[0], b.hosts[0], cut=notice_is_lost)
    b.forget(a.id)
    world.run(0.01)
    network.both_ways(a.hosts[0], b.hosts[0], cut=False)
    world.run(3)
    assert [type(event) for event in a.events] == [PeerUp, Reset, PeerUp]
    assert [type(event) for event in b.events] == [PeerUp, PeerUp]
    assert longest_stall_s(world, a, b, 0.01) < 0.01


def test_a_forgotten_peer_that_is_dead_costs_nothing(world):
    network, a, b = pair(world)
    a.close()
    b.say(a, 1 << 20)
    b.forget(a.id)
    world.run(1)
    recorded = record(network)
    world.run(60)
    assert (recorded, b.links(), b.backlog(a.id)) == ([], (), 0)


def test_a_peer_that_dies_before_it_is_announced_is_forgotten_by_the_transport(world):
    network = DatagramNetwork(world)
    a, b = Talker(network, 0), Talker(network, 1)
    a.contact(b.addresses[0])
    assert world.run(1, lambda: b.last_heard(a.id) > 0)
    a.close()
    world.run(15)
    recorded = record(network)
    world.run(15)
    assert (recorded, b.events) == ([], [])


def test_the_longest_name_and_hosts_pass_the_smallest_mtu(world):
    network = DatagramNetwork(world)
    hosts = [letter * 253 for letter in "ab"]
    network.both_ways(*hosts, mtu=wire.MIN_MTU_IPV4)
    events = []
    a, b = (Talker.__base__(network, "é" * 127, f"{host}:65535", events.extend) for host in hosts)
    a.contact(b.addresses[0])
    world.run(0.1)
    a.send_datagram(b.id, bytes(wire.MAX_DATAGRAM_BYTES))
    world.run(0.1)
    assert [event.name for event in events[:2]] == ["é" * 127] * 2
    assert len(events[2].payload) == wire.MAX_DATAGRAM_BYTES


@pytest.mark.parametrize("sent_to", ["the dialler", "another node"])
def test_a_dial_that_is_replayed_elsewhere_does_not_end_the_dialling(world, sent_to):
    network, a, b = pair(world)
    recorded = record(network)
    a.contact("10.0.0.3:7000")
    world.run(1)
    dial = [datagram for _, destination, datagram in recorded if destination[0] == "10.0.0.3"][-1]
    target = ((a if sent_to == "the dialler" else b).hosts[0], 7000)
    for second in range(10):
        world.after(second, network.send, RECORDER, target, [dial])
    world.run(1)
    late = Talker(network, 2)
    assert world.run(6, lambda: a.knows(late))


def test_a_dialler_that_nobody_answers_says_once_that_its_key_may_be_wrong(world):
    network = DatagramNetwork(world)
    members = Talker(network, 0), Talker(network, 1)
    stranger = Talker(network, 2, keys=(b"another",))
    for node in (*members, stranger):
        for address in ("10.0.0.1:7000", "10.0.0.2:7000", "10.0.0.3:7000"):
            node.contact(address)
    world.run(150)
    (line,) = (line for line in stranger.logged if "No node" in line)
    assert line.startswith("No node has answered at 10.0.0.1:7000, 10.0.0.2:7000.") and "cluster key" in line
    assert not any("No node" in line for member in members for line in member.logged)


def test_a_node_that_dials_only_another_name_of_its_own_says_nothing_and_dials_seldom(world):
    network = DatagramNetwork(world)
    recorded = record(network)
    a = Talker(network, 0)
    network.sockets["alias", 7000] = network.sockets[a.hosts[0], 7000]
    a.contact("alias:7000")
    world.run(60)
    assert a.logged == [] and 0 < len(recorded) < 15


def test_a_peer_that_is_replaced_before_it_is_announced_is_forgotten_by_the_transport(world):
    network = DatagramNetwork(world)
    b = Talker(network, 1)
    a = Talker(network, 0)
    a.contact(b.addresses[0])
    assert world.run(1, lambda: b.last_heard(a.id) > 0)
    network.paths[a.hosts[0], b.hosts[0]].cut = True
    world.run(0.1)
    a.close()
    network.paths[a.hosts[0], b.hosts[0]].cut = False
    Talker(network, 0).contact(b.addresses[0])
    world.run(15)
    assert b.last_heard(a.id) == -inf


def test_a_late_greeting_of_a_dead_process_does_not_replace_its_successor(world):
    network = DatagramNetwork(world)
    a, b = Talker(network, 0), Talker(network, 1)
    a.contact(b.addresses[0])
    world.run(0.0002)
    network.paths[a.hosts[0], b.hosts[0]].delay_s = 1
    world.run(0.002)
    a.close()
    network.paths[a.hosts[0], b.hosts[0]].delay_s = 0.0005
    successor = Talker(network, 0)
    successor.contact(b.addresses[0])
    world.run(1.1)
    assert b.last_heard(a.id) > 1
    assert b.events == [PeerUp(successor.id, "n0", successor.addresses)]
    assert longest_stall_s(world, b, successor, 0.01) < 0.01


def test_peers_meet_on_the_second_link_if_the_first_fails_once_they_have_greeted(world):
    network = DatagramNetwork(world)
    a, b = Talker(network, 0, (0, 0)), Talker(network, 1, (0, 0))
    for address in b.addresses:
        a.contact(address)
    network.taps.append(
        lambda *sent: sent[2][0] == wire.DATA and network.both_ways(a.hosts[0], b.hosts[0], cut=True)
    )
    assert world.run(3, lambda: a.knows(b) and b.knows(a))


@pytest.mark.parametrize("size", [100, 20_000])
def test_a_machine_that_goes_back_to_a_snapshot_gets_a_new_stream_and_not_a_spliced_one(world, size):
    _, a, b = pair(world)
    peer = a.core._peers[b.id]
    snapshot = copy.deepcopy(peer.send_stream), peer.session.next_number
    a.say(b, size)
    world.run(0.1)
    peer.send_stream, peer.session.next_number = snapshot
    a.say(b, 2 * size)
    world.run(3)
    assert [type(event) for event in a.events + b.events] == [PeerUp, Reset, PeerUp] * 2
    assert "snapshot" in b.logged[0]
    assert longest_stall_s(world, a, b, 0.01) < 0.01
