"""The shipped group layer over the shipped knet core, in the group simulator's schedules."""

from collections.abc import Mapping

from msgspec.structs import replace

from sheepgroup_drivers.knet.timing import Timing
from simulators.group.host import Machine, Process
from simulators.group.schedule import schedule
from simulators.knet.faults import inject_fault, partition
from simulators.knet.network import PacketNetwork
from simulators.knet.process import KnetProcess
from simulators.knet.schedule import TIMEOUT_S, random_timing
from simulators.world import World


def _address(machine: Machine) -> str:
    return f"{machine.name}:7000"


class KnetPort(KnetProcess):
    def __init__(self, network: PacketNetwork, process: Process, timing: Timing) -> None:
        contacts = [_address(machine) for machine in process.site.machines]
        super().__init__(network, process.name, _address(process.machine), contacts, timing, process.deliver)
        self._process = process
        self.lease_s = timing.patience_s

    def remember(self, hint: bytes) -> None:
        """knet has no place to keep it."""

    def recall(self) -> bytes:
        return b""

    def process_changed(self) -> None:
        if not self._process.alive:
            self.kill()
        elif self._process.paused:
            self.pause()
        else:
            # The process first finishes what the pause had interrupted.
            self._world.after(0, self._process.call, self.resume)


class KnetNetwork:
    def __init__(self, world: World) -> None:
        self._model = PacketNetwork(world)
        self._model.delay_s = world.random.choice((0.0003, 0.003, 0.02))
        self._model.closed_ports_refuse = world.random.random() < 0.7
        self._timing = random_timing(world)
        self._machines: list[Machine] = []

    def attach(self, process: Process) -> KnetPort:
        self._machines = process.site.machines
        timing = replace(self._timing, timeout_s=process.timeout_s, adaptive=process.machine.adaptive)
        return KnetPort(self._model, process, timing)

    def partition(self, sides: Mapping[Machine, int]) -> None:
        self._model.heal()
        groups: dict[int, list[str]] = {}
        for machine in self._machines:
            groups.setdefault(sides.get(machine, 0), []).append(_address(machine))
        partition(self._model, *groups.values())

    def misbehave(self) -> None:
        inject_fault(self._model, [_address(machine) for machine in self._machines], TIMEOUT_S)

    def calm(self) -> None:
        self._model.heal()


def group_schedule(world: World) -> None:
    schedule(world, KnetNetwork)
