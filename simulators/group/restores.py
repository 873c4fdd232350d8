"""A stopped cluster of which any nodes, or all, are put back from backups, again and again."""

import math

from sheepgroup.group.status import Status
from simulators.group import operator
from simulators.group.checkers import require
from simulators.group.clients import LockClient
from simulators.group.host import Machine, Site
from simulators.group.model import ModelNetwork
from simulators.group.schedule import all_run, wait
from simulators.world import World


def restores(world: World) -> None:
    """Tokens must grow. If the driver keeps hints, nothing but a forced start may leave the history."""
    network, chance = ModelNetwork(world, stormy=False), world.random
    site = Site(world, network)
    machines = [site.add_machine() for _ in range(chance.randint(1, 4))]
    _run_only(site, machines)
    backups = {machine: machine.directory.copy(chance) for machine in machines}
    tokens = [_token(site)]
    for _ in range(3):
        for _ in range(chance.randint(0, 2)):
            _run_only(site, chance.sample(machines, chance.randint(1, len(machines))))
        tokens.append(_token(site))
        before = site.history.latest
        for machine in machines:
            machine.lose_power()
            if chance.random() < 0.7:
                world.note("%s is restored from its backup", machine.name)
                machine.mount(backups[machine].copy(chance))
        for machine in chance.sample(machines, chance.randint(1, len(machines))):
            machine.start()
        world.run(3.0)
        after = site.history.latest
        assert before and after
        if network.keeps_hints and after is not before:
            require(site.history.descends(after, before), "G8: %s starts without %s", after, before)
        _run_only(site, machines)
        tokens.append(_token(site))
    if not network.keeps_hints:
        # The top bits count forced starts, and nothing tells of one that was later than the backups.
        tokens = [token % 2**54 for token in tokens]
    require(tokens == sorted(set(tokens)), "the tokens do not grow: %s", tokens)


def _run_only(site: Site, chosen: list[Machine]) -> None:
    """Starts the cluster, by force if need be."""

    def running() -> bool:
        for machine in chosen:
            if machine.refused:
                machine.wipe()
            machine.start()
        site.world.run(1.0)
        for process in site.processes[:1]:
            if process.status is Status.UNFORMATTED:
                operator.format_cluster(process)
            operator.force_start(process)
        return all(machine.process for machine in chosen) and all_run([p.machine for p in site.processes])

    require(wait(site, running), "an operator cannot bring the cluster back")
    for machine in site.machines:
        if machine not in chosen:
            machine.lose_power()
    require(wait(site, lambda: all_run(chosen)), "the survivors do not go on")


def _token(site: Site) -> int:
    client = LockClient(site.processes[0], "a", shared=False, hold_s=0.0, wait_s=math.inf)
    wait(site, lambda: client.finished)
    require(client.hold, "a lock stays taken for ever")
    return client.hold.token if client.hold else 0
