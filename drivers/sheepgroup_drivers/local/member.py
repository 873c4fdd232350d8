"""One incarnation: it joins, appends, reads the order log into events, and watches the others."""

import asyncio
import math
import os
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack

from sheepgroup.driver import (
    Departure,
    DriverError,
    DriverSettings,
    Event,
    Evicted,
    Incarnation,
    Message,
    View,
)
from sheepgroup_drivers.local import fifo, hint
from sheepgroup_drivers.local.folder import Folder
from sheepgroup_drivers.local.garbage_collector import GarbageCollector
from sheepgroup_drivers.local.order import LogLost, OrderLog, Unreadable, start_segment
from sheepgroup_drivers.local.peers import Peers
from sheepgroup_drivers.local.records import MAX_MEMBERS, Kind, Membership, Record
from sheepgroup_drivers.local.ring import Ring
from sheepgroup_drivers.local.ring_writer import BATCH, BATCH_BYTES, RingWriter
from sheepgroup_drivers.timeouts import AdaptiveTimeout

TICKS_PER_TIMEOUT = 10
LONGEST_TICK_S = 1.0


class _Dropped(Exception):
    def __init__(self, departure: Departure) -> None:
        self.departure = departure


class Member:
    def __init__(
        self,
        folder: Folder,
        settings: DriverSettings,
        timeout: AdaptiveTimeout,
        me: Incarnation,
        deliver: Callable[[Sequence[Event]], None],
        fail: Callable[[Exception], None],
    ) -> None:
        self._folder, self._settings, self._me = folder, settings, me
        self._deliver, self._fail = deliver, fail
        self._loop = asyncio.get_running_loop()
        self._resources = ExitStack()
        self._peers = Peers(folder, self._step_soon)
        self._writer = RingWriter()
        self.hint = b""
        self._hint_writer = hint.HintWriter(folder, me, self._members_now)
        self._progress = asyncio.Event()
        self._undelivered: deque[tuple[int, Record, View | None]] = deque()
        self._to_expel: set[Incarnation] = set()
        self._attached = self._joined = self._in_view = self._leaving = self._ended = False
        self._asked_for_room = False
        self._read_at = self._ticked_at = time.monotonic()
        self._timeout = timeout
        self.timeout_s = timeout.seconds(self._read_at, members=1)
        self._tick_s = 0.0
        self._timer: asyncio.Handle = self._loop.call_soon(self._tick)
        self._next_step: asyncio.Handle | None = None

    @property
    def active(self) -> bool:
        return self._in_view and not self._leaving and not self._ended

    def confirmed_at(self) -> float:
        # This member was in the view when it last read the whole log, so any drop is later than that.
        return self._read_at if self.active else -math.inf

    def lease_until(self) -> float:
        return self._read_at + self.timeout_s if self.active else 0.0

    def send(self, payload: bytes) -> None:
        self._writer.queue.add(payload)
        self._step_soon()

    def expel(self, member: Incarnation) -> None:
        if member != self._me:
            self._to_expel.add(member)
            self._step_soon()

    def remember(self, latest: bytes) -> None:
        self.hint = latest
        self._hint_writer.write_soon(latest)

    def _members_now(self) -> tuple[Incarnation, ...]:
        self._step()
        return () if self._ended else self._log.membership.members

    async def drain(self) -> None:
        await self._wait_until(lambda: not self._writer.queue.full)

    async def leave(self) -> None:
        self._leaving = True
        try:
            async with asyncio.timeout(self._settings.patience_s * 0.9):
                await self._hint_writer.flush()
                self._step_soon()
                await self._wait_until(lambda: False)
        except TimeoutError:
            pass  # Messages are still unsent, and a goodbye would promise that all were delivered.
        finally:
            self.end()

    def end(self) -> None:
        self._ended = True
        self._timer.cancel()
        self._peers.close()
        self._resources.close()
        self._progress.set()

    async def _wait_until(self, condition: Callable[[], bool]) -> None:
        while not self._ended and not condition():
            self._progress.clear()
            await self._progress.wait()

    def _step_soon(self) -> None:
        if self._next_step is None:
            self._next_step = self._loop.call_soon(self._scheduled_step)

    def _scheduled_step(self) -> None:
        self._next_step = None
        self._step()

    def _on_wakeup(self) -> None:
        fifo.clear(self._fifo)
        self._step()

    def _tick(self) -> None:
        now = time.monotonic()
        # If the tick is very late, this process was paused. That time must not count as others' silence.
        watched_s = min(now - self._ticked_at, 2 * self._tick_s)
        self._ticked_at = now
        self._adapt_timing()
        self._step(watched_s)

    def _adapt_timing(self) -> None:
        """Updates this member's timeout, and times the next tick by the shortest timeout in the group."""
        members = len(self._log.membership.members) if self._attached else 1
        self.timeout_s = self._timeout.seconds(time.monotonic(), members)
        shortest_s = self._peers.shortest_timeout_s(self.timeout_s)
        self._tick_s = min(shortest_s / TICKS_PER_TIMEOUT, LONGEST_TICK_S)
        self._timer.cancel()
        self._timer = self._loop.call_at(self._ticked_at + self._tick_s, self._tick)

    def _step(self, watched_s: float | None = None) -> None:
        if self._ended:
            return
        try:
            events = self._advance(watched_s)
        except (_Dropped, LogLost, FileNotFoundError) as why:
            events = [self._evicted(why.departure if isinstance(why, _Dropped) else None)]
            self.end()
        except (OSError, DriverError) as error:
            self.end()
            self._fail(error)
            return
        self._progress.set()
        if events and not self._leaving:
            self._in_view = True
            self._deliver(events)

    def _evicted(self, departure: Departure | None) -> Evicted:
        """`departure` is None if the log has gone before this member could read why it was dropped."""
        reason = _REASONS[departure] if departure else f"It lost its place in {self._folder.path}."
        now = time.monotonic()
        paused_s = now - self._read_at
        if paused_s > self.timeout_s:
            reason += f" This process was paused, or kept from running, for {paused_s:.1f} s."
        if departure is Departure.SILENT or (not departure and paused_s > self.timeout_s):
            self._timeout.dropped(now, self._read_at)
        return Evicted(reason)

    def _advance(self, watched_s: float | None) -> list[Event]:
        if not self._joined and (self._leaving or not self._try_to_join()):
            if self._leaving:
                self.end()
            return []
        start = self._log.position
        appended = self._publish()
        self._read()
        if watched_s is not None:
            appended |= self._drop(Kind.SILENT, set(self._peers.silent_after(watched_s)))
            if self._log.membership.members[0] == self._me:
                self._collector.collect(self._peers.slowest_cursor(self._ring.cursor))
        appended |= self._drop(Kind.GONE, self._peers.dead) | self._drop(Kind.EXPELLED, self._to_expel)
        if self._leaving and not self._writer and self._hint_writer.idle:
            self._say_goodbye()
            return []
        if appended:
            self._peers.wake_all()
        if self._writer and self._log.position != start:
            self._step_soon()  # What was read may have freed room in the ring.
        return self._take_events()

    def _attach(self) -> None:
        resources, folder, me = self._resources, self._folder, self._me
        folder.prepare()
        self._fifo = fifo.create(folder, me)
        resources.callback(self._remove_files_if_unused)
        resources.callback(os.close, self._fifo)
        self._loop.add_reader(self._fifo, self._on_wakeup)
        resources.callback(self._loop.remove_reader, self._fifo)
        self._ring = Ring.create(folder.ring(me), me, self.timeout_s, self._settings.keys)
        resources.callback(self._ring.close)
        self._log = self._open_log()
        resources.callback(self._log.close)
        self._collector = GarbageCollector(folder, self._log, self._read)
        self._attached = True

    def _open_log(self) -> OrderLog:
        while True:
            try:
                return OrderLog(self._folder, self._me)
            except LogLost:
                continue
            except Unreadable as broken:
                if self._in_use() and self._folder.segments()[-1:] == [broken.segment]:
                    raise DriverError(
                        f"The group in {self._folder.path} is damaged, or of another version of the local "
                        "driver. Stop all its nodes, and start them again."
                    ) from None
                start_segment(self._folder, broken.segment + 1, Membership(), self._me)

    def _in_use(self) -> bool:
        rings = self._peers.watch(self._folder.owners() - {self._me})
        reading = any(ring.cursor for ring in rings)
        self._peers.close()
        return reading

    def _try_to_join(self) -> bool:
        """One attempt, which fails if the view changes between the checks and the append."""
        if not self._attached:
            self._attach()
        self._read()
        membership = self._log.membership
        if not all(
            ring.shares_keys_with(self._settings.keys) for ring in self._peers.watch(membership.members)
        ):
            raise DriverError(
                f"The nodes in {self._folder.path} have another cluster key. Give this node their key file, "
                "or another folder."
            )
        self._send_heartbeat()
        if self._drop(Kind.GONE, self._peers.dead):
            self._peers.wake_all()
        elif len(membership.members) >= MAX_MEMBERS:
            raise DriverError(f"The local driver holds {MAX_MEMBERS} nodes at most, and this group is full.")
        else:
            self._append(Record(Kind.JOIN, self._me, membership.number))
            self._read()
            self._send_heartbeat()
        if self._joined:
            self._peers.wake_all()
            self.hint = hint.read(self._folder)
        self._step_soon()
        return self._joined

    def _append(self, record: Record) -> int:
        while (position := self._log.append(record)) is None:
            self._read()
        return position

    def _read(self) -> None:
        now, log = time.monotonic(), self._log
        number = log.membership.number
        for position, record, view in log.read():
            if view and self._me in view.left:
                raise _Dropped(view.left[self._me])
            if view and self._me in view.joined:
                self._joined = True
            if self._joined and (
                view or (record.kind < Kind.JOIN and record.author in log.membership.members)
            ):
                self._undelivered.append((position, record, view))
        self._read_at = now
        if self._joined and log.membership.number != number:
            self._peers.watch([member for member in log.membership.members if member != self._me])
            self._collector.view_changed = True
            self._adapt_timing()

    def _publish(self) -> bool:
        appended = False
        while self._writer:
            span = self._writer.write_batch(self._ring)
            if span is None:
                self._writer.reclaim(self._peers.slowest_cursor(self._ring.cursor))
                span = self._writer.write_batch(self._ring)
            if span is None:
                if self._asked_for_room:
                    return appended
                self._asked_for_room = True
                self._append(Record(Kind.RING_FULL, self._me))
                return True
            self._writer.set_log_position(self._append(Record.batch(self._me, span)))
            self._asked_for_room, appended = False, True
        return appended

    def _drop(self, kind: Kind, suspects: set[Incarnation]) -> bool:
        """Appends a view without the suspects. If another view comes first, a later step tries again."""
        if suspects:
            suspects.intersection_update(self._log.membership.members)
        if not suspects:
            return False
        self._append(self._log.membership.drop(self._me, kind, suspects))
        self._read()
        self._step_soon()
        return True

    def _say_goodbye(self) -> None:
        self._append(Record(Kind.GOODBYE, self._me))
        self._peers.wake_all()
        try:
            self._read()
        except _Dropped:
            # With nobody left, nobody needs the last messages in this member's ring.
            self._joined = bool(self._log.membership.members)
            raise

    def _take_events(self) -> list[Event]:
        """The next events, few enough that the event loop soon gets its turn again."""
        events: list[Event] = []
        waiting, size = [], 0
        while self._undelivered and size < BATCH_BYTES:
            _, record, view = self._undelivered.popleft()
            if view:
                events.append(view)
                self._peers.release(keep=view.members)
            elif record.kind == Kind.RING_FULL:
                waiting.append(record.author)
            else:
                author, span = record.author, record.span()
                ring = self._ring if author == self._me else self._peers.ring_of(author)
                batch = ring and ring.read(span)
                if not batch:
                    raise LogLost
                events += [Message(author, payload) for payload in BATCH.decode(batch)]
                size += span.size
        self._send_heartbeat()
        for member in waiting:
            self._peers.wake(member)
        if self._undelivered or self._me in waiting:
            self._step_soon()
        return events

    def _send_heartbeat(self) -> None:
        cursor = self._undelivered[0][0] if self._undelivered else self._log.position
        self._ring.send_heartbeat(cursor, self.timeout_s)

    def _remove_files_if_unused(self) -> None:
        if not self._joined:
            self._folder.remove_files_of(self._me)


_REASONS = {
    Departure.GOODBYE: "It said goodbye.",
    Departure.GONE: "The others took it for dead, since its files were gone.",
    Departure.SILENT: "It was silent for longer than its timeout.",
    Departure.EXPELLED: "Another member expelled it.",
}
