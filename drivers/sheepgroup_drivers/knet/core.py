"""One knet process, without I/O: events and the time go in, and `output` says what to do.

Call `advance` soon after any other method. It does the sending, so that a burst of calls makes one batch.
"""

from collections.abc import Callable, Iterable, Mapping

from msgspec.structs import replace

from sheepgroup.driver import Evicted, Incarnation, Report
from sheepgroup_drivers.knet.discovery import Discovery
from sheepgroup_drivers.knet.effects import Output, Send, Warn
from sheepgroup_drivers.knet.membership import Membership, dropped_because
from sheepgroup_drivers.knet.messages import (
    ConfigRequest,
    Disband,
    Dropped,
    Heartbeat,
    Hello,
    InView,
    JoinDeferred,
    JoinRequest,
    Member,
    Packet,
    PeerId,
    ViewConfig,
)
from sheepgroup_drivers.knet.own_timeout import OwnTimeout
from sheepgroup_drivers.knet.peer_table import PeerTable
from sheepgroup_drivers.knet.quorum import pack_admitted
from sheepgroup_drivers.knet.timing import LONG_AGO, NEVER, Timing

_MERGING = "This node's group has met another, and dissolves to join it."
_GIVEN_UP = "An operator ended the wait for a majority."


class Core:
    def __init__(
        self,
        peer: PeerId,
        name: str,
        addresses: tuple[str, ...],
        contacts: Iterable[str],
        timing: Timing,
        stalled_since: Callable[[PeerId], float],
    ) -> None:
        self.output = Output()
        self.deadline = NEVER
        """When `advance` is next due."""
        self._timing = timing
        self._timeout = OwnTimeout(timing)
        self._stalled_since = stalled_since
        self._me = Member(b"", peer, 0, name, addresses, timing.patience_s)
        self._peer_table = PeerTable(peer, contacts, timing, self.output)
        self._discovery: Discovery | None = None
        self._membership: Membership | None = None
        self._merging_peers: tuple[PeerId, ...] = ()
        self._zones: Mapping[Incarnation, str] = {}
        self._tick_at = NEVER
        self._hello_at = NEVER
        self._warn_no_answer_at = NEVER
        self._announced_view = 0
        self._pause: tuple[float, float] = LONG_AGO, 0.0

    # What the group layer calls.

    @property
    def idle(self) -> bool:
        return self._discovery is None and self._membership is None

    @property
    def has_room(self) -> bool:
        return self._membership is None or self._membership.leaving or not self._membership.queue.full

    def join(self, now: float, incarnation: Incarnation) -> None:
        self._end()
        self._me = replace(self._me, incarnation=incarnation)
        self._peer_table.clear_hellos(now)
        self._discovery = Discovery(
            now,
            self._me,
            self._merging_peers,
            self._timing,
            self._peer_table,
            self.output,
            self._request_hello,
        )
        self._merging_peers = ()
        self._warn_no_answer_at = now + self._timing.patience_s
        self._tick_at = self._hello_at = now

    def leave(self, now: float) -> None:
        self.output.events.clear()
        if self._membership:
            self._membership.leave(now)
        else:
            self._end()

    def send(self, payload: bytes) -> None:
        if self._membership and not self._membership.leaving:
            self._membership.queue.add(payload)

    def expel(self, now: float, member: Incarnation) -> None:
        if self._membership:
            self._membership.expel(now, member)

    def set_zones(self, zones: Mapping[Incarnation, str]) -> None:
        self._zones = zones

    def set_standing(self, admitted: frozenset[Incarnation], running: bool) -> None:
        if self._membership:
            self._membership.set_standing(pack_admitted(admitted, self._zones), running)

    def give_up(self, now: float) -> None:
        if self._membership and not self._membership.group_info(now).open:
            self._disband(self._membership, None, _GIVEN_UP)

    @property
    def timeout_s(self) -> float:
        return self._timeout.seconds

    def confirmed_at(self, now: float) -> float:
        membership = self._membership
        if membership is None or membership.leaving or membership.ended:
            return LONG_AGO
        return membership.view_state.lease.renewed_at(now)

    def lease_until(self, now: float) -> float:
        confirmed_at = self.confirmed_at(now)
        return confirmed_at + self._timeout.lease_s(confirmed_at)

    def report(self, now: float) -> Report:
        membership = self._membership
        if membership is None:
            return Report(self._discovery.trouble(now) if self._discovery else "This node is in no group.")
        view_state = membership.view_state
        other_group = self._peer_table.other_groups_notice(
            now, view_state.channel.config.group, view_state.channel.ranks, membership.running
        )
        notices = (
            view_state.quorum_monitor.warning() if membership.running else self._no_answer_notice(),
            other_group,
        )
        trouble = "" if self.lease_until(now) > now else view_state.quorum_monitor.trouble()
        return Report(trouble, tuple(filter(None, notices)), other_group=other_group is not None)

    # What the transport reports.

    @property
    def watched_member(self) -> Member | None:
        """The member whose TCP port this one watches for a crash: the next older, in a ring."""
        channel = self._membership.view_state.channel if self._membership else None
        return channel.members[channel.me - 1] if channel and channel.others else None

    def probe(self, peer: PeerId) -> None:
        """Sends a heartbeat to a peer that may have died. If it has, its port refuses the datagram."""
        if self._membership and (rank := self._membership.rank_of(peer)) is not None:
            self._membership.view_state.heartbeater.schedule(rank)

    def peer_up(self, now: float, peer: PeerId, name: str, addresses: tuple[str, ...]) -> None:
        self._peer_table.add(now, peer, name, addresses)
        if not self.idle:
            self._request_hello(now, [peer])

    def unreachable(self, now: float, peer: PeerId) -> None:
        self._peer_table.refused(peer)
        if self._membership:
            self._membership.on_port_refused(now, peer)

    def replaced(self, now: float, peer: PeerId) -> None:
        """Another process answers at the peer's address, so the peer has ended."""
        self.unreachable(now, peer)
        if self._membership and (rank := self._membership.rank_of(peer)) is not None:
            self._membership.on_incarnation_ended(now, rank, restarted=True)

    def reset(self, now: float, peer: PeerId) -> None:
        if self._membership and (rank := self._membership.rank_of(peer)) is not None:
            self._membership.view_state.reset(now, rank)

    def receive(self, now: float, peer: PeerId, packet: Packet) -> None:
        membership, discovery = self._membership, self._discovery
        match packet:
            case InView() if membership and packet.group == membership.view_state.channel.config.group:
                if membership.receive(now, peer, packet) and isinstance(packet, Disband):
                    self._on_disband(now, membership, packet)
            case Heartbeat():
                self._send_hello(now, [peer], wants_reply=False, is_reply=False)
            case Hello():
                self._on_hello(now, peer, packet)
            case ViewConfig() if membership:
                membership.on_config(now, packet)
                membership.view_state.channel.note_holder(peer, packet)
            case ViewConfig() if discovery and self._me in packet.members:
                self._become_member(now, packet, discovery.requested_at)
            case ViewConfig() if discovery:
                discovery.on_config(now, packet)
            case ConfigRequest() if membership:
                self.output.send(peer, membership.view_state.channel.config)
            case JoinRequest() if membership:
                membership.on_join_request(now, packet)
            case JoinDeferred() if discovery:
                discovery.on_join_deferred(now, packet.reason)
            case Dropped() if packet.incarnation == self._me.incarnation:
                if membership:
                    membership.on_dropped(now, packet.departure)
                elif discovery:
                    discovery.ended = discovery.ended or dropped_because(packet.departure)

    def _on_hello(self, now: float, peer: PeerId, hello: Hello) -> None:
        """A hello can reveal a member's restart, a view that this node missed, or a group to merge into."""
        self._peer_table.receive(now, peer, hello)
        if hello.wants_reply:
            self._send_hello(now, [peer], wants_reply=False, is_reply=True)
        membership = self._membership
        if membership is None or membership.ended:
            return
        view_state, group_info = membership.view_state, hello.group_info
        if (rank := membership.rank_of(peer)) is not None:
            generation = view_state.channel.members[rank].generation
            if hello.generation <= generation:
                if hello.generation == generation and group_info is None:
                    view_state.channel.send_config(rank)
                return
            membership.on_incarnation_ended(now, rank, restarted=hello.incarnation is not None)
        if (known := self._peer_table.known.get(peer)) is None:
            return
        for missed in view_state.detector.suspicions:
            if hello.incarnation and view_state.channel.members[missed].name == known.name:
                view_state.quorum_monitor.note_restart(now, missed)
        if group_info is None:
            return
        if group_info.group == view_state.channel.config.group:
            if group_info.view > view_state.channel.config.view:
                view_state.heartbeater.heartbeat(now, peer)
        elif (
            group_info.open
            and self._would_merge(membership)
            and group_info.precedence > membership.group_info(now).precedence
        ):
            self._disband(membership, (peer, known.addresses), _MERGING)

    @staticmethod
    def _would_merge(membership: Membership) -> bool:
        """A running group never dissolves into another: their histories may differ."""
        return not membership.running and not membership.leaving

    def _disband(
        self, membership: Membership, introducer: tuple[PeerId, tuple[str, ...]] | None, why: str
    ) -> None:
        """Ends this incarnation and tells the other members to. With an `introducer`, all join its group."""
        channel = membership.view_state.channel
        channel.send(channel.others, Disband(*channel.key, introducer))
        membership.ended = why
        self._merging_peers = tuple(channel.ranks) if introducer else ()

    def _on_disband(self, now: float, membership: Membership, disband: Disband) -> None:
        if disband.introducer is None:
            if not membership.group_info(now).open:
                membership.ended = _GIVEN_UP
        elif self._would_merge(membership):
            self._peer_table.add(now, disband.introducer[0], "", disband.introducer[1])
            membership.ended = _MERGING
            self._merging_peers = tuple(membership.view_state.channel.ranks)

    # Timers.

    def advance(self, now: float) -> None:
        if now >= self._tick_at:
            self._tick(now)
        if (
            (discovery := self._discovery)
            and not discovery.ended
            and (first_config := discovery.advance(now))
        ):
            self._become_member(now, first_config, now)
        if membership := self._membership:
            membership.advance(now)
            channel = membership.view_state.channel
            if channel.config.view != self._announced_view:
                self._announced_view = channel.config.view
                if channel.me == 0:
                    self._send_hello_to_outsiders(now)
        if (phase := membership or self._discovery) and phase.ended:
            self._evict(now, phase.ended)
        self.deadline = self._tick_at
        if membership := self._membership:
            self.deadline = min(self._tick_at, membership.view_state.review_at, membership.leave_by)

    def _tick(self, now: float) -> None:
        """A late tick shows that this process was paused. That time is not counted against its peers."""
        membership, timing = self._membership, self._timing
        late_s = now - self._tick_at
        if late_s > self.timeout_s / 3:
            self._pause = now, late_s
            self.output.effects.append(Warn(self._pause_note()))
        paused_s = late_s if late_s > timing.shortest_pause_s(self.timeout_s) else 0.0
        if membership:
            membership.view_state.tick(now, paused_s, self._stalled_since)
        elif self._discovery and paused_s:
            self._discovery.discount_pause(now, paused_s)
        self._tick_at = now + (membership.view_state.tick_s if membership else timing.discovery_s)
        if now >= self._warn_no_answer_at:
            self._warn_no_answer_at = NEVER
            if not (membership and membership.running) and (text := self._no_answer_notice()):
                self.output.effects.append(Warn(text))
        if now >= self._hello_at:
            self._hello_at = now + self._peer_table.hello_interval_s
            config = (
                membership.view_state.channel.config
                if membership
                else self._discovery and self._discovery.config
            )
            self._peer_table.expire(now, {member.peer for member in config.members} if config else ())
            self._send_hello_to_outsiders(now)

    def _no_answer_notice(self) -> str | None:
        return self._peer_table.no_answer_notice(self._me.addresses)

    def _pause_note(self) -> str:
        return (
            f"This node was paused, or starved of processor time, for about {self._pause[1]:.1f} s; "
            f"the timeout is {self.timeout_s:g} s."
        )

    def _send_hello_to_outsiders(self, now: float) -> None:
        inside = self._membership.view_state.channel.ranks if self._membership else {}
        outsiders = [peer for peer in self._peer_table.known if peer not in inside]
        self._send_hello(now, outsiders, wants_reply=self._membership is None, is_reply=False)

    def _request_hello(self, now: float, peers: list[PeerId]) -> None:
        self._send_hello(now, peers, wants_reply=True, is_reply=False)

    def _send_hello(self, now: float, peers: list[PeerId], *, wants_reply: bool, is_reply: bool) -> None:
        if peers:
            group_info = self._membership.group_info(now) if self._membership else None
            hello = Hello(
                self._me.generation,
                None if self.idle else self._me.incarnation,
                group_info,
                wants_reply,
                is_reply,
            )
            self.output.effects.append(Send(peers, hello))

    def _become_member(self, now: float, config: ViewConfig, renewed_at: float) -> None:
        if self._discovery and not self._discovery.ended:
            self._discovery, self._announced_view = None, 0
            self._membership = Membership(
                now, self._me, config, renewed_at, self._timing, self._timeout, self._peer_table, self.output
            )
            self._tick_at = min(self._tick_at, now + self._membership.view_state.tick_s)

    def _evict(self, now: float, reason: str) -> None:
        if now < self._pause[0] + self._timing.patience_s:
            reason = f"{reason} {self._pause_note()}"
        if not (self._membership and self._membership.leaving):
            self.output.events.append(Evicted(reason))
        self._end()

    def _end(self) -> None:
        """The new generation tells the others that this incarnation has ended, without a timeout."""
        self._me = replace(self._me, incarnation=b"", generation=self._me.generation + 1)
        self._discovery = self._membership = None
        self._tick_at = NEVER
