"""When the view must change, which member proposes the next one, and what it proposes."""

from collections.abc import Mapping

from sheepgroup.driver import Departure
from sheepgroup_drivers.knet.channel import ViewChannel
from sheepgroup_drivers.knet.exclusion import break_bad_links, expelled, unreachable_by_all
from sheepgroup_drivers.knet.failure_detector import FailureDetector
from sheepgroup_drivers.knet.join_queue import JoinQueue
from sheepgroup_drivers.knet.messages import HealthReport, ViewConfig
from sheepgroup_drivers.knet.ordered_log import OrderedLog
from sheepgroup_drivers.knet.paxos import Acceptor, Proposer
from sheepgroup_drivers.knet.timing import NEVER, Timing

Departures = dict[int, Departure]


class ViewChange:
    def __init__(
        self,
        channel: ViewChannel,
        log: OrderedLog,
        acceptor: Acceptor,
        detector: FailureDetector,
        join_queue: JoinQueue,
        timing: Timing,
    ) -> None:
        self._channel = channel
        self._log = log
        self._acceptor = acceptor
        self._detector = detector
        self._join_queue = join_queue
        self._timing = timing
        self._preemptions = 0
        self._retry_at = 0.0
        self.proposer: Proposer | None = None
        self.excluded = False
        """Whether this member expects the next view to leave it out."""
        self.needed_since = NEVER
        self.wake_at = NEVER

    def back_off(self, now: float) -> None:
        """Yields to another proposer. The wait grows with rank and each time, so that duels end."""
        self.proposer = None
        self._preemptions += 1
        wait_s = self._timing.discovery_s * (self._preemptions + self._channel.me)
        self._retry_at = now + min(wait_s, self._timing.patience_s)

    def advance(self, now: float, own: HealthReport, has_quorum: bool) -> ViewConfig | None:
        """The oldest member that stays proposes. Returns the next view if this member got it decided."""
        me, patience_s = self._channel.me, self._timing.patience_s
        healths = {rank: state.health for rank, state in self._detector.states.items()} | {me: own}
        highest = max(health.promised for health in healths.values())
        if self.proposer and highest > self.proposer.ballot:
            self.back_off(now)
        departures = self._departures(healths, spared=None)
        self.excluded = me in departures
        self.needed_since = min(self.needed_since, now) if has_quorum and (departures or highest) else NEVER
        joiners_at = self._join_queue.due_at(now, set(self._channel.ranks))
        self.wake_at = min((at for at in (joiners_at, self._retry_at) if at > now), default=NEVER)
        leads = me not in departures and all(rank in departures for rank in range(me))
        if not leads and now > self.needed_since + patience_s * (1 + me / 2):
            # Members with different reports may each expect another to propose. So after a while each tries
            # in turn, by rank.
            departures = self._departures(healths, spared=me)
            leads = me not in departures
        if not leads:
            return self._advance_proposer(now, None)
        stale = self.proposer is None or now > self.proposer.began_at + 2 * patience_s
        if stale and has_quorum and now >= self._retry_at and (departures or highest or now >= joiners_at):
            self.proposer = Proposer(now, self._channel, self._log, self._acceptor, highest)
        return self._advance_proposer(now, departures)

    def _advance_proposer(self, now: float, departures: Departures | None) -> ViewConfig | None:
        """With no `departures` it no longer leads: it finishes its proposal, but builds no new one."""
        if self.proposer is None:
            return None
        if departures is None:
            return self.proposer.advance(now, None)
        staying = [rank for rank in range(len(self._channel.members)) if rank not in departures]
        return self.proposer.advance(now, (staying, lambda cut: self._build_config(staying, departures, cut)))

    def _build_config(self, staying: list[int], departures: Departures, cut: int) -> ViewConfig:
        config = self._channel.config
        members = [config.members[rank] for rank in staying]
        joiners = self._join_queue.joiners(members)
        left = tuple((config.members[rank].incarnation, departures[rank]) for rank in sorted(departures))
        standing = self._log.standing_at(cut)
        return ViewConfig(
            config.group, config.view + 1, (*members, *joiners), len(joiners), left, cut, standing
        )

    def _departures(self, healths: Mapping[int, HealthReport], spared: int | None) -> Departures:
        """Who leaves in the next view, and why. If `spared` has a bad link, the other end is dropped."""
        me, states, suspicions = self._channel.me, self._detector.states, self._detector.suspicions
        departures = {rank: Departure.GONE for rank, state in states.items() if state.ended}
        departures |= {rank: Departure.GOODBYE for rank, state in states.items() if state.leaving}
        if healths[me].leaving:
            departures[me] = Departure.GOODBYE
        reports = {rank: state.suspicions for rank, state in states.items() if rank not in suspicions}
        reports[me] = suspicions
        # A member that was just isolated drops nobody for silence: the network may still be healing, link by
        # link.
        if any(reports.values()) and not healths[me].recently_isolated:
            for rank in unreachable_by_all(me, reports, self._detector.watches):
                departures.setdefault(rank, Departure.GONE if states[rank].port_refused else Departure.SILENT)
            voters = self._log.voter_sets[-1].ranks

            def tie_break(rank: int) -> object:
                return healths[rank].recently_isolated, rank not in voters, rank

            departures |= dict.fromkeys(
                break_bad_links(reports, departures.keys(), tie_break, spared), Departure.SILENT
            )
        if requests := {rank: healths[rank].expels for rank in reports if healths[rank].expels}:
            late = {rank for suspicions in reports.values() for rank in suspicions}
            for rank in expelled(requests, late, departures):
                if rank in healths:
                    departures.setdefault(rank, Departure.EXPELLED)
        return departures
