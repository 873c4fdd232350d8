"""Every interval of the protocol, as it follows from the timeout and the patience.

The timeout is for silence: it sets the heartbeats and the lease. The patience is for every other wait. They
differ only if the timeout is adaptive.
"""

import math

from msgspec import Struct

from sheepgroup.driver import DEFAULT_PATIENCE_S

NEVER = math.inf
LONG_AGO = -math.inf

# Intervals grow with the timeout only up to this. A longer timeout should tolerate more silence, and not
# delay noticing a dead process.
_MAX_SCALED_S = 3.0
_SMALL_GROUP = 8


class Timing(Struct, frozen=True):
    timeout_s: float
    """As it was set. If it is adaptive, a member's own timeout may be longer, up to the patience."""
    heartbeats_per_timeout: int = 10
    adaptive: bool = False
    relays_above: int = _SMALL_GROUP
    """A group of more members has relays. All members must agree on it."""

    @property
    def patience_s(self) -> float:
        return max(self.timeout_s, DEFAULT_PATIENCE_S) if self.adaptive else self.timeout_s

    def heartbeat_s(self, timeout_s: float, members: int) -> float:
        """The interval of heartbeats and of ticks, given the shortest timeout that they must serve."""
        longest_s = _MAX_SCALED_S if members > self.relays_above else _MAX_SCALED_S / 2
        return min(timeout_s, longest_s) / self.heartbeats_per_timeout

    def shortest_pause_s(self, timeout_s: float) -> float:
        """A tick that is later than this shows a pause of the process, and not just a busy moment."""
        return min(timeout_s, _MAX_SCALED_S) / 20

    def hello_interval_s(self, peers: int) -> float:
        """Hellos go to every outsider, so they are sent less often the more peers there are."""
        beats = self.heartbeats_per_timeout
        return self._scaled_patience_s / beats * min(math.ceil((peers + 1) / _SMALL_GROUP), beats // 2)

    @property
    def discovery_s(self) -> float:
        """How long a node looks for a group before it starts one, if no known peer has yet to answer."""
        return self._scaled_patience_s / 20

    @property
    def straggler_wait_s(self) -> float:
        """How long to wait for peers that are expected, before going on without them."""
        return self._scaled_patience_s / 3

    @property
    def _scaled_patience_s(self) -> float:
        return min(self.patience_s, _MAX_SCALED_S)
