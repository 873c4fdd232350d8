"""Locks, and the session whose lease makes them safe."""

import asyncio
import itertools
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from sheepgroup.client.connection import CLOSED, Connection, Outbox
from sheepgroup.clock import BootTimer, boot_time, suspended_s
from sheepgroup.errors import InvalidInput, LimitReached, SheepgroupError, TimedOut, Unavailable
from sheepgroup.rpc.group_pb2 import LockReply, LockRequest
lazy from sheepgroup.rpc.group_pb2_grpc import GroupAsyncStub

_RENEWALS_PER_LEASE = 8
_REQUESTS_PER_RENEWAL = 64
"""At most this many requests go ahead of a renewal, or the lease could expire while that waits in line."""
_WARNING_SHARE = 1 / 6
"""The part of a full lease that a holder has left, at least, when it is told that a lock is lost."""
_REFUSALS: dict[int, type[SheepgroupError]] = {
    LockReply.Refused.WHY_TIMED_OUT: TimedOut,
    LockReply.Refused.WHY_INVALID: InvalidInput,
    LockReply.Refused.WHY_LIMIT: LimitReached,
}


class LockLost(Unavailable):
    """The lock was lost before its holder gave it back."""


class _LostEvent(asyncio.Event):
    def __init__(self, is_lost: Callable[[], bool]) -> None:
        super().__init__()
        self._is_lost = is_lost

    def is_set(self) -> bool:
        """Also checks the lease, since just after a pause the timer that sets the event has not run."""
        return super().is_set() or self._is_lost()


class AsyncLock:
    """A granted lock. When `lost` is set, stop using it before `valid_until`, and release it."""

    def __init__(self, session: LockSession, request_id: int, name: str) -> None:
        self.name = name
        self.token = 0
        self.lost: asyncio.Event = _LostEvent(lambda: bool(self.why_lost))
        self._why_lost = ""
        self._session = session
        self._id = request_id
        self._sent = asyncio.Event()
        self._answered = asyncio.Event()
        self._refusal: SheepgroupError | None = None
        self._released = asyncio.Event()
        self._final_until: float | None = None
        self._listeners: list[Callable[[], object]] = []

    @property
    def valid_until(self) -> float:
        """The `time.monotonic()` before which nobody else is granted this lock. It moves with renewals."""
        return self.lease_end - suspended_s()

    @property
    def lease_end(self) -> float:
        """`valid_until` on CLOCK_BOOTTIME, so that a later suspend does not outdate it."""
        return self._session.lease_end if self._final_until is None else self._final_until

    @property
    def held(self) -> bool:
        """Reads the clock, and so is right even just after a pause or a suspend."""
        return self._final_until is None and self._session.has_lease()

    @property
    def why_lost(self) -> str:
        lapsed = not self._session.has_lease() and self._final_until is None
        return self._session.why_lapsed if lapsed else self._why_lost

    def check(self) -> None:
        """Raises `LockLost` unless the lock is held."""
        if not self.held:
            raise LockLost(f"The lock {self.name!r} was lost. {self.why_lost or 'Its lease has ended.'}")

    async def release(self) -> None:
        """Gives the lock back. It never fails: if the node is not told, the lease runs out instead."""
        if not self.held:
            self._lose(self._session.why_lapsed)
        self._final_until = min(self.lease_end, boot_time())
        await self._session.release(self)

    def _lose(self, reason: str) -> None:
        if self._final_until is None:
            self._why_lost = reason
            self._final_until = self.lease_end
            self.lost.set()
            for listener in self._listeners:
                listener()

    def on_lost(self, listener: Callable[[], object]) -> None:
        """Has `listener` called when the lock is lost, at least once. Any thread may call this."""
        self._listeners.append(listener)
        if self.lost.is_set():
            listener()


