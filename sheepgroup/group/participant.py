"""One incarnation's part in the protocol: it learns the state, applies the stream, and stores records."""

from collections import deque
from collections.abc import Callable, Mapping

from msgspec import Struct

from sheepgroup.codec import DecodeError
from sheepgroup.driver import INCARNATION_BYTES, Incarnation, Message, View
from sheepgroup.errors import LockLost, Unavailable
from sheepgroup.group import join_checks, messages
from sheepgroup.group.check_messages import AskCheck, Check, Checked, CheckMessage, Verdict
from sheepgroup.group.context import Context
from sheepgroup.group.effects import Answer, Deliver, Expel, LogWarning, Remember, Send, Serve, SetStanding
from sheepgroup.group.hint import hint_for
from sheepgroup.group.lock_messages import Break, LockMessage
from sheepgroup.group.log import LogWrite, append_entries, mark_served
from sheepgroup.group.messages import (
    MESSAGES,
    Ack,
    CatchUp,
    Drain,
    Drained,
    GroupMessage,
    Hello,
    LeaveReason,
    Notes,
    Overdue,
    Poll,
    Proposal,
    ProposerMessage,
    Refuse,
    Remove,
    Report,
    SetPlacement,
    ShareRecord,
    Shutdown,
    StartOrder,
    Welcome,
)
from sheepgroup.group.proposals import leader
from sheepgroup.group.records import Entry, Member, NodeId, list_names
from sheepgroup.group.reports import ReportTable
from sheepgroup.group.sessions import Sessions
from sheepgroup.group.state import SPARED_PATIENCES, STATES, GroupState, overlap, placed

WELCOME_PART_BYTES = 512 << 10

Request = Notes | SetPlacement | Remove | Drain | Break | Shutdown
"""What a client asks for. It is answered when the message comes back in the ordered stream."""


class StopCause(Struct, frozen=True):
    """Why this node must stop. `refused` is set if a join check turned it away."""

    reason: str
    refused: bool = False
    removed: bool = False
    whole_cluster: bool = False


