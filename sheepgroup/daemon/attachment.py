"""Keeps the node in its group only while its storage node is attached and reporting."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable

from sheepgroup.daemon.runner import Runner
from sheepgroup.errors import WrongState
from sheepgroup.limits import fit_text
from sheepgroup.rpc.address import split_address
from sheepgroup.rpc.group_pb2 import Attachment, StorageReport

REPORTS_PER_TIMEOUT = 4


class StorageAttachment:
    def __init__(self, runner: Runner, *, wanted: bool) -> None:
        self.report: StorageReport | None = None
        """The latest, while a storage node is attached."""
        self.failure = ""
        self._runner = runner
        self._wanted = wanted
        self._missed_reports = 0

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
        interval_s = context.timeout_s / REPORTS_PER_TIMEOUT
        self._take(first, first.store_address)
        reading = asyncio.create_task(self._read(reports, first.store_address))
        try:
            member = context.member
            await write(
                Attachment(
                    node_id=member.id,
                    name=member.name,
                    report_every_s=interval_s,
                    timeout_s=context.timeout_s,
                )
            )
            while not (reading.done() or finished.done()):
                await asyncio.wait(
                    (reading, finished), timeout=interval_s, return_when=asyncio.FIRST_COMPLETED
                )
                # Count missed intervals instead of reading the clock, or a pause of this daemon would look
                # like silence of the storage node.
                self._missed_reports += 1
                if self._missed_reports > REPORTS_PER_TIMEOUT:
                    self._withdraw(f"its storage node was silent for {context.timeout_s:.1f} s")
        finally:
            reading.cancel()
            self.report = None
            self._withdraw("its storage node is gone")

    async def _read(self, reports: AsyncIterator[StorageReport], store_address: str) -> None:
        async for report in reports:
            self._take(report, store_address)

    def _take(self, report: StorageReport, store_address: str) -> None:
        self.report, self._missed_reports = report, 0
        self.failure = fit_text(report.failure).rstrip(".")
        if self.failure:
            self._withdraw(f"its storage failed: {self.failure}")
        elif not self._runner.node.ready:
            self._runner.enter(store_address)

    def _withdraw(self, reason: str) -> None:
        node = self._runner.node
        if node.ready and not node.stopping:
            self._runner.step(lambda now: node.withdraw(now, reason))
