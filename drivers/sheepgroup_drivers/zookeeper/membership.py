"""Who is in the next view, when joiners are admitted, and who watches whom. No I/O."""

from collections.abc import Mapping, Sequence, Set

from msgspec.structs import replace

from sheepgroup.driver import Departure, Incarnation
from sheepgroup_drivers.zookeeper.records import JoinRequest, MemberInfo, ViewRecord

MAX_MEMBERS = 640
"""So that a change of view fits in one request, even with the longest names and hosts."""
MAX_JOINS_PER_VIEW = 160
DIRECT_READERS = 12
"""In a larger group the members read packs: else N messages would cost the server N * N reads."""


def departures(
    view: ViewRecord, present: Set[Incarnation], leaving: Set[Incarnation]
) -> dict[Incarnation, Departure]:
    """The members that have asked to leave, or whose session has ended."""
    return {
        member: Departure.GOODBYE if member in leaving else Departure.SILENT
        for member in view.members
        if member in leaving or member not in present
    }


def replaces(request: JoinRequest, info: MemberInfo) -> bool:
    # Only a fresh process claims an address, so two live nodes at one cannot evict each other in turn.
    same_address = (info.host, info.port) == (request.info.host, request.info.port)
    return info.process == request.info.process or (request.restarted and same_address)


def newest_requests(requests: Sequence[JoinRequest]) -> list[JoinRequest]:
    """The requests that no later one replaces. `requests` must be sorted oldest first."""
    return [
        request
        for place, request in enumerate(requests)
        if not any(replaces(later, request.info) for later in requests[place + 1 :])
    ]


def _shows_a_loss(request: JoinRequest, view: ViewRecord) -> bool:
    group, number = request.last_view
    return request.broken_group == view.group or (group == view.group and number > view.number)


def displaced(view: ViewRecord, requests: Sequence[JoinRequest]) -> dict[Incarnation, Departure]:
    """The members that must go for these joiners to come."""
    if any(_shows_a_loss(request, view) for request in requests):
        return dict.fromkeys(view.members, Departure.EXPELLED)
    return {
        info.incarnation: Departure.GONE
        for info in view.infos
        if any(replaces(request, info) for request in requests)
    }


def next_view(
    view: ViewRecord, left: Mapping[Incarnation, Departure], joiners: Sequence[MemberInfo] = ()
) -> ViewRecord:
    staying = tuple(info for info in view.infos if info.incarnation not in left)
    return ViewRecord(
        view.group,
        view.number + 1,
        view.segment,
        (*staying, *joiners),
        tuple(info.incarnation for info in joiners),
        tuple((member, left[member]) for member in view.members if member in left),
    )


def first_view(joiners: Sequence[MemberInfo], segment: int) -> ViewRecord:
    joined = tuple(info.incarnation for info in joiners)
    return ViewRecord(joined[0], 1, segment, tuple(joiners), joined, ())


def in_next_segment(view: ViewRecord) -> ViewRecord:
    return replace(view, segment=view.segment + 1, version=view.version + 1)


def watched_member(view: ViewRecord, member: Incarnation) -> MemberInfo | None:
    """The member that this one watches: the next older one, in a ring, so that a fault wakes only one."""
    info = view.infos[view.members.index(member) - 1]
    return None if info.incarnation == member else info


def reads_packs(view: ViewRecord) -> bool:
    return len(view.infos) > DIRECT_READERS


def pack_interval_s(view: ViewRecord) -> float:
    """Each pack wakes every member, so the larger the group, the fewer and fuller the packs."""
    return 0.0003 * len(view.infos)


def poll_interval_s(view: ViewRecord, rank: int, lease_s: float) -> float:
    """How long a member waits to be woken before it looks at the queue itself.

    The oldest member makes the packs. If it stalls, the others step in one by one, and not as a herd.
    """
    return lease_s * min(rank / 12, 2) if reads_packs(view) and rank else lease_s


class JoinDebouncer:
    """Delays admission until no more joiners come, or for a bounded time, so that they share one view."""

    def __init__(self, request_zxid: int, now: float, lease_s: float) -> None:
        self._request_zxid = self._newest_zxid = request_zxid
        self._began = self._quiet_since = now
        self._lease_s = lease_s
        self.pause_s = 0.0

    def is_over(self, newest_zxid: int, sessions: int, now: float) -> bool:
        """`newest_zxid` is that of the last change among the session znodes, and `sessions` their number."""
        # A view costs each member work, so a larger group waits longer to save one.
        self.pause_s = min(0.02 + 0.004 * sessions, self._lease_s / 4)
        if newest_zxid != self._newest_zxid:
            self._newest_zxid, self._quiet_since = newest_zxid, now
        # The latest joiner waits half as long, so that usually it alone makes the view.
        quiet_s = self.pause_s * (1 if newest_zxid == self._request_zxid else 2)
        return now - self._quiet_since >= quiet_s or now - self._began >= min(
            10 * self.pause_s, self._lease_s
        )
