"""An incarnation before its first view: it finds the best group and applies, or founds one."""

from collections.abc import Callable

from sheepgroup_drivers.knet.effects import Outbox
from sheepgroup_drivers.knet.messages import Apply, AskRoster, Banner, Member, PeerId, Roster, Standing
from sheepgroup_drivers.knet.neighbours import Neighbours
from sheepgroup_drivers.knet.timing import LONG_AGO, NEVER, Timing


class Seeker:
    def __init__(
        self,
        now: float,
        me: Member,
        party: tuple[PeerId, ...],
        timing: Timing,
        neighbours: Neighbours,
        outbox: Outbox,
        greet: Callable[[float, list[PeerId]], None],
    ) -> None:
        self._me = me
        self._party = party
        self._timing = timing
        self._neighbours = neighbours
        self._outbox = outbox
        self._greet = greet
        self._began_at = now
        self._application: Apply | None = None
        """An incarnation applies to one group only, or two might list it."""
        self._done: dict[str, tuple[object, float]] = {}
        self._unreached: list[Member] = []
        self._told: tuple[str, float] = "", LONG_AGO
        self.roster: Roster | None = None
        self.applied_at = NEVER
        self.ended: str | None = None

    def hear_roster(self, now: float, roster: Roster) -> None:
        known = self.roster
        if known is None or known.group != roster.group or known.view < roster.view:
            self.roster = roster
            for member in roster.members:
                self._neighbours.meet(now, member.peer, member.name, member.addresses)

    def hear_wait(self, now: float, reason: str) -> None:
        self._told = reason, now

    def excuse(self, now: float, paused_s: float) -> None:
        """After a pause of its own, the answers that this node waits for may lie unread."""
        self._began_at += paused_s
        for known in self._neighbours.known.values():
            known.hello_at = min(now, known.hello_at + paused_s)
            known.wanted_at = now

    def advance(self, now: float) -> Roster | None:
        """Returns the first view of a new group, if it is for this node to found one."""
        banners = {peer: banner for peer, banner in self._neighbours.banners(now).items() if banner.open}
        guide = max(banners, key=lambda peer: (banners[peer].rank, banners[peer].view), default=None)
        if self._application and (guide is None or banners[guide].group != self._application.group):
            self.ended = (
                "The group that this node had asked to join has stalled or ended, or met a larger one."
            )
        elif guide is not None:
            ours = [peer for peer in banners if banners[peer].group == banners[guide].group]
            guide = max(ours, key=lambda peer: banners[peer].view)
            self._approach(now, guide, banners[guide])
        elif self._may_found(now):
            return Roster(self._me.incarnation, 1, (self._me,), 1, (), 0, Standing())
        return None

    def _approach(self, now: float, guide: PeerId, banner: Banner) -> None:
        roster = self.roster
        if roster is None or roster.group != banner.group or roster.view < banner.view:
            if self._due(now, "ask", (banner.group, banner.view), self._neighbours.greet_s):
                self._outbox.send(guide, AskRoster())
            return
        # A joiner that some member cannot reach would hold up the whole group until it was dropped again.
        known, fresh = self._neighbours.known, self._neighbours.fresh_since(now)
        self._unreached = [
            member
            for member in roster.members
            if member.peer not in known or known[member.peer].answered_at < fresh
        ]
        if self._unreached:
            if self._due(now, "greet", roster.view, self._timing.beat_s(len(roster.members))):
                self._greet(now, [member.peer for member in self._unreached if member.peer in known])
        elif self._due(now, "apply", roster.view, self._neighbours.greet_s):
            self._application = self._application or Apply(roster.group, roster.view, self._me, self._party)
            self.applied_at = min(self.applied_at, now)
            self._outbox.send(roster.members[0].peer, self._application)

    def _due(self, now: float, step: str, about: object, interval_s: float) -> bool:
        """A step is taken at once when it is about something new, and repeated at intervals."""
        last = self._done.get(step)
        if last and last[0] == about and now < last[1] + interval_s:
            return False
        self._done[step] = about, now
        return True

    def _may_found(self, now: float) -> bool:
        """Of nodes that start together the least incarnation founds, which saves a merge."""
        self._unreached = []
        if now < self._began_at + self._timing.look_s:
            return False
        return now >= self._began_at + self._timing.patience_s or not any(
            known.hello.banner is None and b"" < (known.hello.incarnation or b"") < self._me.incarnation
            if known.hello
            else not known.refuses
            for known in self._neighbours.known.values()
        )

    def trouble(self, now: float) -> str:
        if self._unreached:
            names = ", ".join(sorted(member.name for member in self._unreached))
            return f"This node has found a group, and joins once it reaches every member: not yet {names}."
        if self._told[1] >= self._neighbours.fresh_since(now):
            return self._told[0]
        return (
            "This node has asked to join a group."
            if self._application
            else "This node is looking for a group."
        )
