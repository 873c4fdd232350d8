"""Joining a view. Joiners admit each other, so a group whose members are all dead keeps nobody out."""

import asyncio
import time

from sheepgroup.driver import DriverError, Incarnation
from sheepgroup_drivers.zookeeper import membership as rules
from sheepgroup_drivers.zookeeper.layout import Position, position_of, segment_of
from sheepgroup_drivers.zookeeper.records import FENCE_DATA, JoinRequest, ViewRecord
from sheepgroup_drivers.zookeeper.session import Create, Delete, IncarnationEnded, Interrupted, Wakeup
from sheepgroup_drivers.zookeeper.tree import Snapshot, Tree

DROPPED_EARLY = "This node was dropped while it joined."


async def join(tree: Tree, request: JoinRequest) -> tuple[ViewRecord, Position]:
    """The view that has let this incarnation in, and where it is in the queue."""
    session, layout, member = tree.session, tree.layout, request.info.incarnation
    await tree.prepare()
    create = Create(layout.session_node(member), tree.seal_request(request), tree.access.full, ephemeral=True)
    try:
        # Not repeated: if the first try worked and this incarnation was admitted and dropped meanwhile, a
        # second request would admit it again.
        await session.commit(create, repeat=False)
    except Interrupted:
        raise IncarnationEnded("ZooKeeper was lost, or too busy, when this node asked to join.") from None
    async with asyncio.TaskGroup() as tasks:
        admitting = tasks.create_task(_admit_when_quiet(tree, request))
        wakeup = Wakeup()
        while not await session.stat(layout.fence(member), wakeup):
            await wakeup.wait()
        admitting.cancel()
    # Another node created the fence, and its ACL may include a key that is being retired.
    await session.restrict(layout.fence(member), tree.access.full)
    return await _find_first_view(tree, member)


async def _admit_when_quiet(tree: Tree, request: JoinRequest) -> None:
    session, layout, member = tree.session, tree.layout, request.info.incarnation
    own = await session.stat(layout.session_node(member))
    if not own:
        raise IncarnationEnded(DROPPED_EARLY)
    debouncer = rules.JoinDebouncer(own.czxid, time.monotonic(), request.info.lease_s)
    while sessions := await session.stat(layout.alive):
        if debouncer.is_over(sessions.pzxid, sessions.numChildren, time.monotonic()):
            snapshot = await tree.snapshot()
            if member in snapshot.fenced:
                return
            if member not in snapshot.alive:
                break
            await _admit(tree, snapshot)
        await asyncio.sleep(debouncer.pause_s)
    raise IncarnationEnded(DROPPED_EARLY)


async def _waiting_requests(tree: Tree, snapshot: Snapshot) -> list[JoinRequest]:
    waiting = snapshot.alive - snapshot.fenced - set(snapshot.view.members if snapshot.view else ())
    found = await asyncio.gather(*(tree.session.get(tree.layout.session_node(joiner)) for joiner in waiting))
    requests = []
    for joiner, znode in zip(waiting, found, strict=True):
        # A request with a version above 0 was admitted meanwhile: a ping has overwritten its data.
        if znode and not znode.stat.version and (request := tree.open_request(joiner, znode.data)):
            requests.append((znode.stat.czxid, request))
    requests.sort(key=lambda dated: dated[0])
    return [request for _, request in requests[: rules.MAX_JOINS_PER_VIEW]]


async def _admit(tree: Tree, snapshot: Snapshot) -> None:
    waiting = await _waiting_requests(tree, snapshot)
    requests = rules.newest_requests(waiting)
    if not requests:
        return
    infos = [request.info for request in requests]
    old = snapshot.view
    left = {**snapshot.departures(), **rules.displaced(old, requests)} if old else {}
    staying = len(old.infos) - len(left) if old else 0
    cursor = await tree.tail(old.segment) if old and staying else None
    if old and cursor is not None:
        if staying >= rules.MAX_MEMBERS:
            raise DriverError(f"The group at {tree.layout.root} is full: it has {rules.MAX_MEMBERS} members.")
        new = rules.next_view(old, left, infos[: rules.MAX_MEMBERS - staying])
    else:
        segments = [
            old.segment if old else 0,
            *await tree.numbers(tree.layout.queue),
            *await tree.numbers(tree.layout.heads),
        ]
        new = rules.first_view(infos, max(segments) + 1)
        cursor = position_of(new.segment, 0)
    outdated = {request.info.incarnation for request in waiting} - {info.incarnation for info in infos}
    await tree.session.commit(
        *tree.view_change(snapshot, new, cursor),
        *(Delete(tree.layout.session_node(joiner)) for joiner in outdated),
    )


async def _find_first_view(tree: Tree, member: Incarnation) -> tuple[ViewRecord, Position]:
    if fence := await tree.session.get(tree.layout.fence(member)):
        cursor = FENCE_DATA.decode(fence.data).cursor
        # Earlier entries may be trimmed or sealed under a retired key, so they are not read. The view is the
        # entry that was created in the same transaction as the fence.
        for position in range(cursor, await tree.tail(segment_of(cursor)) or 0):
            stat = await tree.session.stat(tree.layout.entry(position))
            if stat and stat.czxid == fence.stat.czxid:
                znode = await tree.session.get(tree.layout.entry(position))
                if znode and member in (view := tree.open_view(znode.data)).joined:
                    return view, position
    raise IncarnationEnded(DROPPED_EARLY)
