"""What the transport tells its user, and what it asks of the sockets."""

from msgspec import Struct

from sheepgroup.hosts import Endpoint

PeerId = bytes
"""One process: random bytes, so that a restart is a new peer."""


class PeerUp(Struct):
    """A stream to the peer has begun. This comes before any of its messages."""

    peer: PeerId
    name: str
    addresses: tuple[str, ...]


class Received(Struct):
    peer: PeerId
    payload: bytes


class Datagram(Struct):
    peer: PeerId
    payload: bytes


class Reset(Struct):
    """The stream has ended, and what was unacknowledged may be lost. What is sent now opens the next."""

    peer: PeerId


class Unreachable(Struct):
    """ICMP says that nobody listens at the peer's port. Firewalls say so too, and anyone can forge it."""

    peer: PeerId


class Replaced(Struct):
    """Another process with the key answers from the peer's address."""

    peer: PeerId


TransportEvent = PeerUp | Received | Datagram | Reset | Unreachable | Replaced


class Transmit(Struct):
    link: int
    destination: Endpoint | str
    """Text is an address that has yet to be resolved."""
    datagrams: list[bytes]
    """All of one size, but the last may be shorter."""
    train: int = 1
    """How many of them to hand to the kernel as one buffer."""
    peer: PeerId | None = None
    """The peer whose link shows the error if sending fails. None where failure is expected."""
