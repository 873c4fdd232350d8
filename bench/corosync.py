"""Debian's corosync on the hosts of a test network, with encryption on and its default timeouts.

with Network(3) as network, Corosync(folder, network) as ring:
    ring.start(0, 1, 2).wait_members(3)
    began = ring[1].send(100, count=1000)
    elapsed_s = ring[2].wait("delivered") - began
"""

import os
import queue
import re
import shutil
import subprocess
import threading
from pathlib import Path
from typing import Self

from bench.harness import Bench
from sheepgroup.testing.cluster_host import PATIENCE_S, Processes
from sheepgroup.testing.network import Host, Network

PRIVATE_FOLDERS = ("/run", "/dev/shm", "/var/lib/corosync")
"""Each corosync takes these for its own."""


def has_network(bench: Bench) -> bool:
    tools = bench.has_program("ip", "apt-get install iproute2") & bench.has_program(
        "nft", "apt-get install nftables"
    )
    return tools and bench.has(os.geteuid() == 0, "network namespaces", "run as root")


def has_corosync(bench: Bench) -> bool:
    found = shutil.which("corosync") and shutil.which("cc") and Path("/usr/include/corosync/cpg.h").exists()
    return bench.has(found, "corosync", "apt-get install corosync libcpg-dev gcc")


class Member:
    """One corosync, and beside it a client in the process group. Times are on `time.monotonic`."""

    def __init__(self, processes: Processes, host: Host, folder: Path) -> None:
        mounts = "".join(f"mount -t tmpfs none {name} && " for name in PRIVATE_FOLDERS)
        script = f'{mounts}echo && exec corosync -f -c "$0"'
        with (folder / f"corosync{host.number}.log").open("ab") as log:
            command = [*host.prefix, "unshare", "--mount", "sh", "-c", script, folder / "corosync.conf"]
            self.daemon = processes.spawn(command, stdout=subprocess.PIPE, stderr=log)
        assert self.daemon.stdout and self.daemon.stdout.readline(), "corosync got no mounts of its own"
        self._prefix = ["nsenter", "--net", "--mount", "--target", str(self.daemon.pid)]
        self.client = processes.spawn(
            [*self._prefix, folder / "cpg_client"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        self._news: dict[str, queue.Queue[tuple[float, int]]] = {
            what: queue.Queue() for what in ("members", "sending", "delivered")
        }
        self._members = (0.0, 0)
        threading.Thread(target=self._listen, daemon=True).start()

    def send(self, size: int, count: int = 1) -> float:
        """Starts a batch of messages, and gives the time of its first."""
        print(size, count, file=self.client.stdin, flush=True)
        return self.wait("sending")

    def wait(self, what: str, timeout_s: float = PATIENCE_S) -> float:
        """When the next batch was "delivered" here, in full. Raises `queue.Empty` after the timeout."""
        return self._news[what].get(timeout=timeout_s)[0]

    def wait_members(self, count: int) -> float:
        """When the group came to have so many members."""
        changes = self._news["members"]
        while not changes.empty() or self._members[1] != count:
            self._members = changes.get(timeout=PATIENCE_S)
        return self._members[0]

    def mtu(self, peer: int, link: int = 0) -> int:
        """What corosync shows: its payload, which is smaller than the IP packet."""
        shown = subprocess.run(
            [*self._prefix, "corosync-cfgtool", "-n"], capture_output=True, text=True
        ).stdout
        match = re.search(rf"nodeid: {peer + 1} .*?LINK: {link} [^\n]*mtu: (\d+)", shown, re.DOTALL)
        return int(match[1]) if match else 0

    def _listen(self) -> None:
        for line in self.client.stdout or ():
            what, time, count = line.split()
            self._news[what].put((float(time), int(count)))


class Corosync:
    """It uses all the network's links, in passive mode, and prefers the first."""

    def __init__(self, folder: Path, network: Network) -> None:
        self.members: dict[int, Member] = {}
        self._folder = folder
        self._network = network
        source = Path(__file__).with_name("cpg_client.c")
        subprocess.run(["cc", "-O2", "-o", folder / "cpg_client", source, "-lcpg"], check=True)
        (folder / "authkey").touch(0o600)
        (folder / "authkey").write_bytes(os.urandom(256))
        (folder / "corosync.conf").write_text(self._configuration())
        self._processes = Processes()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._processes.close()

    def __getitem__(self, number: int) -> Member:
        return self.members[number]

    def start(self, *numbers: int) -> Self:
        """Waits for nothing. A member that was killed may be started again."""
        for number in numbers:
            self.members[number] = Member(self._processes, self._network[number], self._folder)
        return self

    def wait_members(self, count: int, *numbers: int) -> float:
        """When the last of these members, by default of all, came to see so many."""
        return max(self[number].wait_members(count) for number in numbers or self.members)

    def _configuration(self) -> str:
        def section(name: str, *lines: str) -> str:
            return "\n".join([f"{name} {{", *lines, "}\n"])

        def node(host: Host) -> str:
            rings = (f"ring{link}_addr: {address}" for link, address in enumerate(host.addresses))
            return section("node", f"name: n{host.number}", f"nodeid: {host.number + 1}", *rings)

        crypto = ["crypto_cipher: aes256", "crypto_hash: sha256", f"keyfile: {self._folder / 'authkey'}"]
        return "".join(
            [
                section("totem", "version: 2", "cluster_name: bench", "transport: knet", *crypto),
                section("system", "sched_rr: no", "move_to_root_cgroup: no"),
                section("resources", "watchdog_device: off"),
                section("logging", "to_stderr: yes", "to_syslog: no", "timestamp: on"),
                section("quorum", "provider: corosync_votequorum"),
                section("nodelist", *map(node, self._network.hosts)),
            ]
        )
