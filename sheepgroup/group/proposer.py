"""Decides when a member sends its `Hello`, a proposal or an operator's order, and runs the timeouts."""

import math

from msgspec import Struct

from sheepgroup.driver import Incarnation
from sheepgroup.errors import WrongState
from sheepgroup.group import join_checks, messages, proposals
from sheepgroup.group.context import Context
from sheepgroup.group.effects import Answer
from sheepgroup.group.gather import Gathering, History, follows, gather
from sheepgroup.group.hint import unserved_hint
from sheepgroup.group.lock_messages import LeaseOver
from sheepgroup.group.log import tip_of
from sheepgroup.group.messages import Hello, Overdue, ProposerMessage, StartOrder
from sheepgroup.group.participant import Participant
from sheepgroup.group.records import Member
from sheepgroup.group.state import SPARED_PATIENCES, GroupState

JOIN_GAP_S = 0.5
"""The least time between two records that only admit joiners, so that a crowd makes few epochs."""


class GatherSummary(Struct, frozen=True):
    """Who is gathered in a stopped group, as of the last time that every member's `Hello` was in."""

    history: History | None
    """The history that this node would start in."""
    present: list[Member]
    strangers: list[Member]
    knows_cluster: bool


class PendingOrder(Struct, frozen=True):
    """An operator's order, kept until it has been carried out or cannot be."""

    ticket: int
    branch_id: str
    ordered_by: str
    copies: int = 0
    parent: bytes = b""


