"""One client's stream of lock requests, translated to and from the group layer's sessions."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress

import grpc

from sheepgroup.daemon import requests
from sheepgroup.daemon.runner import Runner
from sheepgroup.errors import InvalidInput, LimitReached, Unavailable
from sheepgroup.group.lock_messages import SESSION_BYTES, Acquire, LockOutcome, Open, SessionReply
from sheepgroup.group.session_state import Kept
from sheepgroup.limits import MAX_LOCK_SESSIONS, check_name
from sheepgroup.rpc.group_pb2 import LockReplies, LockReply, LockRequest

REPLIES_PER_BATCH = 512
UNREAD_REPLIES = 256
"""Past this a client's requests are not read either, so that it cannot fill the daemon's memory."""

_REFUSALS = {
    LockOutcome.TIMED_OUT: LockReply.Refused.WHY_TIMED_OUT,
    LockOutcome.UNAVAILABLE: LockReply.Refused.WHY_UNAVAILABLE,
    LockOutcome.OVER_LIMIT: LockReply.Refused.WHY_LIMIT,
    LockOutcome.FORGOTTEN: LockReply.Refused.WHY_FORGOTTEN,
}


class LockSession:
    def __init__(self, runner: Runner) -> None:
        if len(runner.sessions) >= MAX_LOCK_SESSIONS:
            raise LimitReached(f"This node has {MAX_LOCK_SESSIONS} lock sessions, which is the limit.")
        self._runner = runner
        self._sessions = runner.node.sessions
        self._id = self._sessions.connect()
        self._movable = False
        self._ended: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._replies: asyncio.Queue[LockReply] = asyncio.Queue()

    async def serve(
        self, lock_requests: AsyncIterator[LockRequest], write: Callable[[LockReplies], Awaitable[None]]
    ) -> None:
        self._runner.sessions[self._id] = self._tell
        writing = asyncio.create_task(self._write_replies(write))
        reading = asyncio.create_task(self._read_requests(lock_requests))
        try:
            await asyncio.wait((reading, self._ended), return_when=asyncio.FIRST_COMPLETED)
            # Let the replies go out first: gRPC cannot end a call while a write is under way.
            await self._replies.join()
            if self._ended.done():
                raise Unavailable(self._ended.result())
            reading.result()
        finally:
            reading.cancel()
            writing.cancel()
            del self._runner.sessions[self._id]
            # gRPC shows a broken stream as one that ended, so the client may still be using its locks.
            # The session keeps them until its lease ends.
            self._runner.step(lambda _: self._sessions.disconnect(self._id))

    async def _read_requests(self, lock_requests: AsyncIterator[LockRequest]) -> None:
        first = True
        async for request in lock_requests:
            if self._ended.done():
                return
            match request.WhichOneof("kind"):
                case "open" if first:
                    self._open(request.open)
                case "open":
                    raise InvalidInput("Open must be the first request of its stream.")
                case "renew":
                    self._renew(request.renew.id)
                case "release":
                    self._release(request.release.id)
                case "acquire":
                    self._acquire(request.acquire)
            first = False
            if self._replies.qsize() > UNREAD_REPLIES:
                await self._replies.join()

    async def _write_replies(self, write: Callable[[LockReplies], Awaitable[None]]) -> None:
        while True:
            batch = [await self._replies.get()]
            batch += (
                self._replies.get_nowait() for _ in range(min(self._replies.qsize(), REPLIES_PER_BATCH))
            )
            with suppress(grpc.aio.BaseError):  # The stream broke, which the reading side learns too.
                await write(LockReplies(replies=batch))
            for _ in batch:
                self._replies.task_done()

    def _open(self, opening: LockRequest.Open) -> None:
        if len(opening.session) != SESSION_BYTES:
            raise InvalidInput(f"A session's id has {SESSION_BYTES} bytes, not {len(opening.session)}.")
        if len({each.id for each in opening.kept}) < len(opening.kept):
            raise InvalidInput("An Open lists each kept request once.")
        if not requests.is_member(self._runner):
            raise requests.not_serving(self._runner)
        self._movable = True
        kept = [Kept(each.id, each.token, time.monotonic() + _wait_s(each)) for each in opening.kept]
        self._runner.step(
            lambda _: self._sessions.open(self._id, Open(opening.session, opening.attempt), kept)
        )

    def _release(self, request_id: int) -> None:
        self._runner.step(lambda _: self._sessions.release(self._id, request_id))

    def _renew(self, request_id: int) -> None:
        runner = self._runner

        def renew(now: float) -> None:
            lease.valid_s = self._sessions.renew(self._id, now, runner.confirmed_at())

        lease = LockReply.Lease(id=request_id, full_s=self._sessions.lease_s)
        runner.step(renew)
        self._replies.put_nowait(LockReply(lease=lease))

    def _acquire(self, wanted: LockRequest.Acquire) -> None:
        try:
            check_name("lock name", wanted.name)
            check_name("process description", wanted.process, may_be_empty=True)
            wait_s = _wait_s(wanted)
            if self._sessions.is_used(self._id, wanted.id):
                raise InvalidInput(f"The request id {wanted.id} is in use in this session.")
        except InvalidInput as error:
            self._refuse(wanted.id, LockReply.Refused.WHY_INVALID, str(error))
            return
        # A session that can move takes the request along, if this node stays cut off.
        if not self._movable and not requests.is_member(self._runner):
            self._refuse(
                wanted.id, LockReply.Refused.WHY_UNAVAILABLE, str(requests.not_serving(self._runner))
            )
            return

        def acquire(now: float) -> None:
            # Renew first: the last renewal may date from before the node was a member, and the lock would be
            # lost as soon as it is granted. A lease that is longer here than at the client is safe.
            self._sessions.renew(self._id, now, self._runner.confirmed_at())
            message = Acquire(wanted.name, b"", wanted.shared, wanted.process)
            self._sessions.acquire(self._id, wanted.id, message, now, wait_s)

        self._runner.step(acquire)

    def _tell(self, told: SessionReply) -> None:
        match told.outcome:
            case LockOutcome.GRANTED:
                self._replies.put_nowait(
                    LockReply(granted=LockReply.Granted(id=told.request, token=told.token))
                )
            case LockOutcome.RELEASED:
                self._replies.put_nowait(LockReply(released=LockReply.Released(id=told.request)))
            case LockOutcome.LOST:
                self._replies.put_nowait(LockReply(lost=LockReply.Lost(id=told.request, reason=told.reason)))
            case LockOutcome.OPENED:
                self._replies.put_nowait(LockReply(opened=LockReply.Opened()))
            case LockOutcome.LEAVING:
                self._replies.put_nowait(LockReply(leaving=LockReply.Leaving(reason=told.reason)))
            case LockOutcome.ENDED:
                self._ended.set_result(told.reason)
            case outcome:
                self._refuse(told.request, _REFUSALS[outcome], told.reason)

    def _refuse(self, request_id: int, why: LockReply.Refused.Why.ValueType, reason: str) -> None:
        self._replies.put_nowait(LockReply(refused=LockReply.Refused(id=request_id, why=why, reason=reason)))


def _wait_s(request: LockRequest.Acquire | LockRequest.Open.Kept) -> float:
    wait_s = request.wait_s if request.HasField("wait_s") else math.inf
    if not wait_s >= 0:
        raise InvalidInput(f"A wait is 0 seconds or more, not {wait_s}.")
    return wait_s
