"""Every interval of the protocol, as it follows from the timeout."""

import math

from msgspec import Struct

NEVER = math.inf
LONG_AGO = -math.inf

# A longer timeout is patience with silence. It should not slow the notice of a dead process.
_MAX_SCALED_TIMEOUT_S = 3.0
_MEMBERS_PER_TICK = 8


class Timing(Struct, frozen=True):
    timeout_s: float
    ticks_per_timeout: int = 20

    @property
    def tick_s(self) -> float:
        return min(self.timeout_s, _MAX_SCALED_TIMEOUT_S) / self.ticks_per_timeout

    def heartbeat_s(self, members: int) -> float:
        """Everyone beats to everyone, so large groups beat less often: at least four times a timeout."""
        return self.tick_s * min(math.ceil(members / _MEMBERS_PER_TICK), max(1, self.ticks_per_timeout // 4))

    def hello_interval_s(self, peers: int) -> float:
        return 2 * self.heartbeat_s(peers + 1)

    @property
    def discovery_s(self) -> float:
        """How long a node looks for a group when nobody that it knows of keeps it waiting."""
        return min(self.timeout_s, _MAX_SCALED_TIMEOUT_S) / 20

    @property
    def straggler_wait_s(self) -> float:
        """How long a node waits for others who are expected, but not needed."""
        return min(self.timeout_s, _MAX_SCALED_TIMEOUT_S) / 3
