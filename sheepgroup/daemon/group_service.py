"""The Group service."""

import asyncio
import math
from collections.abc import AsyncIterator, Iterator, Sequence

from sheepgroup.daemon import requests
from sheepgroup.daemon.attachment import StorageAttachment
from sheepgroup.daemon.feed import BATCH_BYTES
from sheepgroup.daemon.lock_session import LockSession
from sheepgroup.daemon.runner import Runner
from sheepgroup.daemon.translate import epoch_message
from sheepgroup.errors import InvalidInput
from sheepgroup.group import messages
from sheepgroup.group.lock_messages import Fence
from sheepgroup.group.log import Log
from sheepgroup.group.records import Entry
from sheepgroup.limits import MAX_NOTE_BYTES, check_name, check_note, check_weight
from sheepgroup.rpc import group_pb2 as pb
from sheepgroup.rpc.credentials import Role
from sheepgroup.rpc.group_pb2_grpc import GroupServicer
from sheepgroup.rpc.server import Context, requires

BATCHES_IN_FLIGHT = 16
MIN_HEARTBEAT_S = 0.1
_NOTE_OVERHEAD_BYTES = 5


class GroupService(GroupServicer):
    def __init__(self, runner: Runner, attachment: StorageAttachment) -> None:
        self._runner = runner
        self._attachment = attachment

    @requires(Role.NODE)
    async def Attach(self, reports: AsyncIterator[pb.StorageReport], context: Context) -> None:
        await self._attachment.serve(aiter(reports), context.write)

    @requires(Role.READER)
    async def Watch(self, request: pb.WatchRequest, context: Context) -> None:
        if request.heartbeat_s and not MIN_HEARTBEAT_S <= request.heartbeat_s < math.inf:
            raise InvalidInput(
                f"A heartbeat is {MIN_HEARTBEAT_S} seconds or more, not {request.heartbeat_s}."
            )
        self._runner.step()  # Refresh the state first: after a pause it is stale.
        with self._runner.feed.subscribe(request.from_term, request.notes) as subscriber:
            await subscriber.stream(context.write, request.heartbeat_s)

    @requires(Role.READER)
    async def ReadEpochs(self, request: pb.ReadEpochsRequest, context: Context) -> None:
        for batch in served_batches(self._runner.log, request):
            await context.write(pb.Epochs(epochs=map(epoch_message, batch)))

    @requires(Role.WRITER)
    async def Notify(self, request: pb.Notes, context: Context) -> pb.NotifyReply:
        fence = None
        if request.HasField("fence"):
            fence = Fence(check_name("lock name", request.fence.lock), request.fence.token)
        await requests.answered(self._runner, await self._send(request.payloads, fence))
        return pb.NotifyReply(delivered=len(request.payloads))

    @requires(Role.WRITER)
    async def NotifyStream(self, batches: AsyncIterator[pb.Notes], context: Context) -> None:
        in_flight: asyncio.Queue[tuple[asyncio.Future[None], int] | Exception | None] = asyncio.Queue(
            BATCHES_IN_FLIGHT
        )

        async def send_all() -> None:
            sent, participant = 0, None
            try:
                async for batch in batches:
                    if batch.HasField("fence"):
                        raise InvalidInput(
                            "A stream of messages cannot have a fence; send those with Notify."
                        )
                    # If the node has rejoined, earlier messages may be lost; going on would leave a gap.
                    if participant and participant is not self._runner.node.participant:
                        raise requests.not_serving(self._runner)
                    answer = await self._send(batch.payloads)
                    sent, participant = sent + len(batch.payloads), self._runner.node.participant
                    await in_flight.put((answer, sent))
            except Exception as error:
                await in_flight.put(error)
            else:
                await in_flight.put(None)

        sending = asyncio.create_task(send_all())
        try:
            while item := await in_flight.get():
                if isinstance(item, Exception):
                    raise item
                await requests.answered(self._runner, item[0])
                await context.write(pb.NotifyReply(delivered=item[1]))
        finally:
            sending.cancel()

    @requires(Role.WRITER)
    async def Locks(self, lock_requests: AsyncIterator[pb.LockRequest], context: Context) -> None:
        await LockSession(self._runner).serve(lock_requests, context.write)

    @requires(Role.ADMIN)
    async def SetPlacement(self, request: pb.SetPlacementRequest, context: Context) -> pb.Epoch:
        zone = check_name("zone", request.zone, may_be_empty=True) if request.HasField("zone") else None
        weight = check_weight(request.weight) if request.HasField("weight") else None
        return epoch_message(await requests.place(self._runner, request.node, zone, weight))

    async def _send(self, notes: Sequence[bytes], fence: Fence | None = None) -> asyncio.Future[None]:
        """Queues the notes with no other sender's between them, and returns the answer to the last."""
        parts = list(_parts(list(notes)))
        if fence and len(parts) > 1:
            raise InvalidInput(f"Messages with a fence may have {MAX_NOTE_BYTES} bytes in all; send fewer.")
        await requests.membership(self._runner)
        await requests.answered(self._runner, asyncio.ensure_future(self._runner.driver.drain()))
        for part in parts[:-1]:
            self._runner.node.request(messages.Notes(part))
        return requests.submit(self._runner, messages.Notes(parts[-1], fence))


def _parts(notes: list[bytes]) -> Iterator[list[bytes]]:
    """Cuts a batch into parts that a driver takes."""
    if sum(map(len, notes)) + _NOTE_OVERHEAD_BYTES * len(notes) <= MAX_NOTE_BYTES:
        yield notes
        return
    part: list[bytes] = []
    room = MAX_NOTE_BYTES
    for note in map(check_note, notes):
        if part and len(note) > room:
            yield part
            part, room = [], MAX_NOTE_BYTES
        part.append(note)
        room -= len(note) + _NOTE_OVERHEAD_BYTES
    yield part


def served_batches(log: Log, request: pb.ReadEpochsRequest) -> Iterator[list[Entry]]:
    """The served records asked for, in batches so small that a long read does not stall the event loop."""
    batch: list[Entry] = []
    room = BATCH_BYTES
    for term in range(
        request.first_term or 1, min(request.last_term or log.served_term, log.served_term) + 1
    ):
        batch.append(log.entry(term))
        room -= len(batch[-1].raw)
        if room <= 0:
            yield batch
            batch, room = [], BATCH_BYTES
    if batch:
        yield batch
