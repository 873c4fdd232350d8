"""Who proposes, and what. Each function says what one member owes the group once all have been heard."""

from sheepgroup.driver import Incarnation
from sheepgroup.group import drafting
from sheepgroup.group.checks import check_history
from sheepgroup.group.gather import Gathering, History
from sheepgroup.group.log import Log, first_lacking
from sheepgroup.group.messages import Backlog, Describe, Duty, Proposal
from sheepgroup.group.records import Entry, Start
from sheepgroup.group.state import GroupState

HISTORY_BYTES = 256 << 10
"""How much history travels in one message. A joiner that lacks more catches up before it is admitted."""


def chair(state: GroupState) -> Incarnation | None:
    """The member that decides for a warm group."""
    return next(member for member in state.seats if member in state.warm) if state.warm else None


def must_renew(state: GroupState) -> bool:
    """Whether a warm group needs a new record even if nobody joins."""
    assert state.active
    lease_s = max(state.locks.longest_lease_s, *(state.seats[member].lease_s for member in state.warm))
    return (
        state.outdated
        or lease_s < state.active.record.lease_s  # Or every cold start would wait out a lease of long ago.
        or not state.locks.tokens_left
        or bool(drafting.due_removals(state))
        or set(state.members(state.warm)) != set(state.active.record.members)
    )


def warm_duties(state: GroupState, log: Log, time_ms: int, *, admit_joiners: bool) -> list[Duty]:
    """The chair's duties. Without `admit_joiners`, joiners get in only with a record that is due anyway."""
    assert state.active
    joiners = [m for m in state.seats if m not in state.warm and m not in state.catching_up]
    checks = (check_history(m, state.seats[m].tip, log, state.active.record) for m in joiners)
    if refusals := [refusal for refusal in checks if refusal]:
        return [*refusals]
    joiners = [member for member in joiners if state.seats[member].member.id not in state.removals]
    near, far, history = _sort_by_need(state, joiners, log, state.active.record.term)
    duties: list[Duty] = [
        _backlog(member, term, log, state.active.record.term) for member, term in far.items()
    ]
    if must_renew(state) or (near and admit_joiners):
        members = [member for member in state.seats if member in state.warm] + near
        duties.append(_proposal(state, state.active, members, history, Start.NONE, time_ms))
    return duties


def cold_duties(
    state: GroupState, me: Incarnation, gathering: Gathering, log: Log, time_ms: int
) -> list[Duty]:
    my_id, order = state.seats[me].member.id, state.order
    if gathering.undescribed:
        end = gathering.undescribed.get(my_id)
        return [Describe(log.entry(end.term))] if end else []
    if order and not order.parent:
        if me != next(iter(state.seats)):
            return []
        return [Proposal(state.round, list(state.seats), [], Entry.of(drafting.first_record(state, time_ms)))]
    for history in gathering.histories:
        if history.complete or (order and order.parent == history.last.hash):
            return [_start(state, history, log, time_ms)] if history.holders[0] == my_id else []
    return []


def _start(state: GroupState, history: History, log: Log, time_ms: int) -> Proposal:
    last = history.last.record
    # Strangers are only left out here. They are refused once the cluster runs.
    followers = [m for m, seat in state.seats.items() if not check_history(m, seat.tip, log, last)]
    members, _, lacked = _sort_by_need(state, followers, log, last.term)
    start = Start.GATHERED if history.complete else Start.FORCED
    return _proposal(state, history.last, members, lacked, start, time_ms)


def _proposal(
    state: GroupState,
    parent: Entry,
    members: list[Incarnation],
    history: list[Entry],
    start: Start,
    time_ms: int,
) -> Proposal:
    return Proposal(
        state.round, members, history, Entry.of(drafting.next_record(state, parent, members, start, time_ms))
    )


def _sort_by_need(
    state: GroupState, members: list[Incarnation], log: Log, last_term: int
) -> tuple[list[Incarnation], dict[Incarnation, int], list[Entry]]:
    """Whom a proposal can bring up to date, the first term that each other one lacks, and that history."""
    needs = {member: first_lacking(state.seats[member].tip, log, last_term) for member in members}
    history: list[Entry] = []
    room = HISTORY_BYTES
    for term in range(last_term, min(needs.values(), default=last_term + 1) - 1, -1):
        if room <= 0:
            break
        history.append(log.entry(term))
        room -= len(history[-1].raw)
    far = {member: term for member, term in needs.items() if term <= last_term - len(history)}
    near = [member for member in members if member not in far]
    lacked = max((last_term + 1 - needs[member] for member in near), default=0)
    return near, far, history[:lacked][::-1]


def _backlog(member: Incarnation, first_term: int, log: Log, last_term: int) -> Backlog:
    entries: list[Entry] = []
    room = HISTORY_BYTES
    while room > 0 and first_term + len(entries) <= last_term:
        entries.append(log.entry(first_term + len(entries)))
        room -= len(entries[-1].raw)
    return Backlog(member, first_term, entries)
