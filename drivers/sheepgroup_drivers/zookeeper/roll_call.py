"""Ends a member's doubt about a server that it was cut off from for longer than its lease. No I/O.

The others may have dropped the member meanwhile, and the server may have lost that view since. Whoever had
read the view finds it missing, and writes no more. So the member asks all to write, and has no lease until
each has an entry behind its question.
"""

from sheepgroup.driver import Departure, Incarnation
from sheepgroup_drivers.zookeeper.records import Roster


class RollCall:
    def __init__(self, member: Incarnation) -> None:
        self._member = member
        self.unheard: set[Incarnation] = set()
        """The member is in doubt while there are any."""
        self.failed = False
        """One of the unheard was dropped, and can no longer tell what it had read."""
        self.question = 0
        """The number of the question that is still to be read back; 0 if there is none."""
        self._questions = 0
        self._owes_answer = False

    @property
    def needs_entry(self) -> bool:
        return bool(self.question) or self._owes_answer

    def begin(self, roster: Roster) -> None:
        self._questions += 1
        self.question, self.unheard = self._questions, set(roster.members)

    def on_entry(self, sender: Incarnation, question: int) -> None:
        if sender != self._member:
            self._owes_answer |= bool(question)
        else:
            self._owes_answer = False
            if question == self.question:
                self.question = 0
        if not self.question:
            self.unheard.discard(sender)

    def on_view(self, roster: Roster) -> None:
        for member, why in roster.left:
            if member in self.unheard and member != self._member:
                self.failed |= why is not Departure.GOODBYE
                self.unheard.remove(member)
        if self.question:
            self.unheard.update(roster.joined)
