"""Random faults on every path, and then a healthy network on which messages and links must recover."""

import itertools

import pytest

from sheepgroup_drivers.knet.transport import wire
from sheepgroup_drivers.knet.transport.events import Reset
from sheepgroup_drivers.knet.transport.seal import ReplayWindow
from sheepgroup_drivers.knet.transport.send_stream import SendStream
from simulators.network import DatagramNetwork
from simulators.world import ScheduleFailed, Violation, run_batch, run_seed
from tests.simulation.transport_rig import Talker

SIZES = (8, 100, 100, 1400, 8 << 10, 8 << 10, 128 << 10)


class Schedule:
    def __init__(self, world):
        self.world, self.random = world, world.random
        self.network = DatagramNetwork(world)
        self.ipv6 = self.random.random() < 0.2
        self.floor = 1280 if self.ipv6 else 576
        self.priorities = [self.random.randrange(2) for _ in range(self.random.choice([1, 1, 2, 3]))]
        self.nodes = [self.start(0), self.start(1)]
        self.beats = itertools.count()
        self.forgetful = self.random.random() < 0.3
        self.recorded = []
        self.network.taps.append(self.record)

    def start(self, number):
        return Talker(self.network, number, self.priorities, ipv6=self.ipv6)

    def record(self, source, destination, datagram):
        if len(datagram) > self.floor - (48 if self.ipv6 else 28) and not datagram[0] & 0x80:
            raise Violation("A greeting is larger than the smallest MTU")
        if self.random.random() < 0.05:
            self.recorded.append((source, destination, [datagram]))

    def paths(self, sender, receiver):
        return [self.network.paths[hosts] for hosts in zip(sender.hosts, receiver.hosts, strict=True)]

    def step(self):
        choice = self.random.choice
        sender, receiver = self.random.sample(self.nodes, 2)
        roll = self.random.random()
        if roll < 0.45:
            for _ in range(choice([1, 1, 5])):
                sender.say(receiver, choice(SIZES))
        elif roll < 0.55:
            sender.send_datagram(receiver.id, next(self.beats).to_bytes(4))
        elif roll < 0.85:
            self.change(choice(self.paths(sender, receiver)))
        elif roll < 0.93 and self.recorded:
            for replay in self.random.choices(self.recorded, k=5):
                self.network.send(*replay)
        elif self.forgetful and roll < 0.98:
            self.world.note("%s forgets", sender.name)
            sender.abandon(receiver)
        elif self.forgetful:
            self.world.note("%s restarts", sender.name)
            number = self.nodes.index(sender)
            sender.close()
            self.nodes[number] = self.start(number)
            self.nodes[number].contact(receiver.addresses[0])

    def change(self, path):
        choice = self.random.choice
        name, value = choice(
            [
                ("loss", choice([0, 0.02, 0.2, 0.5])),
                ("duplication", choice([0, 0.3])),
                ("jitter_s", choice([0, 0.002, 0.05])),
                ("delay_s", choice([0.0001, 0.005, 0.05])),
                ("mtu", choice([self.floor, 1500, 9000, 65535, self.random.randrange(self.floor, 10_000)])),
                ("filters_trains", not path.filters_trains),
                ("cut", not path.cut),
            ]
        )
        self.world.note(
            "%s becomes %s on %s", name, value, [k for k, v in self.network.paths.items() if v is path]
        )
        setattr(path, name, value)

    def run(self):
        self.nodes[0].contact(self.nodes[1].addresses[0])
        for _ in range(30):
            self.step()
            self.world.run(self.random.choice([0, 0.001, 0.02, 0.1, 0.3]))
        self.world.note("calm")
        for path in self.network.paths.values():
            path.loss, path.cut, path.jitter_s, path.delay_s = 0, False, 0, min(path.delay_s, 0.005)
        self.world.run(3)
        for sender, receiver in itertools.permutations(self.nodes):
            sender.say(receiver, 8 << 10)
        self.world.run(2)
        for sender, receiver in itertools.permutations(self.nodes):
            self.check(sender, receiver)

    def check(self, sender, receiver):
        if not receiver.has_all_from(sender) or sender.backlog(receiver.id):
            raise Violation(f"{receiver.name} still lacks messages")
        if not self.forgetful and any(isinstance(event, Reset) for event in sender.events):
            raise Violation("A stream was reset without cause")
        there, back = self.paths(sender, receiver), self.paths(receiver, sender)
        for number, paths in enumerate(zip(there, back, strict=True)):
            link = sender.link(receiver, number)
            if not link.up or [link.mtu, link.mtu_in] != [min(path.mtu, wire.MAX_MTU) for path in paths]:
                raise Violation(f"{sender.name} shows {link} for {paths}")
            if link.active != (number == self.priorities.index(max(self.priorities))):
                raise Violation(f"{sender.name} has not gone back to its best link: {link}")


def schedule(world):
    Schedule(world).run()


@pytest.mark.soak
def test_messages_arrive_once_and_in_order_and_links_recover():
    run_batch(schedule, quick=60)


@pytest.mark.parametrize(
    ("owner", "name", "fault", "complaint"),
    [
        (ReplayWindow, "admit", lambda self, number, count=1: True, "twice"),
        (SendStream, "_gaps", lambda self, start, end: [], "lacks messages"),
    ],
)
def test_a_planted_fault_is_caught(monkeypatch, owner, name, fault, complaint):
    monkeypatch.setattr(owner, name, fault)
    with pytest.raises(ScheduleFailed, match=complaint):
        for seed in range(100):
            run_seed(schedule, seed)
