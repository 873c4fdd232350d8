"""The simulator's driver is held to the same rules as a real one."""

from collections import Counter

from sheepgroup.driver import Departure, Evicted, View
from sheepgroup.testing.conformance import rules
from sheepgroup.testing.conformance.journal import Lease, fingerprint
from simulators.group.model import ModelNetwork, ModelPort
from simulators.group.schedule import schedule
from simulators.world import World


class RecordedPort(ModelPort):
    def __init__(self, network, process):
        super().__init__(network, process)
        self.stays, self.stay = network.stays, None
        deliver = process.deliver
        process.deliver = lambda events: (self.record(events), deliver(events))

    def join(self, incarnation):
        self.stay = rules.Stay(self._process.name, incarnation)
        self.stays.append(self.stay)
        super().join(incarnation)

    def leave(self, done):
        self.stay.ended = True
        super().leave(done)

    def send(self, payload):
        if self.stay.view:
            self.stay.sent.append(fingerprint(payload))
        super().send(payload)

    def lease_until(self):
        until = super().lease_until()
        if self.stay:
            self.stay.leases.append(Lease(until, self._world.now, self.lease_s))
        return until

    def record(self, events):
        stay = self.stay
        for event in events:
            assert not stay.ended
            if isinstance(event, View):
                stay.chapters.append(rules.Chapter(event, self._world.now))
            elif isinstance(event, Evicted):
                stay.ended, stay.eviction = True, event.reason
            else:
                stay.chapters[-1].messages.append((event.sender, fingerprint(event.payload)))
                stay.heard[event.sender].append(fingerprint(event.payload))


class RecordedNetwork(ModelNetwork):
    def __init__(self, world):
        super().__init__(world)
        self.stays = []

    def attach(self, process):
        return RecordedPort(self, process)


def test_the_model_driver_keeps_the_contract_and_takes_its_liberties():
    seen = Counter()
    for seed in range(150):
        stays = schedule(World(seed), RecordedNetwork).network.stays
        rules.check(stays)
        for stay in stays:
            seen["evicted before its first view"] += bool(stay.eviction and not stay.chapters)
            for view in (chapter.view for chapter in stay.chapters):
                seen.update(view.left.values())
                seen["joins and departures in one view"] += bool(view.joined and view.left)
    assert set(+seen) == {*Departure, "evicted before its first view", "joins and departures in one view"}
