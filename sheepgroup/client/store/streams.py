"""The client's end of a large transfer: the file that it comes from or goes to, and the range wanted."""

import asyncio
import os
import stat
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from typing import IO

from zlib_ng.zlib_ng import crc32

from sheepgroup.background_io import BackgroundIO
from sheepgroup.errors import InvalidInput, SheepgroupError, Unavailable
from sheepgroup.rpc.store_pb2 import ObjectInfo, UploadPart
from sheepgroup.store_protocol import BLOCK_BYTES
from sheepgroup.streams import descriptor_of, flush_all, read_some, write_all

Progress = Callable[[int, int], None]
"""Called with the bytes done so far and the total, which is 0 if it is not known."""

_BLOCKS_AT_ONCE = 4


class FileChanged(SheepgroupError):
    """A file was written to while it was put, and so was not stored."""


def _size_and_time(file: IO[bytes]) -> tuple[int, int] | None:
    """The size and mtime of a regular file, or None. Not the ctime, which a harmless chmod changes too."""
    # A spooled file has no name while it is in memory, and asking for its descriptor would move it to disk.
    if getattr(file, "name", None) is None or (descriptor := descriptor_of(file)) is None:
        return None
    status = os.fstat(descriptor)
    return (status.st_size, status.st_mtime_ns) if stat.S_ISREG(status.st_mode) else None


class Source:
    """Reads a file for an upload, and raises `FileChanged` if it is written to meanwhile."""

    def __init__(self, file: IO[bytes], progress: Progress | None) -> None:
        self._file, self._progress = file, progress
        self._first = b""
        self._resume_at: int | None = None
        self._size = 0
        self._read_past_first = False
        if _size_and_time(file):
            # Otherwise the first read would flush the caller's buffered writes, which looks like a change.
            flush_all(file)
        self._at_start = _size_and_time(file)

    def _read_block(self) -> bytes:
        data = read_some(self._file, BLOCK_BYTES)
        while 0 < len(data) < BLOCK_BYTES and (more := read_some(self._file, BLOCK_BYTES - len(data))):
            data += more
        if self._at_start and _size_and_time(self._file) != self._at_start:
            name = repr(self._file.name) if isinstance(self._file.name, str) else "The file"
            raise FileChanged(
                f"{name} changed while it was read, and was not stored. Put it when nothing writes to it."
            )
        return data

    def _read_blocks(self) -> list[bytes]:
        blocks = [self._read_block()]
        while len(blocks) < _BLOCKS_AT_ONCE and len(blocks[-1]) == BLOCK_BYTES:
            blocks.append(self._read_block())
        return blocks

    async def first_block(self) -> bytes:
        self._first = await asyncio.to_thread(self._read_block)
        self._size = len(self._first)
        if self._size == BLOCK_BYTES:
            self._size = 0
            with suppress(OSError):
                self._resume_at = self._file.tell()
                self._size = max(self._file.seek(0, os.SEEK_END) - self._resume_at, 0) + BLOCK_BYTES
                self._file.seek(self._resume_at)
        return self._first

    async def parts(self, key: str) -> AsyncGenerator[UploadPart]:
        """The parts of the upload. Each call starts from the first block again, for a retry."""
        if self._read_past_first:
            if self._resume_at is None:
                raise Unavailable("The upload was cut off, and its input cannot be read again.")
            self._file.seek(self._resume_at)
        part, blocks, done, checksum = UploadPart(key=key, expected_size=self._size), [self._first], 0, 0
        while True:
            for data in blocks:
                checksum = crc32(data, checksum)
                part.chunk.data, part.chunk.crc32, part.last = data, checksum, len(data) < BLOCK_BYTES
                yield part
                done += len(data)
                if self._progress:
                    self._progress(done, self._size)
                if part.last:
                    return
                part = UploadPart()
            self._read_past_first = True
            blocks = await asyncio.to_thread(self._read_blocks)


class Range:
    """How far a read has got, in one version of the object."""

    def __init__(self, offset: int, length: int | None) -> None:
        if offset < 0 or (length or 0) < 0:
            raise InvalidInput("The offset and the length of a range may not be negative.")
        self._wanted = offset, length
        self.version = ""
        self.offset = self.size = self.done = 0

    def restart(self, info: ObjectInfo) -> None:
        offset, length = self._wanted
        self.version, self.offset, self.done = info.version, min(offset, info.size), 0
        self.size = info.size - self.offset if length is None else min(length, info.size - self.offset)

    @property
    def left(self) -> int:
        return self.size - self.done


class Sink:
    """Writes to a file in a thread, while the next blocks arrive."""

    def __init__(self, file: IO[bytes], wanted: Range, progress: Progress | None) -> None:
        self._file, self._wanted, self._progress = file, wanted, progress
        self._blocks: list[bytes] = []
        self._writing = BackgroundIO()

    async def write(self, data: bytes) -> None:
        self._blocks.append(data)
        if len(self._blocks) == _BLOCKS_AT_ONCE:
            blocks, self._blocks = self._blocks, []
            await self._writing.start(self._write_all, blocks)
        if self._progress:
            self._progress(self._wanted.done + len(data), self._wanted.size)

    def _write_all(self, blocks: list[bytes]) -> None:
        for data in blocks:
            write_all(self._file, data)

    async def flush(self) -> None:
        await self._writing.start(self._write_last, self._blocks)
        await self._writing.finish()

    def _write_last(self, blocks: list[bytes]) -> None:
        self._write_all(blocks)
        flush_all(self._file)

    async def aclose(self) -> None:
        await self._writing.aclose()
