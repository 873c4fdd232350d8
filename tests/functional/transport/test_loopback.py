"""The UDP transport on loopback sockets, where no privileges are needed."""

import asyncio
import socket
import time
from contextlib import AsyncExitStack

import pytest

from sheepgroup.driver import BadDriverSpec, DriverError, DriverSettings
from sheepgroup.testing.cluster_host import PATIENCE_S, Ports
from sheepgroup_drivers.knet.transport import resolver, sockets
from sheepgroup_drivers.knet.transport.address import format_address
from sheepgroup_drivers.knet.transport.events import Datagram, PeerUp, Received, Replaced, Unreachable
from sheepgroup_drivers.knet.transport.options import KnetOptions, LinkOptions
from sheepgroup_drivers.knet.transport.udp import UdpTransport
from sheepgroup_drivers.knet.transport.wire import MAX_MESSAGE_BYTES, MAX_MTU


class Machine(AsyncExitStack):
    def __init__(self):
        super().__init__()
        self.ports = Ports()
        self.callback(self.ports.close)

    async def open(self, host="127.0.0.1", port=0, key=b"key", listen_host="", **options):
        events = []
        port = port or self.ports.reserve()
        settings = DriverSettings(
            "", f"at {port}", host, port, (key,), 3, options=KnetOptions(**options), listen_host=listen_host
        )
        transport = UdpTransport(settings, events.extend)
        await transport.open()
        self.callback(transport.close)
        transport.events, transport.port = events, port
        return transport


def on_a_machine(test):
    async def run():
        async with Machine() as machine, asyncio.timeout(PATIENCE_S):
            await test(machine)

    return lambda: asyncio.run(run())


async def until(condition):
    while not condition():
        await asyncio.sleep(0.005)


async def meet(a, b):
    a.contact(b.addresses[0])
    await until(lambda: any(isinstance(event, PeerUp) and event.peer == b.id for event in a.events))


@pytest.mark.parametrize(
    ("host", "listen_host"),
    [("127.0.0.1", ""), ("::1", ""), ("localhost", "localhost"), ("127.0.0.2", "0.0.0.0")],
)
def test_the_largest_message_passes_between_addresses_of_every_kind(host, listen_host):
    @on_a_machine
    async def run(machine):
        a, b = [await machine.open(host, listen_host=listen_host) for _ in range(2)]
        for address in (a.addresses[0], format_address(("localhost", a.port))):
            a.contact(address)
        await meet(a, b)
        payloads = [b"", bytes(range(256)) * (MAX_MESSAGE_BYTES // 256), b"last"]
        for payload in payloads:
            a.send(b.id, payload)
        await until(lambda: len(b.events) == 4 and [link.mtu for link in a.links()] == [MAX_MTU])
        assert b.events[1:] == [Received(a.id, payload) for payload in payloads]
        assert a.events == [PeerUp(b.id, f"at {b.port}", b.addresses)]

    run()


def test_a_closed_port_is_reported_and_costs_other_peers_no_datagram():
    @on_a_machine
    async def run(machine):
        a, dead, alive = [await machine.open() for _ in range(3)]
        await meet(a, dead)
        await meet(a, alive)
        await until(lambda: alive.events)
        dead.close()
        for beat in range(20):
            a.send_datagram(dead.id, b"")
            a.send_datagram(alive.id, bytes([beat]))
        await until(lambda: len(alive.events) == 21 and Unreachable(dead.id) in a.events)
        assert alive.events[1:] == [Datagram(a.id, bytes([beat])) for beat in range(20)]

        began_s = time.process_time()
        await until(lambda: not min(link.up for link in a.links()))
        assert time.process_time() - began_s < 0.5

        await machine.open(port=dead.port)
        await until(lambda: Replaced(dead.id) in a.events)
        assert Unreachable(alive.id) not in a.events

    run()


def test_another_key_and_another_family_are_named_in_the_log(caplog):
    @on_a_machine
    async def run(machine):
        a, stranger = await machine.open(), await machine.open(key=b"another")
        stranger.contact(a.addresses[0])
        a.contact(f"[::1]:{stranger.port}")
        await until(lambda: len(a.notices()) == 2)
        assert a.events == stranger.events == []
        assert f"The peer at 127.0.0.1:{stranger.port} has another cluster key" in caplog.text
        assert "has no IPv4 address" in caplog.text

    run()


def test_a_name_that_cannot_be_resolved_is_named_and_holds_nobody_up():
    @on_a_machine
    async def run(machine):
        a, b = await machine.open(), await machine.open()
        a.contact("two..dots:7000")
        await meet(a, b)
        await until(a.notices)
        assert a.notices() == ("The peer two..dots cannot be resolved: Not a valid name.",)

    run()


def test_a_start_that_fails_says_why_and_frees_its_ports():
    @on_a_machine
    async def run(machine):
        port = machine.ports.reserve()
        with socket.socket(type=socket.SOCK_DGRAM) as taken:
            taken.bind(("127.0.0.2", port))
            with pytest.raises(DriverError, match=f"UDP at 127.0.0.2:{port}: Address already in use"):
                await machine.open(port=port, links=(LinkOptions("127.0.0.2"),))
        with pytest.raises(BadDriverSpec, match="IPv6 needs 1280"):
            await machine.open(port=port, links=(LinkOptions("::1"),), mtu=1000)
        await machine.open(port=port)

    run()


def test_copies_of_a_machine_whose_kernel_repeats_its_random_bytes_still_differ(monkeypatch):
    monkeypatch.setattr("os.urandom", bytes)
    settings = DriverSettings("", "n0", "127.0.0.1", 7000, (b"key",), 3)
    assert UdpTransport(settings, print).id != UdpTransport(settings, print).id


def test_a_name_is_followed_when_it_resolves_late_and_when_it_changes(monkeypatch):
    names, real = {}, socket.getaddrinfo

    def name_server(host, port, flags=0, **options):
        known = host if flags & socket.AI_NUMERICHOST else names.get(host, host)
        return real(known, port, flags=socket.AI_NUMERICHOST, **options)

    monkeypatch.setattr(socket, "getaddrinfo", name_server)
    monkeypatch.setattr(resolver, "FRESH_S", 0.1)

    @on_a_machine
    async def run(machine):
        a, port = await machine.open(), machine.ports.reserve()
        a.contact(f"peer.test:{port}")
        await until(a.notices)
        for host in ("127.0.0.2", "127.0.0.3"):
            names["peer.test"] = host
            b = await machine.open("peer.test", port)
            await until(lambda b=b: PeerUp(b.id, f"at {port}", b.addresses) in a.events)
            assert f"{host}:{port}" in [link.address for link in a.links()]
            b.close()

    run()


def test_a_closed_port_is_reported_on_ipv6_too():
    @on_a_machine
    async def run(machine):
        a, dead = [await machine.open("::1") for _ in range(2)]
        await meet(a, dead)
        dead.close()
        await until(lambda: Unreachable(dead.id) in a.events)
        assert a.links()[0].last_error.endswith("Connection refused")

    run()


def test_a_kernel_that_cannot_join_datagrams_carries_bulk_data(monkeypatch):
    monkeypatch.setattr(sockets, "UDP_GRO", 9999)  # Refused, as the real option is before Linux 5.0.

    @on_a_machine
    async def run(machine):
        a, b = [await machine.open(mtu=1500) for _ in range(2)]
        await meet(a, b)
        a.send(b.id, payload := bytes(MAX_MESSAGE_BYTES))
        await until(lambda: Received(a.id, payload) in b.events)

    run()
