"""Deciding the next view: single-decree Paxos among the members of the current one."""

from collections.abc import Callable, Sequence

from sheepgroup_drivers.knet.channel import ViewChannel
from sheepgroup_drivers.knet.messages import MAX_MEMBERS, Accept, Accepted, Prepare, Promise, ViewConfig
from sheepgroup_drivers.knet.ordered_log import OrderedLog
from sheepgroup_drivers.knet.quorum import is_quorum
from sheepgroup_drivers.knet.timing import NEVER

Plan = tuple[Sequence[int], Callable[[int], ViewConfig]]
"""The ranks of the members that stay, and a function that builds the next configuration from the cut."""


class Acceptor:
    """The Paxos acceptor. Every member runs one; the proposer counts only the answers of voters."""

    def __init__(self, channel: ViewChannel, log: OrderedLog) -> None:
        self._channel = channel
        self._log = log
        self._accepted: tuple[int, ViewConfig | None] = 0, None
        self.promised = 0
        self.first_promised_at = NEVER
        self.first_accepted_at = NEVER

    def prepare(self, now: float, ballot: int) -> Promise | None:
        if not self._promise(now, ballot):
            return None
        return Promise(*self._channel.key, ballot, self._log.received, *self._accepted)

    def accept(self, now: float, ballot: int, config: ViewConfig) -> Accepted | None:
        if not self._promise(now, ballot):
            return None
        self._accepted = ballot, config
        self.first_accepted_at = min(self.first_accepted_at, now)
        return Accepted(*self._channel.key, ballot)

    def _promise(self, now: float, ballot: int) -> bool:
        """False if a higher ballot has been promised.

        Freezes the log. The cut is chosen from the slots that promises report, so a slot acknowledged later
        could be delivered by some members and cut off for others.
        """
        if ballot < self.promised:
            return False
        self.promised = ballot
        self.first_promised_at = min(self.first_promised_at, now)
        self._log.frozen = True
        return True


class Proposer:
    """The Paxos proposer for one ballot. The ballot number includes its rank, so no two are equal."""

    def __init__(
        self, now: float, channel: ViewChannel, log: OrderedLog, acceptor: Acceptor, above: int
    ) -> None:
        self._channel = channel
        self._log = log
        self._acceptor = acceptor
        self._promises: dict[int, Promise] = {}
        self._accepted_by: set[int] = set()
        self._proposal: ViewConfig | None = None
        self.began_at = now
        self.ballot = (max(above, acceptor.promised) // MAX_MEMBERS + 1) * MAX_MEMBERS + channel.me
        self.receive(channel.me, acceptor.prepare(now, self.ballot))
        channel.send(channel.others, Prepare(*channel.key, self.ballot, knows_zones=True))

    def receive(self, rank: int, answer: Promise | Accepted | None) -> None:
        if answer is None or answer.ballot != self.ballot:
            return
        if isinstance(answer, Promise):
            self._promises[rank] = answer
        else:
            self._accepted_by.add(rank)

    def advance(self, now: float, plan: Plan | None) -> ViewConfig | None:
        """Proposes once a quorum has promised. Returns the next configuration once a quorum has accepted."""
        channel, voter_sets = self._channel, self._log.voter_sets
        if self._proposal is None and is_quorum(voter_sets, self._promises.keys()):
            self._proposal = self._highest_accepted() or (plan and self._build_config(*plan))
            if self._proposal is not None:
                self.receive(channel.me, self._acceptor.accept(now, self.ballot, self._proposal))
                if not is_quorum(voter_sets, self._accepted_by):
                    channel.send(channel.others, Accept(*channel.key, self.ballot, self._proposal))
        return self._proposal if is_quorum(voter_sets, self._accepted_by) else None

    def _highest_accepted(self) -> ViewConfig | None:
        """The value of the highest earlier ballot. It may have been chosen, so it must be proposed again."""
        return max(self._promises.values(), key=lambda promise: promise.accepted_ballot).accepted

    def _build_config(
        self, staying: Sequence[int], build_config: Callable[[int], ViewConfig]
    ) -> ViewConfig | None:
        """Needs a promise from every member that stays: the cut is the last slot that all of them hold."""
        if any(rank not in self._promises for rank in staying):
            return None
        return build_config(min(self._promises[rank].received for rank in staying))
