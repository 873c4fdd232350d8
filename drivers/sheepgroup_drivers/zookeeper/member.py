"""One incarnation, from its first view on: the tasks that it runs, and what passes between them."""

import asyncio
import math
import time
from collections.abc import Callable, Sequence

from sheepgroup.clock import suspended_s
from sheepgroup.codec import DecodeError
from sheepgroup.driver import Departure, Event
from sheepgroup_drivers.zookeeper.failure_detector import FailureDetector
from sheepgroup_drivers.zookeeper.hint import HintWriter
from sheepgroup_drivers.zookeeper.lease import Lease
from sheepgroup_drivers.zookeeper.old_version import PlaceholderGroup
from sheepgroup_drivers.zookeeper.reader import Reader
from sheepgroup_drivers.zookeeper.session import DataLost, IncarnationEnded
from sheepgroup_drivers.zookeeper.stream import Stream
from sheepgroup_drivers.zookeeper.tree import Tree
from sheepgroup_drivers.zookeeper.trimmer import Trimmer
from sheepgroup_drivers.zookeeper.writer import Writer

REASONS = {
    Departure.GOODBYE: "This node has said goodbye.",
    Departure.GONE: "This node was taken for dead: its port refused a connection, or another node took it.",
    Departure.SILENT: "This node was dropped for being silent past its timeout.",
    Departure.EXPELLED: "Another member expelled this node.",
}
BARRIER_FAILED = (
    "This node was cut off from ZooKeeper for longer than the timeout, and another was lost at that time: "
    "that one may have gone on without it."
)


class Member:
    def __init__(
        self,
        tree: Tree,
        stream: Stream,
        lease: Lease,
        hint: bytes,
        deliver: Callable[[Sequence[Event]], None],
    ) -> None:
        self.stream = stream
        self.lease = lease
        self.in_view = False
        self._tree = tree
        self._deliver = deliver
        self._view = stream.view
        self._ended = False
        self._suspended_s = suspended_s()
        self._is_oldest = asyncio.Event()
        self._progress = asyncio.Event()
        self._reader = Reader(tree, stream, lease, self._on_read)
        self._writer = Writer(tree, stream, self._reader, lease)
        self._trimmer = Trimmer(tree, stream, self._reader, lease.session_s)
        self.hint = HintWriter(tree, stream.member, hint, self._progress.set)
        self.detector = FailureDetector(tree, stream, self._reader, lease)

    @property
    def lease_until(self) -> float:
        return 0.0 if self.stream.barrier.awaited else self.lease.until

    @property
    def confirmed_at(self) -> float:
        return -math.inf if self.stream.barrier.awaited else self.lease.confirmed_at

    def was_silent(self, now: float) -> bool:
        """Whether silence has ended this incarnation. A member does not always get to read why it is out."""
        departure = self.stream.departure
        return departure is Departure.SILENT if departure else self.lease.has_lapsed(now)

    async def run(self) -> None:
        self._tree.session.verify = self._verify
        try:
            # Write first, so that the member has a lease when its first view is delivered.
            await self._writer.write()
            await self._reader.read_first_view()
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._reader.run())
                tasks.create_task(self._writer.run())
                tasks.create_task(self._trimmer.run())
                tasks.create_task(self.hint.run())
                tasks.create_task(self._turn_old_nodes_away())
                tasks.create_task(self.detector.watch_neighbour())
                tasks.create_task(self.detector.answer_pings(self._writer.renew_now))
                tasks.create_task(self.detector.drop_suspects())
        except* DecodeError:
            raise DataLost("A znode of the group is damaged, or forged.") from None
        finally:
            self._ended, self.in_view = True, False
            self._progress.set()

    def send(self, payload: bytes) -> None:
        self.stream.send(payload)
        if not self.stream.in_flight:
            self._writer.wakeup.set()

    async def wait_until(self, condition: Callable[[], bool]) -> None:
        """Waits until the condition holds or the incarnation has ended."""
        while not (condition() or self._ended):
            self._progress.clear()
            await self._progress.wait()

    async def say_goodbye(self) -> None:
        await self.wait_until(lambda: self.stream.flushed and self.hint.flushed)
        await self._tree.say_goodbye(self.stream.member, self.stream.view)

    async def _turn_old_nodes_away(self) -> None:
        await self._is_oldest.wait()
        await PlaceholderGroup(self._tree, self.stream.member).run()

    async def _verify(self) -> None:
        # The monotonic clock has stood still for as long as the machine was suspended.
        before_s, self._suspended_s = self._suspended_s, suspended_s()
        if self.lease.has_lapsed(time.monotonic() + self._suspended_s - before_s):
            self.stream.barrier.begin(self.stream.view)
            self._writer.wakeup.set()
        await self._reader.verify()

    def _on_read(self, events: Sequence[Event]) -> None:
        stream = self.stream
        if stream.barrier.failed:
            self.lease.revoke()
            raise IncarnationEnded(BARRIER_FAILED)
        self.in_view = True
        if stream.departure:
            self.lease.revoke()
        if events:
            self._deliver(events)
        if stream.departure:
            raise IncarnationEnded(REASONS[stream.departure])
        if stream.view is not self._view:
            self._view = stream.view
            self.detector.on_view()
        if stream.rank == 0:
            self._is_oldest.set()
        if self._writer.has_work:
            self._writer.wakeup.set()
        if self._trimmer.has_work:
            self._trimmer.wakeup.set()
        self._progress.set()
