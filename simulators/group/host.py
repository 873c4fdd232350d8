"""Machines, and the daemon's shell in virtual time: it runs a node against a driver and a disk."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Protocol

from sheepgroup.disk.epoch_log import EpochLog
from sheepgroup.driver import DEFAULT_PATIENCE_S, Event, Incarnation
from sheepgroup.errors import Damaged
from sheepgroup.group import effects
from sheepgroup.group.context import Context
from sheepgroup.group.lock_messages import SessionReply
from sheepgroup.group.locks import lock_lease_s
from sheepgroup.group.log import LogWrite
from sheepgroup.group.node import Node
from sheepgroup.group.records import Member, Record, StorageKind
from sheepgroup.group.reports import DataReport, DataState
from sheepgroup.group.status import Status, status_of
from simulators.group.checkers import Fact, HistoryChecker, LockChecker, require
from simulators.group.disk import Directory, Interrupted
from simulators.group.trace import describe
from simulators.world import World

_ROUNDING_S = 1e-7


class Port(Protocol):
    """A process's driver, as in the contract, with times on the world's clock.

    It does all its own work inside `Process.call`, and so stops with its process. It hands events to
    `Process.deliver`, never from inside one of these methods.
    """

    @property
    def lease_s(self) -> float: ...

    @property
    def timeout_s(self) -> float: ...

    def lease_until(self) -> float: ...

    def confirmed_at(self) -> float: ...

    def set_zones(self, zones: Mapping[Incarnation, str]) -> None: ...

    def join(self, incarnation: Incarnation) -> None: ...

    def leave(self, done: Callable[[], None]) -> None: ...

    def send(self, payload: bytes) -> None: ...

    def expel(self, member: Incarnation) -> None: ...

    def set_standing(self, admitted: frozenset[Incarnation], running: bool) -> None: ...

    def remember(self, hint: bytes) -> None: ...

    def recall(self) -> bytes: ...

    def give_up(self) -> None: ...

    def process_changed(self) -> None:
        """The process has been paused, has resumed, or is no longer alive."""


class Network(Protocol):
    def attach(self, process: Process) -> Port: ...

    def partition(self, sides: Mapping[Machine, int]) -> None:
        """Only machines on the same side reach each other. Those not named are on side 0."""

    def misbehave(self) -> None:
        """Any fault of this network's own."""

    def calm(self) -> None:
        """Ends all faults."""


class Site:
    """All that one schedule plays on."""

    def __init__(self, world: World, network: Network) -> None:
        self.world, self.network = world, network
        self.machines: list[Machine] = []
        self.history = HistoryChecker()
        self.locks = LockChecker()
        self.formatted = False
        self.rivals_possible = False
        """Whether an operator has formatted or forced a start while another side may have been running."""
        self.disk_latency_s = 0.002
        self.cut_paths: set[tuple[Machine, Machine]] = set()
        """From a machine, to one whose storage port it cannot reach."""
        self.fuse = math.inf
        """How many more effects any node carries out before `on_fuse` is called with its process."""
        self.on_fuse: Callable[[Process], None] = Process.crash

    def add_machine(self, timeout_s: float = 1.0) -> Machine:
        self.machines.append(machine := Machine(self, len(self.machines), timeout_s))
        return machine

    @property
    def processes(self) -> list[Process]:
        return [machine.process for machine in self.machines if machine.process]


class Machine:
    def __init__(self, site: Site, number: int, timeout_s: float) -> None:
        self.site, self.number, self.timeout_s = site, number, timeout_s
        self.name, self.zone = f"n{number}", ""
        self.adaptive = False
        """Whether its timeout is the driver's default, and not one that was given."""
        self.process: Process | None = None
        self.refused = False
        self.wall_clock_offset_s = 1.8e9
        self.disk_hangs_until = 0.0
        self.is_slow = False
        self.wipe()

    def sync_delay_s(self) -> float:
        return self.site.world.random.uniform(1, 4) if self.is_slow else 0.0

    def wipe(self) -> None:
        self.mount(Directory.blank(self.site.world.random))

    def mount(self, directory: Directory) -> None:
        assert not self.process
        self.directory, self.refused = directory, False
        self.site.history.directories[directory.node_id].append(directory)

    def start(self) -> None:
        if not self.process:
            self.site.world.note("%s starts", self.name)
            self.refused = False
            try:
                self.process = process = Process(self)
            except OSError as error:
                self.site.world.note("%s cannot open its log: %s", self.name, error.strerror)
                return
            except Damaged as damage:
                require(self.directory.uncut, "a log that nobody harmed does not open: %s", damage)
                self.site.world.note("the operator wipes %s: %s", self.name, damage)
                self.wipe()
                return
            process.step(process.enter)

    def lose_power(self) -> None:
        if self.process:
            self.process.crash()
        for file in self.directory.files:
            file.lose_power()


