"""The shipped knet core in virtual time, with the plain methods of a driver."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from sheepgroup.driver import Event, Incarnation, Report
from sheepgroup_drivers.knet.core import Core
from sheepgroup_drivers.knet.effects import Connect, Contact, Forget, Send, Warn
from sheepgroup_drivers.knet.messages import Heartbeat, Hello, Packet, PeerId, ViewConfig
from sheepgroup_drivers.knet.timing import NEVER, Timing
from simulators.knet.network import ModelTransport, PacketNetwork


class KnetProcess:
    def __init__(
        self,
        network: PacketNetwork,
        name: str,
        address: str,
        contacts: Sequence[str],
        timing: Timing,
        deliver: Callable[[Sequence[Event]], None],
    ) -> None:
        self._world = network.world
        self._deliver = deliver
        self._timer_at = NEVER
        self._step_due = False
        self._held: list[tuple[Callable[..., None], tuple[Any, ...]]] = []
        self._left: Callable[[], None] | None = None
        self.transport = transport = ModelTransport(
            network, name, address, self._notify_core, self._on_tcp_closed
        )
        self.core = Core(transport.id, name, (address,), contacts, timing, transport.stalled_since)
        self.warnings: list[str] = []
        self.before_send: Callable[[Packet], None] | None = None
        """Called for each receiver of a reliable packet; it may kill the process between two of them."""
        self._step_soon()

    def join(self, incarnation: Incarnation) -> None:
        self.core.join(self._world.now, incarnation)
        self._step_soon()

    def leave(self, done: Callable[[], None]) -> None:
        self._left = done
        self.core.leave(self._world.now)
        self._step_soon()

    def send(self, payload: bytes) -> None:
        self.core.send(payload)
        self._step_soon()

    def expel(self, member: Incarnation) -> None:
        self.core.expel(self._world.now, member)
        self._step_soon()

    def set_zones(self, zones: Mapping[Incarnation, str]) -> None:
        self.core.set_zones(zones)

    def set_standing(self, admitted: frozenset[Incarnation], running: bool) -> None:
        self.core.set_standing(admitted, running)
        self._step_soon()

    def give_up(self) -> None:
        self.core.give_up(self._world.now)
        self._step_soon()

    def lease_until(self) -> float:
        return self.core.lease_until(self._world.now)

    def confirmed_at(self) -> float:
        return self.core.confirmed_at(self._world.now)

    @property
    def timeout_s(self) -> float:
        return self.core.timeout_s

    def report(self) -> Report:
        return self.core.report(self._world.now)

    def kill(self) -> None:
        self.transport.alive = False
        self.transport.network.close_tcp(self.transport)

    def pause(self) -> None:
        self.transport.paused = True

    def resume(self) -> None:
        self.transport.paused = False
        self.transport.network.retry_soon()
        # The timer and the socket are both ready, and either may be served first.
        if self._world.random.random() < 0.5:
            self._step()
        held, self._held = self._held, []
        for method, arguments in held:
            method(self.core, self._world.now, *arguments)
        self._step()

    def _on_tcp_closed(self, peer: PeerId) -> None:
        if (watched_member := self.core.watched_member) and watched_member.peer == peer:
            self.core.probe(peer)
            self._step()

    def _notify_core(self, method: Callable[..., None], *arguments: Any) -> None:
        transport, world = self.transport, self._world
        if not transport.alive:
            return
        if transport.paused:
            self._held.append((method, arguments))
            return
        if world.tracing and not isinstance(arguments[-1], Heartbeat | Hello):
            sender = transport.network.transports[arguments[0]].name
            world.note(
                "%s: %s from %s %.160s", transport.name, method.__name__, sender, _brief(arguments[1:])
            )
        method(self.core, world.now, *arguments)
        if world.random.random() < 0.1:
            self._step_soon(transport.network.delay_s)
        else:
            self._step()

    def _step_soon(self, delay_s: float = 0.0) -> None:
        if not self._step_due:
            self._step_due = True
            self._world.after(delay_s, self._on_call)

    def _on_call(self) -> None:
        self._step_due = False
        self._step()

    def _on_timer(self, at: float) -> None:
        if at == self._timer_at:
            self._timer_at = NEVER
            self._step()

    def _step(self) -> None:
        core, transport = self.core, self.transport
        if not transport.alive or transport.paused:
            return
        core.advance(self._world.now)
        if core.output.effects:
            self._apply_effects()
        if core.deadline < self._timer_at:
            self._timer_at = core.deadline
            self._world.at(core.deadline, self._on_timer, core.deadline)
        if core.output.events and transport.alive:
            self._deliver(core.output.take_events())
        if self._left and core.idle and transport.alive and not transport.paused:
            left, self._left = self._left, None
            left()

    def _apply_effects(self) -> None:
        transport = self.transport
        for effect in self.core.output.take_effects():
            match effect:
                case Send():
                    self._send(effect.peers, effect.packet)
                case Connect():
                    transport.connect(effect.peer)
                case Forget():
                    transport.forget(effect.peer)
                case Contact():
                    transport.contact(effect.address, effect.wanted)
                case Warn():
                    self.warnings.append(effect.text)

    def _send(self, peers: Sequence[PeerId], packet: Packet) -> None:
        transport = self.transport
        if isinstance(packet, ViewConfig):
            transport.network.check_decision(packet)
        for peer in peers:
            if self.before_send and packet.reliable:
                self.before_send(packet)
            if transport.alive:
                transport.send(peer, packet)


def _brief(value: object) -> str:
    """Short enough for a trace: ids by their first bytes, members by their names."""
    if isinstance(value, bytes):
        return value[:2].hex()
    if isinstance(value, tuple):
        return f"({' '.join(map(_brief, value))})"
    if name := getattr(value, "name", None):
        return str(name)
    if fields := getattr(value, "__struct_fields__", None):
        return type(value).__name__ + _brief(tuple(getattr(value, field) for field in fields))
    return str(value)
