"""What each kind of fault may cost, with the product's own intervals and a fixed timeout."""

import itertools

import pytest

from sheepgroup.driver import Departure
from sheepgroup_drivers.knet.messages import Prepare, Promise
from sheepgroup_drivers.knet.timing import Timing
from simulators.knet.cluster import Machine, SimulatedCluster
from simulators.knet.faults import block, partition
from simulators.knet.network import Cut
from simulators.world import World
from tests.simulation.knet_rig import TIMEOUT_S, addresses, but, changes, leased, running, undisturbed


@pytest.mark.parametrize("victim", range(3))
@pytest.mark.parametrize("timeout_s", [3, 60])
@pytest.mark.parametrize(("tcp_passes", "within_s"), [(True, 0.02), (False, 0.2)])
def test_a_dead_process_is_dropped_at_once_or_behind_a_firewall_at_the_next_heartbeat(
    victim, timeout_s, tcp_passes, within_s
):
    cluster, nodes = running(3, victim, timeout_s)
    cluster.network.tcp_passes = tcp_passes
    nodes[victim].kill()
    cluster.settle(rest := but(nodes, nodes[victim]), within_s, step_s=0.002)
    assert changes(rest[0]) == [[Departure.GONE]]


@pytest.mark.parametrize(("victim", "seed"), list(itertools.product(range(3), range(3))))
def test_a_silent_node_is_isolated_within_the_timeout_and_dropped_just_after(victim, seed):
    cluster, nodes = running(3, seed)
    rest = but(nodes, nodes[victim])
    partition(cluster.network, [nodes[victim].address], addresses(rest))
    cluster.run(TIMEOUT_S)
    assert not leased(cluster, nodes[victim]) and undisturbed(nodes)
    cluster.settle(rest, 0.25, step_s=0.01)
    cluster.network.heal()
    cluster.settle(nodes, 1)
    assert changes(rest[0]) == [[Departure.SILENT], []]


@pytest.mark.parametrize(("size", "seed"), list(itertools.product((2, 3, 5), range(4))))
def test_a_pause_shorter_than_the_timeout_changes_nothing(size, seed):
    cluster, nodes = running(size, seed)
    nodes[seed % size].pause(0.99 * TIMEOUT_S)
    nodes[(seed + 1) % size].send_message()
    cluster.run(2 * TIMEOUT_S)
    assert undisturbed(nodes) and cluster.together(nodes)


@pytest.mark.parametrize("victim", range(3))
def test_a_node_paused_for_11_s_of_10_is_dropped_knows_why_and_rejoins(victim):
    cluster, nodes = running(3, victim, timeout_s=10)
    nodes[victim].pause(11)
    cluster.run(10.99)
    assert cluster.together(but(nodes, nodes[victim])) and not leased(cluster, nodes[victim])
    cluster.settle(nodes, 1)
    assert "This node was paused" in nodes[victim].evictions[0]
    assert [len(machine.process.warnings) for machine in nodes] == [node == victim for node in range(3)]


@pytest.mark.parametrize("seed", range(4))
def test_nodes_that_are_all_paused_drop_nobody(seed):
    cluster, nodes = running(5, seed)
    for machine in nodes:
        machine.pause(20 + cluster.world.random.uniform(0, 2))
    cluster.run(30)
    assert undisturbed(nodes) and cluster.together(nodes)


@pytest.mark.parametrize("refuse", [True, False], ids=["killed", "silent"])
@pytest.mark.parametrize("victims", [(0, 1), (0, 4), (2, 3)])
def test_nodes_that_fail_together_leave_in_one_view(victims, refuse):
    cluster, nodes = running(5, sum(victims))
    cluster.network.closed_ports_refuse = refuse
    for victim in victims:
        nodes[victim].kill()
    cluster.settle(rest := but(nodes, *(nodes[victim] for victim in victims)), TIMEOUT_S + 0.4)
    assert changes(rest[0]) == [[Departure.GONE if refuse else Departure.SILENT] * 2]


@pytest.mark.parametrize("cut", list(Cut))
@pytest.mark.parametrize("fault", ["deaf", "mute"])
@pytest.mark.parametrize(("size", "victim"), [(3, 0), (3, 2), (5, 0), (5, 1)])
def test_a_node_with_one_bad_direction_is_the_only_one_lost(size, victim, fault, cut):
    cluster, nodes = running(size, victim)
    rest = but(nodes, nodes[victim])
    ends = addresses(rest), [nodes[victim].address]
    block(cluster.network, *(ends if fault == "deaf" else reversed(ends)), cut)
    for _ in range(4):
        for machine in nodes:
            machine.send_message()
        cluster.run(TIMEOUT_S)
    assert not any(machine.evictions for machine in rest) and cluster.together(rest)


