"""A driver that takes every liberty that the contract allows, and no other.

Members lag by any amount. What the dead had sent may be cut short. Changes come one to a view, or many.
Leases last as long as they may. After a partition any one side may go on, or none; other sides may found
groups of their own, which later merge by eviction. And anybody may be evicted at any time.
"""

import math
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

from sheepgroup.driver import Departure, Event, Evicted, Incarnation, Message, View
from simulators.group.host import Machine, Process
from simulators.world import World

NOWHERE = -1


@dataclass(eq=False)
class _Group:
    side: int
    """Where it makes progress; `NOWHERE` in a stall."""
    number: int
    running: bool = False
    standing_at: int = 0
    """How far the member had read that said whether it is running."""
    members: dict[Incarnation, _Seat] = field(default_factory=dict)
    stream: list[Event] = field(default_factory=list)
    caught_up: list[_Seat] = field(default_factory=list)
    """Those to wake when the stream grows."""


@dataclass(eq=False)
class _Seat:
    """One incarnation."""

    id: Incarnation
    process: Process
    group: _Group | None = None
    cursor: int = 0
    last_event: float = math.inf
    """Once it is dropped, how much of the stream it gets before `Evicted`."""
    in_view: bool = False
    ended: bool = False
    outbox: deque[bytes | Callable[[], None]] = field(default_factory=deque)
    held_up: bool = False
    """Whether it has something to send or to deliver once it is reachable again."""
    silent_since: float = math.inf
    doom: tuple[float, Departure] = (math.inf, Departure.SILENT)
    lease_limit: float = math.inf

    def due(self) -> tuple[float, Departure]:
        return min(self.doom, (self.silent_since + self.process.timeout_s, Departure.SILENT))


