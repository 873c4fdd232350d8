"""A member's own writes, one at a time. Each sets its fence, and so each renews its lease."""

import time

from sheepgroup_drivers.zookeeper.layout import segment_of
from sheepgroup_drivers.zookeeper.lease import Lease
from sheepgroup_drivers.zookeeper.reader import Reader
from sheepgroup_drivers.zookeeper.records import FENCE_DATA, Entry, FenceData
from sheepgroup_drivers.zookeeper.session import ANY_VERSION, DataLost, IncarnationEnded, Put, Stat, Wakeup
from sheepgroup_drivers.zookeeper.stream import WINDOW_BYTES, Stream
from sheepgroup_drivers.zookeeper.tree import Tree


def no_contact(lease: Lease) -> IncarnationEnded:
    return IncarnationEnded(f"ZooKeeper has answered no write of this node for {2 * lease.session_s:g} s.")


class Writer:
    def __init__(self, tree: Tree, stream: Stream, reader: Reader, lease: Lease) -> None:
        self._tree, self._stream, self._reader, self._lease = tree, stream, reader, lease
        self._fence = tree.layout.fence(stream.member)
        self.wakeup = Wakeup()
        self._version = 0
        self._writes = 0
        self._reported_weight = 0
        self._closed_segment = 0
        self._pinged = False

    def renew_now(self) -> None:
        self._pinged = True
        self.wakeup.set()

    @property
    def has_work(self) -> bool:
        return self._stream.needs_entry or self._owes_report()

    def _owes_report(self) -> bool:
        """Whether so much has been read that the trimmer should hear of it before the next renewal."""
        return self._stream.window.total_weight - self._reported_weight >= WINDOW_BYTES // 8

    async def run(self) -> None:
        stream = self._stream
        while True:
            if stream.window.full and stream.needs_entry:
                stream.window.trim(await self._tree.floor(self.wakeup))
            if self._version == ANY_VERSION:
                # The fence's version has wrapped to -1, which matches any version, so a repeated write could
                # be applied twice. Move past it with a write that has no entry.
                await self.write()
            entry = stream.next_entry() if segment_of(stream.position) > self._closed_segment else None
            if entry or self._pinged or self._owes_report() or time.monotonic() >= self._lease.renew_at:
                await self.write(entry)
            else:
                await self.wakeup.wait(self._lease.renew_at - time.monotonic())

    async def write(self, entry: Entry | None = None) -> None:
        tree, stream = self._tree, self._stream
        segment = segment_of(stream.position)
        fence_data = FenceData(self._writes + 1, self._reader.cursor)
        fence = Put(self._fence, FENCE_DATA.encode(fence_data), self._version)
        steps = [fence, *tree.append(segment, entry)] if entry else [fence]
        self._reported_weight, self._pinged = stream.window.total_weight, False
        if entry:
            self._reader.expect_own_entry()
        sent_at = time.monotonic()
        outcome = await tree.session.commit(*steps)
        if outcome.failed is fence:
            stat = await self._confirm(fence_data)
        elif outcome.failed:
            self._closed_segment, stream.in_flight = segment, False
            return
        else:
            stat = outcome.results[0]
        self._version, self._writes = stat.version, fence_data.writes
        if not self._lease.renew(sent_at, time.monotonic(), stat.mtime):
            raise no_contact(self._lease)

    async def _confirm(self, fence_data: FenceData) -> Stat:
        """After a version conflict on the fence, checks that an earlier try of this write succeeded."""
        fence = await self._tree.session.get(self._fence)
        if not fence:
            self._lease.revoke()
            await self._reader.learn_why_dropped()
        if FENCE_DATA.decode(fence.data) != fence_data:
            self._lease.revoke()
            raise DataLost("ZooKeeper has lost a write that it had acknowledged.")
        return fence.stat
