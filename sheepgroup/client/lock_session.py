"""The session whose lease makes a client's locks safe, and which moves from one member to another."""

import asyncio
import itertools
import math
import os
from collections import deque
from contextlib import aclosing, suppress

from sheepgroup.client.connection import CLOSED, Connection, Outbox
from sheepgroup.client.locks import AsyncLock
from sheepgroup.client.nodes import Nodes
from sheepgroup.clock import BootTimer, boot_time
from sheepgroup.errors import InvalidInput, LimitReached, SheepgroupError, TimedOut, Unavailable
from sheepgroup.rpc.group_pb2 import LockReply, LockRequest
from sheepgroup.rpc.group_pb2_grpc import GroupStub

_RENEWALS_PER_LEASE = 8
_REQUESTS_PER_RENEWAL = 64
"""At most this many requests go ahead of a renewal, or the lease could expire while that waits in line."""
_WARNING_SHARE = 1 / 6
"""The part of a full lease that a holder has left, at least, when it is told that a lock is lost."""
_MOVE_SHARE = 1 / 2
"""With less than this part of a full lease left, the session moves."""
_TURN_SHARE = 1 / 6
"""The part of a full lease that each node gets to take the session."""
_FIRST_TURN_S = 1.0
_SLOWER_TURN = 1.25
_BETWEEN_ROUNDS_S = 0.05
_DISCOVER_EVERY_S = 30.0
_REFUSALS: dict[int, type[SheepgroupError]] = {
    LockReply.Refused.WHY_TIMED_OUT: TimedOut,
    LockReply.Refused.WHY_INVALID: InvalidInput,
    LockReply.Refused.WHY_LIMIT: LimitReached,
}


class _Stream:
    """One Locks call. Only the latest one of a session is listened to."""

    def __init__(self, connection: Connection, *, opened: bool) -> None:
        self.connection = connection
        self.outbox = Outbox[LockRequest]()
        self.opened = opened
        """Whether the node has the session. Before that its leases say nothing of our locks."""
        self.leased = False
        self.renewal_sent: float | None = None
        self.sent_since_renewal = 0
        self.deadline = asyncio.timeout(None)
        """When to turn to the next node."""


