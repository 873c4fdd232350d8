"""One link to one peer: whether it is up, its latency and loss, and when to ping it next."""

from math import inf

from msgspec import Struct

from sheepgroup.hosts import Endpoint, is_ipv6
from sheepgroup_drivers.knet.transport import wire
from sheepgroup_drivers.knet.transport.mtu import MtuSearch
from sheepgroup_drivers.knet.transport.wire import Ping, Pong

RETRY_S = 0.25
WATCHED_RETRY_S = 0.04
"""The shorter retry for a busy link that has another to fail over to."""
FAILOVER_MISSES = 3
"""A link is down after so many pings were lost while another link answered."""
MISSES, SILENCE_S = 6, 1.5
"""If no link answers, the peer may only be paused, so a link needs this many misses and this long."""
LOSS_SAMPLES = 100
REFUSAL_MEMORY_S = 3.0
_FEW_PEERS = 8
"""With more peers than this, most links carry nothing, so they are checked far less often."""


class ProbeIntervals(Struct):
    """Intervals of pings and MTU probes. They grow with the peers, to keep idle traffic constant."""

    peers: int = 0

    @property
    def idle_s(self) -> float:
        return 0.5 * self.peers if self.peers > _FEW_PEERS else 1.0

    @property
    def watched_s(self) -> float:
        return max(0.08, 0.005 * self.peers)

    @property
    def down_s(self) -> float:
        return max(0.5, 0.03 * self.peers)

    @property
    def mtu_s(self) -> float:
        return 4.0 * self.peers if self.peers > _FEW_PEERS else max(1.5, 0.4 * self.peers)

    @property
    def first_probe_s(self) -> float:
        """Delays a link's first MTU probe, so that a new node is not probed by all its peers at once."""
        return 0.005 * (self.peers - 1)


