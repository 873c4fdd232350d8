"""A member's own writes, one at a time. Each sets its fence, and so each renews its lease."""

import time

from sheepgroup_drivers.zookeeper.layout import segment_of
from sheepgroup_drivers.zookeeper.lease import Lease
from sheepgroup_drivers.zookeeper.reader import Reader
from sheepgroup_drivers.zookeeper.records import MARK, Entry, Mark
from sheepgroup_drivers.zookeeper.session import ANY_VERSION, Bell, Broken, Ended, Put, Stat
from sheepgroup_drivers.zookeeper.stream import WINDOW_BYTES, Stream
from sheepgroup_drivers.zookeeper.tree import Tree


def out_of_touch(lease: Lease) -> Ended:
    return Ended(f"ZooKeeper has answered no write of this node for {2 * lease.length_s:g} s.")


class Writer:
    def __init__(self, tree: Tree, stream: Stream, reader: Reader, lease: Lease) -> None:
        self._tree, self._stream, self._reader, self._lease = tree, stream, reader, lease
        self._fence = tree.layout.fence(stream.member)
        self.bell = Bell()
        self._version = 0
        self._writes = 0
        self._reported_weight = 0
        self._closed_segment = 0
        self._knocked = False

    def renew_now(self) -> None:
        self._knocked = True
        self.bell.ring()

    @property
    def has_work(self) -> bool:
        return self._stream.needs_entry or self._owes_report()

    def _owes_report(self) -> bool:
        """Whether so much has been read that the trimmer should hear of it before the next renewal."""
        return self._stream.backlog.total_weight - self._reported_weight >= WINDOW_BYTES // 8

    async def run(self) -> None:
        stream = self._stream
        while True:
            if stream.backlog.full and stream.needs_entry:
                stream.backlog.trim(await self._tree.floor(self.bell))
            if self._version == ANY_VERSION:
                # The version has wrapped round to the value that would let a write be applied twice.
                await self.write()
            entry = stream.next_entry() if segment_of(stream.position) > self._closed_segment else None
            if entry or self._knocked or self._owes_report() or time.monotonic() >= self._lease.renew_at:
                await self.write(entry)
            else:
                await self.bell.wait(self._lease.renew_at - time.monotonic())

    async def write(self, entry: Entry | None = None) -> None:
        tree, stream = self._tree, self._stream
        segment = segment_of(stream.position)
        mark = Mark(self._writes + 1, self._reader.cursor)
        fence = Put(self._fence, MARK.encode(mark), self._version)
        steps = [fence, *tree.append(segment, entry)] if entry else [fence]
        self._reported_weight, self._knocked = stream.backlog.total_weight, False
        if entry:
            self._reader.expect()
        sent_at = time.monotonic()
        outcome = await tree.session.commit(*steps)
        if outcome.failed is fence:
            stat = await self._confirm(mark)
        elif outcome.failed:
            self._closed_segment, stream.under_way = segment, False
            return
        else:
            stat = outcome.results[0]
        self._version, self._writes = stat.version, mark.writes
        if not self._lease.renew(sent_at, time.monotonic(), stat.mtime):
            raise out_of_touch(self._lease)

    async def _confirm(self, mark: Mark) -> Stat:
        """A write that is repeated fails on the fence's version if the first try was carried out."""
        fence = await self._tree.session.get(self._fence)
        if not fence:
            self._lease.revoke()
            await self._reader.learn_why_dropped()
        if MARK.decode(fence.data) != mark:
            self._lease.revoke()
            raise Broken("ZooKeeper has lost a write that it had acknowledged.")
        return fence.stat
