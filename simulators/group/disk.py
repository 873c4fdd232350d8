"""A node's directory, on a disk that loses or tears what was not synced, fails, fills up, and hangs."""

import errno
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from random import Random

from sheepgroup.disk.epoch_log import EMPTY_LOG

SECTOR_BYTES = 64
"""Far smaller than a real one, so that small records tear too."""


class Interrupted(Exception):
    """The process died before this call to the disk."""


class SimulatedFile:
    def __init__(self, chance: Random, content: bytes = EMPTY_LOG) -> None:
        self.durable = content
        self.earlier = deque([content], maxlen=8)
        """What it held after each of its last syncs."""
        self.full = False
        self.failing = False
        self.calls_left = math.inf
        self._chance = chance
        self._cached = content
        self._unsynced: list[tuple[int, bytes | None]] = []
        """Writes, and as `None` truncations."""

    def size(self) -> int:
        return len(self._cached)

    def read(self, offset: int, count: int) -> bytes:
        return self._cached[offset : offset + count]

    def write(self, offset: int, data: bytes) -> None:
        self._change(offset, data[: self._chance.randrange(len(data))] if self.full else data)
        if self.full:
            raise OSError(errno.ENOSPC, "No space left on device")

    def truncate(self, size: int) -> None:
        self._change(size, None)

    def sync(self) -> None:
        """As on Linux, what a failed sync did not write stays readable, and no later sync writes it."""
        self._count_call()
        if self.failing and self._unsynced:
            self._write_back_some()
            raise OSError(errno.EIO, "Input/output error")
        for offset, data in self._unsynced:
            self.durable = _changed(self.durable, offset, data)
        self.durable = _changed(self.durable, len(self._cached), None)
        self.earlier.append(self.durable)
        self._unsynced.clear()

    def start_sync(self) -> Callable[[], None]:
        return self.sync

    def lose_power(self) -> None:
        self._write_back_some()
        self._cached = self.durable

    def _write_back_some(self) -> None:
        """Each change since the last sync is kept, lost, cut short or left with holes."""
        for offset, data in self._unsynced:
            if self._chance.random() < 0.7:
                self.durable = _changed(self.durable, offset, data and self._torn(offset, data))
        self._unsynced.clear()

    def _torn(self, offset: int, data: bytes) -> bytes:
        chance = self._chance
        match chance.choice(("whole", "cut", "holes")):
            case "cut":
                return data[: chance.randrange(len(data))]
            case "holes":
                old = self.durable[offset : offset + len(data)].ljust(len(data), b"\0")
                sectors = range(0, len(data), SECTOR_BYTES)
                return b"".join(
                    (data if chance.random() < 0.7 else old)[s : s + SECTOR_BYTES] for s in sectors
                )
        return data

    def _change(self, offset: int, data: bytes | None) -> None:
        self._count_call()
        self._unsynced.append((offset, data))
        self._cached = _changed(self._cached, offset, data)

    def _count_call(self) -> None:
        self.calls_left -= 1
        if self.calls_left < 0:
            raise Interrupted


def _changed(content: bytes, offset: int, data: bytes | None) -> bytes:
    before = content[:offset].ljust(offset, b"\0")
    return before if data is None else before + data + content[offset + len(data) :]


@dataclass(eq=False)
class Directory:
    node_id: str
    file: SimulatedFile
    tail_file: SimulatedFile
    served: list[bytes] = field(default_factory=list)
    """The checkers' own account of the records that were served from this directory."""
    uncut: list[bytes] = field(default_factory=list)
    """What the log held before each time that it lost its end."""

    @property
    def files(self) -> tuple[SimulatedFile, SimulatedFile]:
        return self.file, self.tail_file

    def has_synced(self, raw: bytes) -> bool:
        return any(raw in log for log in (self.file.durable, *self.uncut))

    def cut_log(self, chance: Random) -> None:
        """The log loses some bytes or many, or is put back as it was earlier."""
        log = self.file.durable
        self.uncut.append(log)
        older = chance.choice(self.file.earlier)
        cut = log[: -chance.randint(1, chance.choice((50, 300, len(log))))]
        self.file = SimulatedFile(chance, chance.choice((cut, cut, older)))

    @staticmethod
    def blank(chance: Random) -> Directory:
        return Directory(chance.randbytes(16).hex(), SimulatedFile(chance), SimulatedFile(chance, b""))

    def copy(self, chance: Random) -> Directory:
        file, tail_file = (SimulatedFile(chance, each.durable) for each in self.files)
        return Directory(self.node_id, file, tail_file, self.served.copy())
