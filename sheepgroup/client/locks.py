"""A lock, as its holder sees it."""

import asyncio
import math
from collections.abc import Callable

from sheepgroup.clock import boot_time, suspended_s
from sheepgroup.errors import LockLost, SheepgroupError
lazy from sheepgroup.client.lock_session import LockSession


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
        self._wait_until = math.inf
        self._offered = 0
        """The token of a grant that came during a move. It counts once the new node has given a lease."""
        self._releasing = False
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
