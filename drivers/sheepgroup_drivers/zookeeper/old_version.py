"""Keeps this version and 0.1.1 apart: whichever comes later to a path is refused with `version`.

Nodes of 0.1.1 seal nothing and let themselves in, so they must have no part in the sealed group. They meet
directly under the path, and there the group's oldest member keeps a stand-in: a group of one, in their
format, that greets each joiner with a protocol that it does not speak. That format can never change.
"""

import asyncio
from contextlib import suppress
from itertools import batched
from typing import Any, NoReturn

from sheepgroup.codec import Codec, DecodeError
from sheepgroup.driver import INCARNATION_BYTES, DriverError, Incarnation
from sheepgroup.errors import JoinRefused
from sheepgroup_drivers.zookeeper.layout import ENTRY_PREFIX, Layout, position_of
from sheepgroup_drivers.zookeeper.session import Bell, Check, Create, Delete, Put, Step
from sheepgroup_drivers.zookeeper.tree import STEPS_PER_TRANSACTION, Tree

STAND_IN = bytes(INCARNATION_BYTES)
PROTOCOL, OLD_PROTOCOL = 2, 1
PAUSE_S = 0.1
"""Keeps this work away from a change of view, and from going round in a tight loop."""
_NEVER_SILENT_S = 1e9
_PLAIN = Codec[Any](Any)
_OldRoster = tuple[int, bytes, int, int, list[list[Any]], Any, Any, int]
"""Its tag, group, number, segment, seats, joiners, leavers and version."""
_ROSTER = Codec[_OldRoster](_OldRoster)


class OtherVersion(DriverError, JoinRefused):
    pass


async def refuse_beside_old_nodes(tree: Tree, name: str) -> None:
    """Raises if nodes of 0.1.1 live at the path. The sessions of dead ones are waited out."""
    session, old, bell = tree.session, Layout(tree.path), Bell()
    versions: dict[str, int | None] = {}
    while (tickets := await session.children(old.alive)) and STAND_IN.hex() not in tickets:
        for member in tickets:
            ticket = f"{old.alive}/{member}"
            fence = await session.stat(f"{old.members}/{member}", bell)
            if fence and member not in versions:
                await session.commit(Put(ticket, b""))  # A member answers this by writing to its fence.
            before = versions.setdefault(member, fence.version if fence else None)
            if fence and fence.version != before:
                raise OtherVersion(
                    f"{name} cannot join (version): it speaks protocol {PROTOCOL}, and the group "
                    f"{OLD_PROTOCOL}. Run a version of Sheepgroup that shares a protocol with the others."
                )
            if not await session.stat(ticket, bell):
                bell.ring()
        await bell.wait()


class StandIn:
    def __init__(self, tree: Tree, member: Incarnation) -> None:
        self._tree, self._session, self._old = tree, tree.session, Layout(tree.path)
        self._still_member = Check(tree.layout.fence(member))

    async def run(self) -> NoReturn:
        while True:
            await asyncio.sleep(PAUSE_S)
            if segment := await self._found_group():
                await self._delete_queue_before(segment)
                with suppress(DecodeError):
                    await self._greet_joiners(segment)

    async def _found_group(self) -> int | None:
        """In place of whatever group was there. Returns its segment, unless the znodes changed meanwhile."""
        session, old, acl = self._session, self._old, self._tree.access.full
        for folder in old.folders:
            if not await session.restrict(folder, acl):
                await session.commit(Create(folder, b"", acl))
        segment = max(await self._tree.numbers(old.queue), default=0) + 1
        stale = await self._tree.paths_under(old.members, old.alive, old.heads)
        stale += [old.roster] if await session.stat(old.roster) else []
        seat = [STAND_IN, "a newer node", "", 0, b"", _NEVER_SILENT_S, True, self._tree.access.key_ids[0]]
        outcome = await session.commit(
            self._still_member,
            *map(Delete, stale),
            Create(old.roster, _ROSTER.encode((0, STAND_IN, 1, segment, [seat], [], [], 0)), acl),
            Create(old.segment(segment), b"", acl),
            Create(old.head(segment), b"", acl),
            Create(old.fence(STAND_IN), _PLAIN.encode([0, position_of(segment, 0)]), acl),
            Create(old.ticket(STAND_IN), b"", acl, ephemeral=True),
        )
        return None if outcome.failed else segment

    async def _delete_queue_before(self, segment: int) -> None:
        """What a cluster of 0.1.1 has left there is in the clear."""
        old = self._old
        segments = [old.segment(number) for number in await self._tree.numbers(old.queue) if number < segment]
        stale = [*await self._tree.paths_under(old.packs, *segments), *segments]
        for paths in batched(stale, STEPS_PER_TRANSACTION, strict=False):
            await self._session.commit(self._still_member, *map(Delete, paths))

    async def _greet_joiners(self, segment: int) -> None:
        """Returns when all have left again, since nobody trims this queue."""
        bell = Bell()
        while znode := await self._session.get(self._old.roster, bell):
            _, _, view, _, seats, *_ = _ROSTER.decode(znode.data)
            if not seats or seats[0][:1] != [STAND_IN] or (view > 1 and len(seats) == 1):
                return
            if view > 1 and (await self._session.commit(*self._welcome(segment, view))).failed:
                return
            await bell.wait()

    def _welcome(self, segment: int, view: int) -> list[Step]:
        welcome = _PLAIN.encode(["Welcome", view, [PROTOCOL, PROTOCOL], b"", True])
        batch, acl = _PLAIN.encode([1, STAND_IN, [welcome]]), self._tree.access.read_only
        return [
            Put(self._old.head(segment), b""),
            Create(f"{self._old.segment(segment)}/{ENTRY_PREFIX}", batch, acl, sequence=True),
        ]
