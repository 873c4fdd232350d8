"""Who proposes, and what. These functions apply once every member's `Hello` has arrived."""

from itertools import islice

from msgspec.structs import replace

from sheepgroup.driver import MAX_PAYLOAD_BYTES, Incarnation
from sheepgroup.group import record_builder
from sheepgroup.group.gather import Gathering, History
from sheepgroup.group.health import is_drained
from sheepgroup.group.join_checks import check_history
from sheepgroup.group.log import Log, first_missing_term
from sheepgroup.group.messages import MESSAGES, CatchUp, Drained, Proposal, ProposerMessage, ShareRecord
from sheepgroup.group.records import Entry, Start
from sheepgroup.group.reports import ReportTable
from sheepgroup.group.state import GroupState

HISTORY_BYTES = 256 << 10
"""How much history travels in one message. A joiner that lacks more catches up before it is admitted."""
CATCH_UPS_AT_ONCE = 16
"""More joiners wait their turn, so that reading history for a crowd does not stall the leader."""
DETAILED_RECORD_BYTES = 1 << 20
"""A larger record gives up the details of its changes. Without them, that of 640 nodes fits a message."""


def leader(state: GroupState) -> Incarnation | None:
    """The member that proposes in a running group: the active member that announced itself first."""
    return (
        next(member for member in state.announced if member in state.active_members)
        if state.active_members
        else None
    )


def must_renew(state: GroupState) -> bool:
    """Whether a running group needs a new record even if nobody joins."""
    assert state.active
    lease_s = max(
        state.locks.longest_lease_s, *(state.announced[member].lease_s for member in state.active_members)
    )
    return (
        state.outdated
        or lease_s != state.active.record.lease_s  # A cold start waits out what the last record says.
        or not state.locks.tokens_left
        or bool(record_builder.due_removals(state))
        or state.marks != state.active.record.draining
        or record_builder.marks_outside(state, state.active.record.members) != state.active.record.set_aside
        or set(state.members(state.active_members)) != set(state.active.record.members)
    )


def leader_messages(
    state: GroupState, log: Log, time_ms: int, *, admit_joiners: bool
) -> list[ProposerMessage]:
    """What the leader must send: refusals, history for joiners that are far behind, and a proposal.

    Without `admit_joiners`, joiners get in only with a record that is due anyway.
    """
    assert state.active
    joiners = [m for m in state.announced if m not in state.active_members and m not in state.catching_up]
    checks = (check_history(m, state.announced[m].tip, log, state.active.record) for m in joiners)
    if refusals := [refusal for refusal in checks if refusal]:
        return [*refusals]
    kept_out = state.removals.keys() | state.aside.keys()
    joiners = [member for member in joiners if state.announced[member].member.id not in kept_out]
    last_term = state.active.record.term
    for room in (HISTORY_BYTES, 0):
        near, far, history = _split_by_lag(state, joiners, log, last_term, room)
        proposed = []
        if must_renew(state) or (near and admit_joiners):
            members = [member for member in state.announced if member in state.active_members] + near
            proposed.append(_proposal(state, state.active, members, history, Start.NONE, time_ms))
        if all(map(_fits, proposed)):
            break
    next_served = islice(far.items(), CATCH_UPS_AT_ONCE)
    return [*(_catch_up(member, term, log, last_term) for member, term in next_served), *proposed]


def finished_drains(state: GroupState, table: ReportTable) -> list[ProposerMessage]:
    """For the leader, when no record is due."""
    assert state.active
    record = state.active.record
    marked = [node for node in state.draining if node not in state.removals] if table.complete else []
    return [Drained(node, record.term) for node in marked if is_drained(record, table.reports, node)]


def cold_start_messages(
    state: GroupState, me: Incarnation, gathering: Gathering, log: Log, time_ms: int
) -> list[ProposerMessage]:
    """What `me` must send in a stopped group: a record that others need to see, or the first proposal."""
    my_id, order = state.announced[me].member.id, state.order
    if gathering.needed_records:
        end = gathering.needed_records.get(my_id)
        return [ShareRecord(log.entry(end.term))] if end else []
    if order and not order.parent:
        if me != next(iter(state.announced)):
            return []
        return [
            Proposal(
                state.round, list(state.announced), [], Entry.of(record_builder.first_record(state, time_ms))
            )
        ]
    for history in gathering.histories:
        if history.complete or (order and order.parent == history.last.hash):
            return [_start(state, history, log, time_ms)] if history.holders[0] == my_id else []
    return []


def _start(state: GroupState, history: History, log: Log, time_ms: int) -> Proposal:
    last = history.last.record
    # Nodes of another history are left out here, and refused only once the cluster runs.
    followers = [m for m, hello in state.announced.items() if not check_history(m, hello.tip, log, last)]
    start = Start.GATHERED if history.complete else Start.FORCED
    if history.complete:
        # The start must not wait for a node that was sick. It joins afterwards, and is judged anew.
        sick = {mark.id for mark in last.set_aside}
        followers = [member for member in followers if state.announced[member].member.id not in sick]
    for room in (HISTORY_BYTES, 0):
        members, _, lacked = _split_by_lag(state, followers, log, last.term, room)
        if _fits(proposal := _proposal(state, history.last, members, lacked, start, time_ms)):
            break
    return proposal


def _proposal(
    state: GroupState,
    parent: Entry,
    members: list[Incarnation],
    history: list[Entry],
    start: Start,
    time_ms: int,
) -> Proposal:
    record = record_builder.next_record(state, parent, members, start, time_ms)
    entry = Entry.of(record)
    if len(entry.raw) > DETAILED_RECORD_BYTES:
        entry = Entry.of(replace(record, changes=tuple(replace(c, detail="") for c in record.changes)))
    return Proposal(state.round, members, history, entry)


def _fits(proposal: Proposal) -> bool:
    """Whether the driver can carry the proposal in one message."""
    return len(MESSAGES.encode(proposal)) <= MAX_PAYLOAD_BYTES


def _split_by_lag(
    state: GroupState, members: list[Incarnation], log: Log, last_term: int, room: int
) -> tuple[list[Incarnation], dict[Incarnation, int], list[Entry]]:
    """Splits the members by whether about `room` bytes of history bring them up to date.

    Returns those for whom it does, the first missing term of each other one, and the history to send.
    """
    needs = {member: first_missing_term(state.announced[member].tip, log, last_term) for member in members}
    history: list[Entry] = []
    for term in range(last_term, min(needs.values(), default=last_term + 1) - 1, -1):
        if room <= 0:
            break
        history.append(log.entry(term))
        room -= len(history[-1].raw)
    far = {member: term for member, term in needs.items() if term <= last_term - len(history)}
    near = [member for member in members if member not in far]
    lacked = max((last_term + 1 - needs[member] for member in near), default=0)
    return near, far, history[:lacked][::-1]


def _catch_up(member: Incarnation, first_term: int, log: Log, last_term: int) -> CatchUp:
    entries: list[Entry] = []
    room = HISTORY_BYTES
    for entry in map(log.entry, range(first_term, last_term + 1)):
        room -= len(entry.raw)
        if entries and room < 0:
            break
        entries.append(entry)
    return CatchUp(member, first_term, entries)
