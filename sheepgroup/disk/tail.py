"""A second copy of the epoch log's end, in a file of its own that is overwritten with each write.

By itself a log cannot tell a lost end from a write that was cut short, nor an older copy from the newest.
"""

import struct
from typing import NamedTuple
from zlib import crc32

from sheepgroup.disk.files import PREAMBLE_BYTES, File, preamble

_MAGIC = b"SHEEPGRP END"
_FIELDS = struct.Struct("<QQQQII")
_HEAD_BYTES = PREAMBLE_BYTES + _FIELDS.size + 4


class Tail(NamedTuple):
    start: int
    """Where in the log its last frame with records begins."""
    checksums: int
    """The sum of the checksums of the frames before that, which tells this log from another."""
    synced_bytes: int
    """How much of the log was durable before this was written."""
    served_term: int
    frames: bytes
    """The log from `start` on. Empty if this copy was itself cut short."""


def write_tail(file: File, tail: Tail) -> None:
    head = preamble(_MAGIC) + _FIELDS.pack(*tail[:-1], len(tail.frames), crc32(tail.frames))
    file.write(0, head + crc32(head).to_bytes(4, "little") + tail.frames)


def read_tail(file: File) -> Tail | None:
    """None if it cannot be read. A power cut may tear it, and the log is then used without it."""
    head = file.read(0, _HEAD_BYTES)
    if len(head) < _HEAD_BYTES or crc32(head[:-4]).to_bytes(4, "little") != head[-4:]:
        return None
    start, checksums, synced_bytes, served_term, size, checksum = _FIELDS.unpack_from(head, PREAMBLE_BYTES)
    frames = file.read(_HEAD_BYTES, size)
    return Tail(start, checksums, synced_bytes, served_term, frames if crc32(frames) == checksum else b"")
