"""Whether this member reaches a quorum and, if it does not, whether it keeps waiting or gives up."""

from sheepgroup_drivers.knet.channel import ViewChannel
from sheepgroup_drivers.knet.failure_detector import FailureDetector, Suspicion
from sheepgroup_drivers.knet.ordered_log import OrderedLog
from sheepgroup_drivers.knet.quorum import is_quorum, majority_lacking, votes_lacking
from sheepgroup_drivers.knet.timing import LONG_AGO, NEVER


class QuorumMonitor:
    def __init__(
        self, channel: ViewChannel, log: OrderedLog, detector: FailureDetector, patience_s: float
    ) -> None:
        self._channel = channel
        self._log = log
        self._detector = detector
        self._patience_s = patience_s
        self._since = NEVER
        self._last_at = LONG_AGO
        self._restarted: tuple[float, int] | None = None

    @property
    def has_quorum(self) -> bool:
        return self._since == NEVER

    def recently_isolated(self, now: float) -> bool:
        """Whether it lacks a quorum or just did. Its suspicions may then come from its own outage."""
        return not self.has_quorum or now < self._last_at + self._patience_s / 2

    def note_restart(self, now: float, rank: int) -> None:
        """Notes the first voter that is seen to have restarted. Its old vote will never come back."""
        if self._restarted is None and any(rank in voters.ranks for voters in self._log.voter_sets):
            self._restarted = now, rank

    def advance(self, now: float, running: bool) -> str | None:
        """Returns why this member gives up, if it does."""
        channel, voter_sets = self._channel, self._log.voter_sets
        if not self.has_quorum:
            self._last_at = now
        if is_quorum(voter_sets, self._detector.reachable(channel.me)):
            self._since = NEVER
            return None
        self._since = min(self._since, now)
        if not running and not is_quorum(voter_sets, self._detector.reachable(channel.me, Suspicion.LATE)):
            return "The group was not running and lost its majority, so its members gather anew."
        ended = {rank for rank, state in self._detector.states.items() if state.ended}
        if self._restarted and not is_quorum(voter_sets, {channel.me, *channel.others} - ended):
            return f"The group cannot have a majority again: {channel.names(ended)} started anew."
        if self._restarted and now >= max(self._since, self._restarted[0]) + self._patience_s:
            name = channel.members[self._restarted[1]].name
            return f"The group still had no majority {self._patience_s:g} s after {name} came back."
        return None

    def trouble(self) -> str:
        """Tells the operator whom this member cannot reach, and how many votes it lacks."""
        channel = self._channel
        present = self._detector.reachable(channel.me)
        voters = max(self._log.voter_sets, key=lambda voters: votes_lacking(voters, present))
        lacking = votes_lacking(voters, present)
        if not lacking:
            return "This node waits for a majority to answer it."
        reached = channel.names(present - {channel.me}) or "no other member"
        unreached = channel.names(set(channel.others) - present)
        text = f"This node reaches {reached}, and cannot reach {unreached}: "
        if zones := voters.zones:
            counted = sum(not majority_lacking(zone, present) for zone in zones)
            return text + (
                f"it has {counted} of {len(zones)} zones, and lacks {lacking} of their nodes. Each zone has "
                f"one vote, cast by a majority of its nodes: {'; '.join(map(channel.names, zones))}."
            )
        ranks = voters.ranks
        text += f"it has {len(present & set(ranks))} of {len(ranks)} votes, and lacks {lacking}."
        if len(ranks) % 2 == 0 and lacking > 1 and ranks[0] not in present:
            text += f" Half will do with {channel.names(ranks[:1])}, the oldest."
        return text

    def warning(self) -> str | None:
        """With two voters, tells the operator which one the cluster cannot lose."""
        voters = self._log.voter_sets[-1].ranks
        if len(voters) != 2:
            return None
        oldest, other = (self._channel.members[rank].name for rank in voters)
        return (
            f"With two nodes, the cluster stops if {oldest} is lost without a goodbye; it survives the "
            f"loss of {other}. Add a third node, which may be a witness started with --no-store."
        )
