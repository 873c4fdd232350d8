"""A member's lease. It lasts one timeout from the latest heartbeat of ours that a quorum has echoed.

A member stops echoing once it accepts a next view. Any two quorums overlap, so no view that drops this member
was decided before that heartbeat was sent.
"""

from sheepgroup_drivers.knet.ordered_log import OrderedLog
from sheepgroup_drivers.knet.own_timeout import OwnTimeout
from sheepgroup_drivers.knet.paxos import Acceptor
from sheepgroup_drivers.knet.quorum import is_quorum
from sheepgroup_drivers.knet.timing import NEVER


class Lease:
    def __init__(
        self, me: int, log: OrderedLog, acceptor: Acceptor, timeout: OwnTimeout, renewed_at: float
    ) -> None:
        self._me = me
        self._log = log
        self._acceptor = acceptor
        self._timeout = timeout
        self._renewed_at = renewed_at
        self._echoes: dict[int, float] = {}
        self._counted: object = None
        self._is_quorum_alone = False

    def echo(self, rank: int, timestamp: float) -> None:
        self._echoes[rank] = timestamp
        self._counted = None

    def renewed_at(self, now: float) -> float:
        # Count on demand: in a large group, echoes arrive far more often than the lease is read.
        inputs = self._log.voter_sets, self._acceptor.first_accepted_at
        if inputs != self._counted:
            self._counted = list(inputs[0]), inputs[1]
            self._count()
        return now if self._is_quorum_alone else self._renewed_at

    def until(self, now: float) -> float:
        renewed_at = self.renewed_at(now)
        return renewed_at + self._timeout.lease_s(renewed_at)

    def _count(self) -> None:
        """Renews the lease to the latest timestamp that a quorum has echoed.

        This member's own vote counts up to the time at which it first accepted a next view.
        """
        echoes = {**self._echoes, self._me: self._acceptor.first_accepted_at}
        self._is_quorum_alone = False
        present = set()
        for rank in sorted(echoes, key=echoes.__getitem__, reverse=True):
            if echoes[rank] <= self._renewed_at:
                return
            present.add(rank)
            if is_quorum(self._log.voter_sets, present):
                if echoes[rank] == NEVER:
                    self._is_quorum_alone = True
                else:
                    self._renewed_at = echoes[rank]
                return
