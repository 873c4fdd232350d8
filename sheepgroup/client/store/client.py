"""The asyncio client of the Store service."""

import asyncio
import builtins
import io
import math
import os
import random
import sys
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import aclosing, suppress
from typing import IO, Any, Self

import grpc
from zlib_ng.zlib_ng import crc32

from sheepgroup import errors
from sheepgroup import store_protocol as rules
from sheepgroup.client.connection import DEFAULT_TIMEOUT_S
from sheepgroup.client.store.request_stream import Retryable
from sheepgroup.client.store.routes import Routes
from sheepgroup.client.store.streams import Progress, Range, Sink, Source
from sheepgroup.rpc import store_pb2 as wire
from sheepgroup.rpc.credentials import Credentials
from sheepgroup.rpc.store_pb2 import ObjectInfo
lazy from sheepgroup.rpc.store_pb2_grpc import StoreAsyncStub

ABSENT = ""
"""As `if_version`: the object must not exist."""

_SLOWEST_BYTES_PER_S = 5 << 20
"""Extends the timeout of a large put, since a replica that missed the upload must copy it first."""
_TRANSFER_ATTEMPTS = 3


class Conflict(errors.WrongState):
    """A conditional write found another version, and changed nothing."""


_ERRORS: dict[int, type[errors.SheepgroupError]] = {
    wire.FAILURE_UNAVAILABLE: errors.Unavailable,
    wire.FAILURE_NOT_FOUND: errors.NotFound,
    wire.FAILURE_CONFLICT: Conflict,
    wire.FAILURE_FULL: errors.LimitReached,
    wire.FAILURE_DAMAGED: errors.Damaged,
    wire.FAILURE_INVALID: errors.InvalidInput,
    wire.FAILURE_DENIED: errors.Denied,
}


def _checked(reply: wire.Reply) -> wire.Reply:
    if reply.failure:
        raise _ERRORS.get(reply.failure, errors.SheepgroupError)(reply.reason)
    return reply


