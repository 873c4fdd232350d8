"""The blocks that the database owns ahead of its needs, so that it can change on a disk that others fill.

Giving up a ballast is not enough: a program that is filling the disk takes that room at once.
"""

import os
import sqlite3
from pathlib import Path

from sheepgroup.folders import preallocate
from sheepgroup.store.space import is_full
from sheepgroup.store.wal import PAGE_BYTES, wal_of

WAL_BYTES = 8 << 20
"""The write-ahead log is checkpointed when it outgrows this, and then cut back to it."""
SPARE_PAGES = 256
"""The least room that the database keeps for deletes and new terms."""

_OWNED_WAL_BYTES = WAL_BYTES + 2 * SPARE_PAGES * PAGE_BYTES
_NO_LIMIT = 0xFFFFFFFE


class Preallocation:
    def __init__(self, database: sqlite3.Connection, path: Path) -> None:
        self._database = database
        self._file, self._wal = (each.open("r+b", buffering=0) for each in (path, wal_of(path)))
        self._owned_pages = 0

    def close(self) -> None:
        """Close the database first. Closing any descriptor of its file drops SQLite's lock."""
        self._file.close()
        self._wal.close()

    def _pragma(self, text: str) -> int:
        return int(self._database.execute(f"PRAGMA {text}").fetchone()[0])

    def renew(self) -> None:
        """Call after each commit. It takes what room there is, and a full disk is no error."""
        if (pages := self._pragma("page_count")) + SPARE_PAGES >= self._owned_pages:
            ample = pages + 3 * SPARE_PAGES
            # The lesser may be there already, from before a restart.
            for wanted in (ample, pages + SPARE_PAGES):
                if _take(self._file.fileno(), wanted * PAGE_BYTES):
                    self._owned_pages = wanted
                    break
            # A page with no block would fail every checkpoint, and so in the end every commit.
            limit = _NO_LIMIT if self._owned_pages == ample else max(pages, self._owned_pages)
            self._pragma(f"max_page_count = {limit}")
        if os.fstat(self._wal.fileno()).st_blocks * 512 < _OWNED_WAL_BYTES:
            _take(self._wal.fileno(), _OWNED_WAL_BYTES)

    def secure(self) -> None:
        """Turns the blocks past the database's end into free pages, which a checkpoint does not give up."""
        free, past_end = self._pragma("freelist_count"), self._owned_pages - self._pragma("page_count")
        # The row and the pointer maps need a few pages too.
        if (pages := min(SPARE_PAGES, free + past_end) - 8) > free:
            with self._database as database:
                row = database.execute("INSERT INTO bodies VALUES (NULL, zeroblob(?))", (pages * PAGE_BYTES,))
                database.execute("DELETE FROM bodies WHERE id = ?", (row.lastrowid,))

    def checkpointed(self) -> None:
        """A checkpoint truncates the database, which frees the blocks past its end."""
        self._owned_pages = 0
        self.renew()


def _take(descriptor: int, size: int) -> bool:
    disk = os.fstatvfs(descriptor)
    # Asking in vain is slow: ext4 commits its journal several times before it gives up.
    if size - os.fstat(descriptor).st_blocks * 512 > disk.f_bavail * disk.f_frsize:
        return False
    try:
        preallocate(descriptor, size)
    except OSError as error:
        if not is_full(error):
            raise
        return False
    return True
