"""Large objects as files: blocks, each followed by the CRC-32 of the object up to its end."""

import errno
import os
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from zlib_ng.zlib_ng import crc32

from sheepgroup.client.store_rules import BLOCK_BYTES
from sheepgroup.errors import Damaged
from sheepgroup.folders import sync_folder

Block = tuple[bytes, int]
"""Data, and the running checksum at its end."""

_STRIDE = BLOCK_BYTES + 4


class Writer:
    """A file on its way in. Until `Files.place` it is in a folder that each start empties."""

    def __init__(self, folder: Path) -> None:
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
        """May run beside a `write`."""
        os.fdatasync(self._file.fileno())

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
            self._file = path.open("rb", buffering=0)
        except FileNotFoundError:
            raise Damaged("its file is gone") from None

    def _read(self, offset: int, size: int) -> bytes:
        try:
            data = os.pread(self._file.fileno(), size, offset)
        except OSError as error:
            if error.errno != errno.EIO:
                raise
            raise Damaged("its file cannot be read") from None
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

    def __init__(self, store: Path) -> None:
        self._folder, self._incoming = store / "files", store / "incoming"
        self._folder.mkdir(exist_ok=True)
        self._incoming.mkdir(exist_ok=True)
        sync_folder(store)
        for unfinished in self._incoming.iterdir():
            unfinished.unlink()

    def path(self, name: bytes) -> Path:
        return self._folder / name[:1].hex() / name.hex()

    def create(self) -> Writer:
        return Writer(self._incoming)

    def place(self, writer: Writer, name: bytes) -> None:
        path = self.path(name)
        if not path.parent.is_dir():
            path.parent.mkdir(parents=True)
            sync_folder(self._folder)
        writer.path.rename(path)
        sync_folder(path.parent)

    def unlink(self, names: Sequence[bytes]) -> list[int]:
        descriptors, folders = [], set()
        for path in map(self.path, names):
            with suppress(FileNotFoundError):
                descriptors.append(os.open(path, os.O_RDONLY))
                path.unlink()
                folders.add(path.parent)
        for folder in folders:
            sync_folder(folder)
        return descriptors
