"""A random schedule: faults of every kind for safety, then a healed network for liveness."""

from sheepgroup_drivers.knet.messages import (
    Accept,
    Accepted,
    Order,
    Packet,
    Prepare,
    Promise,
    Stable,
    ViewConfig,
)
from sheepgroup_drivers.knet.timing import Timing
from simulators.knet.cluster import Machine, SimulatedCluster
from simulators.knet.faults import block, inject_fault, partition
from simulators.knet.network import Cut
from simulators.world import Violation, World

TIMEOUT_S = 1.0
# A node that was dropped repeatedly must wait up to eight times the patience to rejoin.
HEALING_FACTOR = 20


def random_timing(world: World) -> Timing:
    """Heartbeats are most of a schedule's cost, so most schedules send fewer than the product does."""
    rng = world.random
    return Timing(TIMEOUT_S, 10 if rng.random() < 0.05 else 5, rng.random() < 0.2, _relays_above(world))


def _relays_above(world: World) -> int:
    """Often so low that a small group, which is cheap to run, has relays."""
    return world.random.choice((3, 8))


def contract_schedule(world: World) -> None:
    rng = world.random
    size = 20 if rng.random() < 0.005 else rng.choice((2, 3, 3, 3, 4, 4, 4, 5, 5, 6))
    cluster = SimulatedCluster(world, size, random_timing(world))
    cluster.network.delay_s = TIMEOUT_S * rng.choice((0.0003, 0.003, 0.02))
    cluster.network.closed_ports_refuse = rng.random() < 0.7
    cluster.network.tcp_passes = rng.random() < 0.7
    cluster.may_run = rng.random() < 0.85
    _change_zones(cluster)
    if rng.random() < 0.2:
        cluster.contacts = cluster.addresses[:1]
    for machine in cluster.machines:
        world.after(rng.choice((0, 0.3)) * rng.random(), machine.start)
    if rng.random() < 0.8:
        cluster.settle(cluster.machines, 5 * TIMEOUT_S)
    for _ in range(rng.randint(2, 5)):
        _send_traffic(cluster)
        cluster.run(cluster.network.delay_s * rng.uniform(0, 5))
        _random_fault(cluster)
        cluster.run(rng.choice((10 * cluster.network.delay_s, TIMEOUT_S / 2, 2 * TIMEOUT_S)) * rng.random())
    _heal(cluster)
    cluster.check()


def one_bad_node_schedule(world: World) -> None:
    """One node has a lasting fault. The rest pause briefly, but must stay and get messages through."""
    rng = world.random
    timing = Timing(TIMEOUT_S, relays_above=_relays_above(world))
    cluster = SimulatedCluster(world, rng.randint(3, 6), timing)
    cluster.network.closed_ports_refuse = rng.random() < 0.5
    for machine in cluster.machines:
        machine.start()
    cluster.settle(cluster.machines, 5 * TIMEOUT_S)
    cluster.run(0.1 + rng.random() * TIMEOUT_S / 10)
    bad, *rest = rng.sample(cluster.machines, len(cluster.machines))
    histories, others = [machine.history for machine in rest], [machine.address for machine in rest]
    fault, cut = rng.choice(("deaf", "mute", "both", "pause", "kill", "loss")), rng.choice(list(Cut))
    world.note("%s: %s (%s)", bad.name, fault, cut.value)
    if fault in ("deaf", "both"):
        block(cluster.network, others, [bad.address], cut)
    if fault in ("mute", "both"):
        block(cluster.network, [bad.address], others, cut)
    if fault == "pause":
        bad.pause(10 * TIMEOUT_S)
    elif fault == "kill":
        bad.kill()
    elif fault == "loss":
        cluster.network.loss[bad.address] = 0.2
    for machine in cluster.machines:
        machine.send_message(large=rng.random() < 0.5)
    for _ in range(4):
        rng.choice(rest).pause(TIMEOUT_S * rng.uniform(0, 0.25))
        cluster.run(TIMEOUT_S)
    if any(history.ended for history in histories):
        raise Violation(f"The fault of {bad.name} cost another node.")
    if not _heard_each_other(rest):
        raise Violation(f"The fault of {bad.name} still holds up the others.")
    cluster.check()


