"""Simulated transports that number their messages, and check each one that arrives."""

import random
import struct
from collections import Counter, defaultdict

from sheepgroup_drivers.knet.transport.events import Datagram, PeerUp, Received, Reset
from sheepgroup_drivers.knet.transport.options import KnetOptions, LinkOptions
from simulators.network import KEY, DatagramNetwork, Path, SimulatedTransport
from simulators.world import Violation

MESSAGE_HEADER = struct.Struct("!II")
NOISE = random.Random(0).randbytes((2 << 20) + 256)


def message(number, size):
    start = number % 251
    return MESSAGE_HEADER.pack(number, size) + NOISE[start : start + size - MESSAGE_HEADER.size]


def host(node, link=0, ipv6=False):
    return f"fd00:{link}::{node + 1}" if ipv6 else f"10.0.{link}.{node + 1}"


class Talker(SimulatedTransport):
    def __init__(self, network, number, priorities=(0,), mtu=0, keys=(KEY,), ipv6=False):
        self.hosts = [host(number, link, ipv6) for link in range(len(priorities))]
        self.options = KnetOptions(mtu, tuple(map(LinkOptions, self.hosts, priorities, strict=False)))
        address = f"[{self.hosts[0]}]:7000" if ipv6 else f"{self.hosts[0]}:7000"
        super().__init__(network, f"n{number}", address, self._check, self.options, keys)
        self.events = []
        """All but messages and datagrams."""
        self.sent, self.heard = Counter(), Counter()
        self.heard_at = []
        self.datagrams = defaultdict(dict)
        self._up, self._may_skip = set(), set()

    def say(self, other, size):
        self.send(other.id, message(self.sent[other.id], size))
        self.sent[other.id] += 1

    def forget(self, peer):
        super().forget(peer)
        self._ended(peer)

    def abandon(self, other):
        """Forgets the other. If that has received nothing yet, it may miss messages without a `Reset`."""
        self.forget(other.id)
        if not other.heard[self.id]:
            other._may_skip.add(self.id)

    def knows(self, other):
        return other.id in self._up

    def has_all_from(self, other):
        return self.heard[other.id] == other.sent[self.id]

    def link(self, other, number=0):
        (link,) = (link for link in self.links() if (link.peer, link.link) == (other.name, number))
        return link

    def _ended(self, peer):
        self._up.discard(peer)
        self._may_skip.add(peer)

    def _check(self, events):
        for event in events:
            if isinstance(event, Received | Datagram) and event.peer not in self._up:
                raise Violation(f"{self.name} heard from a peer that is not up")
            if isinstance(event, Received):
                self._check_message(event)
            elif isinstance(event, Datagram):
                if event.payload in self.datagrams[event.peer]:
                    raise Violation(f"{self.name} got the datagram {event.payload} twice")
                self.datagrams[event.peer][event.payload] = self.world.now
            else:
                self.world.note("%s: %s", self.name, event)
                self.events.append(event)
                if isinstance(event, PeerUp):
                    self._up.add(event.peer)
                elif isinstance(event, Reset):
                    self._ended(event.peer)

    def _check_message(self, event):
        number, size = MESSAGE_HEADER.unpack_from(event.payload)
        due = self.heard[event.peer]
        if number < due or (number > due and event.peer not in self._may_skip):
            raise Violation(f"{self.name} got message {number} when {due} was due")
        if event.payload != message(number, size):
            raise Violation(f"{self.name} got message {number} damaged")
        self._may_skip.discard(event.peer)
        self.heard[event.peer] = number + 1
        self.heard_at.append(self.world.now)


def pair(world, path=Path, **options):
    """Two connected transports that have found their MTU. The first dialled the second."""
    network = DatagramNetwork(world, path)
    a, b = Talker(network, 0, **options), Talker(network, 1, **options)
    a.contact(b.addresses[0])
    assert world.run(5, lambda: a.knows(b) and b.knows(a))
    world.run(1)
    return network, a, b


def longest_stall_s(world, sender, receiver, duration_s, sizes=(8 << 10, 128 << 10)):
    """Sends each message as soon as the one before has arrived."""
    end, longest = world.now + duration_s, 0.0
    while world.now < end:
        began = world.now
        sender.say(receiver, sizes[sender.sent[receiver.id] % len(sizes)])
        assert world.run(30, lambda: receiver.has_all_from(sender))
        longest = max(longest, world.now - began)
        world.run(0.02)
    return longest
