"""Follows the queue. A watch is only a doorbell: what happened is always read, by its position."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple, NoReturn

from sheepgroup.driver import Event
from sheepgroup_drivers.zookeeper import roster as rules
from sheepgroup_drivers.zookeeper.layout import Position, position_of, segment_of
from sheepgroup_drivers.zookeeper.lease import Lease
from sheepgroup_drivers.zookeeper.records import PACK, Batch, Piece
from sheepgroup_drivers.zookeeper.session import Bell, Broken, Check, Create, Ended, Interrupted, Stat
from sheepgroup_drivers.zookeeper.stream import ENTRY_BYTES, Stream
from sheepgroup_drivers.zookeeper.tree import Tree

READ_AHEAD_ENTRIES = 48
PACK_ENTRIES = 192
DROPPED = "This node was dropped from the group."


Birth = tuple[int, int]
"""The zxid and the time of the transaction that made a znode."""


class Fetched(NamedTuple):
    data: bytes
    birth: Birth


def _birth(stat: Stat) -> Birth:
    return stat.czxid, stat.ctime


class Reader:
    def __init__(
        self, tree: Tree, stream: Stream, lease: Lease, on_read: Callable[[Sequence[Event]], None]
    ) -> None:
        self._tree, self._session, self._layout = tree, tree.session, tree.layout
        self._stream = stream
        self._lease, self._lease_s = lease, lease.length_s
        self._on_read = on_read
        self.cursor = stream.position
        """Where the znode that was read last is. It is kept, as proof that the server has lost nothing."""
        self._anchor: tuple[str, Birth] | None = None
        self._bell = Bell()
        self._ahead: deque[Fetched] = deque()
        """Entries from the stream's position on."""
        self._interruptions = self._session.interruptions
        self._watched_segment: int | None = None
        self._hurried = self._expecting = False
        self._wanted: Position = 0
        """Up to here this member reads the queue itself, and waits for nobody's pack."""
        self._packed_at = 0.0

    def hurry(self) -> None:
        """There is news that the member who makes the packs may not live to pass on."""
        self._hurried = True
        self._bell.ring()

    def expect(self) -> None:
        """This member is about to append. A read right behind that saves the wait for the watch."""
        if not self._reads_packs():
            self._expecting = True
            self._bell.ring()

    async def learn_why_dropped(self) -> NoReturn:
        """Leaves `run` a moment to reach the view that says why, which ends the caller's task."""
        self.hurry()
        await asyncio.sleep(min(self._lease_s / 4, 0.25))
        raise Ended(DROPPED)

    async def read_first_view(self) -> None:
        while not self._anchor:
            await self._fetch(1)
            self._take_entries()

    async def verify(self) -> None:
        """Raises if the server no longer has what was read last, as after a restore from a backup."""
        if self._anchor:
            path, old = self._anchor
            new = await self._session.stat(path)
            if not new or _birth(new) != old:
                raise await self._loss()

    async def run(self) -> None:
        stream = self._stream
        while True:
            before = stream.position
            if self._hurried:
                self._hurried = False
                self._wanted = await self._tail()
            more = await (self._follow_packs() if self._reads_packs() else self._follow_entries())
            # What this member was hurried for may be in the next segment.
            self._hurried |= before < self._wanted and segment_of(stream.position) != segment_of(before)
            if not more and not self._hurried:
                rung = await self._bell.wait(rules.patience_s(stream.roster, stream.rank, self._lease_s))
                self._hurried |= not rung
                self._watched_segment = None
                if self._expecting:
                    # The watch that is still set will ring for what the next read brings anyway.
                    self._expecting, self._bell = False, Bell()

    async def _follow_entries(self) -> bool:
        """Says whether there may be more to read. If not, the bell will ring when there is."""
        if not await self._has_entry():
            return False
        if not self._ahead:
            await self._fetch(READ_AHEAD_ENTRIES)
        self._take_entries()
        return True

    async def _follow_packs(self) -> bool:
        stream = self._stream
        path = self._layout.pack(stream.position)
        if not await self._session.stat(path, self._bell):
            if stream.position >= self._wanted and not (stream.rank == 0 and await self._has_entry()):
                return False
            await self._make_pack()
        if pack := await self._session.get(path):
            self._take(path, _birth(pack.stat), PACK.decode(pack.data))
        return True

    def _reads_packs(self) -> bool:
        return rules.reads_packs(self._stream.roster)

    async def _has_entry(self) -> bool:
        position = self._stream.position
        segment = segment_of(position)
        if self._ahead or position < self._wanted:
            return True
        if self._watched_segment == segment:
            return False
        head = await self._session.get(self._layout.head(segment), self._bell)
        if not head:
            return True  # The segment has ended, and its last entry says so.
        self._watched_segment, self._wanted = segment, position_of(segment, head.stat.version)
        if head.data and self._wanted == position + 1:
            self._ahead.append(Fetched(head.data, (head.stat.mzxid, head.stat.mtime)))
        return position < self._wanted

    async def _make_pack(self) -> None:
        """Any member may: the first pack for a position counts, and it only copies the queue."""
        stream = self._stream
        await asyncio.sleep(self._packed_at + rules.pack_interval_s(stream.roster) - time.monotonic())
        while len(self._ahead) < PACK_ENTRIES and sum(len(znode.data) for znode in self._ahead) < ENTRY_BYTES:
            if await self._fetch(READ_AHEAD_ENTRIES) < READ_AHEAD_ENTRIES:
                break
        entries: list[bytes] = []
        size = 0
        for znode in self._ahead:
            size += len(znode.data)
            if entries and size > ENTRY_BYTES:
                break
            entries.append(znode.data)
            # Joiners start after a view, so a pack must start there too.
            if not isinstance(self._tree.open_entry(znode.data), Batch | Piece):
                break
        if self._forget_if_interrupted():
            return
        fence = Check(self._layout.fence(stream.member))
        pack = Create(self._layout.pack(stream.position), PACK.encode(entries), self._tree.access.read_only)
        with contextlib.suppress(Interrupted):
            if (await self._session.commit(fence, pack, repeat=False)).failed is fence:
                await self._read_up_to_own_drop()
        self._packed_at = time.monotonic()

    async def _read_up_to_own_drop(self) -> None:
        while True:
            self._take_entries()
            await self._fetch(READ_AHEAD_ENTRIES)

    async def _tail(self) -> Position:
        tail = await self._tree.tail(segment_of(self._stream.position))
        if tail is None or tail < self._stream.position:
            raise await self._loss()
        return tail

    async def _fetch(self, most: int) -> int:
        """Reads ahead, where at least the next entry is known to exist, and says how many entries came."""
        first = self._stream.position + len(self._ahead)
        end = self._wanted if first < self._wanted and not self._reads_packs() else await self._tail()
        paths = [self._layout.entry(at) for at in range(first, min(end, first + most))]
        found = await asyncio.gather(*map(self._session.get, paths))
        self._ahead.extend(Fetched(znode.data, _birth(znode.stat)) for znode in found if znode)
        if not self._ahead or None in found:
            raise await self._loss()
        return len(found)

    def _forget_if_interrupted(self) -> bool:
        """The server is verified only up to what was taken, so what lies ahead must be read again."""
        interrupted = self._interruptions != self._session.interruptions
        if interrupted:
            self._interruptions = self._session.interruptions
            self._ahead.clear()
        return interrupted

    def _take_entries(self) -> None:
        """Takes what was read ahead, up to a view that changes the way of reading."""
        if self._forget_if_interrupted():
            return
        events: list[Event] = []
        stream = self._stream
        packs = self._reads_packs()
        while self._ahead and not stream.departure and packs == self._reads_packs():
            znode = self._ahead.popleft()
            self.cursor, self._anchor = stream.position, (self._layout.entry(stream.position), znode.birth)
            events += stream.read(self._tree.open_entry(znode.data), znode.data)
        self._on_read(events)

    def _take(self, path: str, birth: Birth, entries: list[bytes]) -> None:
        events: list[Event] = []
        self.cursor, self._anchor = self._stream.position, (path, birth)
        for data in entries:
            events += self._stream.read(self._tree.open_entry(data), data)
            if self._ahead:
                self._ahead.popleft()
        self._on_read(events)

    async def _loss(self) -> Ended:
        """Nothing is trimmed that a member needs: so either this is none, or the server has lost it."""
        self._lease.revoke()
        if await self._session.stat(self._layout.fence(self._stream.member)):
            return Broken("ZooKeeper has lost a part of the group's queue.")
        return Ended(DROPPED)
