"""The ordered stream of one view, as one member has it.

A slot is delivered once every member holds it. So whoever stays holds all that anyone has delivered, and a
change of view needs no transfer: it cuts the stream at the last slot that all who stay hold.
"""

from collections import deque

from sheepgroup.driver import Event, Message
from sheepgroup_drivers.knet.circle import Circle
from sheepgroup_drivers.knet.messages import Ack, Order, Standing, Submit
from sheepgroup_drivers.knet.quorum import Voters, voters_of
from sheepgroup_drivers.knet.send_queue import SendQueue
from sheepgroup_drivers.knet.sequencer import SEQUENCER, Sequencer

_GROUP_WINDOW_BYTES = 3 << 20
_SMALLEST_WINDOW_BYTES = 64 << 10


class Stream:
    def __init__(self, circle: Circle, queue: SendQueue, standing: Standing | None) -> None:
        self._circle = circle
        self._queue = queue
        self._window_bytes = max(_SMALLEST_WINDOW_BYTES, _GROUP_WINDOW_BYTES // len(circle.members))
        self._sequencer = Sequencer(circle) if circle.me == SEQUENCER else None
        self._held: deque[Order] = deque()
        self._submitted = 0
        self._acked = 0
        self._stable = 0
        self._standings = [(0, circle.roster.standing)]
        """The last that was delivered, then those that are only held, with their slots."""
        self.electorates: list[Voters] = [voters_of(circle.members, circle.roster.standing)]
        """The voters of each of these. Any two members share one, since all hold what any has delivered."""
        self.unsent_standing = standing
        self.received = 0
        self.delivered = 0
        self.frozen = False
        """From then on `received` stays as it is, and only a new view moves the stream on."""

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
            self.electorates.append(voters_of(self._circle.members, order.standing))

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
                    self._circle.send([SEQUENCER], Ack(*self._circle.key, self.received))
            if self._sequencer:
                self._stable = self._sequencer.settle()
            elif self._circle.is_pair:
                self._stable = self.received
            if self.delivered >= self._stable:
                return
            self.deliver(self._stable, events)

    def _submit(self) -> None:
        queue = self._queue
        while (
            room := bool(queue.waiting) and queue.flying_bytes < self._window_bytes
        ) or self.unsent_standing:
            self._submitted += 1
            payloads = queue.launch() if room else ()
            submit = Submit(*self._circle.key, self._submitted, self.unsent_standing, payloads)
            self.unsent_standing = None
            if self._sequencer:
                self._sequencer.submit(SEQUENCER, submit)
            else:
                self._circle.send([SEQUENCER], submit)

    def deliver(self, last_slot: int, events: list[Event]) -> None:
        members, me = self._circle.members, self._circle.me
        while self.delivered < last_slot:
            order = self._held.popleft()
            self.delivered = order.slot
            if order.standing is not None:
                del self._standings[0], self.electorates[0]
            for part in order.parts:
                payloads = self._queue.land() if part.sender == me else part.payloads or ()
                sender = members[part.sender].incarnation
                events += [Message(sender, payload) for payload in payloads]
