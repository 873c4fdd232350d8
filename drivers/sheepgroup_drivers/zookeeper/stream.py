"""Turns queue entries into events, and waiting messages into entries. No I/O."""

from collections import deque

from sheepgroup.driver import Departure, Event, Incarnation, Message, View
from sheepgroup_drivers.zookeeper.chain import Chain
from sheepgroup_drivers.zookeeper.layout import Position, position_of, segment_of
from sheepgroup_drivers.zookeeper.records import Batch, Entry, Piece, Roster, SegmentEnd
from sheepgroup_drivers.zookeeper.roll_call import RollCall
from sheepgroup_drivers.zookeeper.roster import in_next_segment

ENTRY_BYTES = 576 << 10
"""Well below the 1 MiB that a server takes in one request; it answers a larger one by hanging up."""
PAYLOAD_OVERHEAD_BYTES = 8
OUTBOX_BYTES = 1 << 20
WINDOW_BYTES = 16 << 20
"""How far senders may run ahead of the slowest reader."""
LEAST_ENTRY_WEIGHT = 8 << 10
"""What a small entry counts for in the window, which thereby bounds the number of znodes too."""


class Backlog:
    """The entries that this member has read, and that are not known to be trimmed."""

    def __init__(self) -> None:
        self.weight = 0
        self.total_weight = 0
        self._entries: deque[tuple[Position, int]] = deque()

    def add(self, position: Position, size: int) -> None:
        weight = max(size, LEAST_ENTRY_WEIGHT)
        self._entries.append((position, weight))
        self.weight += weight
        self.total_weight += weight
        # A member that sends nothing never asks for the floor, and need only know that the window is full.
        while self.weight > 2 * WINDOW_BYTES:
            self.weight -= self._entries.popleft()[1]

    def trim(self, floor: Position) -> None:
        while self._entries and self._entries[0][0] < floor:
            self.weight -= self._entries.popleft()[1]

    @property
    def full(self) -> bool:
        return self.weight >= WINDOW_BYTES


class Stream:
    """One member's place in the queue, from the view in which it joined.

    A member has one entry under way at a time, and a message stays in the outbox until it has been read back.
    """

    def __init__(self, member: Incarnation, roster: Roster, position: Position) -> None:
        self.member = member
        self.roster = roster
        self.rank = roster.members.index(member)
        self.position = position
        """Of the next entry to read."""
        self.departure: Departure | None = None
        """Why this member was dropped, once it has read that."""
        self.backlog = Backlog()
        self.under_way = False
        self.roll_call = RollCall(member)
        self._chain = Chain(roster)
        self._outbox: deque[bytes] = deque()
        self._outbox_bytes = 0
        self._partial: dict[Incarnation, bytes] = {}

    @property
    def flushed(self) -> bool:
        return not self._outbox

    @property
    def needs_entry(self) -> bool:
        return not self.flushed or self.roll_call.needs_entry

    @property
    def has_room(self) -> bool:
        return self._outbox_bytes < OUTBOX_BYTES

    def send(self, payload: bytes) -> None:
        self._outbox.append(payload)
        self._outbox_bytes += len(payload) + PAYLOAD_OVERHEAD_BYTES

    def next_entry(self) -> Batch | Piece | None:
        if self.under_way or not self.needs_entry or self.backlog.full:
            return None
        self.under_way = True
        payloads, size = [], 0
        for payload in self._outbox:
            size += len(payload) + PAYLOAD_OVERHEAD_BYTES
            if size > ENTRY_BYTES:
                break
            payloads.append(payload)
        stamp = self._chain.stamp(self.member)
        if payloads or self.flushed or self.roll_call.question:
            return Batch(self.member, stamp, payloads, self.roll_call.question)
        large = self._outbox[0]
        offset = len(self._partial.get(self.member, b""))
        end = offset + ENTRY_BYTES
        return Piece(self.member, stamp, offset, large[offset:end], end >= len(large))

    def read(self, entry: Entry, sealed: bytes) -> list[Event]:
        """Raises `Forged` if the entry does not belong here."""
        counts = self._chain.extend(entry, sealed)
        self.backlog.add(self.position, len(sealed))
        self.position += 1
        if not counts:
            return []
        match entry:
            case Roster():
                return self._enter(entry)
            case SegmentEnd():
                self.position = position_of(segment_of(self.position) + 1, 0)
                self.roster = in_next_segment(self.roster)
                return []
        payloads = entry.payloads if isinstance(entry, Batch) else self._assemble(entry)
        self.roll_call.on_entry(entry.sender, entry.roll_call if isinstance(entry, Batch) else 0)
        if entry.sender == self.member:
            self.under_way = False
            for _ in payloads:
                self._outbox_bytes -= len(self._outbox.popleft()) + PAYLOAD_OVERHEAD_BYTES
        return [Message(entry.sender, payload) for payload in payloads]

    def _enter(self, roster: Roster) -> list[Event]:
        left = dict(roster.left)
        if self.member in left:
            self.departure = left[self.member]
            return []
        self.roll_call.on_view(roster)
        if roster.joined:
            self.under_way = False  # An entry that has not come by now will not count.
        # A joiner has missed the earlier pieces, so everyone forgets them, and their senders begin again.
        for sender in list(self._partial) if roster.joined else left:
            self._partial.pop(sender, None)
        members = roster.members
        self.roster, self.rank = roster, members.index(self.member)
        return [View(roster.number, members, roster.joined, left)]

    def _assemble(self, piece: Piece) -> list[bytes]:
        head = self._partial.pop(piece.sender, b"")
        if len(head) != piece.offset:
            return []
        if piece.last:
            return [head + piece.data]
        self._partial[piece.sender] = head + piece.data
        return []
