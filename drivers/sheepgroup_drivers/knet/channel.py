"""The members of one view by rank, and sending to them. Rank 0 is the oldest."""

from collections.abc import Iterable

from sheepgroup_drivers.knet.effects import Output, Send
from sheepgroup_drivers.knet.messages import InView, PeerId, ViewConfig

# With one relay, its silence would end every lease before it could be dropped.
_RELAYS = (0, 1)


class ViewChannel:
    """A member ignores packets of a view that it lacks, so the configuration is sent ahead of them."""

    def __init__(self, config: ViewConfig, me: PeerId, output: Output, relays_above: int) -> None:
        self.config = config
        self.members = config.members
        self.key = config.group, config.view
        self.output = output
        self.ranks = {member.peer: rank for rank, member in enumerate(config.members)}
        self.me = self.ranks[me]
        self.others = [rank for rank in range(len(config.members)) if rank != self.me]
        self.relays: tuple[int, ...] = _RELAYS if len(config.members) > relays_above else ()
        """In a large group, the members that exchange heartbeats with all, so that the rest need not."""
        self.relies_on_relays = bool(self.relays) and self.me not in self.relays
        self.is_pair = len(config.members) == 2
        """With two members, the receiver of a slot knows that both hold it, and needs no `Stable`."""
        self.lacking_config = set(self.others)
        """The members that may not have this view's configuration, and have not been sent it."""

    def send(self, ranks: Iterable[int], packet: InView) -> None:
        peers = []
        for rank in ranks:
            if rank in self.lacking_config:
                self.send_config(rank)
            peers.append(self.members[rank].peer)
        if peers:
            self.output.effects.append(Send(peers, packet))

    def send_config(self, rank: int) -> None:
        if rank in self.lacking_config:
            self.lacking_config.remove(rank)
            self.output.send(self.members[rank].peer, self.config)

    def note_holder(self, peer: PeerId, config: ViewConfig) -> None:
        """A member that has sent us this view's configuration need not be sent it."""
        if (config.group, config.view) == self.key and peer in self.ranks:
            self.lacking_config.discard(self.ranks[peer])

    def names(self, ranks: Iterable[int]) -> str:
        return ", ".join(sorted(self.members[rank].name for rank in ranks))
