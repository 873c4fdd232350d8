"""A storage node without its I/O: it starts, follows the epochs, syncs before it answers, and stops.

The asyncio shell and the simulator both run this, each with its own disk, network and clock.
"""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from random import Random
from typing import Any, Protocol

from msgspec.structs import replace

from sheepgroup.errors import WrongState
from sheepgroup.rpc import group_pb2 as group
from sheepgroup.store.core import doubts
from sheepgroup.store.core.data_report import DiskStatus, keep_reporting
from sheepgroup.store.core.peering import Term
from sheepgroup.store.core.pings import Pings
from sheepgroup.store.core.router import Call, Router
from sheepgroup.store.index import Index, Superblock
from sheepgroup.store.messages import COUNT_BITS, Message, PeerInfo, Request, make_fence, term_in
from sheepgroup.store.options import StoreOptions
from sheepgroup.store.placement import Layout, StorageMember, storage_members_of
from sheepgroup.store.replica import Replica
from sheepgroup.store_protocol import SHARDS


class Storage(Protocol):
    """What the core needs of `Disk`. What a method changes is synced when it returns."""

    index: Index
    replica: Replica

    def marked_fence(self) -> int: ...
    def store_missing_at(self) -> tuple[int, ...]: ...
    def change[T](self, work: Callable[[], T]) -> T: ...
    def save_superblock(self, superblock: Superblock) -> None: ...
    def enter(self, fence: int, term: int, lost_term: int) -> None: ...
    def give_up(self, term: int) -> None: ...
    def handle(self, requests: Sequence[Request[Any]]) -> list[Message]: ...
    def status(self) -> DiskStatus: ...


class CopyDetector(Protocol):
    """What the core needs of `CopyMarker`."""

    def is_original(self) -> bool: ...
    def renew(self) -> None: ...


class Shell(Protocol):
    """Carries out the core's effects. It calls `run_once` after it has given the router anything."""

    def now(self) -> float:
        """For timers. It never jumps."""

    def date(self) -> float:
        """Seconds since 1970, for what is stored. It jumps when the machine's clock is set."""

    def send(self, fence: int, calls: list[tuple[str, Call]]) -> None: ...

    def start_job(self, call: Call) -> None: ...

    def sync_soon(self) -> None:
        """Calls `sync` once what was sent is on its way, so that all replicas sync at the same time."""

    def wake_at(self, time: float) -> None:
        """Calls `woken` then. The time replaces any that was given before."""

    def entered(self, epoch: group.Epoch, term: Term) -> None: ...

    def report_data(self, report: group.DataReport) -> None: ...

    def disk_changed(self, damaged_keys: list[str]) -> None: ...

    def failed(self, error: BaseException) -> None: ...


