"""How a call waits for the group: for its message to be delivered, and for the epoch that shows it."""

import asyncio
from collections.abc import Callable, Sequence

from sheepgroup.daemon.runner import Runner
from sheepgroup.errors import InvalidInput, TimedOut, Unavailable, WrongState
from sheepgroup.group.messages import SetPlacement
from sheepgroup.group.participant import Request
from sheepgroup.group.records import Entry, Member, Record, names_of
from sheepgroup.group.state import GroupState, placed
from sheepgroup.group.status import Status

TIMEOUTS_PER_REQUEST = 3
"""One failure in the middle of a request may cost a timeout, and a lease after that."""


def request_timeout_s(runner: Runner) -> float:
    return TIMEOUTS_PER_REQUEST * max(runner.node.context.patience_s, runner.node.context.lease_s())


def is_member(runner: Runner) -> bool:
    participant = runner.node.participant
    return (
        participant is not None
        and participant.is_active
        and runner.status() in (Status.RUNNING, Status.CHANGING)
    )


def not_serving(runner: Runner) -> Unavailable:
    report = runner.status_report()
    return Unavailable(f"The node is {report.status}, not running. {report.reason}")


async def settle(runner: Runner) -> None:
    await runner.until(lambda: runner.status() is not Status.CHANGING, request_timeout_s(runner))


async def membership(runner: Runner) -> GroupState:
    """The running group's state; a node that is just joining is waited for."""
    if not is_member(runner):
        await settle(runner)
    participant = runner.node.participant
    if not (is_member(runner) and participant and participant.state):
        raise not_serving(runner)
    return participant.state


def submit(runner: Runner, request: Request) -> asyncio.Future[None]:
    return runner.answer_to(runner.node.request(request))


async def answered(runner: Runner, answer: asyncio.Future[None]) -> None:
    """Gives up once the node is isolated, since a stalled group may keep a request for any time."""
    try:
        while not answer.done():
            await asyncio.wait((answer,), timeout=runner.node.context.patience_s / 4)
            if not answer.done() and runner.status() is Status.ISOLATED:
                raise Unavailable(f"{not_serving(runner)} The request may or may not have taken effect.")
        answer.result()
    finally:
        answer.cancel()


async def epoch_where(runner: Runner, first_term: int, shows: Callable[[Record], bool]) -> Entry:
    """The first served epoch from `first_term` on that shows what was asked for."""
    log = runner.log

    def found() -> Entry | None:
        return next(
            (entry for entry in log.entries(max(first_term, 1), log.served_term) if shows(entry.record)), None
        )

    await runner.until(found, request_timeout_s(runner))
    if not (entry := found()):
        raise TimedOut(f"The request was taken, but no epoch shows it yet. {runner.status_report().reason}")
    return entry


def find_member(members: Sequence[Member], name_or_id: str) -> Member:
    member = next((m for m in members if m.id == name_or_id), None) or next(
        (m for m in members if m.name == name_or_id), None
    )
    if not member:
        raise WrongState(f"No member is called {name_or_id!r}; the members are {names_of(members)}.")
    return member


async def place(runner: Runner, node: str, zone: str | None, weight: float | None) -> Entry:
    """Changes the zone or weight of a member, by name or id, or else of this node."""
    state = await membership(runner)
    member = find_member(state.members(state.active_members), node or runner.node.context.member.id)
    if member.id in state.removals:
        raise WrongState(f"{member.name} is being removed already.")
    if weight and not member.stores_data:
        raise InvalidInput(f"{member.name} has no storage node, so it cannot have a weight.")
    change, first_term = SetPlacement(member.id, zone, weight), runner.log.served_term
    await answered(runner, submit(runner, change))

    def shows_change(record: Record) -> bool:
        it, marked = record.member(member.id), any(mark.id == member.id for mark in record.draining)
        return it is not None and placed(it, change) == it and (weight is None or not marked)

    return await epoch_where(runner, first_term, shows_change)
