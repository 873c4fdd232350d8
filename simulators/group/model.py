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
    """The side of a partition on which it makes progress; `NOWHERE` in a stall."""
    number: int
    running: bool = False
    standing_at: int = 0
    """How far the member had read that said whether it is running."""
    members: dict[Incarnation, _Endpoint] = field(default_factory=dict)
    stream: list[Event] = field(default_factory=list)
    caught_up: list[_Endpoint] = field(default_factory=list)
    """Those to wake when the stream grows."""


@dataclass(eq=False)
class _Endpoint:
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
        self.endpoints: dict[Incarnation, _Endpoint] = {}
        self.latest: dict[Machine, _Endpoint] = {}
        self.groups: list[_Group] = []
        self.waiting: list[_Endpoint] = []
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
            choices = [self._side_of(endpoint) for endpoint in group.members.values()]
            anywhere = sides and not self._centralised
            group.side = self._chance.choice([*choices, NOWHERE]) if anywhere else 0
            for endpoint in group.members.values():
                self.reconsider(endpoint)
        self.review_soon()

    def misbehave(self) -> None:
        if not self.groups:
            return
        group = self._chance.choice(self.groups)
        if self._chance.random() < 0.3:
            self.world.note("the driver ends a whole group")
            self.dissolve(group)
        else:
            endpoint = self._chance.choice(list(group.members.values()))
            self.world.note("the driver drops %s without cause", endpoint.process.name)
            self.condemn(endpoint, Departure.SILENT)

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
        for endpoint in group.caught_up:
            self._deliver_soon(endpoint)
        group.caught_up.clear()

    def condemn(self, endpoint: _Endpoint, why: Departure, delay_s: float = 0.0) -> None:
        endpoint.doom = min(endpoint.doom, (self.world.now + delay_s, why))
        self.review_soon()

    def reconsider(self, endpoint: _Endpoint) -> None:
        """Notes whether the endpoint can now be heard."""
        process = endpoint.process
        if not (self._reachable(endpoint) and process.alive and not process.paused and not endpoint.ended):
            endpoint.silent_since = min(endpoint.silent_since, self.world.now)
        else:
            endpoint.silent_since = math.inf
        if endpoint.held_up and self._reachable(endpoint):
            endpoint.held_up = False
            self._deliver_soon(endpoint)
        if endpoint.outbox:
            self.world.after(self.latency_s(), process.call, self.flush, endpoint)
        self.review_soon()

    def flush(self, endpoint: _Endpoint) -> None:
        group = endpoint.group
        while endpoint.outbox and group and endpoint.id in group.members and self._reachable(endpoint):
            item = endpoint.outbox.popleft()
            if isinstance(item, bytes):
                self.append(group, Message(endpoint.id, item))
            else:
                item()
            if endpoint.outbox and endpoint.process.alive and self.sometimes(0.3):
                self.world.after(self.latency_s(), endpoint.process.call, self.flush, endpoint)
                return

    def dissolve(self, group: _Group) -> None:
        self.groups.remove(group)
        for endpoint in list(group.members.values()):
            self._drop(group, endpoint)

    def review_soon(self, at: float | None = None) -> None:
        at = self.world.now + self.latency_s() if at is None else at
        if at < self._review_at:
            self._review_at = at
            self.world.at(at, self._review, at)

    def _side_of(self, endpoint: _Endpoint) -> int:
        return self._sides.get(endpoint.process.machine, 0)

    def _reachable(self, endpoint: _Endpoint) -> bool:
        return endpoint.group is None or endpoint.group.side == self._side_of(endpoint)

    def _review(self, at: float) -> None:
        if at != self._review_at:
            return
        self._review_at = math.inf
        self.waiting = [endpoint for endpoint in self.waiting if not endpoint.ended]
        for group in self.groups.copy():
            self._review_group(group)
        for endpoint in self.waiting.copy():
            side = self._side_of(endpoint)
            taken = any(group.side == side for group in self.groups)
            if not endpoint.group and not taken and (side == 0 or not self._centralised):
                self._found(side)
        self._merge()

    def _found(self, side: int) -> None:
        self.groups.append(group := _Group(side, self._chance.randrange(100)))
        self._change(group, {})

    def _review_group(self, group: _Group) -> None:
        now = self.world.now
        left, soonest = {}, math.inf
        for endpoint in group.members.values():
            due, why = endpoint.due()
            if due <= now:
                left[endpoint.id] = why
            else:
                soonest = min(soonest, due)
        self.review_soon(soonest)
        stalled = group.side == NOWHERE
        if not self._centralised and not group.running:
            for endpoint in group.members.values():
                # Those who are cut off from a group that is not running do not wait for it.
                if endpoint.id in left and not self._reachable(endpoint):
                    self._evict_soon(endpoint)
        if len(left) == len(group.members) and not (stalled and group.running):
            self.dissolve(group)
        elif not stalled:
            self._change(group, left)

    def _change(self, group: _Group, left: dict[Incarnation, Departure]) -> None:
        joiners = [endpoint for endpoint in self.waiting if self._side_of(endpoint) == group.side]
        if len(left) + len(joiners) > 1 and self.sometimes(0.5):
            chosen = self._chance.choice([*left, *(endpoint.id for endpoint in joiners)])
            left = {member: why for member, why in left.items() if member == chosen}
            joiners = [endpoint for endpoint in joiners if endpoint.id == chosen]
            self.review_soon()
        if joiners and group.members and not self._centralised and self.sometimes(0.05):
            self._found(group.side)
            joiners = []
        if not left and not joiners:
            return
        for member in left:
            self._drop(group, group.members[member])
        for endpoint in joiners:
            endpoint.group, endpoint.cursor, group.members[endpoint.id] = group, len(group.stream), endpoint
            group.caught_up.append(endpoint)
            self.reconsider(endpoint)
        self.waiting = [endpoint for endpoint in self.waiting if not endpoint.group]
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

    def _drop(self, group: _Group, endpoint: _Endpoint) -> None:
        del group.members[endpoint.id]
        endpoint.last_event = self._chance.randint(endpoint.cursor, len(group.stream))
        if self._reachable(endpoint) or not group.running or self.sometimes(0.7):
            self._evict_soon(endpoint)
        else:
            self._evict_when_reachable(endpoint)

    def _evict_when_reachable(self, endpoint: _Endpoint) -> None:
        if self._sides and not endpoint.ended:
            self.world.after(0.2, self._evict_when_reachable, endpoint)
        else:
            self._evict_soon(endpoint)

    def _evict_soon(self, endpoint: _Endpoint) -> None:
        self.world.after(self.latency_s(), endpoint.process.call, self._evict, endpoint)

    def _evict(self, endpoint: _Endpoint) -> None:
        if endpoint.last_event < math.inf and not endpoint.ended:
            self._hand_over(endpoint, int(endpoint.last_event))
        if not endpoint.ended and endpoint.process.alive:
            endpoint.process.call(self._end_with_eviction, endpoint)

    def _end_with_eviction(self, endpoint: _Endpoint) -> None:
        if not endpoint.ended:
            endpoint.ended = True
            endpoint.process.deliver([Evicted("The driver dropped it.")])

    def _deliver_soon(self, endpoint: _Endpoint) -> None:
        self.world.after(self.latency_s(), endpoint.process.call, self._deliver, endpoint)

    def _deliver(self, endpoint: _Endpoint) -> None:
        group = endpoint.group
        assert group
        if endpoint.ended or endpoint.id not in group.members:
            return
        if not self._reachable(endpoint):
            endpoint.held_up = True
            return
        end = len(group.stream)
        if endpoint.cursor < end - 1 and self.sometimes(0.3):
            end = self._chance.randrange(endpoint.cursor + 1, end)
            self._deliver_soon(endpoint)
        else:
            group.caught_up.append(endpoint)
        self._hand_over(endpoint, end)

    def _hand_over(self, endpoint: _Endpoint, end: int) -> None:
        assert endpoint.group
        events, endpoint.cursor = endpoint.group.stream[endpoint.cursor : end], end
        for event in events:
            if type(event) is View:
                for dropped in map(self.endpoints.__getitem__, event.left):
                    dropped.lease_limit = min(dropped.lease_limit, self.world.now)
        if events:
            endpoint.in_view = True
            endpoint.process.deliver(events)


