"""A seeded run in which whatever health or `can-stop` promises is tried at once."""

from sheepgroup.group.health import Facts, Health, assess, stop_refusal
from sheepgroup.store.messages import Lookup
from simulators.store.checks import check_copies
from simulators.store.schedule import ALL_KEYS, BUSY_KEYS, Scenario, random_scenario
from simulators.world import Violation, World

DETECTION_S = 4.0
"""The time in which a fault that starts no new term must show. The manual allows more."""


def health_schedule(world: World) -> None:
    with random_scenario(world) as scenario:
        scenario.begin()
        for _ in range(world.random.randint(3, 6)):
            _inject_and_wait(scenario)
            if scenario.env.monitor.wait(world.random.choice((0.05, 0.5)), _is_ok):
                _check_ok(scenario)
            if world.random.random() < 0.5:
                _stop_a_node_if_allowed(scenario)
        scenario.end()


def _is_ok(facts: Facts) -> bool:
    return assess(facts).health is Health.OK


def _inject_and_wait(scenario: Scenario) -> None:
    """Waits only for faults that take time to show. After others, `ok` must be true as soon as it is said."""
    cluster, env, random = scenario.cluster, scenario.env, scenario.random
    term, busy = len(env.log), random.random() < 0.3
    if busy:
        env.trouble = random.choice((0, 0.1))
        scenario.use(0.05, BUSY_KEYS)
        scenario.world.run(0.04)
    if random.random() < 0.1:
        scenario.faults.block_storage_port(random.choice(cluster.members))
    else:
        scenario.faults.inject()
    env.trouble = 0
    cluster.finish_operations()
    for host in cluster.hosts:
        host.disk.fails_next_sync = False
    if not all(host.joined for host in cluster.members):
        cluster.new_term(cluster.members)
    hindered = any(
        host.id in env.cut_off or host.paused_until > scenario.world.now for host in cluster.members
    )
    if busy or hindered or scenario.faults.damaged or env.monitor.table.first_term <= term:
        if scenario.faults.damaged:
            _scrub(scenario)
        scenario.world.run(DETECTION_S)


def _scrub(scenario: Scenario) -> None:
    """Health promises nothing about damage that no read or scrub has met."""
    scenario.world.run(1.1)
    for host in scenario.cluster.members:
        host.disk.handle([Lookup(key, with_data=True) for key in ALL_KEYS])
        host.core.after_disk_work()


def _check_ok(scenario: Scenario) -> None:
    scenario.world.note("health is ok")
    # First, since a read would repair what it finds lacking.
    versions = {key: check_copies(scenario.cluster, key) for key in ALL_KEYS}
    _read_and_write(scenario, "health is ok", versions)


def _stop_a_node_if_allowed(scenario: Scenario) -> None:
    cluster, monitor = scenario.cluster, scenario.env.monitor
    if allowed := [host for host in cluster.members if not stop_refusal(monitor.facts, host.id)]:
        host = scenario.random.choice(allowed)
        host.stop()
        cluster.new_term(cluster.without(host))
        monitor.wait(2, lambda facts: not assess(facts).settling)
        _read_and_write(scenario, f"{host.id} was allowed to stop")


def _read_and_write(scenario: Scenario, promise: str, versions: dict[str, bytes] | None = None) -> None:
    clients = scenario.clients
    clients.has_latest_map = True
    for operate in (clients.get, clients.write):
        first = len(clients.history)
        for key in ALL_KEYS:
            operate(key)
        scenario.cluster.finish_operations()
        if failed := [each for each in clients.history[first:] if each.outcome != "ok"]:
            raise Violation(f"{promise}, but {failed[0]} failed")
        if versions and (wrong := [key for key in ALL_KEYS if clients.version_seen(key) != versions[key]]):
            raise Violation(f"{promise}, but the replicas did not have the value of {wrong}")
        versions = None
    clients.has_latest_map = False
