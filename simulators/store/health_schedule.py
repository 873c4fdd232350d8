"""A seeded run in which whatever health or `can-stop` promises is tried at once."""

from sheepgroup.group.health import Facts, Health, assess, stop_refusal
from sheepgroup.store.messages import Lookup
from simulators.store.checks import check_copies
from simulators.store.schedule import ALL_KEYS, BUSY_KEYS, Life, random_life
from simulators.world import Violation, World

DETECTION_S = 4.0
"""The time in which a fault that starts no new term must show. The manual allows more."""


def health_schedule(world: World) -> None:
    with random_life(world) as life:
        life.begin()
        for _ in range(world.random.randint(3, 6)):
            _strike_and_wait(life)
            if life.site.monitor.wait(world.random.choice((0.05, 0.5)), _is_ok):
                _check_ok(life)
            if world.random.random() < 0.5:
                _stop_a_node_if_allowed(life)
        life.end()


def _is_ok(facts: Facts) -> bool:
    return assess(facts).health is Health.OK


def _strike_and_wait(life: Life) -> None:
    """Waits only for faults that take time to show. After others, `ok` must be true as soon as it is said."""
    cluster, site, random = life.cluster, life.site, life.random
    term, busy = len(site.log), random.random() < 0.3
    if busy:
        site.trouble = random.choice((0, 0.1))
        life.use(0.05, BUSY_KEYS)
        life.world.run(0.04)
    if random.random() < 0.1:
        life.faults.block_storage_port(random.choice(cluster.members))
    else:
        life.faults.strike()
    site.trouble = 0
    cluster.finish_operations()
    for host in cluster.hosts:
        host.disk.fails_next_sync = False
    if not all(host.seated for host in cluster.members):
        cluster.new_term(cluster.members)
    hindered = any(host.id in site.cut_off or host.paused_until > life.world.now for host in cluster.members)
    if busy or hindered or life.faults.damaged or site.monitor.table.first_term <= term:
        if life.faults.damaged:
            _scrub(life)
        life.world.run(DETECTION_S)


def _scrub(life: Life) -> None:
    """Health promises nothing about damage that no read or scrub has met."""
    life.world.run(1.1)
    for host in life.cluster.members:
        host.disk.handle([Lookup(key, with_data=True) for key in ALL_KEYS])
        host.core.after_disk_work()


def _check_ok(life: Life) -> None:
    life.world.note("health is ok")
    # First, since a read would repair what it finds lacking.
    versions = {key: check_copies(life.cluster, key) for key in ALL_KEYS}
    _read_and_write(life, "health is ok", versions)


def _stop_a_node_if_allowed(life: Life) -> None:
    cluster, monitor = life.cluster, life.site.monitor
    if allowed := [host for host in cluster.members if not stop_refusal(monitor.facts, host.id)]:
        host = life.random.choice(allowed)
        host.stop()
        cluster.new_term(cluster.without(host))
        monitor.wait(2, lambda facts: not assess(facts).settling)
        _read_and_write(life, f"{host.id} was allowed to stop")


def _read_and_write(life: Life, promise: str, versions: dict[str, bytes] | None = None) -> None:
    clients = life.clients
    clients.has_latest_map = True
    for operate in (clients.get, clients.write):
        first = len(clients.history)
        for key in ALL_KEYS:
            operate(key)
        life.cluster.finish_operations()
        if failed := [each for each in clients.history[first:] if each.outcome != "ok"]:
            raise Violation(f"{promise}, but {failed[0]} failed")
        if versions and (wrong := [key for key in ALL_KEYS if clients.version_seen(key) != versions[key]]):
            raise Violation(f"{promise}, but the replicas did not have the value of {wrong}")
        versions = None
    clients.has_latest_map = False
