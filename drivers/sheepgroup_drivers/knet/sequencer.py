"""The oldest member puts what all members submit into numbered slots."""

from sheepgroup_drivers.knet.circle import Circle
from sheepgroup_drivers.knet.messages import Order, Part, Stable, Standing, Submit
from sheepgroup_drivers.knet.send_queue import BATCH_BYTES, weight

SEQUENCER = 0
# Below this, it is cheaper to send a member its own payloads than to encode a copy without them.
_ELIDE_BYTES = 2048


class Sequencer:
    def __init__(self, circle: Circle) -> None:
        self._circle = circle
        self._submitted = [0] * len(circle.members)
        self._acked = [0] * len(circle.members)
        self._standing = circle.roster.standing
        self._standing_changed = False
        self._parts: list[tuple[Part, int]] = []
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
            self._parts.append((Part(sender, submit.payloads), weight(submit.payloads)))
        return True

    def acknowledge(self, member: int, slot: int) -> None:
        self._acked[member] = slot

    def order(self) -> list[Order]:
        """Sends out all that was submitted, and returns it for this member's own stream."""
        orders = []
        parts, self._parts = self._parts, []
        start = 0
        while start < len(parts) or self._standing_changed:
            end, size = start, 0
            while end < len(parts) and size < BATCH_BYTES:
                size += parts[end][1]
                end += 1
            orders.append(
                self._fill_slot(parts[start:end], self._standing if self._standing_changed else None)
            )
            start, self._standing_changed = end, False
        return orders

    def _fill_slot(self, parts: list[tuple[Part, int]], standing: Standing | None) -> Order:
        circle = self._circle
        self._acked[SEQUENCER] = self._slot = self._slot + 1
        order = Order(*circle.key, self._slot, standing, tuple(part for part, _ in parts))
        large = {part.sender for part, size in parts if size > _ELIDE_BYTES}
        circle.send([place for place in circle.others if place not in large], order)
        for place in large - {SEQUENCER}:
            elided = tuple(Part(place, None) if part.sender == place else part for part in order.parts)
            circle.send([place], Order(*circle.key, self._slot, standing, elided))
        return order

    def settle(self) -> int:
        """The last slot that is safe to deliver, of which the others are told."""
        if self._stable < self._slot and (stable := self.held_by_all()) > self._stable:
            self._stable = stable
            self._circle.send(self._circle.others, Stable(*self._circle.key, stable))
        return self._stable

    def held_by_all(self) -> int:
        return min(self._acked)
