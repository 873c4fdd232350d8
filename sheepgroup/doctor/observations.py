"""What the doctor has seen, before any of it is judged."""

from dataclasses import dataclass, field

from sheepgroup.rpc.diagnostics_pb2 import Description, Probe
from sheepgroup.rpc.group_pb2 import Space


@dataclass(frozen=True)
class Disk:
    folder: str
    """The node's directory, or the nearest above it that exists."""
    free_bytes: int
    space: Space.ValueType
    sync_times_s: tuple[float, ...]
    write_error: str = ""


@dataclass(frozen=True)
class Clock:
    ahead_s: float
    """Of the peer's clock."""
    error_s: float
    """The truth is at most this far from `ahead_s`."""


@dataclass
class Peer:
    address: str
    outward: list[Probe] = field(default_factory=list)
    """The first is of the daemon's TCP port."""
    back: list[Probe] | None = None
    """None if the peer was not asked, or did not answer."""
    description: Description | None = None
    other_key: bool = False
    call_error: str = ""
    """Why a call failed, although the port is open."""
    loopback: str = ""
    """Why its name means a loopback address here, if it does."""
    clock: Clock | None = None
    large_call_passed: bool | None = None

    @property
    def name(self) -> str:
        return (self.description and self.description.node.name) or self.address


@dataclass
class Observations:
    driver: str
    own: Description
    """The running node's own words, or else what the settings and the directory say."""
    key_file: str
    fingerprints: tuple[str, ...] = ()
    key_missing: bool = False
    key_error: str = ""
    directory_error: str = ""
    address_error: str = ""
    """A name or address of this node that is lacking."""
    loopback_warnings: list[str] = field(default_factory=list)
    listen_errors: list[str] = field(default_factory=list)
    answering: bool = False
    """Whether the node, or the doctor in its place, answers on all of the node's ports."""
    stores_data: bool = False
    fixed_mtu: int = 0
    disk: Disk | None = None
    disk_error: str = ""
    servers: list[Probe] = field(default_factory=list)
    """ZooKeeper's."""
    peers: list[Peer] = field(default_factory=list)
