"""One seeded run: first faults, in which the cluster must stay safe, then calm, in which it must heal."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from sheepgroup.store.options import StoreOptions
from simulators.store.checks import check_removals
from simulators.store.cluster import Cluster
from simulators.store.faults import WATCHED_KEY, ZONES, Faults, Harm
from simulators.store.host import Environment
from simulators.world import Violation, World

BUSY_KEYS = (WATCHED_KEY, "b", "d")
KEPT_KEYS = ("kept 1", "kept 2", "kept 4")
DOOMED_KEYS = ("doomed 1", "doomed 2", "doomed 4")
"""Each is deleted at some time, and never written again."""
ALL_KEYS = (*BUSY_KEYS, *KEPT_KEYS, *DOOMED_KEYS)


class Scenario:
    def __init__(self, cluster: Cluster, harm: Harm) -> None:
        self.cluster, self.env, self.clients = cluster, cluster.env, cluster.clients
        self.world, self.random = cluster.world, cluster.world.random
        self.faults = Faults(cluster, harm)

    def begin(self) -> None:
        hosts = self.cluster.hosts
        if self.random.random() < 0.3:
            for host in hosts[self.cluster.copies - 1 :]:
                host.zone, host.weight = self.random.choice(ZONES), self.random.choice((0.2, 1, 5))
        self.cluster.new_term(hosts[: self.random.randint(self.cluster.copies, len(hosts))])
        self.world.run(0.02)
        for key in (*KEPT_KEYS, *DOOMED_KEYS, BUSY_KEYS[0]):
            self.clients.write(key)
        self.cluster.finish_operations()

    def inject_faults(self) -> None:
        self.env.trouble = self.random.choice((0, 0.02, 0.1))
        busy = BUSY_KEYS[: self.random.randint(1, len(BUSY_KEYS))]
        self.faults.back_up(self.random.choice(self.cluster.members))
        for _ in range(self.random.randint(4, 14)):
            self.faults.inject()
            span = self.random.choice((0.01, 0.04, 0.06, 0.1, 0.5))
            self.use(span, busy)
            self.world.run(span)
            check_removals(self.cluster)
            self.env.last_to_save = None
            if self.random.random() < 0.5:
                # The next fault meets a write that is on some replicas only.
                self.clients.write(self.random.choice(busy), conditional=self.random.random() < 0.5)
                self.world.run(0.03, lambda: self.env.last_to_save is not None)

    def use(self, span: float, busy: tuple[str, ...]) -> None:
        def sometime(action: Callable[..., None], *arguments: object) -> None:
            self.world.after(self.random.random() * span, action, *arguments)

        for _ in range(self.random.randint(0, 3)):
            sometime(self.clients.random_operation, self.random.choice(busy))
        sometime(self.clients.get, self.random.choice(busy))
        sometime(self.clients.get, self.random.choice(ALL_KEYS))
        sometime(self.faults.back_up, self.random.choice(self.cluster.members))
        if span > 0.1:
            self.world.after(0.04, partial(self.clients.write, delete=True), self.random.choice(DOOMED_KEYS))
        if self.random.random() < 0.2:
            sometime(self.clients.list, self.check_listing)

    def check_listing(self, keys: list[str]) -> None:
        missing = [key for key in KEPT_KEYS if key not in keys and not self.faults.losses.excused(key)]
        if missing or keys != sorted(set(keys)):
            raise Violation(f"a listing gave {keys}")

    def read_everything(self) -> None:
        first = len(self.clients.history)
        for key in ALL_KEYS:
            self.clients.get(key)
        self.cluster.finish_operations()
        listed: list[str] = []
        self.clients.list(listed.extend)
        self.world.run(0.2)
        reads = self.clients.history[first:]
        if unserved := [read.key for read in reads if read.outcome != "ok"]:
            raise Violation(f"{unserved} cannot be read with every node back")
        if listed != sorted(read.key for read in reads if read.value is not None):
            raise Violation(f"the last listing gave {listed}")

    def end(self) -> None:
        self.faults.heal()
        self.read_everything()
        self.faults.losses.check(self.clients.history)


def schedule(world: World) -> None:
    with random_scenario(world) as scenario:
        scenario.begin()
        scenario.inject_faults()
        scenario.end()


@contextmanager
def random_scenario(world: World) -> Iterator[Scenario]:
    choose = world.random.choice
    copies = choose((1, 2, 2, 3, 3))
    options = StoreOptions(grace_s=choose((0, 0, 0.3, 5)), tombstone_s=choose((0, 0, 1)))
    env = Environment(world, options, shards=choose((1, 2)))
    # With three copies every set has two nodes or more, so one may be damaged.
    harms: tuple[Harm, ...] = (
        "none",
        "damage" if copies == 3 else "none",
        "survivable",
        "survivable",
        "fatal",
    )
    scenario = Scenario(Cluster(env, min(max(copies + choose((0, 1, 2, 3)), 2), 5), copies), choose(harms))
    scenario.cluster.drops_for_silence = world.seed % 5 in (0, 2)
    try:
        yield scenario
    finally:
        for host in env.hosts.values():
            host.crash()
            host.disk.database.close()