class LockSession:
    """Shared by a client's locks. Its times are on `boot_time`."""

    def __init__(self, nodes: Nodes) -> None:
        self.lease_end = 0.0
        self.why_lapsed = _why_lapsed(nodes.current)
        self._nodes = nodes
        self._id = os.urandom(16) if nodes.several or nodes.discovers else b""
        self._attempt = 0
        self._closed = False
        self._full_lease_s = 0.0
        self._had_lease = False
        self._turn_s = _FIRST_TURN_S
        self._ids = itertools.count(1)
        self._requests: dict[int, AsyncLock] = {}
        self._backlog: deque[tuple[LockRequest, AsyncLock]] = deque()
        self._renewal_timer: asyncio.TimerHandle | None = None
        self._lapse_timer: BootTimer | None = None
        nodes.current.stub(GroupStub)  # Raises here, and not in the task, if the client cannot be used.
        self._open(nodes.current)
        self._runner = asyncio.create_task(self._run())

    @property
    def ended(self) -> bool:
        return self._runner.done()

    def has_lease(self) -> bool:
        return boot_time() < self._warn_at()

    async def acquire(self, request: LockRequest.Acquire) -> AsyncLock | None:
        """Returns None if it must be asked for again: it was forgotten, or granted without a lease."""
        request.id = next(self._ids)
        lock = self._requests[request.id] = AsyncLock(self, request.id, request.name)
        if request.HasField("wait_s"):
            lock._wait_until = boot_time() + request.wait_s
        self._send(LockRequest(acquire=request), lock)
        try:
            await lock._sent.wait()
            seconds = request.wait_s + self._nodes.timeout if request.HasField("wait_s") else None
            async with self._stream.connection.within(seconds):
                await lock._answered.wait()
        except BaseException:
            self._ask_release(lock)
            raise
        if lock._refusal:
            raise lock._refusal
        if lock.token and lock.held:
            return lock
        await lock.release()
        return None

    async def release(self, lock: AsyncLock) -> None:
        self._ask_release(lock)
        with suppress(TimedOut):
            await self._stream.connection.answer(lock._released.wait(), self._lease_left_s())

    async def close(self) -> None:
        """Sends the queued releases. A lock still held is lost, and is freed when its lease ends."""
        while self._backlog:
            request, _ = self._backlog.popleft()
            if request.HasField("release"):
                self._stream.outbox.put(request)
        self._stream.outbox.close()
        self._closed = True
        await asyncio.wait([self._runner], timeout=self._lease_left_s())
        self._runner.cancel()
        await asyncio.wait([self._runner])

    # Streams, and moves between them

    async def _run(self) -> None:
        failure: SheepgroupError = Unavailable(CLOSED)
        discovering = asyncio.create_task(self._keep_discovering())
        failures: list[SheepgroupError] = []  # Since the last stream that had a lease.
        since = boot_time()
        try:
            while True:
                failure = await self._listen(stream := self._stream)
                if stream.leased:
                    failures, since = [], boot_time()
                failures.append(failure)
                if isinstance(failure, Unavailable):
                    self._nodes.failed(stream.connection)
                if self._closed or not self._nodes.several or not self._still_needed(since, failure):
                    return
                if len(failures) % len(self._nodes.in_turn()) == 0:
                    if any(isinstance(each, TimedOut) for each in failures[-len(self._nodes.in_turn()) :]):
                        self._turn_s *= _SLOWER_TURN  # The nodes may all be slower than a turn.
                    elif not self._had_lease:
                        failure = failures[0]  # All have refused a new session, which has nothing to lose.
                        return
                    await asyncio.sleep(_BETWEEN_ROUNDS_S)
                self._open(self._nodes.after(stream.connection))
        finally:
            discovering.cancel()
            self._end(Unavailable(CLOSED) if self._closed else failure)

    async def _keep_discovering(self) -> None:
        while self._nodes.discovers:
            await asyncio.sleep(_DISCOVER_EVERY_S)
            with suppress(SheepgroupError):
                await self._nodes.discover()

    def _still_needed(self, without_lease_since: float, failure: SheepgroupError) -> bool:
        """Fails the waiters once the client's timeout has passed. Holders go on while their lease lasts."""
        if boot_time() - without_lease_since <= self._nodes.timeout:
            return bool(self._requests)
        for lock in [lock for lock in self._requests.values() if not lock.token]:
            self._fail(self._requests.pop(lock._id), failure)
        return bool(self._requests) and self.has_lease()

    def _open(self, connection: Connection) -> None:
        """Begins a stream. What was released or refused meanwhile is left out, which releases it."""
        self._attempt += 1
        self._stream = _Stream(connection, opened=self._attempt == 1)
        if self._id:
            opening = LockRequest.Open(session=self._id, attempt=self._attempt)
            for lock in self._requests.values():
                lock._offered = 0
                if lock._sent.is_set() and not lock._releasing:
                    wait_s = max(0, lock._wait_until - boot_time()) if lock._wait_until < math.inf else None
                    opening.kept.add(id=lock._id, token=lock.token, wait_s=wait_s)
                elif lock._sent.is_set():
                    self._backlog.append((_release_of(lock), lock))  # For the sake of its answer.
            self._stream.outbox.put(LockRequest(open=opening))
        self._renew()
        if self._closed:
            self._stream.outbox.close()

    async def _listen(self, stream: _Stream) -> SheepgroupError:
        """Handles a stream's replies, and returns why it is of no more use."""
        connection = stream.connection
        try:
            call = connection.stub(GroupStub).Locks(stream.outbox.requests())
            async with stream.deadline, aclosing(connection.replies(call)) as batches:
                self._stay_for(self._turn_s)
                async for batch in batches:
                    for reply in batch.replies:
                        self._handle_reply(reply)
        except TimeoutError:
            return TimedOut(f"The node at {connection.address} gave no lease in time.")
        except SheepgroupError as error:
            return error
        finally:
            stream.outbox.close()
            stream.opened = False
        return Unavailable(f"The node at {connection.address} has stopped.")

    def _stay_for(self, seconds: float) -> None:
        deadline = self._stream.deadline
        if self._nodes.several and not deadline.expired():
            deadline.reschedule(max(deadline.when() or 0, asyncio.get_running_loop().time() + seconds))

    def _end(self, failure: SheepgroupError) -> None:
        if self._renewal_timer:
            self._renewal_timer.cancel()
        if self._lapse_timer:
            self._lapse_timer.close()
        for lock in self._requests.values():
            self._fail(lock, failure)
        self._requests.clear()

    def _fail(self, lock: AsyncLock, failure: SheepgroupError) -> None:
        if lock.token:
            lock._lose(str(failure))
        lock._refusal = failure
        lock._sent.set()
        lock._answered.set()
        lock._released.set()

    # Requests

    def _ask_release(self, lock: AsyncLock) -> None:
        if lock._id in self._requests:
            lock._releasing = True
            self._send(_release_of(lock), lock)

    def _send(self, request: LockRequest, lock: AsyncLock) -> None:
        self._backlog.append((request, lock))
        self._drain()

    def _drain(self) -> None:
        stream = self._stream
        while self._backlog and stream.opened:
            if stream.sent_since_renewal >= _REQUESTS_PER_RENEWAL:
                if stream.renewal_sent is not None:
                    return
                self._renew()
            request, lock = self._backlog.popleft()
            if lock._id in self._requests:
                stream.outbox.put(request)
                stream.sent_since_renewal += 1
                lock._sent.set()

    def _handle_reply(self, reply: LockReply) -> None:
        match kind := reply.WhichOneof("kind"):
            case "lease":
                self._extend(reply.lease)
            case "opened":
                self._stream.opened = True
                self._stay_for(self._turn_s)
                self._renew()
                self._drain()
            case "leaving" if self._nodes.several:
                raise Unavailable(reply.leaving.reason)
            case "leaving":
                self._give_up_all(reply.leaving.reason)
            case "granted" | "lost" | "refused" | "released":
                if lock := self._requests.get(getattr(reply, kind).id):
                    self._answer(lock, reply)

    def _answer(self, lock: AsyncLock, reply: LockReply) -> None:
        if reply.HasField("granted"):
            if self._attempt > 1 and not self._stream.leased:
                lock._offered = reply.granted.token
                return
            lock.token = reply.granted.token
        elif reply.HasField("lost"):
            lock._lose(reply.lost.reason)
        else:
            if reply.HasField("refused") and reply.refused.why != LockReply.Refused.WHY_FORGOTTEN:
                lock._refusal = _REFUSALS.get(reply.refused.why, Unavailable)(reply.refused.reason)
            self._requests.pop(lock._id)._released.set()
        lock._answered.set()

    def _give_up_all(self, reason: str) -> None:
        """There is no other node to move to, and this one waits for our releases before it stops."""
        for lock in list(self._requests.values()):
            if lock.token:
                lock._lose(reason)
            else:
                self._ask_release(lock)
                lock._refusal = Unavailable(reason)
                lock._answered.set()

    # The lease

    def _lease_left_s(self) -> float:
        """How long to wait for a release. Once the lease has ended, the node frees the lock anyway."""
        return min(max(0, self.lease_end - boot_time()), self._nodes.timeout)

    def _warn_at(self) -> float:
        return self.lease_end - self._full_lease_s * _WARNING_SHARE

    def _renew(self) -> None:
        stream = self._stream
        if stream.renewal_sent is None and stream.opened:
            stream.renewal_sent, stream.sent_since_renewal = boot_time(), 0
            stream.outbox.put(LockRequest(renew=LockRequest.Renew(id=next(self._ids))))

    def _extend(self, lease: LockReply.Lease) -> None:
        stream = self._stream
        assert stream.renewal_sent is not None, "one renewal is under way at a time"
        if not self.has_lease():
            self._lapse()
        end, stream.renewal_sent = stream.renewal_sent + lease.valid_s, None
        if stream.leased or self._attempt == 1:
            self._take_lease(max(self.lease_end, end), lease)
        elif lease.valid_s > 0 and (end >= self.lease_end or lease.valid_s > lease.full_s * _MOVE_SHARE):
            # In place of the old node's lease, which may be longer, and does not cover what is granted here.
            self._take_lease(end, lease)
        if self._renewal_timer:
            self._renewal_timer.cancel()
        self._renewal_timer = asyncio.get_running_loop().call_later(
            min(lease.full_s, self._nodes.timeout) / _RENEWALS_PER_LEASE, self._renew
        )
        self._drain()

    def _take_lease(self, end: float, lease: LockReply.Lease) -> None:
        stream = self._stream
        self.lease_end, self._full_lease_s = end, lease.full_s
        self._lapse_timer = self._lapse_timer or BootTimer(self._lapse)
        self._lapse_timer.set(self._warn_at())
        if lease.valid_s <= 0:
            return
        self._had_lease, self._turn_s = True, min(lease.full_s * _TURN_SHARE, self._nodes.timeout / 3)
        self._stay_for(lease.valid_s - lease.full_s * _MOVE_SHARE)
        if not stream.leased:
            stream.leased, self.why_lapsed = True, _why_lapsed(stream.connection)
            self._nodes.current = stream.connection
            for lock in (lock for lock in self._requests.values() if lock._offered):
                lock.token = lock._offered
                lock._answered.set()

    def _lapse(self) -> None:
        for lock in self._requests.values():
            if lock.token:
                lock._lose(self.why_lapsed)


def _release_of(lock: AsyncLock) -> LockRequest:
    return LockRequest(release=LockRequest.Release(id=lock._id))


def _why_lapsed(connection: Connection) -> str:
    return f"The node at {connection.address} did not renew its lease in time."