@pytest.mark.parametrize("cut", [Cut.DROP, Cut.REJECT])
@pytest.mark.parametrize(("sender", "receiver"), list(itertools.permutations(range(3), 2)))
def test_one_bad_direction_between_two_nodes_costs_the_younger_once(sender, receiver, cut):
    cluster, nodes = running(3, sender)
    block(cluster.network, [nodes[sender].address], [nodes[receiver].address], cut)
    cluster.run(5 * TIMEOUT_S)
    younger = nodes[max(sender, receiver)]
    rest = but(nodes, younger)
    assert cluster.together(rest) and len(changes(rest[0])) == 1
    assert f"not yet {nodes[min(sender, receiver)].name}" in younger.process.report().trouble


def test_a_firewall_that_briefly_rejects_between_two_nodes_costs_nothing():
    cluster, nodes = running(3)
    partition(cluster.network, [nodes[0].address], [nodes[1].address], cut=Cut.REJECT)
    cluster.run(TIMEOUT_S * 0.9)
    cluster.network.heal()
    cluster.run(2 * TIMEOUT_S)
    assert undisturbed(nodes)


@pytest.mark.parametrize("cut", [Cut.DROP, Cut.REJECT])
@pytest.mark.parametrize("seed", range(4))
def test_a_group_without_a_majority_waits_and_resumes_unchanged(seed, cut):
    cluster, nodes = running(3, seed)
    partition(cluster.network, *([address] for address in cluster.addresses), cut=cut)
    nodes[1].send_message()
    cluster.run(4 * TIMEOUT_S)
    assert not any(leased(cluster, machine) for machine in nodes)
    cluster.network.heal()
    cluster.run(TIMEOUT_S)
    assert undisturbed(nodes) and cluster.together(nodes)
    assert nodes[2].history.received[nodes[1].history.incarnation] == nodes[1].history.sent


@pytest.mark.parametrize("partner", [1, 2, 3])
def test_of_two_equal_halves_the_one_with_the_oldest_goes_on(partner):
    cluster, nodes = running(4, partner)
    winners = [nodes[0], nodes[partner]]
    losers = but(nodes, *winners)
    partition(cluster.network, addresses(winners), addresses(losers))
    cluster.settle(winners, TIMEOUT_S + 0.4)
    trouble = losers[0].process.report().trouble
    assert f"reaches {losers[1].name}, and cannot reach" in trouble
    assert "2 of 4 votes, and lacks 1" in trouble


def test_members_that_are_not_admitted_have_no_vote():
    cluster, nodes = running(5)
    nodes[0].announce_voters(non_voters=3)
    cluster.run(0.1)
    partition(cluster.network, addresses(nodes[:2]), addresses(nodes[2:]))
    cluster.settle(nodes[:2], TIMEOUT_S + 0.4)
    assert not leased(cluster, nodes[2])


def test_the_wait_for_a_quorum_ends_a_timeout_after_a_voter_comes_back():
    cluster, nodes = running(5)
    for machine in nodes[:3]:
        machine.kill()
    cluster.run(3 * TIMEOUT_S)
    nodes[0].start()
    cluster.run(TIMEOUT_S - 0.1)
    assert undisturbed(nodes[3:])
    cluster.settle([nodes[0], *nodes[3:]], 1.5)
    assert any("still had no majority" in machine.evictions[0] for machine in nodes[3:])


def test_the_wait_for_a_quorum_ends_at_once_when_no_majority_is_left_to_wait_for():
    cluster, nodes = running(2)
    nodes[0].kill()
    nodes[0].start()
    cluster.settle(nodes, 0.6)


def test_an_operator_ends_the_wait_of_a_whole_minority_and_leaves_the_majority_alone():
    cluster, nodes = running(5)
    partition(cluster.network, addresses(nodes[:3]), addresses(nodes[3:]))
    cluster.run(2 * TIMEOUT_S)
    nodes[0].process.give_up()
    nodes[4].process.give_up()
    cluster.settle(nodes[3:], 1.5)
    assert not nodes[0].evictions and cluster.together(nodes[:3])


