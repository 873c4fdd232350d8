"""A model of what the knet transport promises, on a network that a schedule can break.

It moves whole packets and has no timers of its own, which makes a schedule cheap. The transport itself is
simulated, datagram by datagram, in `simulators.network`.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from sheepgroup_drivers.knet.core import Core
from sheepgroup_drivers.knet.messages import GroupId, Packet, PeerId, ViewConfig
from sheepgroup_drivers.knet.timing import NEVER
from simulators.world import Violation, World

_RESEND_S = 0.25


class Cut(Enum):
    DROP = "drop"
    REJECT = "reject"
    """As a firewall does: the sender is told that the port is unreachable."""
    STREAM = "stream"
    """Small datagrams pass, and the reliable stream does not."""


@dataclass(slots=True)
class _Stream:
    """One side of a session. Both sides hold the same `session` until one forgets the other."""

    address: str
    session: object = None
    unsent: deque[Packet] = field(default_factory=deque)
    stalled_since: float = NEVER
    last_arrival: float = 0.0


class ModelTransport:
    """One process's transport.

    `notify_core(method, *arguments)` hands its core an event. `on_tcp_closed` takes a peer whose TCP port has
    closed.
    """

    def __init__(
        self,
        network: PacketNetwork,
        name: str,
        address: str,
        notify_core: Callable[..., None],
        on_tcp_closed: Callable[[PeerId], None],
    ) -> None:
        self.network = network
        self.id: PeerId = network.world.random.randbytes(16)
        self.name = name
        self.address = address
        self.notify_core = notify_core
        self.on_tcp_closed = on_tcp_closed
        self.alive = True
        self.paused = False
        self.contacts: dict[str, None] = {}
        self.streams: dict[PeerId, _Stream] = {}
        network.transports[self.id] = network.by_address[address] = self
        network.retry_soon()

    def stalled_since(self, peer: PeerId) -> float:
        stream = self.streams.get(peer)
        return stream.stalled_since if stream else NEVER

    def contact(self, address: str, wanted: bool) -> None:
        if wanted:
            self.contacts[address] = None
            self.network.retry_soon()
        else:
            self.contacts.pop(address, None)

    def connect(self, peer: PeerId) -> _Stream:
        if peer not in self.streams:
            self.streams[peer] = _Stream(self.network.transports[peer].address)
            self.network.retry_soon()
        return self.streams[peer]

    def forget(self, peer: PeerId) -> None:
        self.streams.pop(peer, None)
        self.network.retry_soon()

    def reset(self, peer: PeerId) -> None:
        """The stream to this peer ends, as it does when its backlog overflows."""
        if peer in self.streams:
            self.forget(peer)
            self.connect(peer)
            self.notify_core(Core.reset, peer)

    def send(self, peer: PeerId, packet: Packet) -> None:
        if packet.reliable:
            stream = self.connect(peer)
            stream.unsent.append(packet)
            self.network.flush_stream(self, self.network.transports[peer], stream)
        elif (known := self.streams.get(peer)) and known.session:
            self.network.send_datagram(self, self.network.transports[peer], known.session, packet)


class PacketNetwork:
    def __init__(self, world: World) -> None:
        self.world = world
        self.transports: dict[PeerId, ModelTransport] = {}
        self.by_address: dict[str, ModelTransport] = {}
        self.cuts: dict[tuple[str, str], Cut] = {}
        """By the addresses of sender and receiver. Call `retry_soon` after a change."""
        self.loss: dict[str, float] = {}
        self.delay_s = 0.001
        self.jitter = 0.8
        """How far a packet's delay may be from `delay_s`, as a share of it."""
        self.closed_ports_refuse = True
        self.tcp_passes = True
        self.heal_count = 0
        self._retry_due = False
        self._decided: dict[tuple[GroupId, int], ViewConfig] = {}

    def check_decision(self, config: ViewConfig) -> None:
        """Fails if a view is decided in two ways, even if no member changes or lives to deliver it."""
        if self._decided.setdefault((config.group, config.view), config) != config:
            raise Violation(f"The group split: view {config.view - 1} has two successors.")

    def heal(self) -> None:
        self.heal_count += 1
        self.cuts.clear()
        self.loss.clear()
        self.retry_soon()

    def retry_soon(self) -> None:
        """Call after a change that may let a handshake or a waiting stream through."""
        if not self._retry_due:
            self._retry_due = True
            self.world.after(3 * self._delay(), self._retry)

    def close_tcp(self, dead: ModelTransport) -> None:
        for other in self.by_address.values() if self.tcp_passes and self.closed_ports_refuse else ():
            if self._both_ways(dead, other):
                self.world.after(self._delay(), other.on_tcp_closed, dead.id)

    def _delay(self) -> float:
        return self.delay_s * (1 + self.jitter * (2 * self.world.random.random() - 1))

    def _lost(self, sender: ModelTransport, receiver: ModelTransport) -> bool:
        loss = self.loss and max(self.loss.get(sender.address, 0.0), self.loss.get(receiver.address, 0.0))
        return bool(loss and self.world.random.random() < loss)

    def _retry(self) -> None:
        self._retry_due = False
        for one in [
            transport for transport in self.by_address.values() if transport.alive and not transport.paused
        ]:
            for other in list(self.by_address.values()):
                stream = one.streams.get(other.id)
                if other is one or not other.alive or other.paused:
                    continue
                if stream and self._in_session(other, one.id, stream.session):
                    self.flush_stream(one, other, stream)
                elif (stream or other.address in one.contacts) and self._both_ways(one, other):
                    self._handshake(one, other)

    def _both_ways(self, one: ModelTransport, other: ModelTransport) -> bool:
        ways = (one.address, other.address), (other.address, one.address)
        return all(self.cuts.get(way, Cut.STREAM) is Cut.STREAM for way in ways)

    @staticmethod
    def _in_session(transport: ModelTransport, peer: PeerId, session: object) -> bool:
        stream = transport.streams.get(peer)
        return bool(session and stream and stream.session is session)

    def _handshake(self, one: ModelTransport, other: ModelTransport) -> None:
        session = object()
        news: list[tuple[Any, ...]] = []
        for side, peer in (one, other), (other, one):
            stream = side.streams.get(peer.id)
            if stream is None or stream.session:
                if stream:
                    news.append((side, Core.reset, peer.id))
                stream = side.streams[peer.id] = _Stream(peer.address)
            stream.session = session
            for earlier, old in side.streams.items():
                if old.address == peer.address and earlier != peer.id:
                    news.append((side, Core.replaced, earlier))
            news.append((side, Core.peer_up, peer.id, peer.name, (peer.address,)))
        for side, *event in news:
            side.notify_core(*event)
        self.retry_soon()

    def flush_stream(self, sender: ModelTransport, receiver: ModelTransport, stream: _Stream) -> None:
        world = self.world
        blocked = (sender.address, receiver.address) in self.cuts or not receiver.alive or receiver.paused
        if blocked or not self._in_session(receiver, sender.id, stream.session):
            if stream.unsent:
                stream.stalled_since = min(stream.stalled_since, world.now)
            return
        stream.stalled_since = NEVER
        while stream.unsent:
            arrival = world.now + self._delay()
            while self._lost(sender, receiver):
                arrival += _RESEND_S * world.random.random()
            stream.last_arrival = max(stream.last_arrival, arrival)
            world.at(stream.last_arrival, self._arrive, sender, receiver, stream, stream.unsent.popleft())

    def _arrive(
        self, sender: ModelTransport, receiver: ModelTransport, stream: _Stream, packet: Packet
    ) -> None:
        # When the sender has died, its stream may break off at any packet.
        if not sender.alive and self.world.random.random() < 0.5:
            stream.session = None
        self._deliver_packet(sender, receiver, stream.session, packet)

    def send_datagram(
        self, sender: ModelTransport, receiver: ModelTransport, session: object, packet: Packet
    ) -> None:
        cut = self.cuts.get((sender.address, receiver.address)) if self.cuts else None
        if cut is Cut.DROP or (self.loss and self._lost(sender, receiver)):
            return
        if cut is not Cut.REJECT and receiver.alive:
            self.world.after(self._delay(), self._deliver_packet, sender, receiver, session, packet)
        elif cut is Cut.REJECT or (self.closed_ports_refuse and not self.by_address[receiver.address].alive):
            self.world.after(2 * self._delay(), sender.notify_core, Core.unreachable, receiver.id)

    def _deliver_packet(
        self, sender: ModelTransport, receiver: ModelTransport, session: object, packet: Packet
    ) -> None:
        if self._in_session(receiver, sender.id, session):
            receiver.notify_core(Core.receive, sender.id, packet)
