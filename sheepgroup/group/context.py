"""What a node keeps from one incarnation to the next."""

from collections.abc import Callable
from dataclasses import dataclass, field

from sheepgroup.group.effects import Effect
from sheepgroup.group.log import Log
from sheepgroup.group.records import Entry, Member
from sheepgroup.group.sync_barrier import SyncBarrier


@dataclass
class Context:
    member: Member
    log: Log
    timeout_s: float
    random_bytes: Callable[[int], bytes]
    time_ms: Callable[[], int]
    """The wall clock, which only people rely on."""
    lease_s: Callable[[], float]
    """The driver's longest lease."""
    folder: str = "DIR"
    """The node's directory, quoted for a shell, for advice."""
    recall: Callable[[], bytes] = bytes
    """The hint that the driver has kept."""
    last_known_epoch: Entry | None = None
    """The last epoch of a formatted node beside which this one has waited."""
    absence_reason: str = ""
    """Why the node was away, until an epoch has recorded it."""
    effects: list[Effect] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.barrier = SyncBarrier(self.effects)
