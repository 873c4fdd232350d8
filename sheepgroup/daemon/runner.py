"""Runs one node of the group layer against a real driver, a real disk and a real clock."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from msgspec.structs import replace

from sheepgroup.clock import SuspendWatch
from sheepgroup.daemon.check_probes import find_unreached, probe_disk
from sheepgroup.daemon.feed import Feed
from sheepgroup.daemon.translate import status_value
from sheepgroup.disk.epoch_log import EpochLog
from sheepgroup.driver import Driver, Event
from sheepgroup.errors import JoinRefused, SheepgroupError
from sheepgroup.group import effects
from sheepgroup.group.lock_messages import SessionReply
from sheepgroup.group.node import Node
from sheepgroup.group.records import StorageKind
from sheepgroup.group.status import Status, StatusReport, status_of, status_report_of
from sheepgroup.rpc import group_pb2

logger = logging.getLogger(__name__)

IDLE_TICK_S = 0.25
"""How often an idle node looks at its lease, and how exactly it can measure its own pauses."""
FIRST_JOIN_S = 1.0
"""For this long a node that has never had a group is starting, and not yet isolated."""


class Runner:
    def __init__(self, node: Node, log: EpochLog, make_driver: Callable[[Runner], Driver]) -> None:
        self.node = node
        self.log = log
        self.feed = Feed(log)
        self.driver = make_driver(self)
        self.sessions: dict[int, Callable[[SessionReply], None]] = {}
        self.status_listeners: list[Callable[[StatusReport], None]] = []
        self.status_since_ms = 0
        self.starting_until = -math.inf
        self.notes_delivered = 0
        self.pauses = 0
        self._loop = asyncio.get_running_loop()
        self.finished: asyncio.Future[None] = self._loop.create_future()
        self._disk = ThreadPoolExecutor(1, "epoch log")
        self._answers: dict[int, asyncio.Future[None]] = {}
        self._watchers: set[asyncio.Event] = set()
        self._leaving: asyncio.Task[None] | None = None
        self._dials: set[asyncio.Task[None]] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._suspends = SuspendWatch()
        self._lock_suspends = SuspendWatch()
        self._last_step = time.monotonic()
        self._pause = (-math.inf, 0.0)
        """When the last long pause ended, and its length."""
        self._published: tuple[object, ...] = ()

    def step(self, call: Callable[[float], object] | None = None) -> None:
        """Gives the node an input and the time, and carries out all that follows from it."""
        if self.finished.done():
            return
        now = time.monotonic()
        try:
            self._notice_pause(now)
            if call:
                call(now)
            self.node.tick(now)
            for effect in self.node.take_effects():
                self._perform(effect)
            self._publish_status()
        except Exception as error:
            # The state may be half changed, so exit. The group handles a dead node, but not a wrong one.
            self.fail(error)
            return
        self._set_timer(now)
        for watcher in self._watchers:
            watcher.set()

    def deliver(self, events: Sequence[Event]) -> None:
        self.step(lambda now: self.node.deliver(now, events))

    def enter(self, store_address: str, storage: StorageKind) -> None:
        if not self.node.left_because:
            self.starting_until = time.monotonic() + min(FIRST_JOIN_S, self.node.context.patience_s / 2)
        self.step(lambda now: self.node.enter(now, store_address, storage))

    def fail(self, error: BaseException) -> None:
        if not self.finished.done():
            self.finished.set_exception(error)

    def abandon(self, reason: str, error: SheepgroupError) -> None:
        """Tells the group why this node leaves, and ends the daemon with an error."""
        self.step(lambda now: self.node.withdraw(now, reason))
        self.fail(error)

    def answer_to(self, ticket: int) -> asyncio.Future[None]:
        answer = self._answers[ticket] = self._loop.create_future()
        self.step()
        return answer

    async def until(self, condition: Callable[[], object], timeout_s: float) -> bool:
        """Waits for a condition on the node, and says whether it came to hold."""
        watcher = asyncio.Event()
        self._watchers.add(watcher)
        try:
            async with asyncio.timeout(timeout_s):
                while not condition():
                    await watcher.wait()
                    watcher.clear()
        except TimeoutError:
            return False
        finally:
            self._watchers.remove(watcher)
        return True

    def lease_until(self) -> float:
        """When this node's lease ends, on `time.monotonic`."""
        return self._suspends.corrected(self.driver.lease_until(), self.driver.lease_s)

    def confirmed_at(self) -> float:
        """A time by which nobody had dropped this node, on `time.monotonic`. Lock leases count from it."""
        lease_s = self.node.context.lease_s()
        return self._lock_suspends.corrected(self.driver.confirmed_at() + lease_s, lease_s) - lease_s

    def status(self) -> Status:
        now = time.monotonic()
        status = status_of(self.node, leased=self.lease_until() > now)
        if status is Status.UNFORMATTED and self.driver.report().other_group:
            status = Status.WAITING
        return Status.CHANGING if self._is_starting(now) else status

    def status_report(self) -> StatusReport:
        now = time.monotonic()
        leased = self.lease_until() > now
        report = status_report_of(
            self.node, leased=leased, trouble="" if leased else self.driver.report().trouble
        )
        if self._is_starting(now):
            return replace(report, status=Status.CHANGING, reason="This node is starting.", next_steps=[])
        if report.status is Status.UNFORMATTED and (sight := self.driver.report()).other_group:
            reason = " ".join(("A running cluster with this key is in sight.", *sight.notices))
            step = "Let this node reach its members; or, for a separate cluster, give it another key."
            return replace(report, status=Status.WAITING, reason=reason, next_steps=[step])
        return report

    async def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._leaving:
            await self._leaving
        await self.driver.close()
        self._disk.shutdown()

    def _is_starting(self, now: float) -> bool:
        node = self.node
        return now < self.starting_until and not (
            node.stopping or node.left_because or (node.participant and node.participant.state)
        )

    def _perform(self, effect: effects.Effect) -> None:
        match effect:
            case effects.Send(payload):
                self.driver.send(payload)
            case effects.Deliver(sender, payloads, fence):
                self.notes_delivered += len(payloads)
                self.feed.publish_notes(sender.id, payloads, fence)
            case effects.Answer(ticket, error):
                self._answer(ticket, error)
            case SessionReply(session):
                if tell := self.sessions.get(session):
                    tell(effect)
            case effects.WriteLog(write):
                self._loop.run_in_executor(self._disk, self.log.store, write).add_done_callback(self._stored)
            case effects.ProbeDisk():
                probe_disk(Path(self.log.name).parent, lambda: self.step(self.node.probed))
            case effects.DialStorage():
                self._dials.add(task := self._loop.create_task(self._dial(effect)))
                task.add_done_callback(self._dials.discard)
            case effects.Serve(entry):
                record = entry.record
                logger.info("Epoch %d (term %d) is active: %s.", record.epoch, record.term, record.cause)
                self.feed.publish_epoch(record.term)
            case effects.SetStanding(admitted, running, zones):
                self.driver.set_zones(zones)
                self.driver.set_standing(admitted, running)
            case effects.Remember(hint):
                self.driver.remember(hint)
            case effects.Join(incarnation):
                ended, length_s = self._pause
                if time.monotonic() - ended < 2 * self.node.context.patience_s:
                    self.node.context.absence_reason = f"was paused for {length_s:.1f} s"
                self.driver.join(incarnation)
            case effects.Leave():
                self._leaving = self._loop.create_task(self.driver.leave())
                self._leaving.add_done_callback(lambda _: self.step(self.node.left))
            case effects.Expel(member):
                self.driver.expel(member)
            case effects.LogWarning(text):
                logger.warning("%s", text)
            case effects.Exit(None):
                self.finished.set_result(None)
            case effects.Exit(refusal):
                self.fail(JoinRefused(refusal))

    async def _dial(self, dial: effects.DialStorage) -> None:
        unreached = await find_unreached(dial.addresses)
        self.step(lambda now: self.node.dialled(now, dial.check, unreached))

    def _answer(self, ticket: int, error: Exception | None) -> None:
        answer = self._answers.pop(ticket, None)
        if not answer or answer.done():
            return
        if error:
            answer.set_exception(error)
        else:
            answer.set_result(None)

    def _stored(self, result: asyncio.Future[bytes]) -> None:
        try:
            self.log.commit(result.result())
        except OSError as error:
            # After a failed sync the file's content is unknown, so exit; the next start reads it again.
            failure = SheepgroupError(f"Cannot write the epoch log {self.log.name}: {error.strerror}.")
            self.abandon(f"its disk failed: {error.strerror}", failure)
        else:
            self.step(self.node.stored)

    def _notice_pause(self, now: float) -> None:
        gap_s, self._last_step = now - self._last_step, now
        if gap_s > IDLE_TICK_S + self.driver.timeout_s / 2:
            self.pauses += 1
            self._pause = (now, gap_s)
            logger.warning("This node was paused for %.1f s: stopped, swapped out or starved of CPU.", gap_s)

    def _publish_status(self) -> None:
        status, proposer = self.status(), self.node.proposer
        key = (status, self.log.served_term, proposer.summary if proposer else None)
        if key == self._published:
            return
        if key[:1] != self._published[:1]:
            self.status_since_ms = self.node.context.time_ms()
        self._published, report = key, self.status_report()
        if report.status not in (Status.RUNNING, Status.CHANGING):
            level = logging.WARNING if report.status is Status.ISOLATED else logging.INFO
            logger.log(level, "%s: %s", report.status.capitalize(), report.reason)
        state = group_pb2.State(
            status=status_value(report.status),
            reason=report.reason,
            term=self.log.served_term,
            lost_term=self.log.lost_term,
        )
        self.feed.publish_state(group_pb2.Event(state=state))
        for listener in self.status_listeners:
            listener(report)

    def _set_timer(self, now: float) -> None:
        due = min(self.node.wake_at(), now + IDLE_TICK_S)
        if (lease_until := self.lease_until()) > now:
            due = min(due, lease_until)
        if self._timer and self._timer.when() <= due:
            return
        if self._timer:
            self._timer.cancel()
        self._timer = self._loop.call_at(due, self._on_timer)

    def _on_timer(self) -> None:
        self._timer = None
        self.step()
