"""Where a node listens, and the addresses that it publishes. They follow from its settings alone."""

import socket
from dataclasses import dataclass

from sheepgroup.daemon.settings import Settings
from sheepgroup.errors import InvalidInput
from sheepgroup.hosts import is_loopback, is_wildcard
from sheepgroup.rpc.address import MAX_PORT, join_address, split_address

STORE_PORT_OFFSET = 100


@dataclass(frozen=True)
class Listener:
    setting: str
    """The flag that changes it."""
    host: str
    port: int
    """0 for any free one."""
    published_host: str = ""
    """By which others reach it, at the same port. Empty if it is not published."""

    @property
    def address(self) -> str:
        return join_address(self.host, self.port)

    @property
    def published(self) -> str:
        return join_address(self.published_host, self.port)


@dataclass(frozen=True)
class Addresses:
    daemon: Listener
    """TCP, and with knet UDP too."""
    store: Listener | None
    """None without the built-in storage node."""
    metrics: Listener | None

    @property
    def listeners(self) -> list[Listener]:
        return [each for each in (self.daemon, self.store, self.metrics) if each]


def plan_addresses(settings: Settings) -> Addresses:
    """Asks no resolver. Raises `InvalidInput` for settings that can never work."""
    host, port = split_address(settings.listen)
    published = settings.advertise or (_machine_name() if is_wildcard(host) else host)
    if is_wildcard(published):
        raise InvalidInput(f"--advertise takes the host by which others reach this node, not {published}.")
    daemon = Listener("--listen", host, port, published)
    addresses = Addresses(
        daemon,
        None if settings.no_store or settings.attach else _store_listener(settings.store_listen, daemon),
        Listener("--metrics", *split_address(settings.metrics)) if settings.metrics else None,
    )
    for listener in addresses.listeners:
        if is_wildcard(listener.host) and ":" not in listener.host and ":" in listener.published_host:
            raise InvalidInput(ipv4_only(listener))
    return addresses


def ipv4_only(listener: Listener) -> str:
    return (
        f"{listener.address} answers only on IPv4, and {listener.published_host} has no IPv4 address; "
        f"to answer on IPv6, give {listener.setting} [::]:{listener.port}."
    )


def _store_listener(store_listen: str, daemon: Listener) -> Listener:
    if store_listen:
        host, port = split_address(store_listen)
    elif not daemon.port or (is_loopback(daemon.host) and is_loopback(daemon.published_host)):
        # No firewall stands in between, and many nodes may share the machine.
        host, port = daemon.host, 0
    elif (port := daemon.port + STORE_PORT_OFFSET) <= MAX_PORT:
        host = daemon.host
    else:
        raise InvalidInput(
            f"The storage node listens {STORE_PORT_OFFSET} above the port {daemon.port}, and there is no "
            f"port {port}; choose a lower one, or give --store-listen."
        )
    # A host of its own is a separate storage network, to which --advertise does not apply.
    follows_daemon = is_wildcard(host) or host == daemon.host
    return Listener("--store-listen", host, port, daemon.published_host if follows_daemon else host)


def _machine_name() -> str:
    name = socket.gethostname()
    try:
        split_address(f"{name}:0")
    except InvalidInput:
        raise InvalidInput(
            f"This machine's name {name!r} cannot be part of an address; "
            "give --advertise with the host by which others reach this node."
        ) from None
    return name
