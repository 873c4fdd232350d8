"""Join requests that wait for a view, and the backoff for a process that keeps being dropped."""

from msgspec import Struct

from sheepgroup.driver import Departure, Incarnation
from sheepgroup_drivers.knet.messages import (
    MAX_MEMBERS,
    Dropped,
    JoinDeferred,
    JoinRequest,
    Member,
    PeerId,
    ViewConfig,
)
from sheepgroup_drivers.knet.timing import NEVER, Timing

_REMEMBERED_DEPARTURES = 4 * MAX_MEMBERS
_MAX_BACKOFF_FACTOR = 8
_BACKOFF_RESET_FACTOR = 20
# A view change costs each member a message to every other. A gap between views makes a large group take its
# joiners in batches.
_VIEW_GAP_PER_MEMBER_S = 0.005


class _PendingJoin(Struct):
    request: JoinRequest
    first_at: float
    last_at: float


class JoinQueue:
    def __init__(self, timing: Timing, first_view: int) -> None:
        self._timing = timing
        self._pending: dict[PeerId, _PendingJoin] = {}
        self._departed: dict[Incarnation, tuple[int, Departure]] = {}
        self._complete_since_view = first_view
        """Every departure after this view is in `_departed`. An older request may come from an incarnation
        that has since joined and left, so it is refused.
        """
        self._drops: dict[PeerId, tuple[int, float]] = {}
        """For each process that was dropped while it was alive: how many times, and when last."""
        self._next_view_at = 0.0
        self._size = 0

    def dropped_notice(self, incarnation: Incarnation) -> Dropped:
        """The packet that tells an incarnation that it is out, with the reason if that is still known."""
        known = self._departed.get(incarnation)
        return Dropped(incarnation, known[1] if known else None)

    def add_request(self, now: float, request: JoinRequest) -> Dropped | JoinDeferred | None:
        """Queues the request, or returns the answer that refuses or defers it."""
        member = request.member
        if request.since < self._complete_since_view or member.incarnation in self._departed:
            return self.dropped_notice(member.incarnation)
        if self._size >= MAX_MEMBERS:
            return JoinDeferred(f"The group is full: knet holds {MAX_MEMBERS} members at most.")
        drops, last_at = self._drops.get(member.peer, (0, 0.0))
        if drops > 1:
            backoff_s = self._timing.patience_s * min(2 ** (drops - 2), _MAX_BACKOFF_FACTOR)
            if now < last_at + backoff_s:
                return JoinDeferred(
                    f"This node was dropped {drops} times in a row, so it is let back after {backoff_s:g} s."
                )
        known = self._pending.get(member.peer)
        self._pending[member.peer] = _PendingJoin(request, known.first_at if known else now, now)
        return None

    def withdraw(self, peer: PeerId) -> None:
        self._pending.pop(peer, None)

    def due_at(self, now: float, present: set[PeerId]) -> float:
        """When the queued requests should start a view change. Drops those that are no longer repeated.

        A joiner from a dissolved group waits briefly for the rest of that group, so that a merge takes one
        view.
        """
        if not self._pending:
            return NEVER
        oldest = now - self._timing.patience_s
        self._pending = {peer: one for peer, one in self._pending.items() if one.last_at > oldest}
        present = present | self._pending.keys()
        times = (
            one.first_at
            + (0 if present.issuperset(one.request.merging_peers) else self._timing.straggler_wait_s)
            for one in self._pending.values()
        )
        return max(self._next_view_at, min(times, default=NEVER))

    def joiners(self, staying: list[Member]) -> list[Member]:
        taken = {member.peer for member in staying}
        waiting = [one.request.member for peer, one in self._pending.items() if peer not in taken]
        return waiting[: MAX_MEMBERS - len(staying)]

    def on_view(self, now: float, config: ViewConfig, dropped_alive: list[PeerId]) -> None:
        self._size = len(config.members)
        self._next_view_at = now + _VIEW_GAP_PER_MEMBER_S * self._size
        for member in config.members:
            self.withdraw(member.peer)
        for incarnation, departure in config.left:
            self._departed[incarnation] = config.view, departure
        while len(self._departed) > _REMEMBERED_DEPARTURES:
            self._complete_since_view = max(
                self._complete_since_view, self._departed.pop(next(iter(self._departed)))[0]
            )
        reset_before = now - _BACKOFF_RESET_FACTOR * self._timing.patience_s
        self._drops = {peer: drops for peer, drops in self._drops.items() if drops[1] > reset_before}
        for peer in dropped_alive:
            self._drops[peer] = self._drops.get(peer, (0, now))[0] + 1, now
