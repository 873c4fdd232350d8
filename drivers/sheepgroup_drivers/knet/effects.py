"""What the core asks of the world."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from sheepgroup.driver import Event
from sheepgroup_drivers.knet.messages import Packet, PeerId


@dataclass(slots=True)
class Send:
    peers: Sequence[PeerId]
    packet: Packet


@dataclass(slots=True)
class Connect:
    peer: PeerId
    addresses: tuple[str, ...]


@dataclass(slots=True)
class Forget:
    peer: PeerId


@dataclass(slots=True)
class Contact:
    """Starts, or stops, dialling whoever may answer at an address."""

    address: str
    wanted: bool


@dataclass(slots=True)
class Warn:
    text: str


Effect = Send | Connect | Forget | Contact | Warn


@dataclass(slots=True)
class Outbox:
    effects: list[Effect] = field(default_factory=list)
    """To be carried out in order."""
    events: list[Event] = field(default_factory=list)

    def send(self, peer: PeerId, packet: Packet) -> None:
        self.effects.append(Send((peer,), packet))

    def take_effects(self) -> list[Effect]:
        effects, self.effects = self.effects, []
        return effects

    def take_events(self) -> list[Event]:
        events, self.events = self.events, []
        return events
