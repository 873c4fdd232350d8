"""The driver contract: one ordered stream of views and messages, and a lease.

1. Members see the same events in the same order, from the view in which they joined. What one member has
   delivered, every member that stays delivers too. A sender's messages keep their order, have no gaps, and
   reach the sender as well. None is delivered after the view that drops its sender.
2. A view has at most one successor: a group shrinks or ends, and never splits into two live groups.
3. A dropped member gets `Evicted`, and comes back only as a new incarnation that remembers no view. An
   incarnation is in one group for life: groups merge when the members of one are evicted and join the other.
4. A member's lease is counted from when it sent the last thing that a quorum answered. So it ends no later
   than `lease_s` after any member has delivered the view that drops it.
5. The group layer tells the driver who is admitted, and whether the group is running. A group that is not
   running never stalls: it dissolves, and its members gather again or merge with another.
6. A view says why each member left, and may hold many changes.
7. Queues are bounded. A slow member slows senders; a stuck one is dropped after the timeout.

A driver lives on the daemon's event loop, which it never blocks. Times are on `time.monotonic`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, ClassVar
lazy from importlib.metadata import entry_points

from msgspec import Struct

from sheepgroup.errors import InvalidInput, SheepgroupError

MAX_PAYLOAD_BYTES = (1 << 20) + (64 << 10)
INCARNATION_BYTES = 16
MAX_HINT_BYTES = 64 << 10
DEFAULT_PATIENCE_S = 3.0
"""The patience when no timeout is given. An adaptive timeout grows up to this."""

Incarnation = bytes
"""One stay of one node in one group: random bytes, never used twice."""


class DriverError(SheepgroupError):
    """The driver cannot work as it is set up, and waiting would not help."""


class BadDriverSpec(InvalidInput):
    """The text after `--driver`, or one of the driver's options, is malformed."""


class Departure(StrEnum):
    GOODBYE = "goodbye"
    GONE = "gone"
    SILENT = "silent"
    EXPELLED = "expelled"


class View(Struct, frozen=True):
    number: int
    """The same for every member, and greater in each later view of the group."""
    members: tuple[Incarnation, ...]
    """Oldest first; those that stay keep their order."""
    joined: tuple[Incarnation, ...]
    """All of `members` when this view founds the group."""
    left: Mapping[Incarnation, Departure]


class Message(Struct, frozen=True):
    sender: Incarnation
    payload: bytes


class Evicted(Struct, frozen=True):
    """The last event of an incarnation, which may come before its first view."""

    reason: str


Event = View | Message | Evicted


@dataclass(frozen=True, slots=True)
class Link:
    peer: str
    link: int
    address: str
    up: bool
    active: bool
    """Whether it carries the traffic to this peer now."""
    latency_s: float
    loss: float
    mtu: int
    """The IP packet size in use towards the peer."""
    mtu_in: int
    last_error: str


class Report(Struct, frozen=True):
    """What the driver has to tell an administrator, in whole sentences."""

    trouble: str = ""
    """Why this node has no group or no lease now."""
    notices: tuple[str, ...] = ()
    links: tuple[Link, ...] = ()
    other_group: bool = False
    """Whether a running group with the same key is in sight, without this node. A notice names it."""


class NoOptions(Struct, frozen=True, forbid_unknown_fields=True):
    pass


@dataclass(frozen=True, slots=True)
class DriverSettings:
    target: str
    """The driver spec after its first colon."""
    name: str
    """This node's name, for messages to people."""
    host: str
    port: int
    """Where others reach this daemon. It listens there on TCP from before `open` until after `close`."""
    keys: tuple[bytes, ...] = field(repr=False)
    """Secrets derived from the cluster keys. The first is for sending, and any is accepted; during a
    rotation the members' lists differ, but each member's first key is in every other's list."""
    timeout_s: float
    known_peers: tuple[str, ...] = ()
    """HOST:PORT of the other members of the last epoch."""
    listen_host: str = ""
    """The host to bind, if it is not `host`: a wildcard, or an address behind a translation."""
    options: Any = field(default_factory=NoOptions)
    """An instance of the driver's `options_type`."""
    adaptive: bool = False
    """No timeout was given: `timeout_s` is the driver's default, and the driver may lengthen it."""

    @property
    def patience_s(self) -> float:
        """How long to wait for anything but a silent member: to join, to leave, or before giving up."""
        return max(self.timeout_s, DEFAULT_PATIENCE_S) if self.adaptive else self.timeout_s


