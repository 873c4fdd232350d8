"""What a primary knows of one of its shards, and how it reads the copies of a key."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from sheepgroup.store.core.peering import PriorSet
from sheepgroup.store.messages import Refusal, ShardHistory, term_of


@dataclass(frozen=True, slots=True)
class ReadPlan:
    """Which nodes to ask about a key, and how to read their answers."""

    replicas: tuple[str, ...]
    sources: tuple[str, ...]
    in_sync: bool
    """Each replica has all the data, so no other node matters."""
    base: Mapping[str, bytes] = field(default_factory=dict)
    """The intact nodes of the last clean set, each with its `ShardSummary.collected`."""
    history: ShardHistory = field(default_factory=ShardHistory)
    ack_groups: tuple[list[str], ...] = ()
    """Groups of nodes, such that each acknowledged write has reached every node of some group."""
    doubted_base: tuple[str, ...] = ()
    """All nodes of the last clean set, if every intact one may have gone back in time. A node that has lost
    some of that term's data may then still be the only one with its last write."""

    def _counted(self, stamps: Mapping[str, bytes]) -> Mapping[str, bytes]:
        """The stamps that can be relied on.

        Outside the last clean set, a row from before the shard was clean is ignored: the key may have been
        deleted since, and its tombstone collected.
        """
        if self.in_sync:
            return stamps
        last_clean = self.history.last_clean
        # A forced start may use term numbers again, so a greater number alone does not prove a row later.
        least = self.history.collected if last_clean else b""
        return {
            node: stamp
            for node, stamp in stamps.items()
            if node in self.base
            or (
                stamp > least
                and term_of(stamp) >= (last_clean if node in self.doubted_base else last_clean + 1)
            )
        }

    def newest(self, stamps: Mapping[str, bytes]) -> bytes:
        """The stamp of the key's value, or b"" if it has none."""
        newest = max(self._counted(stamps).values(), default=b"")
        # A node that lacks the row and has collected a later tombstone saw it deleted. It is from a snapshot.
        if any(newest <= collected and node not in stamps for node, collected in self.base.items()):
            return b""
        return newest

    def greatest_acknowledged(self, stamps: Mapping[str, bytes]) -> bytes:
        """No later write was ever acknowledged or shown, since no group has it on all its nodes."""
        counted = self._counted(stamps)
        return max(
            min(counted.get(node, b"") for node in nodes) for nodes in self.ack_groups or [self.replicas]
        )

    def consistent(self, stamps: Mapping[str, bytes], newest: bytes) -> bool:
        """Whether the value may be shown as it is. If not, it must first be written again with a new stamp.

        Every replica must have it. Also, an absent node may have an unfinished write with a greater stamp,
        which would win when it returns. That is harmless only if the write came after this value, as is
        proved by a node in each past set having the value.
        """
        if any(stamps.get(node, b"") != newest for node in self.replicas):
            return False
        if self.in_sync or not newest or term_of(newest) == self.history.at:
            return True
        return all(any(stamps.get(node) == newest for node in each.nodes) for each in self.history.sets)


@dataclass(slots=True)
class Findings:
    """What one comparison of a shard's copies found."""

    objects: int = 0
    degraded: int = 0
    unreadable: int = 0
    problem: str = ""


@dataclass(slots=True, eq=False)
class Shard:
    number: int
    replicas: tuple[str, ...]
    prior: PriorSet | None = None
    history: ShardHistory = field(default_factory=ShardHistory)
    """Its `at` is this term once peering has decided to serve the shard."""
    plan: ReadPlan | None = None
    """Set once the shard is served."""
    blocked: Refusal | None = None
    """Why the shard cannot be served with these members."""

    copies: int = 0
    """The fewest copies at hand that any of its data has."""
    strays: list[str] = field(default_factory=list)
    """The nodes that have rows of the shard but are not its replicas."""
    needs_compare: bool = False
    """The replicas may differ, and are to be compared."""
    due: float | None = None
    """When recovery should next look at it."""
    deferred: bool = False
    busy: bool = False
    failures: int = 0
    passes: int = 0
    """How many rounds of recovery have ended."""
    findings: Findings = field(default_factory=Findings)
    unreadable_keys: set[str] = field(default_factory=set)
    """The keys of which recovery found no good copy. A write to one has the shard compared again."""
    bytes_left: int = 0
    has_tombstones: bool = False
