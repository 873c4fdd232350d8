"""The leader's part in checks: it opens one at a time, gathers the answers, and sends the verdict.

A new leader begins with none of this knowledge, which only delays a verdict.
"""

import itertools
import math
from dataclasses import dataclass, field

from sheepgroup.group import verdicts
from sheepgroup.group.check_messages import AskCheck, Check, Checked, Verdict
from sheepgroup.group.context import Context
from sheepgroup.group.effects import LogWarning
from sheepgroup.group.participant import Participant
from sheepgroup.group.proposals import leader
from sheepgroup.group.records import NodeId
from sheepgroup.group.reports import Path, cut_paths
from sheepgroup.group.state import GroupState

ANSWERS_WITHIN_S = 1.5
ASKED_GAP_S = 0.5
FIRST_GAP_S = 1.0
LONGEST_GAP_S = 4.0
"""While complaints stand or nodes are spared, checks that change nothing come further and further apart."""
COMPLAINT_S = 2.0
"""How long a storage node waits before it complains."""
REVIEW_EVERY_S = 1.0
EXEMPT_S = 60.0
"""For this long a node that was called back is not set aside again."""
ABSENT_S = 60.0
"""A node that has been out of the group for this long is simply away, and loses its mark."""


@dataclass
class _OpenCheck:
    message: Check
    awaited: set[NodeId]
    answers: dict[NodeId, Checked] = field(default_factory=dict)


class CheckLeader:
    def __init__(self, context: Context, participant: Participant) -> None:
        self.wake_at = math.inf
        self._emit = context.effects.append
        self._participant = participant
        self._numbers = itertools.count()
        self._open: _OpenCheck | None = None
        self._opened_at = -math.inf
        self._gap_s = FIRST_GAP_S
        self._askers: set[NodeId] = set()
        self._cut_s = max(1.0, context.patience_s - COMPLAINT_S)
        """How long a complaint must stand. A long timeout is chosen for slow disks, which also cause them."""
        self._cut_since: dict[Path, float] = {}
        self._cuts_version = -1
        self._exempt_until: dict[NodeId, float] = {}
        self._absent_since: dict[NodeId, float] = {}
        self._refused: set[NodeId] = set()
        self._review_at = -math.inf
        self._reviewed_version = -1

    def act(self, now: float) -> None:
        participant, state = self._participant, self._participant.state
        self.wake_at = math.inf
        if not state or self._is_idle(state) or leader(state) != participant.me:
            return
        for node, message in participant.check_inbox:
            if isinstance(message, AskCheck):
                self._askers.add(node)
            elif self._open and message.id == self._open.message.id:
                self._open.answers[node] = message
                self._open.awaited.discard(node)
        participant.check_inbox.clear()
        if participant.reports.version != self._cuts_version or not participant.reports.complainers:
            self._note_cuts(now)
        if state.aside and not participant.verdicts_in_flight:
            self._review_marks(now, state)
        if participant.verdicts_in_flight:
            return  # The next verdict must build on this one.
        if self._open and (not self._open.awaited or now >= self._opened_at + ANSWERS_WITHIN_S):
            self._close(now, state, self._open)
        if not self._open and not participant.verdicts_in_flight:
            self._open_if_due(now, state)
        if self._open:
            self.wake_at = min(self.wake_at, self._opened_at + ANSWERS_WITHIN_S)

    def _is_idle(self, state: GroupState) -> bool:
        """As it is in a healthy cluster, where this runs for every message."""
        participant = self._participant
        begun = self._open or self._askers or self._cut_since or state.aside or state.spared
        return not (begun or participant.check_inbox or participant.reports.complainers)

    def _note_cuts(self, now: float) -> None:
        table = self._participant.reports
        cut = cut_paths({node: table.reports[node] for node in table.complainers})
        if not cut <= self._cut_since.keys():
            self._gap_s = FIRST_GAP_S
        self._cut_since, self._cuts_version = (
            {path: self._cut_since.get(path, now) for path in cut},
            table.version,
        )

    def _open_if_due(self, now: float, state: GroupState) -> None:
        participant = self._participant
        if self._askers:
            due = self._opened_at + ASKED_GAP_S
        elif state.spared:
            due = self._opened_at + self._gap_s
        else:
            due = max(
                self._opened_at + self._gap_s, min(self._cut_since.values(), default=math.inf) + self._cut_s
            )
        if now < due:
            self.wake_at = min(self.wake_at, due)
            return
        check = Check(participant.me + next(self._numbers).to_bytes(8), sorted(self._askers & {*state.aside}))
        self._open = _OpenCheck(check, {hello.member.id for hello in state.announced.values()})
        self._opened_at = now
        self._askers.clear()
        participant.send(check)

    def _close(self, now: float, state: GroupState, check: _OpenCheck) -> None:
        table = self._participant.reports
        self._exempt_until = {node: end for node, end in self._exempt_until.items() if end > now}
        verdict = verdicts.judge(
            verdicts.Findings(
                nodes=state.members(state.announced.keys()),
                aside=state.aside,
                answers=check.answers,
                returning=check.message.returning,
                needed=table.needed() | self._exempt_until.keys(),
                cut=self._cut_since.keys(),
                lasting={path for path, since in self._cut_since.items() if now >= since + self._cut_s},
            )
        )
        self._log_refusals(check, verdict)
        changes = verdict.aside != state.aside or set(verdict.spared) != state.spared
        self._open, self._gap_s = None, FIRST_GAP_S if changes else min(2 * self._gap_s, LONGEST_GAP_S)
        if changes:
            self._participant.send(verdict)

    def _log_refusals(self, check: _OpenCheck, verdict: Verdict) -> None:
        """Says once why a node that asks to return may not."""
        self._refused &= verdict.aside.keys()
        for node in check.message.returning:
            if node in verdict.aside and node not in self._refused:
                self._refused.add(node)
                well = node in check.answers and check.answers[node].well
                why = "a storage port between it and a member is closed" if well else "it is not well yet"
                self._emit(LogWarning(f"{verdict.aside[node].member.name} stays aside: {why}."))

    def _review_marks(self, now: float, state: GroupState) -> None:
        """Lifts the marks that need no check to be lifted."""
        table = self._participant.reports
        if now >= self._review_at or table.version != self._reviewed_version:
            self._review_at, self._reviewed_version = now + REVIEW_EVERY_S, table.version
            absent = state.aside.keys() - {hello.member.id for hello in state.announced.values()}
            self._absent_since = {node: self._absent_since.get(node, now) for node in absent}
            gone = {node for node, since in self._absent_since.items() if now - since >= ABSENT_S}
            # While a record is due, the reports may still count on a node that has just left.
            reports = () if state.outdated or state.proposal else table.reports.values()
            wanted = verdicts.wanted_back(state.aside, state.members(state.active_members), reports)
            self._exempt_until |= dict.fromkeys(wanted, now + EXEMPT_S)
            if lifted := wanted | gone:
                self._absent_since.clear()
                kept = {node: mark for node, mark in state.aside.items() if node not in lifted}
                self._participant.send(Verdict(kept, sorted({*state.spared, *wanted})))
        self.wake_at = self._review_at
