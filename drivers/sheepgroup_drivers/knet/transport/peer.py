"""The connection to one other process: its session, its stream, and the links that carry them."""

from collections.abc import Sequence
from math import inf

from msgspec import Struct, field

from sheepgroup.driver import Link
from sheepgroup_drivers.knet.transport import wire
from sheepgroup_drivers.knet.transport.address import format_address
from sheepgroup_drivers.knet.transport.events import (
    Datagram,
    PeerUp,
    Received,
    Transmit,
    TransportEvent,
)
from sheepgroup_drivers.knet.transport.handshake import Handshaker, HandshakeState
from sheepgroup_drivers.knet.transport.link import LinkState, ProbeIntervals
from sheepgroup_drivers.knet.transport.notices import Notices
from sheepgroup_drivers.knet.transport.receive_stream import ReceiveStream
from sheepgroup_drivers.knet.transport.seal import Session
from sheepgroup_drivers.knet.transport.send_stream import SendStream
from sheepgroup_drivers.knet.transport.wire import CONTROLS, INTRODUCTIONS, OVERHEAD_BYTES, Ack, Ping

FAILBACK_DELAY_S = 3.0
"""How long a better link must have been up before traffic goes back to it."""
TOGETHER_S = 0.5
"""A link that came up at most this long after the active one is as proven, and need not wait for failback."""
BUSY_S = 3.0
"""How long after its last traffic the active link is still pinged at the fast rate."""
PTO_BYTES = wire.MAX_DATAGRAM_BYTES


class PeerContext(Struct):
    """The state that a transport shares with all its peers."""

    handshaker: Handshaker
    introduction: bytes
    priorities: Sequence[int]
    fixed_mtu: int
    notices: Notices
    intervals: ProbeIntervals = field(default_factory=ProbeIntervals)
    events: list[TransportEvent] = []
    transmits: list[Transmit] = []


