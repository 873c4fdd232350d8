"""Reads every copy on this node and marks the bad ones: slowly all the time, or at once for a check."""

import asyncio
import logging
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import aclosing, contextmanager

from msgspec.structs import replace

from sheepgroup.errors import Damaged, Unavailable
from sheepgroup.rpc.store_pb2 import File
from sheepgroup.store.core.throttle import Throttle
from sheepgroup.store.disk import Disk
from sheepgroup.store.index import Index
from sheepgroup.store.messages import Lookup, Refused, Row, ShardSummary
from sheepgroup.store.options import StoreOptions
from sheepgroup.store.transfers import Shortage, Transfers
from sheepgroup.store_protocol import SHARDS, shard_of

_PAGE_ROWS = 64
_LEAST_COST_BYTES = 16 << 10
_STAMP_COST_BYTES = 1 << 10
_NOTE_EVERY_S = 30.0
_LONGEST_WAIT_S = 30.0

log = logging.getLogger(__name__)


def _check_rows(index: Index, after: str, limit: int) -> list[Row]:
    """Only a row's record has a checksum, and not the columns by which the row is found."""
    rows = []
    for key, shard, record in index.scan(after and after + "\0", limit):
        rows.append(row := index.decode_row(record))
        if (key, shard) != (row.key, shard_of(row.key)):
            raise Damaged("a record in its database is filed under another key")
    return rows


def _check_summary(index: Index, shard: int) -> None:
    summary = index.summaries.get(shard) or ShardSummary()
    found = index.stamps(shard, "", summary.rows + 1)
    tombstones = sum(deleted for _, _, deleted, _ in found)
    missing = sum(missing and not deleted for _, _, deleted, missing in found)
    if (len(found), tombstones, missing) != (summary.rows, summary.tombstones, summary.missing):
        raise Damaged(f"its database has other rows of shard {shard} than were written")


def _check_stamps(index: Index, shard: int, after: str, limit: int) -> list[str]:
    """Checks the index by which recovery compares replicas, and returns the keys that it has met."""
    found = index.stamps(shard, after, limit)
    for key, stamp, *_ in found:
        if not (entry := index.find(key)) or entry.row.stamp != stamp:
            raise Damaged("an index of its database disagrees with a record")
    return [key for key, *_ in found]


async def _pace(throttle: Throttle | None, size: int) -> None:
    """Even without a throttle it yields, so that the node goes on serving."""
    await asyncio.sleep(throttle.reserve(size) if throttle else 0)


class Scrub:
    def __init__(
        self, disk: Disk, transfers: Transfers, options: StoreOptions, disk_changed: Callable[[], None]
    ) -> None:
        self._disk, self._transfers, self._options = disk, transfers, options
        self._disk_changed = disk_changed
        self._one_at_a_time = asyncio.Lock()

    async def now(self) -> None:
        async with self._one_at_a_time:
            after: str | None = ""
            while after is not None:
                after = await self._page(after, None)

    async def run_in_background(self) -> None:
        """Keeps its place on disk, so that restarts do not keep it from the last keys."""
        throttle = Throttle(self._options.scrub_bytes_per_s, time.monotonic)
        while every_s := self._options.scrub_every_s:
            superblock = self._disk.index.superblock
            if not superblock.scrubbed_through:
                await asyncio.sleep(min(superblock.scrubbed_ms / 1000 + every_s - time.time(), every_s))
            after: str | None = superblock.scrubbed_through
            while after is not None:
                note_at = time.monotonic() + _NOTE_EVERY_S
                while after is not None and time.monotonic() < note_at:
                    after = await self._page(after, throttle)
                if not self._note(after):
                    await asyncio.sleep(every_s if after is None else 0)

    def _note(self, after: str | None) -> bool:
        superblock, now_ms = self._disk.index.superblock, time.time_ns() // 1_000_000
        try:
            self._disk.save_superblock(replace(superblock, scrubbed_through=after or "", scrubbed_ms=now_ms))
        except Refused:
            return False
        return True

    async def _page(self, after: str, throttle: Throttle | None) -> str | None:
        with self._checking_database():
            rows = _check_rows(self._disk.index, after, _PAGE_ROWS)
        self._disk.handle([Lookup(row.key, with_data=True) for row in rows if not row.file])
        if self._disk.replica.damaged:
            self._disk_changed()
        for row in rows:
            if row.file:
                await self._file(row, throttle)
        cost = sum(_LEAST_COST_BYTES if row.file else max(row.size, _LEAST_COST_BYTES) for row in rows)
        await _pace(throttle, cost)
        if len(rows) == _PAGE_ROWS:
            return rows[-1].key
        for shard in range(SHARDS):
            await self._shard(shard, throttle)
        return None

    async def _shard(self, shard: int, throttle: Throttle | None) -> None:
        with self._checking_database():
            _check_summary(self._disk.index, shard)
            after = ""
            while keys := _check_stamps(self._disk.index, shard, after, _PAGE_ROWS):
                after = keys[-1]
                await _pace(throttle, len(keys) * _STAMP_COST_BYTES)

    @contextmanager
    def _checking_database(self) -> Iterator[None]:
        try:
            yield
        except (Damaged, sqlite3.DatabaseError) as error:
            # Text that is not UTF-8 gives an error without a code.
            if getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF != sqlite3.SQLITE_CORRUPT:
                raise
            why = str(error) if isinstance(error, Damaged) else "a page of its database is malformed"
            self._disk.mark_corrupt(why)
            raise Damaged(why) from None

    async def _file(self, row: Row, throttle: Throttle | None) -> None:
        """Waits while descriptors or memory are short, since a copy that was skipped would pass for good."""
        wait_s = 0.1
        while True:
            try:
                return await self._verify(row, throttle)
            except Shortage as shortage:
                log.warning("The scrub waits. %s", shortage)
            except Damaged, Unavailable, Refused:
                return None
            await asyncio.sleep(wait_s)
            wait_s = min(2 * wait_s, _LONGEST_WAIT_S)

    async def _verify(self, row: Row, throttle: Throttle | None) -> None:
        file = File(name=row.file, size=row.size, crc32=row.crc32)
        # The fault that made a copy look bad may have passed, and it may be the only one.
        recheck = not self._disk.replica.holder_of(row.file) and self._disk.index.owner(row.file) == row.key
        async with aclosing(self._transfers.blocks(file, even_if_bad=recheck)) as blocks:
            async for data, _ in blocks:
                await _pace(throttle, len(data))
        if recheck:
            self._disk.change(lambda: self._disk.replica.mark_intact(row))
            self._disk_changed()