def test_groups_that_are_not_running_dissolve_and_later_merge_in_one_view():
    cluster, nodes = running(5, may_run=False)
    partition(cluster.network, addresses(nodes[:3]), addresses(nodes[3:]))
    cluster.settle(nodes[3:], TIMEOUT_S + 2)
    cluster.run(10 * TIMEOUT_S)
    cluster.network.heal()
    cluster.settle(nodes, 1)
    assert changes(nodes[0]) == [[Departure.SILENT] * 2, []]


def test_two_running_groups_that_meet_both_say_so():
    cluster, nodes = running(3)
    partition(cluster.network, addresses(nodes[:2]), addresses(nodes[2:]))
    cluster.run(2 * TIMEOUT_S)
    nodes[2].process.give_up()
    cluster.settle(nodes[2:], 2)
    nodes[2].running = True
    nodes[2].announce_voters(non_voters=0)
    cluster.network.heal()
    cluster.run(1)
    assert f"same key: {nodes[2].name}." in nodes[0].process.report().notices[-1]
    assert nodes[0].name in nodes[2].process.report().notices[-1]


def test_a_node_that_cannot_join_a_group_without_a_quorum_says_so():
    cluster, nodes = running(3)
    partition(cluster.network, *([address] for address in cluster.addresses))
    cluster.run(2 * TIMEOUT_S)
    newcomer = Machine(cluster, "new")
    newcomer.start()
    cluster.settle([newcomer], 2)
    assert "cannot be joined: n0, n1, n2." in newcomer.process.report().notices[0]
    assert newcomer.process.report().other_group and not nodes[0].process.report().other_group
    cluster.network.heal()
    cluster.settle([*nodes, newcomer], 2)
    assert not newcomer.process.report().other_group


def test_a_node_whose_peers_never_answer_says_so_once():
    cluster = SimulatedCluster(World(0), 2, Timing(TIMEOUT_S))
    cluster.machines[0].start()
    cluster.run(5 * TIMEOUT_S)
    process = cluster.machines[0].process
    assert [*process.report().notices] == process.warnings
    assert "No peer answers at n1:7000" in process.warnings[0]


def test_a_flapping_node_waits_longer_each_time():
    cluster, nodes = running(3)
    waits = []
    for _ in range(4):
        partition(cluster.network, addresses(nodes[:2]), addresses(nodes[2:]))
        cluster.settle(nodes[:2], TIMEOUT_S + 0.4)
        cluster.network.heal()
        waits.append(round(cluster.settle(nodes, 5 * TIMEOUT_S) / TIMEOUT_S))
    assert waits == [0, 1, 2, 4]


def test_an_expulsion_for_idleness_spares_those_that_a_silent_member_held_up():
    cluster, nodes = running(3)
    nodes[2].pause(10)
    cluster.run(TIMEOUT_S - 0.2)
    nodes[0].process.expel(nodes[1].history.incarnation)
    cluster.run(TIMEOUT_S)
    assert changes(nodes[1]) == [[Departure.SILENT]] and not nodes[1].evictions


def test_a_large_group_outlasts_heavy_loss_on_one_node_and_loses_only_a_dead_one():
    cluster, nodes = running(28)
    cluster.network.loss[nodes[3].address] = 0.2
    cluster.run(3 * TIMEOUT_S)
    nodes[0].kill()
    cluster.settle(nodes[1:], TIMEOUT_S)
    assert changes(nodes[1]) == [[Departure.GONE]]


def test_views_in_quick_succession_do_not_stop_the_heartbeats(monkeypatch):
    cluster, nodes = running(17)
    pair, send_datagram, posted_at = (
        (nodes[0].process.transport, nodes[4].process.transport),
        cluster.network.send_datagram,
        [],
    )

    def note_heartbeats(*arguments):
        if arguments[:2] == pair:
            posted_at.append(cluster.world.now)
        send_datagram(*arguments)

    monkeypatch.setattr(cluster.network, "send_datagram", note_heartbeats)
    for _ in range(8):
        nodes[0].process.transport.reset(nodes[1].process.transport.id)
        cluster.run(0.25)
    assert len(posted_at) >= 4


