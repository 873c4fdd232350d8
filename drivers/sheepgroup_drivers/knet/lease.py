"""A member's lease. It lasts one timeout from the latest heartbeat of ours that a quorum has echoed.

A member stops echoing once it accepts a next view. Any two quorums overlap, so no view that drops this member
was decided before that heartbeat was sent.

In a large group only the relays get echoes from everyone. A relay confirms a member's heartbeat that arrived
before the relay's own lease was renewed: no next view was decided by then, and so none before it was sent.
"""

from bisect import bisect_left
from collections import defaultdict, deque

from sheepgroup_drivers.knet.ordered_log import OrderedLog
from sheepgroup_drivers.knet.own_timeout import OwnTimeout
from sheepgroup_drivers.knet.paxos import Acceptor
from sheepgroup_drivers.knet.quorum import is_quorum
from sheepgroup_drivers.knet.timing import NEVER

_UNCONFIRMED_HEARTBEATS = 64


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

    def confirm(self, timestamp: float) -> None:
        self._renewed_at = max(self._renewed_at, timestamp)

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
        newer = [rank for rank, timestamp in echoes.items() if timestamp > self._renewed_at]
        newer.sort(key=echoes.__getitem__, reverse=True)
        last = bisect_left(
            range(len(newer)), True, key=lambda last: is_quorum(self._log.voter_sets, set(newer[: last + 1]))
        )
        timestamp = echoes[newer[last]] if last < len(newer) else self._renewed_at
        self._is_quorum_alone = timestamp == NEVER
        if not self._is_quorum_alone:
            self._renewed_at = timestamp


class Confirmations:
    """A relay's record of the heartbeats that it has yet to confirm."""

    def __init__(self) -> None:
        self._arrivals: dict[int, deque[tuple[float, float]]] = defaultdict(
            lambda: deque(maxlen=_UNCONFIRMED_HEARTBEATS)
        )
        """For each member: when a heartbeat arrived, on our clock, and its timestamp, on the member's."""

    def arrived(self, now: float, rank: int, timestamp: float) -> None:
        self._arrivals[rank].append((now, timestamp))

    def latest(self, rank: int, renewed_at: float) -> float | None:
        """The timestamp of the member's last heartbeat that arrived by `renewed_at`."""
        arrivals = self._arrivals[rank]
        while len(arrivals) > 1 and arrivals[1][0] <= renewed_at:
            arrivals.popleft()
        return arrivals[0][1] if arrivals and arrivals[0][0] <= renewed_at else None
