"""Keeps this version and 0.1.1 apart: whichever comes later to a path is refused with `version`.

Nodes of 0.1.1 encrypt nothing and admit themselves, so they must have no part in the sealed group. They
meet directly under the path. There the oldest member keeps a placeholder: a group of one, in their format,
that greets each joiner with a protocol version that it does not speak. That format can never change.
"""

import asyncio
from contextlib import suppress
from itertools import batched
from typing import Any, NoReturn

from sheepgroup.codec import Codec, DecodeError
from sheepgroup.driver import INCARNATION_BYTES, DriverError, Incarnation
from sheepgroup.errors import JoinRefused
from sheepgroup_drivers.zookeeper.layout import ENTRY_PREFIX, Layout, position_of
from sheepgroup_drivers.zookeeper.session import Check, Create, Delete, Put, Step, Wakeup
from sheepgroup_drivers.zookeeper.tree import STEPS_PER_TRANSACTION, Tree

PLACEHOLDER = bytes(INCARNATION_BYTES)
PROTOCOL, OLD_PROTOCOL = 2, 1
PAUSE_S = 0.1
"""The pause before each placeholder, so that it neither delays a view change nor loops tightly."""
_NEVER_SILENT_S = 1e9
_PLAIN = Codec[Any](Any)
_OldView = tuple[int, bytes, int, int, list[list[Any]], Any, Any, int]
"""A view of 0.1.1: its tag, group, number, segment, members, joiners, leavers and version."""
_OLD_VIEW = Codec[_OldView](_OldView)


class OtherVersion(DriverError, JoinRefused):
    pass


async def refuse_beside_old_nodes(tree: Tree, name: str) -> None:
    """Raises if nodes of 0.1.1 live at the path. The sessions of dead ones are waited out."""
    session, old, wakeup = tree.session, Layout(tree.path), Wakeup()
    versions: dict[str, int | None] = {}
    while (sessions := await session.children(old.alive)) and PLACEHOLDER.hex() not in sessions:
        for member in sessions:
            session_node = f"{old.alive}/{member}"
            fence = await session.stat(f"{old.members}/{member}", wakeup)
            if fence and member not in versions:
                await session.commit(Put(session_node, b""))  # A member answers this by writing to its fence.
            before = versions.setdefault(member, fence.version if fence else None)
            if fence and fence.version != before:
                raise OtherVersion(
                    f"{name} cannot join (version): it speaks protocol {PROTOCOL}, and the group "
                    f"{OLD_PROTOCOL}. Run a version of Sheepgroup that shares a protocol with the others."
                )
            if not await session.stat(session_node, wakeup):
                wakeup.set()
        await wakeup.wait()


class PlaceholderGroup:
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
        """Replaces any old group by the placeholder. Returns its segment, or None after a conflict."""
        session, old, acl = self._session, self._old, self._tree.access.full
        for folder in old.folders:
            if not await session.restrict(folder, acl):
                await session.commit(Create(folder, b"", acl))
        segment = max(await self._tree.numbers(old.queue), default=0) + 1
        stale = await self._tree.paths_under(old.members, old.alive, old.heads)
        # Listed, because a server may deny `exists` on a znode that only a retired key can read.
        stale += [path for path in await self._tree.paths_under(old.root) if path == old.view]
        info = [PLACEHOLDER, "a newer node", "", 0, b"", _NEVER_SILENT_S, True, self._tree.access.key_ids[0]]
        outcome = await session.commit(
            self._still_member,
            *map(Delete, stale),
            Create(old.view, _OLD_VIEW.encode((0, PLACEHOLDER, 1, segment, [info], [], [], 0)), acl),
            Create(old.segment(segment), b"", acl),
            Create(old.head(segment), b"", acl),
            Create(old.fence(PLACEHOLDER), _PLAIN.encode([0, position_of(segment, 0)]), acl),
            Create(old.session_node(PLACEHOLDER), b"", acl, ephemeral=True),
        )
        return None if outcome.failed else segment

    async def _delete_queue_before(self, segment: int) -> None:
        """Deletes the queue that a cluster of 0.1.1 has left, since it is not encrypted."""
        old = self._old
        segments = [old.segment(number) for number in await self._tree.numbers(old.queue) if number < segment]
        stale = [*await self._tree.paths_under(old.packs, *segments), *segments]
        for paths in batched(stale, STEPS_PER_TRANSACTION, strict=False):
            await self._session.commit(self._still_member, *map(Delete, paths))

    async def _greet_joiners(self, segment: int) -> None:
        """Refuses each joiner. Returns when all have left, so that the caller replaces the growing queue."""
        wakeup = Wakeup()
        while znode := await self._session.get(self._old.view, wakeup):
            _, _, view, _, infos, *_ = _OLD_VIEW.decode(znode.data)
            if not infos or infos[0][:1] != [PLACEHOLDER] or (view > 1 and len(infos) == 1):
                return
            if view > 1 and (await self._session.commit(*self._welcome(segment, view))).failed:
                return
            await wakeup.wait()

    def _welcome(self, segment: int, view: int) -> list[Step]:
        welcome = _PLAIN.encode(["Welcome", view, [PROTOCOL, PROTOCOL], b"", True])
        batch, acl = _PLAIN.encode([1, PLACEHOLDER, [welcome]]), self._tree.access.read_only
        return [
            Put(self._old.head(segment), b""),
            Create(f"{self._old.segment(segment)}/{ENTRY_PREFIX}", batch, acl, sequence=True),
        ]
