"""The frames of the epoch log. Each write appends one, so only the last can be torn."""

import struct
from collections.abc import Iterator
from typing import NamedTuple
from zlib import crc32

from sheepgroup.codec import Codec
from sheepgroup.group.log import LogWrite
from sheepgroup.group.records import Entry

MAX_FRAME_BYTES = 2 << 20

_MARK = b"\xc1SG\xc1"  # 0xc1 is in no UTF-8 text, so a name cannot pose as a frame.
_FIELDS = struct.Struct("<4sIIQQQI")
HEADER = struct.Struct(_FIELDS.format + "I")
_SOUND = 0x2144DF1C  # The CRC-32 of any bytes that end in their own CRC-32.
_BODIES = Codec[list[bytes]](list[bytes])


class Header(NamedTuple):
    mark: bytes
    body_bytes: int
    records: int
    first_term: int
    served_term: int
    lost_term: int
    body_checksum: int
    checksum: int


def encode_frame(write: LogWrite) -> bytes:
    body = _BODIES.encode([entry.raw for entry in write.entries]) if write.entries else b""
    assert HEADER.size + len(body) <= MAX_FRAME_BYTES
    fields = _FIELDS.pack(
        _MARK,
        len(body),
        len(write.entries),
        write.first_term,
        write.served_term,
        write.lost_term,
        crc32(body),
    )
    return fields + crc32(fields).to_bytes(4, "little") + body


def header_at(data: bytes, offset: int) -> Header | None:
    """The header that begins here, if it is whole and sound."""
    stored = data[offset : offset + HEADER.size]
    if len(stored) < HEADER.size or crc32(stored) != _SOUND:
        return None
    return tuple.__new__(Header, HEADER.unpack(stored))  # Half the cost of `_make`, twice for each epoch.


def body_at(data: bytes, offset: int, header: Header) -> bytes | None:
    """The body of the frame that begins here, if it is whole and sound."""
    size, start = header.body_bytes, offset + HEADER.size
    body = data[start : start + size]
    return body if len(body) == size and crc32(body) == header.body_checksum else None


def decode_body(body: bytes) -> list[Entry]:
    return [Entry(raw) for raw in _BODIES.decode(body)]


def search_headers(data: bytes) -> Iterator[tuple[int, Header]]:
    """Every sound header and its offset, whatever lies between them."""
    offset = -1
    while (offset := data.find(_MARK, offset + 1)) >= 0:
        if header := header_at(data, offset):
            yield offset, header


def is_torn(rest: bytes) -> bool:
    """Whether these bytes, which begin with an unsound frame and end the file, can be one broken write."""
    if header := header_at(rest, 0):
        return len(rest) <= HEADER.size + header.body_bytes
    return len(rest) <= MAX_FRAME_BYTES and not any(search_headers(rest))
