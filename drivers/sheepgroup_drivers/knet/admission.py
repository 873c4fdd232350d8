"""Who has asked to join, and when they may."""

from msgspec import Struct

from sheepgroup.driver import Departure, Incarnation
from sheepgroup_drivers.knet.messages import MAX_MEMBERS, Apply, Dropped, Member, PeerId, Roster, Wait
from sheepgroup_drivers.knet.timing import NEVER, Timing

_REMEMBERED_DEPARTURES = 4 * MAX_MEMBERS
_LONGEST_BAR_TIMEOUTS = 8
_FORGIVEN_AFTER_TIMEOUTS = 20
# A view costs each member a message to every other, so a large group takes its joiners in fewer views.
_REST_PER_MEMBER_S = 0.005


class _Applicant(Struct):
    application: Apply
    first_at: float
    last_at: float


class Admission:
    def __init__(self, timing: Timing, first_view: int) -> None:
        self._timing = timing
        self._applicants: dict[PeerId, _Applicant] = {}
        self._departed: dict[Incarnation, tuple[int, Departure]] = {}
        self._horizon = first_view
        """Every departure after this view is in `_departed`, so that no incarnation is let in twice."""
        self._drops: dict[PeerId, tuple[int, float]] = {}
        """How often, and when last, a process that lived on was dropped."""
        self._rested_at = 0.0
        self._size = 0

    def farewell(self, incarnation: Incarnation) -> Dropped:
        known = self._departed.get(incarnation)
        return Dropped(incarnation, known[1] if known else None)

    def consider(self, now: float, application: Apply) -> Dropped | Wait | None:
        """Puts an application on the list, or returns why not."""
        member = application.member
        if application.since < self._horizon or member.incarnation in self._departed:
            return self.farewell(member.incarnation)
        if self._size >= MAX_MEMBERS:
            return Wait(f"The group is full: knet holds {MAX_MEMBERS} members at most.")
        drops, last_at = self._drops.get(member.peer, (0, 0.0))
        if drops > 1:
            bar_s = self._timing.timeout_s * min(2 ** (drops - 2), _LONGEST_BAR_TIMEOUTS)
            if now < last_at + bar_s:
                return Wait(
                    f"This node was dropped {drops} times in a row, so it is let back after {bar_s:g} s."
                )
        known = self._applicants.get(member.peer)
        self._applicants[member.peer] = _Applicant(application, known.first_at if known else now, now)
        return None

    def withdraw(self, peer: PeerId) -> None:
        self._applicants.pop(peer, None)

    def due_at(self, now: float, present: set[PeerId]) -> float:
        """When the applicants are worth a view. The members of a dissolved group are awaited together."""
        if not self._applicants:
            return NEVER
        oldest = now - self._timing.timeout_s
        self._applicants = {peer: one for peer, one in self._applicants.items() if one.last_at > oldest}
        present = present | self._applicants.keys()
        times = (
            one.first_at + (0 if present.issuperset(one.application.party) else self._timing.patience_s)
            for one in self._applicants.values()
        )
        return max(self._rested_at, min(times, default=NEVER))

    def joiners(self, staying: list[Member]) -> list[Member]:
        taken = {member.peer for member in staying}
        waiting = [one.application.member for peer, one in self._applicants.items() if peer not in taken]
        return waiting[: MAX_MEMBERS - len(staying)]

    def note_view(self, now: float, roster: Roster, lost_alive: list[PeerId]) -> None:
        self._size = len(roster.members)
        self._rested_at = now + _REST_PER_MEMBER_S * self._size
        for member in roster.members:
            self.withdraw(member.peer)
        for incarnation, departure in roster.left:
            self._departed[incarnation] = roster.view, departure
        while len(self._departed) > _REMEMBERED_DEPARTURES:
            self._horizon = max(self._horizon, self._departed.pop(next(iter(self._departed)))[0])
        forgiven = now - _FORGIVEN_AFTER_TIMEOUTS * self._timing.timeout_s
        self._drops = {peer: drops for peer, drops in self._drops.items() if drops[1] > forgiven}
        for peer in lost_alive:
            self._drops[peer] = self._drops.get(peer, (0, now))[0] + 1, now
