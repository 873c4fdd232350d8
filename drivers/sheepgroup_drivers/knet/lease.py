"""The lease: it runs from the last moment at which a quorum says that this view had no successor."""

from sheepgroup_drivers.knet.ballots import Voter
from sheepgroup_drivers.knet.quorum import is_quorum
from sheepgroup_drivers.knet.stream import Stream
from sheepgroup_drivers.knet.timing import NEVER


class Lease:
    def __init__(self, me: int, stream: Stream, voter: Voter, length_s: float, vouched_at: float) -> None:
        self._me = me
        self._stream = stream
        self._voter = voter
        self._length_s = length_s
        self._vouched_at = vouched_at
        self._echoes: dict[int, float] = {}
        self._counted: object = None
        self._alone_suffices = False

    def echo(self, place: int, stamp: float) -> None:
        self._echoes[place] = stamp
        self._counted = None

    def vouched_at(self, now: float) -> float:
        # Echoes are counted when somebody asks: a large group hears far more of them than it is asked.
        state = self._stream.electorates, self._voter.first_accepted_at
        if state != self._counted:
            self._counted = list(state[0]), state[1]
            self._count()
        return now if self._alone_suffices else self._vouched_at

    def until(self, now: float) -> float:
        return self.vouched_at(now) + self._length_s

    def _count(self) -> None:
        echoes = {**self._echoes, self._me: self._voter.first_accepted_at}
        self._alone_suffices = False
        present = set()
        for place in sorted(echoes, key=echoes.__getitem__, reverse=True):
            if echoes[place] <= self._vouched_at:
                return
            present.add(place)
            if is_quorum(self._stream.electorates, present):
                if echoes[place] == NEVER:
                    self._alone_suffices = True
                else:
                    self._vouched_at = echoes[place]
                return
