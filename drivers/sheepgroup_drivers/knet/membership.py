"""One incarnation in its group, from its first view to its end."""

from sheepgroup.driver import Departure, Event, Incarnation, View
from sheepgroup_drivers.knet.channel import ViewChannel
from sheepgroup_drivers.knet.effects import Output, Send
from sheepgroup_drivers.knet.failure_detector import Suspicion
from sheepgroup_drivers.knet.join_queue import JoinQueue
from sheepgroup_drivers.knet.messages import (
    MAX_EXPELS,
    GroupInfo,
    Heartbeat,
    InView,
    JoinRequest,
    Member,
    PeerId,
    Standing,
    ViewConfig,
)
from sheepgroup_drivers.knet.ordered_log import OrderedLog
from sheepgroup_drivers.knet.own_timeout import OwnTimeout
from sheepgroup_drivers.knet.peer_table import PeerTable
from sheepgroup_drivers.knet.send_queue import ResendQueue
from sheepgroup_drivers.knet.timing import NEVER, Timing
from sheepgroup_drivers.knet.view_state import ViewState

_DROPPED_BECAUSE = {
    None: "The group has gone on without this node.",
    Departure.GOODBYE: "This node said goodbye.",
    Departure.GONE: "The group dropped this node, because its port refused datagrams.",
    Departure.SILENT: "The group dropped this node, because it was out of touch for longer than the timeout.",
    Departure.EXPELLED: "The group expelled this node.",
}


def dropped_because(departure: Departure | None) -> str:
    return _DROPPED_BECAUSE[departure]