class Process:
    def __init__(self, machine: Machine) -> None:
        self.machine, self.site, self.world = machine, machine.site, machine.site.world
        self.name, self.timeout_s, self.directory = machine.name, machine.timeout_s, machine.directory
        self.alive, self.paused = True, False
        self.sessions: dict[int, Callable[[SessionReply], None]] = {}
        self.clock_offset_s = self.world.random.random() * 1e4
        """No two processes share a monotonic clock."""
        self._deferred: list[tuple[Callable[..., object], tuple[Any, ...]]] = []
        self._alarm = math.inf
        self._storing: LogWrite | None = None
        self._incarnation = b""
        self._notes_in_term = 0
        self.log = EpochLog(self.directory.file, self.name, self.directory.tail_file)
        self.log.make_durable()
        self.site.history.reopened(self.name, self.directory, self.log.served_term)
        member = Member(self.directory.node_id, self.name, machine.zone, 1.0, f"{self.name}:7000", "")
        chance = self.world.random
        patience_s = max(self.timeout_s, DEFAULT_PATIENCE_S) if machine.adaptive else self.timeout_s
        self.node = Node(
            Context(
                member,
                self.log,
                patience_s,
                chance.randbytes,
                self._time_ms,
                self._lock_lease_s,
                lambda: self.port.timeout_s,
            )
        )
        self.port: Port = self.site.network.attach(self)
        self.node.context.recall = self.port.recall

    @property
    def status(self) -> Status:
        return status_of(self.node, leased=self.port.lease_until() > self.world.now)

    def enter(self, now: float) -> None:
        self.node.enter(now, f"{self.name}:7100", StorageKind.REPORTING)

    def call(self, action: Callable[..., object], *arguments: Any) -> None:
        """Runs the action in this process: now, when it resumes, or never."""
        if self.paused:
            self._deferred.append((action, arguments))
        elif self.alive:
            action(*arguments)

    def step(self, call: Callable[..., object] | None = None, *arguments: Any) -> None:
        """Gives the node the time and an input, and carries out its effects."""
        node, site, now = self.node, self.site, self.world.now + self.clock_offset_s
        if call:
            call(now, *arguments)
        node.tick(now)
        for effect in node.take_effects():
            site.fuse -= 1
            if site.fuse < 0:
                site.fuse = math.inf
                site.on_fuse(self)
            self.call(self._perform, effect)
        due = node.wake_at() - self.clock_offset_s + _ROUNDING_S
        if due < self._alarm:
            self._alarm = due
            self.world.at(due, self.call, self._on_timer, due)

    def deliver(self, events: Sequence[Event]) -> None:
        if self.world.tracing:
            for line in describe(self._incarnation, events):
                self.world.note("%s %s", self.name, line)
        self.step(self.node.deliver, events)

    def pause(self) -> None:
        self.paused = True
        self.port.process_changed()

    def resume(self) -> None:
        if not self.paused:
            return
        self.world.note("%s resumes", self.name)
        self.paused = False
        self.port.process_changed()
        deferred, self._deferred = self._deferred, []
        for action, arguments in deferred:
            self.call(action, *arguments)

    def crash(self) -> None:
        """What the process had written stays in the machine's cache."""
        if not self.alive:
            return
        if self._storing:
            for file in self.directory.files:
                file.calls_left = self.world.random.randrange(5)
            with suppress(Interrupted, OSError):
                self.log.store(self._storing)
            for file in self.directory.files:
                file.calls_left = math.inf
        self.alive, self.paused, self.machine.process = False, False, None
        self.port.process_changed()

    def _lock_lease_s(self) -> float:
        return lock_lease_s(self.port.timeout_s) if self.machine.adaptive else self.port.lease_s

    def _time_ms(self) -> int:
        return int((self.world.now + self.machine.wall_clock_offset_s) * 1000)

    def _on_timer(self, due: float) -> None:
        if due == self._alarm:
            self._alarm = math.inf
            self.step()

    def _perform(self, effect: effects.Effect) -> None:
        match effect:
            case effects.Send():
                self.port.send(effect.payload)
            case effects.WriteLog():
                self._begin_store(effect.write)
            case effects.ProbeDisk():
                done = max(self.world.now + self.machine.sync_delay_s(), self.machine.disk_hangs_until)
                self.world.at(done + self.site.disk_latency_s, self.call, self.step, self.node.probed)
            case effects.DialStorage():
                closed = {to.directory.node_id for by, to in self.site.cut_paths if by is self.machine}
                unreached = [node for node in effect.addresses if node in closed]
                self.world.after(0.01, self.call, self.step, self.node.dialled, effect.check, unreached)
            case effects.SetStanding():
                self.port.set_zones(effect.zones)
                self.port.set_standing(effect.admitted, effect.running)
            case effects.Remember():
                self.port.remember(effect.hint)
            case effects.Serve():
                history = self.site.history
                self.world.note("%s SERVES %s", self.name, history.facts[effect.entry.raw])
                history.serving(self.name, self.directory, effect.entry.raw)
                self._notes_in_term = 0
                if effect.entry.record.draining:
                    self._recover(effect.entry.record, history.facts[effect.entry.raw])
            case effects.Join():
                self._incarnation = effect.incarnation
                self.world.note("%s joins as %s", self.name, effect.incarnation[:2].hex())
                self.port.join(effect.incarnation)
            case effects.Leave():
                self.port.leave(lambda: self.step(self.node.left))
            case effects.Expel():
                self.port.expel(effect.member)
            case effects.Deliver():
                for payload in effect.payloads:
                    self._notes_in_term += 1
                    self.site.history.note(self.name, self.directory, self._notes_in_term, payload)
            case SessionReply():
                self.sessions[effect.session](effect)
            case effects.LogWarning():
                self.world.note("%s says: %s", self.name, effect.text)
            case effects.Exit():
                self._exit(effect.refusal)

    def _recover(self, record: Record, fact: Fact) -> None:
        """Plays the storage node, whose reports matter here only to a drain."""

        def report(state: DataState) -> None:
            if self.log.served_term == record.term:
                self.world.note("%s is %s in term %d", self.name, state.name, record.term)
                if state is DataState.RECOVERED:
                    fact.recovered.add(self.directory.node_id)
                self.step(self.node.report_data, DataReport(record.forced_starts, record.term, state))

        chance = self.world.random
        self.world.after(0.001, self.call, report, DataState.RECOVERING)
        self.world.after(
            0.002 + chance.random() * chance.choice((0.01, 1)), self.call, report, DataState.RECOVERED
        )

    def _exit(self, refusal: str | None) -> None:
        self.world.note("%s exits: %s", self.name, refusal or "done")
        history = self.site.history
        copied = len(history.directories[self.directory.node_id]) > 1
        explained = copied or history.impersonated or history.branches > 1 or self.site.rivals_possible
        require(not refusal or explained, "a sound node is refused: %s", refusal)
        self.machine.refused = bool(refusal)
        self.crash()

    def _begin_store(self, write: LogWrite) -> None:
        require(not self._storing, "%s has two writes out at once", self.name)
        self._storing, history = write, self.site.history
        for entry in write.entries:
            history.learn(entry.raw)
        if write.entries:
            history.storing(self.directory, self._incarnation, write.entries[-1].raw)
        latency_s = self.world.random.random() * self.site.disk_latency_s + self.machine.sync_delay_s()
        self.world.after(latency_s, self.call, self._store)

    def _store(self) -> None:
        if self.machine.disk_hangs_until > self.world.now:
            self.world.at(self.machine.disk_hangs_until, self.call, self._store)
            return
        write, self._storing = self._storing, None
        assert write
        try:
            self.log.commit(self.log.store(write))
        except OSError as error:
            self.step(self.node.withdraw, f"its disk failed: {error.strerror}")
            self.crash()
            return
        self.world.note(
            "%s has synced up to term %d, served %d", self.name, self.log.last_term, write.served_term
        )
        self.step(self.node.stored)
