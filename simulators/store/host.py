"""A simulated storage node: the shipped router, replica and shelf, on a database in memory."""

import sqlite3
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sheepgroup.store.core import vouching
from sheepgroup.store.core.peering import ReadTerms, Term
from sheepgroup.store.core.router import Call, Router
from sheepgroup.store.core.tasks import Respond
from sheepgroup.store.messages import Discard, Done, Failure, Pull, Refusal, Request, Save
from sheepgroup.store.options import StoreOptions
from sheepgroup.store.replica import Replica
from sheepgroup.store.shelf import Label, Shelf
from simulators.world import World

BROKEN = Refusal(Failure.RETRY, "The connection broke.")


@dataclass
class Site:
    """What the hosts share."""

    world: World
    options: StoreOptions
    shards: int
    log: list[Term] = field(default_factory=list)
    hosts: dict[str, Host] = field(default_factory=dict)
    trouble: float = 0.0
    """The chance that a message is lost or late."""
    cut_off: set[str] = field(default_factory=set)
    last_to_save: Host | None = None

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
                target.owed.pop(answer, None)
                respond(result)

        def arrive() -> None:
            # What a node had yet to send is mostly lost with it.
            if source and (source.life != life or severed()) and world.random.random() < 0.8:
                return answer(BROKEN)
            return deliver(lambda result: world.after(self.delay(), answer, result))

        def severed() -> bool:
            return bool(source) and (sender in self.cut_off) != (target.id in self.cut_off)

        source = self.hosts.get(sender)
        cut, life = severed(), source.life if source else 0
        if cut or not target.up or world.random.random() < self.trouble:
            world.after(self.delay(), answer, BROKEN)
            if cut or world.random.random() < 0.5:
                return
        target.owed[answer] = None
        world.after(self.delay(), target.guard(arrive))


class Space:
    refusal = Refusal(Failure.FULL, "The disk is full.")
    full = False

    def fits(self, size: int) -> bool:
        return not self.full

    take = fits


class Backup(NamedTuple):
    store: bytes
    marked_fence: int
    served_term: int
    lost_term: int
    copied: bool


