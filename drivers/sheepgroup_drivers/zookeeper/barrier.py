"""A barrier that a member passes before it trusts a server again after its lease has lapsed. No I/O.

The others may have dropped the member meanwhile, and the server may have lost that view since. A member
that had read the view finds it missing, and writes no more. So this member appends a request, and has no
lease until each of the others has appended an entry after it.
"""

from sheepgroup.driver import Departure, Incarnation
from sheepgroup_drivers.zookeeper.records import ViewRecord


class Barrier:
    def __init__(self, member: Incarnation) -> None:
        self._member = member
        self.awaited: set[Incarnation] = set()
        """The members that have yet to answer. While there are any, this member has no lease."""
        self.failed = False
        """Whether a member was dropped before it answered, so that the barrier can never be passed."""
        self.request = 0
        """The number of our request, until we have read it back from the queue; otherwise 0."""
        self._requests = 0
        self._owes_answer = False

    @property
    def needs_entry(self) -> bool:
        return bool(self.request) or self._owes_answer

    def begin(self, view: ViewRecord) -> None:
        self._requests += 1
        self.request, self.awaited = self._requests, set(view.members)

    def on_entry(self, sender: Incarnation, request: int) -> None:
        if sender != self._member:
            self._owes_answer |= bool(request)
        else:
            self._owes_answer = False
            if request == self.request:
                self.request = 0
        if not self.request:
            self.awaited.discard(sender)

    def on_view(self, view: ViewRecord) -> None:
        for member, why in view.left:
            if member in self.awaited and member != self._member:
                self.failed |= why is not Departure.GOODBYE
                self.awaited.remove(member)
        if self.request:
            self.awaited.update(view.joined)
