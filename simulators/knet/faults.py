"""Network faults for the knet simulator."""

import itertools
from collections.abc import Iterable, Sequence

from simulators.knet.network import Cut, PacketNetwork


def block(
    network: PacketNetwork, senders: Iterable[str], receivers: Iterable[str], cut: Cut = Cut.DROP
) -> None:
    network.cuts.update(dict.fromkeys(itertools.product(senders, receivers), cut))


def partition(network: PacketNetwork, *sides: Sequence[str], cut: Cut = Cut.DROP) -> None:
    """No side hears another. An address that is on no side still talks to all."""
    for senders, receivers in itertools.permutations(sides, 2):
        block(network, senders, receivers, cut)


def inject_fault(network: PacketNetwork, addresses: Sequence[str], timeout_s: float) -> None:
    """Starts one random fault, which lasts until the network is healed."""
    world = network.world
    rng = world.random
    order = rng.sample(addresses, len(addresses))
    split = rng.randint(1, len(order) - 1)
    left, right = order[:split], order[split:]
    cut = rng.choice((Cut.DROP, Cut.DROP, Cut.DROP, Cut.REJECT, Cut.STREAM))
    shape = rng.choice(("split", "even", "shatter", "one-way", "overlap", "tangle", "flap", "loss", "reset"))
    world.note("network: %s %s | %s (%s)", shape, left, right, cut.value)
    match shape:
        case "split":
            partition(network, left, right, cut=cut)
        case "even":
            partition(network, order[::2], order[1::2], cut=cut)
        case "shatter":
            partition(network, *([address] for address in order), cut=cut)
        case "one-way":
            block(network, left, right, cut)
        case "overlap":
            partition(network, left, right[1:] or right, cut=cut)
        case "tangle":
            ways = itertools.permutations(order, 2)
            network.cuts.update({way: cut for way in ways if rng.random() < 0.3})
        case "flap":
            period_s = timeout_s * rng.uniform(0.1, 1.3)
            _flap(network, left, right, cut, period_s, 3)
        case "loss":
            network.loss[order[0]] = rng.choice((0.2, 0.5))
        case "reset":
            one, other = (network.by_address.get(address) for address in order[:2])
            if one and other and one.alive and not one.paused:
                one.reset(other.id)


def _flap(
    network: PacketNetwork, left: list[str], right: list[str], cut: Cut, period_s: float, times: int
) -> None:
    heal_count = network.heal_count

    def down(remaining: int) -> None:
        if network.heal_count == heal_count:
            partition(network, left, right, cut=cut)
            network.world.after(period_s, up, remaining)

    def up(remaining: int) -> None:
        for way in [*itertools.product(left, right), *itertools.product(right, left)]:
            network.cuts.pop(way, None)
        network.retry_soon()
        if remaining:
            network.world.after(period_s * network.world.random.random(), down, remaining - 1)

    down(times)
