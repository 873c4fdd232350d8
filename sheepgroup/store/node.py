"""The asyncio shell: runs the core against the disk, the other nodes and the group daemon."""

import asyncio
import logging
import time
from collections.abc import Coroutine
from contextlib import aclosing
from random import SystemRandom
from typing import Any

from sheepgroup.client import AsyncAttachment, AsyncClient
from sheepgroup.client.metrics import RequestMetrics
from sheepgroup.errors import SheepgroupError
from sheepgroup.rpc import group_pb2 as group
from sheepgroup.rpc.store_pb2 import ShardMap
from sheepgroup.store.copy_marker import CopyMarker
from sheepgroup.store.core.node import NodeCore, TermReader
from sheepgroup.store.core.peering import ReadTerms, Term
from sheepgroup.store.core.router import Call
from sheepgroup.store.disk import DISK_ERRORS, Disk, cause_of
from sheepgroup.store.forecaster import answer_forecast
from sheepgroup.store.links import Link
from sheepgroup.store.messages import (
    REQUESTS,
    CompareAll,
    Discard,
    Done,
    Failure,
    Preview,
    Pull,
    Refusal,
    Refused,
    ScrubNow,
    forced_starts_in,
    term_in,
)
from sheepgroup.store.options import StoreOptions
from sheepgroup.store.scrub import Scrub
from sheepgroup.store.transfers import Transfers, close_all

_SLOW_REQUESTS = (Pull, ScrubNow, CompareAll)
_RECLAIM_AFTER_S = 0.2

log = logging.getLogger(__name__)


