"""One incarnation in its group, from its first view to its end."""

from sheepgroup.driver import Departure, Event, Incarnation, View
from sheepgroup_drivers.knet.admission import Admission
from sheepgroup_drivers.knet.circle import Circle
from sheepgroup_drivers.knet.effects import Outbox, Send
from sheepgroup_drivers.knet.messages import (
    MAX_EXPELS,
    Apply,
    Banner,
    Beat,
    InView,
    Member,
    PeerId,
    Roster,
    Standing,
)
from sheepgroup_drivers.knet.neighbours import Neighbours
from sheepgroup_drivers.knet.send_queue import SendQueue
from sheepgroup_drivers.knet.stream import Stream
from sheepgroup_drivers.knet.suspicion import Opinion
from sheepgroup_drivers.knet.tenure import Tenure
from sheepgroup_drivers.knet.timing import NEVER, Timing

_DROPPED_BECAUSE = {
    None: "The group has gone on without this node.",
    Departure.GOODBYE: "This node said goodbye.",
    Departure.GONE: "The group dropped this node, because its port refused datagrams.",
    Departure.SILENT: "The group dropped this node, because it was out of touch for longer than the timeout.",
    Departure.EXPELLED: "The group expelled this node.",
}


def dropped_because(departure: Departure | None) -> str:
    return _DROPPED_BECAUSE[departure]


