"""Heartbeats: they show that a member is alive, carry its health report, and renew leases.

In a small group all send to all. In a large one the two relays send to all, and the rest only answer.
"""

from heapq import nsmallest

from sheepgroup_drivers.knet.channel import ViewChannel
from sheepgroup_drivers.knet.failure_detector import FailureDetector
from sheepgroup_drivers.knet.lease import Confirmations, Lease
from sheepgroup_drivers.knet.messages import HealthReport, Heartbeat, PeerId
from sheepgroup_drivers.knet.own_timeout import OwnTimeout
from sheepgroup_drivers.knet.paxos import Acceptor
from sheepgroup_drivers.knet.timing import LONG_AGO, NEVER

_PROBES_PER_TICK = 4
# In a larger group, members that all asked everyone for their leases would starve each other of CPU.
_ASK_EVERYONE_MEMBERS = 16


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
        self._confirmations = Confirmations() if channel.me in channel.relays else None
        self._scheduled: dict[int, bool] = {}
        """The ranks that get a heartbeat at the next `flush`, and whether it asks for a reply."""
        self._probed_at = [LONG_AGO] * len(channel.members)
        self.round_at = round_at
        """When all members were last sent a heartbeat. The next view inherits it; otherwise frequent view
        changes would keep putting the next round off.
        """
        self.health = HealthReport()

    def receive(self, now: float, rank: int, heartbeat: Heartbeat) -> bool:
        """Returns whether the health report of a watched member has changed."""
        state = self._detector.states[rank]
        if heartbeat.wants_reply:
            self.schedule(rank)
        if state.timestamp is not None and heartbeat.timestamp < state.timestamp:
            return False
        state.timestamp = heartbeat.timestamp
        state.timeout_s = heartbeat.timeout_s or state.member.patience_s
        if self._confirmations:
            self._confirmations.arrived(now, rank, heartbeat.timestamp)
        if heartbeat.echo is not None:
            self._lease.echo(rank, heartbeat.echo)
        if heartbeat.confirmed is not None:
            self._lease.confirm(heartbeat.confirmed)
        if heartbeat.health == state.health or rank not in self._detector.watched:
            return False
        for suspect in self._detector.on_report(rank, heartbeat.health):
            self._scheduled[suspect] = True
        return True

    def schedule(self, rank: int) -> None:
        self._scheduled.setdefault(rank, False)

    def schedule_watched(self) -> None:
        for rank in self._detector.watched:
            self.schedule(rank)

    def ask_everyone(self, now: float) -> None:
        self.round_at = now
        self._scheduled = dict.fromkeys(self._channel.others, True)

    def tick(self, now: float, tick_s: float) -> None:
        """Schedules the regular round, and extra probes of a few suspects.

        The probes are limited because the suspects may only be short of processor time, which more traffic
        would make worse.
        """
        channel, timeout_s = self._channel, self._timeout.seconds
        since_round_s, left_s = now + tick_s / 2 - self.round_at, self._lease.until(now) - now
        if channel.relies_on_relays:
            if self._detector.without_relays:
                asks = since_round_s >= timeout_s / 4
            else:
                may_ask = len(channel.members) <= _ASK_EVERYONE_MEMBERS and since_round_s >= timeout_s / 2
                asks = may_ask and left_s < timeout_s / 4
            if asks:
                self.ask_everyone(now)
        elif since_round_s >= tick_s:
            self.round_at = now
            self.schedule_watched()
            if channel.relays or left_s < timeout_s / 2:
                self.ask_everyone(now)
        if self._detector.suspicions:
            for rank in nsmallest(
                _PROBES_PER_TICK, self._detector.suspicions, key=self._probed_at.__getitem__
            ):
                self._scheduled[rank], self._probed_at[rank] = True, now

    def flush(self, now: float) -> None:
        if not self._scheduled:
            return
        grants_lease = self._acceptor.first_accepted_at == NEVER
        confirmations = self._confirmations
        renewed_at = self._lease.renewed_at(now) if confirmations else LONG_AGO
        for rank, wants_reply in self._scheduled.items():
            state = self._detector.states[rank]
            echo = state.timestamp if grants_lease else None
            confirmed = confirmations.latest(rank, renewed_at) if confirmations else None
            self.heartbeat(now, state.member.peer, echo, confirmed, wants_reply)
        self._scheduled = {}

    def heartbeat(
        self,
        now: float,
        peer: PeerId,
        echo: float | None = None,
        confirmed: float | None = None,
        wants_reply: bool = False,
    ) -> None:
        channel, timeout_s = self._channel, self._timeout.seconds
        heartbeat = Heartbeat(
            *channel.key, self._me.incarnation, now, echo, wants_reply, self.health, timeout_s, confirmed
        )
        channel.output.send(peer, heartbeat)
