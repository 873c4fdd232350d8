"""Heartbeats: they show that a member is alive, carry its health report, and renew leases."""

from heapq import nsmallest

from sheepgroup_drivers.knet.channel import ViewChannel
from sheepgroup_drivers.knet.failure_detector import FailureDetector
from sheepgroup_drivers.knet.lease import Lease
from sheepgroup_drivers.knet.messages import HealthReport, Heartbeat, PeerId
from sheepgroup_drivers.knet.own_timeout import OwnTimeout
from sheepgroup_drivers.knet.paxos import Acceptor
from sheepgroup_drivers.knet.timing import LONG_AGO, NEVER

_PROBES_PER_TICK = 4


class Heartbeater:
    def __init__(
        self,
        round_at: float,
        channel: ViewChannel,
        detector: FailureDetector,
        acceptor: Acceptor,
        lease: Lease,
        timeout: OwnTimeout,
    ) -> None:
        self._channel = channel
        self._detector = detector
        self._acceptor = acceptor
        self._lease = lease
        self._timeout = timeout
        self._me = channel.members[channel.me]
        self._scheduled: dict[int, bool] = {}
        """The ranks that get a heartbeat at the next `flush`, and whether it asks for a reply."""
        self._probed_at = [LONG_AGO] * len(channel.members)
        self.round_at = round_at
        """When all members were last sent a heartbeat. The next view inherits it; otherwise frequent view
        changes would keep putting the next round off.
        """
        self.health = HealthReport()

    def receive(self, rank: int, heartbeat: Heartbeat) -> bool:
        """Returns whether the sender's health report has changed."""
        state = self._detector.states[rank]
        if heartbeat.wants_reply:
            self.schedule(rank)
        if state.timestamp is not None and heartbeat.timestamp < state.timestamp:
            return False
        state.timestamp = heartbeat.timestamp
        state.timeout_s = heartbeat.timeout_s or state.member.patience_s
        if heartbeat.echo is not None:
            self._lease.echo(rank, heartbeat.echo)
        if heartbeat.health == state.health:
            return False
        for suspect in self._detector.on_report(rank, heartbeat.health):
            self._scheduled[suspect] = True
        return True

    def schedule(self, rank: int) -> None:
        self._scheduled.setdefault(rank, False)

    def schedule_all(self) -> None:
        for rank in self._channel.others:
            self.schedule(rank)

    def ask_everyone(self) -> None:
        self._scheduled = dict.fromkeys(self._channel.others, True)

    def tick(self, now: float, tick_s: float) -> None:
        """Schedules the regular round, and extra probes of a few suspects.

        The probes are limited because the suspects may only be short of processor time, which more traffic
        would make worse.
        """
        if now >= self.round_at + tick_s / 2:
            self.round_at = now
            if self._lease.until(now) - now < self._timeout.seconds / 2:
                self.ask_everyone()
            self.schedule_all()
        if self._detector.suspicions:
            for rank in nsmallest(
                _PROBES_PER_TICK, self._detector.suspicions, key=self._probed_at.__getitem__
            ):
                self._scheduled[rank], self._probed_at[rank] = True, now

    def flush(self, now: float) -> None:
        if not self._scheduled:
            return
        grants_lease = self._acceptor.first_accepted_at == NEVER
        for rank, wants_reply in self._scheduled.items():
            state = self._detector.states[rank]
            self.heartbeat(now, state.member.peer, state.timestamp if grants_lease else None, wants_reply)
        self._scheduled = {}

    def heartbeat(
        self, now: float, peer: PeerId, echo: float | None = None, wants_reply: bool = False
    ) -> None:
        channel, timeout_s = self._channel, self._timeout.seconds
        channel.output.send(
            peer,
            Heartbeat(*channel.key, self._me.incarnation, now, echo, wants_reply, self.health, timeout_s),
        )
