"""All that a member keeps for one view: the log, heartbeats, failure detector, lease and view change."""

from collections.abc import Callable

from msgspec.structs import replace

from sheepgroup_drivers.knet.channel import ViewChannel
from sheepgroup_drivers.knet.failure_detector import FailureDetector
from sheepgroup_drivers.knet.heartbeat import Heartbeater
from sheepgroup_drivers.knet.join_queue import JoinQueue
from sheepgroup_drivers.knet.lease import Lease
from sheepgroup_drivers.knet.messages import (
    HEALTHY,
    Accept,
    Accepted,
    HealthReport,
    Heartbeat,
    InView,
    Order,
    PeerId,
    Prepare,
    Promise,
    SlotAck,
    Stable,
    Submit,
    ViewConfig,
)
from sheepgroup_drivers.knet.ordered_log import OrderedLog
from sheepgroup_drivers.knet.own_timeout import OwnTimeout
from sheepgroup_drivers.knet.paxos import Acceptor
from sheepgroup_drivers.knet.quorum_monitor import QuorumMonitor
from sheepgroup_drivers.knet.timing import LONG_AGO, Timing
from sheepgroup_drivers.knet.view_change import ViewChange

# Reported in place of a promised ballot, and lower than any real one. It makes the leader start a view
# change, which is how a log with a gap is repaired.
_BROKEN_LOG = 1


class ViewState:
    def __init__(
        self,
        now: float,
        channel: ViewChannel,
        log: OrderedLog,
        join_queue: JoinQueue,
        timing: Timing,
        timeout: OwnTimeout,
        renewed_at: float,
        earlier: ViewState | None,
    ) -> None:
        self._timing = timing
        self._timeout = timeout
        self.channel = channel
        self.log = log
        self.acceptor = Acceptor(channel, log)
        self.detector: FailureDetector = FailureDetector(now, channel, earlier.detector if earlier else None)
        self.lease = Lease(channel.me, log, self.acceptor, timeout, renewed_at)
        round_at = earlier.heartbeater.round_at if earlier else LONG_AGO
        self.heartbeater: Heartbeater = Heartbeater(
            round_at, channel, self.detector, self.acceptor, self.lease, timeout
        )
        self.quorum_monitor = QuorumMonitor(channel, log, self.detector, timing.patience_s)
        self.view_change = ViewChange(channel, log, self.acceptor, self.detector, join_queue, timing)
        self.review_at = now
        """When `review` is next due: after a change, since it costs too much to run for every packet."""
        self._update_watched(now)
        self._set_pace(now)
        if earlier is None:
            # A joiner announces its timeout at once, learns everyone's, and renews its lease.
            self.heartbeater.ask_everyone(now)
        elif channel.relies_on_relays and not earlier.channel.relays:
            # The first relayed renewal takes two round trips, which a lease may not last on far links.
            self.heartbeater.ask_everyone(now)

    def _update_watched(self, now: float) -> None:
        detector, proposing = self.detector, self.view_change.proposer is not None
        had_relays = not detector.without_relays
        detector.update_watched(now, self._timeout.seconds, proposing=proposing)
        if had_relays and detector.without_relays:
            self.heartbeater.ask_everyone(now)

    def _update_suspicions(self, now: float) -> None:
        # Whom to watch depends on whether the relays are suspected, and the other way round.
        self._update_watched(now)
        if self.detector.update_suspicions(now, self.tick_s):
            self.heartbeater.schedule_watched()
        self._update_watched(now)

    def _set_pace(self, now: float) -> None:
        size, renewed_at = len(self.channel.members), self.lease.renewed_at(now)
        # The timeout must suit the usual way of renewal, and not the quicker one of asking everyone.
        if not self.channel.relies_on_relays:
            self._timeout.note_renewal(now, renewed_at)
        self._timeout.update(now, size, renewed_at)
        shortest_s = min(self._timeout.seconds, self.detector.shortest_timeout_s())
        self.tick_s = self._timing.heartbeat_s(shortest_s, size)

    def receive(self, now: float, rank: int, packet: InView) -> None:
        self.detector.heard(now, rank)
        self.channel.lacking_config.discard(rank)
        if rank in self.detector.suspicions:
            self.review_at = now
        match packet:
            case Heartbeat():
                if self.heartbeater.receive(now, rank, packet):
                    self.review_at = now
                if packet.confirmed is not None and self.channel.relies_on_relays:
                    self._timeout.note_renewal(now, packet.confirmed)
            case Order():
                self.log.on_order(packet)
            case Submit():
                self.log.on_submit(rank, packet)
            case SlotAck():
                self.log.on_ack(rank, packet.slot)
            case Stable():
                self.log.on_stable(packet.slot)
            case Prepare() if packet.knows_zones or not any(voters.zones for voters in self.log.voter_sets):
                self._answer(now, rank, self.acceptor.prepare(now, packet.ballot))
            case Accept():
                self._answer(now, rank, self.acceptor.accept(now, packet.ballot, packet.config))
            case Promise() | Accepted() if self.view_change.proposer:
                self.view_change.proposer.receive(rank, packet)
                self.review_at = now

    def _answer(self, now: float, rank: int, answer: Promise | Accepted | None) -> None:
        if answer is None:
            # There is no rejection packet: the proposer learns of the higher ballot from our heartbeat.
            self.heartbeater.schedule(rank)
        else:
            self.channel.send([rank], answer)
            if isinstance(answer, Promise):
                self.view_change.back_off(now)
        self.review_at = now

    def reset(self, now: float, rank: int) -> None:
        """The stream to a member was reset. Slots or Paxos messages may be lost, so a new view is needed."""
        self.channel.lacking_config.add(rank)
        self.log.frozen = True
        self.view_change.proposer = None
        self.review_at = now

    def tick(self, now: float, paused_s: float, stalled_since: Callable[[PeerId], float]) -> None:
        self._set_pace(now)
        self.detector.check_streams(stalled_since)
        if paused_s:
            self.detector.discount_pause(now, paused_s)
        self._update_suspicions(now)
        self.heartbeater.tick(now, self.tick_s)
        if not self._all_healthy(now):
            self.review_at = now

    def _all_healthy(self, now: float) -> bool:
        return not (
            self.detector.suspicions or self.log.frozen or self.quorum_monitor.recently_isolated(now)
        ) and all(
            health == HEALTHY
            for health in (
                self.heartbeater.health,
                *(state.health for state in self.detector.watched.values()),
            )
        )

    def review(
        self, now: float, running: bool, leaving: bool, expels: tuple[int, ...]
    ) -> ViewConfig | str | None:
        """Updates suspicions, this member's health report and the view change.

        Returns the next configuration if this member got it decided, or the reason if it gives up for lack of
        a quorum.
        """
        self._update_suspicions(now)
        if reason := self.quorum_monitor.advance(now, running):
            return reason
        promised = self.acceptor.promised or (_BROKEN_LOG if self.log.frozen else 0)
        before = self.heartbeater.health
        own = HealthReport(
            self.detector.packed_suspicions(),
            expels,
            promised,
            self.quorum_monitor.recently_isolated(now),
            leaving,
            self.detector.without_relays,
        )
        broken = promised == _BROKEN_LOG != before.promised
        if broken or (leaving, expels) != (before.leaving, before.expels):
            self.heartbeater.schedule_watched()
        next_config = self.view_change.advance(now, own, self.quorum_monitor.has_quorum)
        excluded = self.view_change.excluded and self.channel.me in self.channel.relays
        self.heartbeater.health = replace(own, excluded=excluded)
        self.review_at = min(self.detector.next_change_at, self.view_change.wake_at)
        return next_config
