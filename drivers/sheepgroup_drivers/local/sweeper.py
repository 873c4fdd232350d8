"""The oldest member's chore: removing the segments and the rings that all have finished with."""

from collections.abc import Callable

from sheepgroup.driver import Incarnation
from sheepgroup_drivers.local import bell, order
from sheepgroup_drivers.local.folder import Folder


class Sweeper:
    def __init__(self, folder: Folder, log: order.OrderLog, read_to_end: Callable[[], None]) -> None:
        self._folder, self._log, self._read_to_end = folder, log, read_to_end
        self.view_changed = True
        self._swept_segment = 0
        self._abandoned: tuple[int, set[Incarnation]] | None = None
        """Owners of files that nobody needs once all have read up to the position."""

    def sweep(self, slowest_cursor: int) -> None:
        folder, log = self._folder, self._log
        if (segment := slowest_cursor // order.SEGMENT_RECORDS) > self._swept_segment:
            self._swept_segment = segment
            folder.remove_segments_before(segment)
        if self._abandoned and self._abandoned[0] <= slowest_cursor:
            for owner in self._abandoned[1]:
                if not bell.is_alive(folder, owner):
                    folder.remove_files_of(owner)
            self._abandoned = None
        if self.view_changed and not self._abandoned:
            self.view_changed = False
            outside = folder.owners().difference(log.roster.members)
            dead = {owner for owner in outside if not bell.is_alive(folder, owner)}
            self._read_to_end()  # The dead append no more, so all that they wrote lies before the position.
            self._abandoned = (log.position, dead.difference(log.roster.members))