class NodeCore:
    def __init__(
        self,
        shell: Shell,
        disk: Storage,
        copy_marker: CopyDetector,
        options: StoreOptions,
        random: Random,
        shards: int = SHARDS,
    ) -> None:
        self.router = Router("", options)
        self.state = group.State(reason="The storage node is starting.")
        self.serving = False
        self._shell, self._disk, self._copy_marker = shell, disk, copy_marker
        self._random, self._shards = random, shards
        self._epoch = group.Epoch()
        self._silent: frozenset[str] = frozenset()
        self._wake_at: float | None = None
        self._syncing = self._ended = self._lacks_bytes = False
        self._served_at_start = 0
        self._member_since = 0
        """The last term that it entered, or else the first of this membership; 0 if it is no member."""
        self._may_be_dropped = False
        """It has lost touch with the group, and has not yet learnt whether it is still a member."""

    def start(self, node_id: str, served_term: int) -> int:
        """Call before the node can become a member. Returns the term from which to give it the epochs."""
        disk, old = self._disk, self._disk.index.superblock
        self.router.node, self._served_at_start = node_id, served_term
        copied = not self._copy_marker.is_original()
        if copied and not old.stopped_cleanly:
            # The files may be copies from different moments, so the summaries may count rows that are gone.
            disk.change(disk.index.recount)
        disk.save_superblock(
            doubts.at_start(old, node_id, served_term, disk.marked_fence(), disk.store_missing_at(), copied)
        )
        # A new marker hides that the files were copied, so it comes after the superblock has recorded that.
        self._copy_marker.renew()
        return doubts.first_term_to_read(old, served_term)

    def stop(self) -> None:
        """Unless the node has failed, marks the store as holding all that it ever acknowledged."""
        self._guarded(self._mark_clean_stop)
        self._ended, self.serving = True, False

    def _mark_clean_stop(self) -> None:
        self._copy_marker.renew()
        if self._member_since and self._may_be_dropped:
            self._doubt_membership()
        self._disk.save_superblock(replace(self._disk.index.superblock, stopped_cleanly=True))

    def _doubt_membership(self) -> None:
        """Doubts the terms of a membership that ended while this process ran.

        A virtual machine that goes back to a snapshot with its memory does not restart. Being dropped from
        the group is the only sign of it.
        """
        self._disk.save_superblock(doubts.interrupted(self._disk.index.superblock, self._member_since))
        self._member_since = 0

    def fail(self, error: BaseException) -> None:
        """Nothing more is answered or committed after this: the database may hold half a change."""
        self._ended, self.serving = True, False
        self._shell.failed(error)

    def _guarded[*A](self, step: Callable[[*A], None], *arguments: *A) -> None:
        if not self._ended:
            try:
                step(*arguments)
            except Exception as error:
                self.fail(error)

    def on_epoch(self, epoch: group.Epoch) -> None:
        self._epoch = epoch
        for change in epoch.changes:
            self._silent = (
                self._silent | {change.id} if change.kind == "silent" else self._silent - {change.id}
            )
        self._guarded(self._follow_membership, epoch)
        self._guarded(self._give_up_if_removed, epoch)

    def _follow_membership(self, epoch: group.Epoch) -> None:
        if not self._is_new(epoch):
            return
        member = self._is_member(epoch)
        rejoined = any(each.id == self.router.node and each.kind == "rejoined" for each in epoch.changes)
        if self._member_since and (rejoined or not member or epoch.start != group.START_NONE):
            self._doubt_membership()
        if member:
            self._member_since = self._member_since or epoch.term

    def _is_new(self, epoch: group.Epoch) -> bool:
        return make_fence(epoch.forced_starts, epoch.term) > self._disk.index.superblock.fence

    def _is_member(self, epoch: group.Epoch) -> bool:
        return any(node.id == self.router.node for node in epoch.members)

    def _give_up_if_removed(self, epoch: group.Epoch) -> None:
        if doubts.must_give_up(self._disk.index.superblock, epoch.term, _removed(epoch)):
            self.router.close()
            self._sync()
            self._disk.give_up(epoch.term)
            self._copy_marker.renew()

    def on_state(self, state: group.State) -> None:
        self.state = state
        if state.status == group.STATUS_RUNNING:
            self._may_be_dropped = False
        elif state.status not in (group.STATUS_CHANGING, group.STATUS_SHUTDOWN):
            self._may_be_dropped = True
        self._guarded(self._enter_if_running, self._epoch)

    def _enter_if_running(self, epoch: group.Epoch) -> None:
        running = self.state.status == group.STATUS_RUNNING
        fence = make_fence(epoch.forced_starts, epoch.term)
        # Never enter a term twice: an earlier process may have used its stamps. The group starts a new one.
        if running and self._is_new(epoch) and self._is_member(epoch):
            self._disk.enter(fence, epoch.term, self.state.lost_term)
            self._member_since = epoch.term
            (term,) = TermReader(self._shards).read([epoch])
            term = dataclasses.replace(term, silent=self._silent)
            # A restored cluster repeats its terms, so a random first count keeps versions unique.
            self.router.enter(term, self._shell.now(), self._random.getrandbits(COUNT_BITS - 1))
            self._shell.entered(epoch, term)
            self._start_reporting()
            self._run_once()
        elif running and fence != self.router.fence and self._is_member(epoch):
            self._check_log_is_complete(epoch)
        self.serving = running and fence == self.router.fence

    def _check_log_is_complete(self, epoch: group.Epoch) -> None:
        """Call for a term that the store has seen. If it began after this process, the log repeats it."""
        if epoch.term > self._served_at_start:
            last = term_in(self._disk.index.superblock.fence)
            raise WrongState(
                f"its store took part in term {last}, but its group has now begun term {epoch.term}, so the "
                "epoch log has lost records; compare the nodes' logs with `sheepgroup epoch verify`"
            )

    def _start_reporting(self) -> None:
        assert self.router.term_state
        primary = self.router.term_state.primary
        pings = Pings(primary)
        primary.tasks.spawn(pings.run())
        primary.tasks.spawn(keep_reporting(primary, pings, self._disk.status, self._shell.report_data))

    def preview(self, term: int) -> PeerInfo:
        """The answer to `Preview`. A forced start ends any membership, which is then doubted."""
        superblock = self._disk.index.superblock
        if self._member_since:
            superblock = doubts.interrupted(superblock, self._member_since)
        return self._disk.replica.preview(term, superblock, self.state.lost_term)

    def run_once(self) -> None:
        """Runs the router, and hands what it wants done to the shell."""
        self._guarded(self._run_once)

    def _run_once(self) -> None:
        router, shell = self.router, self._shell
        wake_at = router.run(shell.now(), shell.date())
        if router.sends:
            sends, router.sends = router.sends, []
            shell.send(router.fence, sends)
        while router.jobs:
            shell.start_job(router.jobs.pop())
        if router.disk and not self._syncing:
            self._syncing = True
            shell.sync_soon()
        if wake_at is not None and (self._wake_at is None or wake_at < self._wake_at):
            self._wake_at = wake_at
            shell.wake_at(wake_at)

    def woken(self) -> None:
        self._wake_at = None
        self.run_once()

    def sync(self) -> None:
        self._guarded(self._sync)

    def _sync(self) -> None:
        """Handles all the requests that arrived during the last sync in one commit."""
        calls, self.router.disk, self._syncing = self.router.disk, [], False
        for call, answer in zip(calls, self._disk.handle([call.request for call in calls]), strict=True):
            call.respond(answer)
        self.after_disk_work()

    def after_disk_work(self) -> None:
        """Tells the primaries of each copy that the work has found damaged, or good after all."""
        replica = self._disk.replica
        damaged, replica.damaged = replica.damaged, []
        restored, replica.restored = replica.restored, []
        for shard in (*(shard for shard, _ in damaged), *restored):
            self.router.report_damage(shard)
        lacked_bytes, self._lacks_bytes = self._lacks_bytes, bool(self._disk.index.total.missing)
        if self.router.term_state and lacked_bytes != self._lacks_bytes:
            self.router.term_state.primary.note_change()
        self._shell.disk_changed([key for _, key in damaged])
        self.run_once()


class TermReader:
    """Turns epochs into terms. Those with the same members share a layout, which is costly to make."""

    def __init__(self, shards: int = SHARDS) -> None:
        self._shards = shards
        self._shared: dict[tuple[StorageMember, ...], tuple[Layout, dict[str, str]]] = {}

    def read(self, epochs: Iterable[group.Epoch]) -> list[Term]:
        return [self._term(epoch) for epoch in epochs]

    def _term(self, epoch: group.Epoch) -> Term:
        if (storage_members := storage_members_of(epoch)) not in self._shared:
            names = {node.id: node.name for node in epoch.members}
            self._shared[storage_members] = Layout(storage_members, epoch.copies, self._shards), names
        layout, names = self._shared[storage_members]
        forced = epoch.start == group.START_FORCED
        return Term(epoch.term, epoch.forced_starts, layout, names, _removed(epoch), epoch.time_ms, forced)


def _removed(epoch: group.Epoch) -> tuple[str, ...]:
    return tuple(change.id for change in epoch.changes if change.kind == "removed")
