"""Getting into a view. Joiners let each other in, so a group of dead members keeps nobody out."""

import asyncio
import time

from sheepgroup.driver import DriverError, Incarnation
from sheepgroup_drivers.zookeeper import roster as rules
from sheepgroup_drivers.zookeeper.layout import Position, position_of, segment_of
from sheepgroup_drivers.zookeeper.records import MARK, Roster, Ticket
from sheepgroup_drivers.zookeeper.session import Bell, Create, Delete, Ended, Interrupted
from sheepgroup_drivers.zookeeper.tree import Census, Tree

DROPPED_EARLY = "This node was dropped while it joined."


async def join(tree: Tree, ticket: Ticket) -> tuple[Roster, Position]:
    """The view that has let this incarnation in, and where it is in the queue."""
    session, layout, member = tree.session, tree.layout, ticket.seat.incarnation
    await tree.prepare()
    request = Create(layout.ticket(member), tree.seal_ticket(ticket), tree.access.full, ephemeral=True)
    try:
        # A second ticket could let in an incarnation that has been dropped in between.
        await session.commit(request, repeat=False)
    except Interrupted:
        raise Ended("ZooKeeper was lost, or too busy, when this node asked to join.") from None
    async with asyncio.TaskGroup() as tasks:
        usher = tasks.create_task(_let_in_when_gathered(tree, ticket))
        bell = Bell()
        while not await session.stat(layout.fence(member), bell):
            await bell.wait()
        usher.cancel()
    # Whoever made the fence may hold a key that is being retired.
    await session.restrict(layout.fence(member), tree.access.full)
    return await _find_first_view(tree, member)


async def _let_in_when_gathered(tree: Tree, ticket: Ticket) -> None:
    session, layout, member = tree.session, tree.layout, ticket.seat.incarnation
    own = await session.stat(layout.ticket(member))
    if not own:
        raise Ended(DROPPED_EARLY)
    gathering = rules.Gathering(own.czxid, time.monotonic(), ticket.seat.lease_s)
    while tickets := await session.stat(layout.alive):
        if gathering.is_over(tickets.pzxid, tickets.numChildren, time.monotonic()):
            census = await tree.census()
            if member in census.fenced:
                return
            if member not in census.alive:
                break
            await _let_in(tree, census)
        await asyncio.sleep(gathering.pause_s)
    raise Ended(DROPPED_EARLY)


async def _waiting_tickets(tree: Tree, census: Census) -> list[Ticket]:
    waiting = census.alive - census.fenced - set(census.roster.members if census.roster else ())
    found = await asyncio.gather(*(tree.session.get(tree.layout.ticket(joiner)) for joiner in waiting))
    tickets = []
    for joiner, znode in zip(waiting, found, strict=True):
        # One that has changed was let in meanwhile, and has had a knock.
        if znode and not znode.stat.version and (ticket := tree.open_ticket(joiner, znode.data)):
            tickets.append((znode.stat.czxid, ticket))
    tickets.sort(key=lambda dated: dated[0])
    return [ticket for _, ticket in tickets[: rules.MAX_JOINS_PER_VIEW]]


async def _let_in(tree: Tree, census: Census) -> None:
    waiting = await _waiting_tickets(tree, census)
    tickets = rules.newest_tickets(waiting)
    if not tickets:
        return
    seats = [ticket.seat for ticket in tickets]
    old = census.roster
    left = {**census.departures(), **rules.displaced(old, tickets)} if old else {}
    staying = len(old.seats) - len(left) if old else 0
    cursor = await tree.tail(old.segment) if old and staying else None
    if old and cursor is not None:
        if staying >= rules.MAX_MEMBERS:
            raise DriverError(f"The group at {tree.layout.root} is full: it has {rules.MAX_MEMBERS} members.")
        new = rules.successor(old, left, seats[: rules.MAX_MEMBERS - staying])
    else:
        segments = [
            old.segment if old else 0,
            *await tree.numbers(tree.layout.queue),
            *await tree.numbers(tree.layout.heads),
        ]
        new = rules.founding(seats, max(segments) + 1)
        cursor = position_of(new.segment, 0)
    outdated = {ticket.seat.incarnation for ticket in waiting} - {seat.incarnation for seat in seats}
    await tree.session.commit(
        *tree.view_change(census, new, cursor),
        *(Delete(tree.layout.ticket(joiner)) for joiner in outdated),
    )


async def _find_first_view(tree: Tree, member: Incarnation) -> tuple[Roster, Position]:
    if fence := await tree.session.get(tree.layout.fence(member)):
        cursor = MARK.decode(fence.data).cursor
        # What comes before the view is not kept for this member, and may be trimmed or under a retired key.
        for position in range(cursor, await tree.tail(segment_of(cursor)) or 0):
            stat = await tree.session.stat(tree.layout.entry(position))
            if stat and stat.czxid == fence.stat.czxid:
                znode = await tree.session.get(tree.layout.entry(position))
                if znode and member in (view := tree.open_roster(znode.data)).joined:
                    return view, position
    raise Ended(DROPPED_EARLY)
