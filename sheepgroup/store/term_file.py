"""`store.term` lies beside the store, so that an old copy of the store alone cannot pass for the present."""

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
    """Of the last term in which the node's store took part."""
    missing: tuple[int, ...] = ()
    """The last fences at which a store went missing. One that comes back with such a fence is no old copy."""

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
        if line != _sealed(body):
            if line:
                log.warning("%s is damaged, and counts as absent until it is written again.", path)
            return cls()
        node, fence, *missing = body.decode().split(" ")
        return cls(node, int(fence), tuple(filter(None, map(int, missing))))

    def encode(self) -> bytes:
        """Always of one length, since it is overwritten in place."""
        numbers = (self.fence, *[0] * (_MISSING_KEPT - len(self.missing)), *self.missing)
        return _sealed(" ".join([self.node, *(f"{number:020}" for number in numbers)]).encode())

    def of(self, node: str) -> Self:
        """Another node's file says nothing about this one."""
        return self if node == self.node else type(self)(node)

    def with_store_missing(self) -> Self:
        earlier = (fence for fence in self.missing if fence != self.fence)
        return self._replace(missing=(*earlier, self.fence)[-_MISSING_KEPT:])


def _sealed(body: bytes) -> bytes:
    return b"%b %08x\n" % (body, crc32(body))
