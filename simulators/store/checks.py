"""What must hold of the disks and of the clients' history, judged without the store's own reasoning."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Literal, get_args

from sheepgroup.store_protocol import shard_of
from sheepgroup.testing.linearizability import NotLinearizable, Operation, check_history
from simulators.store.cluster import Cluster
from simulators.store.host import Environment
from simulators.world import Violation

LossKind = Literal["lost", "rolled back", "left out"]
_LOSS_KINDS: tuple[LossKind, ...] = get_args(LossKind)


class Losses:
    """A key may go back to an older value only at a moment when every disk of one of its sets is lost.

    A disk that goes back to a backup or a snapshot is lost. The one exception is a forced start, which puts
    its trust in a snapshot if it leaves out all the set's other disks.
    """

    def __init__(self, env: Environment, copies: int) -> None:
        self._env, self._least = env, (copies + 1) // 2
        self._through: dict[tuple[LossKind, str], int] = {}
        """The last term in which each node suffered each kind of loss."""
        self._times: defaultdict[int, list[float]] = defaultdict(list)
        self._forced_at: dict[int, float] = {}
        """Since when a shard may show a snapshot's values, or newer ones, as the left-out nodes return."""

    def fatal(self, nodes: Iterable[str], kind: LossKind = "lost") -> list[int]:
        """The shards that may lose data if these nodes suffer this kind of loss."""
        going = set(nodes)
        through = self._through | {(kind, node): len(self._env.log) for node in going}
        return sorted(
            {
                shard
                for shard, replicas, kinds in self._sets(through)
                if going.intersection(replicas)
                and (_is_forced(kinds) or (kind != "left out" and all(each - {"left out"} for each in kinds)))
            }
        )

    def _sets(
        self, through: dict[tuple[LossKind, str], int]
    ) -> Iterator[tuple[int, tuple[str, ...], list[set[LossKind]]]]:
        """Each set that may have served, with what has since become of each of its nodes."""
        for shard, term in itertools.product(range(self._env.shards), self._env.log):
            if len(replicas := term.layout.replicas(shard)) >= self._least:
                kinds = [
                    {f for f in _LOSS_KINDS if through.get((f, node), 0) >= term.number} for node in replicas
                ]
                yield shard, replicas, kinds

    def lose(self, nodes: Iterable[str], kind: LossKind = "lost") -> None:
        self._through |= {(kind, node): len(self._env.log) for node in nodes}
        for shard, _, kinds in self._sets(self._through):
            if _is_forced(kinds):
                self._forced_at.setdefault(shard, self._env.world.now)

    def fork(self, term: int) -> None:
        self._through = {each: min(through, term) for each, through in self._through.items()}

    def excuse(self, shards: Iterable[int]) -> None:
        """No operation may be under way."""
        self._env.world.run(0.001)
        for shard in shards:
            self._env.world.note("shard %d may go back", shard)
            self._times[shard].append(self._env.world.now)
        self._env.world.run(0.001)

    def excused(self, key: str) -> list[float]:
        return self._times[shard_of(key, self._env.shards)]

    def check(self, history: list[Operation]) -> None:
        for key in dict.fromkeys(operation.key for operation in history):
            end = self._forced_at.get(shard_of(key, self._env.shards), math.inf)
            operations = [each for each in history if each.key == key and each.began < end]
            try:
                check_history(operations)
            except NotLinearizable:
                choices = itertools.product(*(_steps_back(operations, time) for time in self.excused(key)))
                if not any(_explains([*operations, *filter(None, steps)]) for steps in choices):
                    raise


def _is_forced(kinds: list[set[LossKind]]) -> bool:
    """Whether a set has a snapshot among its disks, and only nodes that were left out could correct it."""
    return all(kinds) and {"left out"} in kinds and any("rolled back" in each for each in kinds)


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
    for term in cluster.env.log:
        for host in (cluster.env.hosts[node] for node in term.removed):
            older = host.disk.database.execute(
                "SELECT key FROM objects WHERE stamp < ?", (term.fence.to_bytes(6),)
            )
            if host.up and host.router.fence > term.fence and (keys := older.fetchall()):
                raise Violation(f"{host.id} has {keys} from before it was removed")


def check_copies(cluster: Cluster, key: str) -> bytes:
    """The key's version, or b"" if it has no value. It must have all its copies, with their bytes."""
    env = cluster.env
    hosts = [env.hosts[node] for node in env.log[-1].layout.replicas(shard_of(key, env.shards))]
    if len({host.zone or host.id for host in hosts}) != cluster.copies:
        raise Violation(f"health is ok, but {key!r} has only {len(hosts)} replicas")
    entries = [host.disk.index.find(key) for host in hosts]
    versions = {entry.row.version if entry and not entry.row.deleted else b"" for entry in entries}
    if len(versions) > 1 or any(entry and entry.body < 0 for entry in entries):
        raise Violation(f"health is ok, but the replicas of {key!r} have {entries}")
    return versions.pop()


def without_bytes(cluster: Cluster) -> list[str]:
    """The keys that some node knows, and whose bytes none has."""
    query = "SELECT key, body FROM objects"
    rows = [row for host in cluster.hosts for row in host.disk.database.execute(query)]
    return sorted({key for key, body in rows if body < 0} - {key for key, body in rows if body >= 0})


def placement_error(cluster: Cluster) -> str:
    """Reads the databases themselves: each object on its replicas and nowhere else, and no tombstone."""
    env = cluster.env
    copies: defaultdict[str, dict[str, bytes]] = defaultdict(dict)
    for host in cluster.hosts:
        execute = host.disk.database.execute
        for key, stamp, deleted, body in execute("SELECT key, stamp, deleted_ms, body FROM objects"):
            if deleted is not None or body < 0:
                return f"{host.id} keeps a tombstone or a row without bytes for {key!r}"
            if not host.weight:
                return f"{host.id} keeps {key!r}, though its weight is 0"
            copies[key][host.id] = stamp
        if execute("SELECT 1 FROM bodies WHERE id NOT IN (SELECT body FROM objects)").fetchall():
            return f"{host.id} keeps bytes that no row uses"
    for key, stamps in copies.items():
        replicas = env.log[-1].layout.replicas(shard_of(key, env.shards))
        if set(stamps) != set(replicas) or len(set(stamps.values())) > 1:
            return f"{key!r} belongs on {replicas}, and is {stamps}"
        if not len(stamps) == len({env.hosts[node].zone or node for node in stamps}) == cluster.copies:
            return f"{key!r} is on {sorted(stamps)}, which are not {cluster.copies} zones"
    return ""
