"""The Store and StorePeer services."""

import asyncio
import functools
import os
import sqlite3
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import aclosing, contextmanager, nullcontext, suppress
from typing import Any

from sheepgroup import errors
from sheepgroup import store_protocol as rules
from sheepgroup.rpc import group_pb2 as group
from sheepgroup.rpc import store_pb2 as wire
from sheepgroup.rpc.batches import BatchQueue
from sheepgroup.rpc.credentials import Role
from sheepgroup.rpc.server import Context, caller_role, requires
from sheepgroup.store import translate
from sheepgroup.store.core import listing, stats
from sheepgroup.store.core.router import TermState
from sheepgroup.store.messages import ANSWERS, REQUESTS, STAMP_BYTES, Failure, Found, Lookup, Message, Refusal
from sheepgroup.store.metrics import cause_of_refusal, measured
from sheepgroup.store.node import StorageNode
from sheepgroup.store.transfers import FROM_PEER, Tee, uploaded_blocks

_STREAM_IN_FLIGHT = 256
_NODE_IN_FLIGHT = 768
_UPLOADS_AT_ONCE = 16
_DOWNLOADS_AT_ONCE = 48
_CHANGE_WAIT_S = 0.5
_READ_ONLY = Refusal(Failure.DENIED, "A write needs the role writer, and the certificate is for reader.")


async def _side_by_side(reading: Coroutine[Any, Any, None], writing: Coroutine[Any, Any, None]) -> None:
    """Runs both until one of them ends."""
    tasks = asyncio.create_task(reading), asyncio.create_task(writing)
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        # A write fails only because the caller has gone, so its exception is fetched and dropped.
        if tasks[1] in done and not tasks[1].cancelled():
            tasks[1].exception()
        if tasks[0] in done:
            tasks[0].result()
    finally:
        for task in tasks:
            task.cancel()


class _Window:
    """Bounds the requests in flight. A batch is let in whole."""

    def __init__(self, size: int) -> None:
        self._size, self.used = size, 0
        self._freed = asyncio.Event()

    async def until_below(self, size: int = 0) -> None:
        while self.used >= (size or self._size):
            self._freed.clear()
            await self._freed.wait()

    def free(self, count: int) -> None:
        self.used -= count
        self._freed.set()


@contextmanager
def _on_disk(node: StorageNode) -> Iterator[None]:
    try:
        yield
    except (OSError, sqlite3.DatabaseError) as error:
        node.fail(error)
        raise errors.Unavailable(f"The disk of {node.disk.space.name} has failed.") from None


async def _stage(
    node: StorageNode, first: wire.UploadPart, rest: AsyncIterator[wire.UploadPart], tees: list[Tee]
) -> wire.File:
    with _on_disk(node):
        file = await node.transfers.receive(
            first.file, uploaded_blocks(first, rest, tees), first.expected_size
        )
    file.node = node.router.node
    return file


async def _first_part(parts: AsyncIterator[wire.UploadPart]) -> wire.UploadPart:
    if not (first := await anext(parts, None)):
        raise errors.InvalidInput("An upload needs at least one part.")
    return first


def _operation(request: wire.Request) -> str:
    if not request.HasField("write"):
        return "get"
    return "delete" if request.write.delete else "put"


