"""A simulated store directory: the shipped replica and shelf, on a database in memory that can fail."""

import errno
import functools
import sqlite3
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any

from sheepgroup.rpc.group_pb2 import SPACE_ENOUGH, SPACE_FULL
from sheepgroup.store.core import vouching
from sheepgroup.store.core.data_report import DiskStatus
from sheepgroup.store.messages import Failure, Message, Refusal, Request
from sheepgroup.store.replica import Replica
from sheepgroup.store.shelf import Label, Shelf


class SyncFailed(OSError):
    pass


class Space:
    full = False

    def fits(self, size: int) -> bool:
        return not self.full

    take = fits

    def refuse(self) -> Refusal:
        return Refusal(Failure.FULL, "The disk is full.")


@functools.cache
def _empty_database() -> bytes:
    with closing(sqlite3.connect(":memory:")) as database:
        Shelf(database)
        return database.serialize()


class Disk:
    """Stands in for the store's `Disk` and its `Anchor`."""

    def __init__(self, shards: int, handled: Callable[[Request[Any], Message], None]) -> None:
        self.space = Space()
        self.marker = 0
        """The fence in store.term."""
        self.missing: tuple[int, ...] = ()
        """The fences in store.term after which the store went missing."""
        self.copied = False
        """Whether the files were copied since the anchor was made."""
        self.fails_next_sync = False
        self._durable: bytes | None = None
        """After a failed sync, the database as the disk has it. A log is read only up to its first hole, so
        no later commit lasts either, until the failed one is written again."""
        self._shards, self._handled = shards, handled
        self.database = sqlite3.connect(":memory:")
        """As the page cache has it."""
        self.load()

    def load(self, contents: bytes = b"") -> None:
        self._durable, self.copied = None, self.copied or not contents
        self.database.deserialize(contents or _empty_database())
        self.shelf = Shelf(self.database)
        self.replica = Replica(self.shelf, self.space, self._shards)

    def open(self) -> None:
        self.write_again()
        self.shelf.rollback()
        if self.shelf.label.fence < self.marker and self.marker not in self.missing:
            self.missing = (*self.missing[-3:], self.marker)
        self.replica = Replica(self.shelf, self.space, self._shards)

    def write_again(self) -> None:
        """What the real store does to its files as it opens them, since it cannot know of a failed sync."""
        self._durable = None

    def contents(self, *, below_the_cache: bool) -> bytes:
        return (below_the_cache and self._durable) or self.database.serialize()

    def lose_cache(self) -> None:
        if self._durable:
            self.load(self._durable)

    def change[T](self, work: Callable[[], T]) -> T:
        before = self.contents(below_the_cache=True) if self.fails_next_sync else None
        changes = self.database.total_changes
        result = work()
        self.shelf.commit()
        if before and self.database.total_changes > changes:
            self.fails_next_sync, self._durable = False, before
            raise SyncFailed(errno.EIO, "The sync failed.")
        return result

    def marked_fence(self) -> int:
        return self.marker

    def missing_fences(self) -> tuple[int, ...]:
        return self.missing

    def relabel(self, label: Label) -> None:
        self.shelf.label = label
        self.change(self.shelf.save_label)

    def enter(self, fence: int, term: int, lost_term: int) -> None:
        self.change(lambda: self.replica.enter(fence, term, lost_term))
        self.marker = fence

    def give_up(self, term: int) -> None:
        label = vouching.given_up(self.shelf.label, term)
        if any(tally.rows for tally in self.shelf.tallies.values()):
            self.load()
        self.relabel(label)

    def handle(self, requests: Sequence[Request[Any]]) -> list[Message]:
        answers = self.change(lambda: [self.replica.handle(request) for request in requests])
        for request, answer in zip(requests, answers, strict=True):
            self._handled(request, answer)
        return answers

    def status(self) -> DiskStatus:
        return DiskStatus(self.shelf.total.hollow, SPACE_FULL if self.space.full else SPACE_ENOUGH, 0)

    def holds(self) -> bool:
        return not self.copied

    def renew(self) -> None:
        self.copied = False
