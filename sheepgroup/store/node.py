"""The asyncio shell: runs the core against the disk, the other nodes and the group daemon."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine
from contextlib import aclosing
from typing import Any

from sheepgroup.client import AsyncClient
from sheepgroup.errors import SheepgroupError
from sheepgroup.rpc import group_pb2 as group
from sheepgroup.rpc.store_pb2 import ShardMap
from sheepgroup.store.anchor import Anchor
from sheepgroup.store.core import vouching
from sheepgroup.store.core.peering import ReadTerms, Term
from sheepgroup.store.core.router import Call, Router
from sheepgroup.store.disk import DISK_ERRORS, Disk, cause_of
from sheepgroup.store.links import Link
from sheepgroup.store.messages import (
    REQUESTS,
    Audit,
    Discard,
    Done,
    Failure,
    Pull,
    Refusal,
    Refused,
    ScrubNow,
    make_fence,
)
from sheepgroup.store.options import StoreOptions
from sheepgroup.store.placement import Layout, Seat, seats_of
from sheepgroup.store.scrub import Scrub
from sheepgroup.store.transfers import Transfers, close_all

_SLOW_REQUESTS = (Pull, ScrubNow, Audit)
_TIDY_AFTER_S = 0.2

log = logging.getLogger(__name__)


class StorageNode:
    def __init__(self, disk: Disk, daemon: AsyncClient, options: StoreOptions) -> None:
        self.disk = disk
        self.router = Router("", options)
        self.transfers = Transfers(disk, options, self.link_to, self._disk_changed)
        self.state = group.State(reason="The storage node is starting.")
        self.serving = asyncio.Event()
        self.map = ShardMap()
        self._daemon = daemon
        self._loop = asyncio.get_running_loop()
        self.failure: asyncio.Future[BaseException] = self._loop.create_future()
        self._scrub = Scrub(disk, self.transfers, options, self._disk_changed)
        # Grace times and tombstones go by the date, but a step of the clock must not stall a timer.
        self._clock_offset = time.time() - self._loop.time()
        self._patience_s = 10.0
        self._members: dict[str, group.Node] = {}
        self._links: dict[str, Link] = {}
        self._tasks: set[asyncio.Task[Any]] = set()
        self._wake: tuple[float, asyncio.TimerHandle] | None = None
        self._syncing = self._tidying = False

    def begin(self, node_id: str, name: str, timeout_s: float) -> None:
        self.router.node, self.disk.space.name = node_id, name
        self._patience_s = max(3 * timeout_s, 5)
        self.disk.replica.files_changed = True
        self._disk_changed()
        self._spawn(self._scrub.slowly())

    async def close(self) -> None:
        self.serving.clear()
        self.fail(SheepgroupError("The storage node has stopped."))
        self.router.close()
        for task in self._tasks:
            task.cancel()
        for link in self._links.values():
            await link.close()

    def fail(self, error: BaseException) -> None:
        """Nothing more is answered from the disk after this."""
        if isinstance(error, (*DISK_ERRORS, Refused)):
            error = SheepgroupError(f"cannot use {self.disk.folder}: {cause_of(error)}")
        if not self.failure.done():
            self.failure.set_result(error)

    def _spawn(self, work: Coroutine[Any, Any, Any]) -> None:
        def ended(task: asyncio.Task[Any]) -> None:
            self._tasks.remove(task)
            if not task.cancelled() and (error := task.exception()):
                self.fail(error)

        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(ended)

    def _guarded(self, step: Callable[[], None]) -> None:
        if not self.failure.done():
            try:
                step()
            except Exception as error:
                self.fail(error)

    async def follow(self, from_term: int) -> None:
        """Returns when the daemon stops."""
        epoch = group.Epoch()
        async with aclosing(self._daemon.watch(from_term)) as events:
            async for event in events:
                if event.HasField("epoch"):
                    epoch = event.epoch
                    self._heed_removal(epoch)
                elif event.HasField("state"):
                    self.state = event.state
                    self._heed_state(epoch)

    def _heed_removal(self, epoch: group.Epoch) -> None:
        if vouching.must_give_up(self.disk.shelf.label, epoch.term, _removed(epoch)):
            self.router.close()
            self._sync()
            self.disk.give_up(epoch.term)
            Anchor(self.disk).renew()

    def _heed_state(self, epoch: group.Epoch) -> None:
        running, fence = (
            self.state.status == group.STATUS_RUNNING,
            make_fence(epoch.forced_starts, epoch.term),
        )
        # A term in which an earlier process took part is over, though the daemon may not know it yet.
        if (
            running
            and fence > self.disk.shelf.label.fence
            and any(n.id == self.router.node for n in epoch.members)
        ):
            self._enter(epoch, fence)
        if running and fence == self.router.fence:
            self.serving.set()
        else:
            self.serving.clear()

    def _enter(self, epoch: group.Epoch, fence: int) -> None:
        self.disk.enter(fence, epoch.term, self.state.lost_term)
        self._members = {node.id: node for node in epoch.members if node.store_address}
        for node_id, link in list(self._links.items()):
            if (
                node_id not in self._members
                or self._members[node_id].store_address != link.peer.store_address
            ):
                self._spawn(self._links.pop(node_id).close())
        layout = Layout(seats_of(epoch), epoch.copies)
        places = {node_id: place for place, node_id in enumerate(self._members)}
        primaries = [places[node_id] for node_id in layout.primaries]
        self.map = ShardMap(
            fence=fence, cluster_id=epoch.cluster_id, nodes=self._members.values(), primaries=primaries
        )
        self.router.enter(_term(epoch, layout, _names(epoch)), self._now())
        self.turn()

    def link_to(self, node_id: str) -> Link | None:
        if node_id not in self._links and node_id in self._members and node_id != self.router.node:
            self._links[node_id] = Link(
                self._members[node_id], self._daemon.credentials, self._patience_s, self.turn
            )
        return self._links.get(node_id)

    def address_of(self, node_id: str) -> str:
        return self._members[node_id].store_address

    def _now(self) -> float:
        return self._loop.time() + self._clock_offset

    def turn(self) -> None:
        """Call after giving the core anything."""
        self._guarded(self._turn)

    def _turn(self) -> None:
        router = self.router
        wake_at = router.run(self._now())
        sends, router.sends = router.sends, []
        last, encoded = None, b""
        for node_id, (request, respond) in sends:
            if request is not last:
                last, encoded = request, REQUESTS.encode(request)
            link = self._links.get(node_id) or self.link_to(node_id)
            assert link
            link.send(router.fence, encoded, respond, slow=isinstance(request, _SLOW_REQUESTS))
        while router.chores:
            self._spawn(self._do_chore(router.chores.pop()))
        if router.disk and not self._syncing:
            # After the links have written, so that the other replicas sync while this one does.
            self._syncing = True
            self._loop.call_soon(self._guarded, self._sync)
        if wake_at is not None and (not self._wake or wake_at < self._wake[0]):
            if self._wake:
                self._wake[1].cancel()
            self._wake = wake_at, self._loop.call_at(wake_at - self._clock_offset, self._woken)

    def _woken(self) -> None:
        self._wake = None
        self.turn()

    def _sync(self) -> None:
        """All that arrived during the last sync shares this one."""
        calls, self.router.disk, self._syncing = self.router.disk, [], False
        for call, answer in zip(calls, self.disk.handle([call.request for call in calls]), strict=True):
            call.respond(answer)
        self._disk_changed()

    def _disk_changed(self) -> None:
        damaged = self.disk.replica.damaged
        while damaged:
            shard, key = damaged.pop()
            log.warning("This node's copy of %r is damaged; it will be replaced with a good one.", key)
            self.router.report_damage(shard)
        if not self._tidying:
            self._tidying = True
            self._spawn(self._tidy())
        self.turn()

    async def _tidy(self) -> None:
        await asyncio.sleep(_TIDY_AFTER_S)
        while self.disk.replica.files_changed or self.disk.shrink():
            await asyncio.to_thread(close_all, self.disk.sweep())
        self._tidying = False

    async def _do_chore(self, call: Call) -> None:
        answer: object = Done()
        match call.request:
            case Pull() as pull:
                answer = await self.transfers.pull(pull)
            case Discard(file):
                self.transfers.discard(file)
            case ScrubNow():
                await self._scrub.now()
            case ReadTerms(first, last):
                answer = await self._read_terms(first, last)
        call.respond(answer)
        self.turn()

    async def _read_terms(self, first: int, last: int) -> list[Term] | Refusal:
        terms = []
        shared: dict[tuple[Seat, ...], tuple[Layout, dict[str, str]]] = {}
        try:
            async for batch in self._daemon.epoch_batches(first, last):
                for epoch in batch.epochs:
                    if (seats := seats_of(epoch)) not in shared:
                        shared[seats] = Layout(seats, epoch.copies), _names(epoch)
                    terms.append(_term(epoch, *shared[seats]))
        except SheepgroupError as error:
            return Refusal(Failure.RETRY, str(error))
        return terms if len(terms) == last - first + 1 else Refusal(Failure.RETRY, "The epoch log is short.")


def _removed(epoch: group.Epoch) -> tuple[str, ...]:
    return tuple(change.id for change in epoch.changes if change.kind == "removed")


def _names(epoch: group.Epoch) -> dict[str, str]:
    return {node.id: node.name for node in epoch.members}


def _term(epoch: group.Epoch, layout: Layout, names: dict[str, str]) -> Term:
    return Term(epoch.term, epoch.forced_starts, layout, names, _removed(epoch), epoch.time_ms)