class StoreService:
    def __init__(self, node: StorageNode) -> None:
        self._node = node
        self._window = _Window(_NODE_IN_FLIGHT)
        self._uploads = asyncio.Semaphore(_UPLOADS_AT_ONCE)
        self._downloads = asyncio.Semaphore(_DOWNLOADS_AT_ONCE)

    def _not_serving(self) -> str:
        return f"{self._node.disk.space.name} is not serving. {self._node.state.reason}".strip()

    def _is_foreign(self, cluster_id: str) -> bool:
        return cluster_id not in ("", self._node.map.cluster_id)

    def _other_cluster(self) -> str:
        return f"The storage node that answered, {self._node.disk.space.name}, belongs to another cluster."

    async def _term_state(self, cluster_id: str = "") -> TermState:
        node = self._node
        if not node.serving.is_set() and node.state.status in (
            group.STATUS_CHANGING,
            group.STATUS_UNSPECIFIED,
        ):
            with suppress(TimeoutError):
                await asyncio.wait_for(node.serving.wait(), _CHANGE_WAIT_S)
        if not node.serving.is_set() or not node.router.term_state:
            raise errors.Unavailable(self._not_serving())
        if self._is_foreign(cluster_id):
            raise errors.Unavailable(self._other_cluster())
        return node.router.term_state

    async def _run[T](self, cluster_id: str, work: Callable[[TermState], Coroutine[Any, None, T]]) -> T:
        await self._term_state(cluster_id)
        answer: asyncio.Future[T | Refusal] = asyncio.get_running_loop().create_future()
        self._node.router.start(self._node.router.fence, work, answer.set_result)
        self._node.run_once()
        result = await asyncio.shield(answer)
        if isinstance(result, Refusal):
            raise (errors.WrongState if result.failure == Failure.UNAVAILABLE else errors.Unavailable)(
                result.reason
            )
        return result

    @requires(Role.READER)
    async def Map(self, request: wire.MapRequest, context: Context) -> wire.ShardMap:
        await self._term_state()
        return self._node.map

    @requires(Role.READER)
    async def Do(self, batches: AsyncIterator[wire.Requests], context: Context) -> None:
        node, may_write = self._node, caller_role(context) >= Role.WRITER
        replies, window = BatchQueue[wire.Reply](), _Window(_STREAM_IN_FLIGHT)

        def respond(tag: int, operation: str, began: float, result: object) -> None:
            node.requests.observe(operation, time.monotonic() - began, cause_of_refusal(result))
            reply = translate.reply(tag, result, node.address_of)
            replies.put(reply, reply.ByteSize())
            self._window.free(1)

        async def read() -> None:
            async for batch in batches:
                if len(batch.requests) > rules.MAX_BATCH_REQUESTS:
                    raise errors.InvalidInput(
                        f"A batch may have {rules.MAX_BATCH_REQUESTS} requests at most."
                    )
                began = time.monotonic()
                await self._window.until_below()
                window.used += len(batch.requests)
                self._window.used += len(batch.requests)
                foreign = self._is_foreign(batch.cluster_id)
                for request in batch.requests:
                    answer = functools.partial(respond, request.tag, _operation(request), began)
                    self._start(request, may_write, foreign, answer)
                node.run_once()
                await window.until_below()
            await window.until_below(1)

        async def write() -> None:
            batch: list[wire.Reply] = []
            while True:
                clock = node.router.term_state.primary.clock if node.router.term_state else bytes(STAMP_BYTES)
                await context.write(wire.Replies(replies=batch, clock=clock))
                window.free(len(batch))
                batch = await replies.take()

        await _side_by_side(read(), write())

    def _start(
        self, request: wire.Request, may_write: bool, foreign: bool, respond: Callable[[object], None]
    ) -> None:
        router = self._node.router
        try:
            if request.HasField("write") and not may_write:
                respond(_READ_ONLY)
            elif not self._node.serving.is_set():
                respond(Refusal(Failure.MOVED, self._not_serving()))
            elif foreign:
                respond(Refusal(Failure.MOVED, self._other_cluster()))
            elif request.HasField("write"):
                router.write(request.fence, translate.write(request.write), respond)
            else:
                router.get(request.fence, rules.check_key(request.get.key), not request.get.head, respond)
        except errors.SheepgroupError as error:
            respond(
                Refusal(Failure.DAMAGED if isinstance(error, errors.Damaged) else Failure.INVALID, str(error))
            )

    @requires(Role.WRITER)
    async def Upload(self, parts: AsyncIterator[wire.UploadPart], context: Context) -> wire.File:
        with measured(self._node.requests, "upload"):
            async with self._uploads:
                return await self._upload(aiter(parts))

    async def _upload(self, parts: AsyncIterator[wire.UploadPart]) -> wire.File:
        first = await _first_part(parts)
        shard = rules.shard_of(rules.check_key(first.key))
        replicas = (await self._term_state(first.cluster_id)).primary.layout.replicas(shard)
        first.file = os.urandom(rules.ID_BYTES)
        tees = [Tee(link) for link in map(self._node.link_to, replicas) if link]
        try:
            file = await _stage(self._node, first, parts, tees)
            await asyncio.gather(*(tee.finish() for tee in tees))
        except BaseException:
            self._node.transfers.discard(first.file)
            raise
        finally:
            for tee in tees:
                tee.cancel()
        return file

    @requires(Role.READER)
    async def Download(self, request: wire.DownloadRequest, context: Context) -> None:
        from_peer = FROM_PEER in tuple(context.invocation_metadata() or ())
        with nullcontext() if from_peer else measured(self._node.requests, "download"):
            async with self._downloads, aclosing(self._node.transfers.chunks(request)) as chunks:
                async for chunk in chunks:
                    await context.write(chunk)

    @requires(Role.READER)
    async def List(self, request: wire.ListRequest, context: Context) -> wire.Page:
        with measured(self._node.requests, "list"):
            return await self._list(request)

    async def _list(self, request: wire.ListRequest) -> wire.Page:
        prefix = rules.check_key(request.prefix, kind="prefix", may_be_empty=True)
        after = rules.check_key(request.after, may_be_empty=True)
        limit = min(request.limit or rules.MAX_PAGE_OBJECTS, rules.MAX_PAGE_OBJECTS)
        page = await self._run(
            request.cluster_id, lambda term_state: listing.list_page(term_state.primary, prefix, after, limit)
        )
        return wire.Page(objects=map(translate.object_info, page.rows), next_after=page.through or "")

    @requires(Role.READER)
    async def GetStale(self, request: wire.Get, context: Context) -> wire.Reply:
        if request.node_id not in ("", self._node.router.node):
            raise errors.Unavailable("Another storage node has its address now.")
        with _on_disk(self._node):
            (found,) = self._node.disk.handle([Lookup(rules.check_key(request.key), not request.head)])
        return translate.stale_reply(request.key, found if isinstance(found, Found) else Found(None))

    @requires(Role.READER)
    async def Locate(self, request: wire.Get, context: Context) -> wire.Location:
        key = rules.check_key(request.key)
        return translate.location(
            await self._run(
                request.cluster_id, lambda term_state: stats.locate(term_state.primary, term_state.keys, key)
            )
        )

    @requires(Role.READER)
    async def Health(self, request: wire.HealthRequest, context: Context) -> wire.StoreHealth:
        without = rules.check_key(request.without, kind="node id", may_be_empty=True)
        total = await self._run(
            request.cluster_id, lambda term_state: stats.cluster_stats(term_state.primary, without)
        )
        return translate.store_health(total)

    @requires(Role.ADMIN)
    async def Check(self, request: wire.CheckRequest, context: Context) -> wire.CheckResult:
        total = await self._run(
            request.cluster_id, lambda term_state: stats.cluster_check(term_state.primary)
        )
        return wire.CheckResult(troubles=total.problems, **total.counts)