class StorageNode:
    def __init__(self, disk: Disk, daemon: AsyncClient, options: StoreOptions) -> None:
        self.disk = disk
        self.core = NodeCore(self, disk, CopyMarker(disk), options, SystemRandom())
        self.router, self.run_once, self.fail = self.core.router, self.core.run_once, self.core.fail
        self.transfers = Transfers(disk, options, self.link_to, self.core.after_disk_work)
        self.serving = asyncio.Event()
        self.map = ShardMap()
        self.requests = RequestMetrics()
        self._attachment: AsyncAttachment | None = None
        self._daemon = daemon
        self._loop = asyncio.get_running_loop()
        self.failure: asyncio.Future[BaseException] = self._loop.create_future()
        self._scrub = Scrub(disk, self.transfers, options, self.core.after_disk_work)
        self._timeout_s = 10.0
        self._members: dict[str, group.Node] = {}
        self._links: dict[str, Link] = {}
        self._tasks: set[asyncio.Task[Any]] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._reclaiming = False

    @property
    def state(self) -> group.State:
        return self.core.state

    def begin(self, attachment: AsyncAttachment) -> None:
        self._attachment = attachment
        self.disk.space.name = attachment.name
        self._timeout_s = max(3 * attachment.timeout_s, 5)
        self.disk.replica.files_changed = True
        self.core.after_disk_work()
        self._spawn(self._scrub.run_in_background())

    def report(self) -> group.StorageReport:
        """Runs in a thread, so it reads only counters."""
        report, total, recovered = self.disk.report(), self.disk.index.total, self.router.recovery_totals
        report.metrics.objects = max(total.rows - total.tombstones - total.missing, 0)
        report.metrics.operations.extend(self.requests.operations())
        report.metrics.recovered_objects, report.metrics.recovered_bytes = recovered.objects, recovered.size
        fence = max(self.disk.index.superblock.fence, self.disk.marked_fence())
        report.last_forced_starts, report.last_term = forced_starts_in(fence), term_in(fence)
        return report

    async def forecast(self, request: group.ForecastRequest) -> group.Forecast:
        return await answer_forecast(request, self._daemon.credentials, self._read_terms)

    async def close(self) -> None:
        self.core.stop()
        self.fail(SheepgroupError("The storage node has stopped."))
        self.router.close()
        for task in self._tasks:
            task.cancel()
        for link in self._links.values():
            await link.close()

    def _spawn(self, work: Coroutine[Any, Any, Any]) -> None:
        def ended(task: asyncio.Task[Any]) -> None:
            self._tasks.remove(task)
            if not task.cancelled() and (error := task.exception()):
                self.fail(error)

        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(ended)

    async def follow(self, from_term: int) -> None:
        """Returns when the daemon stops."""
        async with aclosing(self._daemon.watch(from_term)) as events:
            async for event in events:
                if event.HasField("epoch"):
                    self.core.on_epoch(event.epoch)
                elif event.HasField("state"):
                    self.core.on_state(event.state)
                    if self.core.serving:
                        self.serving.set()
                    else:
                        self.serving.clear()

    def link_to(self, node_id: str) -> Link | None:
        if node_id not in self._links and node_id in self._members and node_id != self.router.node:
            self._links[node_id] = Link(
                self._members[node_id], self._daemon.credentials, self._timeout_s, self.run_once
            )
        return self._links.get(node_id)

    def address_of(self, node_id: str) -> str:
        return self._members[node_id].store_address

    # The core's effects, as `Shell` describes them.

    def now(self) -> float:
        return self._loop.time()

    def date(self) -> float:
        return time.time()

    def send(self, fence: int, calls: list[tuple[str, Call]]) -> None:
        last, encoded = None, b""
        for node_id, (request, respond) in calls:
            if request is not last:
                last, encoded = request, REQUESTS.encode(request)
            link = self._links.get(node_id) or self.link_to(node_id)
            assert link
            link.send(fence, encoded, respond, slow=isinstance(request, _SLOW_REQUESTS))

    def start_job(self, call: Call) -> None:
        self._spawn(self._do_job(call))

    def sync_soon(self) -> None:
        self._loop.call_soon(self.core.sync)

    def wake_at(self, time: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self._loop.call_at(time, self.core.woken)

    def entered(self, epoch: group.Epoch, term: Term) -> None:
        self._members = {node.id: node for node in epoch.members if node.store_address}
        for node_id, link in list(self._links.items()):
            if (
                node_id not in self._members
                or self._members[node_id].store_address != link.peer.store_address
            ):
                self._spawn(self._links.pop(node_id).close())
        places = {node_id: place for place, node_id in enumerate(self._members)}
        primaries = [places[node_id] for node_id in term.layout.primaries]
        self.map = ShardMap(
            fence=term.fence, cluster_id=epoch.cluster_id, nodes=self._members.values(), primaries=primaries
        )

    def report_data(self, report: group.DataReport) -> None:
        assert self._attachment
        self._attachment.report_data(report)

    def disk_changed(self, damaged_keys: list[str]) -> None:
        for key in damaged_keys:
            log.warning("This node's copy of %r is damaged; it will be replaced with a good one.", key)
        if not self._reclaiming:
            self._reclaiming = True
            self._spawn(self._reclaim_space())

    def failed(self, error: BaseException) -> None:
        self.serving.clear()
        if isinstance(error, (*DISK_ERRORS, Refused)):
            error = SheepgroupError(f"cannot use {self.disk.folder}: {cause_of(error)}")
        if not self.failure.done():
            self.failure.set_result(error)

    async def _reclaim_space(self) -> None:
        await asyncio.sleep(_RECLAIM_AFTER_S)
        while self.disk.replica.files_changed or self.disk.shrink():
            await asyncio.to_thread(close_all, self.disk.sweep())
        self._reclaiming = False

    async def _do_job(self, call: Call) -> None:
        answer: object = Done()
        match call.request:
            case Pull() as pull:
                answer = await self.transfers.pull(pull)
            case Discard(file):
                self.transfers.discard(file)
            case ScrubNow():
                await self._scrub.now()
            case Preview(term):
                answer = self.core.preview(term)
            case ReadTerms(first, last):
                answer = await self._read_terms(first, last)
        call.respond(answer)
        self.run_once()

    async def _read_terms(self, first: int, last: int) -> list[Term] | Refusal:
        terms, reader = [], TermReader()
        try:
            async for batch in self._daemon.epoch_batches(first, last):
                terms += reader.read(batch.epochs)
        except SheepgroupError as error:
            return Refusal(Failure.RETRY, str(error))
        return terms if len(terms) == last - first + 1 else Refusal(Failure.RETRY, "The epoch log is short.")
