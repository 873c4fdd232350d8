"""One schedule: a storm, in which nothing may go wrong, and a calm, in which the cluster must come back."""

import math
from collections.abc import Callable, Sequence

from sheepgroup.group.status import Status, status_report_of
from simulators.group import operator
from simulators.group.checkers import require
from simulators.group.clients import LockClient
from simulators.group.host import Machine, Network, Site
from simulators.group.model import ModelNetwork
from simulators.group.storm import Storm
from simulators.world import World

PATIENCE_S = 30.0
LOOK_EVERY_S = 0.25
REPAIRS = 8


def schedule(world: World, make_network: Callable[[World], Network] = ModelNetwork) -> Site:
    site, chance = Site(world, make_network(world)), world.random
    site.disk_latency_s = chance.choice((0.001, 0.01, 0.1))
    for _ in range(chance.choice((2, 3, 3, 3, 4, 5))):
        site.add_machine(timeout_s=chance.choice((1.0, 1.0, 1.0, 2.5)))
    for machine in chance.sample(site.machines, chance.randint(1, len(site.machines))):
        machine.start()
    if chance.random() < 0.9:
        _format(site)
    Storm(site).blow(chance.randint(5, 20))
    calm(site)
    return site


def calm(site: Site) -> None:
    site.world.note("--- the faults end ---")
    site.network.calm()
    for machine in site.machines:
        machine.is_slow = False
        for file in machine.directory.files:
            file.full = file.failing = False
        if machine.process:
            machine.process.resume()
        elif machine.directory.uncut:
            machine.start()  # Shows whether its directory is lost.
    site.world.run(4.0)  # Hung disks answer, and those that were stopping exit.
    _expect_rest(site)
    history = site.history
    needed = history.needed_to_start()
    ids = [machine.directory.node_id for machine in site.machines]
    copied = any(len(copies) > 1 for copies in history.directories.values())
    if history.latest and needed <= set(ids) and not copied and not site.rivals_possible:
        gathered = [each for each in site.machines if each.process or each.directory.node_id in needed]
        _expect_running(site, gathered, "G2: all of the last record are gathered")
        _expect_running(site, site.machines, "the rest are back")
    else:
        _repair(site)
    if site.locks.holds:
        _expect_lock(site)


def all_run(machines: Sequence[Machine]) -> bool:
    """Whether these serve one record, of which they are the members."""
    if not all(each.process and each.process.status is Status.RUNNING for each in machines):
        return False
    last = {each.directory.served[-1] for each in machines}
    members = machines[0].site.history.facts[last.pop()].ids
    return not last and members == {each.directory.node_id for each in machines}


def wait(site: Site, condition: Callable[[], object], patience_s: float = PATIENCE_S) -> bool:
    end = site.world.now + patience_s
    while not condition():
        if site.world.now >= end:
            return False
        site.world.run(LOOK_EVERY_S)
    return True


def _format(site: Site) -> None:
    first = site.processes[0]
    wait(site, lambda: first.status is Status.UNFORMATTED)
    operator.format_cluster(first)


def _start_in_any_order(site: Site, machines: Sequence[Machine]) -> None:
    chance = site.world.random
    for machine in chance.sample(machines, len(machines)):
        if not machine.process:
            machine.start()
            site.world.run(chance.choice((0, 0, 0.1)))


def _settles(site: Site, machines: Sequence[Machine], patience_s: float) -> bool:
    def started_and_running() -> bool:
        # An order to stop may still have been on its way.
        _start_in_any_order(site, [machine for machine in machines if not machine.refused])
        if not all_run(machines):
            return False
        last = site.history.facts[machines[0].directory.served[-1]]
        return not (last.draining & last.ids and last.has_zones_enough)  # Such a drain must end.

    return wait(site, started_and_running, patience_s)


def _expect_rest(site: Site) -> None:
    """The nodes that are up must agree on a status, before a restart of the others can help them to."""

    def agreed() -> bool:
        statuses = {process.status for process in site.processes} - {Status.ISOLATED}
        return len(statuses) <= 1 and statuses.isdisjoint((Status.CHANGING, Status.SHUTDOWN))

    if not wait(site, agreed):
        require(False, "the nodes that are up do not agree: %s", _reasons(site))


def _expect_running(site: Site, machines: Sequence[Machine], why: str) -> None:
    if not _settles(site, machines, PATIENCE_S):
        require(False, "%s, and the cluster does not run: %s", why, _reasons(site))


def _repair(site: Site) -> None:
    """A directory is lost or copied, or histories have parted: only an operator can mend that."""
    for _ in range(REPAIRS):
        if _settles(site, site.machines, 6.0):
            return
        for machine in site.machines:
            if machine.refused:
                site.world.note("the operator resets %s", machine.name)
                machine.wipe()
                machine.start()
        if site.rivals_possible or site.history.impersonated:
            _stop_rivals(site)
        site.world.run(1.0)
        if not any(operator.force_start(process) for process in site.processes):
            _format_anew(site)
    require(False, "an operator cannot bring the cluster back: %s", _reasons(site))


def _stop_rivals(site: Site) -> None:
    """Two running groups never merge. Their notice tells the operator to stop one."""
    running = [
        machine for machine in site.machines if machine.process and machine.process.status is Status.RUNNING
    ]
    for machine in running:
        if machine.process and machine.directory.served[-1] != running[0].directory.served[-1]:
            site.world.note("the operator stops %s, which runs in a rival group", machine.name)
            machine.process.crash()


def _format_anew(site: Site) -> None:
    if any(process.status is Status.WAITING for process in site.processes):
        # Only blank nodes are left, and they remember the cluster until they exit.
        for process in site.processes:
            process.crash()
    elif site.processes:
        operator.format_cluster(site.processes[0])


def _expect_lock(site: Site) -> None:
    process = site.world.random.choice(site.processes)
    client = LockClient(process, "a", shared=False, hold_s=0.0, wait_s=math.inf)
    wait(site, lambda: client.finished, 3 * PATIENCE_S)
    require(client.hold, "a lock stays taken for ever")


def _reasons(site: Site) -> str:
    reports = {
        process.name: status_report_of(process.node, leased=process.status is not Status.ISOLATED, trouble="")
        for process in site.processes
    }
    return " | ".join(f"{name} is {report.status}: {report.reason}" for name, report in reports.items())
