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
from sheepgroup.store.disk import Disk
from sheepgroup.store.messages import Lookup, Refused, Row, Tally
from sheepgroup.store.options import StoreOptions
from sheepgroup.store.shelf import Shelf
from sheepgroup.store.transfers import Shortage, Throttle, Transfers
from sheepgroup.store_protocol import SHARDS, shard_of

_PAGE_ROWS = 64
_LEAST_COST_BYTES = 16 << 10
_STAMP_COST_BYTES = 1 << 10
_NOTE_EVERY_S = 30.0
_LONGEST_WAIT_S = 30.0

log = logging.getLogger(__name__)


def _check_rows(shelf: Shelf, after: str, limit: int) -> list[Row]:
    """Only a row's record has a checksum, and not the columns by which the row is found."""
    rows = []
    for key, shard, record in shelf.scan(after and after + "\0", limit):
        rows.append(row := shelf.open_record(record))
        if (key, shard) != (row.key, shard_of(row.key)):
            raise Damaged("a record in its database is filed under another key")
    return rows


def _check_tally(shelf: Shelf, shard: int) -> None:
    tally = shelf.tallies.get(shard) or Tally()
    found = shelf.stamps(shard, "", tally.rows + 1)
    tombstones = sum(deleted for _, _, deleted, _ in found)
    hollow = sum(hollow and not deleted for _, _, deleted, hollow in found)
    if (len(found), tombstones, hollow) != (tally.rows, tally.tombstones, tally.hollow):
        raise Damaged(f"its database has other rows of shard {shard} than were written")


def _check_stamps(shelf: Shelf, shard: int, after: str, limit: int) -> list[str]:
    """Checks the index by which recovery compares replicas, and returns the keys that it has met."""
    found = shelf.stamps(shard, after, limit)
    for key, stamp, *_ in found:
        if not (entry := shelf.find(key)) or entry.row.stamp != stamp:
            raise Damaged("an index of its database disagrees with a record")
    return [key for key, *_ in found]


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

    async def slowly(self) -> None:
        """Keeps its place on disk, so that restarts do not keep it from the last keys."""
        throttle = Throttle(self._options.scrub_bytes_per_s)
        while every_s := self._options.scrub_every_s:
            label = self._disk.shelf.label
            if not label.scrubbed_through:
                await asyncio.sleep(min(label.scrubbed_ms / 1000 + every_s - time.time(), every_s))
            after: str | None = label.scrubbed_through
            while after is not None:
                note_at = time.monotonic() + _NOTE_EVERY_S
                while after is not None and time.monotonic() < note_at:
                    after = await self._page(after, throttle)
                if not self._note(after):
                    await asyncio.sleep(every_s if after is None else 0)

    def _note(self, after: str | None) -> bool:
        label, now_ms = self._disk.shelf.label, time.time_ns() // 1_000_000
        try:
            self._disk.relabel(replace(label, scrubbed_through=after or "", scrubbed_ms=now_ms))
        except Refused:
            return False
        return True

    async def _page(self, after: str, throttle: Throttle | None) -> str | None:
        with self._checking_database():
            rows = _check_rows(self._disk.shelf, after, _PAGE_ROWS)
        self._disk.handle([Lookup(row.key, with_data=True) for row in rows if not row.file])
        if self._disk.replica.damaged:
            self._disk_changed()
        for row in rows:
            if row.file:
                await self._file(row, throttle)
        cost = sum(_LEAST_COST_BYTES if row.file else max(row.size, _LEAST_COST_BYTES) for row in rows)
        await (throttle.admit(cost) if throttle else asyncio.sleep(0))
        if len(rows) == _PAGE_ROWS:
            return rows[-1].key
        for shard in range(SHARDS):
            await self._shard(shard, throttle)
        return None

    async def _shard(self, shard: int, throttle: Throttle | None) -> None:
        with self._checking_database():
            _check_tally(self._disk.shelf, shard)
            after = ""
            while keys := _check_stamps(self._disk.shelf, shard, after, _PAGE_ROWS):
                after = keys[-1]
                await (throttle.admit(len(keys) * _STAMP_COST_BYTES) if throttle else asyncio.sleep(0))

    @contextmanager
    def _checking_database(self) -> Iterator[None]:
        try:
            yield
        except (Damaged, sqlite3.DatabaseError) as error:
            # Text that is not UTF-8 gives an error without a code.
            if getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF != sqlite3.SQLITE_CORRUPT:
                raise
            why = str(error) if isinstance(error, Damaged) else "a page of its database is malformed"
            self._disk.mark_unsound(why)
            raise Damaged(why) from None

    async def _file(self, row: Row, throttle: Throttle | None) -> None:
        """Outwaits a shortage, since a copy that was skipped would pass for good."""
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
        retrial = not self._disk.replica.holder_of(row.file) and self._disk.shelf.owner(row.file) == row.key
        async with aclosing(self._transfers.blocks(file, even_if_bad=retrial)) as blocks:
            async for data, _ in blocks:
                if throttle:
                    await throttle.admit(len(data))
        if retrial:
            self._disk.change(lambda: self._disk.replica.acquit(row))
            self._disk_changed()
