"""Machines that run knet under a small stand-in for the group layer, and record all that they see."""

from collections.abc import Sequence

from sheepgroup.driver import Event, Evicted, Incarnation, Message, View
from sheepgroup.testing.conformance.rules import DeliveredView, IncarnationLog, check
from sheepgroup_drivers.knet.timing import Timing
from simulators.knet.network import PacketNetwork
from simulators.knet.process import KnetProcess
from simulators.world import Violation, World

_NUMBER_BYTES = 4
_LARGE_BYTES = 3000


class Machine:
    """The oldest member of a view announces the voters. A group runs once it has held every machine."""

    def __init__(self, cluster: SimulatedCluster, name: str) -> None:
        self.cluster = cluster
        self.name = name
        self.address = f"{name}:7000"
        self.process: KnetProcess | None = None
        self.history = IncarnationLog(name, b"", ended=True)
        self.evictions: list[str] = []
        self.running = False
        self.zone = 0
        """0 is a zone of its own. A change is in force from the next announcement of the voters."""

    @property
    def active(self) -> KnetProcess | None:
        """The process, if it runs and has not begun to leave."""
        process = self.process
        return process if process and not process.transport.paused and not self.history.ended else None

    def start(self) -> None:
        cluster = self.cluster
        if self.process is None:
            cluster.world.note("%s starts", self.name)
            self.process = KnetProcess(
                cluster.network, self.name, self.address, cluster.contacts, cluster.timing, self._on_events
            )
            self._join(self.process)

    def kill(self) -> None:
        if self.process:
            self.cluster.world.note("%s ends", self.name)
            self.process.kill()
            self.process, self.history.ended = None, True

    def stop(self) -> None:
        if process := self.active:
            self.cluster.world.note("%s says goodbye", self.name)
            self.history.ended = True
            process.leave(self.kill)

    def pause(self, duration_s: float) -> None:
        if (process := self.process) and not process.transport.paused:
            self.cluster.world.note("%s pauses for %.2f s", self.name, duration_s)
            process.pause()
            self.cluster.world.after(duration_s, process.resume)

    def send_message(self, text: bytes = b"", *, large: bool = False) -> None:
        if (process := self.active) and self.history.views:
            number = len(self.history.sent)
            self.history.sent.append(number)
            process.send(number.to_bytes(_NUMBER_BYTES) + text + bytes(_LARGE_BYTES * large))

    def _join(self, process: KnetProcess) -> None:
        self.history, self.running = IncarnationLog(self.name, self.cluster.world.random.randbytes(16)), False
        self.cluster.histories.append(self.history)
        process.join(self.history.incarnation)

    def _on_events(self, events: Sequence[Event]) -> None:
        assert self.process
        for event in events:
            if self.history.ended:
                raise Violation(f"{self.history} got {event} after its end.")
            match event:
                case Message():
                    self._on_message(self.process, event)
                case View():
                    self._on_view(event)
                case Evicted():
                    self.cluster.world.note("%s is evicted: %s", self.history, event.reason)
                    self.evictions.append(event.reason)
                    self.history.ended = True
                    self._join(self.process)

    def _on_view(self, view: View) -> None:
        cluster = self.cluster
        cluster.world.note(
            "%s: view %d of %d, left: %s", self.history, view.number, len(view.members), view.left.values()
        )
        self.history.views.append(DeliveredView(view, cluster.world.now))
        for incarnation in view.left:
            cluster.dropped_at.setdefault(incarnation, cluster.world.now)
        if view.members[0] == self.history.incarnation:
            self.announce_voters(non_voters=0)

    def announce_voters(self, non_voters: int) -> None:
        """Has all members set a standing, in which the youngest `non_voters` of them have no vote."""
        if view := self.history.view:
            running = self.cluster.may_run and (
                self.running or len(view.members) == len(self.cluster.machines)
            )
            zones = {machine.history.incarnation: machine.zone for machine in self.cluster.machines}
            numbers = (zones.get(member, 0) for member in view.members)
            self.send_message(bytes((1 + running, non_voters, *numbers)))

    def _on_message(self, process: KnetProcess, message: Message) -> None:
        delivered, number = self.history.views[-1], int.from_bytes(message.payload[:_NUMBER_BYTES])
        delivered.messages.append((message.sender, number))
        self.history.received[message.sender].append(number)
        mode, non_voters = message.payload[_NUMBER_BYTES : _NUMBER_BYTES + 2] or b"\0\0"
        if mode:
            self.running = mode == 2
            members = delivered.view.members
            zones = zip(members, message.payload[_NUMBER_BYTES + 2 :], strict=False)
            process.set_zones({member: f"zone{zone}" for member, zone in zones if zone})
            process.set_standing(frozenset(members[: max(1, len(members) - non_voters)]), self.running)


class SimulatedCluster:
    def __init__(self, world: World, size: int, timing: Timing) -> None:
        self.world = world
        self.timing = timing
        self.network = PacketNetwork(world)
        self.machines = [Machine(self, f"n{number}") for number in range(size)]
        self.addresses = [machine.address for machine in self.machines]
        self.contacts = self.addresses
        self.may_run = True
        self.histories: list[IncarnationLog] = []
        self.dropped_at: dict[Incarnation, float] = {}

    def by_age(self) -> list[Machine]:
        """The machines of a whole group, oldest first."""
        view = self.machines[0].history.view
        assert view
        return sorted(self.machines, key=lambda machine: view.members.index(machine.history.incarnation))

    def together(self, machines: Sequence[Machine]) -> bool:
        """Whether these machines are one group of just themselves, and all hold leases."""
        view = machines[0].history.view
        return bool(view and len(view.members) == len(machines)) and all(
            machine.history.view == view
            and machine.process
            and machine.process.lease_until() > self.world.now
            for machine in machines
        )

    def run(self, duration_s: float) -> None:
        """Advances in short steps, to catch a dropped member's overlong lease before it expires."""
        end = self.world.now + duration_s
        while (remaining_s := end - self.world.now) > 1e-9:
            self.world.run(min(remaining_s, self.timing.timeout_s / 4))
            self._check_leases()

    def settle(self, machines: Sequence[Machine], within_s: float, step_s: float = 0.05) -> float:
        """Runs until these machines are together, and returns how long that took."""
        began = self.world.now
        while not self.together(machines):
            if self.world.now > began + within_s:
                troubles = {one.name: one.process and one.process.report().trouble for one in machines}
                raise Violation(f"No group of {len(machines)} after {within_s:g} s: {troubles}")
            self.run(step_s)
        return self.world.now - began

    def _check_leases(self) -> None:
        for machine in self.machines:
            dropped_at = self.dropped_at.get(machine.history.incarnation)
            if dropped_at is None or machine.process is None:
                continue
            if machine.process.confirmed_at() > dropped_at:
                raise Violation(f"The lease of {machine.history} counts from after it was dropped.")
            if machine.process.lease_until() > dropped_at + self.timing.patience_s + 1e-9:
                raise Violation(f"The lease of {machine.history} outlasts the timeout after it was dropped.")

    def check(self) -> None:
        check(self.histories)