class ModelNetwork:
    def __init__(self, world: World, *, stormy: bool = True) -> None:
        self.world, self.stormy = world, stormy
        self.seats: dict[Incarnation, _Seat] = {}
        self.latest: dict[Machine, _Seat] = {}
        self.groups: list[_Group] = []
        self.waiting: list[_Seat] = []
        self._chance = world.random
        self._latency_s = self._chance.choice((0.0005, 0.002, 0.02))
        self._centralised = self._chance.random() < 0.3
        """As with ZooKeeper: only side 0 can have a group."""
        self.keeps_hints = self._chance.random() < 0.5
        self.hint = b""
        self._sides: Mapping[Machine, int] = {}
        self._review_at = math.inf

    def attach(self, process: Process) -> ModelPort:
        return ModelPort(self, process)

    def partition(self, sides: Mapping[Machine, int]) -> None:
        self._sides = sides
        for group in self.groups:
            choices = [self._side_of(seat) for seat in group.members.values()]
            anywhere = sides and not self._centralised
            group.side = self._chance.choice([*choices, NOWHERE]) if anywhere else 0
            for seat in group.members.values():
                self.reconsider(seat)
        self.review_soon()

    def misbehave(self) -> None:
        if not self.groups:
            return
        group = self._chance.choice(self.groups)
        if self._chance.random() < 0.3:
            self.world.note("the driver ends a whole group")
            self.dissolve(group)
        else:
            seat = self._chance.choice(list(group.members.values()))
            self.world.note("the driver drops %s without cause", seat.process.name)
            self.condemn(seat, Departure.SILENT)

    def calm(self) -> None:
        self.stormy = False
        self.partition({})

    def latency_s(self) -> float:
        draw = self._chance.random()
        return (draw - 0.97) * 10 if draw > 0.97 and self.stormy else draw * self._latency_s

    def sometimes(self, odds: float) -> bool:
        return self.stormy and self._chance.random() < odds

    def append(self, group: _Group, event: Event) -> None:
        group.stream.append(event)
        for seat in group.caught_up:
            self._deliver_soon(seat)
        group.caught_up.clear()

    def condemn(self, seat: _Seat, why: Departure, delay_s: float = 0.0) -> None:
        seat.doom = min(seat.doom, (self.world.now + delay_s, why))
        self.review_soon()

    def reconsider(self, seat: _Seat) -> None:
        """Notes whether the seat can now be heard."""
        process = seat.process
        if not (self._reachable(seat) and process.alive and not process.paused and not seat.ended):
            seat.silent_since = min(seat.silent_since, self.world.now)
        else:
            seat.silent_since = math.inf
        if seat.held_up and self._reachable(seat):
            seat.held_up = False
            self._deliver_soon(seat)
        if seat.outbox:
            self.world.after(self.latency_s(), process.call, self.flush, seat)
        self.review_soon()

    def flush(self, seat: _Seat) -> None:
        group = seat.group
        while seat.outbox and group and seat.id in group.members and self._reachable(seat):
            item = seat.outbox.popleft()
            if isinstance(item, bytes):
                self.append(group, Message(seat.id, item))
            else:
                item()
            if seat.outbox and seat.process.alive and self.sometimes(0.3):
                self.world.after(self.latency_s(), seat.process.call, self.flush, seat)
                return

    def dissolve(self, group: _Group) -> None:
        self.groups.remove(group)
        for seat in list(group.members.values()):
            self._drop(group, seat)

    def review_soon(self, at: float | None = None) -> None:
        at = self.world.now + self.latency_s() if at is None else at
        if at < self._review_at:
            self._review_at = at
            self.world.at(at, self._review, at)

    def _side_of(self, seat: _Seat) -> int:
        return self._sides.get(seat.process.machine, 0)

    def _reachable(self, seat: _Seat) -> bool:
        return seat.group is None or seat.group.side == self._side_of(seat)

    def _review(self, at: float) -> None:
        if at != self._review_at:
            return
        self._review_at = math.inf
        self.waiting = [seat for seat in self.waiting if not seat.ended]
        for group in self.groups.copy():
            self._review_group(group)
        for seat in self.waiting.copy():
            side = self._side_of(seat)
            taken = any(group.side == side for group in self.groups)
            if not seat.group and not taken and (side == 0 or not self._centralised):
                self._found(side)
        self._merge()

    def _found(self, side: int) -> None:
        self.groups.append(group := _Group(side, self._chance.randrange(100)))
        self._change(group, {})

    def _review_group(self, group: _Group) -> None:
        now = self.world.now
        left, soonest = {}, math.inf
        for seat in group.members.values():
            due, why = seat.due()
            if due <= now:
                left[seat.id] = why
            else:
                soonest = min(soonest, due)
        self.review_soon(soonest)
        stalled = group.side == NOWHERE
        if not self._centralised and not group.running:
            for seat in group.members.values():
                # Those who are cut off from a group that is not running do not wait for it.
                if seat.id in left and not self._reachable(seat):
                    self._evict_soon(seat)
        if len(left) == len(group.members) and not (stalled and group.running):
            self.dissolve(group)
        elif not stalled:
            self._change(group, left)

    def _change(self, group: _Group, left: dict[Incarnation, Departure]) -> None:
        joiners = [seat for seat in self.waiting if self._side_of(seat) == group.side]
        if len(left) + len(joiners) > 1 and self.sometimes(0.5):
            chosen = self._chance.choice([*left, *(seat.id for seat in joiners)])
            left = {member: why for member, why in left.items() if member == chosen}
            joiners = [seat for seat in joiners if seat.id == chosen]
            self.review_soon()
        if joiners and group.members and not self._centralised and self.sometimes(0.05):
            self._found(group.side)
            joiners = []
        if not left and not joiners:
            return
        for member in left:
            self._drop(group, group.members[member])
        for seat in joiners:
            seat.group, seat.cursor, group.members[seat.id] = group, len(group.stream), seat
            group.caught_up.append(seat)
            self.reconsider(seat)
        self.waiting = [seat for seat in self.waiting if not seat.group]
        group.number += self._chance.randint(1, 2)
        self.append(group, View(group.number, tuple(group.members), tuple(s.id for s in joiners), left))

    def _merge(self) -> None:
        for side in sorted({group.side for group in self.groups} - {NOWHERE}):
            rivals = [group for group in self.groups if group.side == side]
            if len(rivals) > 1 and self.sometimes(0.7):
                self.review_soon(self.world.now + self._chance.random() * 0.3)
                continue
            self._chance.shuffle(rivals)
            for loser in sorted(rivals, key=lambda group: group.running)[:-1]:
                self.dissolve(loser)

    def _drop(self, group: _Group, seat: _Seat) -> None:
        del group.members[seat.id]
        seat.last_event = self._chance.randint(seat.cursor, len(group.stream))
        if self._reachable(seat) or not group.running or self.sometimes(0.7):
            self._evict_soon(seat)
        else:
            self._evict_when_reachable(seat)

    def _evict_when_reachable(self, seat: _Seat) -> None:
        if self._sides and not seat.ended:
            self.world.after(0.2, self._evict_when_reachable, seat)
        else:
            self._evict_soon(seat)

    def _evict_soon(self, seat: _Seat) -> None:
        self.world.after(self.latency_s(), seat.process.call, self._evict, seat)

    def _evict(self, seat: _Seat) -> None:
        if seat.last_event < math.inf and not seat.ended:
            self._hand_over(seat, int(seat.last_event))
        if not seat.ended and seat.process.alive:
            seat.process.call(self._end_with_eviction, seat)

    def _end_with_eviction(self, seat: _Seat) -> None:
        if not seat.ended:
            seat.ended = True
            seat.process.deliver([Evicted("The driver dropped it.")])

    def _deliver_soon(self, seat: _Seat) -> None:
        self.world.after(self.latency_s(), seat.process.call, self._deliver, seat)

    def _deliver(self, seat: _Seat) -> None:
        group = seat.group
        assert group
        if seat.ended or seat.id not in group.members:
            return
        if not self._reachable(seat):
            seat.held_up = True
            return
        end = len(group.stream)
        if seat.cursor < end - 1 and self.sometimes(0.3):
            end = self._chance.randrange(seat.cursor + 1, end)
            self._deliver_soon(seat)
        else:
            group.caught_up.append(seat)
        self._hand_over(seat, end)

    def _hand_over(self, seat: _Seat, end: int) -> None:
        assert seat.group
        events, seat.cursor = seat.group.stream[seat.cursor : end], end
        for event in events:
            if type(event) is View:
                for dropped in map(self.seats.__getitem__, event.left):
                    dropped.lease_limit = min(dropped.lease_limit, self.world.now)
        if events:
            seat.in_view = True
            seat.process.deliver(events)


