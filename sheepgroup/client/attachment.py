"""A storage node's tie to its group daemon: the node is a member while this lasts."""

import asyncio
import copy
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import aclosing, asynccontextmanager

from sheepgroup import limits
from sheepgroup.client.connection import Connection, Outbox
from sheepgroup.errors import SheepgroupError, Unavailable, WrongState
from sheepgroup.rpc import group_pb2
from sheepgroup.rpc.group_pb2 import DataReport, Forecast, ForecastRequest, StorageReport
lazy from sheepgroup.rpc.group_pb2_grpc import GroupAsyncStub

ReportCallback = Callable[[], StorageReport]
Forecaster = Callable[[ForecastRequest], Awaitable[Forecast]]

_DATA_GAP_S = 0.02


class AsyncAttachment:
    def __init__(
        self,
        terms: group_pb2.Attachment,
        replies: AsyncIterator[group_pb2.Attachment],
        outbox: Outbox[StorageReport],
        reports_data: bool,
        forecast: Forecaster | None,
    ) -> None:
        self.node_id = terms.node_id
        self.name = terms.name
        self.timeout_s = terms.timeout_s
        self._outbox = outbox
        self._reports_data = reports_data
        self._forecast = forecast
        self._loop = asyncio.get_running_loop()
        self._data: DataReport | None = None
        self._data_changed = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()
        self._failure: SheepgroupError | None = None
        self._end = asyncio.create_task(self._listen(replies))

    def report_data(self, report: DataReport) -> None:
        """Says how the data is in the present term. It never waits, and any thread may call it."""
        if not self._reports_data:
            raise WrongState("Only a node that attached with reports_data=True may report on its data.")
        if report != self._data and not self._end.done():
            self._data = copy.copy(report)
            self._loop.call_soon_threadsafe(self._data_changed.set)

    async def ended(self) -> None:
        """Returns when the daemon has stopped; raises if it was lost, or after `fail`. Then stop serving."""
        if failure := await asyncio.shield(self._end) or self._failure:
            raise failure

    async def fail(self, reason: str) -> None:
        """Makes the node leave, with this reason in the epoch log, and ends the attachment."""
        self._failure = self._failure or SheepgroupError(reason or "the storage node failed")
        self._outbox.put(StorageReport(failure=str(self._failure)))
        self._outbox.close()

    async def _keep_reporting(self, report: ReportCallback, every_s: float) -> None:
        while True:
            await asyncio.sleep(every_s)
            try:
                self._outbox.put(await asyncio.to_thread(report))
            except Exception as error:
                return await self.fail(str(error) or type(error).__name__)

    async def _keep_sending_data(self) -> None:
        while await self._data_changed.wait():
            self._data_changed.clear()
            self._outbox.put(StorageReport(data=self._data, data_only=True))
            await asyncio.sleep(_DATA_GAP_S)

    async def _answer(self, request: ForecastRequest, forecast: Forecaster) -> None:
        try:
            answer = StorageReport(forecast=await forecast(request), data_only=True)
        except Exception as error:
            reason = limits.fit_text(str(error) or type(error).__name__, limits.MAX_SENTENCE_BYTES)
            answer = StorageReport(forecast=Forecast(reason=reason), data_only=True)
        answer.forecast.id = request.id
        self._outbox.put(answer)

    async def _listen(self, replies: AsyncIterator[group_pb2.Attachment]) -> SheepgroupError | None:
        try:
            async for reply in replies:
                if self._forecast and reply.HasField("forecast_request"):
                    self._spawn(self._answer(reply.forecast_request, self._forecast))
        except SheepgroupError as error:
            return error
        return None

    def _spawn(self, work: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)


@asynccontextmanager
async def attached(
    connection: Connection,
    group: GroupAsyncStub,
    store_address: str,
    report: ReportCallback,
    reports_data: bool,
    forecast: Forecaster | None,
) -> AsyncIterator[AsyncAttachment]:
    first = StorageReport(
        store_address=store_address, reports_data=reports_data, answers_forecasts=forecast is not None
    )
    first.MergeFrom(await asyncio.to_thread(report))
    outbox = Outbox[StorageReport]()
    outbox.put(first)
    async with aclosing(connection.replies(group.Attach(outbox.requests()), may_idle=True)) as replies:
        terms = await anext(replies, None)
        if terms is None:
            raise Unavailable(f"The node at {connection.address} is stopping.")
        attachment = AsyncAttachment(terms, replies, outbox, reports_data, forecast)
        attachment._spawn(attachment._keep_reporting(report, terms.report_every_s))
        attachment._spawn(attachment._keep_sending_data())
        try:
            yield attachment
        finally:
            for task in attachment._tasks:
                task.cancel()
            outbox.close()
            # A last report, such as a failure, must arrive before the call is cancelled.
            await asyncio.wait([attachment._end], timeout=terms.timeout_s)
            attachment._end.cancel()
            await asyncio.wait([attachment._end])
