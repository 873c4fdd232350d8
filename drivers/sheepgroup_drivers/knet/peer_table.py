"""The processes that this one knows of, and the addresses at which it looks for more."""

from collections.abc import Container, Iterable

from msgspec import Struct

from sheepgroup_drivers.knet.effects import Connect, Contact, Forget, Output
from sheepgroup_drivers.knet.messages import MAX_MEMBERS, GroupId, GroupInfo, Hello, PeerId
from sheepgroup_drivers.knet.timing import LONG_AGO, Timing

_REMEMBERED_ADDRESSES = 2 * MAX_MEMBERS
_SHOWN_ADDRESSES = 5


class KnownPeer(Struct):
    name: str
    addresses: tuple[str, ...]
    wanted_at: float
    """When it was last heard from or needed as a member. It is forgotten some time after."""
    hello: Hello | None = None
    hello_at: float = LONG_AGO
    answered_at: float = LONG_AGO
    port_refused: bool = False


class PeerTable:
    def __init__(self, me: PeerId, given: Iterable[str], timing: Timing, output: Output) -> None:
        self._me = me
        self._timing = timing
        self._output = output
        self._seeds = dict.fromkeys(given)
        self._learnt_addresses: dict[str, None] = {}
        self.known: dict[PeerId, KnownPeer] = {}
        output.effects += [Contact(address, True) for address in self._seeds]

    @property
    def hello_interval_s(self) -> float:
        return self._timing.hello_interval_s(len(self.known))

    def fresh_since(self, now: float) -> float:
        """A hello that arrived before this time is too old to rely on."""
        return now - 3 * self.hello_interval_s

    def add(self, now: float, peer: PeerId, name: str, addresses: tuple[str, ...]) -> bool:
        """Has the transport connect to the peer, unless it is known already. Returns whether it is new."""
        if peer == self._me:
            return False
        if known := self.known.get(peer):
            known.name, known.wanted_at = name or known.name, now
            return False
        self.known[peer] = KnownPeer(name, addresses, now)
        self._output.effects.append(Connect(peer, addresses))
        return True

    def receive(self, now: float, peer: PeerId, hello: Hello) -> None:
        known = self.known.get(peer)
        if known and not (known.hello and hello.generation < known.hello.generation):
            known.hello, known.hello_at, known.wanted_at, known.port_refused = hello, now, now, False
            if hello.is_reply:
                known.answered_at = now

    def refused(self, peer: PeerId) -> None:
        if known := self.known.get(peer):
            known.hello, known.port_refused = None, True

    def clear_hellos(self, now: float) -> None:
        for known in self.known.values():
            known.hello, known.answered_at, known.wanted_at = None, LONG_AGO, now

    def group_infos(self, now: float) -> dict[PeerId, GroupInfo]:
        """The group that each peer has recently said it is in."""
        fresh = self.fresh_since(now)
        return {
            peer: known.hello.group_info
            for peer, known in self.known.items()
            if known.hello and known.hello.group_info and known.hello_at >= fresh
        }

    def other_groups_notice(
        self, now: float, group: GroupId, members: Container[PeerId], running: bool
    ) -> str | None:
        """A notice for the operator if peers are in another running group with the same key."""
        others = {
            self.known[peer].name: group_info
            for peer, group_info in self.group_infos(now).items()
            if group_info.running and group_info.group != group and peer not in members
        }
        names = ", ".join(sorted(others))
        if running and any(group_info.open for group_info in others.values()):
            return f"Another running group has the same key: {names}. The two do not merge; stop one of them."
        return (
            f"A group with the same key waits for its majority, and cannot be joined: {names}."
            if others
            else None
        )

    def no_answer_notice(self, own: Container[str]) -> str | None:
        """A notice for the operator if no seed address answers. A wrong key looks like that too."""
        others = [address for address in self._seeds if address not in own]
        if self.known or not others:
            return None
        shown = ", ".join(others[:_SHOWN_ADDRESSES]) + (" and more" if others[_SHOWN_ADDRESSES:] else "")
        return f"No peer answers at {shown}: each is down, cut off from UDP, or has another cluster key."

    def remember_address(self, address: str) -> None:
        """Keeps dialling a member after it is dropped, so that both sides of a partition meet again."""
        if address not in self._seeds and address not in self._learnt_addresses:
            self._learnt_addresses[address] = None
            self._output.effects.append(Contact(address, True))
            if len(self._learnt_addresses) > _REMEMBERED_ADDRESSES:
                self.drop_address(next(iter(self._learnt_addresses)))

    def drop_address(self, address: str) -> None:
        if address in self._learnt_addresses:
            del self._learnt_addresses[address]
            self._output.effects.append(Contact(address, False))

    def expire(self, now: float, needed: Container[PeerId]) -> None:
        oldest = self.fresh_since(now) - 2 * self._timing.patience_s
        for peer, known in list(self.known.items()):
            if peer in needed:
                known.wanted_at = now
            elif known.wanted_at < oldest:
                del self.known[peer]
                self._output.effects.append(Forget(peer))
