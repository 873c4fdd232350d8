"""Beats: they show that a member lives, carry its condition, and earn its lease."""

from heapq import nsmallest

from sheepgroup_drivers.knet.ballots import Voter
from sheepgroup_drivers.knet.circle import Circle
from sheepgroup_drivers.knet.lease import Lease
from sheepgroup_drivers.knet.messages import Beat, Condition, PeerId
from sheepgroup_drivers.knet.suspicion import Watch
from sheepgroup_drivers.knet.timing import LONG_AGO, NEVER

_PROBES_PER_TICK = 4


class Pulse:
    def __init__(
        self, round_at: float, circle: Circle, watch: Watch, voter: Voter, lease: Lease, beat_s: float
    ) -> None:
        self._circle = circle
        self._watch = watch
        self._voter = voter
        self._lease = lease
        self._beat_s = beat_s
        self._me = circle.members[circle.me]
        self._owed: dict[int, bool] = {}
        """Who gets a beat with the next batch, and whether it asks for an answer."""
        self._probed_at = [LONG_AGO] * len(circle.members)
        self.round_at = round_at
        """When all were last sent a beat. It carries over, or a quick run of views would stop the beats."""
        self.condition = Condition()

    def hear(self, place: int, beat: Beat) -> bool:
        """Says whether the sender's condition has changed."""
        fellow = self._watch.fellows[place]
        if beat.asks:
            self.owe(place)
        if fellow.stamp is not None and beat.stamp < fellow.stamp:
            return False
        fellow.stamp = beat.stamp
        if beat.echo is not None:
            self._lease.echo(place, beat.echo)
        if beat.condition == fellow.condition:
            return False
        for suspect in self._watch.take_report(place, beat.condition):
            self._owed[suspect] = True
        return True

    def owe(self, place: int) -> None:
        self._owed.setdefault(place, False)

    def owe_all(self) -> None:
        for place in self._circle.others:
            self.owe(place)

    def tick(self, now: float, tick_s: float) -> None:
        """Trouble adds few beats: its cause may be that a large group is short of processor time."""
        if now + tick_s / 2 >= self.round_at + self._beat_s:
            self.round_at = now
            if self._lease.until(now) - now < self._me.timeout_s / 2:
                self._owed = dict.fromkeys(self._circle.others, True)
            self.owe_all()
        if self._watch.opinions:
            for place in nsmallest(_PROBES_PER_TICK, self._watch.opinions, key=self._probed_at.__getitem__):
                self._owed[place], self._probed_at[place] = True, now

    def flush(self, now: float) -> None:
        if not self._owed:
            return
        vouches = self._voter.first_accepted_at == NEVER
        for place, asks in self._owed.items():
            fellow = self._watch.fellows[place]
            self.beat(now, fellow.member.peer, fellow.stamp if vouches else None, asks)
        self._owed = {}

    def beat(self, now: float, peer: PeerId, echo: float | None = None, asks: bool = False) -> None:
        circle = self._circle
        circle.outbox.send(peer, Beat(*circle.key, self._me.incarnation, now, echo, asks, self.condition))
