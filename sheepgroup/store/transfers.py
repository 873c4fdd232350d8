"""Moves files: from a client, to a client, and from one node to another."""

import asyncio
import logging
import os
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Sequence
from contextlib import aclosing, suppress

import grpc
from zlib_ng.zlib_ng import crc32

from sheepgroup.background_io import BackgroundIO
from sheepgroup.errors import Damaged, InvalidInput, LimitReached, SheepgroupError, Unavailable
from sheepgroup.rpc.channels import explain
from sheepgroup.rpc.store_pb2 import Chunk, DownloadRequest, File, UploadPart
from sheepgroup.store.core.throttle import Throttle
from sheepgroup.store.disk import Disk
from sheepgroup.store.files import Block, Reader, Writer, is_shortage
from sheepgroup.store.links import Link
from sheepgroup.store.messages import Done, Failure, Pull, Refusal, Refused
from sheepgroup.store.options import StoreOptions
from sheepgroup.store.space import is_full
from sheepgroup.store_protocol import BLOCK_BYTES

FROM_PEER = ("sheepgroup-peer", "1")
"""Marks a download as one between storage nodes, which the metrics of clients' requests leave out."""

_BLOCKS_AT_ONCE = 4
_PULLS_AT_ONCE = 8
_SYNC_EVERY_BYTES = 16 << 20
"""A long backlog of dirty pages would stall every other sync on the disk."""

log = logging.getLogger(__name__)


class Shortage(Unavailable):
    """The node is out of descriptors or memory, so the same work may succeed later."""


