"""Where shards belong: weighted rendezvous hashing over an epoch's members, one copy a zone."""

import functools
import hashlib
import math
import struct
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from sheepgroup.client.store_rules import SHARDS

if TYPE_CHECKING:
    from sheepgroup.rpc.group_pb2 import Epoch


class Seat(NamedTuple):
    """A member that has a storage node."""

    id: str
    zone: str
    weight: float


@functools.lru_cache(maxsize=256)
def _draws(node_id: str, shards: int) -> tuple[float, ...]:
    """For each shard, a number that times the weight wins in proportion to the weight."""
    numbers = struct.unpack(f">{shards}Q", hashlib.shake_128(node_id.encode()).digest(8 * shards))
    return tuple(-1 / math.log(((number >> 12) + 0.5) / 2**52) for number in numbers)


class Layout:
    """The placement under one set of members. Terms with the same members share one."""

    def __init__(self, seats: Iterable[Seat], copies: int, shards: int = SHARDS) -> None:
        self.seats = tuple(seats)
        self.copies = copies
        self.shards = shards
        self.quorum = copies - copies // 2
        """The fewest replicas with which a shard is written or read."""
        self.present = frozenset(seat.id for seat in self.seats)
        self._replicas: dict[int, tuple[str, ...]] = {}

    def replicas(self, shard: int) -> tuple[str, ...]:
        """The shard's nodes, the primary first."""
        if (known := self._replicas.get(shard)) is not None:
            return known
        scored = [
            (seat.weight * _draws(seat.id, self.shards)[shard], seat) for seat in self.seats if seat.weight
        ]
        by_zone: dict[tuple[str, str], str] = {}
        for _, seat in sorted(scored, reverse=True):
            by_zone.setdefault((seat.zone, "" if seat.zone else seat.id), seat.id)
            if len(by_zone) == self.copies:
                break
        chosen = self._replicas[shard] = tuple(by_zone.values())
        return chosen

    def primary(self, shard: int) -> str:
        """A shard with no replica still has a primary, to say why it is unavailable."""
        replicas = self.replicas(shard)
        return replicas[0] if replicas else self.seats[0].id


def seats_of(epoch: "Epoch") -> tuple[Seat, ...]:
    return tuple(Seat(node.id, node.zone, node.weight) for node in epoch.members if node.store_address)


def moved_share(before: "Epoch", after: "Epoch") -> float:
    """The share of the copies in `after`, from 0 to 1, that are on a node which had none in `before`."""
    old, new = Layout(seats_of(before), before.copies), Layout(seats_of(after), after.copies)
    copies = [node not in old.replicas(shard) for shard in range(SHARDS) for node in new.replicas(shard)]
    return sum(copies) / len(copies) if copies else 0.0