class LockSession:
    """One Locks stream, shared by a client's locks. Its times are on `boot_time`."""

    def __init__(self, connection: Connection, group: GroupAsyncStub) -> None:
        self.lease_end = 0.0
        self.why_lapsed = f"The node at {connection.address} did not renew its lease in time."
        self._connection = connection
        self._closed = False
        self._full_lease_s = 0.0
        self._ids = itertools.count(1)
        self._requests: dict[int, AsyncLock] = {}
        self._renewal_sent: float | None = None
        self._sent_since_renewal = 0
        self._backlog: deque[tuple[LockRequest, AsyncLock]] = deque()
        self._renewal_timer: asyncio.TimerHandle | None = None
        self._lapse_timer: BootTimer | None = None
        self._outbox = Outbox[LockRequest]()
        self._call = group.Locks(self._outbox.requests())
        self._reader = asyncio.create_task(self._read())
        self._renew()

    @property
    def ended(self) -> bool:
        return self._reader.done()

    def has_lease(self) -> bool:
        return boot_time() < self._warn_at()

    async def acquire(self, request: LockRequest.Acquire) -> AsyncLock | None:
        """Returns None if the lock was granted while the lease had lapsed; it is then released again."""
        request.id = next(self._ids)
        lock = self._requests[request.id] = AsyncLock(self, request.id, request.name)
        self._send(LockRequest(acquire=request), lock)
        try:
            await lock._sent.wait()
            seconds = request.wait_s + self._connection.timeout if request.HasField("wait_s") else None
            async with self._connection.within(seconds):
                await lock._answered.wait()
        except BaseException:
            self._ask_release(lock)
            raise
        if lock._refusal:
            raise lock._refusal
        if lock.held:
            return lock
        await lock.release()
        return None

    async def release(self, lock: AsyncLock) -> None:
        self._ask_release(lock)
        with suppress(TimedOut):
            await self._connection.answer(lock._released.wait(), self._lease_left_s())

    async def close(self) -> None:
        """Sends the queued releases. A lock still held is lost, and is freed when its lease ends."""
        while self._backlog:
            request, _ = self._backlog.popleft()
            if request.HasField("release"):
                self._outbox.put(request)
        self._outbox.close()
        self._closed = True
        await asyncio.wait([self._reader], timeout=self._lease_left_s())
        self._reader.cancel()
        await asyncio.wait([self._reader])

    def _lease_left_s(self) -> float:
        """How long to wait for a release. Once the lease has ended, the node frees the lock anyway."""
        return min(max(0, self.lease_end - boot_time()), self._connection.timeout)

    def _ask_release(self, lock: AsyncLock) -> None:
        if lock._id in self._requests:
            self._send(LockRequest(release=LockRequest.Release(id=lock._id)), lock)

    def _send(self, request: LockRequest, lock: AsyncLock) -> None:
        self._backlog.append((request, lock))
        self._drain()

    def _drain(self) -> None:
        while self._backlog:
            if self._sent_since_renewal >= _REQUESTS_PER_RENEWAL:
                if self._renewal_sent is not None:
                    return
                self._renew()
            request, lock = self._backlog.popleft()
            self._outbox.put(request)
            self._sent_since_renewal += 1
            lock._sent.set()

    def _warn_at(self) -> float:
        return self.lease_end - self._full_lease_s * _WARNING_SHARE

    def _renew(self) -> None:
        if self._renewal_sent is None:
            self._renewal_sent, self._sent_since_renewal = boot_time(), 0
            self._outbox.put(LockRequest(renew=LockRequest.Renew(id=next(self._ids))))

    async def _read(self) -> None:
        failure: SheepgroupError = Unavailable(f"The node at {self._connection.address} has stopped.")
        try:
            async for batch in self._connection.replies(self._call):
                for reply in batch.replies:
                    self._handle_reply(reply)
        except SheepgroupError as error:
            failure = error
        finally:
            self._end(Unavailable(CLOSED) if self._closed else failure)

    def _handle_reply(self, reply: LockReply) -> None:
        kind = reply.WhichOneof("kind")
        if kind == "lease":
            return self._extend(reply.lease)
        if kind is None or (lock := self._requests.get(getattr(reply, kind).id)) is None:
            return None
        if kind == "granted":
            lock.token = reply.granted.token
        elif kind == "lost":
            lock._lose(reply.lost.reason)
        else:
            lock._refusal = _REFUSALS.get(reply.refused.why, Unavailable)(reply.refused.reason)
            self._requests.pop(lock._id)._released.set()
        return lock._answered.set()

    def _extend(self, lease: LockReply.Lease) -> None:
        assert self._renewal_sent is not None, "one renewal is under way at a time"
        if not self.has_lease():
            self._lapse()
        self.lease_end = max(self.lease_end, self._renewal_sent + lease.valid_s)
        self._full_lease_s, self._renewal_sent = lease.full_s, None
        if self._renewal_timer:
            self._renewal_timer.cancel()
        self._renewal_timer = asyncio.get_running_loop().call_later(
            min(self._full_lease_s, self._connection.timeout) / _RENEWALS_PER_LEASE, self._renew
        )
        self._lapse_timer = self._lapse_timer or BootTimer(self._lapse)
        self._lapse_timer.set(self._warn_at())
        self._drain()

    def _lapse(self) -> None:
        for lock in self._requests.values():
            if lock.token:
                lock._lose(self.why_lapsed)

    def _end(self, failure: SheepgroupError) -> None:
        if self._renewal_timer:
            self._renewal_timer.cancel()
        if self._lapse_timer:
            self._lapse_timer.close()
        self._call.cancel()
        self._outbox.close()
        for lock in self._requests.values():
            if lock.token:
                lock._lose(str(failure))
            lock._refusal = failure
            lock._sent.set()
            lock._answered.set()
            lock._released.set()
        self._requests.clear()
