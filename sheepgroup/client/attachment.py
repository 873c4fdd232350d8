"""A storage node's tie to its group daemon: the node is a member while this lasts."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager

from sheepgroup.client.connection import Connection, Outbox
from sheepgroup.errors import SheepgroupError, Unavailable
from sheepgroup.rpc import group_pb2
from sheepgroup.rpc.group_pb2 import StorageReport
lazy from sheepgroup.rpc.group_pb2_grpc import GroupAsyncStub

Reporter = Callable[[], StorageReport]


class AsyncAttachment:
    def __init__(
        self, terms: group_pb2.Attachment, replies: AsyncIterator[object], outbox: Outbox[StorageReport]
    ) -> None:
        self.node_id = terms.node_id
        self.name = terms.name
        self.timeout_s = terms.timeout_s
        self._outbox = outbox
        self._failure: SheepgroupError | None = None
        self._end = asyncio.create_task(_failure_of(replies))

    async def ended(self) -> None:
        """Returns when the daemon has stopped; raises if it was lost, or after `fail`. Then stop serving."""
        if failure := await asyncio.shield(self._end) or self._failure:
            raise failure

    async def fail(self, reason: str) -> None:
        """Makes the node leave, with this reason in the epoch log, and ends the attachment."""
        self._failure = self._failure or SheepgroupError(reason or "the storage node failed")
        self._outbox.put(StorageReport(failure=str(self._failure)))
        self._outbox.close()

    async def _keep_reporting(self, report: Reporter, every_s: float) -> None:
        while True:
            await asyncio.sleep(every_s)
            try:
                self._outbox.put(await asyncio.to_thread(report))
            except Exception as error:
                return await self.fail(str(error) or type(error).__name__)


async def _failure_of(replies: AsyncIterator[object]) -> SheepgroupError | None:
    try:
        async for _ in replies:
            pass
    except SheepgroupError as error:
        return error
    return None


@asynccontextmanager
async def attached(
    connection: Connection, group: GroupAsyncStub, store_address: str, report: Reporter
) -> AsyncIterator[AsyncAttachment]:
    first = StorageReport(store_address=store_address)
    first.MergeFrom(await asyncio.to_thread(report))
    outbox = Outbox[StorageReport]()
    outbox.put(first)
    async with aclosing(connection.replies(group.Attach(outbox.requests()), may_idle=True)) as replies:
        terms = await anext(replies, None)
        if terms is None:
            raise Unavailable(f"The node at {connection.address} is stopping.")
        attachment = AsyncAttachment(terms, replies, outbox)
        reporting = asyncio.create_task(attachment._keep_reporting(report, terms.report_every_s))
        try:
            yield attachment
        finally:
            reporting.cancel()
            outbox.close()
            # A last report, such as a failure, must arrive before the call is cancelled.
            await asyncio.wait([attachment._end], timeout=terms.timeout_s)
            attachment._end.cancel()
            await asyncio.wait([attachment._end])
