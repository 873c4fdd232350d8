"""The phase with faults. Each schedule draws its own mix, so that rare faults sometimes crowd together."""

import itertools
import math
from collections.abc import Callable

from sheepgroup.group import messages
from sheepgroup.group.lock_messages import Break
from sheepgroup.group.status import status_report_of
from simulators.group import operator
from simulators.group.checkers import DRAINER
from simulators.group.clients import LockClient
from simulators.group.host import Machine, Process, Site

Fault = Callable[[Process], None]


class Storm:
    def __init__(self, site: Site) -> None:
        self._site, self._world, self._chance = site, site.world, site.world.random
        self._serials = itertools.count()
        self._over = False
        sudden: dict[Fault, float] = {
            self._kill: 0.8,
            self._cut_power: 0.6,
            self._cut_all_power: 0.7,
            self._pause: 0.5,
            self._partition: 0.5,
            self._upset_driver: 0.5,
            self._hang_disk: 0.3,
            self._slow_disk: 0.2,
            self._fill_disk: 0.15,
            self._fail_syncs: 0.3,
        }
        other: dict[Fault, float] = {
            self._stop: 0.4,
            self._detach: 0.2,
            self._jump_clock: 0.2,
            self._shut_down: 0.1,
            self._lock: 0.5,
            self._break_lock: 0.15,
            self._notify: 0.3,
            self._place: 0.15,
            self._drain: 0.25,
            self._cut_log: 0.2,
            self._wipe: 0.1,
            self._clone: 0.06,
            self._restore: 0.04,
            self._remove: 0.1,
            self._force: 0.06,
            operator.format_cluster: 0.06,
        }
        self._sudden: list[Fault] = self._draw(sudden) or [self._kill]
        """Those that may strike between two effects."""
        self._faults: list[Fault] = self._sudden + self._draw(other)
        if self._lock in self._faults:
            self._faults += [self._lock] * (len(self._faults) // 2)

    def _draw(self, odds: dict[Fault, float]) -> list[Fault]:
        return [fault for fault, odd in odds.items() if self._chance.random() < odd]

    def blow(self, blows: int) -> None:
        site, chance = self._site, self._chance
        for _ in range(blows):
            down = [machine for machine in site.machines if not machine.process]
            if down and chance.random() < 0.3 + 0.6 * len(down) / len(site.machines):
                for machine in chance.sample(down, chance.choice((1, len(down)))):
                    machine.start()
            elif site.processes:
                self._strike(chance.choice(site.processes))
            if chance.random() < 0.3:
                site.fuse, site.on_fuse = (
                    chance.randrange(8 * len(site.machines)),
                    chance.choice(self._sudden),
                )
            # It takes some seconds to set a node aside, and the next faults should meet that state.
            longest_s = 5.0 if any(machine.is_slow for machine in site.machines) else 2.5
            self._world.run(chance.random() * chance.choice((0.005, 0.05, 0.7, 0.7, longest_s)))
        site.fuse, self._over = math.inf, True

    def _strike(self, process: Process) -> None:
        status_report_of(process.node, leased=True, trouble="")  # Whatever the state, it must have words.
        if not self._site.formatted:
            operator.format_cluster(process)
        else:
            self._chance.choice(self._faults)(process)

    def _later(self, longest_s: float, action: Callable[..., object], *arguments: object) -> None:
        self._world.after(self._chance.random() * longest_s, self._unless_over, action, *arguments)

    def _unless_over(self, action: Callable[..., object], *arguments: object) -> None:
        if not self._over:
            action(*arguments)

    def _maybe_restart(self, machine: Machine) -> None:
        if self._chance.random() < 0.4:
            self._later(self._chance.choice((0.002, 0.3)), machine.start)

    def _kill(self, process: Process) -> None:
        self._world.note("%s is killed", process.name)
        process.crash()
        self._maybe_restart(process.machine)

    def _cut_power(self, process: Process) -> None:
        self._world.note("%s loses power", process.name)
        process.machine.lose_power()
        self._maybe_restart(process.machine)

    def _cut_all_power(self, _: Process) -> None:
        self._world.note("all lose power")
        for machine in self._site.machines:
            machine.lose_power()
            self._maybe_restart(machine)

    def _pause(self, process: Process) -> None:
        self._world.note("%s is paused", process.name)
        process.pause()
        self._later(3 * process.timeout_s, process.resume)

    def _partition(self, _: Process) -> None:
        sides = {machine: self._chance.choice((0, 0, 1, 1, 2)) for machine in self._site.machines}
        self._world.note("a partition: %s", {machine.name: side for machine, side in sides.items()})
        self._site.network.partition(sides)
        self._later(6, self._heal)

    def _heal(self) -> None:
        self._world.note("the network heals")
        self._site.network.partition({})

    def _upset_driver(self, _: Process) -> None:
        self._site.network.misbehave()

    def _hang_disk(self, process: Process) -> None:
        self._world.note("the disk of %s hangs", process.name)
        process.machine.disk_hangs_until = self._world.now + self._chance.random() * 3

    def _slow_disk(self, process: Process) -> None:
        self._world.note("the disk of %s is slow", process.name)
        process.machine.is_slow = True

    def _fill_disk(self, process: Process) -> None:
        self._world.note("the disk of %s is full", process.name)
        process.directory.file.full = True
        self._later(4, setattr, process.directory.file, "full", False)

    def _fail_syncs(self, process: Process) -> None:
        self._world.note("the disk of %s fails its syncs", process.name)
        file = self._chance.choice(process.directory.files)
        file.failing = True
        self._later(2, setattr, file, "failing", False)

    def _cut_log(self, process: Process) -> None:
        # If a power cut tears the copy of the end as well, nothing can tell the loss from a torn write.
        if process.node.context.barrier.idle:
            self._world.note("the log of %s loses its end", process.name)
            process.machine.lose_power()
            process.directory.cut_log(self._chance)
            self._maybe_restart(process.machine)

    def _stop(self, process: Process) -> None:
        self._world.note("%s is told to stop", process.name)
        process.call(process.step, process.node.stop, "It was told to.")

    def _detach(self, process: Process) -> None:
        process.call(process.step, process.node.withdraw, "its storage node is gone")
        self._world.after(self._chance.random(), process.call, process.step, process.enter)

    def _jump_clock(self, process: Process) -> None:
        self._world.note("the wall clock of %s jumps", process.name)
        process.machine.wall_clock_offset_s += self._chance.uniform(-1e7, 1e7)

    def _shut_down(self, process: Process) -> None:
        operator.ask(process, messages.Shutdown())

    def _lock(self, process: Process) -> None:
        chance = self._chance
        for client in (process, chance.choice(self._site.processes)):
            hold_s, wait_s = chance.choice((0.01, 1.0, 4.0)), chance.choice((0.0, 1.0, 5.0))
            LockClient(
                client, chance.choice("aaab"), shared=chance.random() < 0.25, hold_s=hold_s, wait_s=wait_s
            )

    def _break_lock(self, process: Process) -> None:
        operator.ask(process, Break("a", "operator"))

    def _notify(self, _: Process) -> None:
        for process in self._site.processes:
            note = messages.Notes([b"%d" % next(self._serials)])
            self._later(0.05, operator.ask, process, note)

    def _place(self, process: Process) -> None:
        node_id = self._chance.choice(self._site.machines).directory.node_id
        operator.ask(process, messages.SetPlacement(node_id, self._chance.choice("xy"), None))

    def _drain(self, process: Process) -> None:
        chance, processes = self._chance, self._site.processes
        for asked in (process, chance.choice(processes))[: chance.randint(1, 2)]:
            node_id = chance.choice(self._site.machines).directory.node_id
            operator.ask(asked, messages.Drain(node_id, DRAINER))
            if chance.random() < 0.3:
                self._site.history.given_a_weight.add(node_id)
                cancel = messages.SetPlacement(node_id, None, 1.0)
                self._later(chance.choice((0.1, 1)), operator.ask, chance.choice(processes), cancel)

    def _remove(self, process: Process) -> None:
        machine = self._chance.choice(self._site.machines)
        if machine is not process.machine:
            operator.ask(process, messages.Remove(machine.directory.node_id, machine.name, "operator"))

    def _wipe(self, process: Process) -> None:
        self._world.note("%s is wiped", process.name)
        process.crash()
        process.machine.wipe()

    def _clone(self, process: Process) -> None:
        clone = self._site.add_machine()
        self._world.note("%s is a copy of %s", clone.name, process.name)
        clone.mount(process.directory.copy(self._chance))
        self._later(1, clone.start)

    def _restore(self, process: Process) -> None:
        machine, backup = process.machine, process.directory.copy(self._chance)

        def restore() -> None:
            self._world.note("%s is restored from an old backup", machine.name)
            machine.lose_power()
            machine.mount(backup)

        self._later(3, restore)

    def _force(self, process: Process) -> None:
        self._site.rivals_possible |= operator.force_start(process)
