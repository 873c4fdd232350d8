"""A simulated storage node: a shell around the shipped core, with a stand-in for its group daemon."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sheepgroup.rpc import group_pb2 as group
from sheepgroup.store.core.node import NodeCore, TermReader
from sheepgroup.store.core.peering import ReadTerms, Term
from sheepgroup.store.core.router import Call, Router
from sheepgroup.store.core.tasks import Respond
from sheepgroup.store.messages import Discard, Done, Failure, Message, Preview, Pull, Refusal, Request, Save
from sheepgroup.store.options import StoreOptions
from simulators.store.disk import Disk, SyncFailed
from simulators.store.monitor import Monitor
from simulators.world import World

BROKEN = Refusal(Failure.RETRY, "The connection broke.")


@dataclass
class Environment:
    """What the hosts share."""

    world: World
    options: StoreOptions
    shards: int
    log: list[Term] = field(default_factory=list)
    epochs: list[group.Epoch] = field(default_factory=list)
    """The same log, as the daemons give it to their storage nodes."""
    hosts: dict[str, Host] = field(default_factory=dict)
    trouble: float = 0.0
    """The chance that a message is lost or late."""
    cut_off: set[str] = field(default_factory=set)
    last_to_save: Host | None = None

    def __post_init__(self) -> None:
        self.monitor = Monitor(self.world)

    def delay(self) -> float:
        chance = self.world.random.random
        return chance() * (0.5 if chance() < self.trouble else 0.004)

    def call(self, sender: str, target: Host, deliver: Callable[[Respond], None], respond: Respond) -> None:
        """Answers once. A call that is reported broken may yet arrive, and calls overtake each other."""
        world, answered = self.world, False

        def answer(result: object) -> None:
            nonlocal answered
            if not answered:
                answered = True
                target.unanswered.pop(answer, None)
                respond(result)

        def arrive() -> None:
            # What a node had yet to send is mostly lost with it.
            if source and (source.generation != generation or severed()) and world.random.random() < 0.8:
                return answer(BROKEN)
            return deliver(lambda result: world.after(self.delay(), answer, result))

        def severed() -> bool:
            return bool(source) and (sender in self.cut_off) != (target.id in self.cut_off)

        source = self.hosts.get(sender)
        cut, generation = severed(), source.generation if source else 0
        if cut or not target.up or world.random.random() < self.trouble:
            world.after(self.delay(), answer, BROKEN)
            if cut or world.random.random() < 0.5:
                return
        target.unanswered[answer] = None
        world.after(self.delay(), target.guard(arrive))


class Backup(NamedTuple):
    store: bytes
    copied: bool
    term_file: tuple[int, tuple[int, ...]]
    stored_term: int
    served_term: int
    lost_term: int
    memory: tuple[NodeCore, int] | None
    """If the node was running: its core, and the next term that it would have read."""


class Host:
    def __init__(self, env: Environment, node_id: str) -> None:
        self.env, self.id, self._world = env, node_id, env.world
        self.disk = Disk(env.shards, self._handled)
        self.up = self.joined = False
        """`joined`: this process is a member of the group, or was one."""
        self.paused_until = 0.0
        self.unanswered: dict[Respond, None] = {}
        self.generation = 0
        self.zone, self.weight = "", 1.0
        self.stored_term = self.served_term = self.lost_term = 0
        """As in the daemon's epoch log."""
        self._unread_term = self._timer = 0
        self._new_core()

    def _new_core(self) -> None:
        env = self.env
        self.core = NodeCore(self, self.disk, self.disk, env.options, env.world.random, env.shards)
        self.router = self.core.router

    def back_up(self, *, snapshot: bool = False) -> Backup:
        disk, terms = self.disk, (self.stored_term, self.served_term, self.lost_term)
        memory = (copy.copy(self.core), self._unread_term) if self.up and snapshot else None
        store = disk.contents(below_the_cache=snapshot)
        return Backup(store, disk.copied, (disk.term_file_fence, disk.term_file_missing), *terms, memory)

    def restore(self, backup: Backup, *, store_only: bool = False) -> None:
        self.disk.load(backup.store)
        self.disk.copied = backup.copied
        if not store_only:
            self.disk.term_file_fence, self.disk.term_file_missing = backup.term_file
            self.stored_term, self.served_term, self.lost_term = backup[3:6]

    def resume(self, memory: tuple[NodeCore, int]) -> None:
        """The process goes on from a snapshot, without a start. Its connections and requests are gone."""
        self.core, self._unread_term, self.up = copy.copy(memory[0]), memory[1], True
        self.router = self.core.router = Router(self.id, self.env.options)
        self.core.sync()
        self.core.woken()
        self.core.on_state(group.State(status=group.STATUS_ISOLATED))

    # The process.

    def start(self) -> None:
        self.up = True
        self.disk.open()
        self._new_core()
        try:
            self._unread_term = self.core.start(self.id, self.served_term) or max(self.served_term, 1)
        except SyncFailed as error:
            self.failed(error)

    def stop(self) -> None:
        if self.up:
            self.core.stop()
            self._end("stops")

    def crash(self) -> None:
        self._end("crashes")

    def _end(self, how: str) -> None:
        if not self.up:
            return
        self._world.note("%s %s", self.id, how)
        self.up, self.joined, self.paused_until = False, False, 0
        self.generation += 1
        for answer in list(self.unanswered):
            answer(BROKEN)
        self.router.close()

    def guard(self, action: Callable[..., object]) -> Callable[..., None]:
        """Wraps the action: it is dropped if this process has ended, and delayed while it is paused."""
        generation, world = self.generation, self._world

        def guarded(*arguments: Any) -> None:
            if generation != self.generation or not self.up:
                return
            if world.now < self.paused_until:
                world.at(self.paused_until + world.random.random() / 100, guarded, *arguments)
                return
            action(*arguments)
            self.core.run_once()

        return guarded

    # The daemon.

    def admit(self, term: Term) -> None:
        """The daemon stores the log up to this record, and serves it later."""
        if not self.up:
            self.start()
        for missed in self.env.log[self.stored_term : term.number - 1]:
            if self.id in missed.layout.present:
                self.lost_term = missed.number
        self.stored_term, self.joined = term.number, self.up
        self._world.after(self.env.delay(), self.guard(self._serve), term.number)

    def _serve(self, term: int) -> None:
        self.served_term = max(self.served_term, term)
        while self._unread_term <= term:
            epoch = self.env.epochs[self._unread_term - 1]
            self._unread_term += 1
            self.core.on_epoch(epoch)
            if self.env.log[epoch.term - 1].removed:
                # Requests may arrive between a removal and the next event.
                self._world.after(self.env.delay(), self.guard(self._serve), term)
                return
        if term == self._unread_term - 1:
            self.core.on_state(group.State(status=group.STATUS_RUNNING, term=term, lost_term=self.lost_term))

    # The core's effects.

    def now(self) -> float:
        return self._world.now

    def date(self) -> float:
        return self._world.now

    def send(self, fence: int, calls: list[tuple[str, Call]]) -> None:
        for node, (request, respond) in calls:
            self._send(self.env.hosts[node], fence, request, respond)

    def _send(self, target: Host, fence: int, request: Request[Any], respond: Respond) -> None:
        self.env.call(
            self.id, target, lambda back: target.router.receive(fence, request, back), self.guard(respond)
        )

    def start_job(self, call: Call) -> None:
        self._world.after(self.env.delay(), self.guard(self._do_job), call)

    def sync_soon(self) -> None:
        self._world.after(self.env.delay() / 4, self.guard(self.core.sync))

    def wake_at(self, time: float) -> None:
        self._timer += 1
        self._world.at(time, self.guard(self._wake), self._timer)

    def _wake(self, timer: int) -> None:
        if timer == self._timer:
            self.core.woken()

    def entered(self, epoch: group.Epoch, term: Term) -> None:
        self._world.note("%s enters term %d with %s", self.id, term.number, self.disk.index.superblock)
        assert self.router.term_state
        # Limits that are small enough for a short schedule to reach.
        self.router.term_state.writes.remembered_writes = 3
        self.router.term_state.recovery.page_rows = 2

    def report_data(self, report: group.DataReport) -> None:
        self.env.monitor.send(self.id, report, self.env.delay())

    def disk_changed(self, damaged_keys: list[str]) -> None:
        for key in damaged_keys:
            self._world.note("%s finds %r damaged", self.id, key)

    def failed(self, error: BaseException) -> None:
        if not isinstance(error, SyncFailed):
            raise error
        self._end("leaves after a failed sync")

    def _handled(self, request: Request[Any], answer: Message) -> None:
        self._world.note("  %s: %s -> %s", self.id, request, answer)
        if isinstance(request, Save):
            self.env.last_to_save = self

    def _do_job(self, call: Call) -> None:
        answer: object = Done()
        replica, space = self.disk.replica, self.disk.space
        match call.request:
            case ReadTerms(first, last):
                answer = TermReader(self.env.shards).read(self.env.epochs[first - 1 : last])
            case Preview(term):
                answer = self.core.preview(term)
            case Discard(file):
                replica.staged.pop(file, None)
            case Pull(file, size, checksum, holders) if not replica.has_file(file, size, checksum):
                hosts = (self.env.hosts[holder] for holder in holders)
                if space.full:
                    answer = space.refuse()
                elif any(host.up and host.disk.replica.has_file(file, size, checksum) for host in hosts):
                    replica.staged[file] = size, checksum
                else:
                    answer = Refusal(Failure.DAMAGED, "No node has the file.")
        call.respond(answer)
