"""The adaptive timeout: how soon silence is noticed, and what keeps that from costing false alarms."""

import itertools

import pytest

from sheepgroup.driver import Departure
from simulators.knet.cluster import Machine
from simulators.knet.faults import partition
from simulators.world import Violation, run_batch
from tests.simulation.knet_rig import (
    DEFAULT_S,
    addresses,
    but,
    changes,
    leased,
    never_lapses,
    on_defaults,
    undisturbed,
)


def ends_within(cluster, watcher, limit_s):
    return cluster.world.run(limit_s, until=lambda: changes(watcher))


@pytest.mark.parametrize(("size", "victim"), list(itertools.product((3, 16), range(3))))
def test_a_silent_node_loses_its_lease_and_is_dropped_within_870_ms(size, victim):
    cluster, nodes = on_defaults(size, victim)
    rest = but(nodes, nodes[victim])
    partition(cluster.network, [nodes[victim].address], addresses(rest))
    assert ends_within(cluster, rest[-1], 0.87) and not leased(cluster, nodes[victim])
    assert changes(rest[-1]) == [[Departure.SILENT]]


@pytest.mark.parametrize("size", [3, 16])
def test_a_node_that_has_just_joined_is_dropped_as_soon(size):
    cluster, nodes = on_defaults(size - 1)
    newcomer = Machine(cluster, "new")
    newcomer.start()
    cluster.world.run(2, until=lambda: newcomer.history.view)
    cluster.run(0.02)
    newcomer.pause(10)
    cluster.settle(nodes, 0.87, step_s=0.005)


@pytest.mark.parametrize(("size", "seed"), list(itertools.product((3, 10), range(3))))
def test_a_pause_shorter_than_the_timeout_changes_nothing(size, seed):
    cluster, nodes = on_defaults(size, seed)
    nodes[seed].pause(0.99 * DEFAULT_S)
    cluster.run(2)
    assert undisturbed(nodes) and cluster.together(nodes)


def test_a_false_alarm_lengthens_its_victims_timeout_for_five_minutes():
    cluster, nodes = on_defaults(3)
    for _ in range(2):
        nodes[2].pause(1.2)
        cluster.run(3)
    assert changes(nodes[0]) == [[Departure.SILENT], []]
    assert [machine.process.timeout_s for machine in nodes] == [DEFAULT_S, DEFAULT_S, 2 * DEFAULT_S]
    cluster.run(290)
    assert never_lapses(cluster, nodes, 10) and nodes[2].process.timeout_s == DEFAULT_S
    nodes[2].pause(10)
    cluster.settle(nodes[:2], 0.87, step_s=0.005)


def test_a_long_outage_lengthens_no_timeout():
    cluster, nodes = on_defaults(3)
    nodes[2].pause(4)
    cluster.run(6)
    assert cluster.together(nodes) and nodes[2].process.timeout_s == DEFAULT_S


@pytest.mark.parametrize(("size", "delay_s"), [(3, 0.35), (10, 0.16)])
def test_far_links_lengthen_the_timeout_until_leases_hold(size, delay_s):
    cluster, nodes = on_defaults(size)
    cluster.network.jitter = 0.1
    for step in range(1, 11):
        cluster.network.delay_s = delay_s * step / 10
        cluster.run(1)
    cluster.run(10)
    assert never_lapses(cluster, nodes, 10) and undisturbed(nodes)
    cluster.network.delay_s = 0.001
    cluster.run(10)
    assert {machine.process.timeout_s for machine in nodes} == {DEFAULT_S}


@pytest.mark.parametrize(("size", "victim"), [(3, 0), (10, 0), (10, 5)])
def test_a_view_change_over_far_links_ends_no_lease(size, victim):
    cluster, nodes = on_defaults(size, delay_s=0.08)
    cluster.network.jitter = 0.1
    cluster.run(6)
    nodes[victim].kill()
    assert never_lapses(cluster, rest := but(nodes, nodes[victim]), 3) and cluster.together(rest)


@pytest.mark.parametrize("seed", range(3))
def test_the_change_to_relays_over_far_links_ends_no_lease(seed):
    cluster, nodes = on_defaults(8, seed, delay_s=0.08)
    cluster.network.jitter = 0.1
    cluster.run(2)
    (ninth := Machine(cluster, "new")).start()
    assert never_lapses(cluster, nodes, 4) and cluster.together([*nodes, ninth])


@pytest.mark.parametrize("size", [3, 16])
def test_links_with_80_ms_of_delay_and_2_percent_loss_cost_no_view_and_no_lease(size):
    def half_a_minute(world):
        cluster, nodes = on_defaults(size, world.seed, delay_s=0.08)
        cluster.network.jitter = 0.1
        cluster.network.loss = dict.fromkeys(cluster.addresses, 0.02)
        if not (never_lapses(cluster, nodes, 30) and undisturbed(nodes)):
            raise Violation("A healthy member lost its lease or its place.")

    run_batch(half_a_minute, quick=1)
