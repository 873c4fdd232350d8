"""Run by the oldest member: removes the segments and the dead members' files that nobody needs any more."""

from collections.abc import Callable

from sheepgroup.driver import Incarnation
from sheepgroup_drivers.local import fifo, order
from sheepgroup_drivers.local.folder import Folder


class GarbageCollector:
    def __init__(self, folder: Folder, log: order.OrderLog, read_to_end: Callable[[], None]) -> None:
        self._folder, self._log, self._read_to_end = folder, log, read_to_end
        self.view_changed = True
        self._collected_segment = 0
        self._abandoned: tuple[int, set[Incarnation]] | None = None
        """A log position, and dead members whose files can go once all have read up to it."""

    def collect(self, slowest_cursor: int) -> None:
        folder, log = self._folder, self._log
        if (segment := slowest_cursor // order.SEGMENT_RECORDS) > self._collected_segment:
            self._collected_segment = segment
            folder.remove_segments_before(segment)
        if self._abandoned and self._abandoned[0] <= slowest_cursor:
            for owner in self._abandoned[1]:
                if not fifo.is_alive(folder, owner):
                    folder.remove_files_of(owner)
            self._abandoned = None
        if self.view_changed and not self._abandoned:
            self.view_changed = False
            outside = folder.owners().difference(log.membership.members)
            dead = {owner for owner in outside if not fifo.is_alive(folder, owner)}
            # The dead append no more, so after this read all their records are before the position.
            self._read_to_end()
            self._abandoned = (log.position, dead.difference(log.membership.members))
