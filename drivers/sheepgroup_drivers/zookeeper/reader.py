"""Follows the queue. A watch only wakes the reader, which then reads the entries by position."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple, NoReturn

from sheepgroup.driver import Event
from sheepgroup_drivers.zookeeper import membership as rules
from sheepgroup_drivers.zookeeper.layout import Position, position_of, segment_of
from sheepgroup_drivers.zookeeper.lease import Lease
from sheepgroup_drivers.zookeeper.records import PACK, Batch, Fragment
from sheepgroup_drivers.zookeeper.session import (
    Check,
    Create,
    DataLost,
    IncarnationEnded,
    Interrupted,
    Stat,
    Wakeup,
)
from sheepgroup_drivers.zookeeper.stream import ENTRY_BYTES, Stream
from sheepgroup_drivers.zookeeper.tree import Tree

READ_AHEAD_ENTRIES = 48
PACK_ENTRIES = 192
DROPPED = "This node was dropped from the group."


Creation = tuple[int, int]
"""The zxid and the time of the transaction that made a znode."""


class Fetched(NamedTuple):
    data: bytes
    creation: Creation


def _creation(stat: Stat) -> Creation:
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
        """The position of the znode read last. It is not trimmed, so that `verify` can look for it."""
        self._last_read: tuple[str, Creation] | None = None
        self._wakeup = Wakeup()
        self._ahead: deque[Fetched] = deque()
        """Entries from the stream's position on."""
        self._interruptions = self._session.interruptions
        self._watched_segment: int | None = None
        self._catching_up = self._expecting = False
        self._known_tail: Position = 0
        """Entries before this position are known to exist, so this member does not wait for their pack."""
        self._packed_at = 0.0

    def catch_up(self) -> None:
        """Reads to the end of the queue now, in case the member that makes the packs is dead."""
        self._catching_up = True
        self._wakeup.set()

    def expect_own_entry(self) -> None:
        """Called before this member appends. Reading right after the write is faster than the watch."""
        if not self._reads_packs():
            self._expecting = True
            self._wakeup.set()

    async def learn_why_dropped(self) -> NoReturn:
        """Gives `run` a moment to read the view that drops this member and report why; else raises."""
        self.catch_up()
        await asyncio.sleep(min(self._lease_s / 4, 0.25))
        raise IncarnationEnded(DROPPED)

    async def read_first_view(self) -> None:
        while not self._last_read:
            await self._fetch(1)
            self._take_entries()

    async def verify(self) -> None:
        """Raises if the server no longer has what was read last, as after a restore from a backup."""
        if self._last_read:
            path, old = self._last_read
            new = await self._session.stat(path)
            if not new or _creation(new) != old:
                raise await self._loss()

    async def run(self) -> None:
        stream = self._stream
        while True:
            before = stream.position
            if self._catching_up:
                self._catching_up = False
                self._known_tail = await self._tail()
            more = await (self._follow_packs() if self._reads_packs() else self._follow_entries())
            # The tail was found in a segment that has now ended, so look for it again in the next.
            self._catching_up |= before < self._known_tail and segment_of(stream.position) != segment_of(
                before
            )
            if not more and not self._catching_up:
                woken = await self._wakeup.wait(
                    rules.poll_interval_s(stream.view, stream.rank, self._lease_s)
                )
                self._catching_up |= not woken
                self._watched_segment = None
                if self._expecting:
                    # The old watch will fire for the entry that the next read brings anyway, so ignore it.
                    self._expecting, self._wakeup = False, Wakeup()

    async def _follow_entries(self) -> bool:
        """Returns whether there may be more to read. If not, a watch will wake the reader."""
        if not await self._has_entry():
            return False
        if not self._ahead:
            await self._fetch(READ_AHEAD_ENTRIES)
        self._take_entries()
        return True

    async def _follow_packs(self) -> bool:
        stream = self._stream
        path = self._layout.pack(stream.position)
        if not await self._session.stat(path, self._wakeup):
            if stream.position >= self._known_tail and not (stream.rank == 0 and await self._has_entry()):
                return False
            await self._make_pack()
        if pack := await self._session.get(path):
            self._take(path, _creation(pack.stat), PACK.decode(pack.data))
        return True

    def _reads_packs(self) -> bool:
        return rules.reads_packs(self._stream.view)

    async def _has_entry(self) -> bool:
        position = self._stream.position
        segment = segment_of(position)
        if self._ahead or position < self._known_tail:
            return True
        if self._watched_segment == segment:
            return False
        head = await self._session.get(self._layout.head(segment), self._wakeup)
        if not head:
            return True  # The segment has ended, and its last entry says so.
        self._watched_segment, self._known_tail = segment, position_of(segment, head.stat.version)
        if head.data and self._known_tail == position + 1:
            self._ahead.append(Fetched(head.data, (head.stat.mzxid, head.stat.mtime)))
        return position < self._known_tail

    async def _make_pack(self) -> None:
        """Copies the next entries into a pack. Any member may do so; the first for a position wins."""
        stream = self._stream
        await asyncio.sleep(self._packed_at + rules.pack_interval_s(stream.view) - time.monotonic())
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
            if not isinstance(self._tree.open_entry(znode.data), Batch | Fragment):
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
        """Reads up to `most` entries ahead, of which the first must exist. Returns how many it read."""
        first = self._stream.position + len(self._ahead)
        end = self._known_tail if first < self._known_tail and not self._reads_packs() else await self._tail()
        paths = [self._layout.entry(at) for at in range(first, min(end, first + most))]
        found = await asyncio.gather(*map(self._session.get, paths))
        self._ahead.extend(Fetched(znode.data, _creation(znode.stat)) for znode in found if znode)
        if not self._ahead or None in found:
            raise await self._loss()
        return len(found)

    def _forget_if_interrupted(self) -> bool:
        """After a reconnection, discards what was read ahead: `verify` covers only what was delivered."""
        interrupted = self._interruptions != self._session.interruptions
        if interrupted:
            self._interruptions = self._session.interruptions
            self._ahead.clear()
        return interrupted

    def _take_entries(self) -> None:
        """Delivers what was read ahead, up to a view that switches between entries and packs."""
        if self._forget_if_interrupted():
            return
        events: list[Event] = []
        stream = self._stream
        packs = self._reads_packs()
        while self._ahead and not stream.departure and packs == self._reads_packs():
            znode = self._ahead.popleft()
            self.cursor, self._last_read = (
                stream.position,
                (self._layout.entry(stream.position), znode.creation),
            )
            events += stream.read(self._tree.open_entry(znode.data), znode.data)
        self._on_read(events)

    def _take(self, path: str, creation: Creation, entries: list[bytes]) -> None:
        events: list[Event] = []
        self.cursor, self._last_read = self._stream.position, (path, creation)
        for data in entries:
            events += self._stream.read(self._tree.open_entry(data), data)
            if self._ahead:
                self._ahead.popleft()
        self._on_read(events)

    async def _loss(self) -> IncarnationEnded:
        """The error for a missing entry: either this member was dropped, or the server has lost data."""
        self._lease.revoke()
        if await self._session.stat(self._layout.fence(self._stream.member)):
            return DataLost("ZooKeeper has lost a part of the group's queue.")
        return IncarnationEnded(DROPPED)
