"""The simulator's driver is held to the same rules as a real one."""

from collections import Counter

from sheepgroup.driver import Departure, Evicted, View
from sheepgroup.testing.conformance import rules
from sheepgroup.testing.conformance.trace import Lease, fingerprint
from simulators.group.model import ModelNetwork, ModelPort
from simulators.group.schedule import schedule
from simulators.world import World


class RecordedPort(ModelPort):
    def __init__(self, network, process):
        super().__init__(network, process)
        self.histories, self.history = network.histories, None
        deliver = process.deliver
        process.deliver = lambda events: (self.record(events), deliver(events))

    def join(self, incarnation):
        self.history = rules.IncarnationLog(self._process.name, incarnation)
        self.histories.append(self.history)
        super().join(incarnation)

    def leave(self, done):
        self.history.ended = True
        super().leave(done)

    def send(self, payload):
        if self.history.view:
            self.history.sent.append(fingerprint(payload))
        super().send(payload)

    def lease_until(self):
        until = super().lease_until()
        if self.history:
            self.history.leases.append(Lease(until, self._world.now, self.lease_s))
        return until

    def record(self, events):
        history = self.history
        for event in events:
            assert not history.ended
            if isinstance(event, View):
                history.views.append(rules.DeliveredView(event, self._world.now))
            elif isinstance(event, Evicted):
                history.ended, history.eviction = True, event.reason
            else:
                history.views[-1].messages.append((event.sender, fingerprint(event.payload)))
                history.received[event.sender].append(fingerprint(event.payload))


class RecordedNetwork(ModelNetwork):
    def __init__(self, world):
        super().__init__(world)
        self.histories = []

    def attach(self, process):
        return RecordedPort(self, process)


def test_the_model_driver_keeps_the_contract_and_takes_its_liberties():
    seen = Counter()
    for seed in range(150):
        histories = schedule(World(seed), RecordedNetwork).network.histories
        rules.check(histories)
        for history in histories:
            seen["evicted before its first view"] += bool(history.eviction and not history.views)
            for view in (delivered.view for delivered in history.views):
                seen.update(view.left.values())
                seen["joins and departures in one view"] += bool(view.joined and view.left)
    assert set(+seen) == {*Departure, "evicted before its first view", "joins and departures in one view"}
