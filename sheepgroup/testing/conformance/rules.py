"""The rules of the driver contract that hold for every run, checked over all that every member saw."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from sheepgroup.driver import Departure, Incarnation, View
from sheepgroup.testing.conformance.journal import Lease

CLOCK_SLACK_S = 0.001


class ContractBroken(AssertionError):
    pass


@dataclass
class Chapter:
    """A view, and the messages that one member delivered in it."""

    view: View
    at: float
    messages: list[tuple[Incarnation, int]] = field(default_factory=list)


@dataclass
class Stay:
    """What one incarnation sent and saw."""

    name: str
    incarnation: Incarnation
    chapters: list[Chapter] = field(default_factory=list)
    sent: list[int] = field(default_factory=list)
    heard: defaultdict[Incarnation, list[int]] = field(default_factory=lambda: defaultdict(list))
    leases: list[Lease] = field(default_factory=list)
    ended: bool = False
    eviction: str | None = None

    def __str__(self) -> str:
        return f"{self.name}/{self.incarnation.hex()[:4]}"

    @property
    def view(self) -> View | None:
        return self.chapters[-1].view if self.chapters and not self.ended else None

    def departure_of(self, member: Incarnation) -> Departure | None:
        return next((each.view.left[member] for each in self.chapters if member in each.view.left), None)


def require(holds: object, complaint: str) -> None:
    if not holds:
        raise ContractBroken(complaint)


def check(stays: Sequence[Stay]) -> None:
    by_incarnation = {stay.incarnation: stay for stay in stays}
    for stay in stays:
        _check_views(stay)
        _check_senders(stay, by_incarnation)
    _check_agreement(stays)
    _check_leases(stays, by_incarnation)


def _check_views(stay: Stay) -> None:
    before: View | None = None
    for chapter in stay.chapters:
        view, members = chapter.view, set(chapter.view.members)
        where = f"View {view.number} at {stay}"
        require(stay.incarnation in members, f"{where} lacks that member itself.")
        require(len(members) == len(view.members), f"{where} lists a member twice.")
        require(members.isdisjoint(view.left), f"{where} holds a member that it says has left.")
        require(members.issuperset(view.joined), f"{where} lacks a member that it says has joined.")
        require(members.issuperset(who for who, _ in chapter.messages), f"{where} has an outsider's message.")
        if before is None:
            require(
                stay.incarnation in view.joined, f"{where} is its first, and does not say that it joined."
            )
        else:
            stayed = tuple(member for member in before.members if member not in view.left)
            require(view.number > before.number, f"{where} follows view {before.number}.")
            require(set(view.left) <= set(before.members), f"{where} drops one who was no member.")
            require(view.members[: len(stayed)] == stayed, f"{where} does not list the oldest first.")
            require(set(view.members[len(stayed) :]) == set(view.joined), f"{where} misstates who joined.")
        before = view


def _check_senders(stay: Stay, by_incarnation: dict[Incarnation, Stay]) -> None:
    """What a member hears of a sender is one unbroken run of what that sent."""
    saw_join = {member for chapter in stay.chapters for member in chapter.view.joined}
    for member in saw_join | stay.heard.keys():
        require(member in by_incarnation, f"{stay} saw an incarnation that never tried to join.")
        sender, heard = by_incarnation[member], stay.heard.get(member, [])
        sent = sender.sent
        starts = [0] if member in saw_join else [at for at, each in enumerate(sent) if each == heard[0]]
        ends = [start + len(heard) for start in starts if heard == sent[start : start + len(heard)]]
        require(ends, f"{stay} got the messages of {sender} with a gap, twice, altered or out of order.")
        if stay.departure_of(member) is Departure.GOODBYE:
            require(len(sent) in ends, f"The goodbye of {sender} overtook its messages.")


def _check_agreement(stays: Sequence[Stay]) -> None:
    readers: dict[object, list[tuple[Stay, Chapter, View | None]]] = defaultdict(list)
    first_views: dict[Incarnation, View] = {}
    for stay in stays:
        for chapter, following in zip(stay.chapters, [*stay.chapters[1:], None], strict=False):
            view = chapter.view
            readers[view.number, view.members].append((stay, chapter, following.view if following else None))
            for member in view.joined:
                require(first_views.setdefault(member, view) == view, f"{stay} saw a member join twice.")
    for group in readers.values():
        ahead, longest, _ = max(group, key=lambda reader: len(reader[1].messages))
        successors = [successor for _, _, successor in group if successor]
        where = f"in view {longest.view.number}"
        require(all(each == successors[0] for each in successors), f"The group split {where}.")
        for stay, chapter, successor in group:
            require(chapter.view == longest.view, f"{stay} and {ahead} saw different changes {where}.")
            require(
                chapter.messages == longest.messages[: len(chapter.messages)],
                f"{stay} and {ahead} delivered in different orders {where}.",
            )
            require(
                not successor or len(chapter.messages) == len(longest.messages),
                f"{stay} stayed, and missed what {ahead} delivered {where}.",
            )


def _check_leases(stays: Sequence[Stay], by_incarnation: dict[Incarnation, Stay]) -> None:
    for stay in stays:
        require(len({lease.longest_s for lease in stay.leases}) <= 1, f"The lease_s of {stay} changed.")
        for lease in stay.leases:
            require(
                lease.until <= lease.at + lease.longest_s + CLOCK_SLACK_S, f"{stay} had too long a lease."
            )
        for chapter in stay.chapters:
            for dropped in (by_incarnation[member] for member in chapter.view.left):
                require(
                    all(each.until <= chapter.at + each.longest_s + CLOCK_SLACK_S for each in dropped.leases),
                    f"The lease of {dropped} outlasted lease_s after {stay} had dropped it.",
                )
