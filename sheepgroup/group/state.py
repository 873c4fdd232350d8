"""The replicated state of a group. It depends on the ordered stream alone, so every member has the same."""

from collections.abc import Set

from msgspec import Struct, field, structs

from sheepgroup.codec import Codec
from sheepgroup.driver import Departure, Incarnation, View
from sheepgroup.group.check_messages import Mark, Verdict
from sheepgroup.group.gather import EnteredTerm
from sheepgroup.group.health import drain_refusal
from sheepgroup.group.hint import Hint
from sheepgroup.group.locks import LockTable
from sheepgroup.group.log import Tip
from sheepgroup.group.messages import (
    Ack,
    CatchUp,
    Drain,
    Drained,
    Hello,
    Proposal,
    Remove,
    SetPlacement,
    ShareRecord,
    StartOrder,
)
from sheepgroup.group.records import EMPTIED, NAMES_IN_A_LINE, Change, Draining, Entry, Member, NodeId, Start

MAX_DRAINS = 64
SPARED_PATIENCES = 4


class GroupState(Struct, array_like=True):
    announced: dict[Incarnation, Hello] = {}
    """The `Hello` of each member that has sent one and was not refused, in order of arrival."""
    unannounced: set[Incarnation] = set()
    """Members whose `Hello` has not arrived. Nothing is proposed until it has."""
    catching_up: set[Incarnation] = set()
    """Joiners that are storing a `CatchUp`. Nothing waits for them."""
    knows_cluster: set[Incarnation] = set()
    """Members that have met a formatted node, and so must not be formatted into a second cluster."""
    hello_round: int = 0
    """Raised when all must send `Hello` again, so that one with an outdated tip is ignored."""
    round: int = 0
    """Raised when the members or the active record change, so that a stale proposal is ignored."""
    progress: int = 0
    """Raised when the membership protocol moves on, so that a stale order or `Overdue` is ignored."""

    active: Entry | None = None
    """The active record; None exactly when the group is stopped."""
    active_members: set[Incarnation] = set()
    """The members of the active record that have not left since."""
    outdated: bool = False
    """Whether a new record is due: a member has left, or may have stored a proposal that is now void."""
    proposal: Proposal | None = None
    unacked: set[Incarnation] = set()

    shared_records: dict[bytes, Entry] = {}
    """By hash, the records that the gather rule has asked to see."""
    order: StartOrder | None = None
    leave_reasons: dict[Incarnation, str] = {}
    departures: dict[NodeId, Change] = {}
    """Why members left since the last activation."""
    removals: dict[NodeId, Change] = {}
    """Nodes that an operator has removed, until a record lists the removal."""
    draining: dict[NodeId, str] = {}
    """Who has ordered each drain. The next record will list these nodes as draining."""
    failed_joins: list[str] = []
    """The names of joiners that have voided a proposal since the last activation."""
    locks: LockTable = field(default_factory=LockTable)
    aside: dict[NodeId, Mark] = {}
    """Sick nodes. Each leaves and joins again, and is then admitted to no record while it is listed here."""
    spared: set[NodeId] = set()
    """Slow nodes that the group would gain nothing by dropping. They get `SPARED_PATIENCES` to answer."""

    @property
    def awaited(self) -> Set[Incarnation]:
        return self.unacked if self.proposal else self.unannounced

    @property
    def admitted(self) -> frozenset[Incarnation]:
        return frozenset(self.proposal.members if self.proposal else self.active_members or self.announced)

    @property
    def voters(self) -> frozenset[Incarnation]:
        """A node that is set aside keeps its vote, or the next fault could cost the quorum."""
        if not self.aside:
            return self.admitted
        return self.admitted.union(m for m, hello in self.announced.items() if hello.member.id in self.aside)

    @property
    def tips(self) -> dict[NodeId, Tip]:
        return {hello.member.id: hello.tip for hello in self.announced.values()}

    @property
    def entered(self) -> dict[NodeId, EnteredTerm]:
        return {hello.member.id: hello.entered for hello in self.announced.values()}

    @property
    def hints(self) -> list[Hint]:
        return list({hello.hint.hash: hello.hint for hello in self.announced.values() if hello.hint}.values())

    @property
    def protocols(self) -> tuple[int, int] | None:
        """The range of protocols that the first member shares with all who can talk to it."""
        spoken = None
        for hello in self.announced.values():
            spoken = overlap(spoken or hello.protocols, hello.protocols) or spoken
        return spoken

    def members(self, incarnations: Set[Incarnation]) -> list[Member]:
        return [
            emptied(hello.member) if hello.member.id in self.draining else hello.member
            for incarnation, hello in self.announced.items()
            if incarnation in incarnations
        ]

    @property
    def marks(self) -> tuple[Draining, ...]:
        return tuple(Draining(*mark) for mark in sorted(self.draining.items()))

    def change_view(self, view: View, time_ms: int) -> None:
        self._note_progress()
        self.unannounced.update(view.joined)
        left = sorted(view.left)
        for incarnation in left:
            leave_reason = self.leave_reasons.pop(incarnation, "")
            if incarnation in self.active_members:
                hello = self.announced[incarnation]
                self.departures[hello.member.id] = _departure(hello, view.left[incarnation], leave_reason)
        self.locks.owners_left(left, time_ms)
        self.drop(left)

    def drop(self, incarnations: list[Incarnation]) -> None:
        self._note_progress()
        gone = set(incarnations)
        for joiner in self.proposal.members if self.proposal else ():
            if joiner in gone and joiner not in self.active_members:
                names = {*self.failed_joins, self.announced[joiner].member.name}
                self.failed_joins = sorted(names)[:NAMES_IN_A_LINE]
        self.unannounced -= gone
        self.catching_up -= gone
        self.knows_cluster -= gone
        dropped = [
            self.announced.pop(incarnation) for incarnation in incarnations if incarnation in self.announced
        ]
        self._mark_knows_cluster()
        if not dropped:
            return
        self.round += 1
        voided = self.proposal is not None and not gone.isdisjoint(self.proposal.members)
        if voided:
            self.proposal, self.unacked = None, set()
        if voided or not gone.isdisjoint(self.active_members):
            self.active_members -= gone
            self.outdated = True
            if not self.active_members:
                self._deactivate()

    def hello(self, sender: Incarnation, hello: Hello) -> None:
        if hello.hello_round == self.hello_round and (
            sender in self.unannounced or sender in self.catching_up
        ):
            self._note_progress()
            self.announced[sender] = hello
            self.unannounced.discard(sender)
            self.catching_up.discard(sender)
            if hello.knows_cluster:
                self.knows_cluster.add(sender)
            self._mark_knows_cluster()

    def share_record(self, message: ShareRecord) -> None:
        self._note_progress()
        self.shared_records[message.entry.hash] = message.entry

    def begin_catch_up(self, catch_up: CatchUp) -> bool:
        """Says whether the joiner is to store these records."""
        member = catch_up.member
        if member not in self.announced or member in self.admitted or member in self.catching_up:
            return False
        self.catching_up.add(member)
        return True

    def take_order(self, order: StartOrder) -> None:
        if order.progress == self.progress and not (self.order or self.active or self.proposal):
            self.order = order

    def propose(self, proposal: Proposal) -> bool:
        """Says whether the proposal stands."""
        if proposal.round != self.round or self.proposal:
            return False
        self._note_progress()
        self.round += 1
        self.proposal = structs.replace(proposal, history=[])
        self.unacked = set(proposal.members)
        if not self.active:
            # Nobody can judge before the start, and it cannot be made without the last record's members.
            record = proposal.entry.record
            self.spared = {m.id for m in record.members} - {
                c.id for c in record.changes if c.kind == "joined"
            }
        return True

    def acknowledge(self, sender: Incarnation, ack: Ack, time_ms: int) -> bool:
        """Says whether this made the proposal active."""
        if not self.proposal or ack.round != self.proposal.round:
            return False
        self._note_progress()
        self.unacked.discard(sender)
        if self.unacked:
            return False
        self._activate(self.proposal, time_ms)
        return True

    def place(self, place: SetPlacement) -> bool:
        """Says whether it took effect. It is too late for a node that is being removed."""
        incarnation = self._active_incarnation(place.node)
        if incarnation is None or place.node in self.removals:
            return False
        self._note_progress()
        hello = self.announced[incarnation]
        self.announced[incarnation] = structs.replace(hello, member=placed(hello.member, place))
        if place.weight is not None:
            self.draining.pop(place.node, None)
        return True

    def drain(self, drain: Drain) -> None:
        # The zones are counted here, in the order, since two drains may each have been allowed alone.
        if (
            self.active
            and self._active_incarnation(drain.node) is not None
            and drain.node not in self.removals
            and len(self.draining) < MAX_DRAINS
            and not drain_refusal(self.members(self.active_members), self.active.record.copies, drain.node)
        ):
            self._note_progress()
            self.draining.setdefault(drain.node, drain.ordered_by)

    def end_drain(self, drained: Drained) -> None:
        """Removes the node, unless the members have changed since the reports that showed it empty."""
        current = self.active and self.active.record.term == drained.term
        incarnation = self._active_incarnation(drained.node)
        if current and not (self.outdated or self.proposal) and incarnation and drained.node in self.draining:
            name = self.announced[incarnation].member.name
            self.remove(Remove(drained.node, name, self.draining[drained.node]), EMPTIED)

    def remove(self, remove: Remove, how: str = "") -> None:
        if self.active:
            self._note_progress()
            detail = f"{how} by {remove.ordered_by}".lstrip() if remove.ordered_by else how
            self.removals[remove.node] = Change(remove.node, remove.name, "removed", detail)

    def take_verdict(self, verdict: Verdict) -> None:
        """It is no progress, or steady verdicts would keep a member that never acks from being expelled."""
        # A node may have been removed for good since the verdict was sent.
        known = {hello.member.id for hello in self.announced.values()} | self.aside.keys()
        aside = {node: mark for node, mark in verdict.aside.items() if node in known}
        self.round += aside != self.aside
        self.aside, self.spared = aside, set(verdict.spared)

    def must_step_aside(self, member: Incarnation) -> bool:
        """If all the other members are marked too, it stays, or the cluster would stop."""
        return (
            member in self.admitted
            and self.announced[member].member.id in self.aside
            and any(self.announced[other].member.id not in self.aside for other in self.active_members)
        )

    def is_spared(self, member: Incarnation) -> bool:
        return member in self.announced and self.announced[member].member.id in self.spared

    def _active_incarnation(self, node: NodeId) -> Incarnation | None:
        return next((each for each in self.active_members if self.announced[each].member.id == node), None)

    def _activate(self, proposal: Proposal, time_ms: int) -> None:
        record = proposal.entry.record
        if record.start in (Start.GATHERED, Start.FORCED):
            parent = self.shared_records[record.parent].record
            self.locks.wait_out_earlier_run(proposal.entry.hash, parent.lease_s)
            self.draining = {mark.id: mark.ordered_by for mark in record.draining}
            self.spared = set()
        self.locks.begin_term(record, time_ms)
        self.round += 1
        self.active, self.active_members, self.outdated = proposal.entry, set(proposal.members), False
        self.proposal, self.shared_records, self.departures = None, {}, {}
        self.failed_joins = []
        for change in record.changes:
            if change.kind == "removed":
                self.removals.pop(change.id, None)
                self.draining.pop(change.id, None)
                self.aside.pop(change.id, None)

    def _deactivate(self) -> None:
        # Members may have stored records since they announced their tips, so all announce them again.
        self.hello_round += 1
        self.unannounced |= self.announced.keys()
        self.catching_up = set()
        self.active, self.proposal, self.unacked, self.outdated = None, None, set(), False
        self.shared_records, self.departures, self.removals, self.locks = {}, {}, {}, LockTable()
        self.draining, self.failed_joins, self.aside, self.spared = {}, [], {}, set()

    def _mark_knows_cluster(self) -> None:
        if not self.unannounced and any(hello.tip.served_term for hello in self.announced.values()):
            self.knows_cluster |= self.announced.keys()

    def _note_progress(self) -> None:
        self.progress += 1
        self.order = None


STATES = Codec[GroupState](GroupState)


def overlap(one: tuple[int, int], other: tuple[int, int]) -> tuple[int, int] | None:
    low, high = max(one[0], other[0]), min(one[1], other[1])
    return (low, high) if low <= high else None


def emptied(member: Member) -> Member:
    return structs.replace(member, weight=0.0)


def placed(member: Member, place: SetPlacement) -> Member:
    return structs.replace(
        member,
        zone=member.zone if place.zone is None else place.zone,
        weight=member.weight if place.weight is None else place.weight,
    )


def _departure(hello: Hello, how: Departure, leave_reason: str) -> Change:
    detail = {
        Departure.GOODBYE: "said goodbye",
        Departure.GONE: "process gone",
        Departure.SILENT: f"silent for {hello.timeout_s:.1f} s",
        Departure.EXPELLED: "expelled for not answering",
    }[how]
    return Change(hello.member.id, hello.member.name, how.value, leave_reason or detail)
