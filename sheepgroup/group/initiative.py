"""What a member sends of its own accord: its Hello, its duties, an order, and what timers bring."""

import math

from msgspec import Struct

from sheepgroup.driver import Incarnation
from sheepgroup.errors import WrongState
from sheepgroup.group import checks, duties, messages
from sheepgroup.group.context import Context
from sheepgroup.group.effects import Answer
from sheepgroup.group.gather import Gathering, History, follows, gather
from sheepgroup.group.hint import news_in
from sheepgroup.group.log import tip_of
from sheepgroup.group.messages import Duty, Hello, LeaseOver, Order, Overdue
from sheepgroup.group.records import Member
from sheepgroup.group.state import GroupState
from sheepgroup.group.stay import Stay

JOIN_GAP_S = 0.5
"""The least time between two records that only admit joiners, so that a crowd makes few epochs."""


class Census(Struct, frozen=True):
    """A cold group as it was when all had last been heard."""

    history: History | None
    """The one that this node would start in."""
    present: list[Member]
    strangers: list[Member]
    remembered: bool


class Wish(Struct, frozen=True):
    """An operator's order, kept until it has been carried out or cannot be."""

    ticket: int
    branch_id: str
    ordered_by: str
    copies: int = 0
    parent: bytes = b""


class Initiative:
    def __init__(self, context: Context, stay: Stay) -> None:
        self.census: Census | None = None
        self.wish: Wish | None = None
        self._context = context
        self._stay = stay
        self._lease_ends: dict[bytes, float] = {}
        self._admit_at = -math.inf
        self._review_at = math.inf
        self._watched_progress = (-1, -1)
        self._overdue_at = math.inf
        self._half_overdue = False

    def wake_at(self) -> float:
        return min(self._review_at, self._overdue_at)

    def act(self, now: float) -> None:
        stay, state = self._stay, self._stay.state
        if not state:
            return
        self._watch_awaited(state, now)
        if now >= self._review_at:
            stay.changed, self._review_at = True, math.inf
        if not stay.changed:
            return
        self._lease_ends = {
            owner: self._lease_ends.get(owner, now + lease_s) for owner, lease_s in state.locks.leases.items()
        }
        if state.active:
            self._notice_running(state)
        if not stay.duties_in_flight:
            stay.changed = False
            for duty in self._duties(state, now):
                stay.send(duty)

    def _duties(self, state: GroupState, now: float) -> list[Duty]:
        me = self._stay.me
        if me in state.unheard or me in state.catching_up:
            # A tip is announced only when no write can change it any more.
            return [self._hello(state)] if self._context.journal.idle else []
        is_chair = duties.chair(state) == me
        over = self._leases_over(now) if is_chair else []
        if state.unheard or state.proposal or me not in state.seats:
            return over
        if clashes := list(checks.clashes(state)):
            return over + [refusal for speaker, refusal in clashes if speaker == me]
        if is_chair:
            return over + self._chair_duties(state, now)
        return [] if state.active else self._cold_duties(state, me)

    def _hello(self, state: GroupState) -> Hello:
        context = self._context
        return Hello(
            state.roll_call,
            messages.PROTOCOLS,
            context.member,
            tip_of(context.log),
            context.lease_s(),
            context.remembered is not None,
            context.note,
            news_in(context.recall(), context.log),
        )

    def _leases_over(self, now: float) -> list[Duty]:
        self._review_at = min((end for end in self._lease_ends.values() if end > now), default=math.inf)
        return [LeaseOver(owner) for owner, end in self._lease_ends.items() if end <= now]

    def _chair_duties(self, state: GroupState, now: float) -> list[Duty]:
        admit = now >= self._admit_at
        owed = duties.warm_duties(state, self._context.log, self._context.time_ms(), admit_joiners=admit)
        if len(state.seats) > len(state.warm):
            if not admit:
                self._review_at = min(self._review_at, self._admit_at)
            elif any(isinstance(duty, messages.Proposal) for duty in owed):
                self._admit_at = now + JOIN_GAP_S
        return owed

    def _cold_duties(self, state: GroupState, me: Incarnation) -> list[Duty]:
        gathering = gather(state.tips, state.described, state.hints)
        owed = duties.cold_duties(state, me, gathering, self._context.log, self._context.time_ms())
        if gathering.undescribed:
            return owed
        self.census = self._take_census(state, gathering)
        if any(history.complete for history in gathering.histories) or state.order:
            return owed
        return self._order(state, self.census)

    def _take_census(self, state: GroupState, gathering: Gathering) -> Census:
        history = gathering.history_for(state.seats[self._stay.me].tip)
        if history and any(seat.tip.served_term for seat in state.seats.values()):
            self._context.remembered = history.last
        census = Census(history, [], [], bool(state.remembering))
        for seat in state.seats.values():
            ours = not history or follows(seat.tip, history.last.record)
            (census.present if ours else census.strangers).append(seat.member)
        return census

    def _order(self, state: GroupState, census: Census) -> list[Duty]:
        if not (wish := self.wish):
            return []
        if not wish.parent and (census.history or census.remembered or self._context.remembered):
            self.end_wish(WrongState("These nodes know of a cluster already, so nothing was formatted."))
        elif wish.parent and (not census.history or census.history.last.hash != wish.parent):
            self.end_wish(
                WrongState("The gathered nodes changed meanwhile; see `cluster info`, and try again.")
            )
        else:
            return [Order(state.progress, wish.branch_id, wish.ordered_by, wish.copies, wish.parent)]
        return []

    def _notice_running(self, state: GroupState) -> None:
        assert state.active
        self._context.remembered, self.census = state.active, None
        if self.wish:
            granted = any(branch.id == self.wish.branch_id for branch in state.active.record.lineage)
            self.end_wish(
                None if granted else WrongState("The cluster has started meanwhile, without this order.")
            )

    def end_wish(self, error: Exception | None) -> None:
        if self.wish:
            self._context.effects.append(Answer(self.wish.ticket, error))
            self.wish = None

    def _watch_awaited(self, state: GroupState, now: float) -> None:
        """Waits in two halves, so that a pause of this node's own cannot use up the others' time."""
        half_s, progress = self._context.timeout_s / 2, (state.progress, self._stay.welcome_parts)
        if not state.awaited:
            self._overdue_at = math.inf
        elif progress != self._watched_progress:
            self._watched_progress, self._overdue_at, self._half_overdue = progress, now + half_s, False
        elif now >= self._overdue_at:
            assert self._stay.view
            watcher = next(
                (member for member in self._stay.view.members if member not in state.awaited), None
            )
            if self._half_overdue and watcher == self._stay.me:
                self._stay.send(Overdue(state.progress))
            self._overdue_at, self._half_overdue = now + half_s, True
