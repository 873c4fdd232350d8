"""Where shards belong: weighted rendezvous hashing over an epoch's members, one copy a zone."""

import functools
import hashlib
import math
import struct
from collections.abc import Iterable
from typing import NamedTuple

from sheepgroup.store_protocol import SHARDS
lazy from sheepgroup.rpc.group_pb2 import Epoch


class StorageMember(NamedTuple):
    """A member that has a storage node."""

    id: str
    zone: str
    weight: float

    @property
    def failure_domain(self) -> tuple[str, str]:
        """A node without a zone is its own."""
        return self.zone, "" if self.zone else self.id


@functools.lru_cache(maxsize=1024)  # More than any driver has members, or each term would miss every time.
def _scores(member: StorageMember, shards: int) -> tuple[float, ...]:
    """For each shard, a number that is the greatest of all members' in proportion to the weight."""
    numbers = struct.unpack(f">{shards}Q", hashlib.shake_128(member.id.encode()).digest(8 * shards))
    return tuple(member.weight * (-1 / math.log(((number >> 12) + 0.5) / 2**52)) for number in numbers)


class Layout:
    """The placement under one set of members. Terms with the same members share one."""

    def __init__(self, storage_members: Iterable[StorageMember], copies: int, shards: int = SHARDS) -> None:
        self.storage_members = tuple(storage_members)
        self.copies = copies
        self.shards = shards
        self.quorum = copies - copies // 2
        """The fewest replicas with which a shard is written or read."""
        self.present = frozenset(member.id for member in self.storage_members)
        # Of equal scores the first wins.
        self._weighted = sorted((member for member in self.storage_members if member.weight), reverse=True)
        self._scores = [_scores(member, shards) for member in self._weighted]
        self._replicas: dict[int, tuple[str, ...]] = {}

    def replicas(self, shard: int) -> tuple[str, ...]:
        """The shard's nodes, the primary first."""
        if (known := self._replicas.get(shard)) is not None:
            return known
        bids = [scores[shard] for scores in self._scores]
        by_zone: dict[tuple[str, str], str] = {}
        for place in sorted(range(len(bids)), key=bids.__getitem__, reverse=True):
            member = self._weighted[place]
            by_zone.setdefault(member.failure_domain, member.id)
            if len(by_zone) == self.copies:
                break
        chosen = self._replicas[shard] = tuple(by_zone.values())
        return chosen

    @functools.cached_property
    def primaries(self) -> list[str]:
        """By shard. Each new term waits for these, so they are found without ranking the other replicas."""
        if not self._weighted:
            # A shard with no replica still has a primary, to say why it is unavailable.
            return [self.storage_members[0].id] * self.shards
        return [self._weighted[bids.index(max(bids))].id for bids in zip(*self._scores, strict=True)]


def storage_members_of(epoch: Epoch) -> tuple[StorageMember, ...]:
    return tuple(
        StorageMember(node.id, node.zone, node.weight) for node in epoch.members if node.store_address
    )


def moved_share(before: Epoch, after: Epoch) -> float:
    """The share of the copies in `after`, from 0 to 1, that are on a node which had none in `before`."""
    old, new = (
        Layout(storage_members_of(before), before.copies),
        Layout(storage_members_of(after), after.copies),
    )
    copies = [node not in old.replicas(shard) for shard in range(SHARDS) for node in new.replicas(shard)]
    return sum(copies) / len(copies) if copies else 0.0