class Peer:
    def __init__(self, handshake: HandshakeState, context: PeerContext) -> None:
        self.id = handshake.id
        self.handshake = handshake
        self.name: str | None = None
        self.last_heard = -inf
        self.wake_at = inf
        self.replaced = False
        self.known_to_user = False
        """If so, the user will call `forget`. If not, the transport drops the peer once it is silent."""
        self.links = [LinkState(number, context.intervals) for number in range(len(context.priorities))]
        self.active = self.links[0]
        self._context = context
        self._ack_link = self.active
        self._had_traffic = False
        self._busy_until = -inf
        self.end_session()

    def end_session(self) -> None:
        self.session: Session | None = None
        self.send_stream = SendStream()
        self.send_stream.add(self._context.introduction)
        self._receive_stream = ReceiveStream()
        self._introduced = False
        for link in self.links:
            link.restart()

    def begin_session(self, session: Session) -> None:
        self.session = session
        for link in self.links:
            link.restart()

    def set_addresses(self, addresses: Sequence[str]) -> None:
        for link, address in zip(self.links, addresses, strict=False):
            link.address = address

    def send(self, payload: bytes) -> None:
        self.send_stream.add(payload)
        self._had_traffic = self.known_to_user = True

    def send_datagram(self, payload: bytes) -> None:
        if self.session:
            link = self.active
            if link.misses:
                # A failover takes several round trips, which on a far link is longer than a member's timeout.
                spares = (spare for spare in self.links if spare.up and not spare.misses)
                link = max(spares, key=lambda spare: spare.answered_at, default=link)
            self._transmit(link, [self.session.seal(wire.DATAGRAM, link.number, payload)])
            self._had_traffic = True

    # Receiving. A body that makes no sense raises DecodeError.

    def receive(self, now: float, link: LinkState, kind: int, number: int, value: int, body: bytes) -> None:
        """Takes a packet that the session has opened."""
        if kind in (wire.PROBE, wire.TRAIN_PROBE):
            # A probe does not count as hearing from the peer. Many are lost by design, so a recording of
            # those would pass the replay check and make a dead peer seem alive.
            size = len(body) + OVERHEAD_BYTES + link.ip_udp_bytes
            link.on_probe(min(value, wire.MAX_COUNT), min(size, wire.MAX_MTU), kind == wire.TRAIN_PROBE)
            return
        self.last_heard = now
        if kind == wire.DATA:
            self._receive_data(now, link, number, value, body)
        elif kind == wire.CONTROL:
            self._receive_control(now, link, body)
        elif kind == wire.DATAGRAM:
            self._had_traffic = True
            if self._introduced:
                self._context.events.append(Datagram(self.id, body))

    def _receive_data(self, now: float, link: LinkState, number: int, offset: int, data: bytes) -> None:
        # An acknowledgement goes back the way that the data came, which the sender has found to work.
        self._ack_link, self._had_traffic = link, True
        events = self._context.events
        for message in self._receive_stream.add(now, number, offset, data):
            if self._introduced:
                events.append(Received(self.id, message))
                continue
            introduction = INTRODUCTIONS.decode(message)
            self.name, self._introduced, self.known_to_user = introduction.name, True, True
            self.set_addresses(introduction.addresses)
            events.append(PeerUp(self.id, introduction.name, introduction.addresses))

    def _receive_control(self, now: float, link: LinkState, body: bytes) -> None:
        control = CONTROLS.decode(body)
        if isinstance(control, Ack):
            if self.send_stream.acknowledged(now, control) and link.up:
                link.answered(now)
        elif isinstance(control, Ping):
            self._send_control(link, link.on_ping(now, control))
        else:
            was_up = link.up
            link.on_pong(now, control, self._context.fixed_mtu)
            if link.up and not was_up and link.last_error and self._is_redundant():
                self._log(link, "is up again")
            if link.mtu.settled and link.mtu.size != link.settled_mtu:
                self._note_mtu(now, link)

    def _note_mtu(self, now: float, link: LinkState) -> None:
        size, before, fixed = link.mtu.size, link.settled_mtu, self._context.fixed_mtu
        link.settled_mtu = size
        if size < fixed:
            link.note_symptom(now, f"knet.mtu is {fixed}, but packets above {size} bytes do not pass")
        elif size < before and size != fixed:
            link.note_symptom(now, f"Packets above {size} bytes stopped passing")
        elif before:
            self._log(link, f"has an MTU of {size} now")
            return
        else:
            return
        self._log(link, f"has an MTU of {size} now. {link.last_error}", warning=True)

    # Sending

    def poll(self, now: float) -> float:
        """Sends what is due, and returns when to poll again."""
        redundant = len(self.links) > 1 and self._is_redundant()
        if redundant:
            self._watch_links(now)
        deadline = inf
        for link in self.links:
            if link.deadline <= now:
                self._poll_link(now, link)
        if redundant or not self.active.endpoint:
            self._choose_link(now)
        if self.send_stream.stalled_since == inf and self.send_stream.backlog_bytes:
            self.send_stream.stalled_since = now
        if self.session and self.active.endpoint:
            self._send_data(now, self.session)
            deadline = self.send_stream.deadline
        if self._receive_stream.ack_at <= now:
            self._send_control(self._ack_link, self._receive_stream.acknowledge())
        for link in self.links:
            deadline = min(deadline, link.deadline)
        return min(deadline, self._receive_stream.ack_at)

    def _is_redundant(self) -> bool:
        """Whether there is a second link.

        A known endpoint counts too: addresses arrive in the stream, which may itself need the second link to
        get through.
        """
        return any(link.address or link.endpoint for link in self.links[1:])

    def _watch_links(self, now: float) -> None:
        """Pings a busy active link fast, and after a miss the others too, to find one to fail over to."""
        if self._had_traffic:
            self._had_traffic, self._busy_until = False, now + BUSY_S
        busy, troubled = now < self._busy_until, self.active.misses > 0
        for link in self.links:
            watched = busy and (troubled or link is self.active)
            if watched and not link.watched:
                link.ping_soon(now)
            link.watched = watched

    def _choose_link(self, now: float) -> None:
        """Moves traffic to the proven link of highest priority. If no link works, it stays where it is."""
        active, priorities = self.active, self._context.priorities
        for link in sorted(self.links, key=lambda link: -priorities[link.number]):
            if link is active and link.up:
                return
            proven = link.up_since <= max(now - FAILBACK_DELAY_S, active.up_since + TOGETHER_S)
            if link.up and proven and not link.misses:
                self.active = link
                self.send_stream.change_path(now, link.latency_s)
                if active.settled_mtu:
                    self._log(link, f"takes the traffic over from link {active.number}")
                return

    def _poll_link(self, now: float, link: LinkState) -> None:
        session, was_up = self.session, link.up
        if session and link.mtu.start_at <= now:
            self._send_probes(now, link, session)
        answered_at = max((other.answered_at for other in self.links if not other.misses), default=-inf)
        if not (ping := link.ping(now, answered_at)):
            return
        self._send_control(link, ping)
        if was_up and not link.up and self._is_redundant():
            self._log(link, f"is down. {link.last_error}", warning=True)
        # Greet again. The peer may have lost the session or changed its address, and then only a handshake
        # reaches it.
        if not link.up and (link.misses or not (session and link.endpoint)):
            echo = session.remote_token if session else 0
            to = link.address or link.endpoint or ""
            self._context.transmits.append(
                self._context.handshaker.greet(self.handshake, link.number, to, echo)
            )

    def _send_probes(self, now: float, link: LinkState, session: Session) -> None:
        sizes, train = link.mtu.begin(now + link.reorder_s)

        def probe(kind: int, size: int) -> bytes:
            padding = bytes(size - link.ip_udp_bytes - OVERHEAD_BYTES)
            return session.seal(kind, link.number, padding, link.mtu.round)

        for size in sizes:
            self._transmit(link, [probe(wire.PROBE, size)], may_fail=size > link.mtu.size)
        if train:
            self._transmit(
                link, [probe(wire.TRAIN_PROBE, link.mtu.size) for _ in range(train)], train, may_fail=True
            )

    def _send_data(self, now: float, session: Session) -> None:
        link, send_stream = self.active, self.send_stream
        if not send_stream.backlog_bytes:
            return
        mtu, overhead = link.mtu, link.ip_udp_bytes + OVERHEAD_BYTES
        if send_stream.find_losses(now) > mtu.floor - overhead:
            mtu.suspect_black_hole(now)
        if send_stream.pto_at <= now:
            self._transmit(
                link, session.seal_data(link.number, *send_stream.pto_data(now, PTO_BYTES), PTO_BYTES)
            )
            if link.up:
                link.ping_soon(now)
        chunk_bytes = mtu.usable - overhead
        while taken := send_stream.take(now, session.next_number, chunk_bytes):
            packets = session.seal_data(link.number, *taken, chunk_bytes)
            self._transmit(link, packets, mtu.train_for(len(packets)) if len(packets) > 1 and link.up else 1)

    def _send_control(self, link: LinkState, control: wire.Control) -> None:
        if self.session:
            self._transmit(link, [self.session.seal(wire.CONTROL, link.number, CONTROLS.encode(control))])

    def _transmit(
        self, link: LinkState, packets: list[bytes], train: int = 1, *, may_fail: bool = False
    ) -> None:
        if link.endpoint:
            blamed = None if may_fail else self.id
            self._context.transmits.append(Transmit(link.number, link.endpoint, packets, train, blamed))

    # Reporting

    def report(self, now: float) -> list[Link]:
        if self.name is None or (self.replaced and not self.active.up):
            return []
        return [
            Link(
                peer=self.name,
                link=link.number,
                address=format_address(link.endpoint) if link.endpoint else link.address,
                up=link.up,
                active=link.up and link is self.active,
                latency_s=link.latency_s,
                loss=link.loss(now),
                mtu=link.mtu.size,
                mtu_in=link.mtu_in,
                last_error=link.last_error or ("" if link.up else "No answer yet"),
            )
            for link in self.links
            if link.address
        ]

    def _log(self, link: LinkState, news: str, *, warning: bool = False) -> None:
        self._context.notices.log(
            f"Link {link.number} to {self.name or 'a new peer'} {news}.", warning=warning
        )