def test_a_stuck_member_is_dropped_although_the_sequencer_keeps_pausing():
    cluster, nodes = running(3)
    block(cluster.network, [nodes[0].address], [nodes[2].address], Cut.STREAM)
    nodes[1].send_message()
    for _ in range(3):
        nodes[0].pause(0.4)
        cluster.run(2)
    assert changes(nodes[1])[:1] == [[Departure.SILENT]]


def test_one_refusal_does_not_cut_short_the_timeout_of_a_paused_node():
    cluster, nodes = running(3)
    nodes[2].pause(0.95 * TIMEOUT_S)
    cluster.run(2)
    block(cluster.network, [nodes[0].address], [nodes[2].address], Cut.REJECT)
    cluster.run(0.3)
    cluster.network.heal()
    cluster.run(TIMEOUT_S)
    assert undisturbed(nodes)


def test_a_node_that_is_expelled_again_and_again_waits_longer_each_time():
    cluster, nodes = running(3)
    waits = []
    for _ in range(3):
        nodes[0].process.expel(nodes[2].history.incarnation)
        cluster.run(0.01)
        waits.append(round(cluster.settle(nodes, 5 * TIMEOUT_S) / TIMEOUT_S))
    assert waits == [0, 1, 2]


def test_many_large_messages_at_once_do_not_pile_up_towards_a_slow_member():
    cluster, nodes = running(16)
    nodes[-1].pause(1)
    for machine in nodes[:-1]:
        machine.send_message(bytes(1 << 20))
    cluster.run(0.5)
    unsent = nodes[0].process.transport.streams[nodes[-1].process.transport.id].unsent
    assert 0 < len(unsent) <= 9
    cluster.run(1)
    assert all(
        nodes[-1].history.received[machine.history.incarnation][-1] == machine.history.sent[-1]
        for machine in nodes[:-1]
    )


@pytest.mark.parametrize("seed", range(6))
def test_a_joiner_that_pauses_neither_gives_up_nor_starts_a_second_group(seed):
    cluster, nodes = running(3, seed)
    cluster.network.delay_s = 0.01
    newcomer = Machine(cluster, "new")
    newcomer.start()
    cluster.run(0.06 + 0.02 * seed)
    newcomer.pause(1.5)
    cluster.settle([*nodes, newcomer], 2.5)
    assert not newcomer.evictions and changes(nodes[0]) == [[]]


def test_a_member_of_a_large_group_that_gets_no_answers_does_not_flood_it(monkeypatch):
    cluster, nodes = running(33)
    deaf, send_datagram, posted = nodes[5], cluster.network.send_datagram, []
    monkeypatch.setattr(
        cluster.network,
        "send_datagram",
        lambda *arguments: (posted.append(arguments[0]), send_datagram(*arguments)),
    )
    cluster.run(TIMEOUT_S)
    usual, relayed = posted.count(deaf.process.transport), posted.count(nodes[0].process.transport)
    block(cluster.network, cluster.addresses, [deaf.address])
    cluster.run(TIMEOUT_S)
    assert posted.count(deaf.process.transport) - usual < relayed / 2


def zoned(*zones):
    cluster, nodes = running(len(zones))
    for machine, zone in zip(nodes, zones, strict=True):
        machine.zone = zone
    nodes[0].announce_voters(non_voters=0)
    cluster.run(0.1)
    return cluster, nodes


def test_two_zones_go_on_without_the_one_that_has_most_nodes_which_says_why_it_stops():
    cluster, nodes = zoned(1, 1, 1, 2, 3)
    partition(cluster.network, addresses(nodes[:3]), addresses(nodes[3:]))
    cluster.settle(nodes[3:], TIMEOUT_S + 0.4)
    trouble = nodes[0].process.report().trouble
    assert "1 of 3 zones, and lacks 1" in trouble and f"; {nodes[3].name}; {nodes[4].name}." in trouble


@pytest.mark.parametrize(("zones", "promises"), [((1, 1, 2, 3), 0), ((1, 2, 3, 4), 1)])
def test_a_proposer_that_knows_no_zones_gets_no_promise_while_zones_are_counted(zones, promises):
    cluster, nodes = zoned(*zones)
    sent = []
    nodes[1].process.before_send = sent.append
    group, view = nodes[0].history.view.members[0], nodes[0].history.view.number
    nodes[3].process.transport.send(nodes[1].process.transport.id, Prepare(group, view, ballot=259))
    cluster.run(0.01)
    assert sum(isinstance(packet, Promise) and packet.ballot == 259 for packet in sent) == promises
