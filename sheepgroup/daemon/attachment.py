"""Keeps the node in its group only while its storage node is attached and reporting."""

import asyncio
import itertools
import logging
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable

from sheepgroup.daemon.backoff import JoinBackoff
from sheepgroup.daemon.runner import Runner
from sheepgroup.daemon.translate import data_report, sentence
from sheepgroup.errors import WrongState
from sheepgroup.group.gather import EnteredTerm
from sheepgroup.group.records import StorageKind
from sheepgroup.limits import fit_text
from sheepgroup.rpc.address import split_address
from sheepgroup.rpc.group_pb2 import (
    Attachment,
    DataReport,
    Epoch,
    Forecast,
    ForecastRequest,
    Node,
    StorageReport,
)

logger = logging.getLogger(__name__)

REPORTS_PER_TIMEOUT = 4
FORECAST_S = 6.0


class StorageAttachment:
    def __init__(self, runner: Runner, *, wanted: bool) -> None:
        self.report: StorageReport | None = None
        """The latest, while a storage node is attached."""
        self.data: DataReport | None = None
        self.failure = ""
        self._runner = runner
        self._wanted = wanted
        self._missed_reports = 0
        self._first = StorageReport()
        self._interval_s = runner.node.context.patience_s / REPORTS_PER_TIMEOUT
        self._backoff = JoinBackoff()
        self._works_since = math.inf
        self._warned = False
        self._forecast_ids = itertools.count(1)
        self._forecast_requests: asyncio.Queue[ForecastRequest] = asyncio.Queue()
        self._forecasts: dict[int, asyncio.Future[Forecast]] = {}

    async def serve(
        self, reports: AsyncIterator[StorageReport], write: Callable[[Attachment], Awaitable[None]]
    ) -> None:
        if (first := await anext(reports, None)) is None:
            return
        if not self._wanted:
            raise WrongState("This node was started with --no-store; start it with --attach.")
        if self.report is not None:
            raise WrongState("A storage node is attached to this node already.")
        if first.store_address:
            split_address(first.store_address)
        context, finished = self._runner.node.context, self._runner.finished
        self._first, self._forecast_requests, self.failure = first, asyncio.Queue(), ""
        context.entered = EnteredTerm(first.last_forced_starts, first.last_term)
        self._take_data(first)
        self._take(first)
        reading, asking = asyncio.create_task(self._read(reports)), None
        try:
            member = context.member
            await write(
                Attachment(
                    node_id=member.id,
                    name=member.name,
                    report_every_s=self._interval_s,
                    timeout_s=context.patience_s,
                )
            )
            asking = asyncio.create_task(self._ask_for_forecasts(write))
            while not (reading.done() or finished.done()):
                await asyncio.wait(
                    (reading, finished), timeout=self._interval_s, return_when=asyncio.FIRST_COMPLETED
                )
                # Count missed intervals instead of reading the clock, or a pause of this daemon would look
                # like silence of the storage node.
                self._missed_reports += 1
                self._withdraw_if_silent()
        finally:
            reading.cancel()
            if asking:
                asking.cancel()
            self.report = self.data = None
            if not self.failure:
                self._fail("its storage node is gone")
            self._runner.step(lambda now: self._runner.node.storage_reported(now, None))
            self._runner.step(lambda now: self._runner.node.report_data(now, None))

    async def forecast(self, last: Epoch, kept: Iterable[Node]) -> Forecast:
        """What the storage node says would be unavailable after a forced start."""
        if not self._first.answers_forecasts:
            return Forecast(reason="This kind of storage node cannot say.")
        number = next(self._forecast_ids)
        answer = self._forecasts[number] = asyncio.Future[Forecast]()
        self._forecast_requests.put_nowait(ForecastRequest(id=number, last=last, kept=kept))
        try:
            return await asyncio.wait_for(answer, FORECAST_S)
        except TimeoutError:
            return Forecast(reason=f"The storage node did not answer within {FORECAST_S:g} s.")
        finally:
            del self._forecasts[number]

    async def _ask_for_forecasts(self, write: Callable[[Attachment], Awaitable[None]]) -> None:
        while True:
            await write(Attachment(forecast_request=await self._forecast_requests.get()))

    async def _read(self, reports: AsyncIterator[StorageReport]) -> None:
        async for report in reports:
            self._take_data(report)
            # What is sent between the regular reports is no sign that the disk works.
            if not report.data_only:
                self._take(report)

    def _take_data(self, report: StorageReport) -> None:
        if self._first.reports_data and report.HasField("data"):
            self.data = report.data
            self._runner.step(lambda now: self._runner.node.storage_synced(now, report.data.slowest_sync_s))
            self._runner.step(lambda now: self._runner.node.report_data(now, data_report(report.data)))
        elif report.HasField("data") and not self._warned:
            self._warned = True
            logger.warning("The storage node's data reports are ignored: it attached without `reports_data`.")
        if (answer := self._forecasts.get(report.forecast.id)) and not answer.done():
            report.forecast.reason = sentence(report.forecast.reason)
            answer.set_result(report.forecast)

    def _take(self, report: StorageReport) -> None:
        self.report, self._missed_reports = report, 0
        node, now = self._runner.node, time.monotonic()
        self._runner.step(
            lambda now: node.storage_reported(now, None if report.failure else self._interval_s)
        )
        had_failed, self.failure = self.failure, fit_text(report.failure).rstrip(".")
        if self.failure:
            if not had_failed:
                self._fail(f"its storage failed: {self.failure}")
            return
        self._works_since = min(self._works_since, now)
        if not node.ready and now - self._works_since >= self._backoff.delay_s:
            self._backoff.entered(now)
            node.not_ready_because = ""
            storage = StorageKind.REPORTING if self._first.reports_data else StorageKind.UNREPORTED
            self._runner.enter(self._first.store_address, storage)

    def _fail(self, reason: str) -> None:
        node, self._works_since = self._runner.node, math.inf
        if not node.stopping:
            self._backoff.failed(time.monotonic(), reason)
            node.not_ready_because = self._backoff.explanation
            self._withdraw(reason)

    def _withdraw_if_silent(self) -> None:
        node = self._runner.node
        # A node that is set aside serves nothing, and by leaving would only give up its vote.
        if self._missed_reports > REPORTS_PER_TIMEOUT * node.patiences and not node.self_check.aside_because:
            self._withdraw(
                f"its storage node was silent for {node.patiences * node.context.patience_s:.1f} s"
            )

    def _withdraw(self, reason: str) -> None:
        node = self._runner.node
        if node.ready and not node.stopping:
            self._runner.step(lambda now: node.withdraw(now, reason))