class Participant:
    def __init__(self, context: Context, sessions: Sessions) -> None:
        self.me: Incarnation = context.random_bytes(INCARNATION_BYTES)
        self.view: View | None = None
        self.state: GroupState | None = None
        self.stop_cause: StopCause | None = None
        self.proposer_in_flight = 0
        self.welcome_parts = 0
        """Counts the parts of long `Welcome`s. Each restarts the timeout, as joiners cannot answer yet."""
        self.changed = True
        """Whether the proposer must look at the state again. Notes and most lock messages leave it unset."""
        self.reports = ReportTable()
        self.reports_in_flight = 0
        self.polls_to_answer: list[bytes] = []
        self.polls_awaiting_storage: list[bytes] = []
        """They are answered after the storage node's next regular report."""
        self.check_to_answer: Check | None = None
        self.check_inbox: list[tuple[NodeId, AskCheck | Checked]] = []
        """Only the leader's is filled."""
        self.verdicts_in_flight = 0
        self.newly_aside = False
        self._polls = 0
        self._poll_id = b""
        self._unanswered: dict[NodeId, Member] = {}
        self._context = context
        self._sessions = sessions
        self._emit = context.effects.append
        self._tickets: deque[int] = deque()
        self._welcome = bytearray()
        self._held_back: list[tuple[Incarnation, GroupMessage]] = []
        self._standing: SetStanding | None = None
        self._ended = False

    @property
    def is_active(self) -> bool:
        return self.state is not None and self.me in self.state.active_members

    def send(self, message: GroupMessage) -> None:
        if not self._ended:
            self.proposer_in_flight += isinstance(message, ProposerMessage)
            self.reports_in_flight += isinstance(message, Report)
            self.verdicts_in_flight += isinstance(message, Verdict)
            self._emit(Send(MESSAGES.encode(message)))

    def request(self, message: Request, ticket: int) -> None:
        self._tickets.append(ticket)
        self.send(message)

    def poll(self, *, fresh: bool) -> Mapping[NodeId, Member]:
        """Asks every member for its report. Each leaves the result as it answers, until the next poll."""
        assert self.state
        self._polls += 1
        self._poll_id = self.me + self._polls.to_bytes(8)
        self._unanswered = {member.id: member for member in self.state.members(self.state.active_members)}
        self.send(Poll(self._poll_id, fresh))
        return self._unanswered

    def storage_reported(self) -> None:
        self.polls_to_answer += self.polls_awaiting_storage
        self.polls_awaiting_storage.clear()

    def end(self, reason: str) -> None:
        self._ended = True
        for ticket in self._tickets:
            self._emit(Answer(ticket, Unavailable(f"{reason} The request may or may not have taken effect.")))

    def on_view(self, view: View, now: float) -> None:
        self.view, self.changed = view, True
        self._welcome.clear()
        self._held_back.clear()
        oldest = view.members[0] == self.me
        if self.state:
            self.state.change_view(view, self._context.time_ms())
        elif oldest:
            # A `Welcome` reaches all members of its view, so if the oldest member has no state, nobody has,
            # and it is safe to begin with an empty one.
            self.state = GroupState(unannounced=set(view.members))
        else:
            return
        self._tell_standing(self.state)
        self._sessions.pass_on_grants(self.state)
        if oldest and not self.state.unannounced <= self.state.announced.keys():
            self._send_welcome(self.state, view)

    def on_message(self, event: Message, now: float) -> None:
        try:
            message = MESSAGES.decode(event.payload)
        except DecodeError:
            return  # From a version that the join checks turn away.
        if self.state:
            self._apply(self.state, event.sender, message, now)
        elif isinstance(message, Welcome):
            self._take_welcome(message, now)
        elif not isinstance(message, Notes):
            self._held_back.append((event.sender, message))

    def _send_welcome(self, state: GroupState, view: View) -> None:
        data, protocols = STATES.encode(state), state.protocols or messages.PROTOCOLS
        for start in range(0, len(data), WELCOME_PART_BYTES):
            end = start + WELCOME_PART_BYTES
            self.send(Welcome(view.number, protocols, data[start:end], last=end >= len(data)))

    def _take_welcome(self, welcome: Welcome, now: float) -> None:
        if not self.view or welcome.view != self.view.number:
            return
        if not overlap(welcome.protocols, messages.PROTOCOLS):
            self._refused(join_checks.refuse_version(self.me, welcome.protocols))
            return
        self._welcome += welcome.part
        if welcome.last:
            self.state, self.changed = STATES.decode(self._welcome), True
            self._tell_standing(self.state)
            for sender, message in self._held_back:
                self._apply(self.state, sender, message, now)
            self._welcome.clear()
            self._held_back.clear()

    def _apply(self, state: GroupState, sender: Incarnation, message: GroupMessage, now: float) -> None:
        refusal: Exception | None = None
        if isinstance(message, Notes):
            if message.fence and not state.locks.holds(message.fence):
                refusal = LockLost(f"The lock {message.fence.lock!r} was lost, so nothing was delivered.")
            elif sender in state.active_members and self.is_active:
                delivery = Deliver(state.announced[sender].member, message.payloads, message.fence)
                self._context.barrier.then(now, lambda: self._emit(delivery))
        elif isinstance(message, LockMessage):
            if sender in state.active_members:
                self.changed |= self._sessions.apply(now, state, sender, message)
        elif isinstance(message, Report | Poll):
            self._apply_to_reports(state, sender, message)
        elif isinstance(message, CheckMessage):
            self._apply_to_checks(state, sender, message)
        else:
            self.changed = True
            self._apply_to_members(state, sender, message, now)
        self._sessions.pass_on_grants(state)
        if sender != self.me:
            return
        if isinstance(message, ProposerMessage):
            self.proposer_in_flight -= 1
            self.changed = True
        elif isinstance(message, Report):
            self.reports_in_flight -= 1
        elif isinstance(message, Verdict):
            self.verdicts_in_flight -= 1
        elif isinstance(message, Request):
            # A live sender stops being an active member only by a shutdown, which voids its request.
            lost = not isinstance(message, Shutdown) and not self.is_active
            self._emit(
                Answer(
                    self._tickets.popleft(), Unavailable("The cluster has shut down.") if lost else refusal
                )
            )

    def _apply_to_members(
        self, state: GroupState, sender: Incarnation, message: GroupMessage, now: float
    ) -> None:
        match message:
            case Ack():
                if (
                    state.acknowledge(sender, message, self._context.time_ms())
                    and self.is_active
                    and state.active
                ):
                    if leader(state) == self.me:
                        self._emit(Remember(hint_for(state.active)))
                    self.reports.begin_term(state.active.record)
                    self._serve(state.active, now)
            case Hello():
                state.hello(sender, message)
                if not state.unannounced:
                    self._tell_standing(state)
            case Proposal() if state.propose(message):
                self._tell_standing(state)
                if self.me in state.unacked:
                    self._store_and_acknowledge(state, message, now)
            case CatchUp() if sender in state.active_members and state.begin_catch_up(message):
                if message.member == self.me:
                    self._context.barrier.then(
                        now, self._appender(message.first_term, message.entries, last_was_active=True)
                    )
            case Welcome(last=False):
                self.welcome_parts += 1
            case ShareRecord():
                state.share_record(message)
            case StartOrder():
                state.take_order(message)
            case Refuse() if message.member in state.announced:
                self._drop(state, [message.member], lambda: self._refused(message))
            case Shutdown() if sender in state.announced:
                self._drop(state, list(state.announced), self._shut_down)
            case Overdue() if sender == self.me and message.progress == state.progress:
                self._expel_awaited(state, message.spared_too)
            case SetPlacement():
                if state.place(message) and self.is_active and message.node == self._context.member.id:
                    self._context.member = placed(self._context.member, message)
                self._tell_standing(state)
            case Remove():
                state.remove(message)
            case Drain():
                state.drain(message)
            case Drained() if sender in state.active_members:
                state.end_drain(message)
            case LeaveReason():
                state.leave_reasons[sender] = message.reason
        if self._context.member.id in state.removals and self.me in state.announced:
            self.stop_cause = self.stop_cause or StopCause(
                "This node was removed from the cluster.", removed=True
            )

    def _apply_to_reports(self, state: GroupState, sender: Incarnation, message: Report | Poll) -> None:
        """Reports leave `state.progress` alone: it restarts the wait for a member that owes an `Ack`."""
        if sender not in state.active_members or not self.is_active:
            return
        if isinstance(message, Poll):
            must_wait = message.fresh and self._context.member.storage
            (self.polls_awaiting_storage if must_wait else self.polls_to_answer).append(message.id)
            return
        node = state.announced[sender].member.id
        if message.data:
            self.reports.put(node, message.data)
        else:
            self.reports.forget(node)
        if message.poll == self._poll_id:
            self._unanswered.pop(node, None)
        self.changed |= bool(state.draining) and self.reports.complete and leader(state) == self.me

    def _apply_to_checks(self, state: GroupState, sender: Incarnation, message: CheckMessage) -> None:
        match message:
            case AskCheck() | Checked() if sender in state.announced and leader(state) == self.me:
                self.check_inbox.append((state.announced[sender].member.id, message))
            case Check() if sender == leader(state):
                self.check_to_answer = message
            case Verdict() if sender == leader(state):
                node = self._context.member.id
                self.newly_aside |= node in message.aside and node not in state.aside
                state.take_verdict(message)
                self.changed = True
                self._tell_standing(state)

    def _store_and_acknowledge(self, state: GroupState, proposal: Proposal, now: float) -> None:
        entries = [*proposal.history, proposal.entry]
        store = self._appender(
            proposal.entry.record.term - len(proposal.history), entries, last_was_active=False
        )

        def still_open() -> bool:
            return not self._ended and state.proposal is not None and state.proposal.round == proposal.round

        self._context.barrier.then(
            now,
            lambda: store() if still_open() else None,
            lambda: self.send(Ack(proposal.round)) if still_open() else None,
        )

    def _appender(
        self, first_term: int, entries: list[Entry], *, last_was_active: bool
    ) -> Callable[[], LogWrite]:
        """A step for the sync barrier that appends `entries`. All but the last were certainly active."""
        last_active_term = first_term + len(entries) - (1 if last_was_active else 2)
        return lambda: append_entries(
            self._context.log, self._context.member.id, first_term, entries, last_active_term
        )

    def _serve(self, entry: Entry, now: float) -> None:
        self._context.absence_reason = ""
        self._context.barrier.then(
            now, lambda: mark_served(self._context.log, entry.record.term), lambda: self._emit(Serve(entry))
        )

    def _drop(self, state: GroupState, members: list[Incarnation], if_me: Callable[[], None]) -> None:
        state.drop(members)
        self._tell_standing(state)
        if self.me in members:
            if_me()

    def _refused(self, refusal: Refuse) -> None:
        context = self._context
        reason = join_checks.explain(refusal, context.member, context.log, messages.PROTOCOLS, context.folder)
        self.stop_cause = StopCause(reason, refused=True)

    def _shut_down(self) -> None:
        self.stop_cause = StopCause("The cluster was shut down.", whole_cluster=True)

    def _expel_awaited(self, state: GroupState, spared_too: bool) -> None:
        late = [
            member
            for member in sorted(state.awaited - {self.me})
            if spared_too or not state.is_spared(member)
        ]
        if not late:
            return
        waited_s = self._context.patience_s * (SPARED_PATIENCES if spared_too else 1)
        names = list_names(
            state.announced[m].member.name if m in state.announced else "a joiner" for m in late
        )
        self._emit(LogWarning(f"Expelling {names}: no answer for {waited_s:.1f} s."))
        for member in late:
            self._emit(Expel(member))

    def _tell_standing(self, state: GroupState) -> None:
        admitted = state.voters
        zones = frozendict((each, zone) for each in admitted if (zone := state.announced[each].member.zone))
        standing = SetStanding(admitted, running=bool(state.active or state.proposal), zones=zones)
        if standing != self._standing:
            self._standing = standing
            self._emit(standing)
