"""Files that are durable when a call returns, and that say what format they are in."""

import errno
import os
import struct
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Protocol
lazy from concurrent.futures import ThreadPoolExecutor

from sheepgroup.errors import Damaged, SheepgroupError
from sheepgroup.folders import drop_cache, preallocate, sync_folder

FORMAT_VERSION = 2
DRAFT_SUFFIX = ".draft"
HOW_TO_MEND = "`sheepgroup epoch mend` copies it from a healthy node, or with --alone rebuilds it"

# The version stands twice, once inverted, so that damage does not pass for a newer format.
_PREAMBLE = struct.Struct("<12sHH")
PREAMBLE_BYTES = _PREAMBLE.size
_SPARE_BYTES = 1 << 20


class File(Protocol):
    """What the epoch log needs of a disk. The simulator has one that loses what was not synced."""

    def size(self) -> int: ...

    def read(self, offset: int, count: int) -> bytes: ...

    def write(self, offset: int, data: bytes) -> None: ...

    def truncate(self, size: int) -> None: ...

    def sync(self) -> None: ...

    def start_sync(self) -> Callable[[], None]:
        """Returns what waits for the sync, so that two files cost the time of one."""


class RealFile:
    def __init__(self, path: Path, *, writable: bool) -> None:
        self._file = open(path, "r+b" if writable else "rb", buffering=0)  # noqa: SIM115
        self._owned_bytes = 0

    def size(self) -> int:
        return os.fstat(self._file.fileno()).st_size

    def read(self, offset: int, count: int) -> bytes:
        return os.pread(self._file.fileno(), count, offset)

    def write(self, offset: int, data: bytes) -> None:
        self._own_room_past(offset + len(data))
        written = 0
        while written < len(data):
            written += os.pwrite(self._file.fileno(), data[written:], offset + written)

    def truncate(self, size: int) -> None:
        self._file.truncate(size)
        self._owned_bytes = 0

    def _own_room_past(self, end: int) -> None:
        """So that the node can go on through new terms when another program has filled the disk."""
        if end + _SPARE_BYTES > self._owned_bytes:
            wanted = max(end, self.size()) + _SPARE_BYTES + _SPARE_BYTES // 4
            with suppress(OSError):
                preallocate(self._file.fileno(), wanted)
                self._owned_bytes = wanted

    def sync(self) -> None:
        os.fdatasync(self._file.fileno())
        if not os.fstat(self._file.fileno()).st_nlink:
            raise OSError(errno.ENOENT, "The file has been deleted")

    def start_sync(self) -> Callable[[], None]:
        return self._syncer.submit(self.sync).result

    @cached_property
    def _syncer(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(1, "sync")

    def drop_cache(self) -> None:
        """Asks that reads show what the disk has, and not what a failed sync has left in memory."""
        drop_cache(self._file.fileno())


def preamble(magic: bytes) -> bytes:
    return _PREAMBLE.pack(magic, FORMAT_VERSION, FORMAT_VERSION ^ 0xFFFF)


def check_preamble(data: bytes, magic: bytes, name: str, remedy: str) -> int:
    """Returns the format."""
    if len(data) >= PREAMBLE_BYTES:
        found, version, inverted = _PREAMBLE.unpack_from(data)
        if found == magic and version ^ inverted == 0xFFFF:
            if version <= FORMAT_VERSION:
                return int(version)
            raise SheepgroupError(
                f"{name} has format {version}, newer than the format {FORMAT_VERSION} that this version "
                "of Sheepgroup reads; upgrade Sheepgroup."
            )
    raise Damaged(f"{name} is damaged: it does not begin as it should; {remedy}.")


def write_whole(path: Path, data: bytes) -> None:
    """After a crash the file is as it was, or holds all of `data`."""
    draft = path.with_name(path.name + DRAFT_SUFFIX)
    with open(draft, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
    sync_folder(path.parent)
