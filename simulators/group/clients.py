"""A lock client that believes in its lock for as long as it is entitled to, whatever its nodes do."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from sheepgroup.group.lock_messages import SESSION_BYTES, Acquire, LockOutcome, Open, SessionReply
from sheepgroup.group.session_state import Kept
from sheepgroup.group.status import Status
from simulators.group.checkers import Hold
from simulators.group.host import Process

_ROUNDING_S = 1e-9


@dataclass(eq=False)
class _Stream:
    """A connection to one daemon. It keeps order each way."""

    process: Process
    move_at: float
    opened: bool
    """Whether leases from here count."""
    leased: bool = False
    refused: bool = False
    id: int = -1
    renewing: bool = False
    sent_until: float = 0.0
    received_until: float = 0.0


class LockClient:
    """Without `movable` it sends no `Open`, and stays with its first daemon."""

    def __init__(
        self,
        process: Process,
        lock: str,
        *,
        shared: bool,
        hold_s: float,
        wait_s: float,
        movable: bool = False,
        delay_s: float = 0.0,
        careless: float = 0.2,
    ) -> None:
        self.hold: Hold | None = None
        self.finished = False
        self.lost = False
        self._site, self._world = process.site, process.world
        self._lock, self._shared, self._hold_s = lock, shared, hold_s
        self._movable, self._delay_s, self._careless = movable, delay_s, careless
        self._session, self._attempt = self._world.random.randbytes(SESSION_BYTES), 0
        self._name = f"client {self._session[:2].hex()}"
        self._wait_until = self._world.now + wait_s
        self._valid_until, self._full_s = -math.inf, process.timeout_s
        self._request = self._offered = 0
        self._connect(process, [])
        self._ask()
        self._tick()

    @property
    def process(self) -> Process:
        return self._stream.process

    def move(self, process: Process | None = None) -> None:
        """To the given daemon, or to the next one that is up."""
        processes, number = self._site.processes, self.process.machine.number
        if not self._movable or self.finished or not processes:
            return
        process = process or next((each for each in processes if each.machine.number > number), processes[0])
        self._world.note("%s moves to %s", self._name, process.name)
        if self._world.random.random() < 0.7:
            self._disconnect(self._stream)
        else:  # The old daemon does not hear of it for a while.
            self._world.after(3 * self._full_s, self._disconnect, self._stream)
        self._offered = 0
        self._connect(process, [Kept(self._request, self.hold.token if self.hold else 0, self._wait_until)])

    def _connect(self, process: Process, kept: list[Kept]) -> None:
        self._attempt += 1
        stream = self._stream = _Stream(process, self._world.now + self._full_s / 6, opened=not kept)
        sessions, opening = process.node.sessions, Open(self._session, self._attempt)

        def connect(now: float) -> None:
            stream.id = sessions.connect()
            process.sessions[stream.id] = lambda told: self._reply(stream, self._told, told)
            if self._movable and process.status not in (Status.RUNNING, Status.CHANGING):
                process.sessions[stream.id](SessionReply(stream.id, 0, LockOutcome.ENDED))
                stream.refused = True
            elif self._movable:
                offset_s = process.clock_offset_s
                sessions.open(
                    stream.id, opening, [Kept(k.id, k.token, k.wait_until + offset_s) for k in kept]
                )

        self._send(stream, connect)
        self._renew()

    def _disconnect(self, stream: _Stream) -> None:
        self._send(stream, lambda _: stream.process.node.sessions.disconnect(stream.id), even_if_refused=True)

    def _send(self, stream: _Stream, call: Callable[[float], object], even_if_refused: bool = False) -> None:
        def arrive(now: float) -> None:
            if even_if_refused or not stream.refused:
                call(now)

        stream.sent_until = max(stream.sent_until + _ROUNDING_S, self._later())
        self._world.at(stream.sent_until, stream.process.call, stream.process.step, arrive)

    def _reply(self, stream: _Stream, handle: Callable[..., None], *arguments: object) -> None:
        def arrive() -> None:
            if stream is self._stream and not self.finished:
                handle(*arguments)

        stream.received_until = max(stream.received_until + _ROUNDING_S, self._later())
        self._world.at(stream.received_until, arrive)

    def _later(self) -> float:
        return self._world.now + self._delay_s * self._world.random.random() ** 4

    def _tick(self) -> None:
        now = self._world.now
        if self.finished:
            return
        if not self.hold and now > self._wait_until + 10:
            self._finish()
        elif self._movable and (now >= self._stream.move_at or not self.process.alive):
            self.move()
        self._renew()
        self._world.after(self._full_s / (12 if self._movable else 3), self._tick)

    def _ask(self) -> None:
        self._request += 1
        stream, request = self._stream, self._request
        wanted, wait_s = (
            Acquire(self._lock, b"", self._shared, self._name),
            self._wait_until - self._world.now,
        )
        self._send(
            stream,
            lambda now: stream.process.node.sessions.acquire(stream.id, request, wanted, now, max(0, wait_s)),
        )

    def _renew(self) -> None:
        stream, sent = self._stream, self._world.now
        process, sessions = stream.process, stream.process.node.sessions

        def renew(now: float) -> None:
            valid_s = sessions.renew(stream.id, now, process.port.confirmed_at() + process.clock_offset_s)
            # The reply travels behind whatever the node has to tell first.
            lease = (sent + valid_s - _ROUNDING_S if valid_s else -math.inf, sessions.lease_s)
            self._world.after(0, process.call, self._reply, stream, self._renewed, *lease)

        if not stream.renewing and not self.finished:
            stream.renewing = True
            self._send(stream, renew)

    def _renewed(self, until: float, full_s: float) -> None:
        stream, now = self._stream, self._world.now
        stream.renewing = False
        if not self._believes(stream) or until <= now:
            return
        self._valid_until = max(self._valid_until, until) if stream.leased else until
        self._full_s, stream.leased = full_s, True
        stream.move_at = max(stream.move_at, until - full_s / 2)
        if self._offered:
            self._take(self._offered)
        elif self.hold and self.hold.until <= now:
            self.lost = True
        elif self.hold and not self.lost:
            trusted = not self._site.rivals_possible and not self._site.history.impersonated
            if trusted:
                self._site.locks.extended(self.hold)
            self.hold.until = max(self.hold.until, until)

    def _believes(self, stream: _Stream) -> bool:
        return stream.opened

    def _told(self, told: SessionReply) -> None:
        self._world.note(
            "%s, %r: %s %s", self._name, self._lock, told.outcome, told.reason or hex(told.token)
        )
        match told.outcome:
            case LockOutcome.OPENED:
                self._stream.opened = True
                self._stream.move_at = max(self._stream.move_at, self._world.now + self._full_s / 6)
                self._renew()
            case LockOutcome.LEAVING | LockOutcome.ENDED:
                self._stream.move_at = -math.inf
            case LockOutcome.GRANTED if self._attempt > 1 and not self._stream.leased:
                self._offered = told.token
            case LockOutcome.GRANTED:
                self._take(told.token)
            case LockOutcome.FORGOTTEN:
                self._ask()
            case LockOutcome.LOST if self.hold:
                self.lost = True  # It may take all of its lease to stop.
            case _:
                self._finish()

    def _take(self, token: int) -> None:
        site, now, self._offered = self._site, self._world.now, 0
        if self._valid_until <= now:
            self._finish()
            return
        self.hold = Hold(self._name, self._lock, self._shared, token, self._valid_until)
        if not site.rivals_possible and not site.history.impersonated:
            site.locks.granted(self.hold, now)
        self._world.after(self._hold_s, self._finish)

    def _finish(self) -> None:
        if self.finished:
            return
        self.finished, stream, now = True, self._stream, self._world.now
        self.lost |= self.hold is not None and self.hold.until <= now
        # If it is careless, its connection breaks, and it goes on until its lease ends.
        if self._world.random.random() >= self._careless:
            if self.hold:
                self.hold.until = min(self.hold.until, now)
            self._send(stream, lambda _: stream.process.node.sessions.release(stream.id, self._request))
        self._disconnect(stream)
