"""One knet process, without I/O: events and the time go in, and the outbox says what to do.

After any call, `advance` must be called before long; it does the sending, so that a burst is one batch.
"""

from collections.abc import Callable, Iterable

from msgspec.structs import replace

from sheepgroup.driver import Evicted, Incarnation, Report
from sheepgroup_drivers.knet.effects import Outbox, Send, Warn
from sheepgroup_drivers.knet.membership import Membership, dropped_because
from sheepgroup_drivers.knet.messages import (
    Apply,
    AskRoster,
    Beat,
    Disband,
    Dropped,
    Hello,
    InView,
    Member,
    Packet,
    PeerId,
    Roster,
    Wait,
)
from sheepgroup_drivers.knet.neighbours import Neighbours
from sheepgroup_drivers.knet.seeker import Seeker
from sheepgroup_drivers.knet.timing import LONG_AGO, NEVER, Timing

_MERGING = "This node's group has met another, and dissolves to join it."
_GIVEN_UP = "An operator ended the wait for a majority."


class Core:
    def __init__(
        self,
        peer: PeerId,
        name: str,
        addresses: tuple[str, ...],
        contacts: Iterable[str],
        timing: Timing,
        stalled_since: Callable[[PeerId], float],
    ) -> None:
        self.outbox = Outbox()
        self.deadline = NEVER
        """When `advance` is next due."""
        self._timing = timing
        self._stalled_since = stalled_since
        self._me = Member(b"", peer, 0, name, addresses, timing.timeout_s)
        self._neighbours = Neighbours(peer, contacts, timing, self.outbox)
        self._seeker: Seeker | None = None
        self._membership: Membership | None = None
        self._party: tuple[PeerId, ...] = ()
        self._tick_at = NEVER
        self._greet_at = NEVER
        self._lonely_at = NEVER
        self._greeted_view = 0
        self._pause: tuple[float, float] = LONG_AGO, 0.0

    # What the group layer calls.

    @property
    def idle(self) -> bool:
        return self._seeker is None and self._membership is None

    @property
    def has_room(self) -> bool:
        return self._membership is None or self._membership.leaving or not self._membership.queue.full

    def join(self, now: float, incarnation: Incarnation) -> None:
        self._end()
        self._me = replace(self._me, incarnation=incarnation)
        self._neighbours.start_afresh(now)
        self._seeker = Seeker(
            now, self._me, self._party, self._timing, self._neighbours, self.outbox, self._ask
        )
        self._party = ()
        self._lonely_at = now + self._timing.timeout_s
        self._tick_at = self._greet_at = now

    def leave(self, now: float) -> None:
        self.outbox.events.clear()
        if self._membership:
            self._membership.leave(now)
        else:
            self._end()

    def send(self, payload: bytes) -> None:
        if self._membership and not self._membership.leaving:
            self._membership.queue.add(payload)

    def expel(self, now: float, member: Incarnation) -> None:
        if self._membership:
            self._membership.expel(now, member)

    def set_standing(self, admitted: frozenset[Incarnation], running: bool) -> None:
        if self._membership:
            self._membership.set_standing(admitted, running)

    def give_up(self, now: float) -> None:
        if self._membership and not self._membership.banner(now).open:
            self._disband(self._membership, None, _GIVEN_UP)

    def lease_until(self, now: float) -> float:
        membership = self._membership
        if membership is None or membership.leaving or membership.ended:
            return LONG_AGO
        return membership.tenure.lease.until(now)

    def report(self, now: float) -> Report:
        membership = self._membership
        if membership is None:
            return Report(self._seeker.trouble(now) if self._seeker else "This node is in no group.")
        tenure = membership.tenure
        notices = (
            tenure.stall.warning() if membership.running else self._unanswered(),
            self._neighbours.rivals(
                now, tenure.circle.roster.group, tenure.circle.places, membership.running
            ),
        )
        trouble = "" if self.lease_until(now) > now else tenure.stall.trouble()
        return Report(trouble, tuple(filter(None, notices)))

    # What the network tells.

    @property
    def ward(self) -> Member | None:
        """Whose TCP port to watch: the next older member's, in a ring."""
        circle = self._membership.tenure.circle if self._membership else None
        return circle.members[circle.me - 1] if circle and circle.others else None

    def doubt(self, peer: PeerId) -> None:
        """The peer may have died. It gets a beat now, which its port will refuse if so."""
        if self._membership and (place := self._membership.place_of(peer)) is not None:
            self._membership.tenure.pulse.owe(place)

    def peer_up(self, now: float, peer: PeerId, name: str, addresses: tuple[str, ...]) -> None:
        self._neighbours.meet(now, peer, name, addresses)
        if not self.idle:
            self._ask(now, [peer])

    def unreachable(self, now: float, peer: PeerId) -> None:
        self._neighbours.refused(peer)
        if self._membership:
            self._membership.hear_refusal(now, peer)

    def replaced(self, now: float, peer: PeerId) -> None:
        self.unreachable(now, peer)
        if self._membership and (place := self._membership.place_of(peer)) is not None:
            self._membership.hear_end(now, place, returned=True)

    def reset(self, now: float, peer: PeerId) -> None:
        if self._membership and (place := self._membership.place_of(peer)) is not None:
            self._membership.tenure.reset(now, place)

    def receive(self, now: float, peer: PeerId, packet: Packet) -> None:
        membership, seeker = self._membership, self._seeker
        match packet:
            case InView() if membership and packet.group == membership.tenure.circle.roster.group:
                if membership.hear(now, peer, packet) and isinstance(packet, Disband):
                    self._hear_disband(now, membership, packet)
            case Beat():
                self._greet(now, [peer], asks=False, answers=False)
            case Hello():
                self._hear_hello(now, peer, packet)
            case Roster() if membership:
                membership.hear_roster(now, packet)
            case Roster() if seeker and self._me in packet.members:
                self._become_member(now, packet, seeker.applied_at)
            case Roster() if seeker:
                seeker.hear_roster(now, packet)
            case AskRoster() if membership:
                self.outbox.send(peer, membership.tenure.circle.roster)
            case Apply() if membership:
                membership.hear_application(now, packet)
            case Wait() if seeker:
                seeker.hear_wait(now, packet.reason)
            case Dropped() if packet.incarnation == self._me.incarnation:
                if role := membership or seeker:
                    role.ended = role.ended or dropped_because(packet.departure)

    def _hear_hello(self, now: float, peer: PeerId, hello: Hello) -> None:
        self._neighbours.hear(now, peer, hello)
        if hello.asks:
            self._greet(now, [peer], asks=False, answers=True)
        membership = self._membership
        if membership is None or membership.ended:
            return
        tenure, banner = membership.tenure, hello.banner
        if (place := membership.place_of(peer)) is not None:
            life = tenure.circle.members[place].life
            if hello.life <= life:
                if hello.life == life and banner is None:
                    tenure.circle.inform(place)
                return
            membership.hear_end(now, place, returned=hello.incarnation is not None)
        if (known := self._neighbours.known.get(peer)) is None:
            return
        for missed in tenure.watch.opinions:
            if hello.incarnation and tenure.circle.members[missed].name == known.name:
                tenure.stall.note_return(now, missed)
        if banner is None:
            return
        if banner.group == tenure.circle.roster.group:
            if banner.view > tenure.circle.roster.view:
                tenure.pulse.beat(now, peer)
        elif banner.open and self._would_merge(membership) and banner.rank > membership.banner(now).rank:
            self._disband(membership, (peer, known.addresses), _MERGING)

    @staticmethod
    def _would_merge(membership: Membership) -> bool:
        return not membership.running and not membership.leaving

    def _disband(
        self, membership: Membership, guide: tuple[PeerId, tuple[str, ...]] | None, why: str
    ) -> None:
        circle = membership.tenure.circle
        circle.send(circle.others, Disband(*circle.key, guide))
        membership.ended = why
        self._party = tuple(circle.places) if guide else ()

    def _hear_disband(self, now: float, membership: Membership, disband: Disband) -> None:
        if disband.guide is None:
            if not membership.banner(now).open:
                membership.ended = _GIVEN_UP
        elif self._would_merge(membership):
            self._neighbours.meet(now, disband.guide[0], "", disband.guide[1])
            membership.ended = _MERGING
            self._party = tuple(membership.tenure.circle.places)

    # Time.

    def advance(self, now: float) -> None:
        if now >= self._tick_at:
            self._tick(now)
        if (seeker := self._seeker) and not seeker.ended and (founding := seeker.advance(now)):
            self._become_member(now, founding, now)
        if membership := self._membership:
            membership.advance(now)
            circle = membership.tenure.circle
            if circle.roster.view != self._greeted_view:
                self._greeted_view = circle.roster.view
                if circle.me == 0:
                    self._greet_outsiders(now)
        if (role := membership or self._seeker) and role.ended:
            self._evict(now, role.ended)
        self.deadline = self._tick_at
        if membership := self._membership:
            self.deadline = min(self._tick_at, membership.tenure.review_at, membership.leave_by)

    def _tick(self, now: float) -> None:
        membership, timing = self._membership, self._timing
        late_s = now - self._tick_at
        if late_s > timing.timeout_s / 3:
            self._pause = now, late_s
            self.outbox.effects.append(Warn(self._pause_note()))
        paused_s = late_s if late_s > timing.look_s else 0.0
        if membership:
            membership.tenure.tick(now, paused_s, self._stalled_since)
        elif self._seeker and paused_s:
            self._seeker.excuse(now, paused_s)
        self._tick_at = now + (membership.tenure.tick_s if membership else timing.look_s)
        if now >= self._lonely_at:
            self._lonely_at = NEVER
            if not (membership and membership.running) and (text := self._unanswered()):
                self.outbox.effects.append(Warn(text))
        if now >= self._greet_at:
            self._greet_at = now + self._neighbours.greet_s
            roster = membership.tenure.circle.roster if membership else self._seeker and self._seeker.roster
            self._neighbours.forget_the_silent(
                now, {member.peer for member in roster.members} if roster else ()
            )
            self._greet_outsiders(now)

    def _unanswered(self) -> str | None:
        return self._neighbours.unanswered(self._me.addresses)

    def _pause_note(self) -> str:
        return (
            f"This node was paused, or starved of processor time, for about {self._pause[1]:.1f} s; "
            f"the timeout is {self._timing.timeout_s:g} s."
        )

    def _greet_outsiders(self, now: float) -> None:
        inside = self._membership.tenure.circle.places if self._membership else {}
        outsiders = [peer for peer in self._neighbours.known if peer not in inside]
        self._greet(now, outsiders, asks=self._membership is None, answers=False)

    def _ask(self, now: float, peers: list[PeerId]) -> None:
        self._greet(now, peers, asks=True, answers=False)

    def _greet(self, now: float, peers: list[PeerId], *, asks: bool, answers: bool) -> None:
        if peers:
            banner = self._membership.banner(now) if self._membership else None
            hello = Hello(self._me.life, None if self.idle else self._me.incarnation, banner, asks, answers)
            self.outbox.effects.append(Send(peers, hello))

    def _become_member(self, now: float, roster: Roster, vouched_at: float) -> None:
        if self._seeker and not self._seeker.ended:
            self._seeker, self._greeted_view = None, 0
            self._membership = Membership(
                now, self._me, roster, vouched_at, self._timing, self._neighbours, self.outbox
            )

    def _evict(self, now: float, reason: str) -> None:
        if now < self._pause[0] + self._timing.timeout_s:
            reason = f"{reason} {self._pause_note()}"
        if not (self._membership and self._membership.leaving):
            self.outbox.events.append(Evicted(reason))
        self._end()

    def _end(self) -> None:
        self._me = replace(self._me, incarnation=b"", life=self._me.life + 1)
        self._seeker = self._membership = None
        self._tick_at = NEVER
