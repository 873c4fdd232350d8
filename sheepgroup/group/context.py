"""What a node keeps from one incarnation to the next."""

from collections.abc import Callable
from dataclasses import dataclass, field

from sheepgroup.group.effects import Effect
from sheepgroup.group.gather import EnteredTerm
from sheepgroup.group.log import Log
from sheepgroup.group.records import Entry, Member
from sheepgroup.group.reports import DataReport
from sheepgroup.group.sync_barrier import SyncBarrier


@dataclass
class Context:
    member: Member
    log: Log
    patience_s: float
    """How long to wait for a disk, a storage node or an answer."""
    random_bytes: Callable[[int], bytes]
    time_ms: Callable[[], int]
    """The wall clock, for times that people read and for the first lock token of a start."""
    lease_s: Callable[[], float]
    """The length of a lock session's lease."""
    timeout_s: Callable[[], float]
    """For how long the driver lets this node be silent."""
    folder: str = "DIR"
    """The node's directory, quoted for a shell, for the commands that messages suggest."""
    recall: Callable[[], bytes] = bytes
    """Returns the hint that the driver has kept, or nothing."""
    last_known_epoch: Entry | None = None
    """The last epoch that this node has heard of. Once it is set, the node refuses to be formatted."""
    absence_reason: str = ""
    """Why the node dropped out of its group. It is kept until the next epoch has recorded it."""
    data_report: DataReport | None = None
    """The storage node's latest."""
    entered: EnteredTerm = field(default_factory=EnteredTerm)
    """What the storage node said when it attached."""
    effects: list[Effect] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.barrier = SyncBarrier(self.effects)
