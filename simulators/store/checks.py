"""What must hold of the disks and of the clients' history, judged without the store's own reasoning."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Literal, get_args

from sheepgroup.store_protocol import shard_of
from sheepgroup.testing.linearizability import NotLinearizable, Operation, check_history
from simulators.store.cluster import Cluster
from simulators.store.host import Site
from simulators.world import Violation

Fate = Literal["lost", "rolled back", "left out"]
_FATES: tuple[Fate, ...] = get_args(Fate)


class Losses:
    """A key may go back to an older value only at a moment when every disk of one of its sets is lost.

    A disk that goes back to a backup or a snapshot is lost. The one exception is a forced start, which puts
    its trust in a snapshot if it leaves out all the set's other disks.
    """

    def __init__(self, site: Site, copies: int) -> None:
        self._site, self._least = site, (copies + 1) // 2
        self._through: dict[tuple[Fate, str], int] = {}
        """The last term in which each node met each fate."""
        self._times: defaultdict[int, list[float]] = defaultdict(list)
        self._forced_at: dict[int, float] = {}
        """Since when a shard may show a snapshot's values, or newer ones, as the left-out nodes return."""

    def fatal(self, nodes: Iterable[str], fate: Fate = "lost") -> list[int]:
        """The shards that may lose data if these nodes meet the fate."""
        going = set(nodes)
        through = self._through | {(fate, node): len(self._site.log) for node in going}
        return sorted(
            {
                shard
                for shard, replicas, fates in self._sets(through)
                if going.intersection(replicas)
                and (_is_forced(fates) or (fate != "left out" and all(each - {"left out"} for each in fates)))
            }
        )

    def _sets(
        self, through: dict[tuple[Fate, str], int]
    ) -> Iterator[tuple[int, tuple[str, ...], list[set[Fate]]]]:
        """Each set that may have served, with what has since become of each of its nodes."""
        for shard, term in itertools.product(range(self._site.shards), self._site.log):
            if len(replicas := term.layout.replicas(shard)) >= self._least:
                fates = [{f for f in _FATES if through.get((f, node), 0) >= term.number} for node in replicas]
                yield shard, replicas, fates

    def lose(self, nodes: Iterable[str], fate: Fate = "lost") -> None:
        self._through |= {(fate, node): len(self._site.log) for node in nodes}
        for shard, _, fates in self._sets(self._through):
            if _is_forced(fates):
                self._forced_at.setdefault(shard, self._site.world.now)

    def fork(self, term: int) -> None:
        self._through = {each: min(through, term) for each, through in self._through.items()}

    def excuse(self, shards: Iterable[int]) -> None:
        """No operation may be under way."""
        self._site.world.run(0.001)
        for shard in shards:
            self._site.world.note("shard %d may go back", shard)
            self._times[shard].append(self._site.world.now)
        self._site.world.run(0.001)

    def excused(self, key: str) -> list[float]:
        return self._times[shard_of(key, self._site.shards)]

    def check(self, history: list[Operation]) -> None:
        for key in dict.fromkeys(operation.key for operation in history):
            end = self._forced_at.get(shard_of(key, self._site.shards), math.inf)
            operations = [each for each in history if each.key == key and each.began < end]
            try:
                check_history(operations)
            except NotLinearizable:
                choices = itertools.product(*(_steps_back(operations, time) for time in self.excused(key)))
                if not any(_explains([*operations, *filter(None, steps)]) for steps in choices):
                    raise


def _is_forced(fates: list[set[Fate]]) -> bool:
    """Whether a set has a snapshot among its disks, and only nodes that were left out could correct it."""
    return all(fates) and {"left out"} in fates and any("rolled back" in each for each in fates)


def _steps_back(operations: list[Operation], time: float) -> list[Operation | None]:
    """What may have become of the key at that time: nothing, no value, or any earlier one."""
    earlier = [each.value for each in operations if each.kind == "put" and each.began < time]
    named = {value for each in operations if each.began > time for value in (each.value, each.expected)}
    values = [None, *(v for v in earlier if v in named), *[v for v in earlier if v not in named][:1]]
    return [None, *(Operation(operations[0].key, "put", time, v, ended=time, outcome="ok") for v in values)]


def _explains(operations: list[Operation]) -> bool:
    try:
        check_history(operations)
    except NotLinearizable:
        return False
    return True


def check_removals(cluster: Cluster) -> None:
    """A node that was given up comes back with nothing."""
    for term in cluster.site.log:
        for host in (cluster.site.hosts[node] for node in term.removed):
            older = host.disk.database.execute(
                "SELECT key FROM objects WHERE stamp < ?", (term.fence.to_bytes(6),)
            )
            if host.up and host.router.fence > term.fence and (keys := older.fetchall()):
                raise Violation(f"{host.id} has {keys} from before it was removed")


def check_copies(cluster: Cluster, key: str) -> bytes:
    """The key's version, or b"" if it has no value. It must have all its copies, with their bytes."""
    site = cluster.site
    hosts = [site.hosts[node] for node in site.log[-1].layout.replicas(shard_of(key, site.shards))]
    if len({host.zone or host.id for host in hosts}) != cluster.copies:
        raise Violation(f"health is ok, but {key!r} has only {len(hosts)} replicas")
    entries = [host.disk.shelf.find(key) for host in hosts]
    versions = {entry.row.version if entry and not entry.row.deleted else b"" for entry in entries}
    if len(versions) > 1 or any(entry and entry.body < 0 for entry in entries):
        raise Violation(f"health is ok, but the replicas of {key!r} have {entries}")
    return versions.pop()


def without_bytes(cluster: Cluster) -> list[str]:
    """The keys that some node knows, and whose bytes none has."""
    query = "SELECT key, body FROM objects"
    rows = [row for host in cluster.hosts for row in host.disk.database.execute(query)]
    return sorted({key for key, body in rows if body < 0} - {key for key, body in rows if body >= 0})


def untidiness(cluster: Cluster) -> str:
    """Reads the databases themselves: each object on its replicas and nowhere else, and no tombstone."""
    site = cluster.site
    copies: defaultdict[str, dict[str, bytes]] = defaultdict(dict)
    for host in cluster.hosts:
        execute = host.disk.database.execute
        for key, stamp, deleted, body in execute("SELECT key, stamp, deleted_ms, body FROM objects"):
            if deleted is not None or body < 0:
                return f"{host.id} keeps a tombstone or a hollow row for {key!r}"
            if not host.weight:
                return f"{host.id} keeps {key!r}, though its weight is 0"
            copies[key][host.id] = stamp
        if execute("SELECT 1 FROM bodies WHERE id NOT IN (SELECT body FROM objects)").fetchall():
            return f"{host.id} keeps bytes that no row uses"
    for key, stamps in copies.items():
        replicas = site.log[-1].layout.replicas(shard_of(key, site.shards))
        if set(stamps) != set(replicas) or len(set(stamps.values())) > 1:
            return f"{key!r} belongs on {replicas}, and is {stamps}"
        if not len(stamps) == len({site.hosts[node].zone or node for node in stamps}) == cluster.copies:
            return f"{key!r} is on {sorted(stamps)}, which are not {cluster.copies} zones"
    return ""