class Transfers:
    def __init__(
        self,
        disk: Disk,
        options: StoreOptions,
        link_to: Callable[[str], Link | None],
        disk_changed: Callable[[], None],
    ) -> None:
        self._disk, self._options = disk, options
        self._link_to, self._disk_changed = link_to, disk_changed
        self._expiries: dict[bytes, asyncio.TimerHandle] = {}
        self._pulls: dict[bytes, asyncio.Task[Done | Refusal]] = {}
        self._unthrottled: set[bytes] = set()
        """The pulls for which a client waits."""
        self._throttle = Throttle(options.recovery_bytes_per_s, time.monotonic)
        self._pull_slots = asyncio.Semaphore(_PULLS_AT_ONCE)

    async def receive(self, name: bytes, blocks: AsyncIterator[Block], expected_size: int) -> File:
        """Stages a file: verified, synced, and dropped again unless a row claims it in time."""
        try:
            self._need_room(expected_size)
            writer = self._disk.files.create()
            try:
                await self._fill(writer, blocks)
                self._disk.change(lambda: self._disk.index.add_file(name))
                self._disk.files.place(writer, name)
                self._disk.replica.staged[name] = writer.size, writer.crc32
                self._keep_staged(name)
            finally:
                async with aclosing(BackgroundIO()) as closing:
                    await closing.start(writer.close)
                    await closing.finish()
        except (OSError, Refused) as error:
            if isinstance(error, OSError) and is_shortage(error):
                raise Shortage(f"{self._disk.space.name} cannot write the file: {error.strerror}.") from None
            if isinstance(error, OSError) and not is_full(error):
                raise
            self._disk.space.note_error()
            raise LimitReached(self._disk.space.refuse().reason) from None
        return File(name=name, size=writer.size, crc32=writer.crc32)

    def _need_room(self, size: int) -> None:
        self._disk.space.measure()
        if not self._disk.space.fits(size):
            raise LimitReached(self._disk.space.refuse().reason)

    async def _fill(self, writer: Writer, blocks: AsyncIterator[Block]) -> None:
        """Receives, writes and syncs side by side."""
        batch: list[Block] = []
        async with aclosing(BackgroundIO()) as writing, aclosing(BackgroundIO()) as syncing:
            synced = 0
            async for block in blocks:
                batch.append(block)
                if len(batch) == _BLOCKS_AT_ONCE:
                    self._need_room(_BLOCKS_AT_ONCE * BLOCK_BYTES)
                    await writing.start(writer.write, batch)
                    batch = []
                    if writer.size - synced >= _SYNC_EVERY_BYTES:
                        synced = writer.size
                        await syncing.start(writer.sync)
            await writing.start(writer.write, batch)
            await writing.finish()
            await syncing.start(writer.sync)
            await syncing.finish()

    def _keep_staged(self, name: bytes) -> None:
        if timer := self._expiries.pop(name, None):
            timer.cancel()
        self._expiries[name] = asyncio.get_running_loop().call_later(
            self._options.upload_s, self.discard, name
        )
        if len(self._expiries) > 2 * len(self._disk.replica.staged) + 64:
            for claimed in self._expiries.keys() - self._disk.replica.staged.keys():
                self._expiries.pop(claimed).cancel()

    def discard(self, name: bytes) -> None:
        if timer := self._expiries.pop(name, None):
            timer.cancel()
        if self._disk.replica.staged.pop(name, None):
            self._disk.replica.files_changed = True
            self._disk_changed()

    async def blocks(
        self, file: File, first: int = 0, end: int | None = None, *, even_if_bad: bool = False
    ) -> AsyncGenerator[Block]:
        """Verified blocks. A copy that turns out to be bad is marked for repair."""
        replica = self._disk.replica
        if not (even_if_bad or replica.has_file(file.name, file.size, file.crc32)):
            raise Unavailable(f"{self._disk.space.name} has no good copy of this version of the object.")
        try:
            reader = Reader(self._disk.files.path(file.name), file.size, file.crc32)
            try:
                end = reader.blocks if end is None else end
                for number in range(first, end, _BLOCKS_AT_ONCE):
                    for block in await asyncio.to_thread(
                        reader.read, number, min(_BLOCKS_AT_ONCE, end - number)
                    ):
                        yield block
            finally:
                reader.close()
        except OSError as error:
            raise Shortage(f"{self._disk.space.name} cannot read the file: {error.strerror}.") from None
        except Damaged as damage:
            if not even_if_bad:
                self.discard(file.name)
            if row := replica.holder_of(file.name):
                with suppress(Refused):
                    self._disk.change(lambda: replica.mark_damaged(row))
                self._disk_changed()
            raise Damaged(f"The copy on {self._disk.space.name} is damaged: {damage}.") from None

    async def chunks(self, request: DownloadRequest) -> AsyncGenerator[Chunk]:
        file, offset = request.file, request.offset
        end = min(offset + request.length, file.size) if request.HasField("length") else file.size
        if offset >= end:
            return
        position, checksum = offset - offset % BLOCK_BYTES, 0
        async with aclosing(self.blocks(file, position // BLOCK_BYTES, -(-end // BLOCK_BYTES))) as blocks:
            async for data, stored in blocks:
                part = data[max(offset - position, 0) : end - position]
                position += len(data)
                checksum = stored if not offset and position <= end else crc32(part, checksum)
                yield Chunk(data=part, crc32=checksum)

    async def pull(self, pull: Pull) -> Done | Refusal:
        """One copy runs for each file, and goes on through changes of term."""
        name = pull.file
        if name not in self._pulls:
            if self._disk.replica.has_file(name, pull.size, pull.crc32):
                return Done()
            self._pulls[name] = asyncio.create_task(self._pull(pull))
        if not pull.throttled:
            self._unthrottled.add(name)
        return await asyncio.shield(self._pulls[name])

    async def _pull(self, pull: Pull) -> Done | Refusal:
        refusal = Refusal(Failure.DAMAGED, "No node has a good copy of the file.")
        try:
            for holder in pull.holders:
                if not (link := self._link_to(holder)):
                    continue
                try:
                    async with self._pull_slots, aclosing(self._download(link, pull)) as blocks:
                        await self.receive(pull.file, blocks, pull.size)
                    return Done()
                except LimitReached as full:
                    return Refusal(Failure.FULL, str(full))
                except SheepgroupError as error:
                    log.info("Cannot copy a file from %s. %s", link.peer.name, error)
            return refusal
        finally:
            del self._pulls[pull.file]
            self._unthrottled.discard(pull.file)

    async def _download(self, link: Link, pull: Pull) -> AsyncGenerator[Block]:
        if link.closed.is_set():
            raise Unavailable("It has left the cluster.")
        call = link.store.Download(
            DownloadRequest(file=File(name=pull.file, size=pull.size, crc32=pull.crc32)),
            metadata=(FROM_PEER,),
        )
        size = checksum = 0
        try:
            async for chunk in call:
                data, checksum = chunk.data, chunk.crc32
                size += len(data)
                yield data, checksum
                if pull.file not in self._unthrottled:
                    await asyncio.sleep(self._throttle.reserve(len(data)))
        except grpc.aio.AioRpcError as error:
            raise explain(error, link.peer.store_address) from None
        except asyncio.CancelledError:
            if not link.closed.is_set():
                raise
            raise Unavailable("It has left the cluster.") from None
        finally:
            call.cancel()
        if (size, checksum) != (pull.size, pull.crc32):
            raise Damaged("It sent other bytes than were asked for.")


class Tee:
    """Passes an upload on to another replica. If that fails, the replica pulls the file later."""

    def __init__(self, link: Link) -> None:
        self._parts: asyncio.Queue[bytes] = asyncio.Queue(_BLOCKS_AT_ONCE)
        """Encoded, and then an empty one for the end."""
        self._full: LimitReached | None = None
        self._task = asyncio.create_task(self._stage(link))

    async def _stage(self, link: Link) -> None:
        async def parts() -> AsyncIterator[bytes]:
            while part := await self._parts.get():
                yield part

        try:
            await link.stage(parts())
        except grpc.aio.AioRpcError as error:
            if isinstance(explained := explain(error, link.peer.store_address), LimitReached):
                self._full = explained
        finally:
            while not self._parts.empty():
                self._parts.get_nowait()
            # gRPC's task that reads `parts` outlives a call that the other side has ended.
            self._parts.put_nowait(b"")

    async def write(self, part: bytes) -> None:
        if not self._task.done():
            await self._parts.put(part)
        if self._full:
            raise self._full

    async def finish(self) -> None:
        await self.write(b"")
        await asyncio.wait([self._task])
        if self._full:
            raise self._full

    def cancel(self) -> None:
        self._task.cancel()


async def uploaded_blocks(
    part: UploadPart, rest: AsyncIterator[UploadPart], tees: Sequence[Tee]
) -> AsyncIterator[Block]:
    while True:
        data = part.chunk.data
        if len(data) > BLOCK_BYTES or (len(data) < BLOCK_BYTES and not part.last):
            raise InvalidInput(f"Each part of an upload but the last must have exactly {BLOCK_BYTES} bytes.")
        encoded = part.SerializeToString() if tees else b""
        for tee in tees:
            await tee.write(encoded)
        yield data, part.chunk.crc32
        if part.last:
            return
        if not (following := await anext(rest, None)):
            raise InvalidInput("The upload ended before its last part, so nothing was stored.")
        part = following


def close_all(descriptors: Iterable[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)
