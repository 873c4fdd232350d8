"""What SQLite's write-ahead log needs before SQLite opens it after a crash."""

import fcntl
import shlex
import struct
import time
from pathlib import Path

from sheepgroup.errors import SheepgroupError
from sheepgroup.folders import drop_cache, write_again

BUSY_WAIT_S = 2.0
PAGE_BYTES = 4096

_HEADER = struct.Struct(">I4xI4x8s8s")
"""The magic number, the page size, the salt and the checksum."""
_FRAME = struct.Struct(">4xI8s8s")
"""A number that is 0 unless the frame commits, the salt and the checksum. A page follows."""
_CHECKSUM = struct.Struct(">II")
_SECTOR_BYTES = 512


def wal_of(database: Path) -> Path:
    return database.with_name(f"{database.name}-wal")


def rewrite_wal(database: Path) -> None:
    """Call before SQLite opens a database, or it may append to frames that a failed sync left unwritten.

    The database itself needs no writing: all pages that it may lack are in the write-ahead log, and the next
    checkpoint copies them again.
    """
    if database.exists() and wal_of(database).exists():
        with database.open("r+b") as file:
            _lock(file.fileno())
            drop_cache(file.fileno())
            write_again(wal_of(database))


def _lock(descriptor: int) -> None:
    """Conflicts with the lock that SQLite holds on an open database."""
    deadline = time.monotonic() + BUSY_WAIT_S
    while True:
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.02)


def check_wal(database: Path) -> None:
    """SQLite takes any bad frame for the torn end of the log, and drops the commits after it in silence."""
    wal = wal_of(database)
    if database.exists() and wal.exists() and (offset := _damage_in(wal.read_bytes())) is not None:
        raise SheepgroupError(
            f"{wal} is damaged at byte {offset}, and synced writes follow. Move the store away, and the node "
            "will be filled from the other copies. If there are none, keep a copy of the store; this gives "
            f"up those writes: truncate -s {offset} {shlex.quote(str(wal))}"
        )


def _damage_in(wal: bytes) -> int | None:
    """The offset of the first bad frame, if it is known to have been synced.

    Each checksum continues the one before it. So a frame that continues a commit was written after that
    commit had been synced, and all that lies before it with the same salt cannot be torn.
    """
    if len(wal) < _HEADER.size:
        return None
    magic, page_bytes, salt, last_checksum = _HEADER.unpack_from(wal)
    first_bad, pairs = None, struct.Struct(">II" if magic & 1 else "<II")
    if _checksum(pairs, bytes(8), wal[:24]) != last_checksum:
        # The header is synced before any frame is written. What it said has to be taken from elsewhere.
        first_bad, page_bytes, salt, pairs = 0, PAGE_BYTES, wal[40:48], struct.Struct("=II")
    frame_bytes, after_commit = _FRAME.size + page_bytes, False
    for offset in range(_HEADER.size, len(wal) - frame_bytes + 1, frame_bytes):
        commits, frame_salt, checksum = _FRAME.unpack_from(wal, offset)
        summed = wal[offset : offset + 8] + wal[offset + _FRAME.size : offset + frame_bytes]
        sound = frame_salt == salt and _checksum(pairs, last_checksum, summed) == checksum
        if first_bad is None:
            first_bad = None if sound else offset
        elif sound and after_commit:
            return first_bad
        # A write that tore between the commit field and the salt leaves an older frame's field there.
        trusted = sound or (frame_salt == salt and (offset + 8) % _SECTOR_BYTES != 0)
        last_checksum, after_commit = checksum, bool(commits) and trusted
    return None


def _checksum(pairs: struct.Struct, before: bytes, data: bytes) -> bytes:
    first, second = _CHECKSUM.unpack(before)
    for even, odd in pairs.iter_unpack(data):
        first = (first + even + second) & 0xFFFFFFFF
        second = (second + odd + first) & 0xFFFFFFFF
    return _CHECKSUM.pack(first, second)
