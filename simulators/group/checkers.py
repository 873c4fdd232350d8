"""The guarantees, checked from outside. Nothing here is shared with the product, not even decoding."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

import msgpack

from simulators.group.disk import Directory
from simulators.world import Violation

DRAINER = "drainer"
"""Who orders the drains, so that their removals can be told from forced ones."""


def require(holds: object, template: str, *values: object) -> None:
    if not holds:
        raise Violation(template % values)


@dataclass(eq=False)
class Fact:
    """A record that some node has tried to store."""

    raw: bytes
    term: int
    epoch: int
    parent_hash: bytes
    start: str
    placement: list[tuple[str, str, float]]
    names: list[str]
    copies: int
    draining: set[str]
    removed: dict[str, str]
    """With the detail, which says who ordered it."""
    recovered: set[str] = field(default_factory=set)
    """The nodes that have reported that they have all their copies in this term."""
    stored_by: set[bytes] = field(default_factory=set)
    """The incarnations that were asked to acknowledge it."""
    branch: Fact | None = None
    """The format or forced start that it descends from; set once it is known to have been active."""

    def __post_init__(self) -> None:
        self.ids = {node_id for node_id, _, _ in self.placement}

    def __str__(self) -> str:
        return f"term {self.term} ({', '.join(sorted(self.names))})"

    @staticmethod
    def of(raw: bytes) -> Fact:
        term, epoch, parent, _, copies, members, _, start, _, changes, _, _, marks, *_ = msgpack.unpackb(raw)
        placement = sorted((node_id, zone, weight) for node_id, _, zone, weight, *_ in members)
        names, draining = [member[1] for member in members], {node_id for node_id, _ in marks}
        removed = {node_id: detail for node_id, _, kind, detail in changes if kind == "removed"}
        return Fact(raw, term, epoch, parent, start, placement, names, copies, draining, removed)

    @property
    def has_zones_enough(self) -> bool:
        return len({zone or node_id for node_id, zone, weight in self.placement if weight}) >= self.copies


class HistoryChecker:
    """One history, the one start rule, and terms that only grow."""

    def __init__(self) -> None:
        self.latest: Fact | None = None
        """The record that most recently became served anywhere."""
        self.facts: dict[bytes, Fact] = {}
        self.forced_from: set[bytes] = set()
        """The hashes of the records from which an operator has forced a start."""
        self.impersonated = False
        """Whether a copy of a directory has acted for the original, which no protocol could notice."""
        self.directories: defaultdict[str, list[Directory]] = defaultdict(list)
        """For each node id the original, and then its copies."""
        self.given_a_weight: set[str] = set()
        """The nodes whose drain an operator may have cancelled."""
        self._by_hash: dict[bytes, Fact] = {}
        self._history: dict[tuple[Fact, int], Fact] = {}
        self._notes: dict[tuple[bytes, int], bytes] = {}

    @property
    def branches(self) -> int:
        return len({branch for branch, _ in self._history})

    def learn(self, raw: bytes) -> Fact:
        if raw not in self.facts:
            self.facts[raw] = self._by_hash[hashlib.sha256(raw).digest()] = Fact.of(raw)
        return self.facts[raw]

    def storing(self, directory: Directory, incarnation: bytes, raw: bytes) -> None:
        self.learn(raw).stored_by.add(incarnation)
        self.impersonated |= directory is not self.directories[directory.node_id][0]

    def reopened(self, name: str, directory: Directory, served_term: int) -> None:
        term = self.facts[directory.served[-1]].term if directory.served else 0
        require(served_term >= term, "%s served term %d, and has forgotten it", name, term)

    def serving(self, name: str, directory: Directory, raw: bytes) -> None:
        fact = self.facts[raw]
        require(directory.node_id in fact.ids, "%s serves %s, and is no member of it", name, fact)
        if fact.branch is None:
            self._check_activation(fact)
            self.latest = fact
        if directory.served:
            before = self.facts[directory.served[-1]]
            require(fact.term > before.term, "%s serves %s after %s", name, fact, before)
            require(self.descends(fact, before), "G1: %s abandons %s for %s", name, before, fact)
        directory.served.append(raw)

    def note(self, name: str, directory: Directory, place: int, payload: bytes) -> None:
        """`place` counts the notes that the node has delivered since it last began to serve a record."""
        first = self._notes.setdefault((directory.served[-1], place), payload)
        require(first == payload or self.impersonated, "%s delivers %r in place of %r", name, payload, first)

    def needed_to_start(self) -> set[str]:
        """With all these gathered the cluster must start: the members of whatever may have run last."""
        term = self.latest.term if self.latest else 0
        later = [fact for fact in self.facts.values() if fact.term > term]
        return set().union(*(fact.ids for fact in (self.latest, *later) if fact))

    def descends(self, fact: Fact, earlier: Fact) -> bool:
        return self._ancestor(fact, earlier.term) is earlier

    def _ancestor(self, fact: Fact, term: int) -> Fact:
        while fact.term > term:
            fact = self._by_hash[fact.parent_hash]
        return fact

    def _check_activation(self, fact: Fact) -> None:
        """A record that is served was active, and so were all before it, back to a forced start."""
        parent = self._by_hash.get(fact.parent_hash)
        forced = fact.start == "forced"
        if parent and parent.branch is None and not forced:
            self._check_activation(parent)
        require(fact.term == (parent.term + 1 if parent else 1), "%s does not follow %s", fact, parent)
        require(len(fact.ids) == len(fact.placement), "%s holds a node twice", fact)
        require(not forced or fact.parent_hash in self.forced_from, "G2: nobody forced %s", fact)
        fact.branch = parent.branch if parent and not forced else fact
        assert fact.branch
        rival = self._history.setdefault((fact.branch, fact.term), fact)
        require(rival is fact or self.impersonated, "G1: a fork, of %s and %s", rival, fact)
        if parent:
            epoch = parent.epoch + (fact.placement != parent.placement)
            require(fact.epoch == epoch, "%s has the epoch number %d, not %d", fact, fact.epoch, epoch)
            self._check_drains(fact, parent)
            continues = not fact.stored_by.isdisjoint(parent.stored_by)
            require(
                continues or forced or parent.ids <= fact.ids, "G2: %s starts without all of %s", fact, parent
            )
        for node_id in sorted(fact.ids):
            synced = any(copy.has_synced(fact.raw) for copy in self.directories[node_id])
            require(synced, "%s is served, and one of its members has not synced it", fact)

    def _check_drains(self, fact: Fact, parent: Fact) -> None:
        weighted = {node_id for node_id, _, weight in fact.placement if weight}
        require(weighted.isdisjoint(fact.draining), "%s gives a share to a node that is draining", fact)
        dropped = parent.draining - fact.draining - fact.removed.keys() - self.given_a_weight
        require(not dropped, "%s forgets a drain", fact)
        require(fact.draining.isdisjoint(fact.removed), "%s drains a node that it has removed", fact)
        for node_id in (node_id for node_id, why in fact.removed.items() if why.endswith(f"by {DRAINER}")):
            require(self._was_emptied(node_id, parent), "%s removes a node that was not emptied", fact)

    def _was_emptied(self, node_id: str, fact: Fact) -> bool:
        """Whether all members of one placement have recovered since the node was last marked."""
        recovered: defaultdict[int, set[str]] = defaultdict(set)
        marked: list[Fact] = []
        while fact.term > 1:
            recovered[fact.epoch] |= fact.recovered
            if node_id in fact.draining and (not marked or marked[-1].term == fact.term + 1):
                marked.append(fact)
            elif not marked:
                return False
            fact = self._by_hash[fact.parent_hash]
        return any(
            node_id in each.ids and each.has_zones_enough and each.ids <= recovered[each.epoch]
            for each in marked
        )


@dataclass(eq=False)
class Hold:
    """A client's belief that it holds a lock."""

    client: str
    lock: str
    shared: bool
    token: int
    until: float


class LockChecker:
    """Never an exclusive holder beside another holder, and tokens that only grow."""

    def __init__(self) -> None:
        self.holds: list[Hold] = []

    def granted(self, hold: Hold, now: float) -> None:
        for earlier in self._conflicting(hold):
            require(earlier.until <= now, "%s and %s both hold %r", earlier.client, hold.client, hold.lock)
            require(earlier.token < hold.token, "the token %x comes after %x", hold.token, earlier.token)
        require(all(each.token != hold.token for each in self.holds), "the token %x is reused", hold.token)
        self.holds.append(hold)

    def extended(self, hold: Hold) -> None:
        """A lease that was on its way may say that a lock is safe, though it has passed on."""
        if hold in self.holds:
            for other in self._conflicting(hold):
                require(
                    other.token <= hold.token, "%s and %s both hold %r", hold.client, other.client, hold.lock
                )

    def _conflicting(self, hold: Hold) -> Iterable[Hold]:
        return (each for each in self.holds if each.lock == hold.lock and not (each.shared and hold.shared))
