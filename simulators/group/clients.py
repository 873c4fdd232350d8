"""A lock client that believes in its lock for as long as it is entitled to, whatever its node does."""

import math

from sheepgroup.group.lock_messages import Acquire, LockOutcome, SessionReply
from simulators.group.checkers import Hold
from simulators.group.host import Process


class LockClient:
    def __init__(self, process: Process, lock: str, *, shared: bool, hold_s: float, wait_s: float) -> None:
        self.hold: Hold | None = None
        self.finished = False
        self._process, self._world, self._node = process, process.world, process.node
        self._lock, self._shared, self._hold_s = lock, shared, hold_s
        self._valid_until = -math.inf
        self._session = self._node.sessions.open()
        self._name = f"client {self._session} of {process.name}"
        process.sessions[self._session] = self._told
        process.call(self._begin, wait_s)

    def _begin(self, wait_s: float) -> None:
        self._renew()
        self._process.call(self._process.step, self._acquire, wait_s)

    def _acquire(self, now: float, wait_s: float) -> None:
        self._node.sessions.acquire(
            self._session, 0, Acquire(self._lock, b"", self._shared, self._name), now + wait_s
        )

    def _renew(self) -> None:
        if not self.finished:
            self._process.step(self._ask_for_lease)
            self._world.after(self._process.timeout_s * 0.45, self._process.call, self._renew)

    def _ask_for_lease(self, now: float) -> None:
        process = self._process
        valid_s = self._node.sessions.renew(
            self._session, now, process.port.confirmed_at() + process.clock_offset_s
        )
        # The reply travels behind whatever the node has to tell first.
        self._world.after(0, process.call, self._renewed, self._world.now + valid_s - 1e-9)

    def _renewed(self, until: float) -> None:
        self._valid_until = max(self._valid_until, until)
        if self.hold and not self.finished and self.hold.until > self._world.now:
            self.hold.until = self._valid_until

    def _told(self, told: SessionReply) -> None:
        world, site = self._world, self._process.site
        world.note("%s, %r: %s %s", self._name, self._lock, told.outcome, told.reason or hex(told.token))
        if told.outcome is not LockOutcome.GRANTED:
            self.finished = True
            return
        if self._valid_until > world.now:
            self.hold = Hold(self._name, self._lock, self._shared, told.token, self._valid_until)
            if not site.rivals_possible and not site.history.impersonated:
                site.locks.granted(self.hold, world.now)
        world.after(self._hold_s, self._finish)

    def _finish(self) -> None:
        self.finished, process = True, self._process
        if self._world.random.random() < 0.2:
            # Its connection breaks, and it goes on until its lease ends.
            process.call(process.step, lambda _: self._node.sessions.close(self._session))
            return
        if self.hold:
            self.hold.until = min(self.hold.until, self._world.now)
        process.call(process.step, lambda _: self._node.sessions.release(self._session, 0))
