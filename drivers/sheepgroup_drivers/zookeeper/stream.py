"""Turns queue entries into events, and waiting messages into entries. No I/O."""

from collections import deque

from sheepgroup.driver import Departure, Event, Incarnation, Message, View
from sheepgroup_drivers.send_queue import SendQueue
from sheepgroup_drivers.zookeeper.barrier import Barrier
from sheepgroup_drivers.zookeeper.hash_chain import HashChain
from sheepgroup_drivers.zookeeper.layout import Position, position_of, segment_of
from sheepgroup_drivers.zookeeper.membership import in_next_segment
from sheepgroup_drivers.zookeeper.records import Batch, Entry, Fragment, SegmentEnd, ViewRecord

ENTRY_BYTES = 576 << 10
"""Well below the 1 MiB that a server takes in one request; it answers a larger one by hanging up."""
PAYLOAD_OVERHEAD_BYTES = 8
QUEUE_BYTES = 1 << 20
WINDOW_BYTES = 16 << 20
"""How far senders may run ahead of the slowest reader."""
LEAST_ENTRY_WEIGHT = 8 << 10
"""The least that an entry counts for in the window, which therefore limits the number of znodes too."""


class FlowWindow:
    """Flow control: the size of the entries that this member has read and that may not be trimmed yet."""

    def __init__(self) -> None:
        self.weight = 0
        self.total_weight = 0
        self._entries: deque[tuple[Position, int]] = deque()

    def add(self, position: Position, size: int) -> None:
        weight = max(size, LEAST_ENTRY_WEIGHT)
        self._entries.append((position, weight))
        self.weight += weight
        self.total_weight += weight
        # Only senders learn what was trimmed. To bound the others' memory, forget what is far past full.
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

    A member has one entry in flight at a time, and a message stays queued until it has been read back.
    """

    def __init__(self, member: Incarnation, view: ViewRecord, position: Position) -> None:
        self.member = member
        self.view = view
        self.rank = view.members.index(member)
        self.position = position
        """The position of the next entry to read."""
        self.departure: Departure | None = None
        """Why this member was dropped, once it has read that."""
        self.window = FlowWindow()
        self.in_flight = False
        self.barrier = Barrier(member)
        self._chain = HashChain(view)
        self._queue = SendQueue(QUEUE_BYTES, PAYLOAD_OVERHEAD_BYTES)
        self._partial: dict[Incarnation, bytes] = {}

    @property
    def flushed(self) -> bool:
        return not self._queue.waiting

    @property
    def needs_entry(self) -> bool:
        return not self.flushed or self.barrier.needs_entry

    @property
    def has_room(self) -> bool:
        return not self._queue.full

    def send(self, payload: bytes) -> None:
        self._queue.add(payload)

    def next_entry(self) -> Batch | Fragment | None:
        if self.in_flight or not self.needs_entry or self.window.full:
            return None
        self.in_flight = True
        payloads = self._queue.peek(ENTRY_BYTES)
        stamp = self._chain.stamp(self.member)
        if payloads or self.flushed or self.barrier.request:
            return Batch(self.member, stamp, payloads, self.barrier.request)
        large = self._queue.waiting[0]
        offset = len(self._partial.get(self.member, b""))
        end = offset + ENTRY_BYTES
        return Fragment(self.member, stamp, offset, large[offset:end], end >= len(large))

    def read(self, entry: Entry, sealed: bytes) -> list[Event]:
        """Raises `Forged` if the entry does not belong here."""
        counts = self._chain.extend(entry, sealed)
        self.window.add(self.position, len(sealed))
        self.position += 1
        if not counts:
            return []
        match entry:
            case ViewRecord():
                return self._enter(entry)
            case SegmentEnd():
                self.position = position_of(segment_of(self.position) + 1, 0)
                self.view = in_next_segment(self.view)
                return []
        payloads = entry.payloads if isinstance(entry, Batch) else self._assemble(entry)
        self.barrier.on_entry(entry.sender, entry.barrier if isinstance(entry, Batch) else 0)
        if entry.sender == self.member:
            self.in_flight = False
            self._queue.discard(len(payloads))
        return [Message(entry.sender, payload) for payload in payloads]

    def _enter(self, view: ViewRecord) -> list[Event]:
        left = dict(view.left)
        if self.member in left:
            self.departure = left[self.member]
            return []
        self.barrier.on_view(view)
        if view.joined:
            self.in_flight = False  # An entry stamped before this view will be ignored, so send it again.
        # A joiner has missed the earlier fragments, so all discard them, and their senders begin again.
        for sender in list(self._partial) if view.joined else left:
            self._partial.pop(sender, None)
        members = view.members
        self.view, self.rank = view, members.index(self.member)
        return [View(view.number, members, view.joined, left)]

    def _assemble(self, fragment: Fragment) -> list[bytes]:
        head = self._partial.pop(fragment.sender, b"")
        if len(head) != fragment.offset:
            return []
        if fragment.last:
            return [head + fragment.data]
        self._partial[fragment.sender] = head + fragment.data
        return []
