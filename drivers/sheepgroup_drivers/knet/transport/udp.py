"""The transport on real sockets, under asyncio."""

import asyncio
import errno
import logging
import os
import time
from functools import partial

from sheepgroup.driver import BadDriverSpec, DriverError, DriverSettings
from sheepgroup.hosts import Endpoint, explain_loopback, is_ipv6, is_loopback, look_up
from sheepgroup_drivers.knet.transport.adapter import Deliver, TransportAdapter
from sheepgroup_drivers.knet.transport.address import format_address
from sheepgroup_drivers.knet.transport.core import Transport
from sheepgroup_drivers.knet.transport.events import Transmit
from sheepgroup_drivers.knet.transport.options import KnetOptions, plan_links
from sheepgroup_drivers.knet.transport.resolver import Resolver
from sheepgroup_drivers.knet.transport.sockets import LinkSocket
from sheepgroup_drivers.knet.transport.wire import MIN_MTU_IPV6

WILDCARDS = ("0.0.0.0", "::")

log = logging.getLogger(__name__)


def _entropy(size: int) -> bytes:
    """Random bytes mixed with the clock, since clones of a virtual machine may draw the same bytes."""
    return (int.from_bytes(os.urandom(size)) ^ time.time_ns() % (1 << 8 * size)).to_bytes(size)


class UdpTransport(TransportAdapter):
    def __init__(self, settings: DriverSettings, deliver: Deliver) -> None:
        """Checks the settings without I/O, and raises `BadDriverSpec`."""
        options = settings.options if isinstance(settings.options, KnetOptions) else KnetOptions()
        address = format_address((settings.host, settings.port))
        super().__init__(Transport(settings.name, address, settings.keys, options, _entropy), deliver)
        self._settings = settings
        self._first_mtu = options.mtu
        self._sockets: list[LinkSocket] = []
        self._timer: asyncio.Handle | None = None

    async def open(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._resolver = Resolver(self._warn)
        try:
            for link, address in enumerate(self.addresses):
                try:
                    local = await self._local_endpoint(link)
                    self._sockets.append(
                        LinkSocket(local, partial(self._on_icmp_error, link), may_be_absent=link > 0)
                    )
                except OSError as error:
                    raise DriverError(f"Cannot listen on UDP at {address}: {error.strerror}.") from None
            self._check_mtu(self._first_mtu)
        except BaseException:
            self.close()
            raise
        for link, link_socket in enumerate(self._sockets):
            self._loop.add_reader(link_socket.socket, self._read, link)
        self._start()

    def close(self) -> None:
        """Sends what it can at once, and waits for nothing."""
        self.flush()
        self._running = False
        if self._timer:
            self._timer.cancel()
        while self._sockets:
            with self._sockets.pop().socket as udp:
                self._loop.remove_reader(udp)

    def reconfigure(self, options: KnetOptions) -> None:
        plan_links(options, self._settings.host)
        self._check_mtu(options.mtu)
        super().reconfigure(options)

    async def _local_endpoint(self, link: int) -> Endpoint:
        settings, links = self._settings, self.core.own_links
        listen_host = settings.listen_host if link == 0 else ""
        if listen_host and listen_host not in WILDCARDS:
            return (await look_up(listen_host, settings.port))[0]
        endpoint = (await look_up(links[link].host, settings.port))[0]
        # Bind the wildcard only with one link: it would take the port from the sockets of the others.
        if listen_host and len(links) == 1:
            return (WILDCARDS[is_ipv6(endpoint)], settings.port)
        return endpoint

    def _check_mtu(self, mtu: int) -> None:
        if not (mtu and self._sockets):
            return
        if mtu < MIN_MTU_IPV6 and any(is_ipv6(link.local) for link in self._sockets):
            raise BadDriverSpec(f"knet.mtu cannot be {mtu}: a link on IPv6 needs {MIN_MTU_IPV6} at least.")
        if mtu > (largest := max(link.largest_interface_mtu() for link in self._sockets)):
            raise BadDriverSpec(f"knet.mtu cannot be {mtu}: no interface here has an MTU above {largest}.")

    def _read(self, link: int) -> None:
        now = time.monotonic()
        for source, size, pieces in self._sockets[link].receive():
            if len(data := b"".join(pieces)) > size:
                self.core.receive_train(now, link, source, data, size)
            else:
                self.core.receive(now, link, source, data)
        self._dispatch()

    def _on_icmp_error(self, link: int, endpoint: Endpoint, number: int) -> None:
        if number != errno.EMSGSIZE:
            port_closed = number == errno.ECONNREFUSED
            self.core.on_icmp_error(self._now(), link, endpoint, os.strerror(number), port_closed=port_closed)

    def _transmit(self, transmit: Transmit) -> None:
        if isinstance(transmit.destination, str):
            self._resolver.resolve(transmit.destination, partial(self._send_resolved, transmit))
        else:
            self._send(transmit, transmit.destination)

    def _send_resolved(self, transmit: Transmit, endpoints: list[Endpoint]) -> None:
        if not self._running:
            return
        ipv6 = is_ipv6(self._sockets[transmit.link].local)
        for endpoint in (usable := [endpoint for endpoint in endpoints if is_ipv6(endpoint) == ipv6]):
            self._send(transmit, endpoint)
        # A dial goes out on every link, and needs only one of them to fit.
        if not usable and (transmit.peer or all(is_ipv6(link.local) == ipv6 for link in self._sockets)):
            self._warn(
                f"The peer {transmit.destination} has no IPv{6 if ipv6 else 4} address, "
                f"which link {transmit.link} of this node needs."
            )
        self._arm_timer()

    def _send(self, transmit: Transmit, destination: Endpoint) -> None:
        send, datagrams, train = self._sockets[transmit.link].send, transmit.datagrams, transmit.train
        for start in range(0, len(datagrams), train):
            if not (error := send(datagrams[start : start + train], destination)):
                continue
            if transmit.peer:
                self.core.send_failed(self._now(), transmit.peer, transmit.link, str(error.strerror))
            elif transmit.link == 0 and not is_loopback(destination[0]):
                self._warn_if_on_loopback()

    def _warn_if_on_loopback(self) -> None:
        if is_loopback(number := self._sockets[0].local[0]):
            given = self._settings.listen_host
            name = given if given and given not in WILDCARDS else self._settings.host
            why = "" if is_loopback(name) else f", because {explain_loopback(name, number)}"
            self._warn(
                f"This node listens on loopback{why}, so it cannot reach its peers on other machines. "
                "Give --listen an address that they can reach."
            )

    def _warn(self, text: str) -> None:
        self.core.notices.warn(self._now(), text)

    def _now(self) -> float:
        return time.monotonic()

    def _set_timer(self, time: float) -> None:
        if self._timer:
            self._timer.cancel()
        loop = self._loop
        self._timer = (
            loop.call_soon(self._on_timer) if time <= self._now() else loop.call_at(time, self._on_timer)
        )

    def _log(self, warning: bool, line: str) -> None:
        log.log(logging.WARNING if warning else logging.INFO, "%s", line)
