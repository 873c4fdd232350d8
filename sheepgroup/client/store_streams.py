"""The client's end of a large transfer: the file that it comes from or goes to, and the range wanted."""

import asyncio
import os
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from typing import IO

from zlib_ng.zlib_ng import crc32

from sheepgroup.client.store_rules import BLOCK_BYTES
from sheepgroup.errors import InvalidInput, Unavailable
from sheepgroup.rpc.store_pb2 import ObjectInfo, UploadPart

Progress = Callable[[int, int], None]
"""Is told the bytes that are done, and those there are in all, or 0 if that is not known."""

_BLOCKS_AT_ONCE = 4


class Errand:
    """Work on a file in a thread, one piece at a time, while the event loop fetches the next piece."""

    def __init__(self) -> None:
        self._running: asyncio.Future[None] | None = None

    async def start[*Arguments](self, work: Callable[[*Arguments], None], *arguments: *Arguments) -> None:
        await self.finish()
        self._running = asyncio.get_running_loop().run_in_executor(None, work, *arguments)

    async def finish(self) -> None:
        if self._running:
            await asyncio.shield(self._running)

    async def aclose(self) -> None:
        """Waits even if it is cancelled: the thread cannot be, and the file must outlast it."""
        if not self._running:
            return
        ended, cancellation = asyncio.gather(self._running, return_exceptions=True), None
        while not ended.done():
            try:
                await asyncio.shield(ended)
            except asyncio.CancelledError as error:
                cancellation = error
        if cancellation:
            raise cancellation


class Source:
    def __init__(self, file: IO[bytes], progress: Progress | None) -> None:
        self._file, self._progress = file, progress
        self._first = b""
        self._resume_at: int | None = None
        self._size = 0
        self._read_on = False

    def _read_block(self) -> bytes:
        data = self._file.read(BLOCK_BYTES)
        while 0 < len(data) < BLOCK_BYTES and (more := self._file.read(BLOCK_BYTES - len(data))):
            data += more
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
        """From the start, each time that it is called."""
        if self._read_on:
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
            self._read_on = True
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
        self._writing = Errand()

    async def write(self, data: bytes) -> None:
        self._blocks.append(data)
        if len(self._blocks) == _BLOCKS_AT_ONCE:
            await self._hand_over()
        if self._progress:
            self._progress(self._wanted.done + len(data), self._wanted.size)

    async def _hand_over(self) -> None:
        blocks, self._blocks = self._blocks, []
        if blocks:
            await self._writing.start(self._write_all, blocks)

    def _write_all(self, blocks: list[bytes]) -> None:
        for data in blocks:
            # An unbuffered file may take only a part.
            while data and (written := self._file.write(data)) is not None and written < len(data):
                data = data[written:]

    async def flush(self) -> None:
        await self._hand_over()
        await self._writing.finish()

    async def aclose(self) -> None:
        await self._writing.aclose()
