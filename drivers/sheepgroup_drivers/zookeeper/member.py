"""One incarnation, from its first view on: the tasks that it runs, and what passes between them."""

import asyncio
import time
from collections.abc import Callable, Sequence

from sheepgroup.clock import suspended_s
from sheepgroup.codec import DecodeError
from sheepgroup.driver import Departure, Event
from sheepgroup_drivers.zookeeper.hint import HintWriter
from sheepgroup_drivers.zookeeper.lease import Lease
from sheepgroup_drivers.zookeeper.lookout import Lookout
from sheepgroup_drivers.zookeeper.old_version import StandIn
from sheepgroup_drivers.zookeeper.reader import Reader
from sheepgroup_drivers.zookeeper.session import Broken, Ended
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
LOST_IN_DOUBT = (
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
        self._roster = stream.roster
        self._ended = False
        self._suspended_s = suspended_s()
        self._is_oldest = asyncio.Event()
        self._progress = asyncio.Event()
        self._reader = Reader(tree, stream, lease, self._on_read)
        self._writer = Writer(tree, stream, self._reader, lease)
        self._trimmer = Trimmer(tree, stream, self._reader, lease.length_s)
        self.hint = HintWriter(tree, stream.member, hint, self._progress.set)
        self.lookout = Lookout(tree, stream, self._reader, lease)

    @property
    def lease_until(self) -> float:
        return 0.0 if self.stream.roll_call.unheard else self.lease.until

    async def run(self) -> None:
        self._tree.session.verify = self._verify
        try:
            # The first view comes with a lease.
            await self._writer.write()
            await self._reader.read_first_view()
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._reader.run())
                tasks.create_task(self._writer.run())
                tasks.create_task(self._trimmer.run())
                tasks.create_task(self.hint.run())
                tasks.create_task(self._turn_old_nodes_away())
                tasks.create_task(self.lookout.watch_ward())
                tasks.create_task(self.lookout.answer_knocks(self._writer.renew_now))
                tasks.create_task(self.lookout.drop_the_accused())
        except* DecodeError:
            raise Broken("A znode of the group is damaged, or forged.") from None
        finally:
            self._ended, self.in_view = True, False
            self._progress.set()

    def send(self, payload: bytes) -> None:
        self.stream.send(payload)
        if not self.stream.under_way:
            self._writer.bell.ring()

    async def wait_until(self, condition: Callable[[], bool]) -> None:
        """Or until the incarnation has ended."""
        while not (condition() or self._ended):
            self._progress.clear()
            await self._progress.wait()

    async def say_goodbye(self) -> None:
        await self.wait_until(lambda: self.stream.flushed and self.hint.flushed)
        await self._tree.say_goodbye(self.stream.member, self.stream.roster)

    async def _turn_old_nodes_away(self) -> None:
        await self._is_oldest.wait()
        await StandIn(self._tree, self.stream.member).run()

    async def _verify(self) -> None:
        # The monotonic clock has stood still for as long as the machine was suspended.
        before_s, self._suspended_s = self._suspended_s, suspended_s()
        if self.lease.has_lapsed(time.monotonic() + self._suspended_s - before_s):
            self.stream.roll_call.begin(self.stream.roster)
            self._writer.bell.ring()
        await self._reader.verify()

    def _on_read(self, events: Sequence[Event]) -> None:
        stream = self.stream
        if stream.roll_call.failed:
            self.lease.revoke()
            raise Ended(LOST_IN_DOUBT)
        self.in_view = True
        if stream.departure:
            self.lease.revoke()
        if events:
            self._deliver(events)
        if stream.departure:
            raise Ended(REASONS[stream.departure])
        if stream.roster is not self._roster:
            self._roster = stream.roster
            self.lookout.on_view()
        if stream.rank == 0:
            self._is_oldest.set()
        if self._writer.has_work:
            self._writer.bell.ring()
        if self._trimmer.has_work:
            self._trimmer.bell.ring()
        self._progress.set()