class Driver(ABC):
    options_type: ClassVar[type[Struct]] = NoOptions
    """The table of the configuration file that is named after the driver."""
    default_timeout_s: ClassVar[float] = DEFAULT_PATIENCE_S
    """How long a member may be silent, if no timeout is given."""

    def __init__(
        self,
        settings: DriverSettings,
        deliver: Callable[[Sequence[Event]], None],
        fail: Callable[[DriverError], None],
    ) -> None:
        """Checks the settings without I/O, and raises `BadDriverSpec`.

        `deliver` takes the next events, and `fail` a fault that shows only after `open`. Neither is called
        from inside one of the driver's plain methods; `deliver` may itself call any of them.
        """
        self.settings = settings
        self.deliver = deliver
        self.fail = fail

    @abstractmethod
    async def open(self) -> None:
        """Takes local resources, or raises `DriverError`. It does not wait for a peer or a server."""

    @abstractmethod
    async def close(self) -> None:
        """Frees everything. To the others, an incarnation that has not left is gone or silent."""

    @abstractmethod
    def join(self, incarnation: Incarnation) -> None:
        """Starts to join, or to found, the group, and keeps trying; the first view tells of success.

        Called again only after `Evicted` or `leave`. An earlier incarnation at this address is certainly
        dead, and is not waited for.
        """

    @abstractmethod
    async def leave(self) -> None:
        """Says goodbye after what was already sent, and returns within `settings.patience_s`.

        No event of this incarnation is delivered once it has begun, not even `Evicted`.
        """

    @abstractmethod
    def send(self, payload: bytes) -> None:
        """Queues up to `MAX_PAYLOAD_BYTES` for all members, at once. Outside a view it does nothing."""

    @abstractmethod
    async def drain(self) -> None:
        """Returns when the queue has room or the incarnation has ended. Bulk senders await it first."""

    @abstractmethod
    def expel(self, member: Incarnation) -> None:
        """Asks for a view without another member. Nothing happens if it has left already."""

    @abstractmethod
    def lease_until(self) -> float:
        """When this member's lease ends; in the past outside a view. Cheap enough to ask on every call."""

    @property
    def lease_s(self) -> float:
        """The longest lease of this incarnation, fixed from its first view on."""
        return self.settings.timeout_s

    @property
    def timeout_s(self) -> float:
        """How long this member may be silent now. At most `lease_s`."""
        return self.lease_s

    def confirmed_at(self) -> float:
        """A time by which no member had delivered a view without this one; -inf outside a view."""
        return self.lease_until() - self.lease_s

    def set_zones(self, zones: Mapping[Incarnation, str]) -> None:  # noqa: B027
        """Says which members may fail together. A member that is not listed is a zone of its own.

        It is called just before each `set_standing`, and is in force with it.
        """

    def set_standing(self, admitted: frozenset[Incarnation], running: bool) -> None:  # noqa: B027
        """Says who may vote, and whether the group should rather stall than dissolve.

        Members say the same at the same point of the stream, once they know the group's state. It is in
        force by the time that each of `admitted` has had a message delivered that it sent afterwards.
        """

    def remember(self, hint: bytes) -> None:  # noqa: B027
        """Keeps up to `MAX_HINT_BYTES` beyond the life of the group, in place of the last hint, if it can.

        One member calls it for each epoch, and does not wait. To lose a hint is harmless.
        """

    def recall(self) -> bytes:
        """The latest hint as of this incarnation's first view or later; empty if there is none."""
        return b""

    def give_up(self) -> None:  # noqa: B027
        """Ends a stall on an operator's word: this member, and those stalled with it, get `Evicted`."""

    def reconfigure(self, options: Any) -> None:
        """Takes new options, or raises `BadDriverSpec` and keeps the old ones."""
        if options != self.settings.options:
            raise BadDriverSpec("This driver's options change only with a restart.")

    def report(self) -> Report:
        return Report()


def find_driver(spec: str) -> tuple[str, type[Driver], str]:
    """The name, class and target of `NAME:TARGET`. Only the chosen driver is imported."""
    installed = entry_points(group="sheepgroup.drivers")
    name, _, target = spec.partition(":")
    if name not in installed.names or not target:
        known = ", ".join(sorted(installed.names))
        raise BadDriverSpec(
            f"The driver spec {spec!r} is not NAME:TARGET (as in knet:HOST:7000) with NAME one of {known}."
        )
    return name, installed[name].load(), target
