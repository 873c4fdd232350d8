"""Groups of more than eight, in which only the two oldest members exchange heartbeats with all."""

import pytest

from sheepgroup.driver import Departure
from sheepgroup_drivers.knet.messages import Order, Submit
from sheepgroup_drivers.knet.view_state import ViewState
from simulators.knet.faults import block, partition
from simulators.knet.network import Cut
from tests.simulation.knet_rig import (
    DEFAULT_S,
    TIMEOUT_S,
    addresses,
    but,
    changes,
    never_lapses,
    on_defaults,
    running,
    undisturbed,
)


def idle_datagrams(size, monkeypatch):
    cluster, _ = running(size)
    cluster.run(TIMEOUT_S)
    send, sent = cluster.network.send_datagram, []
    monkeypatch.setattr(cluster.network, "send_datagram", lambda *arguments: sent.append(send(*arguments)))
    cluster.run(TIMEOUT_S)
    return len(sent)


def test_idle_traffic_grows_with_the_size_and_not_with_its_square(monkeypatch):
    assert idle_datagrams(64, monkeypatch) < 2.2 * idle_datagrams(32, monkeypatch)


def test_an_idle_member_reviews_nothing(monkeypatch):
    cluster, _ = on_defaults(10)
    monkeypatch.setattr(ViewState, "review", lambda *_: pytest.fail("A member reviewed the view."))
    cluster.run(3)


@pytest.mark.parametrize("victim", [0, 1, 2, 9])
@pytest.mark.parametrize(("tcp_passes", "within_s"), [(True, 0.03), (False, 0.11)])
def test_a_dead_process_is_dropped_at_once(victim, tcp_passes, within_s):
    cluster, nodes = on_defaults(10, victim)
    cluster.network.tcp_passes = tcp_passes
    nodes[victim].kill()
    cluster.settle(rest := but(nodes, nodes[victim]), within_s, step_s=0.002)
    assert changes(rest[0]) == [[Departure.GONE]]


@pytest.mark.parametrize("size", [9, 20])
@pytest.mark.parametrize("victims", [(0,), (1,), (0, 1), (0, 1, 2), (0, 1, 7)])
def test_silent_relays_cost_no_other_member_its_lease(size, victims):
    cluster, nodes = on_defaults(size, len(victims))
    rest = but(nodes, *(nodes[victim] for victim in victims))
    for victim in victims:
        nodes[victim].pause(20)
    assert never_lapses(cluster, rest, 4)
    assert cluster.together(rest) and changes(rest[-1]) == [[Departure.SILENT] * len(victims)]


def test_a_group_outlives_one_relay_that_is_dead_and_one_that_is_deaf():
    cluster, nodes = on_defaults(10)
    nodes[0].kill()
    block(cluster.network, cluster.addresses, [nodes[1].address])
    cluster.settle(nodes[2:], 2)
    assert not any(machine.evictions for machine in nodes[2:])


def test_both_relays_can_be_expelled_together():
    cluster, nodes = on_defaults(10)
    for relay in nodes[:2]:
        nodes[5].process.expel(relay.history.incarnation)
    cluster.run(0.5)
    assert changes(nodes[5])[0] == [Departure.EXPELLED] * 2


@pytest.mark.parametrize("seed", range(3))
def test_the_youngest_goes_on_when_all_others_leave_at_once(seed):
    cluster, nodes = on_defaults(10, seed)
    for machine in nodes[:-1]:
        machine.stop()
    cluster.settle(nodes[-1:], 0.2, step_s=0.01)
    assert not nodes[-1].evictions


def test_a_member_that_lost_both_relays_for_a_while_leaves_no_suspicion_behind():
    cluster, nodes = on_defaults(10)
    partition(cluster.network, addresses(nodes[:2]), [nodes[5].address])
    cluster.run(0.75 * DEFAULT_S)
    cluster.network.heal()
    cluster.run(60)
    assert undisturbed(nodes)


@pytest.mark.parametrize("cut", [Cut.DROP, Cut.REJECT])
@pytest.mark.parametrize(("one", "other", "lost"), [(0, 5, [5]), (1, 5, [5]), (0, 1, [1]), (4, 5, [])])
def test_a_bad_path_to_a_relay_costs_the_younger_end_and_any_other_costs_nobody(one, other, lost, cut):
    cluster, nodes = on_defaults(10)
    partition(cluster.network, [nodes[one].address], [nodes[other].address], cut=cut)
    cluster.run(5)
    rest = but(nodes, *(nodes[rank] for rank in lost))
    assert cluster.together(rest) and len(changes(rest[0])) == len(lost)


def test_messages_that_all_send_at_once_share_a_few_slots():
    cluster, nodes = on_defaults(20)
    sent = []
    nodes[0].process.before_send = sent.append
    for machine in nodes:
        machine.send_message()
    cluster.run(0.02)
    assert len({packet.slot for packet in sent if isinstance(packet, Order)}) <= 2
    assert len(nodes[-1].history.views[-1].messages) > 20


@pytest.mark.parametrize("victim", [0, 5])
def test_after_a_death_no_member_repeats_the_standing_to_the_sequencer(victim):
    cluster, nodes = on_defaults(10)
    rest, sent = but(nodes, nodes[victim]), []
    for machine in rest:
        machine.process.before_send = sent.append
    nodes[victim].kill()
    cluster.settle(rest, 0.1)
    cluster.run(0.1)
    assert [len(packet.standing.admitted) for packet in sent if isinstance(packet, Order) and packet.standing]
    assert not any(isinstance(packet, Submit) and packet.standing for packet in sent)


def test_a_standing_that_is_changed_and_changed_back_at_once_ends_as_it_began():
    cluster, nodes = on_defaults(10)
    everyone = frozenset(nodes[0].history.view.members)
    for admitted in frozenset([nodes[5].history.incarnation]), everyone:
        nodes[5].process.set_standing(admitted, True)
        cluster.run(0.0001)
    cluster.run(0.1)
    nodes[5].kill()
    cluster.settle(but(nodes, nodes[5]), 0.1)
