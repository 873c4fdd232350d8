"""One member's copy of the totally ordered messages of one view. The log is in memory, in numbered slots.

A slot is delivered only once every member holds it (safe delivery). So the members that stay hold all that
anyone has delivered, and a view change transfers no data: it cuts the log at the last slot that all of them
hold.
"""

from collections import deque

from sheepgroup.driver import INCARNATION_BYTES, Event, Message
from sheepgroup_drivers.knet.channel import ViewChannel
from sheepgroup_drivers.knet.messages import Order, SlotAck, Standing, Submit
from sheepgroup_drivers.knet.quorum import Voters, voters_of
from sheepgroup_drivers.knet.send_queue import ResendQueue
from sheepgroup_drivers.knet.sequencer import SEQUENCER, Sequencer

_GROUP_WINDOW_BYTES = 3 << 20
_SMALLEST_WINDOW_BYTES = 64 << 10


class OrderedLog:
    def __init__(self, channel: ViewChannel, queue: ResendQueue, standing: Standing | None) -> None:
        self._channel = channel
        self._queue = queue
        self._window_bytes = max(_SMALLEST_WINDOW_BYTES, _GROUP_WINDOW_BYTES // len(channel.members))
        self._sequencer = Sequencer(channel) if channel.me == SEQUENCER else None
        self._held: deque[Order] = deque()
        self._submitted = 0
        self._has_submitted_standing = False
        self._acked = 0
        self._stable = 0
        self._standings = [(0, channel.config.standing)]
        """The last delivered standing, then those received but not yet delivered, each with its slot."""
        self.voter_sets: list[Voters] = [voters_of(channel.members, channel.config.standing)]
        """The voters under each entry of `_standings`. All members hold what any has delivered, so any two
        have a set in common, and their quorums overlap.
        """
        self.unsent_standing = standing
        self.received = 0
        self.delivered = 0
        self.frozen = False
        """Set by a Paxos promise or a lost packet. No more slots are taken until the next view."""

    def standing_at(self, slot: int) -> Standing:
        return next(standing for since, standing in reversed(self._standings) if since <= slot)

    def on_submit(self, sender: int, submit: Submit) -> None:
        if self._sequencer and not self.frozen and not self._sequencer.submit(sender, submit):
            self.frozen = True

    def on_order(self, order: Order) -> None:
        if self.frozen or order.slot != self.received + 1:
            self.frozen = True
            return
        self.received = order.slot
        self._held.append(order)
        if order.standing is not None:
            self._standings.append((order.slot, order.standing))
            self.voter_sets.append(voters_of(self._channel.members, order.standing))

    def on_ack(self, sender: int, slot: int) -> None:
        if self._sequencer:
            self._sequencer.acknowledge(sender, slot)

    def on_stable(self, slot: int) -> None:
        self._stable = slot

    def advance(self, events: list[Event]) -> None:
        """Sends what is due, in as few packets as can be, and delivers what is safe."""
        while True:
            if not self.frozen:
                self._submit()
                if self._sequencer:
                    for order in self._sequencer.order():
                        self.on_order(order)
                elif self._acked < self.received:
                    self._acked = self.received
                    self._channel.send([SEQUENCER], SlotAck(*self._channel.key, self.received))
            if self._sequencer:
                self._stable = self._sequencer.advance_stable()
            elif self._channel.is_pair:
                self._stable = self.received
            if self.delivered >= self._stable:
                return
            self.deliver(self._stable, events)

    def _submit(self) -> None:
        if self.unsent_standing and self._is_redundant(self.unsent_standing):
            self.unsent_standing = None
        self._has_submitted_standing |= self.unsent_standing is not None
        queue = self._queue
        while (
            room := bool(queue.waiting) and queue.in_flight_bytes < self._window_bytes
        ) or self.unsent_standing:
            self._submitted += 1
            payloads = queue.take_batch() if room else ()
            submit = Submit(*self._channel.key, self._submitted, self.unsent_standing, payloads)
            self.unsent_standing = None
            if self._sequencer:
                self._sequencer.submit(SEQUENCER, submit)
            else:
                self._channel.send([SEQUENCER], submit)

    def _is_redundant(self, standing: Standing) -> bool:
        """Whether the log says the same already, but for members that have left. After a view it mostly does.

        A standing of our own may still be on its way, and would need undoing. And the sequencer's costs no
        packet, and raises the basis that keeps a slow member's older standing out.
        """
        latest = self._standings[-1][1]
        if self._sequencer or self._has_submitted_standing or standing.running != latest.running:
            return False
        present = {member.incarnation for member in self._channel.members}
        return present.isdisjoint(
            entry[:INCARNATION_BYTES] for entry in set(standing.admitted) ^ set(latest.admitted)
        )

    def deliver(self, last_slot: int, events: list[Event]) -> None:
        members, me = self._channel.members, self._channel.me
        while self.delivered < last_slot:
            order = self._held.popleft()
            self.delivered = order.slot
            if order.standing is not None:
                del self._standings[0], self.voter_sets[0]
            for part in order.parts:
                payloads = self._queue.pop_delivered() if part.sender == me else part.payloads or ()
                sender = members[part.sender].incarnation
                events += [Message(sender, payload) for payload in payloads]
