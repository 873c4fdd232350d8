"""A member's shared memory, which only it writes: its read cursor, heartbeat and timeout, and its batches."""

import hmac
import mmap
import os
import struct
import zlib
from collections.abc import Sequence
from pathlib import Path

from sheepgroup.driver import Incarnation
from sheepgroup_drivers.local.folder import PRIVATE_FILE
from sheepgroup_drivers.local.records import Span

RING_BYTES = 2 << 20
MAX_KEYS = 64
_HEADER_BYTES = 4096
_FILE_BYTES = _HEADER_BYTES + RING_BYTES
_CURSOR, _HEARTBEAT = 0, 1
_WORDS_BYTES = 16
_SETTINGS = struct.Struct("=dI")
"""The owner's timeout, which it may change, and the number of its keys."""
_MAC_BYTES = 32
_MACS_AT = _WORDS_BYTES + _SETTINGS.size


def _key_macs(owner: Incarnation, keys: Sequence[bytes]) -> list[bytes]:
    return [hmac.digest(key, b"local member " + owner, "sha256") for key in keys]


class Ring:
    def __init__(self, owner: Incarnation, memory: mmap.mmap) -> None:
        self._owner, self._memory = owner, memory
        # Aligned 64-bit words are stored and loaded atomically, so readers need no lock.
        self._words = memoryview(memory)[:_WORDS_BYTES].cast("Q")
        self._timeout = memoryview(memory)[_WORDS_BYTES : _WORDS_BYTES + 8].cast("d")
        _, self._key_count = _SETTINGS.unpack_from(memory, _WORDS_BYTES)

    @staticmethod
    def create(path: Path, owner: Incarnation, timeout_s: float, keys: Sequence[bytes]) -> Ring:
        file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, PRIVATE_FILE)
        try:
            # Reserved now, since a full file system would later show as SIGBUS.
            os.posix_fallocate(file, 0, _FILE_BYTES)
            settings = _SETTINGS.pack(timeout_s, len(keys)) + b"".join(_key_macs(owner, keys))
            os.pwrite(file, settings, _WORDS_BYTES)
            return Ring(owner, mmap.mmap(file, _FILE_BYTES))
        finally:
            os.close(file)

    @staticmethod
    def map(path: Path, owner: Incarnation) -> Ring | None:
        try:
            with path.open("rb") as file:
                if os.fstat(file.fileno()).st_size != _FILE_BYTES:
                    return None
                return Ring(owner, mmap.mmap(file.fileno(), _FILE_BYTES, access=mmap.ACCESS_READ))
        except FileNotFoundError:
            return None

    def close(self) -> None:
        self._words.release()
        self._timeout.release()
        self._memory.close()

    def shares_keys_with(self, keys: Sequence[bytes]) -> bool:
        """Whether the owner and a holder of these keys each accept the other's first key."""
        ours = _key_macs(self._owner, keys)
        starts = range(_MACS_AT, _MACS_AT + self._key_count * _MAC_BYTES, _MAC_BYTES)
        theirs = [self._memory[start : start + _MAC_BYTES] for start in starts]
        return ours[0] in theirs and theirs[0] in ours

    @property
    def cursor(self) -> int:
        """The owner has delivered all that is before this position in the order log."""
        return self._words[_CURSOR]

    @property
    def heartbeat(self) -> int:
        return self._words[_HEARTBEAT]

    @property
    def timeout_s(self) -> float:
        return self._timeout[0]

    def send_heartbeat(self, cursor: int, timeout_s: float) -> None:
        self._words[_CURSOR] = cursor
        self._words[_HEARTBEAT] += 1
        # Last, so that nobody judges the silence before this heartbeat by a timeout that has just shrunk.
        self._timeout[0] = timeout_s

    def write(self, start: int, data: bytes) -> Span:
        at = _HEADER_BYTES + start % RING_BYTES
        whole = memoryview(data)
        first, wrapped = whole[: _FILE_BYTES - at], whole[_FILE_BYTES - at :]
        self._memory[at : at + len(first)] = first
        self._memory[_HEADER_BYTES : _HEADER_BYTES + len(wrapped)] = wrapped
        return Span(start, len(data), zlib.crc32(data))

    def read(self, span: Span) -> bytes | None:
        """None if the batch has been overwritten, which happens only after the reader was dropped."""
        at = _HEADER_BYTES + span.start % RING_BYTES
        data = self._memory[at : at + span.size]
        data += self._memory[_HEADER_BYTES : _HEADER_BYTES + span.size - len(data)]
        return data if zlib.crc32(data) == span.checksum else None
