"""Every interval of the protocol, as it follows from the timeout."""

import math

from msgspec import Struct

NEVER = math.inf
LONG_AGO = -math.inf

# Intervals grow with the timeout only up to this. A longer timeout should tolerate more silence, and not
# delay noticing a dead process.
_MAX_SCALED_TIMEOUT_S = 3.0
_MEMBERS_PER_TICK = 8


class Timing(Struct, frozen=True):
    timeout_s: float
    ticks_per_timeout: int = 20

    @property
    def tick_s(self) -> float:
        return min(self.timeout_s, _MAX_SCALED_TIMEOUT_S) / self.ticks_per_timeout

    def heartbeat_s(self, members: int) -> float:
        """All send to all, so large groups send heartbeats less often, but at least four a timeout."""
        return self.tick_s * min(math.ceil(members / _MEMBERS_PER_TICK), max(1, self.ticks_per_timeout // 4))

    def hello_interval_s(self, peers: int) -> float:
        return 2 * self.heartbeat_s(peers + 1)

    @property
    def discovery_s(self) -> float:
        """How long a node looks for a group before it starts one, if no known peer has yet to answer."""
        return min(self.timeout_s, _MAX_SCALED_TIMEOUT_S) / 20

    @property
    def straggler_wait_s(self) -> float:
        """How long to wait for peers that are expected, before going on without them."""
        return min(self.timeout_s, _MAX_SCALED_TIMEOUT_S) / 3
