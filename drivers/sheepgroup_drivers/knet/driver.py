"""The knet driver: the core, on the event loop and the UDP transport."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from sheepgroup.codec import Codec, DecodeError
from sheepgroup.driver import Driver, DriverError, DriverSettings, Event, Incarnation, Report
from sheepgroup_drivers.knet.core import Core
from sheepgroup_drivers.knet.effects import Connect, Contact, Forget, Send, Warn
from sheepgroup_drivers.knet.messages import AnyPacket, Member, Packet, PeerId
from sheepgroup_drivers.knet.timing import NEVER, Timing
from sheepgroup_drivers.knet.transport.address import parse_address
from sheepgroup_drivers.knet.transport.events import (
    Datagram,
    PeerUp,
    Received,
    Replaced,
    Reset,
    TransportEvent,
    Unreachable,
)
from sheepgroup_drivers.knet.transport.options import KnetOptions
from sheepgroup_drivers.knet.transport.udp import UdpTransport
from sheepgroup_drivers.port_monitor import PortMonitor

log = logging.getLogger(__name__)
PACKETS = Codec[Packet](AnyPacket)
_REFUSAL_S = 0.005
"""How long a probed member's port is given to refuse the heartbeat, before TCP is dialled again."""


class KnetDriver(Driver):
    options_type = KnetOptions
    default_timeout_s = 0.75

    def __init__(
        self,
        settings: DriverSettings,
        deliver: Callable[[Sequence[Event]], None],
        fail: Callable[[DriverError], None],
    ) -> None:
        super().__init__(settings, deliver, fail)
        given = settings.target.split(",")
        for address in given:
            parse_address(address)
        self._transport = transport = UdpTransport(settings, self._step)
        self._core = Core(
            transport.id,
            settings.name,
            transport.addresses,
            (*given, *settings.known_peers),
            Timing(settings.timeout_s, adaptive=settings.adaptive),
            transport.stalled_since,
        )
        self._open = False
        self._step_due = False
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = NEVER
        self._stepped = asyncio.Event()
        self._last_unreadable_peer: PeerId | None = None
        self._watched: Member | None = None
        self._watching: asyncio.Task[None] | None = None

    async def open(self) -> None:
        await self._transport.open()
        self._open = True
        self._step_soon()

    async def close(self) -> None:
        self._shut()

    def _shut(self) -> None:
        if self._open:
            self._open = False
            self._transport.close()
        if self._timer:
            self._timer.cancel()
        self._set_watched(None)
        self._core.leave(time.monotonic())
        self._stepped.set()

    def join(self, incarnation: Incarnation) -> None:
        self._core.join(time.monotonic(), incarnation)
        self._step_soon()

    async def leave(self) -> None:
        self._core.leave(time.monotonic())
        self._step_soon()
        await self._until(lambda: self._core.idle)

    def send(self, payload: bytes) -> None:
        self._core.send(payload)
        self._step_soon()

    async def drain(self) -> None:
        if not self._core.has_room:
            await self._until(lambda: self._core.has_room)

    def expel(self, member: Incarnation) -> None:
        self._core.expel(time.monotonic(), member)
        self._step_soon()

    def lease_until(self) -> float:
        return self._core.lease_until(time.monotonic())

    @property
    def lease_s(self) -> float:
        return self.settings.patience_s

    @property
    def timeout_s(self) -> float:
        return self._core.timeout_s

    def confirmed_at(self) -> float:
        return self._core.confirmed_at(time.monotonic())

    def set_zones(self, zones: Mapping[Incarnation, str]) -> None:
        self._core.set_zones(zones)

    def set_standing(self, admitted: frozenset[Incarnation], running: bool) -> None:
        self._core.set_standing(admitted, running)
        self._step_soon()

    def give_up(self) -> None:
        self._core.give_up(time.monotonic())
        self._step_soon()

    def reconfigure(self, options: Any) -> None:
        self._transport.reconfigure(options)
        self.settings = replace(self.settings, options=options)

    def report(self) -> Report:
        report = self._core.report(time.monotonic())
        notices = (*report.notices, *self._transport.notices())
        return Report(report.trouble, notices, self._transport.links(), report.other_group)

    async def _until(self, condition: Callable[[], bool]) -> None:
        while self._open and not condition():
            self._stepped.clear()
            await self._stepped.wait()

    def _set_watched(self, watched_member: Member | None) -> None:
        if self._watching:
            self._watching.cancel()
        self._watched, self._watching = (
            watched_member,
            asyncio.create_task(self._watch(watched_member)) if watched_member else None,
        )

    async def _watch(self, watched_member: Member) -> None:
        """Probes the member whenever a TCP connection to it ends, to find a crash before the timeout."""
        monitor = PortMonitor(*parse_address(watched_member.addresses[0]), self.settings.patience_s)
        while True:
            await monitor.wait()
            self._core.probe(watched_member.peer)
            self._step()
            await asyncio.sleep(_REFUSAL_S)

    def _feed_core(self, events: Sequence[TransportEvent]) -> None:
        core, now = self._core, time.monotonic()
        for event in events:
            match event:
                case Received() | Datagram():
                    if packet := self._decode(event.peer, event.payload):
                        core.receive(now, event.peer, packet)
                case PeerUp():
                    core.peer_up(now, event.peer, event.name, event.addresses)
                case Unreachable():
                    core.unreachable(now, event.peer)
                case Replaced():
                    core.replaced(now, event.peer)
                case Reset():
                    core.reset(now, event.peer)

    def _decode(self, peer: PeerId, payload: bytes) -> Packet | None:
        try:
            return PACKETS.decode(payload)
        except DecodeError as error:
            if peer != self._last_unreadable_peer:
                self._last_unreadable_peer = peer
                log.warning("A peer sends what this version of knet cannot read: %s.", error)
            return None

    def _step_soon(self) -> None:
        if self._open and not self._step_due:
            self._step_due = True
            asyncio.get_running_loop().call_soon(self._step)

    def _on_timer(self) -> None:
        self._timer_at = NEVER
        self._step()

    def _step(self, news: Sequence[TransportEvent] = ()) -> None:
        self._step_due = False
        if not self._open:
            return
        core = self._core
        try:
            self._feed_core(news)
            core.advance(time.monotonic())
            self._apply_effects()
        except Exception as error:
            # The core may be half updated, and voting or serving on such a state could split the group.
            log.exception("knet has failed.")
            self._shut()
            self.fail(DriverError(f"The knet driver stopped on a fault of its own: {error!r}."))
            return
        # The timer is only ever moved earlier. Firing early costs one idle step, which is cheaper than
        # resetting it at every step.
        if core.deadline < self._timer_at:
            if self._timer:
                self._timer.cancel()
            self._timer_at = core.deadline
            self._timer = asyncio.get_running_loop().call_later(
                core.deadline - time.monotonic(), self._on_timer
            )
        if core.watched_member != self._watched:
            self._set_watched(core.watched_member)
        self._stepped.set()
        if events := core.output.take_events():
            self.deliver(events)

    def _apply_effects(self) -> None:
        transport, effects = self._transport, self._core.output.take_effects()
        for effect in effects:
            match effect:
                case Send():
                    send = transport.send if effect.packet.reliable else transport.send_datagram
                    payload = PACKETS.encode(effect.packet)
                    for peer in effect.peers:
                        send(peer, payload)
                case Connect():
                    transport.connect(effect.peer, effect.addresses)
                case Forget():
                    transport.forget(effect.peer)
                case Contact():
                    (transport.contact if effect.wanted else transport.drop_contact)(effect.address)
                case Warn():
                    log.warning("%s", effect.text)
        if effects:
            # Send before events are delivered, so that the peers need not wait for this node's group layer.
            transport.flush()