def split_schedule(world: World) -> None:
    """A group with relays splits, and the relays may well be on the smaller side. The larger must go on."""
    rng = world.random
    cluster = SimulatedCluster(world, rng.choice((5, 7)), Timing(TIMEOUT_S, relays_above=3))
    for machine in cluster.machines:
        machine.start()
    _heal(cluster)
    cluster.run(TIMEOUT_S * rng.random())
    order = rng.sample(cluster.machines, len(cluster.machines))
    few, rest = order[: len(order) // 2], order[len(order) // 2 :]
    histories = [machine.history for machine in rest]
    partition(cluster.network, *([machine.address for machine in side] for side in (few, rest)))
    cluster.run(3 * TIMEOUT_S)
    if any(history.ended for history in histories) or not cluster.together(rest):
        raise Violation("The majority did not go on.")
    _heal(cluster)
    cluster.check()


def zone_loss_schedule(world: World) -> None:
    """Zones change at will. Whenever they have settled and there are three or more, any one may be lost."""
    rng = world.random
    cluster = SimulatedCluster(world, rng.randint(4, 7), random_timing(world))
    cluster.network.closed_ports_refuse = rng.random() < 0.5
    for machine in cluster.machines:
        machine.start()
    for _ in range(2):
        _heal(cluster)
        zones: dict[object, list[Machine]] = {}
        while len(zones) < 3:
            _change_zones(cluster)
            cluster.machines[0].announce_voters(non_voters=0)
            cluster.run(cluster.network.delay_s * rng.uniform(0, 5))
            zones = {}
            for machine in cluster.machines:
                zones.setdefault(machine.zone or machine.name, []).append(machine)
        cluster.run(TIMEOUT_S / 10)
        lost = zones[rng.choice([machine.zone or machine.name for machine in cluster.machines])]
        rest = [machine for machine in cluster.machines if machine not in lost]
        histories = [machine.history for machine in rest]
        world.note("the zone of %s is lost", [machine.name for machine in lost])
        if rng.random() < 0.5:
            partition(cluster.network, *([machine.address for machine in side] for side in (lost, rest)))
        else:
            for machine in lost:
                machine.kill()
        cluster.run(3 * cluster.timing.patience_s)
        if any(history.ended for history in histories) or not cluster.together(rest):
            raise Violation("The loss of one zone stopped the others.")
    cluster.check()


def zone_change_schedule(world: World) -> None:
    """The network splits at some moment during a change of zones, and both sides try to go on."""
    rng = world.random
    cluster = SimulatedCluster(world, rng.randint(4, 6), random_timing(world))
    _change_zones(cluster)
    for machine in cluster.machines:
        machine.start()
    _heal(cluster)
    order = rng.sample(cluster.addresses, len(cluster.addresses))
    split = rng.randint(2, len(order) - 2)
    sequencer = cluster.by_age()[0].process
    assert sequencer

    def maybe_split(packet: Packet) -> None:
        if rng.random() < (0.5 if isinstance(packet, Order) and packet.standing else 0.03):
            sequencer.before_send = None
            partition(cluster.network, order[:split], order[split:])

    sequencer.before_send = maybe_split
    _change_zones(cluster)
    rng.choice(cluster.machines).announce_voters(non_voters=0)
    cluster.run(2 * TIMEOUT_S)
    _heal(cluster)
    cluster.check()


def _change_zones(cluster: SimulatedCluster) -> None:
    """Often one zone is large, since only then are zones counted."""
    for machine in cluster.machines:
        machine.zone = cluster.world.random.choice((0, 0, 1, 1, 1, 2))


def _send_traffic(cluster: SimulatedCluster) -> None:
    rng = cluster.world.random
    for machine in rng.choices(cluster.machines, k=2):
        machine.send_message(large=rng.random() < 0.3)
    if rng.random() < 0.3:
        _change_standing(cluster, rng.choice(cluster.machines))


def _change_standing(cluster: SimulatedCluster, announcer: Machine) -> None:
    rng = cluster.world.random
    _change_zones(cluster)
    announcer.announce_voters(non_voters=rng.choice((0, 0, 1, 2, 3, 4)))


def _random_fault(cluster: SimulatedCluster) -> None:
    rng = cluster.world.random
    machine, other = rng.sample(cluster.machines, 2)
    kinds = ("network", "heal", "kill", "stop", "start", "restart", "pause", "expel", "trap", "give up")
    match rng.choices(kinds, (7, 3, 1, 1, 2, 1, 2, 1, 6, 0.3))[0]:
        case "network":
            inject_fault(cluster.network, cluster.addresses, TIMEOUT_S)
        case "heal":
            cluster.world.note("network: healed")
            cluster.network.heal()
        case "kill":
            machine.kill()
        case "stop":
            for one in rng.sample(cluster.machines, rng.choice((1, 1, 2, len(cluster.machines)))):
                one.stop()
        case "start":
            for one in cluster.machines:
                one.start()
        case "restart":
            machine.kill()
            machine.start()
        case "pause":
            machine.pause(TIMEOUT_S * rng.uniform(0.1, 2))
        case "expel" if machine.active:
            machine.active.expel(other.history.incarnation)
        case "trap":
            kind = rng.choice(
                (Prepare, Promise, Accept, Accepted, ViewConfig, ViewConfig, Order, Order, Stable)
            )
            for one in cluster.machines:
                _fail_mid_send(cluster, one, kind)
            if kind in (Order, Stable):
                _change_standing(cluster, other)
            else:
                rng.choice((other.kill, other.stop, other.stop))()
                cluster.world.after(TIMEOUT_S * rng.random(), other.start)
            cluster.run(2 * TIMEOUT_S * rng.random())
        case "give up" if machine.active:
            machine.active.give_up()


def _fail_mid_send(cluster: SimulatedCluster, machine: Machine, kind: type[Packet]) -> None:
    """Kills or isolates the machine midway through a broadcast, when only some have the packet."""
    rng, process = cluster.world.random, machine.process
    if process is None:
        return

    def maybe_fail(packet: Packet) -> None:
        if isinstance(packet, kind) and rng.random() < 0.4:
            for one in cluster.machines:
                if one.process and (one is machine or rng.random() < 0.7):
                    one.process.before_send = None
            if rng.random() < 0.3:
                machine.kill()
            else:
                cluster.world.note("%s is cut off before a %s", machine.name, kind.__name__)
                others = [address for address in cluster.addresses if address != machine.address]
                partition(cluster.network, [machine.address], others)

    process.before_send = maybe_fail


def _heal(cluster: SimulatedCluster) -> None:
    cluster.world.note("network: healed for good")
    cluster.network.heal()
    for machine in cluster.machines:
        if machine.process:
            machine.process.before_send = None
    deadline = cluster.world.now + HEALING_FACTOR * cluster.timing.patience_s
    while not _everyone_is_heard(cluster):
        if cluster.world.now > deadline:
            troubles = {one.name: one.process and one.process.report().trouble for one in cluster.machines}
            raise Violation(f"The healed network has no working group of everyone: {troubles}")
        for machine in cluster.machines:
            machine.start()
        cluster.run(TIMEOUT_S / 8)


def _everyone_is_heard(cluster: SimulatedCluster) -> bool:
    if not cluster.together(cluster.machines):
        return False
    for machine in cluster.machines:
        machine.send_message()
    for _ in range(10):
        cluster.run(10 * cluster.network.delay_s)
        if _heard_each_other(cluster.machines):
            return cluster.together(cluster.machines)
    return False


def _heard_each_other(machines: list[Machine]) -> bool:
    return all(
        listener.history.received.get(speaker.history.incarnation, [])[-1:] == speaker.history.sent[-1:] != []
        for listener in machines
        for speaker in machines
    )
