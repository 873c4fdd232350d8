"""The transport's interface to its user, and its timer: the same on real sockets and in the simulator."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from math import inf

from sheepgroup.driver import Link
from sheepgroup_drivers.knet.transport.core import Transport
from sheepgroup_drivers.knet.transport.events import PeerId, Transmit, TransportEvent
from sheepgroup_drivers.knet.transport.options import KnetOptions

Deliver = Callable[[list[TransportEvent]], None]
"""Takes all the events of one burst. What it sends is packed together, and goes out when it returns."""


class TransportAdapter(ABC):
    """Runs a `Transport` on a subclass's clock and sockets. No public method calls `deliver`."""

    def __init__(self, core: Transport, deliver: Deliver) -> None:
        self.core = core
        self.id = core.id
        self.addresses = core.addresses
        self._deliver = deliver
        self._running = False
        self._timer_at = -inf
        """When the timer fires; -inf before the start and during `_dispatch`, which set it when done."""

    def contact(self, address: str) -> None:
        """Dials HOST:PORT whenever no live peer answers there."""
        self.core.contact(address)
        self._arm_timer()

    def drop_contact(self, address: str) -> None:
        self.core.drop_contact(address)

    def connect(self, peer: PeerId, addresses: Sequence[str]) -> None:
        """Tries to reach a peer that others have told of, until it is forgotten."""
        self.core.connect(peer, addresses)
        self._arm_timer()

    def send(self, peer: PeerId, payload: bytes) -> None:
        """Arrives once and in order, after any outage, unless the stream is reset."""
        self.core.send(peer, payload)
        self._arm_timer()

    def send_datagram(self, peer: PeerId, payload: bytes) -> None:
        """Arrives once or not at all, and waits for no message."""
        self.core.send_datagram(peer, payload)
        self._arm_timer()

    def forget(self, peer: PeerId) -> None:
        """Frees all that is kept for a peer. If it lives, it sees a `Reset`, and a new stream begins."""
        self.core.forget(peer)
        self._arm_timer()

    def backlog(self, peer: PeerId) -> int:
        """The bytes that the peer has not acknowledged."""
        return self.core.backlog(peer)

    def stalled_since(self, peer: PeerId) -> float:
        """Since when a backlog has stood with no byte of it acknowledged; infinite if there is none."""
        return self.core.stalled_since(peer)

    def last_heard(self, peer: PeerId) -> float:
        return self.core.last_heard(peer)

    def links(self) -> tuple[Link, ...]:
        return self.core.links(self._now())

    def notices(self) -> tuple[str, ...]:
        return self.core.notices.current(self._now())

    def reconfigure(self, options: KnetOptions) -> None:
        self.core.reconfigure(options)
        self._arm_timer()

    def flush(self) -> None:
        """Sends now what would otherwise be sent when the caller has returned."""
        if not self._running:
            return
        for transmit in self.core.poll(self._now()):
            self._transmit(transmit)
        while self.core.notices.lines:
            self._log(*self.core.notices.lines.pop(0))
        self._arm_timer()

    def _start(self) -> None:
        self._running, self._timer_at = True, inf
        self._arm_timer()

    def _dispatch(self) -> None:
        """Delivers the events of a burst of input, and then sends all that is due."""
        timer_at, self._timer_at = self._timer_at, -inf
        try:
            if events := self.core.take_events():
                self._deliver(events)
        finally:
            self._timer_at = timer_at
            self.flush()

    def _on_timer(self) -> None:
        self._timer_at = inf
        self._dispatch()

    def _arm_timer(self) -> None:
        if self._timer_at > -inf and self._running and (deadline := self.core.deadline) < self._timer_at:
            self._timer_at = deadline
            self._set_timer(deadline)

    @abstractmethod
    def _now(self) -> float: ...

    @abstractmethod
    def _set_timer(self, time: float) -> None:
        """Calls `_on_timer` at that time, and cancels the timer that was set before."""

    @abstractmethod
    def _transmit(self, transmit: Transmit) -> None: ...

    @abstractmethod
    def _log(self, warning: bool, line: str) -> None: ...
