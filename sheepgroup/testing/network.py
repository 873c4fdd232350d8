"""Machines on a network that a test can break: network namespaces, joined by one bridge for each link.

with Network(3) as network, Cluster(folder, "knet") as cluster:
    network.seat(cluster)
    cluster.start(0, 1, 2).format()
    network.partition([0, 1], [2])

Faults strike only traffic between the hosts. The test process reaches every host's first link throughout,
unless that interface itself is down, and the hosts reach nothing else.
"""

import itertools
import random
import socket
import subprocess
import sys
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Self

lazy from sheepgroup.testing.cluster import Cluster

MAX_LINKS = 8
SWITCH_MTU = 65_535
OBSERVER = 253
"""The test process's own number on the first link."""
DELAYED_MARK = 1


class Namespace:
    """It lives as long as a process that waits for us, so not even SIGKILL leaves one behind."""

    def __init__(self, resources: ExitStack) -> None:
        self.pid = _hold(["unshare", "--net", "sh", "-c", "echo; read -r line"], resources)
        self.prefix = ("nsenter", f"--net=/proc/{self.pid}/ns/net")
        """Put before a command, it runs that here, under the same process id."""

    def run(self, *command: object, input: str = "") -> str:
        return _run([*self.prefix, *command], input)

    def ip(self, *commands: str) -> None:
        self.run("ip", "-batch", "-", input="\n".join(commands))

    def nft(self, *commands: str) -> None:
        self.run("nft", "-f", "-", input="\n".join(commands) + "\n")


class Host(Namespace):
    """Link N is its interface ethN. Rules add up until `heal`."""

    def __init__(self, network: Network, number: int, resources: ExitStack) -> None:
        super().__init__(resources)
        self.network = network
        self.number = number
        self.addresses = [network.address(number, link) for link in range(network.links)]
        self.address = self.addresses[0]
        self._delay = resources.enter_context(ExitStack())

    def rule(self, text: str, *, hook: str = "input", link: int | None = None) -> None:
        """Adds an nftables rule, such as "udp dport 7000 drop", for the traffic with other hosts."""
        side, interface = ("saddr", "iifname") if hook == "input" else ("daddr", "oifname")
        where = f'{interface} "eth{"*" if link is None else link}"'
        self.nft(
            "add table inet faults",
            f"add chain inet faults {hook} {{ type filter hook {hook} priority 0; }}",
            f"add rule inet faults {hook} {where} {self.network.between_hosts(side)} {text}",
        )

    def drop_above(self, packet_bytes: int, *, hook: str = "input", link: int | None = None) -> None:
        """Larger IP packets of UDP vanish on their way in, or fail with EPERM on the output hook."""
        self.rule(
            f"udp length > {packet_bytes - (40 if self.network.ipv6 else 20)} drop", hook=hook, link=link
        )

    def lose(self, share: float, *, link: int | None = None) -> None:
        """Loses this share of the packets that reach the host, and of those that it sends."""
        chance = f"numgen random mod 10000 < {round(share * 10_000)} drop"
        self.rule(chance, link=link)
        for other in self.network.hosts:
            if other is not self:
                other.rule(f"{self.network.sent_by([self.number])} {chance}", link=link)

    def delay(self, delay_s: float) -> None:
        """Holds back all that this host sends to the others, in a relay: many kernels have no netem."""
        self._delay.close()
        for link in range(self.network.links):
            wire, tap = f"eth{link}", f"delay{link}"
            _hold(
                [*self.prefix, sys.executable, "-m", "sheepgroup.testing.network_delay", tap, delay_s],
                self._delay,
            )
            self.ip(f"link set {tap} mtu 65521 txqueuelen 10000 up")
            fresh = f"meta mark != {DELAYED_MARK} {self.network.between_hosts('daddr')}"
            self.nft(
                f"add table netdev {tap}",
                f"add chain netdev {tap} away {{ type filter hook egress device {wire} priority 0; }}",
                f"add chain netdev {tap} back {{ type filter hook ingress device {tap} priority 0; }}",
                f"add rule netdev {tap} away {fresh} fwd to {tap}",
                f"add rule netdev {tap} back meta mark set {DELAYED_MARK} fwd to {wire}",
            )
            self._delay.callback(self.nft, f"delete table netdev {tap}")

    def heal(self) -> None:
        """Ends this host's rules and its delay. Interfaces stay as they were set."""
        self._delay.close()
        self.nft("flush ruleset")

    def set_mtu(self, mtu: int, link: int = 0) -> None:
        self.ip(f"link set eth{link} mtu {mtu}")

    def set_up(self, up: bool, link: int = 0) -> None:
        self.ip(f"link set eth{link} {'up' if up else 'down'}")
        if up:
            self.add_address(link)

    def remove_address(self, link: int = 0) -> None:
        self.ip(f"address flush dev eth{link} scope global")

    def add_address(self, link: int = 0) -> None:
        self.ip(self.network.address_command(self.number, link, f"eth{link}"))


