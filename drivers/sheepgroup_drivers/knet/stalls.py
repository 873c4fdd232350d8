"""A member without a quorum: whether it waits for the network to heal, or gives up, and what it says."""

from sheepgroup_drivers.knet.circle import Circle
from sheepgroup_drivers.knet.quorum import is_quorum, votes_lacking
from sheepgroup_drivers.knet.stream import Stream
from sheepgroup_drivers.knet.suspicion import Opinion, Watch
from sheepgroup_drivers.knet.timing import LONG_AGO, NEVER


class Stall:
    def __init__(self, circle: Circle, stream: Stream, watch: Watch, timeout_s: float) -> None:
        self._circle = circle
        self._stream = stream
        self._watch = watch
        self._timeout_s = timeout_s
        self._since = NEVER
        self._last_at = LONG_AGO
        self._returned: tuple[float, int] | None = None

    @property
    def quorate(self) -> bool:
        return self._since == NEVER

    def shaky(self, now: float) -> bool:
        return not self.quorate or now < self._last_at + self._timeout_s / 2

    def note_return(self, now: float, place: int) -> None:
        """A later incarnation of this member's node has been met."""
        if self._returned is None and any(place in voters for voters in self._stream.electorates):
            self._returned = now, place

    def advance(self, now: float, running: bool) -> str | None:
        """Returns why this member gives up, if it does."""
        circle, electorates = self._circle, self._stream.electorates
        if not self.quorate:
            self._last_at = now
        if is_quorum(electorates, self._watch.in_touch(circle.me)):
            self._since = NEVER
            return None
        self._since = min(self._since, now)
        if not running and not is_quorum(electorates, self._watch.in_touch(circle.me, Opinion.LATE)):
            return "The group was not running and lost its majority, so its members gather anew."
        ended = {place for place, fellow in self._watch.fellows.items() if fellow.ended}
        if self._returned and not is_quorum(electorates, {circle.me, *circle.others} - ended):
            return f"The group cannot have a majority again: {circle.names(ended)} started anew."
        if self._returned and now >= max(self._since, self._returned[0]) + self._timeout_s:
            name = circle.members[self._returned[1]].name
            return f"The group still had no majority a timeout after {name} came back."
        return None

    def trouble(self) -> str:
        circle = self._circle
        present = self._watch.in_touch(circle.me)
        voters = max(self._stream.electorates, key=lambda voters: votes_lacking(voters, present))
        lacking = votes_lacking(voters, present)
        if not lacking:
            return "This node waits for a majority to answer it."
        reached = circle.names(present - {circle.me}) or "no other member"
        text = (
            f"This node reaches {reached}, and cannot reach {circle.names(set(circle.others) - present)}: "
            f"it has {len(present & set(voters))} of {len(voters)} votes, and lacks {lacking}."
        )
        if len(voters) % 2 == 0 and lacking > 1 and voters[0] not in present:
            text += f" Half will do with {circle.names(voters[:1])}, the oldest."
        return text

    def warning(self) -> str | None:
        voters = self._stream.electorates[-1]
        if len(voters) != 2:
            return None
        oldest, other = (self._circle.members[place].name for place in voters)
        return (
            f"With two nodes, the cluster stops if {oldest} is lost without a goodbye; it survives the "
            f"loss of {other}. Add a third node, which may be a witness started with --no-store."
        )
