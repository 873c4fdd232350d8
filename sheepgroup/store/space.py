"""The free space of the store's disk: what may be written, and when the disk is called full."""

import logging
import math
import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sheepgroup.rpc.group_pb2 import SPACE_ENOUGH, SPACE_FULL, SPACE_NEARLY_FULL, Space
from sheepgroup.store.files import NO_ROOM
from sheepgroup.store.messages import Failure, Refusal

BALLAST_BYTES = 16 << 20
"""More than the write-ahead log, which a start writes again: a copy-on-write disk needs room for that."""
_ROW_BYTES = 8 << 10
"""What a write costs beside its data, in index pages and the write-ahead log."""
_USEFUL_BYTES = 1 << 20
_FULL_AFTER_ERROR_S = 10.0
_WARN_AGAIN_AFTER_S = 60.0

log = logging.getLogger(__name__)


def is_full(error: BaseException) -> bool:
    if isinstance(error, OSError):
        return error.errno in NO_ROOM
    return getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL


@contextmanager
def unless_full() -> Iterator[None]:
    """For work that may be skipped on a full disk."""
    try:
        yield
    except (OSError, sqlite3.OperationalError) as error:
        if not is_full(error):
            raise


class FreeSpace:
    """Puts stop at the reserve, which is kept for deletes and for the epoch log beside the store."""

    def __init__(self, folder: Path, reserve_bytes: int | None) -> None:
        self.name = "this node"
        self._folder = folder
        disk = os.statvfs(folder)
        usual = min(max(disk.f_blocks * disk.f_frsize // 20, 16 << 20), 1 << 30)
        self._reserve = usual if reserve_bytes is None else reserve_bytes
        self._floor = min(self._reserve // 2, 64 << 20)
        self._ballast = folder / "ballast"
        self._free_at_refusal: int | None = None
        self._error_at = -math.inf
        self._seen_at = {SPACE_NEARLY_FULL: -math.inf, SPACE_FULL: -math.inf}
        self.measure()

    def measure(self) -> None:
        disk = os.statvfs(self._folder)
        self.free = disk.f_bavail * disk.f_frsize

    def fits(self, size: int) -> bool:
        return self.free - size >= self._reserve

    def take(self, size: int) -> bool:
        if self.free - size < self._floor:
            return False
        self.free -= size + _ROW_BYTES
        return True

    def refuse(self) -> Refusal:
        """The answer to a write that does not fit. `check` takes note of it."""
        self._free_at_refusal = self.free
        return Refusal(Failure.FULL, f"The disk of {self.name} is full; delete objects, or add a node.")

    def note_error(self) -> None:
        """Call after ENOSPC or EDQUOT. A quota, or a lack of inodes, does not show in the free bytes."""
        self._error_at = time.monotonic()

    def check(self, used_bytes: int) -> Space.ValueType:
        """How full the disk is for a store of this size. Logs a warning when that has got worse."""
        self.measure()
        room, now = self.free - self._reserve, time.monotonic()
        # Not a share of the whole disk, most of which may belong to others.
        nearly_full = room < max(self._reserve, (room + used_bytes) // 10)
        # Large puts are refused well before the reserve is reached, so free space alone would never say full.
        refused = self._free_at_refusal is not None and self.free < self._free_at_refusal + _USEFUL_BYTES
        if not (nearly_full and refused):
            self._free_at_refusal = None
        if room < _USEFUL_BYTES or (nearly_full and refused) or now < self._error_at + _FULL_AFTER_ERROR_S:
            space = SPACE_FULL
        else:
            space = SPACE_NEARLY_FULL if nearly_full else SPACE_ENOUGH
        self._warn_once(space, room, now)
        return space

    def _warn_once(self, space: Space.ValueType, room: int, now: float) -> None:
        """A disk that hovers at a limit must not fill the log."""
        if space and now > self._seen_at[space] + _WARN_AGAIN_AFTER_S:
            how = "full, so puts that need this node are refused"
            if space == SPACE_NEARLY_FULL:
                how = f"nearly full: it has room for {room >> 20:,} MiB more"
            log.warning("The disk of %s is %s. Free some space, or add a node.", self._folder, how)
        self._seen_at |= {each: now for each in self._seen_at if each <= space}

    def create_ballast(self) -> None:
        """Room for a start on a full disk, and for file systems on which overwriting needs room."""
        self.measure()
        if self.fits(BALLAST_BYTES) and not self._ballast.exists():
            with unless_full(), self._ballast.open("wb") as file:
                os.posix_fallocate(file.fileno(), 0, BALLAST_BYTES)

    def drop_ballast(self) -> None:
        self._ballast.unlink(missing_ok=True)
        self.measure()