class PeerService:
    def __init__(self, node: StorageNode) -> None:
        self._node = node

    @requires(Role.NODE)
    async def Exchange(self, envelopes: AsyncIterator[wire.Envelope], context: Context) -> None:
        node, answers = self._node, BatchQueue[tuple[int, bytes]]()

        def respond(tag: int, answer: Message) -> None:
            encoded = ANSWERS.encode(answer)
            answers.put((tag, encoded), len(encoded))

        async def read() -> None:
            async for envelope in envelopes:
                if envelope.to != node.router.node:
                    raise errors.Unavailable("Another storage node has its address now.")
                for tag, message in zip(envelope.tags, envelope.messages, strict=True):
                    node.router.receive(
                        envelope.fence, REQUESTS.decode(message), functools.partial(respond, tag)
                    )
                node.run_once()

        async def write() -> None:
            while True:
                tags, messages = zip(*await answers.take(), strict=True)
                await context.write(wire.Envelope(tags=tags, messages=messages))

        await _side_by_side(read(), write())

    @requires(Role.NODE)
    async def Stage(self, parts: AsyncIterator[wire.UploadPart], context: Context) -> wire.File:
        parts = aiter(parts)
        first = await _first_part(parts)
        if len(first.file) != rules.ID_BYTES:
            raise errors.InvalidInput(f"A file's name has {rules.ID_BYTES} bytes.")
        return await _stage(self._node, first, parts, [])
