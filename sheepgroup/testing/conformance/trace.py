"""What a member process records in its trace file for the test to read.

A file keeps all that a member had delivered when it was killed, and never makes it wait for the test.
"""

import zlib
from typing import Any

import msgspec

from sheepgroup.driver import Incarnation, View


class Setup(msgspec.Struct):
    driver: str
    target: str
    name: str
    host: str
    port: int
    keys: tuple[bytes, ...]
    timeout_s: float | None
    """None stands for no `--timeout`."""
    options: dict[str, Any]
    trace: str


class Entry(msgspec.Struct, tag=True):
    pass


class Joining(Entry):
    incarnation: Incarnation


class Leaving(Entry):
    pass


class SawView(Entry):
    view: View
    at: float


class SawMessages(Entry):
    messages: list[tuple[Incarnation, int]]


class SawEviction(Entry):
    reason: str


class Sent(Entry):
    fingerprints: list[int]


class Lease(Entry):
    until: float
    at: float
    longest_s: float


class Confirmed(Entry):
    """A new value of `confirmed_at`."""

    at: float


class Done(Entry):
    """The oldest unfinished command has finished."""

    took_s: float
    answer: bytes | None = None


class Failed(Entry):
    """The driver reported a `DriverError`."""

    text: str


class Violation(Entry):
    """The member itself saw the contract broken."""

    text: str


Seen = SawView | SawMessages | SawEviction
AnyEntry = Joining | Leaving | Seen | Sent | Lease | Confirmed | Done | Failed | Violation


def fingerprint(payload: bytes) -> int:
    return len(payload) << 32 | zlib.crc32(payload)


def size_of(fingerprint: int) -> int:
    return fingerprint >> 32
