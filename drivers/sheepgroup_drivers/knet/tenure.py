"""A member's time in one view: the stream, the beats and the ballots, put together."""

from collections.abc import Callable

from sheepgroup_drivers.knet.admission import Admission
from sheepgroup_drivers.knet.ballots import Voter
from sheepgroup_drivers.knet.circle import Circle
from sheepgroup_drivers.knet.lease import Lease
from sheepgroup_drivers.knet.messages import (
    WELL,
    Accept,
    Accepted,
    Ack,
    Beat,
    Condition,
    InView,
    Order,
    PeerId,
    Prepare,
    Promise,
    Roster,
    Stable,
    Submit,
)
from sheepgroup_drivers.knet.pulse import Pulse
from sheepgroup_drivers.knet.stalls import Stall
from sheepgroup_drivers.knet.stream import Stream
from sheepgroup_drivers.knet.succession import Succession
from sheepgroup_drivers.knet.suspicion import Watch
from sheepgroup_drivers.knet.timing import LONG_AGO, Timing

# Lower than any ballot. It asks for a new view, which mends whatever the stream has lost.
_BROKEN_STREAM = 1


class Tenure:
    def __init__(
        self,
        now: float,
        circle: Circle,
        stream: Stream,
        admission: Admission,
        timing: Timing,
        vouched_at: float,
        earlier: Tenure | None,
    ) -> None:
        pace = Timing(min(member.timeout_s for member in circle.members), timing.ticks_per_timeout)
        beat_s = pace.beat_s(len(circle.members))
        self.tick_s = pace.tick_s
        self.circle = circle
        self.stream = stream
        self.voter = Voter(circle, stream)
        self.watch: Watch = Watch(now, circle, beat_s, earlier.watch if earlier else None)
        self.lease = Lease(circle.me, stream, self.voter, timing.timeout_s, vouched_at)
        round_at = earlier.pulse.round_at if earlier else LONG_AGO
        self.pulse: Pulse = Pulse(round_at, circle, self.watch, self.voter, self.lease, beat_s)
        self.stall = Stall(circle, stream, self.watch, timing.timeout_s)
        self.succession = Succession(circle, stream, self.voter, self.watch, admission, timing)
        self.review_at = now
        """Reviews are kept out of the way of ordinary traffic: one is due when something has changed."""

    def receive(self, now: float, place: int, packet: InView) -> None:
        fellow = self.watch.fellows[place]
        fellow.heard_at, fellow.refuses = now, False
        self.circle.uninformed.discard(place)
        if place in self.watch.opinions:
            self.review_at = now
        match packet:
            case Beat():
                if self.pulse.hear(place, packet):
                    self.review_at = now
            case Order():
                self.stream.on_order(packet)
            case Submit():
                self.stream.on_submit(place, packet)
            case Ack():
                self.stream.on_ack(place, packet.slot)
            case Stable():
                self.stream.on_stable(packet.slot)
            case Prepare():
                self._answer(now, place, self.voter.prepare(now, packet.ballot))
            case Accept():
                self._answer(now, place, self.voter.accept(now, packet.ballot, packet.roster))
            case Promise() | Accepted() if self.succession.campaign:
                self.succession.campaign.hear(place, packet)
                self.review_at = now

    def _answer(self, now: float, place: int, answer: Promise | Accepted | None) -> None:
        if answer is None:
            # A beat tells of the higher ballot.
            self.pulse.owe(place)
        else:
            self.circle.send([place], answer)
            if isinstance(answer, Promise):
                self.succession.give_way(now)
        self.review_at = now

    def reset(self, now: float, place: int) -> None:
        self.circle.uninformed.add(place)
        self.stream.frozen = True
        self.succession.campaign = None
        self.review_at = now

    def tick(self, now: float, paused_s: float, stalled_since: Callable[[PeerId], float]) -> None:
        self.watch.check_streams(stalled_since)
        if paused_s:
            self.watch.excuse(now, paused_s)
        if self.watch.form_opinions(now):
            self.pulse.owe_all()
        self.pulse.tick(now, self.tick_s)
        if not self._at_peace(now):
            self.review_at = now

    def _at_peace(self, now: float) -> bool:
        return not (self.watch.opinions or self.stream.frozen or self.stall.shaky(now)) and all(
            condition == WELL
            for condition in (
                self.pulse.condition,
                *(fellow.condition for fellow in self.watch.fellows.values()),
            )
        )

    def review(
        self, now: float, running: bool, leaving: bool, expels: tuple[int, ...]
    ) -> Roster | str | None:
        """Returns the successor if this member has had it decided, or why it gives up."""
        news = self.watch.form_opinions(now)
        if reason := self.stall.advance(now, running):
            return reason
        promised = self.voter.promised or (_BROKEN_STREAM if self.stream.frozen else 0)
        before = self.pulse.condition
        own = Condition(self.watch.packed_opinions(), expels, promised, self.stall.shaky(now), leaving)
        self.pulse.condition = own
        broken = promised == _BROKEN_STREAM != before.promised
        if news or broken or (leaving, expels) != (before.leaving, before.expels):
            self.pulse.owe_all()
        successor = self.succession.advance(now, own, self.stall.quorate)
        self.review_at = min(self.watch.next_change_at, self.succession.wake_at)
        return successor
