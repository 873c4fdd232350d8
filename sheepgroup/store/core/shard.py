"""What a primary knows of one of its shards, and how it reads the copies of a key."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from sheepgroup.store.core.peering import Past
from sheepgroup.store.messages import Lineage, Refusal, term_of


@dataclass(frozen=True, slots=True)
class View:
    """Whom to ask about a key, and what their answers mean."""

    replicas: tuple[str, ...]
    sources: tuple[str, ...]
    level: bool
    """Each replica holds all there is, so no other node matters."""
    base: Mapping[str, bytes] = field(default_factory=dict)
    """The keepers of the set on which the shard was last whole, each with its `Tally.collected`."""
    lineage: Lineage = field(default_factory=Lineage)
    witnesses: tuple[list[str], ...] = ()
    """Groups of nodes, such that each acknowledged write has reached every node of some group."""
    doubted_base: tuple[str, ...] = ()
    """All nodes of the set on which the shard was last whole, if each keeper may have gone back in time.
    One that cannot vouch for that term may then still have its last write."""

    def _counted(self, stamps: Mapping[str, bytes]) -> Mapping[str, bytes]:
        """What another node has from before the shard was last whole is only a cache: the key may have been
        deleted since, and its tombstone collected."""
        if self.level:
            return stamps
        whole = self.lineage.whole
        # A forced start may use term numbers again, so a greater number alone does not prove a row later.
        least = self.lineage.collected if whole else b""
        return {
            node: stamp
            for node, stamp in stamps.items()
            if node in self.base
            or (stamp > least and term_of(stamp) >= (whole if node in self.doubted_base else whole + 1))
        }

    def newest(self, stamps: Mapping[str, bytes]) -> bytes:
        """The stamp of the key's value, or b"" if it has none."""
        newest = max(self._counted(stamps).values(), default=b"")
        # A node that has had this row and dropped its tombstone knows better than a restored snapshot.
        if any(newest <= collected and node not in stamps for node, collected in self.base.items()):
            return b""
        return newest

    def floor(self, stamps: Mapping[str, bytes]) -> bytes:
        """A stamp above which nothing was ever acknowledged or shown, since no set has had it throughout."""
        counted = self._counted(stamps)
        return max(
            min(counted.get(node, b"") for node in nodes) for nodes in self.witnesses or [self.replicas]
        )

    def settled(self, stamps: Mapping[str, bytes], newest: bytes) -> bool:
        """Whether the value may be shown as it is. If not, it must be written anew first.

        Every replica must have it. And an absent node may have an unfinished write with a greater stamp;
        that is harmless only if its primary knew this value, which a holder in each set proves.
        """
        if any(stamps.get(node, b"") != newest for node in self.replicas):
            return False
        if self.level or not newest or term_of(newest) == self.lineage.at:
            return True
        return all(any(stamps.get(node) == newest for node in each.nodes) for each in self.lineage.sets)


@dataclass(slots=True)
class Findings:
    """What one comparison of a shard's copies found."""

    objects: int = 0
    degraded: int = 0
    unreadable: int = 0
    trouble: str = ""


@dataclass(slots=True, eq=False)
class Shard:
    number: int
    replicas: tuple[str, ...]
    past: Past | None = None
    lineage: Lineage = field(default_factory=Lineage)
    """With `at` in this term once peering is decided."""
    view: View | None = None
    """Set once the shard is served."""
    blocked: Refusal | None = None
    """Why the shard cannot be served with these members."""

    copies: int = 0
    """The fewest copies at hand that any of its data has."""
    strays: list[str] = field(default_factory=list)
    """The nodes that have rows of it, and are no replicas."""
    suspect: bool = False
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
    """Those that recovery found no good copy of. A write to one calls for a new count."""
    bytes_left: int = 0
    has_tombstones: bool = False