class AsyncStoreClient:
    """Finds the cluster through the node at `address`, or at any of several, or at SHEEPGROUP_NODE.

    A call is tried for `timeout` seconds, through any change of members. A write is applied once; after
    `Unavailable` it may or may not have been.
    """

    def __init__(
        self,
        address: str | Sequence[str] | None = None,
        credentials: Credentials | None = None,
        *,
        timeout: float = DEFAULT_TIMEOUT_S,
    ) -> None:
        seeds = [address] if isinstance(address, str) else [*address] if address else [None]
        self._routes = Routes(seeds, credentials, timeout)

    async def close(self) -> None:
        await self._routes.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def put(self, key: str, data: bytes, *, if_version: str | None = None) -> ObjectInfo:
        """With `if_version`, raises `Conflict` unless the object has that version, or is `ABSENT`."""
        if len(data) > rules.MAX_SMALL_BYTES:
            return await self.put_from(key, io.BytesIO(data), if_version=if_version)
        request = self._write_request(key, if_version)
        request.write.data, request.write.crc32 = data, crc32(data)
        return _checked(await self._routes.do(key, request, len(data), self._routes.timeout)).object

    async def put_from(
        self, key: str, source: IO[bytes], *, if_version: str | None = None, progress: Progress | None = None
    ) -> ObjectInfo:
        """Stores the rest of a binary file. Only one that can seek is sent again if its node fails.

        Raises `FileChanged`, and stores nothing, if the file is written to meanwhile.
        """
        request = self._write_request(key, if_version)
        upload = Source(source, progress)
        if len(first := await upload.first_block()) <= rules.MAX_SMALL_BYTES:
            return await self.put(key, first, if_version=if_version)
        for _ in range(_TRANSFER_ATTEMPTS):
            request.write.file.CopyFrom(await self._routes.retrying(lambda: self._upload(key, upload)))
            timeout_s = self._routes.timeout + request.write.file.size / _SLOWEST_BYTES_PER_S
            reply = await self._routes.do(key, request, 0, timeout_s)
            # The nodes that took the upload may have gone, or started again, before the put.
            if reply.failure != wire.FAILURE_DAMAGED:
                return _checked(reply).object
        raise errors.Unavailable(f"The upload of {key!r} was lost again and again. {reply.reason}")

    async def delete(self, key: str, *, if_version: str | None = None) -> None:
        """Raises `NotFound` if there is no such object."""
        request = self._write_request(key, if_version)
        request.write.delete = True
        _checked(await self._routes.do(key, request, 0, self._routes.timeout))

    @staticmethod
    def _write_request(key: str, if_version: str | None) -> wire.Request:
        request = wire.Request()
        write = request.write
        write.key, write.id = rules.check_key(key), os.urandom(rules.ID_BYTES)
        if if_version is not None:
            write.if_version = rules.check_version(if_version)
        return request

    async def _upload(self, key: str, source: Source) -> wire.File:
        address = self._routes.primary(key)
        call = self._routes.store(address).Upload()
        try:
            # A call that has failed refuses writes, and says why when it is awaited.
            with suppress(asyncio.InvalidStateError, Retryable):
                async with aclosing(source.parts(key)) as parts:
                    async for part in parts:
                        if part.key:
                            part.cluster_id = self._routes.cluster_id
                        await self._routes.watched(address, call.write(part))
                await self._routes.watched(address, call.done_writing())
                return await self._routes.watched(address, call, 6 * self._routes.timeout)
            return await self._routes.watched(address, call, 1)
        finally:
            call.cancel()

    async def stat(self, key: str) -> ObjectInfo:
        return (await self._lookup(key, head=True)).object

    async def _lookup(self, key: str, *, head: bool = False) -> wire.Reply:
        request = wire.Request(get=wire.Get(key=rules.check_key(key), head=head))
        return _checked(await self._routes.do(key, request, 0, self._routes.timeout))

    async def get(self, key: str, *, offset: int = 0, length: int | None = None) -> bytes:
        """The object, or a range of it, which is cut short at its end."""
        return (await self.get_with_info(key, offset=offset, length=length))[0]

    async def get_with_info(
        self, key: str, *, offset: int = 0, length: int | None = None
    ) -> tuple[bytes, ObjectInfo]:
        """The bytes with their version, as a conditional write needs it."""
        parts: builtins.list[bytes] = []

        async def keep(data: bytes) -> None:
            parts.append(data)

        info = await self._read(key, Range(offset, length), keep, parts.clear)
        return b"".join(parts), info

    async def get_into(
        self,
        key: str,
        sink: IO[bytes],
        *,
        offset: int = 0,
        length: int | None = None,
        stale: bool = False,
        progress: Progress | None = None,
    ) -> ObjectInfo:
        """Writes verified bytes of one version to a binary file. If it raises, those may be only a part.

        With `stale` it reads the newest copy that any node at hand has, which may be out of date.
        """
        wanted = Range(offset, length)
        async with aclosing(Sink(sink, wanted, progress)) as writer:
            info = await self._read(key, wanted, writer.write, None, stale=stale)
            await writer.flush()
        return info

    async def _read(
        self,
        key: str,
        wanted: Range,
        write: Callable[[bytes], Awaitable[None]],
        discard: Callable[[], None] | None,
        *,
        stale: bool = False,
    ) -> ObjectInfo:
        failures = 0
        while True:
            reply = await (self._lookup_stale(key) if stale else self._lookup(key))
            info = reply.object
            if info.version != wanted.version:
                if wanted.done and not discard:
                    raise errors.Unavailable(
                        f"The object {key!r} was replaced while it was read; get it again."
                    )
                if wanted.done and discard:
                    discard()
                wanted.restart(info)
                failures = 0
            if not reply.file:
                if crc32(data := reply.data) != info.crc32:
                    raise errors.Damaged(f"The bytes of {key!r} were damaged on their way.")
                await write(data[wanted.offset : wanted.offset + wanted.size])
                return info
            done_before = wanted.done
            try:
                await self._download(reply, wanted, write)
                return info
            except (errors.Unavailable, errors.Damaged) as error:
                failures = 1 if wanted.done > done_before else failures + 1
                if failures >= _TRANSFER_ATTEMPTS:
                    raise type(error)(f"Cannot read {key!r}. {error}") from None
                await asyncio.sleep(0.1 * failures)

    async def _download(
        self, reply: wire.Reply, wanted: Range, write: Callable[[bytes], Awaitable[None]]
    ) -> None:
        """Tries each node that holds the file, resuming at the byte where the one before failed."""
        file = wire.File(name=reply.file, size=reply.object.size, crc32=reply.object.crc32)
        failure: errors.SheepgroupError = Retryable("No node holds it.")
        for address in reply.holders:
            request = wire.DownloadRequest(file=file, offset=wanted.offset + wanted.done, length=wanted.left)
            call, checksum = self._routes.store(address).Download(request), 0
            try:
                while wanted.left:
                    chunk: Any = await self._routes.watched(address, call.read())
                    if chunk is grpc.aio.EOF:
                        raise Retryable(f"The storage node at {address} stopped short.")
                    checksum = crc32(data := chunk.data, checksum)
                    whole = request.length == file.size and len(data) == wanted.left
                    if checksum != chunk.crc32 or (whole and checksum != file.crc32):
                        raise errors.Damaged(f"The bytes from {address} were damaged on their way.")
                    await write(data)
                    wanted.done += len(data)
                return
            except (errors.Unavailable, errors.Damaged) as error:
                failure = error
            finally:
                call.cancel()
        raise failure

    async def _lookup_stale(self, key: str) -> wire.Reply:
        rules.check_key(key)
        info = await self._routes.info(self._routes.seeds[0])
        self._routes.pin_cluster(info.last.cluster_id)
        # Strangers have another epoch history, so their versions cannot be compared with the members'.
        strangers = {node.id for node in info.strangers}
        nodes = [info.node] if info.node.id in strangers else [info.node, *info.present, *info.last.members]
        asked = {
            (node.store_address, node.id)
            for node in nodes
            if node.store_address and (node.id == info.node.id or node.id not in strangers)
        }

        async def ask(address: str, node_id: str) -> tuple[str, wire.Reply]:
            request = wire.Get(key=key, node_id=node_id)
            try:
                return address, await self._routes.watched(
                    address, self._routes.store(address).GetStale(request), 2
                )
            except errors.Unavailable:
                return address, wire.Reply()

        answers = await asyncio.gather(*(ask(address, node_id) for address, node_id in sorted(asked)))
        replies = [(address, reply) for address, reply in answers if reply.object.version]
        if not replies:
            raise errors.Unavailable(f"No node at hand has a copy of {key!r}.")
        newest = max((reply for _, reply in replies), key=lambda reply: reply.object.version)
        newest.holders.extend(
            address for address, reply in replies if reply.object.version == newest.object.version
        )
        return _checked(newest)

    async def _call[R: (wire.ListRequest, wire.Get, wire.HealthRequest, wire.CheckRequest), T](
        self,
        method: Callable[[StoreAsyncStub], Callable[[R], Awaitable[T]]],
        request: R,
        key: str = "",
        timeout_s: float | None = None,
    ) -> T:
        """Calls the key's primary, or any node."""

        async def attempt() -> T:
            address = self._routes.primary(key) if key else random.choice(self._routes.stores)
            request.cluster_id = self._routes.cluster_id
            return await self._routes.watched(
                address, method(self._routes.store(address))(request), timeout_s
            )

        return await self._routes.retrying(attempt)

    async def list_page(
        self, prefix: str = "", *, after: str = "", limit: int = rules.MAX_PAGE_OBJECTS
    ) -> wire.Page:
        """Go on from `next_after` until that is empty."""
        if limit < 1:
            raise errors.InvalidInput(f"A page has at least one object, not {limit}.")
        request = wire.ListRequest(
            prefix=rules.check_key(prefix, kind="prefix", may_be_empty=True),
            after=rules.check_key(after, may_be_empty=True),
            limit=min(limit, rules.MAX_PAGE_OBJECTS),
        )
        return await self._call(lambda store: store.List, request)

    async def list(
        self, prefix: str = "", *, after: str = "", limit: int = sys.maxsize
    ) -> AsyncGenerator[ObjectInfo]:
        """Up to `limit` objects whose keys have the prefix and follow `after`, in the order of the bytes."""
        async for page in self.pages(prefix, after=after, limit=limit):
            for info in page.objects:
                yield info

    async def pages(
        self, prefix: str = "", *, after: str = "", limit: int = sys.maxsize
    ) -> AsyncGenerator[wire.Page]:
        """As `list`, a page at a time."""
        while True:
            page = await self.list_page(prefix, after=after, limit=limit)
            after, limit = page.next_after, limit - len(page.objects)
            yield page
            if not (after and limit):
                return

    async def locate(self, key: str) -> wire.Location:
        request = wire.Get(key=rules.check_key(key))
        return await self._call(lambda store: store.Locate, request, key)

    async def health(self, without: str = "") -> wire.StoreHealth:
        """With a node's id, it also says what giving that node up would lose."""
        return await self._call(lambda store: store.Health, wire.HealthRequest(without=without))

    async def check(self) -> wire.CheckResult:
        """Verifies and repairs every copy. It takes as long as reading all the data."""
        return await self._call(lambda store: store.Check, wire.CheckRequest(), timeout_s=math.inf)
