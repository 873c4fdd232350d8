"""Ways to break a model network, chosen by chance."""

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


def disturb(network: PacketNetwork, addresses: Sequence[str], timeout_s: float) -> None:
    """One fault of any shape, which lasts until the network is healed."""
    world = network.world
    chance = world.random
    order = chance.sample(addresses, len(addresses))
    split = chance.randint(1, len(order) - 1)
    left, right = order[:split], order[split:]
    cut = chance.choice((Cut.DROP, Cut.DROP, Cut.DROP, Cut.REJECT, Cut.STREAM))
    shape = chance.choice(
        ("split", "even", "shatter", "one-way", "overlap", "tangle", "flap", "loss", "reset")
    )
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
            network.cuts.update({way: cut for way in ways if chance.random() < 0.3})
        case "flap":
            period_s = timeout_s * chance.uniform(0.1, 1.3)
            _flap(network, left, right, cut, period_s, 3)
        case "loss":
            network.loss[order[0]] = chance.choice((0.2, 0.5))
        case "reset":
            one, other = (network.residents.get(address) for address in order[:2])
            if one and other and one.alive and not one.paused:
                one.reset(other.id)


def _flap(
    network: PacketNetwork, left: list[str], right: list[str], cut: Cut, period_s: float, times: int
) -> None:
    healings = network.healings

    def down(remaining: int) -> None:
        if network.healings == healings:
            partition(network, left, right, cut=cut)
            network.world.after(period_s, up, remaining)

    def up(remaining: int) -> None:
        for way in [*itertools.product(left, right), *itertools.product(right, left)]:
            network.cuts.pop(way, None)
        network.stir()
        if remaining:
            network.world.after(period_s * network.world.random.random(), down, remaining - 1)

    down(times)
