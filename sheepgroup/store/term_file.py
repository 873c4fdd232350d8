"""`store.term` lies beside the store and notes its last term, by which an old copy of the store is known."""

import logging
import re
from pathlib import Path
from typing import NamedTuple, Self
from zlib import crc32

_MISSING_KEPT = 4
_FORMAT_1 = re.compile(rb"(\S+) (\d{20})\n")

log = logging.getLogger(__name__)


def term_file_of(store: Path) -> Path:
    return store.absolute().with_name(f"{store.absolute().name}.term")


class TermFile(NamedTuple):
    node: str = ""
    fence: int = 0
    """The fence of the last term in which the node's store took part."""
    store_missing_at: tuple[int, ...] = ()
    """The last fences after which the node started without its store. A store with such a fence was only
    away, as when its disk was not mounted, and is not an old copy."""

    @classmethod
    def read(cls, store: Path) -> Self:
        path = term_file_of(store)
        try:
            line = path.read_bytes()
        except FileNotFoundError:
            return cls()
        if old := _FORMAT_1.fullmatch(line):
            return cls(old[1].decode(errors="replace"), int(old[2]))
        body = line.rpartition(b" ")[0]
        if line != _with_checksum(body):
            if line:
                log.warning("%s is damaged, and counts as absent until it is written again.", path)
            return cls()
        node, fence, *store_missing_at = body.decode().split(" ")
        return cls(node, int(fence), tuple(filter(None, map(int, store_missing_at))))

    def encode(self) -> bytes:
        """Always of one length, since it is overwritten in place."""
        numbers = (self.fence, *[0] * (_MISSING_KEPT - len(self.store_missing_at)), *self.store_missing_at)
        return _with_checksum(" ".join([self.node, *(f"{number:020}" for number in numbers)]).encode())

    def of(self, node: str) -> Self:
        """Another node's file says nothing about this one."""
        return self if node == self.node else type(self)(node)

    def with_store_missing(self) -> Self:
        earlier = (fence for fence in self.store_missing_at if fence != self.fence)
        return self._replace(store_missing_at=(*earlier, self.fence)[-_MISSING_KEPT:])


def _with_checksum(body: bytes) -> bytes:
    return b"%b %08x\n" % (body, crc32(body))
