"""The rules of the driver contract that hold for every run, checked over all that every member saw."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from sheepgroup.driver import Departure, Incarnation, View
from sheepgroup.testing.conformance.trace import Lease

CLOCK_SLACK_S = 0.001


class ContractBroken(AssertionError):
    pass


@dataclass
class DeliveredView:
    """A view, and the messages that one member delivered in it."""

    view: View
    at: float
    messages: list[tuple[Incarnation, int]] = field(default_factory=list)


@dataclass
class IncarnationLog:
    """What one incarnation sent and saw."""

    name: str
    incarnation: Incarnation
    views: list[DeliveredView] = field(default_factory=list)
    sent: list[int] = field(default_factory=list)
    received: defaultdict[Incarnation, list[int]] = field(default_factory=lambda: defaultdict(list))
    leases: list[Lease] = field(default_factory=list)
    confirmed_at: float = -math.inf
    ended: bool = False
    eviction: str | None = None

    def __str__(self) -> str:
        return f"{self.name}/{self.incarnation.hex()[:4]}"

    @property
    def view(self) -> View | None:
        return self.views[-1].view if self.views and not self.ended else None

    def departure_of(self, member: Incarnation) -> Departure | None:
        return next((each.view.left[member] for each in self.views if member in each.view.left), None)


def require(holds: object, complaint: str) -> None:
    if not holds:
        raise ContractBroken(complaint)


def check(histories: Sequence[IncarnationLog]) -> None:
    by_incarnation = {history.incarnation: history for history in histories}
    for history in histories:
        _check_views(history)
        _check_senders(history, by_incarnation)
    _check_agreement(histories)
    _check_leases(histories, by_incarnation)


def _check_views(history: IncarnationLog) -> None:
    before: View | None = None
    for delivered in history.views:
        view, members = delivered.view, set(delivered.view.members)
        where = f"View {view.number} at {history}"
        require(history.incarnation in members, f"{where} lacks that member itself.")
        require(len(members) == len(view.members), f"{where} lists a member twice.")
        require(members.isdisjoint(view.left), f"{where} holds a member that it says has left.")
        require(members.issuperset(view.joined), f"{where} lacks a member that it says has joined.")
        require(
            members.issuperset(who for who, _ in delivered.messages), f"{where} has an outsider's message."
        )
        if before is None:
            require(
                history.incarnation in view.joined, f"{where} is its first, and does not say that it joined."
            )
        else:
            stayed = tuple(member for member in before.members if member not in view.left)
            require(view.number > before.number, f"{where} follows view {before.number}.")
            require(set(view.left) <= set(before.members), f"{where} drops one who was no member.")
            require(view.members[: len(stayed)] == stayed, f"{where} does not list the oldest first.")
            require(set(view.members[len(stayed) :]) == set(view.joined), f"{where} misstates who joined.")
        before = view


def _check_senders(history: IncarnationLog, by_incarnation: dict[Incarnation, IncarnationLog]) -> None:
    """What a member receives from a sender must be a contiguous part of what that sender sent."""
    saw_join = {member for delivered in history.views for member in delivered.view.joined}
    for member in saw_join | history.received.keys():
        require(member in by_incarnation, f"{history} saw an incarnation that never tried to join.")
        sender, received = by_incarnation[member], history.received.get(member, [])
        sent = sender.sent
        starts = [0] if member in saw_join else [at for at, each in enumerate(sent) if each == received[0]]
        ends = [start + len(received) for start in starts if received == sent[start : start + len(received)]]
        require(ends, f"{history} got the messages of {sender} with a gap, twice, altered or out of order.")
        if history.departure_of(member) is Departure.GOODBYE:
            require(len(sent) in ends, f"The goodbye of {sender} overtook its messages.")


def _check_agreement(histories: Sequence[IncarnationLog]) -> None:
    readers: dict[object, list[tuple[IncarnationLog, DeliveredView, View | None]]] = defaultdict(list)
    first_views: dict[Incarnation, View] = {}
    for history in histories:
        for delivered, following in zip(history.views, [*history.views[1:], None], strict=False):
            view = delivered.view
            readers[view.number, view.members].append(
                (history, delivered, following.view if following else None)
            )
            for member in view.joined:
                require(first_views.setdefault(member, view) == view, f"{history} saw a member join twice.")
    for group in readers.values():
        ahead, longest, _ = max(group, key=lambda reader: len(reader[1].messages))
        successors = [successor for _, _, successor in group if successor]
        where = f"in view {longest.view.number}"
        require(all(each == successors[0] for each in successors), f"The group split {where}.")
        for history, delivered, successor in group:
            require(delivered.view == longest.view, f"{history} and {ahead} saw different changes {where}.")
            require(
                delivered.messages == longest.messages[: len(delivered.messages)],
                f"{history} and {ahead} delivered in different orders {where}.",
            )
            require(
                not successor or len(delivered.messages) == len(longest.messages),
                f"{history} stayed, and missed what {ahead} delivered {where}.",
            )


def _check_leases(
    histories: Sequence[IncarnationLog], by_incarnation: dict[Incarnation, IncarnationLog]
) -> None:
    for history in histories:
        require(len({lease.longest_s for lease in history.leases}) <= 1, f"The lease_s of {history} changed.")
        for lease in history.leases:
            require(
                lease.until <= lease.at + lease.longest_s + CLOCK_SLACK_S, f"{history} had too long a lease."
            )
        for delivered in history.views:
            for dropped in (by_incarnation[member] for member in delivered.view.left):
                require(
                    all(
                        each.until <= delivered.at + each.longest_s + CLOCK_SLACK_S for each in dropped.leases
                    ),
                    f"The lease of {dropped} outlasted lease_s after {history} had dropped it.",
                )
                require(
                    dropped.confirmed_at <= delivered.at + CLOCK_SLACK_S,
                    f"The confirmed_at of {dropped} is after {history} had dropped it.",
                )
