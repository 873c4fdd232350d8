"""The sequencer, which the oldest member runs: it puts the messages of all members into numbered slots."""

from collections import deque

from sheepgroup_drivers.knet.channel import ViewChannel
from sheepgroup_drivers.knet.messages import Order, Part, Stable, Standing, Submit
from sheepgroup_drivers.knet.send_queue import BATCH_BYTES, batch_bytes

SEQUENCER = 0
# A sender's own payloads are left out of its copy of a slot only above this size. For less, a second encoding
# costs more than it saves.
_ELIDE_BYTES = 2048
# Each sender may have one message in flight, however large. This bounds the total that can pile up on the way
# to one slow member.
UNSTABLE_BYTES = 8 << 20


class Sequencer:
    def __init__(self, channel: ViewChannel) -> None:
        self._channel = channel
        self._submitted = [0] * len(channel.members)
        self._acked = [0] * len(channel.members)
        self._standing = channel.config.standing
        self._standing_changed = False
        self._parts: deque[tuple[Part, int]] = deque()
        self._waiting_bytes = 0
        self._unstable: deque[int] = deque()
        """The size of each slot that some member has not yet acknowledged."""
        self._unstable_bytes = 0
        self._slot = 0
        self._stable = 0

    def submit(self, sender: int, submit: Submit) -> bool:
        """False if an earlier submission was lost."""
        if submit.number != self._submitted[sender] + 1:
            return False
        self._submitted[sender] = submit.number
        new, old = submit.standing, self._standing
        if new is not None and new.basis >= old.basis:
            self._standing = new
            self._standing_changed |= (new.admitted, new.running) != (old.admitted, old.running)
        if submit.payloads:
            self._parts.append((Part(sender, submit.payloads), batch_bytes(submit.payloads)))
            self._waiting_bytes += self._parts[-1][1]
        return True

    def acknowledge(self, member: int, slot: int) -> None:
        self._acked[member] = slot

    def order(self) -> list[Order]:
        """Sends the submitted messages out in new slots, and returns those for this member's own log."""
        orders = []
        while (self._parts or self._standing_changed) and self._may_open_slot():
            parts, size = [], 0
            while self._parts and size < BATCH_BYTES:
                parts.append(self._parts.popleft())
                size += parts[-1][1]
            self._waiting_bytes -= size
            self._unstable.append(size)
            self._unstable_bytes += size
            orders.append(self._fill_slot(parts, self._standing if self._standing_changed else None))
            self._standing_changed = False
        return orders

    def _may_open_slot(self) -> bool:
        # A slot costs three packets for each member. In a large group, where all may send at once, small
        # messages therefore wait for the slot in flight and share the next.
        if self._channel.relays and self._unstable and self._waiting_bytes < BATCH_BYTES:
            return False
        return self._unstable_bytes < UNSTABLE_BYTES

    def _fill_slot(self, parts: list[tuple[Part, int]], standing: Standing | None) -> Order:
        channel = self._channel
        self._acked[SEQUENCER] = self._slot = self._slot + 1
        order = Order(*channel.key, self._slot, standing, tuple(part for part, _ in parts))
        large = {part.sender for part, size in parts if size > _ELIDE_BYTES}
        channel.send([rank for rank in channel.others if rank not in large], order)
        for rank in large - {SEQUENCER}:
            elided = tuple(Part(rank, None) if part.sender == rank else part for part in order.parts)
            channel.send([rank], Order(*channel.key, self._slot, standing, elided))
        return order

    def advance_stable(self) -> int:
        """Returns the last slot that every member holds, and tells the others when that has advanced."""
        if self._stable < self._slot and (stable := self.held_by_all()) > self._stable:
            self._unstable_bytes -= sum(self._unstable.popleft() for _ in range(stable - self._stable))
            self._stable = stable
            if not self._channel.is_pair:
                self._channel.send(self._channel.others, Stable(*self._channel.key, stable))
        return self._stable

    def held_by_all(self) -> int:
        return min(self._acked)
