"""Run by the oldest member: deletes the entries that all have read, and starts new segments."""

import asyncio

from sheepgroup_drivers.zookeeper.layout import Position, index_of, position_of, segment_of
from sheepgroup_drivers.zookeeper.reader import Reader
from sheepgroup_drivers.zookeeper.records import FENCE_DATA, FLOOR
from sheepgroup_drivers.zookeeper.session import Check, Delete, Put, Step, Wakeup
from sheepgroup_drivers.zookeeper.stream import WINDOW_BYTES, Stream
from sheepgroup_drivers.zookeeper.tree import STEPS_PER_TRANSACTION, Tree

SEGMENT_ENTRIES = 1 << 16


class Trimmer:
    def __init__(self, tree: Tree, stream: Stream, reader: Reader, idle_s: float) -> None:
        self._tree, self._stream, self._reader = tree, stream, reader
        self._idle_s = idle_s
        self._floor: Position = 0
        self.wakeup = Wakeup()

    @property
    def has_work(self) -> bool:
        stream = self._stream
        return stream.rank == 0 and (stream.window.weight >= WINDOW_BYTES // 4 or self._segment_is_full())

    def _segment_is_full(self) -> bool:
        return index_of(self._stream.position) >= SEGMENT_ENTRIES

    async def run(self) -> None:
        stream = self._stream
        while True:
            if not self.has_work:
                await self.wakeup.wait(self._idle_s)
            if stream.rank == 0 and self._segment_is_full():
                await self._tree.end_segment(stream.member, segment_of(stream.position))
            if stream.rank == 0 and self._floor < self._reader.cursor:
                await self._trim()
            await asyncio.sleep(0.01 + 0.002 * len(stream.view.infos))

    async def _trim(self) -> None:
        session, layout = self._tree.session, self._tree.layout
        # A joiner that this member has not seen yet starts after our cursor, so it loses nothing.
        own_cursor, members = self._reader.cursor, self._stream.view.members
        fences = await asyncio.gather(*(session.get(layout.fence(member)) for member in members[1:]))
        floor = min([own_cursor, *(FENCE_DATA.decode(fence.data).cursor for fence in fences if fence)])
        if floor <= self._floor:
            return
        steps = [*await self._deletions(floor), Put(layout.queue, FLOOR.encode(floor))]
        fence = Check(layout.fence(self._stream.member))
        for start in range(0, len(steps), STEPS_PER_TRANSACTION):
            if (await session.commit(fence, *steps[start : start + STEPS_PER_TRANSACTION])).failed:
                return
        self._floor = floor
        self._stream.window.trim(floor)

    async def _deletions(self, floor: Position) -> list[Step]:
        tree, layout = self._tree, self._tree.layout
        paths = [layout.pack(position) for position in await tree.numbers(layout.packs) if position < floor]
        paths += [
            layout.head(segment)
            for segment in await tree.numbers(layout.heads)
            if segment < segment_of(floor)
        ]
        for segment in await tree.numbers(layout.queue):
            if segment <= segment_of(floor):
                positions = [
                    position_of(segment, index) for index in await tree.numbers(layout.segment(segment))
                ]
                paths += [layout.entry(position) for position in positions if position < floor]
            if segment < segment_of(floor):
                paths.append(layout.segment(segment))
        return list(map(Delete, paths))