class ModelPort:
    def __init__(self, network: ModelNetwork, process: Process) -> None:
        self._network, self._process, self._world = network, process, network.world
        self._endpoint: _Endpoint | None = None

    @property
    def lease_s(self) -> float:
        return self._process.timeout_s

    @property
    def timeout_s(self) -> float:
        return self._process.timeout_s

    def lease_until(self) -> float:
        return self.confirmed_at() + self.lease_s

    def confirmed_at(self) -> float:
        if not (endpoint := self._member()):
            return -math.inf
        return min(self._world.now, endpoint.silent_since, endpoint.lease_limit)

    def set_zones(self, zones: Mapping[Incarnation, str]) -> None:
        """The model counts no votes."""

    def join(self, incarnation: Incarnation) -> None:
        network, machine = self._network, self._process.machine
        if earlier := network.latest.get(machine):
            network.condemn(earlier, Departure.GONE, network.latency_s())
        self._endpoint = network.endpoints[incarnation] = network.latest[machine] = _Endpoint(
            incarnation, self._process
        )
        network.waiting.append(self._endpoint)
        network.review_soon()

    def leave(self, done: Callable[[], None]) -> None:
        network, endpoint = self._network, self._endpoint
        assert endpoint
        endpoint.ended = True
        self._queue(endpoint, partial(network.condemn, endpoint, Departure.GOODBYE))
        network.reconsider(endpoint)
        delay_s = self.lease_s if network.sometimes(0.1) else network.latency_s()
        self._world.after(delay_s, self._process.call, self._finish_leaving, endpoint, done)

    def send(self, payload: bytes) -> None:
        if endpoint := self._member():
            self._queue(endpoint, payload)

    def expel(self, member: Incarnation) -> None:
        if endpoint := self._member():
            self._queue(
                endpoint, partial(self._network.condemn, self._network.endpoints[member], Departure.EXPELLED)
            )

    def set_standing(self, admitted: frozenset[Incarnation], running: bool) -> None:
        endpoint = self._member()
        if endpoint and endpoint.group and endpoint.cursor >= endpoint.group.standing_at:
            endpoint.group.running, endpoint.group.standing_at = running, endpoint.cursor
            if not running:
                self._network.review_soon()

    def remember(self, hint: bytes) -> None:
        if self._network.keeps_hints and (endpoint := self._member()) and not self._network.sometimes(0.1):
            self._queue(endpoint, partial(setattr, self._network, "hint", hint))

    def recall(self) -> bytes:
        return self._network.hint

    def give_up(self) -> None:
        endpoint = self._member()
        if (
            endpoint
            and endpoint.group
            and endpoint.group.side == NOWHERE
            and endpoint.group in self._network.groups
        ):
            self._network.dissolve(endpoint.group)

    def process_changed(self) -> None:
        network, endpoint = self._network, self._endpoint
        if not endpoint:
            return
        if not self._process.alive:
            endpoint.ended = True
            for _ in range(self._world.random.randint(0, len(endpoint.outbox))):
                endpoint.outbox.pop()
            network.flush(endpoint)
            if not network.sometimes(0.2):
                network.condemn(endpoint, Departure.GONE)
        network.reconsider(endpoint)

    def _member(self) -> _Endpoint | None:
        endpoint = self._endpoint
        return endpoint if endpoint and endpoint.in_view and not endpoint.ended else None

    def _queue(self, endpoint: _Endpoint, item: bytes | Callable[[], None]) -> None:
        if not endpoint.outbox:
            self._world.after(self._network.latency_s(), self._process.call, self._network.flush, endpoint)
        endpoint.outbox.append(item)

    def _finish_leaving(self, endpoint: _Endpoint, done: Callable[[], None]) -> None:
        self._network.flush(endpoint)
        done()
