"""A running group in the knet simulator, with the product's own intervals."""

from sheepgroup_drivers.knet.timing import Timing
from simulators.knet.cluster import SimulatedCluster
from simulators.world import World

TIMEOUT_S = 3.0
DEFAULT_S = 0.75


def running(size, seed=0, timeout_s=TIMEOUT_S, may_run=True, adaptive=False, delay_s=0.001):
    """A running group at a random point between two heartbeats, and its machines, oldest first."""
    cluster = SimulatedCluster(World(seed), size, Timing(timeout_s, adaptive=adaptive))
    cluster.network.delay_s = delay_s
    cluster.may_run = may_run
    for machine in cluster.machines:
        machine.start()
    cluster.settle(cluster.machines, 2 + 100 * delay_s)
    cluster.run(0.3 + 10 * delay_s + cluster.world.random.random())
    for machine in cluster.machines:
        del machine.history.views[:-1], machine.evictions[:]
    return cluster, cluster.by_age()


def on_defaults(size, seed=0, **options):
    return running(size, seed, DEFAULT_S, adaptive=True, **options)


def but(machines, *left_out):
    return [machine for machine in machines if machine not in left_out]


def addresses(machines):
    return [machine.address for machine in machines]


def changes(machine):
    return [sorted(delivered.view.left.values()) for delivered in machine.history.views[1:]]


def undisturbed(machines):
    return not any(machine.evictions or changes(machine) for machine in machines)


def leased(cluster, machine):
    return machine.process.lease_until() > cluster.world.now


def never_lapses(cluster, machines, duration_s):
    end = cluster.world.now + duration_s
    while cluster.world.now < end:
        # No lease can lapse before the earliest of them ends.
        left_s = min(machine.process.lease_until() for machine in machines) - cluster.world.now
        if left_s <= 0:
            return False
        cluster.run(max(0.001, min(left_s, DEFAULT_S / 4)))
    return True