class Membership:
    """Holds what outlives a view, such as unsent messages and join requests, and installs each new view."""

    def __init__(
        self,
        now: float,
        me: Member,
        config: ViewConfig,
        requested_at: float,
        timing: Timing,
        timeout: OwnTimeout,
        peer_table: PeerTable,
        output: Output,
    ) -> None:
        self._me = me
        self._timing = timing
        self._timeout = timeout
        self._peer_table = peer_table
        self._output = output
        self._join_queue = JoinQueue(timing, config.view)
        self._standing: Standing | None = None
        self._expelling: set[Incarnation] = set()
        self._goodbye = False
        self.queue = ResendQueue()
        self.leave_by = NEVER
        self.ended: str | None = None
        timeout.begin(now, len(config.members))
        self.view_state = self._install_view(now, config, requested_at, None)

    @property
    def running(self) -> bool:
        log = self.view_state.log
        return (self._standing or log.standing_at(log.received)).running

    @property
    def leaving(self) -> bool:
        return self.leave_by != NEVER

    def rank_of(self, peer: PeerId) -> int | None:
        return self.view_state.channel.ranks.get(peer)

    def _events(self) -> list[Event]:
        """Where delivered events go. They are discarded once the group layer has asked to leave."""
        return [] if self.leaving else self._output.events

    def group_info(self, now: float) -> GroupInfo:
        view_state = self.view_state
        takes_joiners = (
            not self.leaving and view_state.quorum_monitor.has_quorum and view_state.lease.until(now) > now
        )
        return GroupInfo(
            *view_state.channel.key, len(view_state.channel.members), self.running, takes_joiners
        )

    def set_standing(self, admitted: tuple[bytes, ...], running: bool) -> None:
        view_state = self.view_state
        basis = view_state.channel.config.view, view_state.log.delivered
        self._standing = view_state.log.unsent_standing = Standing(admitted, running, basis)

    def expel(self, now: float, incarnation: Incarnation) -> None:
        if any(state.member.incarnation == incarnation for state in self.view_state.detector.states.values()):
            self._expelling.add(incarnation)
            self.view_state.review_at = now

    def leave(self, now: float) -> None:
        self.leave_by = min(self.leave_by, now + 0.95 * self._timing.patience_s)
        self.view_state.review_at = now

    def receive(self, now: float, peer: PeerId, packet: InView) -> bool:
        """Takes a packet of this group, and returns whether it is from a member of the current view.

        A sender that is in an older view is sent the current one, or told that it was dropped.
        """
        channel = self.view_state.channel
        rank = channel.ranks.get(peer)
        if packet.view == channel.config.view and rank is not None:
            self.view_state.receive(now, rank, packet)
            return True
        if isinstance(packet, Heartbeat) and packet.view < channel.config.view:
            if rank is not None and channel.members[rank].incarnation == packet.incarnation:
                channel.send_config(rank)
            else:
                self._output.send(peer, self._join_queue.dropped_notice(packet.incarnation))
        return False

    def on_join_request(self, now: float, request: JoinRequest) -> None:
        channel, joiner = self.view_state.channel, request.member
        if request.group != channel.config.group:
            return
        if joiner in channel.members:
            channel.send_config(channel.ranks[joiner.peer])
        elif refusal := self._join_queue.add_request(now, request):
            self._output.send(joiner.peer, refusal)
        else:
            self.view_state.review_at = now

    def on_port_refused(self, now: float, peer: PeerId) -> None:
        self._join_queue.withdraw(peer)
        detector, rank = self.view_state.detector, self.view_state.channel.ranks.get(peer, -1)
        if rank in detector.states and not detector.states[rank].port_refused:
            detector.note_refused(rank)
            self.view_state.review_at = now

    def on_incarnation_ended(self, now: float, rank: int, *, restarted: bool) -> None:
        self.view_state.detector.note_ended(rank)
        self.view_state.review_at = now
        if restarted:
            self.view_state.quorum_monitor.note_restart(now, rank)

    def on_dropped(self, now: float, departure: Departure | None) -> None:
        if not self.ended:
            self.ended = dropped_because(departure)
            if departure is Departure.SILENT:
                self._timeout.adaptive.dropped(now, self.view_state.lease.renewed_at(now))

    def on_config(self, now: float, config: ViewConfig) -> None:
        """Moves to a later view: delivers the old log up to the cut, and queues our other messages again."""
        old = self.view_state
        if self.ended or config.group != old.channel.config.group or config.view <= old.channel.config.view:
            return
        if self._me not in config.members:
            self.on_dropped(now, dict(config.left).get(self._me.incarnation))
            return
        old.log.deliver(config.cut, self._events())
        self.queue.requeue_in_flight()
        # A member stays in the new view only if it promised, so the view was decided after our promise. The
        # lease may safely count from then.
        renewed_at = max(old.lease.renewed_at(old.acceptor.first_promised_at), old.acceptor.first_promised_at)
        self.view_state = self._install_view(now, config, renewed_at, old)

    def _install_view(
        self, now: float, config: ViewConfig, renewed_at: float, old: ViewState | None
    ) -> ViewState:
        incarnations = tuple(member.incarnation for member in config.members)
        left = dict(config.left)
        if config.joined or left:
            joined = incarnations[len(incarnations) - config.joined :]
            self._events().append(View(config.view, incarnations, joined, left))
        dropped_alive = []
        for state in old.detector.states.values() if old else ():
            departure = left.get(state.member.incarnation)
            if departure is Departure.GOODBYE:
                self._peer_table.drop_address(state.member.addresses[0])
            elif departure and not (departure is Departure.GONE and state.ended):
                dropped_alive.append(state.member.peer)
        self._join_queue.on_view(now, config, dropped_alive)
        # A silent member holds up the log and makes healthy members look idle. Once it is dropped, requests
        # to expel them are void.
        self._expelling &= set() if Departure.SILENT in left.values() else set(incarnations)
        channel = ViewChannel(config, self._me.peer, self._output, self._timing.relays_above)
        for rank in channel.others:
            member = config.members[rank]
            self._peer_table.add(now, member.peer, member.name, member.addresses)
            self._peer_table.remember_address(member.addresses[0])
        log = OrderedLog(channel, self.queue, self._standing)
        return ViewState(now, channel, log, self._join_queue, self._timing, self._timeout, renewed_at, old)

    def advance(self, now: float) -> None:
        while not self.ended:
            view_state = self.view_state
            view_state.log.advance(self._events())
            if self.leaving and not self._goodbye and self.queue.empty:
                self._goodbye, view_state.review_at = True, now
            if now >= view_state.review_at or now >= self.leave_by:
                self._review(now)
            if view_state is self.view_state:
                view_state.heartbeater.flush(now)
                return

    def _review(self, now: float) -> None:
        view_state = self.view_state
        members = view_state.channel.members
        expels = [rank for rank in view_state.channel.others if members[rank].incarnation in self._expelling]
        outcome = view_state.review(now, self.running, self._goodbye, tuple(expels[:MAX_EXPELS]))
        if isinstance(outcome, ViewConfig):
            everyone = dict.fromkeys(member.peer for member in (*members, *outcome.members))
            del everyone[self._me.peer]
            self._output.effects.append(Send(list(everyone), outcome))
            self.on_config(now, outcome)
            self.view_state.channel.lacking_config.clear()
        elif outcome:
            self.ended = outcome
        elif self.leaving and (now >= self.leave_by or not self._vote_is_needed()):
            self.ended = dropped_because(Departure.GOODBYE)

    def _vote_is_needed(self) -> bool:
        """Whether a live member may still need this one's vote to decide the view without it."""
        detector = self.view_state.detector
        return any(
            not (state.leaving and self._goodbye) and detector.suspicions.get(rank, 0) <= Suspicion.LATE
            for rank, state in detector.watched.items()
        )
