"""The transport with no I/O: datagrams and the time go in, and datagrams and events come out.

After any call, and at `deadline`, call `take_events` and `poll`, and send the datagrams that `poll` returns.
"""

import heapq
from collections.abc import Sequence
from math import inf

from sheepgroup.codec import DecodeError
from sheepgroup.driver import BadDriverSpec, Link
from sheepgroup.hosts import Endpoint
from sheepgroup.udp_echo import answer_echo
from sheepgroup_drivers.knet.transport import wire
from sheepgroup_drivers.knet.transport.address import format_address, parse_address
from sheepgroup_drivers.knet.transport.events import (
    PeerId,
    Replaced,
    Reset,
    Transmit,
    TransportEvent,
    Unreachable,
)
from sheepgroup_drivers.knet.transport.handshake import Handshaker
from sheepgroup_drivers.knet.transport.notices import Notices
from sheepgroup_drivers.knet.transport.options import KnetOptions, plan_links
from sheepgroup_drivers.knet.transport.peer import Peer, PeerContext
from sheepgroup_drivers.knet.transport.seal import Entropy, Keyring
from sheepgroup_drivers.knet.transport.wire import Greeting, Introduction

UNANNOUNCED_PEER_S = 10.0
"""How long a silent peer is kept if the user never learnt of it, and so will never call `forget`."""


