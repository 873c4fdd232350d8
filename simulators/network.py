"""A datagram network in virtual time, and the knet transport on it."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from math import inf

from sheepgroup.hosts import Endpoint, is_ipv6
from sheepgroup_drivers.knet.transport import wire
from sheepgroup_drivers.knet.transport.adapter import Deliver, TransportAdapter
from sheepgroup_drivers.knet.transport.address import parse_address
from sheepgroup_drivers.knet.transport.core import Transport
from sheepgroup_drivers.knet.transport.events import Transmit
from sheepgroup_drivers.knet.transport.options import KnetOptions
from simulators.world import World

KEY = b"the key of a simulated cluster"


@dataclass(slots=True)
class Path:
    """One direction between two hosts. Any field may be changed at any time."""

    delay_s: float = 0.0005
    jitter_s: float = 0.0
    """Each datagram takes up to this much longer, so they overtake each other."""
    loss: float = 0.0
    duplication: float = 0.0
    mtu: int = 1500
    """Larger packets vanish."""
    filters_trains: bool = False
    """Whether a train counts as one packet, as it does for a packet filter."""
    cut: bool = False
    bytes_per_s: float = inf
    queue_s: float = inf
    """What would wait longer than this for its turn on the wire is dropped."""
    busy_until: float = 0.0


@dataclass(slots=True)
class Socket:
    receive: Callable[[Endpoint, list[bytes]], None]
    """Takes the source, and one datagram or a train that has stayed together."""
    refused: Callable[[Endpoint], None] = lambda destination: None


class DatagramNetwork:
    def __init__(self, world: World, default: Callable[[], Path] = Path) -> None:
        self.world = world
        self.sockets: dict[Endpoint, Socket] = {}
        self.paths: defaultdict[tuple[str, str], Path] = defaultdict(default)
        """By the hosts of sender and receiver."""
        self.taps: list[Callable[[Endpoint, Endpoint, bytes], None]] = []
        """Each sees the source, the destination and the bytes of all that is sent."""

    def both_ways(self, one: str, other: str, **fields: object) -> None:
        for path in (self.paths[one, other], self.paths[other, one]):
            for name, value in fields.items():
                setattr(path, name, value)

    def send(self, source: Endpoint, destination: Endpoint, train: list[bytes]) -> None:
        for tap in self.taps:
            for datagram in train:
                tap(source, destination, datagram)
        path, chance = self.paths[source[0], destination[0]], self.world.random.random
        room = path.mtu - (wire.IP_UDP_BYTES_IPV6 if is_ipv6(source) else wire.IP_UDP_BYTES_IPV4)
        if path.cut or (path.filters_trains and sum(map(len, train)) > room):
            return
        passing = [datagram for datagram in train if len(datagram) <= room and chance() >= path.loss]
        passing += [datagram for datagram in passing if chance() < path.duplication]
        together = passing == train and not path.jitter_s and path.bytes_per_s == inf
        for part in [train] if together else [[datagram] for datagram in passing]:
            begins = max(self.world.now, path.busy_until)
            if begins - self.world.now <= path.queue_s:
                path.busy_until = begins + len(part[0]) / path.bytes_per_s
                arrival = path.busy_until + path.delay_s + chance() * path.jitter_s
                self.world.at(arrival, self._arrive, source, destination, part)

    def _arrive(self, source: Endpoint, destination: Endpoint, train: list[bytes]) -> None:
        if socket := self.sockets.get(destination):
            socket.receive(source, train)
        elif (sender := self.sockets.get(source)) and not self.paths[destination[0], source[0]].cut:
            sender.refused(destination)


class SimulatedTransport(TransportAdapter):
    def __init__(
        self,
        network: DatagramNetwork,
        name: str,
        address: str,
        deliver: Deliver,
        options: KnetOptions | None = None,
        keys: Sequence[bytes] = (KEY,),
    ) -> None:
        self.world = network.world
        super().__init__(
            Transport(name, address, keys, options or KnetOptions(), self.world.random.randbytes), deliver
        )
        self.name = name
        self.logged: list[str] = []
        self._network = network
        self._endpoints = [parse_address(address) for address in self.addresses]
        self._timers_set = 0
        for link, endpoint in enumerate(self._endpoints):
            network.sockets[endpoint] = Socket(partial(self._receive, link), partial(self._refused, link))
        self._start()

    def close(self) -> None:
        """As if the process were killed."""
        self._running = False
        for endpoint in self._endpoints:
            del self._network.sockets[endpoint]

    def _receive(self, link: int, source: Endpoint, train: list[bytes]) -> None:
        if len(train) == 1:
            self.core.receive(self.world.now, link, source, train[0])
        else:
            self.core.receive_train(self.world.now, link, source, b"".join(train), len(train[0]))
        self._dispatch()

    def _refused(self, link: int, destination: Endpoint) -> None:
        self.core.on_icmp_error(self.world.now, link, destination, "Connection refused", port_closed=True)
        self._arm_timer()

    def _now(self) -> float:
        return self.world.now

    def _set_timer(self, time: float) -> None:
        self._timers_set += 1
        self.world.at(time, self._fire_if_latest, self._timers_set)

    def _fire_if_latest(self, number: int) -> None:
        if self._running and number == self._timers_set:
            self._on_timer()

    def _transmit(self, transmit: Transmit) -> None:
        to, datagrams, train = transmit.destination, transmit.datagrams, transmit.train
        source, destination = self._endpoints[transmit.link], parse_address(to) if isinstance(to, str) else to
        for start in range(0, len(datagrams), train):
            self._network.send(source, destination, datagrams[start : start + train])

    def _log(self, warning: bool, line: str) -> None:
        self.logged.append(line)
        self.world.note("%s: %s", self.name, line)
