"""What store clients and storage nodes agree on. The numbers are part of the protocol and the disk format."""

import re

from zlib_ng.zlib_ng import crc32

from sheepgroup.errors import InvalidInput
from sheepgroup.limits import check_name

SHARDS = 512
MAX_KEY_BYTES = 1024
MAX_SMALL_BYTES = 64 << 10
"""An object up to this size travels in a request and is kept in SQLite; a larger one is a file."""
BLOCK_BYTES = 256 << 10
MAX_BATCH_REQUESTS = 256
MAX_BATCH_BYTES = 1 << 20
MAX_PAGE_OBJECTS = 1000
ID_BYTES = 16

_VERSION = re.compile("(?:[0-9a-f]{24})?")


def shard_of(key: str, shards: int = SHARDS) -> int:
    return crc32(key.encode()) % shards


def check_key(key: str, *, kind: str = "key", may_be_empty: bool = False) -> str:
    return check_name(kind, key, may_be_empty=may_be_empty, max_bytes=MAX_KEY_BYTES)


def check_version(version: str) -> str:
    if not _VERSION.fullmatch(version):
        raise InvalidInput(f"A version is 24 hex digits, and {version[:60]!r} is not.")
    return version