class Membership:
    def __init__(
        self,
        now: float,
        me: Member,
        roster: Roster,
        applied_at: float,
        timing: Timing,
        neighbours: Neighbours,
        outbox: Outbox,
    ) -> None:
        self._me = me
        self._timing = timing
        self._neighbours = neighbours
        self._outbox = outbox
        self._admission = Admission(timing, roster.view)
        self._standing: Standing | None = None
        self._expelling: set[Incarnation] = set()
        self._goodbye = False
        self.queue = SendQueue()
        self.leave_by = NEVER
        self.ended: str | None = None
        self.tenure = self._enter(now, roster, applied_at, None)

    @property
    def running(self) -> bool:
        stream = self.tenure.stream
        return (self._standing or stream.standing_at(stream.received)).running

    @property
    def leaving(self) -> bool:
        return self.leave_by != NEVER

    def place_of(self, peer: PeerId) -> int | None:
        return self.tenure.circle.places.get(peer)

    def _events(self) -> list[Event]:
        return [] if self.leaving else self._outbox.events

    def banner(self, now: float) -> Banner:
        tenure = self.tenure
        takes_joiners = not self.leaving and tenure.stall.quorate and tenure.lease.until(now) > now
        return Banner(*tenure.circle.key, len(tenure.circle.members), self.running, takes_joiners)

    def set_standing(self, admitted: frozenset[Incarnation], running: bool) -> None:
        tenure = self.tenure
        basis = tenure.circle.roster.view, tenure.stream.delivered
        self._standing = tenure.stream.unsent_standing = Standing(tuple(sorted(admitted)), running, basis)

    def expel(self, now: float, incarnation: Incarnation) -> None:
        if any(fellow.member.incarnation == incarnation for fellow in self.tenure.watch.fellows.values()):
            self._expelling.add(incarnation)
            self.tenure.review_at = now

    def leave(self, now: float) -> None:
        self.leave_by = min(self.leave_by, now + 0.95 * self._timing.timeout_s)
        self.tenure.review_at = now

    def hear(self, now: float, peer: PeerId, packet: InView) -> bool:
        """Takes a packet of this group, and says whether it is from a member of this view."""
        circle = self.tenure.circle
        place = circle.places.get(peer)
        if packet.view == circle.roster.view and place is not None:
            self.tenure.receive(now, place, packet)
            return True
        if isinstance(packet, Beat) and packet.view < circle.roster.view:
            if place is not None and circle.members[place].incarnation == packet.incarnation:
                circle.inform(place)
            else:
                self._outbox.send(peer, self._admission.farewell(packet.incarnation))
        return False

    def hear_application(self, now: float, application: Apply) -> None:
        circle, applicant = self.tenure.circle, application.member
        if application.group != circle.roster.group:
            return
        if applicant in circle.members:
            circle.inform(circle.places[applicant.peer])
        elif refusal := self._admission.consider(now, application):
            self._outbox.send(applicant.peer, refusal)
        else:
            self.tenure.review_at = now

    def hear_refusal(self, now: float, peer: PeerId) -> None:
        self._admission.withdraw(peer)
        fellow = self.tenure.watch.fellows.get(self.tenure.circle.places.get(peer, -1))
        if fellow and not fellow.refuses:
            fellow.refuses = True
            self.tenure.review_at = now

    def hear_end(self, now: float, place: int, *, returned: bool) -> None:
        self.tenure.watch.fellows[place].ended = True
        self.tenure.review_at = now
        if returned:
            self.tenure.stall.note_return(now, place)

    def hear_roster(self, now: float, roster: Roster) -> None:
        old = self.tenure
        if self.ended or roster.group != old.circle.roster.group or roster.view <= old.circle.roster.view:
            return
        if self._me not in roster.members:
            self.ended = dropped_because(dict(roster.left).get(self._me.incarnation))
            return
        old.stream.deliver(roster.cut, self._events())
        self.queue.recall()
        # Only those who promised are in the new view, so it was decided after this member's promise.
        vouched_at = max(old.lease.vouched_at(old.voter.first_promised_at), old.voter.first_promised_at)
        self.tenure = self._enter(now, roster, vouched_at, old)

    def _enter(self, now: float, roster: Roster, vouched_at: float, old: Tenure | None) -> Tenure:
        incarnations = tuple(member.incarnation for member in roster.members)
        left = dict(roster.left)
        if roster.joined or left:
            joined = incarnations[len(incarnations) - roster.joined :]
            self._events().append(View(roster.view, incarnations, joined, left))
        lost_alive = []
        for fellow in old.watch.fellows.values() if old else ():
            departure = left.get(fellow.member.incarnation)
            if departure is Departure.GOODBYE:
                self._neighbours.let_go(fellow.member.addresses[0])
            elif departure and not (departure is Departure.GONE and fellow.ended):
                lost_alive.append(fellow.member.peer)
        self._admission.note_view(now, roster, lost_alive)
        # Whoever seemed idle may only have been held up by the silent member.
        self._expelling &= set() if Departure.SILENT in left.values() else set(incarnations)
        circle = Circle(roster, self._me.peer, self._outbox)
        for place in circle.others:
            member = roster.members[place]
            self._neighbours.meet(now, member.peer, member.name, member.addresses)
            self._neighbours.remember(member.addresses[0])
        stream = Stream(circle, self.queue, self._standing)
        return Tenure(now, circle, stream, self._admission, self._timing, vouched_at, old)

    def advance(self, now: float) -> None:
        while not self.ended:
            tenure = self.tenure
            tenure.stream.advance(self._events())
            if self.leaving and not self._goodbye and self.queue.empty:
                self._goodbye, tenure.review_at = True, now
            if now >= tenure.review_at or now >= self.leave_by:
                self._review(now)
            if tenure is self.tenure:
                tenure.pulse.flush(now)
                return

    def _review(self, now: float) -> None:
        tenure = self.tenure
        members = tenure.circle.members
        expels = [place for place in tenure.circle.others if members[place].incarnation in self._expelling]
        outcome = tenure.review(now, self.running, self._goodbye, tuple(expels[:MAX_EXPELS]))
        if isinstance(outcome, Roster):
            everyone = dict.fromkeys(member.peer for member in (*members, *outcome.members))
            del everyone[self._me.peer]
            self._outbox.effects.append(Send(list(everyone), outcome))
            self.hear_roster(now, outcome)
            self.tenure.circle.uninformed.clear()
        elif outcome:
            self.ended = outcome
        elif self.leaving and (now >= self.leave_by or not self._vote_is_wanted()):
            self.ended = dropped_because(Departure.GOODBYE)

    def _vote_is_wanted(self) -> bool:
        """A leaver stays for as long as somebody may need it for the view without it."""
        watch = self.tenure.watch
        return any(
            not (fellow.leaving and self._goodbye) and watch.opinions.get(place, 0) <= Opinion.LATE
            for place, fellow in watch.fellows.items()
        )
