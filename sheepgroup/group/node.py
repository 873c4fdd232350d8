"""One node of the group layer. It takes events and the time, and leaves effects for its shell to carry out.

After any call, the shell calls `tick` and drains `take_effects`; it ticks again no later than `wake_at`.
"""

import itertools
import math
from collections.abc import Sequence

from msgspec import structs

from sheepgroup.driver import Event, Evicted, Message
from sheepgroup.errors import Unavailable
from sheepgroup.group.check_leader import CheckLeader
from sheepgroup.group.context import Context
from sheepgroup.group.effects import Effect, Exit, Join, Leave, LogWarning
from sheepgroup.group.lock_messages import LockMessage
from sheepgroup.group.messages import LeaveReason, Shutdown
from sheepgroup.group.participant import Participant, Request, StopCause
from sheepgroup.group.proposer import PendingOrder, Proposer
from sheepgroup.group.records import SET_ASIDE, NodeId, StorageKind
from sheepgroup.group.reporter import Reporter
from sheepgroup.group.reports import DataReport
from sheepgroup.group.self_check import SelfCheck
from sheepgroup.group.sessions import Sessions
from sheepgroup.group.stalls import Source
from sheepgroup.group.state import SPARED_PATIENCES


class Node:
    def __init__(self, context: Context) -> None:
        self.context = context
        self.sessions = Sessions(context, self._send_for_session)
        self.participant: Participant | None = None
        self.proposer: Proposer | None = None
        self.ready = False
        """Whether the node could serve: it has its storage node, or needs none."""
        self.not_ready_because = ""
        """Sentences on why the storage node is waited for, if there is more to say than that."""
        self.self_check = SelfCheck(context)
        self.stopping: StopCause | None = None
        self.left_because = ""
        """Why the node last left its group; empty if it never has."""
        self._reporter: Reporter | None = None
        self._check_leader: CheckLeader | None = None
        self._emit = context.effects.append
        self._tickets = itertools.count()
        self._leaving = False
        self._exited = False

    def take_effects(self) -> list[Effect]:
        effects = self.context.effects.copy()
        self.context.effects.clear()
        return effects

    def wake_at(self) -> float:
        return min(
            self.sessions.wake_at(),
            self.self_check.wake_at(),
            self._disk_deadline(),
            self.proposer.wake_at() if self.proposer else math.inf,
            self._reporter.wake_at if self._reporter else math.inf,
            self._check_leader.wake_at if self._check_leader else math.inf,
        )

    @property
    def patiences(self) -> int:
        """How many patiences the node waits for its disk or its storage node before it leaves."""
        return SPARED_PATIENCES if self.self_check.spared else 1

    # What happens to the node

    def enter(self, now: float, store_address: str = "", storage: StorageKind = StorageKind.NONE) -> None:
        """From now on the node joins, and joins again whenever it is dropped."""
        self.ready = True
        self.context.member = structs.replace(
            self.context.member, store_address=store_address, storage=storage
        )
        self.tick(now)

    def report_data(self, now: float, report: DataReport | None) -> None:
        self.context.data_report = report
        self.tick(now)

    def storage_reported(self, now: float, next_in_s: float | None) -> None:
        """A regular report has come, and the next is due after so long; with None, no more are."""
        if self.participant and next_in_s is not None:
            self.participant.storage_reported()
        self.self_check.stalls.watch(
            now, Source.STORAGE_REPORT, None if next_in_s is None else now + next_in_s
        )
        self.tick(now)

    def storage_synced(self, now: float, slowest_s: float) -> None:
        self.self_check.stalls.take_slowest_sync(now, slowest_s)
        self.tick(now)

    def probed(self, now: float) -> None:
        self.self_check.probed(now)
        self.tick(now)

    def dialled(self, now: float, check: bytes, unreached: list[NodeId]) -> None:
        self.self_check.dialled(check, unreached)
        self.tick(now)

    def withdraw(self, now: float, reason: str) -> None:
        """Leaves at once, until the next `enter`. `reason` is a phrase for the epoch log."""
        self.ready = False
        self._leave(reason)
        self.tick(now)

    def stop(self, now: float, reason: str) -> None:
        """Leaves the group once this node's lock holders have stopped, and then exits."""
        self._begin_stopping(StopCause(reason))
        self.tick(now)

    def deliver(self, now: float, events: Sequence[Event]) -> None:
        for event in events:
            if not (participant := self.participant):
                break
            if isinstance(event, Message):
                participant.on_message(event, now)
            elif isinstance(event, Evicted):
                self._emit(LogWarning(f"Dropped from the group, and joining again: {event.reason}"))
                self._end_participation(f"This node was dropped from its group: {event.reason}")
            else:
                participant.on_view(event, now)
            if participant.stop_cause:
                self._begin_stopping(participant.stop_cause)
        self.tick(now)

    def stored(self, now: float) -> None:
        self.context.barrier.stored(now)
        if self.participant:
            self.participant.changed = True
        self.tick(now)

    def left(self, now: float) -> None:
        self._leaving = False
        self.tick(now)

    def tick(self, now: float) -> None:
        if self.participant and self.participant.is_active:
            self.sessions.tick(now, self.participant.me, self.participant.state)
        else:
            self.sessions.tick(now, b"", None)
        self.self_check.act(now, self.participant)
        if now >= self._disk_deadline():
            self._leave(f"its disk did not answer for {self.patiences * self.context.patience_s:.1f} s")
        if (reason := self.self_check.aside_because) and self._must_step_aside():
            self._leave(f"{SET_ASIDE}: {reason}")
        if self.stopping and self.sessions.idle:
            self._leave("")
        if self.proposer:
            self.proposer.act(now)
            if self._reporter:
                self._reporter.act(now)
            if self._check_leader:
                self._check_leader.act(now)
        elif not self._leaving and self.context.barrier.idle:
            self._join_or_exit()

    # What clients ask. A ticket is answered by an `Answer`.

    def request(self, message: Request) -> int:
        """Raises `Unavailable` unless the node is a member; for a shutdown, being gathered will do."""
        participant = self.participant
        announced = participant and participant.state and participant.me in participant.state.announced
        if (
            not participant
            or not (announced if isinstance(message, Shutdown) else participant.is_active)
            or self.stopping
        ):
            raise Unavailable("This node is not a member of a running cluster.")
        ticket = next(self._tickets)
        participant.request(message, ticket)
        return ticket

    def order(self, ordered_by: str, *, copies: int = 0, parent: bytes = b"") -> int:
        """Formats the cluster, or with `parent` forces it to start from the record with that hash."""
        if not self.participant or not self.proposer:
            raise Unavailable("This node is not in a group.")
        self.proposer.end_pending_order(
            Unavailable("A later order took this one's place; see `cluster info`.")
        )
        pending_order = PendingOrder(
            next(self._tickets), self.context.random_bytes(16).hex(), ordered_by, copies, parent
        )
        self.proposer.pending_order, self.participant.changed = pending_order, True
        return pending_order.ticket

    def cancel_order(self, ticket: int) -> None:
        """Drops an order whose caller has gone, which could otherwise be carried out much later."""
        if self.proposer and self.proposer.pending_order and self.proposer.pending_order.ticket == ticket:
            self.proposer.pending_order = None

    def _send_for_session(self, message: LockMessage) -> None:
        if self.participant:
            self.participant.send(message)

    def _disk_deadline(self) -> float:
        since = self.context.barrier.writing_since
        if since is None or not self.participant:
            return math.inf
        return since + self.patiences * self.context.patience_s

    def _must_step_aside(self) -> bool:
        participant = self.participant
        return bool(participant and participant.state and participant.state.must_step_aside(participant.me))

    def _begin_stopping(self, stop_cause: StopCause) -> None:
        if not self.stopping:
            self.stopping = stop_cause
            self._reporter = None  # A node on its way out must not confirm that all is well.
            self.sessions.stopping(
                f"Its node is stopping. {stop_cause.reason}", whole_cluster=stop_cause.whole_cluster
            )

    def _join_or_exit(self) -> None:
        if self.stopping:
            if not self._exited:
                self._exited = True
                self._emit(Exit(self.stopping.reason if self.stopping.refused else None))
        elif self.ready:
            self.participant = Participant(self.context, self.sessions)
            self.proposer = Proposer(self.context, self.participant)
            self._reporter = Reporter(self.context, self.participant)
            self._check_leader = CheckLeader(self.context, self.participant)
            self._emit(Join(self.participant.me))

    def _leave(self, reason: str) -> None:
        if not self.participant:
            return
        if reason:
            self._emit(LogWarning(f"Leaving the group: {reason}."))
            self.participant.send(LeaveReason(reason))
        self._end_participation(
            f"This node left its group: {reason}." if reason else "This node is stopping."
        )
        self._leaving = True
        self._emit(Leave())

    def _end_participation(self, reason: str) -> None:
        assert self.participant and self.proposer
        self.participant.end(reason)
        self.proposer.end_pending_order(
            Unavailable(f"{reason} See `cluster info` for what became of the order.")
        )
        self.participant, self.proposer, self.left_because = None, None, reason
        self._reporter = self._check_leader = None
        self.sessions.participation_ended(reason)