class Transport:
    def __init__(
        self, name: str, address: str, keys: Sequence[bytes], options: KnetOptions, entropy: Entropy
    ) -> None:
        """`address` is the advertised one; further links have its port. Raises `BadDriverSpec`."""
        self._host, port = parse_address(address)
        self.own_links = plan_links(options, self._host)
        self.addresses = tuple(format_address((link.host, port)) for link in self.own_links)
        self.id: PeerId = entropy(wire.PEER_ID_BYTES)
        self._keys = keys
        self._keyring = Keyring(self.id, keys, entropy)
        self.notices = Notices()
        self._handshaker = Handshaker(self._keyring, self.addresses, self.notices)
        introduction = wire.INTRODUCTIONS.encode(Introduction(name, self.addresses))
        self._context = PeerContext(
            self._handshaker,
            introduction,
            [link.priority for link in self.own_links],
            options.mtu,
            self.notices,
        )
        self._peers: dict[PeerId, Peer] = {}
        self._by_token: dict[bytes, Peer] = {}
        self._by_endpoint: dict[tuple[int, Endpoint], Peer] = {}
        self._dirty: dict[PeerId, Peer] = {}
        """Peers that may have something to send."""
        self._timers: list[tuple[float, PeerId]] = []
        """A heap. A moved timer leaves a stale entry, which differs from its peer's `wake_at`."""

    # Calls from the user

    def contact(self, address: str) -> None:
        self._handshaker.add_contact(address)

    def drop_contact(self, address: str) -> None:
        self._handshaker.drop_contact(address)

    def connect(self, peer_id: PeerId, addresses: Sequence[str]) -> None:
        known = self._peers.get(peer_id)
        if peer_id != self.id and not (known and known.links[0].address):
            peer = self._mark_dirty(peer_id)
            peer.set_addresses(addresses)
            peer.known_to_user = True

    def send(self, peer_id: PeerId, payload: bytes) -> None:
        if len(payload) > wire.MAX_MESSAGE_BYTES:
            raise ValueError(f"A message has {wire.MAX_MESSAGE_BYTES} bytes at most, not {len(payload)}.")
        peer = self._mark_dirty(peer_id)
        peer.send(payload)
        if peer.send_stream.backlog_bytes > wire.MAX_BACKLOG_BYTES:
            self.notices.log(
                f"Too much waits for {peer.name or 'a peer'}; its stream is reset.", warning=True
            )
            self._reset(peer)

    def send_datagram(self, peer_id: PeerId, payload: bytes) -> None:
        if len(payload) > wire.MAX_DATAGRAM_BYTES:
            raise ValueError(f"A datagram has {wire.MAX_DATAGRAM_BYTES} bytes at most, not {len(payload)}.")
        if peer := self._peers.get(peer_id):
            peer.send_datagram(payload)
            if len(peer.links) > 1:
                self._dirty[peer_id] = peer

    def forget(self, peer_id: PeerId) -> None:
        if not (peer := self._peers.pop(peer_id, None)):
            return
        self._end_session(peer)
        self._handshaker.keep(peer.handshake)
        self._dirty.pop(peer_id, None)
        self._context.intervals.peers = len(self._peers)
        for link in peer.links:
            self._set_endpoint(peer, link.number, None)

    def backlog(self, peer_id: PeerId) -> int:
        return peer.send_stream.backlog_bytes if (peer := self._peers.get(peer_id)) else 0

    def stalled_since(self, peer_id: PeerId) -> float:
        return peer.send_stream.stalled_since if (peer := self._peers.get(peer_id)) else inf

    def last_heard(self, peer_id: PeerId) -> float:
        return peer.last_heard if (peer := self._peers.get(peer_id)) else -inf

    def links(self, now: float) -> tuple[Link, ...]:
        links = (link for peer in self._peers.values() for link in peer.report(now))
        return tuple(sorted(links, key=lambda link: (link.peer, link.link)))

    def reconfigure(self, options: KnetOptions) -> None:
        links = plan_links(options, self._host)
        if [link.host for link in links] != [link.host for link in self.own_links]:
            raise BadDriverSpec(
                "The hosts in knet.links change only with a restart; their priorities change now."
            )
        self._context.priorities = [link.priority for link in links]
        self._dirty.update(self._peers)
        if options.mtu != self._context.fixed_mtu:
            self._context.fixed_mtu = options.mtu
            for link in (link for peer in self._peers.values() for link in peer.links if link.up):
                link.fix_mtu(options.mtu)

    # Input from the network

    def receive(self, now: float, link: int, source: Endpoint, datagram: bytes) -> None:
        if datagram.startswith(wire.MAGIC):
            self._receive_greeting(now, link, source, datagram)
            return
        peer = self._by_token.get(datagram[wire.TOKEN])
        if not (peer and peer.session):
            if reply := answer_echo(self._keys, datagram):
                self._context.transmits.append(Transmit(link, source, [reply]))
            return
        if packet := peer.session.open(link, datagram):
            self._on_packet(now, peer, link, *packet)
        elif peer.session.forked:
            self.notices.warn(
                now,
                f"The machine of {peer.name or 'a peer'} has gone back to a snapshot of its memory, or has "
                "been cloned with it. Restart the daemon there.",
            )
            self._reset(peer)

    def receive_train(self, now: float, link: int, source: Endpoint, train: bytes, size: int) -> None:
        """Takes datagrams of `size` bytes that the kernel has joined; the last may be shorter."""
        start = 0
        while start < len(train):
            peer = self._by_token.get(train[start + wire.TOKEN.start : start + wire.TOKEN.stop])
            if peer and peer.session:
                number, offset, bodies = peer.session.open_run(link, train, start, size)
                if bodies:
                    self._on_packet(
                        now, peer, link, wire.DATA, number + len(bodies) - 1, offset, b"".join(bodies)
                    )
                    start += len(bodies) * size
                    continue
            self.receive(now, link, source, train[start : start + size])
            start += size

    def send_failed(self, now: float, peer_id: PeerId, link: int, error: str) -> None:
        if peer := self._peers.get(peer_id):
            peer.links[link].fail(now, f"Sending failed: {error}")

    def on_icmp_error(
        self, now: float, link: int, endpoint: Endpoint, error: str, *, port_closed: bool
    ) -> None:
        """ICMP reports that a datagram did not reach the endpoint."""
        if peer := self._by_endpoint.get((link, endpoint)):
            peer.links[link].fail(now, f"The network reported: {error}")
            if port_closed:
                self._emit(peer, Unreachable)

    # Output

    def take_events(self) -> list[TransportEvent]:
        events, self._context.events = self._context.events, []
        return events

    def poll(self, now: float) -> list[Transmit]:
        context, timers, dirty = self._context, self._timers, self._dirty
        while timers and timers[0][0] <= now:
            time, peer_id = heapq.heappop(timers)
            if (peer := self._peers.get(peer_id)) and peer.wake_at == time:
                peer.wake_at = inf
                dirty[peer_id] = peer
                if not peer.known_to_user and now - peer.last_heard > UNANNOUNCED_PEER_S:
                    self.forget(peer_id)
        for peer in dirty.values():
            deadline = peer.poll(now)
            if not peer.known_to_user:
                deadline = min(deadline, now + UNANNOUNCED_PEER_S)
            if deadline < peer.wake_at:
                peer.wake_at = deadline
                heapq.heappush(timers, (deadline, peer.id))
        dirty.clear()
        if self._handshaker.deadline <= now:
            context.transmits += self._handshaker.dial(now, self._is_connected)
        transmits, context.transmits = context.transmits, []
        return transmits

    @property
    def deadline(self) -> float:
        if self._dirty or self._context.events or self._context.transmits:
            return -inf
        return (
            min(self._timers[0][0], self._handshaker.deadline) if self._timers else self._handshaker.deadline
        )

    # Peers and sessions

    def _mark_dirty(self, peer_id: PeerId) -> Peer:
        """Returns the peer, creating it if need be, and has the next `poll` visit it."""
        peer = self._peers.get(peer_id)
        if not peer:
            peer = self._peers[peer_id] = Peer(self._handshaker.take(peer_id), self._context)
            self._context.intervals.peers = len(self._peers)
        self._dirty[peer_id] = peer
        return peer

    def _is_connected(self, peer_id: PeerId) -> bool:
        return peer_id == self.id or bool((peer := self._peers.get(peer_id)) and peer.active.up)

    def _on_packet(
        self, now: float, peer: Peer, link: int, kind: int, number: int, value: int, body: bytes
    ) -> None:
        if kind != wire.DATAGRAM or len(peer.links) > 1:
            self._dirty[peer.id] = peer
        try:
            peer.receive(now, peer.links[link], kind, number, value, body)
        except DecodeError:
            self.notices.warn(now, f"{peer.name or 'A peer'} sent a packet that this version cannot read.")
            if kind == wire.DATA:
                self._reset(peer)

    def _emit(self, peer: Peer, event: type[Reset | Unreachable | Replaced]) -> None:
        if peer.known_to_user:
            self._context.events.append(event(peer.id))

    def _reset(self, peer: Peer) -> None:
        self._end_session(peer)
        self._emit(peer, Reset)

    def _end_session(self, peer: Peer) -> None:
        """Tells the peer at once. If that is lost, the peer greets us when its pings go unanswered."""
        self._by_token.pop(peer.handshake.token.to_bytes(4), None)
        self._handshaker.renew(peer.handshake)
        if peer.session and (endpoint := peer.active.endpoint):
            greeting = self._handshaker.greet(
                peer.handshake, peer.active.number, endpoint, peer.session.remote_token
            )
            self._context.transmits.append(greeting)
        peer.end_session()

    def _receive_greeting(self, now: float, link: int, source: Endpoint, datagram: bytes) -> None:
        if len(datagram) < wire.GREETING_HEADER.size + wire.TAG_BYTES:
            return
        try:
            if (version := datagram[len(wire.MAGIC)]) != wire.VERSION:
                trouble = (
                    f"speaks version {version} of the knet transport, and this node version {wire.VERSION}"
                )
            elif opened := self._keyring.open_greeting(datagram):
                self._on_greeting(now, link, source, *opened)
                return
            else:
                trouble = (
                    "has another cluster key, and is ignored. If it belongs here, give both the same key file"
                )
        except DecodeError:
            trouble = "sent a greeting that this version cannot read"
        self.notices.warn(now, f"The peer at {format_address(source)} {trouble}.", unauthenticated=True)

    def _on_greeting(
        self, now: float, link: int, source: Endpoint, sender: PeerId, key: bytes, heard: Greeting
    ) -> None:
        if sender == self.id:
            if not heard.to:
                self._handshaker.answered(heard.dial, sender, heard.address)
            return
        if heard.link != link:
            return
        peer = self._peers.get(sender)
        handshake = peer.handshake if peer else self._handshaker.handshake(sender)
        if not handshake.window.admit(heard.number):
            return
        for_us = heard.to == self.id
        token = heard.token if for_us else 0
        if for_us and heard.dial:
            self._handshaker.answered(heard.dial, sender, heard.address)
        if fresh := for_us and heard.echo == handshake.token:
            peer = self._mark_dirty(sender)
            self._on_fresh_greeting(now, peer, link, source, key, token)
        if heard.wants_answer or not fresh:
            agreed = peer.session.remote_token if peer and peer.session else 0
            answer = self._handshaker.greet(
                handshake,
                link,
                source if fresh else heard.address,
                max(token, agreed),
                dial=0 if heard.to else heard.dial,
                wants_answer=not agreed or token > agreed,
            )
            self._context.transmits.append(answer)

    def _on_fresh_greeting(
        self, now: float, peer: Peer, link: int, source: Endpoint, key: bytes, token: int
    ) -> None:
        """Takes a greeting that echoed our current token, and so is no replay.

        Tokens only grow, so only a token above the session's starts a new session.
        """
        peer.last_heard = now
        self._handshaker.note_session()
        if not peer.session or token > peer.session.remote_token:
            if peer.session:
                peer.end_session()
                self._emit(peer, Reset)
            peer.begin_session(self._keyring.session(peer.handshake.token, peer.id, token, key))
            self._by_token[peer.handshake.token.to_bytes(4)] = peer
        if peer.links[link].up or peer.links[link].endpoint == source:
            return
        if earlier := self._by_endpoint.get((link, source)):
            self._set_endpoint(earlier, link, None)
            self._dirty[earlier.id] = earlier
            # The process that we gave the later token is the newer one. Without that check, a late greeting
            # from a dead process would mark its successor as replaced.
            if not (earlier.replaced or peer.replaced) and earlier.handshake.token < peer.handshake.token:
                earlier.replaced = True
                self._emit(earlier, Replaced)
        self._set_endpoint(peer, link, source)

    def _set_endpoint(self, peer: Peer, link: int, endpoint: Endpoint | None) -> None:
        if old := peer.links[link].endpoint:
            del self._by_endpoint[link, old]
        if endpoint:
            self._by_endpoint[link, endpoint] = peer
        peer.links[link].set_endpoint(endpoint)
