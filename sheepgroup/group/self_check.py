"""A node's own part in checks: it watches its disk, asks for checks, answers them, and waits to return."""

import math
from dataclasses import dataclass

from sheepgroup.group.check_messages import AskCheck, Check, Checked
from sheepgroup.group.context import Context
from sheepgroup.group.effects import DialStorage, LogWarning, ProbeDisk
from sheepgroup.group.participant import Participant
from sheepgroup.group.records import NodeId
from sheepgroup.group.reports import MAX_NAMED
from sheepgroup.group.stalls import Source, Stalls
from sheepgroup.group.state import GroupState

ANSWER_WITHIN_S = 1.0
PROBE_GAP_S = 2.0
PROBATION_S = 10.0
LONGEST_PROBATION_S = 600.0
PROBATION_RESET_S = 1800.0
FIRST_ASK_GAP_S = 1.0
LONGEST_ASK_GAP_S = 10.0
_SPARED = (
    "This node's disk or storage node stalls. The node is not set aside, because the data needs it "
    "or too many others are slow too. "
    "Check its disk, and what else uses it."
)


@dataclass
class _Answer:
    """One that waits for the probe and the dials."""

    check: bytes
    due: float
    unreached: list[NodeId]
    dialling: bool
    probe_s: float = math.inf


class SelfCheck:
    """It outlives the node's incarnations, since a sick node goes through many."""

    def __init__(self, context: Context) -> None:
        self.stalls = Stalls(context.patience_s)
        self.aside_because = ""
        """Why the node is set aside, as of the last state that it knew; empty if it is not."""
        self.spared = False
        self._context = context
        self._warned = False
        self._answer: _Answer | None = None
        self._probe_at = -math.inf
        """The earliest time for the next probe; infinite while one is out."""
        self._asked_about = (b"", 0)
        """The incarnation that last asked for a check, and the total of stalls then."""
        self._probation_s = 0.0
        self._aside_at = -math.inf
        self._ask_at = -math.inf
        self._ask_gap_s = FIRST_ASK_GAP_S
        self._wake_at = math.inf

    def wake_at(self) -> float:
        return min(self._wake_at, self.stalls.wake_at())

    def act(self, now: float, participant: Participant | None) -> None:
        stalls, self._wake_at = self.stalls, math.inf
        stalls.watch(now, Source.LOG, self._context.barrier.writing_since)
        stalls.look(now)
        if participant and (state := participant.state):
            self._follow(now, participant, state)
        else:
            self._answer = None
        if self.aside_because or stalls.has_stalled(now):
            if now >= self._probe_at:
                self._probe(now)
            self._wake_at = min(self._wake_at, self._probe_at)

    def probed(self, now: float) -> None:
        length_s = self.stalls.watch(now, Source.PROBE, None)
        self._probe_at = now + PROBE_GAP_S
        if self._answer:
            self._answer.probe_s = length_s

    def dialled(self, check: bytes, unreached: list[NodeId]) -> None:
        if self._answer and self._answer.check == check:
            self._answer.unreached, self._answer.dialling = unreached, False

    def _follow(self, now: float, participant: Participant, state: GroupState) -> None:
        me = self._context.member.id
        mark = state.aside.get(me)
        self.aside_because, self.spared = mark.reason if mark else "", me in state.spared
        if participant.newly_aside:
            participant.newly_aside = False
            self._begin_probation(now)
        if not state.active or participant.me not in state.announced:
            self._answer = participant.check_to_answer = None
            return
        self._warned &= self.spared
        if self.spared and not self._warned and self.stalls.has_stalled(now):
            self._warned = True
            self._context.effects.append(LogWarning(_SPARED))
        if self.spared:
            # If these stalls counted, the last node to recover from a shared fault would be blamed.
            self.stalls.forget()
        if participant.check_to_answer:
            self._begin_answer(now, participant.check_to_answer, state)
            participant.check_to_answer = None
        if self._answer:
            self._answer_if_ready(now, participant, self._answer)
        if mark:
            self._ask_to_return(now, participant)
        elif self._asked_about != (news := (participant.me, self.stalls.total)):
            self._asked_about = news
            if self.stalls.has_stalled(now) and not self.spared:
                participant.send(AskCheck())

    def _begin_probation(self, now: float) -> None:
        relapse = now - self._aside_at < PROBATION_RESET_S
        self._probation_s = min(2 * self._probation_s, LONGEST_PROBATION_S) if relapse else 0.0
        self._probation_s = max(self._probation_s, PROBATION_S)
        self._ask_at, self._ask_gap_s = now + self._probation_s, FIRST_ASK_GAP_S

    def _ask_to_return(self, now: float, participant: Participant) -> None:
        self._aside_at = now
        if now >= self._ask_at and self.stalls.was_slow(now):
            self._ask_at = now + FIRST_ASK_GAP_S
        elif now >= self._ask_at:
            participant.send(AskCheck())
            self._ask_at = now + self._ask_gap_s
            self._ask_gap_s = min(2 * self._ask_gap_s, LONGEST_ASK_GAP_S)
        self._wake_at = min(self._wake_at, self._ask_at)

    def _begin_answer(self, now: float, check: Check, state: GroupState) -> None:
        me = self._context.member
        if me.id in check.returning:
            peers = state.members(state.active_members)
        else:
            peers = [hello.member for hello in state.announced.values() if hello.member.id in check.returning]
        # A witness has no storage node, so what it cannot reach does not matter.
        addresses = {peer.id: peer.store_address for peer in peers if peer.store_address and me.stores_data}
        self._answer = _Answer(check.id, now + ANSWER_WITHIN_S, [*addresses], dialling=bool(addresses))
        if addresses:
            self._context.effects.append(DialStorage(check.id, addresses))
        if self._probe_at < math.inf:
            self._probe(now)

    def _answer_if_ready(self, now: float, participant: Participant, answer: _Answer) -> None:
        slow = self.stalls.was_slow(now)
        if now < answer.due and (answer.dialling or (answer.probe_s == math.inf and not slow)):
            self._wake_at = answer.due
            return
        well = not slow and answer.probe_s < self.stalls.stall_s / 4
        stalled, sick = self.stalls.has_stalled(now), not well and self.stalls.are_repeated(now)
        participant.send(Checked(answer.check, well, stalled, sick, answer.unreached[:MAX_NAMED]))
        self._answer = None

    def _probe(self, now: float) -> None:
        self._probe_at = math.inf
        self.stalls.watch(now, Source.PROBE, now)
        self._context.effects.append(ProbeDisk())
