"""One seeded life of a cluster: first faults, for safety, and then calm, in which all must heal.

The group is a stand-in that promises only one history. It tells members of a term late, and leaves those that
it has dropped serving in their old one.
"""

from collections.abc import Callable
from functools import partial

from sheepgroup.client.store_rules import shard_of
from sheepgroup.store.core.peering import Term
from sheepgroup.store.options import StoreOptions
from sheepgroup.store.placement import Layout, Seat
from sheepgroup.testing.linearizability import check_history
from sheepgroup.testing.simulation.store.clients import Clients
from sheepgroup.testing.simulation.store.host import Host, Site
from sheepgroup.testing.simulation.world import Violation, World

BUSY_KEYS = ("a", "b", "d")
KEPT_KEYS = ("kept 1", "kept 2", "kept 4")
DOOMED_KEYS = ("doomed 1", "doomed 2", "doomed 4")
"""Each is deleted at some time, and never written again."""
ALL_KEYS = (*BUSY_KEYS, *KEPT_KEYS, *DOOMED_KEYS)


class Cluster:
    def __init__(self, site: Site, hosts: int, copies: int) -> None:
        self.site, self.world, self.random, self.copies = site, site.world, site.world.random, copies
        # The ids decide the placement.
        self.hosts = [Host(site, f"n{number}-{site.world.seed % 1000}") for number in range(hosts)]
        self.site.hosts = {host.id: host for host in self.hosts}
        self.weights = dict.fromkeys(self.site.hosts, 1.0)
        self.clients = Clients(self.site)
        self.members: list[Host] = []
        self.backups: dict[str, bytes] = {}
        # With three copies every set has two nodes or more, so one disk may be lost.
        self.casualty = self.copies == 3

    def new_term(self, members: list[Host], removed: tuple[str, ...] = ()) -> None:
        self.members = members
        seats = [Seat(host.id, "", self.weights[host.id]) for host in self.hosts if host in members]
        layout = Layout(seats, self.copies, self.site.shards)
        term = Term(len(self.site.log) + 1, 0, layout, {seat.id: seat.id for seat in seats}, removed)
        self.site.log.append(term)
        self.world.note("term %d: %s, removed %s", term.number, seats, removed)
        for host in members:
            if not host.up:
                host.start()
            self.world.after(self.site.delay(), host.guard(host.enter), term)

    def fault(self) -> None:
        host, chance = self.random.choice(self.hosts), self.random.random()
        if self.site.last_to_save and self.random.random() < 0.5:
            host, chance = self.site.last_to_save, chance * 0.4
        others = [each for each in self.members if each is not host] or self.members
        if chance < 0.15:
            self.crash(host)
            self.new_term(others)
        elif chance < 0.25:
            self.world.note("%s is paused", host.id)
            host.paused_until = self.world.now + self.random.random()
            self.new_term(others)
        elif chance < 0.35:
            self.site.cut_off = {each.id for each in self.hosts if self.random.random() < 0.2} | {host.id}
            self.world.note("cut off: %s", sorted(self.site.cut_off))
            self.new_term([each for each in self.members if each.id not in self.site.cut_off] or self.members)
        elif chance < 0.4:
            for each in self.hosts:
                self.crash(each)
            self.new_term(self.members)
        elif chance < 0.5:
            self.weights[host.id] = self.random.choice((0, 0.2, 1, 5))
            self.new_term(self.members)
        elif chance < 0.62:
            self.harm_disk(host, others)
        else:
            self.site.cut_off = set()
            wanted = self.random.choice((0.5, 0.8, 1))
            self.new_term([each for each in self.hosts if self.random.random() < wanted] or [host])

    def crash(self, host: Host) -> None:
        self.world.note("%s crashes", host.id)
        if host.up:
            host.crash()

    def harm_disk(self, host: Host, others: list[Host]) -> None:
        if not self.casualty or self.random.random() < 0.5:
            host.space.full = not host.space.full
            self.world.note("%s is full: %s", host.id, host.space.full)
            return
        if host in others:
            return
        self.casualty, harm = False, self.random.choice(("damaged", "emptied", "restored", "removed"))
        self.world.note("%s is %s", host.id, harm)
        if harm == "damaged":
            host.database.execute("UPDATE bodies SET data = CAST('999' || data AS BLOB)")
            host.database.commit()
            return
        self.crash(host)
        self.new_term(others, (host.id,) if harm == "removed" else ())
        host.replace_disk(len(self.site.log), self.backups.get(host.id) if harm == "restored" else None)

    def finish_operations(self) -> None:
        self.world.run(10, lambda: not self.clients.open)

    def check_listing(self, keys: list[str]) -> None:
        if keys != sorted(set(keys)) or [key for key in keys if key in KEPT_KEYS] != [*KEPT_KEYS]:
            raise Violation(f"a listing gave {keys}")

    def begin(self) -> None:
        self.new_term(self.hosts[: self.random.randint(self.copies, len(self.hosts))])
        self.world.run(0.02)
        for key in (*KEPT_KEYS, *DOOMED_KEYS, BUSY_KEYS[0]):
            self.clients.write(key)
        self.finish_operations()

    def misbehave(self) -> None:
        self.backups = {host.id: host.database.serialize() for host in self.hosts if self.casualty}
        self.site.trouble = self.random.choice((0, 0.02, 0.1))
        busy = BUSY_KEYS[: self.random.randint(1, len(BUSY_KEYS))]
        for _ in range(self.random.randint(4, 14)):
            self.fault()
            span = self.random.choice((0.01, 0.04, 0.06, 0.1, 0.5))
            self.use(span, busy)
            self.world.run(span)
            self.site.last_to_save = None
            if self.random.random() < 0.5:
                # The next fault meets a write that is on some replicas only.
                self.clients.write(self.random.choice(busy), conditional=self.random.random() < 0.5)
                self.world.run(0.03, lambda: self.site.last_to_save is not None)

    def use(self, span: float, busy: tuple[str, ...]) -> None:
        def sometime(action: Callable[..., None], *arguments: object) -> None:
            self.world.after(self.random.random() * span, action, *arguments)

        for _ in range(self.random.randint(0, 3)):
            sometime(self.clients.random_operation, self.random.choice(busy))
        sometime(self.clients.get, self.random.choice(busy))
        sometime(self.clients.get, self.random.choice(ALL_KEYS))
        if span > 0.1:
            self.world.after(0.04, partial(self.clients.write, delete=True), self.random.choice(DOOMED_KEYS))
        if self.random.random() < 0.2:
            sometime(self.clients.list, self.check_listing)

    def calm(self) -> None:
        self.site.trouble, self.site.cut_off = 0, set()
        for host in self.hosts:
            host.space.full = False
        # Without a new term, the old one's retries have to do the healing.
        if self.members != self.hosts or not all(self.weights.values()):
            self.weights = dict.fromkeys(self.weights, 1.0)
            self.new_term(self.hosts)
        self.world.run(1.6)
        self.finish_operations()
        for _ in range(100):
            if not self.untidiness():
                break
            self.world.run(0.5)
        else:
            raise Violation(self.untidiness())
        first = len(self.clients.history)
        for key in ALL_KEYS:
            self.clients.get(key)
        self.finish_operations()
        listed: list[str] = []
        self.clients.list(listed.extend)
        self.world.run(0.2)
        reads = self.clients.history[first:]
        if unserved := [read.key for read in reads if read.outcome != "ok"]:
            raise Violation(f"{unserved} cannot be read with every node back")
        if listed != sorted(read.key for read in reads if read.value is not None):
            raise Violation(f"the last listing gave {listed}")

    def untidiness(self) -> str:
        """Reads the databases themselves: each object on its replicas and nowhere else, and no tombstone."""
        copies: dict[str, dict[str, bytes]] = {}
        for host in self.hosts:
            for key, stamp, deleted, body in host.database.execute(
                "SELECT key, stamp, deleted_ms, body FROM objects"
            ):
                if deleted is not None or body < 0:
                    return f"{host.id} keeps a tombstone or a hollow row for {key!r}"
                copies.setdefault(key, {})[host.id] = stamp
            (unused,) = host.database.execute(
                "SELECT count(*) FROM bodies WHERE id NOT IN (SELECT body FROM objects)"
            )
            if unused[0]:
                return f"{host.id} keeps bytes that no row uses"
        for key, stamps in copies.items():
            replicas = self.site.log[-1].layout.replicas(shard_of(key, self.site.shards))
            if set(stamps) != set(replicas) or len(set(stamps.values())) > 1:
                return f"{key!r} belongs on {replicas}, and is {stamps}"
        return ""


def schedule(world: World) -> None:
    choose = world.random.choice
    copies = choose((1, 2, 2, 3, 3))
    options = StoreOptions(grace_s=choose((0, 0, 0.3, 5)), tombstone_s=choose((0, 0, 1)))
    cluster = Cluster(
        Site(world, options, shards=choose((1, 2))), min(copies + choose((0, 1, 2, 3)), 5), copies
    )
    try:
        cluster.begin()
        cluster.misbehave()
        cluster.calm()
        check_history(cluster.clients.history)
    finally:
        for host in cluster.hosts:
            host.crash()
            host.database.close()
