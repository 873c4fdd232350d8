"""The state of a group. It depends on the ordered stream alone, so every member has the same."""

from collections.abc import Set

from msgspec import Struct, field, structs

from sheepgroup.codec import Codec
from sheepgroup.driver import Departure, Incarnation, View
from sheepgroup.group.hint import Hint
from sheepgroup.group.locks import LockTable
from sheepgroup.group.log import Tip
from sheepgroup.group.messages import Ack, Backlog, Describe, Hello, Order, Place, Proposal, Remove
from sheepgroup.group.records import Change, Entry, Member, NodeId, Start


class GroupState(Struct, array_like=True):
    seats: dict[Incarnation, Hello] = {}
    """Those who have announced themselves and were not refused, first comer first."""
    unheard: set[Incarnation] = set()
    """Those whose Hello the next decision waits for."""
    catching_up: set[Incarnation] = set()
    """Those who are storing a Backlog. Nothing waits for them."""
    remembering: set[Incarnation] = set()
    """Those who have waited beside a formatted node, and so must not be formatted."""
    roll_call: int = 0
    """Raised when the tips in `seats` may no longer be true."""
    round: int = 0
    """Raised by whatever makes a proposal that is on its way unfit."""
    progress: int = 0
    """Raised by every change but those of locks."""

    active: Entry | None = None
    """The last activation; None exactly when the group is cold."""
    warm: set[Incarnation] = set()
    """Those who were in the last activation, and have been admitted ever since."""
    outdated: bool = False
    """Whether a member of `active` has left, or may hold a voided record on top of it."""
    proposal: Proposal | None = None
    unacked: set[Incarnation] = set()

    described: dict[bytes, Entry] = {}
    order: Order | None = None
    farewells: dict[Incarnation, str] = {}
    departures: dict[NodeId, Change] = {}
    """Why members left since the last activation."""
    removals: dict[NodeId, Change] = {}
    """Nodes given up, until a record says so."""
    locks: LockTable = field(default_factory=LockTable)

    @property
    def awaited(self) -> Set[Incarnation]:
        return self.unacked if self.proposal else self.unheard

    @property
    def admitted(self) -> frozenset[Incarnation]:
        return frozenset(self.proposal.members if self.proposal else self.warm or self.seats)

    @property
    def tips(self) -> dict[NodeId, Tip]:
        return {seat.member.id: seat.tip for seat in self.seats.values()}

    @property
    def hints(self) -> list[Hint]:
        return list({seat.hint.hash: seat.hint for seat in self.seats.values() if seat.hint}.values())

    @property
    def protocols(self) -> tuple[int, int] | None:
        """What the first comer speaks, narrowed by everyone who can speak with it."""
        spoken = None
        for seat in self.seats.values():
            spoken = overlap(spoken or seat.protocols, seat.protocols) or spoken
        return spoken

    def members(self, incarnations: Set[Incarnation]) -> list[Member]:
        return [seat.member for incarnation, seat in self.seats.items() if incarnation in incarnations]

    def change_view(self, view: View, time_ms: int) -> None:
        self._moved()
        self.unheard.update(view.joined)
        left = sorted(view.left)
        for incarnation in left:
            farewell = self.farewells.pop(incarnation, "")
            if incarnation in self.warm:
                seat = self.seats[incarnation]
                self.departures[seat.member.id] = _departure(seat, view.left[incarnation], farewell)
        self.locks.owners_left(left, time_ms)
        self.unseat(left)

    def unseat(self, incarnations: list[Incarnation]) -> None:
        self._moved()
        gone = set(incarnations)
        self.unheard -= gone
        self.catching_up -= gone
        self.remembering -= gone
        unseated = [self.seats.pop(incarnation) for incarnation in incarnations if incarnation in self.seats]
        self._remember()
        if not unseated:
            return
        self.round += 1
        voided = self.proposal is not None and not gone.isdisjoint(self.proposal.members)
        if voided:
            self.proposal, self.unacked = None, set()
        if voided or not gone.isdisjoint(self.warm):
            self.warm -= gone
            self.outdated = True
            if not self.warm:
                self._go_cold()

    def hello(self, sender: Incarnation, hello: Hello) -> None:
        if hello.roll_call == self.roll_call and (sender in self.unheard or sender in self.catching_up):
            self._moved()
            self.seats[sender] = hello
            self.unheard.discard(sender)
            self.catching_up.discard(sender)
            if hello.remembers:
                self.remembering.add(sender)
            self._remember()

    def describe(self, message: Describe) -> None:
        self._moved()
        self.described[message.entry.hash] = message.entry

    def begin_backlog(self, backlog: Backlog) -> bool:
        """Says whether the backlog is to be stored."""
        member = backlog.member
        if member not in self.seats or member in self.admitted or member in self.catching_up:
            return False
        self.catching_up.add(member)
        return True

    def take_order(self, order: Order) -> None:
        if order.progress == self.progress and not (self.order or self.active or self.proposal):
            self.order = order

    def propose(self, proposal: Proposal) -> bool:
        """Says whether the proposal stands."""
        if proposal.round != self.round or self.proposal:
            return False
        self._moved()
        self.round += 1
        self.proposal = structs.replace(proposal, history=[])
        self.unacked = set(proposal.members)
        return True

    def acknowledge(self, sender: Incarnation, ack: Ack, time_ms: int) -> bool:
        """Says whether this made the proposal active."""
        if not self.proposal or ack.round != self.proposal.round:
            return False
        self._moved()
        self.unacked.discard(sender)
        if self.unacked:
            return False
        self._activate(self.proposal, time_ms)
        return True

    def place(self, place: Place) -> None:
        for incarnation, seat in self.seats.items():
            if seat.member.id == place.node and incarnation in self.warm:
                self._moved()
                self.seats[incarnation] = structs.replace(seat, member=placed(seat.member, place))
                return

    def remove(self, remove: Remove) -> None:
        if self.active:
            self._moved()
            detail = f"by {remove.ordered_by}" if remove.ordered_by else ""
            self.removals[remove.node] = Change(remove.node, remove.name, "removed", detail)

    def _activate(self, proposal: Proposal, time_ms: int) -> None:
        record = proposal.entry.record
        if record.start in (Start.GATHERED, Start.FORCED):
            parent = self.described[record.parent].record
            self.locks.wait_out_earlier_run(proposal.entry.hash, parent.lease_s)
        self.locks.begin_term(record, time_ms)
        self.round += 1
        self.active, self.warm, self.outdated = proposal.entry, set(proposal.members), False
        self.proposal, self.described, self.departures = None, {}, {}
        for change in record.changes:
            if change.kind == "removed":
                self.removals.pop(change.id, None)

    def _go_cold(self) -> None:
        # Members may have stored records since they announced their tips, so all announce them again.
        self.roll_call += 1
        self.unheard |= self.seats.keys()
        self.catching_up = set()
        self.active, self.proposal, self.unacked, self.outdated = None, None, set(), False
        self.described, self.departures, self.removals, self.locks = {}, {}, {}, LockTable()

    def _remember(self) -> None:
        if not self.unheard and any(seat.tip.served_term for seat in self.seats.values()):
            self.remembering |= self.seats.keys()

    def _moved(self) -> None:
        self.progress += 1
        self.order = None


STATES = Codec[GroupState](GroupState)


def overlap(one: tuple[int, int], other: tuple[int, int]) -> tuple[int, int] | None:
    low, high = max(one[0], other[0]), min(one[1], other[1])
    return (low, high) if low <= high else None


def placed(member: Member, place: Place) -> Member:
    return structs.replace(
        member,
        zone=member.zone if place.zone is None else place.zone,
        weight=member.weight if place.weight is None else place.weight,
    )


def _departure(seat: Hello, how: Departure, farewell: str) -> Change:
    detail = {
        Departure.GOODBYE: "said goodbye",
        Departure.GONE: "process gone",
        Departure.SILENT: f"silent for {seat.lease_s:.1f} s",
        Departure.EXPELLED: "expelled for not answering",
    }[how]
    return Change(seat.member.id, seat.member.name, how.value, farewell or detail)
