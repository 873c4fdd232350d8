"""What is on the wire, and its limits.

    greeting   "SG", version, sender's id, nonce | sealed Greeting
    packet     kind and link, receiver's token, number, salt, value | sealed body

All before the bar is authenticated. A packet's nonce is its number and salt. Its value is the place in the
stream for DATA, and the round for a probe.
"""

import struct
from typing import Annotated

import msgspec

from sheepgroup.codec import Codec

VERSION = 1
MAX_LINKS = 8
MAX_MTU = 65_520
MIN_MTU_IPV4, MIN_MTU_IPV6 = 576, 1280
IP_UDP_BYTES_IPV4, IP_UDP_BYTES_IPV6 = 28, 48

MAX_DATAGRAM_BYTES = 500
"""Fits the smallest MTU."""
MAX_MESSAGE_BYTES = 2 << 20
MAX_BACKLOG_BYTES = 64 << 20
STREAM_WINDOW_BYTES = 2 << 20
"""How far a sender may run ahead of the first byte that the receiver lacks."""
MAX_ACK_RANGES = 24
"""Fits the smallest MTU."""
ACK_DELAY_S = 0.005

PEER_ID_BYTES = 16
MAGIC = b"SG"
GREETING_HEADER = struct.Struct(f"!2sB{PEER_ID_BYTES}s12s")

HEADER = struct.Struct("!BIQ4sQ")
TOKEN = slice(1, 5)
NONCE = slice(5, 17)
TAG_BYTES = 16
OVERHEAD_BYTES = HEADER.size + TAG_BYTES
MESSAGE_LENGTH = struct.Struct("!I")

# The link's number is added to these. None of the sums is the first byte of MAGIC.
DATA, DATAGRAM, CONTROL, PROBE, TRAIN_PROBE = range(0x80, 0x80 + 5 * MAX_LINKS, MAX_LINKS)

MAX_COUNT = (1 << 63) - 1
Count = Annotated[int, msgspec.Meta(ge=0, le=MAX_COUNT)]
Token = Annotated[int, msgspec.Meta(ge=0, le=(1 << 32) - 1)]
Size = Annotated[int, msgspec.Meta(ge=0, le=MAX_MTU)]
Range = tuple[int, int]
"""From the first byte to just past the last."""


class Greeting(msgspec.Struct, array_like=True):
    """A handshake packet. No token is given twice, so a greeting that echoes a new one is no replay."""

    number: Count
    link: Count
    address: str
    """The sender's own, on this link."""
    to: bytes
    """Empty in a dial, whose sender does not know who will answer."""
    token: Token
    echo: Token
    """The latest token that the sender has had from `to`."""
    dial: Count
    """Tells the dialler which of its addresses is answering."""
    wants_answer: bool


class Introduction(msgspec.Struct, array_like=True):
    """The first message of every stream."""

    name: str
    addresses: Annotated[tuple[str, ...], msgspec.Meta(min_length=1, max_length=MAX_LINKS)]


class Ack(msgspec.Struct, array_like=True, tag=0):
    complete: Count
    """Every byte before this has arrived."""
    largest_number: Count
    """The highest number of a DATA packet that has arrived."""
    held: Annotated[list[tuple[Count, Count]], msgspec.Meta(max_length=MAX_ACK_RANGES)]
    """Later ranges that have arrived, in order."""


class Ping(msgspec.Struct, array_like=True, tag=1):
    number: Count
    mtu: Size


class Pong(msgspec.Struct, array_like=True, tag=2):
    number: Count
    mtu: Size
    round: Count
    """The latest round of which a probe has arrived."""
    largest_bytes: Size
    train_arrived: bool


Control = Ack | Ping | Pong

GREETINGS = Codec[Greeting](Greeting)
INTRODUCTIONS = Codec[Introduction](Introduction)
CONTROLS = Codec[Control](Control)