class Host:
    def __init__(self, site: Site, node_id: str) -> None:
        self.site, self.id = site, node_id
        self.space = Space()
        self.up = False
        self.paused_until = 0.0
        self.owed: dict[Respond, None] = {}
        self.router = Router(node_id, site.options)
        self.life = 0
        self._syncing = False
        self._wake_at: float | None = None
        self.zone, self.weight = "", 1.0
        self.served_term = self.lost_term = 0
        """As in the daemon's epoch log."""
        self.marked_fence = 0
        self.copied = False
        """Whether the store's files were copied since it last ran."""
        self._unread_term = 0
        self.database = sqlite3.connect(":memory:")
        self.replace_store()

    def replace_store(self, contents: bytes = b"") -> None:
        self.database.close()
        self.database = sqlite3.connect(":memory:")
        if contents:
            self.database.deserialize(contents)
        self.shelf = Shelf(self.database)
        self.replica = Replica(self.shelf, self.space, self.site.shards)

    def back_up(self) -> Backup:
        return Backup(
            self.database.serialize(), self.marked_fence, self.served_term, self.lost_term, self.copied
        )

    def restore(self, backup: Backup, *, store_only: bool) -> None:
        self.replace_store(backup.store)
        if not store_only:
            _, self.marked_fence, self.served_term, self.lost_term, self.copied = backup

    def _relabel(self, label: Label) -> None:
        self.shelf.label = label
        self.shelf.save_label()
        self.shelf.commit()

    def _start(self) -> None:
        self.up, self._syncing, self._wake_at = True, False, None
        self.router = Router(self.id, self.site.options)
        self.replica = Replica(self.shelf, self.space, self.site.shards)
        label, served_term = self.shelf.label, self.served_term
        self._unread_term = vouching.first_term_to_read(label, served_term) or max(served_term, 1)
        self._relabel(vouching.at_start(label, self.id, served_term, self.marked_fence, self.copied))
        self.copied = False

    def admit(self, term: Term) -> None:
        """The daemon catches up with the log, and its store hears of that later."""
        if not self.up:
            self._start()
        for missed in self.site.log[self.served_term : term.number - 1]:
            if self.id in missed.layout.present:
                self.lost_term = missed.number
        self.served_term = term.number
        self.site.world.after(self.site.delay(), self.guard(self._read_log), term)

    def _read_log(self, term: Term) -> None:
        while self._unread_term <= term.number:
            read = self.site.log[self._unread_term - 1]
            self._unread_term += 1
            if vouching.must_give_up(self.shelf.label, read.number, read.removed):
                self._give_up(read)
                self.site.world.after(self.site.delay(), self.guard(self._read_log), term)
                return
        if term.fence > self.shelf.label.fence and term.number == self._unread_term - 1:
            self._enter(term)

    def _give_up(self, term: Term) -> None:
        self.site.world.note("%s gives up its data", self.id)
        self.router.close()
        self._sync()
        label = vouching.given_up(self.shelf.label, term.number)
        self.replace_store()
        self._relabel(label)

    def crash(self) -> None:
        if not self.up:
            return
        self.site.world.note("%s crashes", self.id)
        self.up, self.paused_until = False, 0
        self.life += 1
        self.shelf.rollback()
        for answer in list(self.owed):
            answer(BROKEN)
        self.router.close()

    def guard(self, action: Callable[..., object]) -> Callable[..., None]:
        """The action, for this life of the process only, and not while it is paused."""
        life, world = self.life, self.site.world

        def guarded(*arguments: Any) -> None:
            if life != self.life or not self.up:
                return
            if world.now < self.paused_until:
                world.at(self.paused_until + world.random.random() / 100, guarded, *arguments)
                return
            action(*arguments)
            self._turn()

        return guarded

    def _enter(self, term: Term) -> None:
        self.site.world.note("%s enters term %d", self.id, term.number)
        self.replica.enter(term.fence, term.number, self.lost_term)
        self.shelf.commit()
        self.marked_fence = term.fence
        self.router.enter(term, self.site.world.now)
        assert self.router.duties
        # Small enough for a short schedule to run into them.
        self.router.duties.writes.remembered_writes = 3
        self.router.duties.recovery.page_rows = 2

    def _turn(self) -> None:
        router, world = self.router, self.site.world
        wake_at = router.run(world.now)
        sends, router.sends = router.sends, []
        for node, (request, respond) in sends:
            self._send(self.site.hosts[node], router.fence, request, respond)
        while router.chores:
            world.after(self.site.delay(), self.guard(self._do_chore), router.chores.pop())
        if router.disk and not self._syncing:
            self._syncing = True
            world.after(self.site.delay() / 4, self.guard(self._sync))
        if wake_at is not None and (self._wake_at is None or wake_at < self._wake_at):
            self._wake_at = wake_at
            world.at(wake_at, self.guard(self._woken))

    def _woken(self) -> None:
        self._wake_at = None

    def _send(self, target: Host, fence: int, request: Request[Any], respond: Respond) -> None:
        self.site.call(
            self.id, target, lambda back: target.router.receive(fence, request, back), self.guard(respond)
        )

    def _sync(self) -> None:
        calls, self.router.disk, self._syncing = self.router.disk, [], False
        answers = [self.replica.handle(call.request) for call in calls]
        self.shelf.commit()
        for call, answer in zip(calls, answers, strict=True):
            self.site.world.note("  %s: %s -> %s", self.id, call.request, answer)
            call.respond(answer)
            if isinstance(call.request, Save):
                self.site.last_to_save = self
        while self.replica.damaged:
            self.router.report_damage(self.replica.damaged.pop()[0])

    def _do_chore(self, call: Call) -> None:
        answer: object = Done()
        match call.request:
            case ReadTerms(first, last):
                answer = self.site.log[first - 1 : last]
            case Discard(file):
                self.replica.staged.pop(file, None)
            case Pull(file, size, checksum, holders) if not self.replica.has_file(file, size, checksum):
                hosts = (self.site.hosts[holder] for holder in holders)
                if self.space.full:
                    answer = self.space.refusal
                elif any(host.up and host.replica.has_file(file, size, checksum) for host in hosts):
                    self.replica.staged[file] = size, checksum
                else:
                    answer = Refusal(Failure.DAMAGED, "No node has the file.")
        call.respond(answer)
