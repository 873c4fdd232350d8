"""A random schedule: faults of every kind for safety, then a healed network for liveness."""

from sheepgroup_drivers.knet.messages import Accept, Accepted, Order, Packet, Prepare, Promise, Roster, Stable
from sheepgroup_drivers.knet.timing import Timing
from simulators.knet.faults import block, disturb, partition
from simulators.knet.network import Cut
from simulators.knet.rig import Machine, Rig
from simulators.world import Violation, World

TIMEOUT_S = 1.0
# A node that has flapped is barred for up to eight timeouts.
HEALING_TIMEOUTS = 20


def few_beats(world: World) -> Timing:
    """Beats are most of a schedule's cost, so most schedules have fewer than the product."""
    return Timing(TIMEOUT_S) if world.random.random() < 0.03 else Timing(TIMEOUT_S, ticks_per_timeout=4)


def contract_schedule(world: World) -> None:
    chance = world.random
    rig = Rig(world, chance.choice((2, 3, 3, 3, 3, 4, 4, 4, 5, 5)), few_beats(world))
    rig.network.delay_s = TIMEOUT_S * chance.choice((0.0003, 0.003, 0.02))
    rig.network.closed_ports_refuse = chance.random() < 0.7
    rig.network.tcp_passes = chance.random() < 0.7
    rig.may_run = chance.random() < 0.85
    if chance.random() < 0.2:
        rig.contacts = rig.addresses[:1]
    for machine in rig.machines:
        world.after(chance.choice((0, 0.3)) * chance.random(), machine.start)
    if chance.random() < 0.8:
        rig.settle(rig.machines, 5 * TIMEOUT_S)
    for _ in range(chance.randint(2, 5)):
        _chatter(rig)
        rig.run(rig.network.delay_s * chance.uniform(0, 5))
        _strike(rig)
        rig.run(chance.choice((10 * rig.network.delay_s, TIMEOUT_S / 2, 2 * TIMEOUT_S)) * chance.random())
    _heal(rig)
    rig.check()


def one_bad_node_schedule(world: World) -> None:
    """One node has a fault that lasts. The rest hiccup, but all stay and get their messages through."""
    chance = world.random
    rig = Rig(world, chance.randint(3, 6), Timing(TIMEOUT_S, ticks_per_timeout=10))
    rig.network.closed_ports_refuse = chance.random() < 0.5
    for machine in rig.machines:
        machine.start()
    rig.settle(rig.machines, 5 * TIMEOUT_S)
    rig.run(0.1 + chance.random() * rig.timing.tick_s)
    bad, *rest = chance.sample(rig.machines, len(rig.machines))
    stays, others = [machine.stay for machine in rest], [machine.address for machine in rest]
    fault, cut = chance.choice(("deaf", "mute", "both", "pause", "kill", "loss")), chance.choice(list(Cut))
    world.note("%s: %s (%s)", bad.name, fault, cut.value)
    if fault in ("deaf", "both"):
        block(rig.network, others, [bad.address], cut)
    if fault in ("mute", "both"):
        block(rig.network, [bad.address], others, cut)
    if fault == "pause":
        bad.pause(10 * TIMEOUT_S)
    elif fault == "kill":
        bad.kill()
    elif fault == "loss":
        rig.network.loss[bad.address] = 0.2
    for machine in rig.machines:
        machine.say(large=chance.random() < 0.5)
    for _ in range(4):
        chance.choice(rest).pause(TIMEOUT_S * chance.uniform(0, 0.25))
        rig.run(TIMEOUT_S)
    if any(stay.ended for stay in stays):
        raise Violation(f"The fault of {bad.name} cost another node.")
    if not _heard_each_other(rest):
        raise Violation(f"The fault of {bad.name} still holds up the others.")
    rig.check()


def _chatter(rig: Rig) -> None:
    chance = rig.world.random
    for machine in chance.choices(rig.machines, k=2):
        machine.say(large=chance.random() < 0.3)
    if chance.random() < 0.3:
        chance.choice(rig.machines).announce(voteless=chance.randint(0, 3))


def _strike(rig: Rig) -> None:
    chance = rig.world.random
    machine, other = chance.sample(rig.machines, 2)
    kinds = ("network", "heal", "kill", "stop", "start", "restart", "pause", "expel", "trap", "give up")
    match chance.choices(kinds, (7, 3, 1, 1, 2, 1, 2, 1, 6, 0.3))[0]:
        case "network":
            disturb(rig.network, rig.addresses, TIMEOUT_S)
        case "heal":
            rig.world.note("network: healed")
            rig.network.heal()
        case "kill":
            machine.kill()
        case "stop":
            for one in chance.sample(rig.machines, chance.choice((1, 1, 2, len(rig.machines)))):
                one.stop()
        case "start":
            for one in rig.machines:
                one.start()
        case "restart":
            machine.kill()
            machine.start()
        case "pause":
            machine.pause(TIMEOUT_S * chance.uniform(0.1, 2))
        case "expel" if machine.active:
            machine.active.expel(other.stay.incarnation)
        case "trap":
            kind = chance.choice((Prepare, Promise, Accept, Accepted, Roster, Roster, Order, Order, Stable))
            for one in rig.machines:
                _set_trap(rig, one, kind)
            if kind in (Order, Stable):
                other.announce(voteless=chance.randint(0, 4))
            else:
                chance.choice((other.kill, other.stop, other.stop))()
                rig.world.after(TIMEOUT_S * chance.random(), other.start)
            rig.run(2 * TIMEOUT_S * chance.random())
        case "give up" if machine.active:
            machine.active.give_up()


def _set_trap(rig: Rig, machine: Machine, kind: type[Packet]) -> None:
    """A fault in the middle of a ballot or a broadcast, when only some have been told."""
    chance, process = rig.world.random, machine.process
    if process is None:
        return

    def spring(packet: Packet) -> None:
        if isinstance(packet, kind) and chance.random() < 0.4:
            for one in rig.machines:
                if one.process and (one is machine or chance.random() < 0.7):
                    one.process.before_send = None
            if chance.random() < 0.3:
                machine.kill()
            else:
                rig.world.note("%s is cut off before a %s", machine.name, kind.__name__)
                others = [address for address in rig.addresses if address != machine.address]
                partition(rig.network, [machine.address], others)

    process.before_send = spring


def _heal(rig: Rig) -> None:
    rig.world.note("network: healed for good")
    rig.network.heal()
    for machine in rig.machines:
        if machine.process:
            machine.process.before_send = None
    deadline = rig.world.now + HEALING_TIMEOUTS * TIMEOUT_S
    while not _everyone_is_heard(rig):
        if rig.world.now > deadline:
            troubles = {one.name: one.process and one.process.report().trouble for one in rig.machines}
            raise Violation(f"The healed network has no working group of everyone: {troubles}")
        for machine in rig.machines:
            machine.start()
        rig.run(TIMEOUT_S / 8)


def _everyone_is_heard(rig: Rig) -> bool:
    if not rig.together(rig.machines):
        return False
    for machine in rig.machines:
        machine.say()
    for _ in range(10):
        rig.run(10 * rig.network.delay_s)
        if _heard_each_other(rig.machines):
            return rig.together(rig.machines)
    return False


def _heard_each_other(machines: list[Machine]) -> bool:
    return all(
        listener.stay.heard.get(speaker.stay.incarnation, [])[-1:] == speaker.stay.sent[-1:] != []
        for listener in machines
        for speaker in machines
    )
