"""The core's output: I/O for the driver to perform, and events for the group layer."""

from collections.abc import Sequence

from msgspec import Struct

from sheepgroup.driver import Event
from sheepgroup_drivers.knet.messages import Packet, PeerId


class Send(Struct):
    peers: Sequence[PeerId]
    packet: Packet


class Connect(Struct):
    peer: PeerId
    addresses: tuple[str, ...]


class Forget(Struct):
    peer: PeerId


class Contact(Struct):
    """Starts, or stops, dialling whoever may answer at an address."""

    address: str
    wanted: bool


class Warn(Struct):
    text: str


Effect = Send | Connect | Forget | Contact | Warn


class Output(Struct):
    effects: list[Effect] = []
    """To be carried out in order."""
    events: list[Event] = []

    def send(self, peer: PeerId, packet: Packet) -> None:
        self.effects.append(Send((peer,), packet))

    def take_effects(self) -> list[Effect]:
        effects, self.effects = self.effects, []
        return effects

    def take_events(self) -> list[Event]:
        events, self.events = self.events, []
        return events