class Proposer:
    def __init__(self, context: Context, participant: Participant) -> None:
        self.summary: GatherSummary | None = None
        self.pending_order: PendingOrder | None = None
        self._context = context
        self._participant = participant
        self._lease_ends: dict[bytes, float] = {}
        self._admit_at = -math.inf
        self._review_at = math.inf
        self._watched_progress = (-1, -1)
        self._overdue_at = math.inf
        self._halves_overdue = 0

    def wake_at(self) -> float:
        return min(self._review_at, self._overdue_at)

    def act(self, now: float) -> None:
        participant, state = self._participant, self._participant.state
        if not state:
            return
        self._watch_awaited(state, now)
        if now >= self._review_at:
            participant.changed, self._review_at = True, math.inf
        if not participant.changed:
            return
        self._lease_ends = {
            owner: self._lease_ends.get(owner, now + lease_s) for owner, lease_s in state.locks.leases.items()
        }
        if state.active:
            self._notice_running(state)
        if not participant.proposer_in_flight:
            participant.changed = False
            for message in self._due_messages(state, now):
                participant.send(message)

    def _due_messages(self, state: GroupState, now: float) -> list[ProposerMessage]:
        me = self._participant.me
        if me in state.unannounced or me in state.catching_up:
            # Wait for pending writes, or the others would decide from a tip that is about to change.
            return [self._hello(state)] if self._context.barrier.idle else []
        is_leader = proposals.leader(state) == me
        over = self._leases_over(now) if is_leader else []
        if state.unannounced or state.proposal or me not in state.announced:
            return over
        if conflicts := list(join_checks.conflicts(state)):
            return over + [refusal for speaker, refusal in conflicts if speaker == me]
        if is_leader:
            return over + self._leader_messages(state, now)
        return [] if state.active else self._cold_start_messages(state, me)

    def _hello(self, state: GroupState) -> Hello:
        context = self._context
        return Hello(
            state.hello_round,
            messages.PROTOCOLS,
            context.member,
            tip_of(context.log),
            context.lease_s(),
            context.last_known_epoch is not None,
            context.absence_reason,
            unserved_hint(context.recall(), context.log),
            context.timeout_s(),
            context.entered,
        )

    def _leases_over(self, now: float) -> list[ProposerMessage]:
        self._review_at = min((end for end in self._lease_ends.values() if end > now), default=math.inf)
        return [LeaseOver(owner) for owner, end in self._lease_ends.items() if end <= now]

    def _leader_messages(self, state: GroupState, now: float) -> list[ProposerMessage]:
        admit = now >= self._admit_at
        due = proposals.leader_messages(
            state, self._context.log, self._context.time_ms(), admit_joiners=admit
        )
        if len(state.announced) > len(state.active_members):
            if not admit:
                self._review_at = min(self._review_at, self._admit_at)
            elif any(isinstance(message, messages.Proposal) for message in due):
                self._admit_at = now + JOIN_GAP_S
        return due or proposals.finished_drains(state, self._participant.reports)

    def _cold_start_messages(self, state: GroupState, me: Incarnation) -> list[ProposerMessage]:
        gathering = gather(state.tips, state.shared_records, state.hints, state.entered)
        due = proposals.cold_start_messages(state, me, gathering, self._context.log, self._context.time_ms())
        if gathering.needed_records:
            return due
        self.summary = self._summarise(state, gathering)
        if any(history.complete for history in gathering.histories) or state.order:
            return due
        return self._order(state, self.summary)

    def _summarise(self, state: GroupState, gathering: Gathering) -> GatherSummary:
        history = gathering.history_for(state.announced[self._participant.me].tip)
        if history and any(hello.tip.served_term for hello in state.announced.values()):
            self._context.last_known_epoch = history.last
        summary = GatherSummary(history, [], [], bool(state.knows_cluster))
        for hello in state.announced.values():
            ours = not history or follows(hello.tip, history.last.record)
            (summary.present if ours else summary.strangers).append(hello.member)
        return summary

    def _order(self, state: GroupState, summary: GatherSummary) -> list[ProposerMessage]:
        if not (pending_order := self.pending_order):
            return []
        if not pending_order.parent and (
            summary.history or summary.knows_cluster or self._context.last_known_epoch
        ):
            self.end_pending_order(
                WrongState("These nodes know of a cluster already, so nothing was formatted.")
            )
        elif pending_order.parent and (
            not summary.history or summary.history.last.hash != pending_order.parent
        ):
            self.end_pending_order(
                WrongState("The gathered nodes changed meanwhile; see `cluster info`, and try again.")
            )
        else:
            return [
                StartOrder(
                    state.progress,
                    pending_order.branch_id,
                    pending_order.ordered_by,
                    pending_order.copies,
                    pending_order.parent,
                )
            ]
        return []

    def _notice_running(self, state: GroupState) -> None:
        assert state.active
        self._context.last_known_epoch, self.summary = state.active, None
        if self.pending_order:
            granted = any(branch.id == self.pending_order.branch_id for branch in state.active.record.lineage)
            self.end_pending_order(
                None if granted else WrongState("The cluster has started meanwhile, without this order.")
            )

    def end_pending_order(self, error: Exception | None) -> None:
        if self.pending_order:
            self._context.effects.append(Answer(self.pending_order.ticket, error))
            self.pending_order = None

    def _watch_awaited(self, state: GroupState, now: float) -> None:
        """Sends `Overdue` if members have owed a `Hello` or an `Ack` for a whole timeout.

        The timeout is counted as two halves. With one deadline, a node that was itself paused would wake up
        past it and expel others before they had a chance to answer.
        """
        half_s, progress = self._context.patience_s / 2, (state.progress, self._participant.welcome_parts)
        if not state.awaited:
            self._overdue_at = math.inf
        elif progress != self._watched_progress:
            self._watched_progress, self._overdue_at, self._halves_overdue = progress, now + half_s, 0
        elif now >= self._overdue_at:
            assert self._participant.view
            watcher = next(
                (member for member in self._participant.view.members if member not in state.awaited), None
            )
            self._overdue_at, self._halves_overdue = now + half_s, self._halves_overdue + 1
            if self._halves_overdue >= 2 and watcher == self._participant.me:
                self._participant.send(Overdue(state.progress, self._halves_overdue >= 2 * SPARED_PATIENCES))
