"""The members of one view, and the way to each of them."""

from collections.abc import Iterable

from sheepgroup_drivers.knet.effects import Outbox, Send
from sheepgroup_drivers.knet.messages import InView, PeerId, Roster


class Circle:
    """Sends within a view. The roster goes ahead of the first packet, so that none arrives too early."""

    def __init__(self, roster: Roster, me: PeerId, outbox: Outbox) -> None:
        self.roster = roster
        self.members = roster.members
        self.key = roster.group, roster.view
        self.outbox = outbox
        self.places = {member.peer: place for place, member in enumerate(roster.members)}
        self.me = self.places[me]
        self.others = [place for place in range(len(roster.members)) if place != self.me]
        self.is_pair = len(roster.members) == 2
        """Then whoever gets a slot knows that all hold it."""
        self.uninformed = set(self.others)
        """Those who are not known to have the roster, or to have it coming."""

    def send(self, places: Iterable[int], packet: InView) -> None:
        peers = []
        for place in places:
            if place in self.uninformed:
                self.inform(place)
            peers.append(self.members[place].peer)
        if peers:
            self.outbox.effects.append(Send(peers, packet))

    def inform(self, place: int) -> None:
        if place in self.uninformed:
            self.uninformed.remove(place)
            self.outbox.send(self.members[place].peer, self.roster)

    def names(self, places: Iterable[int]) -> str:
        return ", ".join(sorted(self.members[place].name for place in places))