class LinkState:
    def __init__(self, number: int, intervals: ProbeIntervals) -> None:
        self.number = number
        self.address = ""
        self.endpoint: Endpoint | None = None
        self.ip_udp_bytes = wire.IP_UDP_BYTES_IPV4
        self.up = False
        self.up_since = inf
        self.watched = False
        self.misses = 0
        """Pings in a row that were not answered in time."""
        self.answered_at = -inf
        self.latency_s = 0.0
        self.mtu = MtuSearch(wire.MIN_MTU_IPV4, 0, inf)
        self.mtu_in = 0
        self.settled_mtu = 0
        self.last_error = ""
        self._intervals = intervals
        self._ping_at = -inf
        self._pinged_at = -inf
        self._awaiting = False
        self._failover_misses = 0
        self._missing_since = self._down_at = -inf
        self._pings = 0
        self._unanswered: dict[int, float] = {}
        self._told_mtu = 0
        self._jitter_s = 0.0
        self._probes_in = (0, 0, False)
        self._refused_at = -inf

    @property
    def deadline(self) -> float:
        if not (self.address or self.endpoint):
            return inf
        mtu = self.mtu
        return min(self._ping_at, mtu.start_at, mtu.ping_after if mtu.ping_after > self._pinged_at else inf)

    @property
    def reorder_s(self) -> float:
        """How long a ping waits so as not to overtake the probes before it."""
        return min(0.002 + 3 * self._jitter_s, 0.05)

    def set_endpoint(self, endpoint: Endpoint | None) -> None:
        self.endpoint = endpoint
        if endpoint:
            self.ip_udp_bytes = wire.IP_UDP_BYTES_IPV6 if is_ipv6(endpoint) else wire.IP_UDP_BYTES_IPV4
        self.restart()

    def restart(self) -> None:
        """Marks the link down, forgets its MTU, and pings it at once."""
        self._mark_down()
        self.misses, self._awaiting, self._ping_at, self._probes_in = 0, False, -inf, (0, 0, False)

    def fix_mtu(self, fixed: int) -> None:
        self.mtu.fix(fixed)
        if fixed > self.settled_mtu:
            # Has the result reported again even if the size does not change, so that the operator is warned
            # when the path cannot carry the new setting.
            self.settled_mtu = 0

    def ping_soon(self, now: float) -> None:
        """Brings the next ping forward, but never makes pings more frequent than on a watched link."""
        if not (self._awaiting and self.up):
            self._ping_at = min(self._ping_at, max(now, self._pinged_at + self._intervals.watched_s))

    def fail(self, now: float, error: str) -> None:
        self.last_error, self._refused_at = error, now

    def note_symptom(self, now: float, symptom: str) -> None:
        """Sets the last error to the symptom, followed by the kernel's error if there was a recent one."""
        cause = self.last_error.rpartition(": ")[2] if now - self._refused_at < REFUSAL_MEMORY_S else ""
        self.last_error = f"{symptom}: {cause}" if cause else symptom

    def ping(self, now: float, peer_answered_at: float) -> Ping | None:
        """The ping that is due, if any. `peer_answered_at` is the last answer on a link without misses."""
        if now >= self._ping_at:
            if self._awaiting:
                self._miss(now, peer_answered_at)
        elif not self._pinged_at < self.mtu.ping_after <= now:
            return None
        if now >= self._ping_at or not self._awaiting:
            self._ping_at = now + self._retry_s()
        self._awaiting, self._pinged_at, self._told_mtu = True, now, self.mtu.size
        self._pings += 1
        self._unanswered[self._pings] = now
        self._unanswered.pop(self._pings - LOSS_SAMPLES, None)
        return Ping(self._pings, self.mtu.size)

    def answered(self, now: float) -> None:
        """A pong or an acknowledgement has shown that the link works in both directions."""
        self.answered_at, self.misses, self._failover_misses = now, 0, 0

    def on_probe(self, round_number: int, size: int, is_train: bool) -> None:
        """Notes an MTU probe from the peer. The next pong reports the largest of the latest round."""
        latest, largest, train_arrived = self._probes_in
        if round_number != latest:
            largest, train_arrived = 0, False
        if round_number >= latest:
            self._probes_in = (round_number, max(largest, size), train_arrived or is_train)

    def on_ping(self, now: float, ping: Ping) -> Pong:
        self.mtu_in = ping.mtu
        if not self.up:
            self.ping_soon(now)
        return Pong(ping.number, self.mtu.size, *self._probes_in)

    def on_pong(self, now: float, pong: Pong, fixed_mtu: int) -> None:
        sent_at, mtu = self._unanswered.pop(pong.number, None), self.mtu
        if sent_at is None or not self.endpoint:
            return
        self._measure(now - sent_at)
        self.answered(now)
        self._awaiting, self.mtu_in = False, pong.mtu
        if not self.up:
            self._mark_up(now, fixed_mtu)
        elif sent_at >= mtu.ping_after:
            largest, train = (
                (pong.largest_bytes, pong.train_arrived) if pong.round == mtu.round else (0, False)
            )
            mtu.conclude(now, largest, train, max(0.25, 8 * self.latency_s), self._intervals.mtu_s)
        if self._pinged_at >= mtu.ping_after:
            # The ping that ends the round of MTU probes is still on its way, or lost, so be ready to repeat
            # it.
            self._ping_at = now + self._retry_s()
        elif mtu.settled and self._told_mtu != mtu.size:
            self._ping_at = now
        else:
            self._ping_at = now + (self._intervals.watched_s if self.watched else self._intervals.idle_s)

    def loss(self, now: float) -> float:
        """The share of recent pings that got no answer."""
        overdue = sum(now - sent_at > self._retry_s() for sent_at in self._unanswered.values())
        return overdue / min(self._pings, LOSS_SAMPLES) if overdue else 0.0

    def _miss(self, now: float, peer_answered_at: float) -> None:
        """Counts an unanswered ping, and marks the link down after too many.

        A pause of this process is one miss, however long. A pause of the peer silences all links, so it
        causes no failover.
        """
        if not self.misses:
            self._missing_since = self._pinged_at
        self.misses += 1
        self._failover_misses += peer_answered_at > self._missing_since
        silent = self.misses >= MISSES and now - self._missing_since >= SILENCE_S
        if self.up and (silent or self._failover_misses >= FAILOVER_MISSES):
            self._mark_down()
            self._down_at = now
            self.note_symptom(now, "Pings were not answered")

    def _mark_up(self, now: float, fixed_mtu: int) -> None:
        self.up, self.up_since = True, now
        self.mtu.fix(fixed_mtu)
        self.mtu.start_at = now + self._intervals.first_probe_s
        # Forget the pings sent while the link was down, which would otherwise show as loss.
        self._unanswered = {ping: at for ping, at in self._unanswered.items() if at < self._down_at}

    def _mark_down(self) -> None:
        self.up, self.up_since = False, inf
        floor = wire.MIN_MTU_IPV6 if self.ip_udp_bytes == wire.IP_UDP_BYTES_IPV6 else wire.MIN_MTU_IPV4
        last_round, self.mtu = self.mtu.round, MtuSearch(floor, 0, inf)
        self.mtu.round = last_round

    def _retry_s(self) -> float:
        if not self.up:
            return min(0.1 * (1 + self.misses), self._intervals.down_s)
        return min(max(WATCHED_RETRY_S if self.watched else RETRY_S, 2 * self.latency_s), 1.0)

    def _measure(self, sample_s: float) -> None:
        # Pongs from a paused peer inflate the estimate. A much faster sample restarts it.
        if not self.latency_s or sample_s < self.latency_s / 4:
            self.latency_s, self._jitter_s = sample_s, sample_s / 8
        self._jitter_s += (abs(sample_s - self.latency_s) - self._jitter_s) / 4
        self.latency_s += (sample_s - self.latency_s) / 8
