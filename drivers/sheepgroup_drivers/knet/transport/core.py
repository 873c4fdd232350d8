"""The transport with no I/O: datagrams and the time go in, and datagrams and events come out.

After any call, and at `deadline`, the owner takes the events, polls, and sends what that gives.
"""

import heapq
from collections.abc import Sequence
from math import inf

from sheepgroup.codec import DecodeError
from sheepgroup.driver import BadDriverSpec, Link
from sheepgroup_drivers.hosts import Endpoint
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
from sheepgroup_drivers.knet.transport.greeter import Greeter
from sheepgroup_drivers.knet.transport.notices import Notices
from sheepgroup_drivers.knet.transport.options import KnetOptions, plan_links
from sheepgroup_drivers.knet.transport.peer import Peer, Shared
from sheepgroup_drivers.knet.transport.seal import Entropy, Keyring
from sheepgroup_drivers.knet.transport.wire import Greeting, Introduction

UNCLAIMED_S = 10.0
"""How long a peer is kept that fell silent before its user was told of it."""


class Transport:
    def __init__(
        self, name: str, address: str, keys: Sequence[bytes], options: KnetOptions, entropy: Entropy
    ) -> None:
        """`address` is the advertised one; further links have its port. Raises `BadDriverSpec`."""
        self._host, port = parse_address(address)
        self.own_links = plan_links(options, self._host)
        self.addresses = tuple(format_address((link.host, port)) for link in self.own_links)
        self.id: PeerId = entropy(wire.PEER_ID_BYTES)
        self._keyring = Keyring(self.id, keys, entropy)
        self.notices = Notices()
        self._greeter = Greeter(self._keyring, self.addresses, self.notices)
        introduction = wire.INTRODUCTIONS.encode(Introduction(name, self.addresses))
        self._shared = Shared(
            self._greeter, introduction, [link.priority for link in self.own_links], options.mtu, self.notices
        )
        self._peers: dict[PeerId, Peer] = {}
        self._by_token: dict[bytes, Peer] = {}
        self._by_endpoint: dict[tuple[int, Endpoint], Peer] = {}
        self._stirred: dict[PeerId, Peer] = {}
        """Peers that may have something to send."""
        self._alarms: list[tuple[float, PeerId]] = []
        """A heap, in which only an entry that matches its peer's `wake_at` counts."""

    # What the user asks

    def contact(self, address: str) -> None:
        self._greeter.add_contact(address)

    def drop_contact(self, address: str) -> None:
        self._greeter.drop_contact(address)

    def connect(self, peer_id: PeerId, addresses: Sequence[str]) -> None:
        known = self._peers.get(peer_id)
        if peer_id != self.id and not (known and known.links[0].address):
            peer = self._stir(peer_id)
            peer.set_addresses(addresses)
            peer.claimed = True

    def send(self, peer_id: PeerId, payload: bytes) -> None:
        if len(payload) > wire.MAX_MESSAGE_BYTES:
            raise ValueError(f"A message has {wire.MAX_MESSAGE_BYTES} bytes at most, not {len(payload)}.")
        peer = self._stir(peer_id)
        peer.send(payload)
        if peer.outbox.backlog_bytes > wire.MAX_BACKLOG_BYTES:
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
                self._stirred[peer_id] = peer

    def forget(self, peer_id: PeerId) -> None:
        if not (peer := self._peers.pop(peer_id, None)):
            return
        self._end_session(peer)
        self._greeter.keep(peer.caller)
        self._stirred.pop(peer_id, None)
        self._shared.pace.peers = len(self._peers)
        for link in peer.links:
            self._move(peer, link.number, None)

    def backlog(self, peer_id: PeerId) -> int:
        return peer.outbox.backlog_bytes if (peer := self._peers.get(peer_id)) else 0

    def stalled_since(self, peer_id: PeerId) -> float:
        return peer.outbox.stalled_since if (peer := self._peers.get(peer_id)) else inf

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
        self._shared.priorities = [link.priority for link in links]
        self._stirred.update(self._peers)
        if options.mtu != self._shared.fixed_mtu:
            self._shared.fixed_mtu = options.mtu
            for link in (link for peer in self._peers.values() for link in peer.links if link.up):
                link.fix_mtu(options.mtu)

    # What the network brings

    def receive(self, now: float, link: int, source: Endpoint, datagram: bytes) -> None:
        if datagram.startswith(wire.MAGIC):
            self._receive_greeting(now, link, source, datagram)
            return
        peer = self._by_token.get(datagram[wire.TOKEN])
        if not (peer and peer.session):
            return
        if packet := peer.session.open(link, datagram):
            self._hand_over(now, peer, link, *packet)
        elif peer.session.forked:
            self.notices.complain(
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
                    self._hand_over(
                        now, peer, link, wire.DATA, number + len(bodies) - 1, offset, b"".join(bodies)
                    )
                    start += len(bodies) * size
                    continue
            self.receive(now, link, source, train[start : start + size])
            start += size

    def send_failed(self, now: float, peer_id: PeerId, link: int, error: str) -> None:
        if peer := self._peers.get(peer_id):
            peer.links[link].fail(now, f"Sending failed: {error}")

    def bounced(self, now: float, link: int, endpoint: Endpoint, error: str, *, port_closed: bool) -> None:
        """ICMP reports that a datagram did not reach the endpoint."""
        if peer := self._by_endpoint.get((link, endpoint)):
            peer.links[link].fail(now, f"The network reported: {error}")
            if port_closed:
                self._tell(peer, Unreachable)

    # What comes out

    def take_events(self) -> list[TransportEvent]:
        events, self._shared.events = self._shared.events, []
        return events

    def poll(self, now: float) -> list[Transmit]:
        shared, alarms, stirred = self._shared, self._alarms, self._stirred
        while alarms and alarms[0][0] <= now:
            time, peer_id = heapq.heappop(alarms)
            if (peer := self._peers.get(peer_id)) and peer.wake_at == time:
                peer.wake_at = inf
                stirred[peer_id] = peer
                if not peer.claimed and now - peer.last_heard > UNCLAIMED_S:
                    self.forget(peer_id)
        for peer in stirred.values():
            deadline = peer.poll(now)
            if not peer.claimed:
                deadline = min(deadline, now + UNCLAIMED_S)
            if deadline < peer.wake_at:
                peer.wake_at = deadline
                heapq.heappush(alarms, (deadline, peer.id))
        stirred.clear()
        if self._greeter.deadline <= now:
            shared.transmits += self._greeter.dial(now, self._in_touch)
        transmits, shared.transmits = shared.transmits, []
        return transmits

    @property
    def deadline(self) -> float:
        if self._stirred or self._shared.events or self._shared.transmits:
            return -inf
        return min(self._alarms[0][0], self._greeter.deadline) if self._alarms else self._greeter.deadline

    # Peers and sessions

    def _stir(self, peer_id: PeerId) -> Peer:
        peer = self._peers.get(peer_id)
        if not peer:
            peer = self._peers[peer_id] = Peer(self._greeter.take(peer_id), self._shared)
            self._shared.pace.peers = len(self._peers)
        self._stirred[peer_id] = peer
        return peer

    def _in_touch(self, peer_id: PeerId) -> bool:
        return peer_id == self.id or bool((peer := self._peers.get(peer_id)) and peer.active.up)

    def _hand_over(
        self, now: float, peer: Peer, link: int, kind: int, number: int, value: int, body: bytes
    ) -> None:
        if kind != wire.DATAGRAM or len(peer.links) > 1:
            self._stirred[peer.id] = peer
        try:
            peer.receive(now, peer.links[link], kind, number, value, body)
        except DecodeError:
            self.notices.complain(
                now, f"{peer.name or 'A peer'} sent a packet that this version cannot read."
            )
            if kind == wire.DATA:
                self._reset(peer)

    def _tell(self, peer: Peer, event: type[Reset | Unreachable | Replaced]) -> None:
        if peer.claimed:
            self._shared.events.append(event(peer.id))

    def _reset(self, peer: Peer) -> None:
        self._end_session(peer)
        self._tell(peer, Reset)

    def _end_session(self, peer: Peer) -> None:
        """Tells the peer at once; if that is lost, it will greet us when its pings go unanswered."""
        self._by_token.pop(peer.caller.token.to_bytes(4), None)
        self._greeter.renew(peer.caller)
        if peer.session and (endpoint := peer.active.endpoint):
            greeting = self._greeter.greet(
                peer.caller, peer.active.number, endpoint, peer.session.remote_token
            )
            self._shared.transmits.append(greeting)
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
                self._greeted(now, link, source, *opened)
                return
            else:
                trouble = (
                    "has another cluster key, and is ignored. If it belongs here, give both the same key file"
                )
        except DecodeError:
            trouble = "sent a greeting that this version cannot read"
        self.notices.complain(now, f"The peer at {format_address(source)} {trouble}.", by_stranger=True)

    def _greeted(
        self, now: float, link: int, source: Endpoint, sender: PeerId, key: bytes, heard: Greeting
    ) -> None:
        if sender == self.id:
            if not heard.to:
                self._greeter.answered(heard.dial, sender, heard.address)
            return
        if heard.link != link:
            return
        peer = self._peers.get(sender)
        caller = peer.caller if peer else self._greeter.caller(sender)
        if not caller.window.admit(heard.number):
            return
        for_us = heard.to == self.id
        token = heard.token if for_us else 0
        if for_us and heard.dial:
            self._greeter.answered(heard.dial, sender, heard.address)
        if fresh := for_us and heard.echo == caller.token:
            peer = self._stir(sender)
            self._meet(now, peer, link, source, key, token)
        if heard.wants_answer or not fresh:
            agreed = peer.session.remote_token if peer and peer.session else 0
            answer = self._greeter.greet(
                caller,
                link,
                source if fresh else heard.address,
                max(token, agreed),
                dial=0 if heard.to else heard.dial,
                wants_answer=not agreed or token > agreed,
            )
            self._shared.transmits.append(answer)

    def _meet(self, now: float, peer: Peer, link: int, source: Endpoint, key: bytes, token: int) -> None:
        """Takes a greeting that cannot be a replay. Tokens only grow, so a smaller one is out of date."""
        peer.last_heard = now
        self._greeter.met()
        if not peer.session or token > peer.session.remote_token:
            if peer.session:
                peer.end_session()
                self._tell(peer, Reset)
            peer.begin_session(self._keyring.session(peer.caller.token, peer.id, token, key))
            self._by_token[peer.caller.token.to_bytes(4)] = peer
        if peer.links[link].up or peer.links[link].endpoint == source:
            return
        if earlier := self._by_endpoint.get((link, source)):
            self._move(earlier, link, None)
            self._stirred[earlier.id] = earlier
            # A greeting that echoes the older token may be a dead process's, and merely late.
            if not (earlier.replaced or peer.replaced) and earlier.caller.token < peer.caller.token:
                earlier.replaced = True
                self._tell(earlier, Replaced)
        self._move(peer, link, source)

    def _move(self, peer: Peer, link: int, endpoint: Endpoint | None) -> None:
        if old := peer.links[link].endpoint:
            del self._by_endpoint[link, old]
        if endpoint:
            self._by_endpoint[link, endpoint] = peer
        peer.links[link].set_endpoint(endpoint)