class ModelPort:
    def __init__(self, network: ModelNetwork, process: Process) -> None:
        self._network, self._process, self._world = network, process, network.world
        self._seat: _Seat | None = None

    @property
    def lease_s(self) -> float:
        return self._process.timeout_s

    def lease_until(self) -> float:
        if not (seat := self._member()):
            return -math.inf
        return min(self._world.now, seat.silent_since, seat.lease_limit) + self.lease_s

    def join(self, incarnation: Incarnation) -> None:
        network, machine = self._network, self._process.machine
        if earlier := network.latest.get(machine):
            network.condemn(earlier, Departure.GONE, network.latency_s())
        self._seat = network.seats[incarnation] = network.latest[machine] = _Seat(incarnation, self._process)
        network.waiting.append(self._seat)
        network.review_soon()

    def leave(self, done: Callable[[], None]) -> None:
        network, seat = self._network, self._seat
        assert seat
        seat.ended = True
        self._queue(seat, partial(network.condemn, seat, Departure.GOODBYE))
        network.reconsider(seat)
        delay_s = self.lease_s if network.sometimes(0.1) else network.latency_s()
        self._world.after(delay_s, self._process.call, self._finish_leaving, seat, done)

    def send(self, payload: bytes) -> None:
        if seat := self._member():
            self._queue(seat, payload)

    def expel(self, member: Incarnation) -> None:
        if seat := self._member():
            self._queue(seat, partial(self._network.condemn, self._network.seats[member], Departure.EXPELLED))

    def set_standing(self, admitted: frozenset[Incarnation], running: bool) -> None:
        seat = self._member()
        if seat and seat.group and seat.cursor >= seat.group.standing_at:
            seat.group.running, seat.group.standing_at = running, seat.cursor
            if not running:
                self._network.review_soon()

    def remember(self, hint: bytes) -> None:
        if self._network.keeps_hints and (seat := self._member()) and not self._network.sometimes(0.1):
            self._queue(seat, partial(setattr, self._network, "hint", hint))

    def recall(self) -> bytes:
        return self._network.hint

    def give_up(self) -> None:
        seat = self._member()
        if seat and seat.group and seat.group.side == NOWHERE and seat.group in self._network.groups:
            self._network.dissolve(seat.group)

    def process_changed(self) -> None:
        network, seat = self._network, self._seat
        if not seat:
            return
        if not self._process.alive:
            seat.ended = True
            for _ in range(self._world.random.randint(0, len(seat.outbox))):
                seat.outbox.pop()
            network.flush(seat)
            if not network.sometimes(0.2):
                network.condemn(seat, Departure.GONE)
        network.reconsider(seat)

    def _member(self) -> _Seat | None:
        seat = self._seat
        return seat if seat and seat.in_view and not seat.ended else None

    def _queue(self, seat: _Seat, item: bytes | Callable[[], None]) -> None:
        if not seat.outbox:
            self._world.after(self._network.latency_s(), self._process.call, self._network.flush, seat)
        seat.outbox.append(item)

    def _finish_leaving(self, seat: _Seat, done: Callable[[], None]) -> None:
        self._network.flush(seat)
        done()
