"""Builds the next record: its term and epoch, its members, and the list of who came and went."""

from collections.abc import Container, Iterable, Iterator

from sheepgroup.driver import Incarnation
from sheepgroup.group import tokens
from sheepgroup.group.health import count_zones
from sheepgroup.group.records import Branch, Change, Draining, Entry, Member, NodeId, Record, Start
from sheepgroup.group.state import GroupState, emptied

DEFAULT_COPIES = 3


def first_record(state: GroupState, time_ms: int) -> Record:
    assert state.order
    members = _members(state, state.announced, ())
    return Record(
        term=1,
        epoch=1,
        parent=b"",
        lineage=(Branch(1, state.order.branch_id),),
        copies=state.order.copies or min(DEFAULT_COPIES, count_zones(members) or DEFAULT_COPIES),
        members=members,
        time_ms=time_ms,
        start=Start.FORMAT,
        ordered_by=state.order.ordered_by,
        changes=tuple(Change(member.id, member.name, "joined") for member in members),
        lease_s=max(hello.lease_s for hello in state.announced.values()),
        token_limit=tokens.limit_at_start(0, 0, time_ms, next(iter(state.announced)), forced=False),
    )


def next_record(
    state: GroupState, parent: Entry, admitted: list[Incarnation], start: Start, time_ms: int
) -> Record:
    before, removed = parent.record, {change.id for change in due_removals(state)}
    # The marks pass from record to record. A node's own log may be old, and so is never asked.
    marks = state.marks if start is Start.NONE else before.draining
    draining = {mark.id: mark for mark in marks if mark.id not in removed}
    members = _members(state, admitted, draining)
    names = {member.name for member in members}
    order = state.order if start is Start.FORCED else None
    # A cold start waits for the last run's leases to end. The new record keeps their length, so that they are
    # waited for again if the cluster stops before they have ended.
    earlier_lease_s = state.locks.longest_lease_s if start is Start.NONE else before.lease_s
    lineage = (*before.lineage, Branch(before.term + 1, order.branch_id)) if order else before.lineage
    if start is Start.NONE:
        token_limit = state.locks.next_token + tokens.RESERVED
    else:
        hinted = [hint.token_limit for hint in state.hints if hint.lineage[0] == lineage[0]]
        earlier = max([tokens.limit_of(before), *hinted])
        token_limit = tokens.limit_at_start(
            earlier, len(lineage) - 1, time_ms, admitted[0], forced=bool(order)
        )
    return Record(
        term=before.term + 1,
        epoch=before.epoch + (_placement(members) != _placement(before.members)),
        parent=parent.hash,
        lineage=lineage,
        copies=before.copies,
        members=members,
        time_ms=time_ms,
        start=start,
        ordered_by=order.ordered_by if order else "",
        changes=tuple(_changes(state, before, admitted, draining)),
        lease_s=max(earlier_lease_s, *(state.announced[member].lease_s for member in admitted)),
        token_limit=token_limit,
        draining=tuple(draining.values()),
        failed_joins=tuple(name for name in state.failed_joins if name not in names),
        set_aside=marks_outside(state, members),
    )


def due_removals(state: GroupState) -> list[Change]:
    """The removals that the next record can list: those of nodes that have left the group."""
    announced = {hello.member.id for hello in state.announced.values()}
    return [change for change in state.removals.values() if change.id not in announced]


def marks_outside(state: GroupState, members: Iterable[Member]) -> tuple[Change, ...]:
    """The nodes that a record with these members lists as set aside."""
    unlisted = {member.id for member in members} | state.removals.keys() if state.aside else ()
    return tuple(
        Change(node, mark.member.name, "set-aside", mark.reason)
        for node, mark in sorted(state.aside.items())
        if node not in unlisted
    )


def _members(
    state: GroupState, admitted: Iterable[Incarnation], draining: Container[NodeId]
) -> tuple[Member, ...]:
    members = sorted((state.announced[member].member for member in admitted), key=lambda member: member.id)
    return tuple(emptied(member) if member.id in draining else member for member in members)


def _placement(members: tuple[Member, ...]) -> list[tuple[str, str, float]]:
    return [(member.id, member.zone, member.weight) for member in members]


def _changes(
    state: GroupState, before: Record, admitted: list[Incarnation], draining: dict[NodeId, Draining]
) -> Iterator[Change]:
    was_draining = {mark.id for mark in before.draining}
    earlier = {member.id: member for member in before.members}
    for incarnation in admitted:
        hello = state.announced[incarnation]
        member, was = hello.member, earlier.pop(hello.member.id, None)
        if was is None:
            yield Change(member.id, member.name, "joined", hello.absence_reason)
            continue
        if state.active and incarnation not in state.active_members:
            departure = state.departures.get(member.id)
            yield Change(
                member.id,
                member.name,
                "rejoined",
                hello.absence_reason or (departure.detail if departure else ""),
            )
        mark = draining.get(member.id)
        differences = _differences(was, emptied(member) if mark else member)
        if mark and member.id not in was_draining:
            differences.append(
                "to be emptied and removed" + (f" by {mark.ordered_by}" if mark.ordered_by else "")
            )
        elif not mark and member.id in was_draining:
            differences.append("no longer to be removed")
        if differences:
            yield Change(member.id, member.name, "changed", ", ".join(differences))
    for member in earlier.values():
        yield state.departures.get(member.id) or Change(member.id, member.name, "left-out")
    yield from due_removals(state)


def _differences(was: Member, member: Member) -> list[str]:
    fields = (
        ("name", was.name, member.name),
        ("zone", was.zone or "none", member.zone or "none"),
        ("weight", f"{was.weight:g}", f"{member.weight:g}"),
        ("address", was.address, member.address),
    )
    return [f"{label} {old} to {new}" for label, old, new in fields if old != new]
