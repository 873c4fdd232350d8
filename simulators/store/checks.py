"""What must hold of the disks and of the clients' history, judged without the store's own reasoning."""

import itertools
from collections import defaultdict
from collections.abc import Iterable

from sheepgroup.client.store_rules import shard_of
from sheepgroup.testing.linearizability import NotLinearizable, Operation, check_history
from simulators.store.cluster import Cluster
from simulators.store.host import Site
from simulators.world import Violation


class Losses:
    """A key may go back to an older value only at a moment when every disk of one of its sets is lost."""

    def __init__(self, site: Site, copies: int) -> None:
        self._site, self._least = site, (copies + 1) // 2
        self._lost_through: dict[str, int] = {}
        self._times: defaultdict[int, list[float]] = defaultdict(list)

    def fatal(self, nodes: Iterable[str]) -> list[int]:
        """The shards that may lose data with the disks of these nodes."""
        going = dict.fromkeys(nodes, len(self._site.log))
        lost_through = self._lost_through | going

        def wiped(replicas: tuple[str, ...], term: int) -> bool:
            all_lost = all(lost_through.get(node, 0) >= term for node in replicas)
            return all_lost and len(replicas) >= self._least and any(node in going for node in replicas)

        return [
            shard
            for shard in range(self._site.shards)
            if any(wiped(term.layout.replicas(shard), term.number) for term in self._site.log)
        ]

    def lose(self, nodes: Iterable[str]) -> None:
        self._lost_through |= dict.fromkeys(nodes, len(self._site.log))

    def fork(self, term: int) -> None:
        self._lost_through = {node: min(through, term) for node, through in self._lost_through.items()}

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
            operations = [each for each in history if each.key == key]
            try:
                check_history(operations)
            except NotLinearizable:
                choices = itertools.product(*(_steps_back(operations, time) for time in self.excused(key)))
                if not any(_explains([*operations, *filter(None, steps)]) for steps in choices):
                    raise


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
            older = host.database.execute(
                "SELECT key FROM objects WHERE stamp < ?", (term.fence.to_bytes(6),)
            )
            if host.up and host.router.fence > term.fence and (keys := older.fetchall()):
                raise Violation(f"{host.id} has {keys} from before it was removed")


def without_bytes(cluster: Cluster) -> list[str]:
    """The keys that some node knows, and whose bytes none has."""
    query = "SELECT key, body FROM objects"
    rows = [row for host in cluster.hosts for row in host.database.execute(query)]
    return sorted({key for key, body in rows if body < 0} - {key for key, body in rows if body >= 0})


def untidiness(cluster: Cluster) -> str:
    """Reads the databases themselves: each object on its replicas and nowhere else, and no tombstone."""
    site = cluster.site
    copies: defaultdict[str, dict[str, bytes]] = defaultdict(dict)
    for host in cluster.hosts:
        execute = host.database.execute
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
