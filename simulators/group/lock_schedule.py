"""Schedules for lock sessions: many clients on one lock, which move while their daemons fail."""

import math

from sheepgroup.group.lock_messages import Break
from sheepgroup.group.status import Status
from simulators.group import operator
from simulators.group.checkers import require
from simulators.group.clients import LockClient
from simulators.group.host import Process, Site
from simulators.group.model import ModelNetwork
from simulators.group.schedule import all_run, wait
from simulators.world import World


def running_site(world: World, timeouts_s: list[float], *, adaptive: bool = True) -> Site:
    site = Site(world, ModelNetwork(world))
    site.network.calm()
    for timeout_s in timeouts_s:
        machine = site.add_machine(timeout_s)
        machine.adaptive = adaptive
        machine.start()
    wait(site, lambda: all(process.status is Status.UNFORMATTED for process in site.processes))
    operator.format_cluster(site.processes[0])
    require(wait(site, lambda: all_run(site.machines)), "the cluster does not start")
    return site


def hold_up(process: Process, owner: object, method: str, seconds: float) -> None:
    """Delays calls of the method, in order, while the process's lease goes on."""
    if method in vars(owner):
        return
    process.world.note("%s is slow to %s", process.name, method)
    held: list[tuple[object, object]] = []
    setattr(owner, method, lambda argument: held.append((process.node.participant, argument)))

    def go_on() -> None:
        delattr(owner, method)
        for participant, argument in held:
            if process.alive and participant is process.node.participant:
                getattr(owner, method)(argument)

    process.world.after(seconds, process.call, go_on)


def lock_schedule(world: World) -> None:
    chance = world.random
    site = running_site(
        world, [chance.choice((0.3, 0.75, 0.75, 3)) for _ in range(3)], adaptive=chance.random() < 0.7
    )
    clients: list[LockClient] = []

    def add_client(process: Process) -> None:
        clients.append(
            LockClient(
                process,
                "a",
                shared=chance.random() < 0.1,
                hold_s=chance.choice((0.01, 1, 5, 12)),
                wait_s=chance.choice((0, 2, 15, 15)),
                movable=chance.random() < 0.8,
                delay_s=chance.choice((0.001, 0.05, 1)),
                careless=0.4,
            )
        )

    def move(process: Process) -> None:
        for client in clients:
            if chance.random() < 0.7:
                client.move(chance.choice(site.processes))
                if chance.random() < 0.3:
                    world.after(chance.random() * 0.01, client.move)

    def kill(process: Process) -> None:
        world.note("%s is killed", process.name)
        process.crash()

    def pause(process: Process) -> None:
        world.note("%s is paused", process.name)
        process.pause()
        world.after(chance.random() * 4 * process.timeout_s, process.resume)

    def cut_off(process: Process) -> None:
        world.note("%s is cut off", process.name)
        site.network.partition({process.machine: 1})
        world.after(chance.random() * 4, site.network.partition, {})

    def restart_all(_: Process) -> None:
        world.note("all lose power")
        for machine in site.machines:
            machine.lose_power()
        for machine in site.machines:
            machine.start()
        world.run(0.3)
        for process in site.processes:
            add_client(process)

    def send_slowly(process: Process) -> None:
        hold_up(process, process.port, "send", chance.random() * 8)

    def read_slowly(process: Process) -> None:
        hold_up(process, process, "deliver", chance.random() * 8)

    def change_timeout(process: Process) -> None:
        if process.machine.adaptive:
            process.timeout_s = chance.choice((0.3, 1.5, 3, 6))
            world.note("%s now has a timeout of %s s", process.name, process.timeout_s)
            if chance.random() < 0.5:  # It dies before the others have heard of it.
                send_slowly(process)
                world.after(chance.random() * 2, kill, process)

    def stop(process: Process) -> None:
        process.call(process.step, process.node.stop, "It was told to.")

    def rejoin(process: Process) -> None:
        process.call(process.step, process.node.withdraw, "its storage node is gone")
        world.after(chance.random(), process.call, process.step, process.enter)

    def break_lock(process: Process) -> None:
        operator.ask(process, Break("a", "operator"))

    faults = [kill, pause, cut_off, restart_all, change_timeout, stop, rejoin, break_lock]
    actions = [add_client, add_client, move, move, *chance.sample([*faults, send_slowly, read_slowly], 4)]
    for _ in range(30):
        for machine in site.machines:
            if chance.random() < 0.5:
                machine.start()
        if site.processes:
            chance.choice(actions)(chance.choice(site.processes))
        world.run(chance.random() * chance.choice((0.002, 0.1, 1, 2)))
    _expect_empty_table(site, clients)


def _expect_empty_table(site: Site, clients: list[LockClient]) -> None:
    def all_back() -> bool:
        for machine in site.machines:
            machine.start()
        return all(client.finished for client in clients) and all_run(site.machines)

    def empty() -> bool:
        participants = [process.node.participant for process in site.processes]
        tables = [each.state.locks for each in participants if each and each.state]
        return all_back() and not any(table.locks or table.sessions for table in tables)

    require(wait(site, empty, 120), "locks or sessions stay in the table for ever")
    require(all(process.node.sessions.idle for process in site.processes), "a node keeps a request for ever")
    last = LockClient(site.processes[0], "a", shared=False, hold_s=0, wait_s=math.inf)
    wait(site, lambda: last.finished)
    require(last.hold, "a lock stays taken for ever")
