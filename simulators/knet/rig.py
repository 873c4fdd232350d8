"""Machines that run knet under a small stand-in for the group layer, and record all that they see."""

from collections.abc import Sequence

from sheepgroup.driver import Event, Evicted, Incarnation, Message, View
from sheepgroup.testing.conformance.rules import Chapter, Stay, check
from sheepgroup_drivers.knet.timing import Timing
from simulators.knet.network import PacketNetwork
from simulators.knet.process import KnetProcess
from simulators.world import Violation, World

_NUMBER_BYTES = 4
_LARGE_BYTES = 3000


class Machine:
    """The oldest member of each view says who votes; a group runs once it has held every machine."""

    def __init__(self, rig: Rig, name: str) -> None:
        self.rig = rig
        self.name = name
        self.address = f"{name}:7000"
        self.process: KnetProcess | None = None
        self.stay = Stay(name, b"", ended=True)
        self.evictions: list[str] = []
        self.running = False

    @property
    def active(self) -> KnetProcess | None:
        """The process, if it runs and has not begun to leave."""
        process = self.process
        return process if process and not process.endpoint.paused and not self.stay.ended else None

    def start(self) -> None:
        rig = self.rig
        if self.process is None:
            rig.world.note("%s starts", self.name)
            self.process = KnetProcess(
                rig.network, self.name, self.address, rig.contacts, rig.timing, self._hear
            )
            self._join(self.process)

    def kill(self) -> None:
        if self.process:
            self.rig.world.note("%s ends", self.name)
            self.process.kill()
            self.process, self.stay.ended = None, True

    def stop(self) -> None:
        if process := self.active:
            self.rig.world.note("%s says goodbye", self.name)
            self.stay.ended = True
            process.leave(self.kill)

    def pause(self, duration_s: float) -> None:
        if (process := self.process) and not process.endpoint.paused:
            self.rig.world.note("%s pauses for %.2f s", self.name, duration_s)
            process.pause()
            self.rig.world.after(duration_s, process.resume)

    def say(self, text: bytes = b"", *, large: bool = False) -> None:
        if (process := self.active) and self.stay.chapters:
            number = len(self.stay.sent)
            self.stay.sent.append(number)
            process.send(number.to_bytes(_NUMBER_BYTES) + text + bytes(_LARGE_BYTES * large))

    def _join(self, process: KnetProcess) -> None:
        self.stay, self.running = Stay(self.name, self.rig.world.random.randbytes(16)), False
        self.rig.stays.append(self.stay)
        process.join(self.stay.incarnation)

    def _hear(self, events: Sequence[Event]) -> None:
        assert self.process
        for event in events:
            if self.stay.ended:
                raise Violation(f"{self.stay} got {event} after its end.")
            match event:
                case Message():
                    self._hear_message(self.process, event)
                case View():
                    self._hear_view(event)
                case Evicted():
                    self.rig.world.note("%s is evicted: %s", self.stay, event.reason)
                    self.evictions.append(event.reason)
                    self.stay.ended = True
                    self._join(self.process)

    def _hear_view(self, view: View) -> None:
        rig = self.rig
        rig.world.note(
            "%s: view %d of %d, left: %s", self.stay, view.number, len(view.members), view.left.values()
        )
        self.stay.chapters.append(Chapter(view, rig.world.now))
        for incarnation in view.left:
            rig.dropped_at.setdefault(incarnation, rig.world.now)
        if view.members[0] == self.stay.incarnation:
            self.announce(voteless=0)

    def announce(self, voteless: int) -> None:
        """Has all members set a standing, in which the youngest `voteless` of them have no vote."""
        if view := self.stay.view:
            running = self.rig.may_run and (self.running or len(view.members) == len(self.rig.machines))
            self.say(bytes((1 + running, voteless)))

    def _hear_message(self, process: KnetProcess, message: Message) -> None:
        chapter, number = self.stay.chapters[-1], int.from_bytes(message.payload[:_NUMBER_BYTES])
        chapter.messages.append((message.sender, number))
        self.stay.heard[message.sender].append(number)
        mode, voteless = message.payload[_NUMBER_BYTES : _NUMBER_BYTES + 2] or b"\0\0"
        if mode:
            self.running = mode == 2
            members = chapter.view.members
            process.set_standing(frozenset(members[: max(1, len(members) - voteless)]), self.running)


class Rig:
    def __init__(self, world: World, size: int, timing: Timing) -> None:
        self.world = world
        self.timing = timing
        self.network = PacketNetwork(world)
        self.machines = [Machine(self, f"n{number}") for number in range(size)]
        self.addresses = [machine.address for machine in self.machines]
        self.contacts = self.addresses
        self.may_run = True
        self.stays: list[Stay] = []
        self.dropped_at: dict[Incarnation, float] = {}

    def by_age(self) -> list[Machine]:
        """The machines of a whole group, oldest first."""
        view = self.machines[0].stay.view
        assert view
        return sorted(self.machines, key=lambda machine: view.members.index(machine.stay.incarnation))

    def together(self, machines: Sequence[Machine]) -> bool:
        """Whether these machines are one group of just themselves, and all hold leases."""
        view = machines[0].stay.view
        return bool(view and len(view.members) == len(machines)) and all(
            machine.stay.view == view and machine.process and machine.process.lease_until() > self.world.now
            for machine in machines
        )

    def run(self, duration_s: float) -> None:
        """Lets time pass, and looks at the leases of the dropped before any that was too long has run out."""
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
            dropped_at = self.dropped_at.get(machine.stay.incarnation)
            if dropped_at is None or machine.process is None:
                continue
            if machine.process.lease_until() > dropped_at + self.timing.timeout_s + 1e-9:
                raise Violation(f"The lease of {machine.stay} outlasts the timeout after it was dropped.")

    def check(self) -> None:
        check(self.stays)
