"""Large objects as files: blocks, each followed by the CRC-32 of the object up to its end."""

import errno
import logging
import os
import stat
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from zlib_ng.zlib_ng import crc32

from sheepgroup.errors import Damaged
from sheepgroup.folders import make_folder, sync_folder
from sheepgroup.store.sync_times import SyncTimes
from sheepgroup.store_protocol import BLOCK_BYTES

Block = tuple[bytes, int]
"""Data, and the running checksum at its end."""

NO_ROOM = (errno.ENOSPC, errno.EDQUOT)

_STRIDE = BLOCK_BYTES + 4
_NOT_THERE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)

log = logging.getLogger(__name__)


def is_shortage(error: OSError) -> bool:
    """Whether descriptors or memory ran out, or the file is busy. That says nothing about the disk."""
    return error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS, errno.EAGAIN)


def _unreadable(error: OSError) -> Exception:
    if is_shortage(error):
        return error
    gone = error.errno == errno.ENOENT
    return Damaged("its file is gone" if gone else f"its file cannot be read ({error.strerror})")


def _open_regular(path: str, flags: int) -> int:
    # Opening a FIFO would otherwise wait for a writer, and stall the whole node.
    descriptor = os.open(path, flags | os.O_NONBLOCK | os.O_NOCTTY)
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise Damaged("its file is not a regular file")
    return descriptor


class Writer:
    """A file on its way in. Until `Files.place` it is in a folder that each start empties."""

    def __init__(self, folder: Path, sync_times: SyncTimes) -> None:
        self._sync_times = sync_times
        descriptor, path = tempfile.mkstemp(dir=folder)
        self.path = Path(path)
        self.size = self.crc32 = 0
        self._file = open(descriptor, "wb")  # noqa: SIM115

    def write(self, blocks: Iterable[Block]) -> None:
        for data, checksum in blocks:
            self.crc32 = crc32(data, self.crc32)
            if self.crc32 != checksum:
                raise Damaged("The bytes were damaged on their way to the storage node.")
            if data:
                self._file.write(data)
                self._file.write(checksum.to_bytes(4))
                self.size += len(data)
        self._file.flush()

    def sync(self) -> None:
        """May run beside a `write`. An error is reported only once, so give the file up after any."""
        self._sync_times.time(lambda: os.fdatasync(self._file.fileno()))

    def close(self) -> None:
        self.path.unlink(missing_ok=True)
        # All that was to be kept has been flushed, and a full disk would only fail the rest again.
        with suppress(OSError):
            self._file.close()


class Reader:
    """Raises `Damaged` rather than return a byte that was not written."""

    def __init__(self, path: Path, size: int, checksum: int) -> None:
        self.blocks = -(-size // BLOCK_BYTES)
        self._size, self._checksum = size, checksum
        try:
            self._file = open(path, "rb", buffering=0, opener=_open_regular)  # noqa: SIM115
        except OSError as error:
            raise _unreadable(error) from None

    def _read(self, offset: int, size: int) -> bytes:
        try:
            data = os.pread(self._file.fileno(), size, offset)
        except OSError as error:
            raise _unreadable(error) from None
        if len(data) != size:
            raise Damaged("its file is cut short")
        return data

    def read(self, first: int, count: int) -> list[Block]:
        # The last checksum ties the file to its row, and each one ties a block to its place.
        if self.blocks and int.from_bytes(self._read(self._size + 4 * self.blocks - 4, 4)) != self._checksum:
            raise Damaged("its file does not match its checksum")
        checksum = int.from_bytes(self._read(first * _STRIDE - 4, 4)) if first else 0
        blocks = []
        for number in range(first, min(first + count, self.blocks)):
            data = self._read(number * _STRIDE, min(BLOCK_BYTES, self._size - number * BLOCK_BYTES))
            checksum = crc32(data, checksum)
            if self._read(number * _STRIDE + len(data), 4) != checksum.to_bytes(4):
                raise Damaged(f"block {number} does not match its checksum")
            blocks.append((data, checksum))
        return blocks

    def close(self) -> None:
        self._file.close()


class Files:
    """Names are random bytes that a node chose. No key ever becomes a path."""

    def __init__(self, store: Path, sync_times: SyncTimes) -> None:
        self._sync_times = sync_times
        self.stuck: set[bytes] = set()
        """The names of files that could not be removed. The next start tries again."""
        self._store, self._folder, self._incoming = store, store / "files", store / "incoming"
        make_folder(self._folder)
        make_folder(self._incoming)
        # An earlier process may have died between making a folder and syncing it.
        sync_folder(self._folder)
        sync_folder(store)
        for unfinished in self._incoming.iterdir():
            self._remove(unfinished)

    def _paths(self, name: bytes) -> tuple[Path, Path]:
        """The usual one, and the one for a file that could not be put there."""
        return self._folder / name[:1].hex() / name.hex(), self._folder / "spare" / name.hex()

    def path(self, name: bytes) -> Path:
        usual, spare = self._paths(name)
        return spare if os.path.lexists(spare) else usual

    def create(self) -> Writer:
        return Writer(self._incoming, self._sync_times)

    def place(self, writer: Writer, name: bytes) -> None:
        path = self.path(name)
        try:
            self._move(writer.path, path)
        except OSError as error:
            if is_shortage(error) or error.errno in NO_ROOM:
                raise
            log.warning("Cannot write %s: %s. The copy is kept in the folder spare.", path, error.strerror)
            _, path = self._paths(name)
            self._move(writer.path, path)
        self._sync_times.time(partial(sync_folder, path.parent))
        self.stuck.discard(name)

    def _move(self, source: Path, path: Path) -> None:
        if os.path.lexists(path.parent) and not path.parent.is_dir():
            self._move_aside(path.parent)
        self._sync_times.time(partial(make_folder, path.parent))
        # A folder that cannot be opened could not be synced afterwards.
        os.close(os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY))
        if path.is_dir(follow_symlinks=False):
            self._move_aside(path)
        source.rename(path)

    def _move_aside(self, path: Path) -> None:
        """For what is in the way, and is not known to be the store's to delete."""
        aside = path.rename(self._store / f"damaged-{time.time_ns()}-{path.name}")
        log.warning(
            "%s is not what the store wrote, and was moved to %s; delete it when you like.", path, aside
        )

    def _remove(self, path: Path) -> None:
        if path.is_dir(follow_symlinks=False):
            self._move_aside(path)
        else:
            path.unlink()

    def unlink(self, names: Sequence[bytes]) -> tuple[list[bytes], list[int]]:
        """Returns the names that are gone for good, and descriptors that hold on to their space."""
        descriptors: list[int] = []
        folders: defaultdict[Path, list[bytes]] = defaultdict(list)
        failed: set[bytes] = set()

        @contextmanager
        def removing(path: Path, names: Sequence[bytes]) -> Iterator[None]:
            try:
                yield
            except OSError as error:
                if error.errno in _NOT_THERE:
                    return
                failed.update(names)
                if not is_shortage(error):
                    log.warning("Cannot remove %s: %s. The next start tries again.", path, error.strerror)
                    self.stuck.update(names)

        for name in names:
            for path in self._paths(name):
                with suppress(OSError):
                    descriptors.append(os.open(path, os.O_PATH | os.O_NOFOLLOW))
                with removing(path, [name]):
                    self._remove(path)
                    folders[path.parent].append(name)
        for folder, removed in folders.items():
            with removing(folder, removed):
                self._sync_times.time(partial(sync_folder, folder))
        return [name for name in names if name not in failed], descriptors
