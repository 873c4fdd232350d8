"""A simulated store directory: the shipped replica and index, on a database in memory that can fail."""

import errno
import functools
import sqlite3
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any

from sheepgroup.rpc.group_pb2 import SPACE_ENOUGH, SPACE_FULL
from sheepgroup.store.core import doubts
from sheepgroup.store.core.data_report import DiskStatus
from sheepgroup.store.index import Index, Superblock
from sheepgroup.store.messages import Failure, Message, Refusal, Request
from sheepgroup.store.replica import Replica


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
        Index(database)
        return database.serialize()


class Disk:
    """Stands in for the store's `Disk` and its `CopyMarker`."""

    def __init__(self, shards: int, handled: Callable[[Request[Any], Message], None]) -> None:
        self.space = Space()
        self.term_file_fence = 0
        """The fence in store.term."""
        self.term_file_missing: tuple[int, ...] = ()
        """The fences in store.term after which the store went missing."""
        self.copied = False
        """Whether the files were copied since the copy marker was made."""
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
        self.index = Index(self.database)
        self.replica = Replica(self.index, self.space, self._shards)

    def open(self) -> None:
        self.write_again()
        self.index.rollback()
        if (
            self.index.superblock.fence < self.term_file_fence
            and self.term_file_fence not in self.term_file_missing
        ):
            self.term_file_missing = (*self.term_file_missing[-3:], self.term_file_fence)
        self.replica = Replica(self.index, self.space, self._shards)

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
        self.index.commit()
        if before and self.database.total_changes > changes:
            self.fails_next_sync, self._durable = False, before
            raise SyncFailed(errno.EIO, "The sync failed.")
        return result

    def marked_fence(self) -> int:
        return self.term_file_fence

    def store_missing_at(self) -> tuple[int, ...]:
        return self.term_file_missing

    def save_superblock(self, superblock: Superblock) -> None:
        self.index.superblock = superblock
        self.change(self.index.save_superblock)

    def enter(self, fence: int, term: int, lost_term: int) -> None:
        self.change(lambda: self.replica.enter(fence, term, lost_term))
        self.term_file_fence = fence

    def give_up(self, term: int) -> None:
        superblock = doubts.given_up(self.index.superblock, term)
        if any(summary.rows for summary in self.index.summaries.values()):
            self.load()
        self.save_superblock(superblock)

    def handle(self, requests: Sequence[Request[Any]]) -> list[Message]:
        answers = self.change(lambda: [self.replica.handle(request) for request in requests])
        for request, answer in zip(requests, answers, strict=True):
            self._handled(request, answer)
        return answers

    def status(self) -> DiskStatus:
        return DiskStatus(self.index.total.missing, SPACE_FULL if self.space.full else SPACE_ENOUGH, 0)

    def is_original(self) -> bool:
        return not self.copied

    def renew(self) -> None:
        self.copied = False
