"""The store's directory: its database, its free space, and the batches that share one sync."""

import errno
import logging
import os
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from sheepgroup.errors import Damaged, SheepgroupError, WrongState
from sheepgroup.folders import make_folder, sync_folder, write_again
from sheepgroup.rpc.group_pb2 import StorageReport
from sheepgroup.store.core import doubts
from sheepgroup.store.core.data_report import DiskStatus
from sheepgroup.store.files import Files, is_shortage
from sheepgroup.store.index import APPLICATION_ID, FORMAT, Index, Superblock
from sheepgroup.store.messages import Failure, Message, Refused, Request
from sheepgroup.store.options import StoreOptions
from sheepgroup.store.preallocation import SPARE_PAGES, WAL_BYTES, Preallocation
from sheepgroup.store.replica import Replica
from sheepgroup.store.space import BALLAST_BYTES, FreeSpace, is_full, unless_full
from sheepgroup.store.sync_times import SyncTimes
from sheepgroup.store.term_file import TermFile, term_file_of
from sheepgroup.store.wal import BUSY_WAIT_S, check_wal, rewrite_wal, wal_of

DATABASE = "store.db"
DISK_ERRORS = (OSError, sqlite3.DatabaseError, Damaged)

_CORRUPT_FILE = "unsound"
_PROBE_EVERY_S = 10.0
_UNRETURNED_PAGES = 4096
_SETTINGS = f"""
PRAGMA auto_vacuum = INCREMENTAL;
PRAGMA journal_mode = WAL;
PRAGMA synchronous = FULL;
PRAGMA secure_delete = OFF;
PRAGMA cache_size = -32768;
PRAGMA wal_autocheckpoint = 0;
PRAGMA journal_size_limit = {WAL_BYTES};
PRAGMA temp_store = MEMORY;
"""

log = logging.getLogger(__name__)


def cause_of(error: BaseException) -> str:
    cause = (getattr(error, "strerror", None) or str(error)).rstrip(".")
    if isinstance(error, Damaged) or type(error) is sqlite3.DatabaseError:
        return f"{cause}; move the store away, and the node will be filled from the other copies"
    return cause


