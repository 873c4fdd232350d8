"""When a view needs a successor, who leads the ballot, and what it proposes."""

from collections.abc import Mapping

from sheepgroup.driver import Departure
from sheepgroup_drivers.knet.admission import Admission
from sheepgroup_drivers.knet.ballots import Campaign, Voter
from sheepgroup_drivers.knet.circle import Circle
from sheepgroup_drivers.knet.messages import Condition, Roster
from sheepgroup_drivers.knet.stream import Stream
from sheepgroup_drivers.knet.suspicion import Watch
from sheepgroup_drivers.knet.timing import NEVER, Timing
from sheepgroup_drivers.knet.verdict import expelled, odd_ones_out, unheard

Losses = dict[int, Departure]


class Succession:
    def __init__(
        self, circle: Circle, stream: Stream, voter: Voter, watch: Watch, admission: Admission, timing: Timing
    ) -> None:
        self._circle = circle
        self._stream = stream
        self._voter = voter
        self._watch = watch
        self._admission = admission
        self._timing = timing
        self._rivalries = 0
        self._retry_at = 0.0
        self.campaign: Campaign | None = None
        self.needed_since = NEVER
        self.wake_at = NEVER

    def give_way(self, now: float) -> None:
        """Another member leads a ballot. Each time that happens, this one holds back for longer."""
        self.campaign = None
        self._rivalries += 1
        wait_s = self._timing.look_s * (self._rivalries + self._circle.me)
        self._retry_at = now + min(wait_s, self._timing.timeout_s)

    def advance(self, now: float, own: Condition, quorate: bool) -> Roster | None:
        """Returns the successor when a ballot that this member leads has decided it."""
        me, timeout_s = self._circle.me, self._timing.timeout_s
        conditions = {place: fellow.condition for place, fellow in self._watch.fellows.items()} | {me: own}
        highest = max(condition.promised for condition in conditions.values())
        if self.campaign and highest > self.campaign.ballot:
            self.give_way(now)
        losses = self._losses(conditions, spared=None)
        self.needed_since = min(self.needed_since, now) if quorate and (losses or highest) else NEVER
        joiners_at = self._admission.due_at(now, set(self._circle.places))
        self.wake_at = min((at for at in (joiners_at, self._retry_at) if at > now), default=NEVER)
        leads = me not in losses and all(place in losses for place in range(me))
        if not leads and now > self.needed_since + timeout_s * (1 + me / 2):
            # Members that hear different things may each leave it to another. Then they try in turn.
            losses = self._losses(conditions, spared=me)
            leads = me not in losses
        if not leads:
            return self._conclude(now, None)
        stale = self.campaign is None or now > self.campaign.began_at + 2 * timeout_s
        if stale and quorate and now >= self._retry_at and (losses or highest or now >= joiners_at):
            self.campaign = Campaign(now, self._circle, self._stream, self._voter, highest)
        return self._conclude(now, losses)

    def _conclude(self, now: float, losses: Losses | None) -> Roster | None:
        """A member that no longer leads drafts nothing, but sees through what it has proposed."""
        if self.campaign is None:
            return None
        if losses is None:
            return self.campaign.advance(now, None)
        staying = [place for place in range(len(self._circle.members)) if place not in losses]
        return self.campaign.advance(now, (staying, lambda cut: self._draft(staying, losses, cut)))

    def _draft(self, staying: list[int], losses: Losses, cut: int) -> Roster:
        roster = self._circle.roster
        members = [roster.members[place] for place in staying]
        joiners = self._admission.joiners(members)
        left = tuple((roster.members[place].incarnation, losses[place]) for place in sorted(losses))
        standing = self._stream.standing_at(cut)
        return Roster(roster.group, roster.view + 1, (*members, *joiners), len(joiners), left, cut, standing)

    def _losses(self, conditions: Mapping[int, Condition], spared: int | None) -> Losses:
        me, fellows, opinions = self._circle.me, self._watch.fellows, self._watch.opinions
        losses = {place: Departure.GONE for place, fellow in fellows.items() if fellow.ended}
        losses |= {place: Departure.GOODBYE for place, fellow in fellows.items() if fellow.leaving}
        if conditions[me].leaving:
            losses[me] = Departure.GOODBYE
        reports = {place: fellow.opinions for place, fellow in fellows.items() if place not in opinions}
        reports[me] = opinions
        # A member that has just been cut off lets the network settle before it blames anyone.
        if any(reports.values()) and not conditions[me].shaky:
            for place in unheard(me, reports):
                losses.setdefault(place, Departure.GONE if fellows[place].refuses else Departure.SILENT)
            voters = self._stream.electorates[-1]

            def blame(place: int) -> object:
                return conditions[place].shaky, place not in voters, place

            losses |= dict.fromkeys(odd_ones_out(reports, losses.keys(), blame, spared), Departure.SILENT)
        if requests := {place: conditions[place].expels for place in reports if conditions[place].expels}:
            late = {place for opinions in reports.values() for place in opinions}
            for place in expelled(requests, late, losses):
                if place in conditions:
                    losses.setdefault(place, Departure.EXPELLED)
        return losses
