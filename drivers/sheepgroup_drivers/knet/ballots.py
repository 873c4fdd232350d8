"""Deciding the one successor of a view: single-decree Paxos among its members."""

from collections.abc import Callable, Sequence

from sheepgroup_drivers.knet.circle import Circle
from sheepgroup_drivers.knet.messages import MAX_MEMBERS, Accept, Accepted, Prepare, Promise, Roster
from sheepgroup_drivers.knet.quorum import is_quorum
from sheepgroup_drivers.knet.stream import Stream
from sheepgroup_drivers.knet.timing import NEVER

Plan = tuple[Sequence[int], Callable[[int], Roster]]
"""Who stays, and how to make the next roster once the cut is known."""


class Voter:
    """Every member answers ballots. Whether its answer counts is for the one who leads the ballot to say."""

    def __init__(self, circle: Circle, stream: Stream) -> None:
        self._circle = circle
        self._stream = stream
        self._accepted: tuple[int, Roster | None] = 0, None
        self.promised = 0
        self.first_promised_at = NEVER
        self.first_accepted_at = NEVER

    def prepare(self, now: float, ballot: int) -> Promise | None:
        if not self._back(now, ballot):
            return None
        return Promise(*self._circle.key, ballot, self._stream.received, *self._accepted)

    def accept(self, now: float, ballot: int, roster: Roster) -> Accepted | None:
        if not self._back(now, ballot):
            return None
        self._accepted = ballot, roster
        self.first_accepted_at = min(self.first_accepted_at, now)
        return Accepted(*self._circle.key, ballot)

    def _back(self, now: float, ballot: int) -> bool:
        if ballot < self.promised:
            return False
        self.promised = ballot
        self.first_promised_at = min(self.first_promised_at, now)
        self._stream.frozen = True
        return True


class Campaign:
    """One ballot, as the member that leads it sees it."""

    def __init__(self, now: float, circle: Circle, stream: Stream, voter: Voter, above: int) -> None:
        self._circle = circle
        self._stream = stream
        self._voter = voter
        self._promises: dict[int, Promise] = {}
        self._backers: set[int] = set()
        self._proposal: Roster | None = None
        self.began_at = now
        self.ballot = (max(above, voter.promised) // MAX_MEMBERS + 1) * MAX_MEMBERS + circle.me
        self.hear(circle.me, voter.prepare(now, self.ballot))
        circle.send(circle.others, Prepare(*circle.key, self.ballot))

    def hear(self, place: int, answer: Promise | Accepted | None) -> None:
        if answer is None or answer.ballot != self.ballot:
            return
        if isinstance(answer, Promise):
            self._promises[place] = answer
        else:
            self._backers.add(place)

    def advance(self, now: float, plan: Plan | None) -> Roster | None:
        """The successor, once it is decided."""
        circle, electorates = self._circle, self._stream.electorates
        if self._proposal is None and is_quorum(electorates, self._promises.keys()):
            self._proposal = self._inherited() or (plan and self._draft(*plan))
            if self._proposal is not None:
                self.hear(circle.me, self._voter.accept(now, self.ballot, self._proposal))
                if not is_quorum(electorates, self._backers):
                    circle.send(circle.others, Accept(*circle.key, self.ballot, self._proposal))
        return self._proposal if is_quorum(electorates, self._backers) else None

    def _inherited(self) -> Roster | None:
        """What an earlier ballot may have decided without anyone's knowing."""
        return max(self._promises.values(), key=lambda promise: promise.accepted_ballot).accepted

    def _draft(self, staying: Sequence[int], draft: Callable[[int], Roster]) -> Roster | None:
        if any(place not in self._promises for place in staying):
            return None
        return draft(min(self._promises[place].received for place in staying))
