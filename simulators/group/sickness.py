"""G10: a lasting fault costs at most the node that has it, and one that all share costs none."""

from collections.abc import Callable

import msgpack

from sheepgroup.group.reports import Complaint, DataReport, DataState, Dependency, ShardReport
from simulators.group import operator
from simulators.group.checkers import require
from simulators.group.host import Machine, Network, Process, Site
from simulators.group.model import ModelNetwork
from simulators.group.schedule import all_run, wait
from simulators.world import World

PATIENCE_S = 3.0
REPORT_EVERY_S = 0.75
COMPLAIN_AFTER_REPORTS = 3
FAULT_S = 25.0
RECORDS_FOR_A_DISK = 5
"""Two stalls, each with a departure and a return or a failed one, and then the mark."""
QUORUM = 2


class Storage:
    """Plays the storage nodes. The data needs two members, and the node `sole_holder`."""

    def __init__(self, site: Site) -> None:
        self.sole_holder: Machine | None = None
        self._site = site
        self._by_id = {machine.directory.node_id: machine for machine in site.machines}
        self._failures: dict[tuple[Machine, Machine], int] = {}
        for machine in site.machines:
            self._wait_to_report(machine)

    def _wait_to_report(self, machine: Machine) -> None:
        self._site.world.after(REPORT_EVERY_S + machine.sync_delay_s(), self._report, machine)

    def _report(self, machine: Machine) -> None:
        self._wait_to_report(machine)
        if process := machine.process:
            process.step(process.node.storage_reported, REPORT_EVERY_S)
            if process.log.served_term:
                process.step(process.node.report_data, self._data_report(process))

    def _data_report(self, process: Process) -> DataReport:
        record = process.log.entry(process.log.served_term).record
        members = [member.id for member in record.members]
        complaints = []
        for node in members:
            path = process.machine, self._by_id[node]
            self._failures[path] = self._failures.get(path, 0) + 1 if path in self._site.cut_paths else 0
            if self._failures[path] >= COMPLAIN_AFTER_REPORTS:
                complaints.append(Complaint(node))
        needed = [self.sole_holder.directory.node_id] if self.sole_holder else []
        if len(members) <= QUORUM:
            needed += members
        awaited = tuple(node for node in needed if node not in members)
        unavailable = bool(awaited) or len(members) < QUORUM
        return DataReport(
            record.forced_starts,
            record.term,
            DataState.UNAVAILABLE if unavailable else DataState.RECOVERED,
            waits_for=awaited,
            complaints=tuple(complaints),
            shards=ShardReport(
                unavailable=int(unavailable), dependencies=tuple(Dependency(node, True) for node in needed)
            ),
        )


def sickness(world: World, make_network: Callable[[World], Network] = ModelNetwork) -> Site:
    site, chance = Site(world, make_network(world)), world.random
    site.network.calm()
    for _ in range(chance.choice((3, 3, 4, 5))):
        site.add_machine(PATIENCE_S).start()
    machines, storage = site.machines, Storage(site)
    wait(site, lambda: all(len(_present(process)) == len(machines) for process in site.processes))
    world.run(1.0)
    operator.format_cluster(site.processes[0])
    require(wait(site, lambda: all_run(machines)), "the cluster does not start")
    world.run(2.0 + chance.random())
    victim, peer = chance.sample(machines, 2)
    others = [machine for machine in machines if machine is not victim]
    fault = chance.choice(("disk", "all disks", "needed disk", "port", "outgoing", "path"))
    world.note("--- the fault: %s, at %s ---", fault, victim.name)
    for machine in {"disk": [victim], "needed disk": [victim], "all disks": machines}.get(fault, []):
        machine.is_slow = True
    site.cut_paths = {
        "port": {(other, victim) for other in others},
        "outgoing": {(victim, other) for other in others},
        "path": {(peer, victim)},
    }.get(fault, set())
    if fault == "needed disk":
        storage.sole_holder = victim
    if fault in ("all disks", "needed disk"):
        _expect_no_record(site)
    else:
        _expect_aside(site, victim, others)
        chance.choice((_lose_another, _need_it, _cut_all_power, _pass))(site, storage, victim, others)
    world.note("--- the fault ends ---")
    site.cut_paths = set()
    for machine in machines:
        machine.is_slow = False
        machine.start()
    require(wait(site, lambda: all_run(machines), 60.0), "G10: a node that is well does not return")
    if fault == "all disks":
        _expect_no_record(site)
    return site


def _set_aside(raw: bytes) -> list[str]:
    return [node_id for node_id, *_ in msgpack.unpackb(raw)[14]]


def _present(process: Process) -> list[bytes]:
    state = process.node.participant and process.node.participant.state
    return list(state.announced) if state else []


def _expect_no_record(site: Site) -> None:
    site.world.run(FAULT_S)
    require(len(site.history.facts) == 1, "G10: a fault that no change of members cures has cost a record")


def _expect_aside(site: Site, victim: Machine, others: list[Machine]) -> None:
    site.world.run(FAULT_S)
    kept = {machine.directory.node_id for machine in others}
    for fact in site.history.facts.values():
        require(kept <= fact.ids, "G10: %s lacks a node that is well", fact)
    latest = site.history.latest
    require(
        latest and victim.directory.node_id in _set_aside(latest.raw), "G10: the sick node is not set aside"
    )
    require(all_run(others), "G10: the others do not run without the sick node")
    most = RECORDS_FOR_A_DISK if victim.is_slow else 1
    require(len(site.history.facts) <= 1 + most, "G10: one fault has cost many records")


def _lose_another(site: Site, storage: Storage, victim: Machine, others: list[Machine]) -> None:
    lost = site.world.random.choice(others)
    site.world.note("%s loses power", lost.name)
    lost.lose_power()

    def goes_on() -> bool:
        return site.history.latest is not None and lost.directory.node_id not in site.history.latest.ids

    require(wait(site, goes_on), "G10: with one node aside, the loss of another stops the group")


def _need_it(site: Site, storage: Storage, victim: Machine, others: list[Machine]) -> None:
    site.world.note("the data needs %s", victim.name)
    storage.sole_holder = victim
    require(wait(site, lambda: all_run(site.machines)), "G10: the data waits for a node that is kept aside")


def _cut_all_power(site: Site, storage: Storage, victim: Machine, others: list[Machine]) -> None:
    site.world.note("all lose power")
    before = site.history.latest
    for machine in site.machines:
        machine.lose_power()
    for machine in (victim, *others):
        machine.start()
    require(wait(site, lambda: site.history.latest is not before), "G2: the cluster does not start")
    for fact in site.history.facts.values():
        waited = fact.start == "gathered" and victim.directory.node_id in fact.ids
        require(not waited, "G10: a cold start waits for the sick node")


def _pass(site: Site, storage: Storage, victim: Machine, others: list[Machine]) -> None:
    pass