class Network:
    """`offload=False` cuts every train of packets before it leaves its host, as a real wire would."""

    def __init__(
        self, hosts: int, *, links: int = 1, mtu: int = 1500, ipv6: bool = False, offload: bool = True
    ) -> None:
        assert hosts < OBSERVER and links <= MAX_LINKS
        self.links = links
        self.ipv6 = ipv6
        self._family = "ip6" if ipv6 else "ip"
        with ExitStack() as resources:
            self._subnet = _claim_subnet(resources)
            self.observer = self.address(OBSERVER, 0)
            """The test process's address, at which the hosts can reach a server that it runs."""
            self.switch = Namespace(resources)
            self.hosts = [Host(self, number, resources) for number in range(hosts)]
            self._wire(f"mtu {mtu}" if offload else f"mtu {mtu} gso_max_segs 1")
            self._plug_in_observer(mtu, resources)
            self._resources = resources.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._resources.close()

    def __getitem__(self, number: int) -> Host:
        return self.hosts[number]

    def seat(self, cluster: Cluster) -> None:
        """Puts each node of a cluster that has not started on the host with its number."""
        for host in self.hosts:
            node = cluster[host.number]
            node.host, node.prefix = host.address, host.prefix

    def block(
        self,
        senders: Iterable[int],
        receivers: Iterable[int],
        *,
        link: int | None = None,
        reject: bool = False,
    ) -> None:
        """One direction only. With `reject`, the senders get ICMP port-unreachable, as from a firewall."""
        rule = f"{self.sent_by(senders)} {'reject' if reject else 'drop'}"
        if reject:
            rule = f"meta l4proto {{ tcp, udp }} {rule}"
        for number in receivers:
            self[number].rule(rule, link=link)

    def partition(self, *sides: Sequence[int], link: int | None = None, reject: bool = False) -> None:
        """No side hears another. A host that is on no side still talks to all."""
        for senders, receivers in itertools.permutations(sides, 2):
            self.block(senders, receivers, link=link, reject=reject)

    def isolate(self, number: int, *, link: int | None = None, reject: bool = False) -> None:
        others = [host.number for host in self.hosts if host.number != number]
        self.partition([number], others, link=link, reject=reject)

    def heal(self) -> None:
        for host in self.hosts:
            host.heal()

    def address(self, number: int, link: int) -> str:
        if self.ipv6:
            return f"fd53:4750:{self._subnet + 1:x}:{link + 1}::{number + 1}"
        third = self._subnet * MAX_LINKS + link
        return f"198.{18 + third // 256}.{third % 256}.{number + 1}"

    def address_command(self, number: int, link: int, interface: str) -> str:
        tail = "/64 nodad" if self.ipv6 else "/24"
        return f"address replace {self.address(number, link)}{tail} dev {interface}"

    def sent_by(self, numbers: Iterable[int]) -> str:
        """An nftables match for the packets of these hosts."""
        addresses = [address for number in numbers for address in self[number].addresses]
        return f"{self._family} saddr {{ {', '.join(addresses)} }}"

    def between_hosts(self, side: str) -> str:
        return f"{self._family} {side} != {self.observer}"

    def _wire(self, interface_options: str) -> None:
        commands = []
        for link in range(self.links):
            commands.append(f"link add bridge{link} mtu {SWITCH_MTU} up type bridge mcast_snooping 0")
            commands += [
                f"link add port{host.number}.{link} mtu {SWITCH_MTU} master bridge{link} up type veth"
                f" peer name eth{link} {interface_options} netns {host.pid}"
                for host in self.hosts
            ]
        # Where the kernel can filter bridged packets, it would also inspect each of them, slowly.
        self.switch.run(
            "sh", "-c", 'for f in /proc/sys/net/bridge/*-call-*; do [ ! -e "$f" ] || echo 0 >"$f"; done'
        )
        self.switch.ip(*commands)
        for host in self.hosts:
            commands = ["link set lo up"]
            for link in range(self.links):
                commands += [f"link set eth{link} up", self.address_command(host.number, link, f"eth{link}")]
            host.ip(*commands)

    def _plug_in_observer(self, mtu: int, resources: ExitStack) -> None:
        name = f"sheep{self.switch.pid}"
        commands = [
            f"link add {name} mtu {min(mtu, 1500)} up type veth peer name observer netns {self.switch.pid}",
            self.address_command(OBSERVER, 0, name),
        ]
        _run(["ip", "-batch", "-"], "\n".join(commands))
        # The kernel would remove it with the switch, but perhaps after another network has taken the subnet.
        resources.callback(_run, ["ip", "link", "delete", name])
        self.switch.ip(f"link set observer mtu {SWITCH_MTU} master bridge0 up")


def _claim_subnet(resources: ExitStack) -> int:
    """A part of 198.18.0.0/15, the range for tests, that no other process uses for a network of its own."""
    claim = resources.enter_context(socket.socket(socket.AF_UNIX))
    subnets = range(512 // MAX_LINKS)
    for subnet in random.SystemRandom().sample(subnets, len(subnets)):
        try:
            claim.bind(f"\0sheepgroup-test-subnet-{subnet}")
        except OSError:
            continue
        return subnet
    raise RuntimeError(f"All {len(subnets)} test networks are in use.")


def _hold(command: Sequence[object], resources: ExitStack) -> int:
    """Starts a process that prints a line once it is ready, and ends when its input closes."""
    process = subprocess.Popen(list(map(str, command)), stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    resources.enter_context(process)
    resources.callback(process.kill)
    if not (process.stdout and process.stdout.readline()):
        raise RuntimeError(f"{command} did not start.")
    return process.pid


def _run(command: Sequence[object], input: str = "") -> str:
    done = subprocess.run(list(map(str, command)), input=input, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{command} failed on {input!r}: {done.stderr}")
    return done.stdout
