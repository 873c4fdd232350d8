"""Who is in the next view, when joiners are let in, and who has which duty. No I/O."""

from collections.abc import Mapping, Sequence, Set

from msgspec.structs import replace

from sheepgroup.driver import Departure, Incarnation
from sheepgroup_drivers.zookeeper.records import Roster, Seat, Ticket

MAX_MEMBERS = 640
"""So that a change of view fits in one request, even with the longest names and hosts."""
MAX_JOINS_PER_VIEW = 160
DIRECT_READERS = 12
"""In a larger group the members read packs: else N messages would cost the server N * N reads."""


def departures(
    roster: Roster, present: Set[Incarnation], leaving: Set[Incarnation]
) -> dict[Incarnation, Departure]:
    """The members that have asked to leave, or whose session has ended."""
    return {
        member: Departure.GOODBYE if member in leaving else Departure.SILENT
        for member in roster.members
        if member in leaving or member not in present
    }


def replaces(ticket: Ticket, seat: Seat) -> bool:
    # Only a fresh process claims an address, so two live nodes at one cannot evict each other in turn.
    same_address = (seat.host, seat.port) == (ticket.seat.host, ticket.seat.port)
    return seat.process == ticket.seat.process or (ticket.restarted and same_address)


def newest_tickets(tickets: Sequence[Ticket]) -> list[Ticket]:
    """Of tickets that are oldest first, those that no later one replaces."""
    return [
        ticket
        for place, ticket in enumerate(tickets)
        if not any(replaces(later, ticket.seat) for later in tickets[place + 1 :])
    ]


def _shows_a_loss(ticket: Ticket, roster: Roster) -> bool:
    group, number = ticket.last_view
    return ticket.broken_group == roster.group or (group == roster.group and number > roster.number)


def displaced(roster: Roster, tickets: Sequence[Ticket]) -> dict[Incarnation, Departure]:
    """The members that must go for these joiners to come."""
    if any(_shows_a_loss(ticket, roster) for ticket in tickets):
        return dict.fromkeys(roster.members, Departure.EXPELLED)
    return {
        seat.incarnation: Departure.GONE
        for seat in roster.seats
        if any(replaces(ticket, seat) for ticket in tickets)
    }


def successor(roster: Roster, left: Mapping[Incarnation, Departure], joiners: Sequence[Seat] = ()) -> Roster:
    staying = tuple(seat for seat in roster.seats if seat.incarnation not in left)
    return Roster(
        roster.group,
        roster.number + 1,
        roster.segment,
        (*staying, *joiners),
        tuple(seat.incarnation for seat in joiners),
        tuple((member, left[member]) for member in roster.members if member in left),
    )


def founding(joiners: Sequence[Seat], segment: int) -> Roster:
    joined = tuple(seat.incarnation for seat in joiners)
    return Roster(joined[0], 1, segment, tuple(joiners), joined, ())


def in_next_segment(roster: Roster) -> Roster:
    return replace(roster, segment=roster.segment + 1, version=roster.version + 1)


def ward(roster: Roster, member: Incarnation) -> Seat | None:
    """Whom this member watches: the next older one, in a ring. So a fault wakes one member, and not all."""
    seat = roster.seats[roster.members.index(member) - 1]
    return None if seat.incarnation == member else seat


def reads_packs(roster: Roster) -> bool:
    return len(roster.seats) > DIRECT_READERS


def pack_interval_s(roster: Roster) -> float:
    """Each pack wakes every member, so the larger the group, the fewer and fuller the packs."""
    return 0.0003 * len(roster.seats)


def patience_s(roster: Roster, rank: int, lease_s: float) -> float:
    """How long a member waits to be woken before it looks at the queue itself.

    The oldest member makes the packs. If it stalls, the others step in one by one, and not as a herd.
    """
    return lease_s * min(rank / 12, 2) if reads_packs(roster) and rank else lease_s


class Gathering:
    """When a joiner should let in all who wait: once no more come, or they have waited long enough."""

    def __init__(self, ticket_zxid: int, now: float, lease_s: float) -> None:
        self._ticket_zxid = self._newest_zxid = ticket_zxid
        self._began = self._quiet_since = now
        self._lease_s = lease_s
        self.pause_s = 0.0

    def is_over(self, newest_zxid: int, crowd: int, now: float) -> bool:
        """`newest_zxid` is that of the last change among the tickets, and `crowd` their number."""
        # A view costs each member work, so a larger group waits longer to save one.
        self.pause_s = min(0.02 + 0.004 * crowd, self._lease_s / 4)
        if newest_zxid != self._newest_zxid:
            self._newest_zxid, self._quiet_since = newest_zxid, now
        # The last to come goes first, so that the others need not all try.
        quiet_s = self.pause_s * (1 if newest_zxid == self._ticket_zxid else 2)
        return now - self._quiet_since >= quiet_s or now - self._began >= min(
            10 * self.pause_s, self._lease_s
        )