def _write_synced(path: Path, data: bytes) -> None:
    """Overwrites in place, which needs no room after the first time. It is skipped on a full disk."""
    is_new = not path.exists()
    with ExitStack() as stack:
        try:
            file = stack.enter_context(open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb", 0))
            file.write(data)
        except OSError as error:
            if is_full(error):
                return
            raise
        # A sync that finds no room is a failure: the file would read as if it had been written.
        os.fdatasync(file.fileno())
    if is_new:
        sync_folder(path.parent)


def marked_fence(folder: Path, node_id: str) -> int:
    return TermFile.read(folder).of(node_id).fence


class Disk:
    def __init__(self, folder: Path, options: StoreOptions) -> None:
        self.folder = folder
        self._probed_at = time.monotonic()
        self._replacing = threading.Lock()
        self._sync_times = SyncTimes()
        self._failure: sqlite3.DatabaseError | None = None
        try:
            make_folder(folder)
            # An earlier process may have failed to sync the names of the store and of its term's file.
            sync_folder(folder.parent)
            if term_file_of(folder).exists():
                with unless_full():
                    write_again(term_file_of(folder))
            self._term_file = TermFile.read(folder)
            self.space = FreeSpace(folder, options.reserve_bytes)
            if self.space.free < BALLAST_BYTES:
                self.space.drop_ballast()
            self._open()
            self._note_if_missing()
            self.space.create_ballast()
        except DISK_ERRORS as error:
            code = getattr(error, "sqlite_errorcode", None)
            busy = code == sqlite3.SQLITE_BUSY or isinstance(error, BlockingIOError)
            cause = "another storage node is using it" if busy else cause_of(error)
            raise SheepgroupError(f"Cannot open the store in {folder}: {cause}.") from None

    def _open(self) -> None:
        path = self.folder / DATABASE
        self._wal, corrupt = wal_of(path), self.folder / _CORRUPT_FILE
        if corrupt.exists():
            raise SheepgroupError(
                f"The store in {self.folder} is damaged: {corrupt.read_text(errors='replace').strip()}; move "
                "the store away, and the node will be filled from the other copies. If there are none, "
                f"delete {corrupt} and fetch what is left; it may lack keys."
            )
        rewrite_wal(path)
        check_wal(path)
        database = self._database = sqlite3.connect(path, timeout=BUSY_WAIT_S)
        database.execute("PRAGMA locking_mode = EXCLUSIVE")
        made_by, version, tables = database.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if tables and made_by != APPLICATION_ID:
            raise WrongState(f"{path} is not the database of a Sheepgroup store.")
        if version > FORMAT:
            raise WrongState(
                f"The store in {self.folder} has format {version}, and this release reads {FORMAT}."
            )
        if not tables and (self.folder / "files").is_dir() and any((self.folder / "files").glob("*/*")):
            self._move_aside("without-database", ["files"])
        database.executescript(_SETTINGS)
        self.index = Index(database)
        self.replica = Replica(self.index, self.space)
        self.files = Files(self.folder, self._sync_times)
        self._inode = path.stat().st_ino
        self._preallocation = Preallocation(database, path)
        self._preallocation.renew()

    def _note_if_missing(self) -> None:
        """Notes in `store.term` that the store is empty or old.

        The true one may only be unmounted, and return.
        """
        superblock, marked = self.index.superblock, self._term_file
        if superblock.node in ("", marked.node) and superblock.fence < marked.fence:
            self._write_term_file(marked.with_store_missing())

    def _write_term_file(self, content: TermFile) -> None:
        self._term_file = content
        self._sync_times.time(lambda: _write_synced(term_file_of(self.folder), content.encode()))

    def mark_corrupt(self, why: str) -> None:
        """Keeps the store from opening, since it would answer wrongly until a scrub met the damage."""
        _write_synced(self.folder / _CORRUPT_FILE, f"{why}\n".encode(errors="replace"))

    def close(self) -> None:
        with suppress(*DISK_ERRORS):
            if self._is_short_of_room():
                # The write-ahead log would be deleted, and the next start might find no room for it.
                self._database.setconfig(sqlite3.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE)
        with suppress(*DISK_ERRORS):
            self._database.close()
        self._preallocation.close()

    def _is_short_of_room(self) -> bool:
        self.space.measure()
        return self.space.free < BALLAST_BYTES

    def _move_aside(self, why: str, names: Sequence[str]) -> None:
        aside = self.folder / f"{why}-{time.time_ns() // 1_000_000}"
        aside.mkdir(0o700)
        for name in names:
            (self.folder / name).rename(aside / name)
        sync_folder(aside)
        sync_folder(self.folder)
        log.warning(
            "Data that this node no longer serves was moved to %s. It may be the only copy of some objects; "
            "delete it once you know that you lack none.",
            aside,
        )

    def enter(self, fence: int, term: int, lost_term: int) -> None:
        self.change(lambda: self.replica.enter(fence, term, lost_term))
        self._write_term_file(self._term_file.of(self.index.superblock.node)._replace(fence=fence))

    def marked_fence(self) -> int:
        """The fence of the last term in which this node's store took part, according to `store.term`."""
        return self._term_file.of(self.index.superblock.node).fence

    def store_missing_at(self) -> tuple[int, ...]:
        return self._term_file.of(self.index.superblock.node).store_missing_at

    def give_up(self, term: int) -> None:
        """Moves the data aside: the node was removed in this term, and its old values must not return."""
        old = self.index.superblock
        if any(summary.rows for summary in self.index.summaries.values()):
            with self._replacing:
                self._database.close()
                self._preallocation.close()
                database = sorted(path.name for path in self.folder.glob(f"{DATABASE}*"))
                self._move_aside("removed", [*database, "files"])
                self._open()
        self.save_superblock(doubts.given_up(old, term))

    def save_superblock(self, superblock: Superblock) -> None:
        def save() -> None:
            self.index.superblock = superblock
            self.index.save_superblock()

        self.change(save)

    def change[T](self, work: Callable[[], T]) -> T:
        """Does the work in one synced transaction. Raises `Refused` if there is no room even for that."""
        for last_try in (False, True):
            staged, changes = dict(self.replica.staged), self._database.total_changes
            try:
                with self._writing():
                    result = work()
                    self._sync_times.time(self.index.commit)
            except sqlite3.OperationalError as error:
                if not is_full(error):
                    raise
                self.index.rollback()
                self.replica.staged.update(staged)
                if not last_try:
                    self.space.drop_ballast()
                    self._checkpoint()
            else:
                if self._database.total_changes > changes:
                    self._after_commit()
                return result
        self.space.note_error()
        raise Refused(Failure.FULL, self.space.refuse().reason)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """After an error nobody knows what the disk has, so nothing more is written until the next open."""
        if self._failure:
            raise self._failure
        try:
            yield
        except sqlite3.DatabaseError as error:
            if not is_full(error):
                self._failure = error
                with suppress(sqlite3.ProgrammingError):  # It has been closed.
                    self._database.setconfig(sqlite3.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE)
            raise

    def _after_commit(self) -> None:
        self._preallocation.renew()
        # SQLite would do this by itself, but would hide a sync of the database that fails.
        if os.stat(self._wal).st_size > WAL_BYTES:
            self._checkpoint()

    def _checkpoint(self) -> None:
        if self._is_short_of_room():
            with unless_full(), self._writing():
                self._sync_times.time(self._preallocation.secure)
        with unless_full(), self._writing():
            self._sync_times.time(lambda: self._database.execute("PRAGMA wal_checkpoint(RESTART)"))
            self._preallocation.checkpointed()

    def handle(self, requests: Sequence[Request[Any]]) -> list[Message]:
        """Handles the requests in one transaction. What the answers acknowledge is synced."""
        self.space.measure()
        try:
            return self.change(lambda: [self.replica.handle(request) for request in requests])
        except Refused as refused:
            if len(requests) == 1:
                return [refused.refusal]
            return [self.handle([request])[0] for request in requests]

    def sweep(self, most: int = 256) -> list[int]:
        """Unlinks files that no row uses. Closing the returned descriptors frees the space, slowly."""
        self.replica.files_changed = False
        skipped = self.replica.staged.keys() | self.files.stuck
        names = [name for name in self.index.orphan_files(most + len(skipped)) if name not in skipped][:most]
        gone, descriptors = self.files.unlink(names)
        with suppress(Refused):
            self.change(lambda: self.index.forget_files(gone))
            # After a shortage of descriptors, going on at once would only spin.
            progress = bool(gone) or not self.files.stuck.isdisjoint(names)
            self.replica.files_changed = len(names) == most and progress
        return descriptors

    def shrink(self) -> bool:
        """Gives pages that deletes have freed back to the file system, and says whether more are left."""
        self.space.measure()
        spare_pages = _UNRETURNED_PAGES if self.space.fits(_UNRETURNED_PAGES << 12) else SPARE_PAGES
        (free_pages,) = self._database.execute("PRAGMA freelist_count").fetchone()
        if free_pages <= spare_pages:
            self.space.create_ballast()
            return False
        vacuum = f"PRAGMA incremental_vacuum({min(free_pages - SPARE_PAGES, 512)})"
        with suppress(Refused):
            # It commits by itself.
            self.change(lambda: self._sync_times.time(lambda: self._database.executescript(vacuum)))
            self._checkpoint()
            return True
        return False

    def _probe(self) -> None:
        try:
            self._sync_times.time(lambda: _write_synced(self.folder / "probe", b"\n"))
        except OSError as error:
            if not is_full(error) and not is_shortage(error):
                raise

    def status(self) -> DiskStatus:
        total = self.index.total
        return DiskStatus(total.missing, self.space.check(total.size), self._sync_times.slowest_s())

    def report(self) -> StorageReport:
        """Runs in a thread. It raises, or hangs, if the disk has failed."""
        try:
            with self._replacing:
                if (self.folder / DATABASE).stat().st_ino != self._inode:
                    raise OSError(errno.ESTALE, "its database was replaced")
            disk = os.statvfs(self.folder)
            if disk.f_flag & os.ST_RDONLY or time.monotonic() > self._probed_at + _PROBE_EVERY_S:
                self._probed_at = time.monotonic()
                self._probe()
        except OSError as error:
            raise SheepgroupError(f"cannot use {self.folder}: {cause_of(error)}") from None
        return StorageReport(used_bytes=self.index.total.size, free_bytes=disk.f_bavail * disk.f_frsize)
