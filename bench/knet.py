"""knet beside corosync on three hosts of a test network, encrypted and with default timeouts.

Ours is timed through the public client, and a new membership counts once its epoch is synced to disk.
"""

import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager

from bench.corosync import Corosync, has_corosync, has_network
from bench.harness import Bench, case, run_async
from bench.membership import ms_to_lose, ms_to_serve, pause_at_random, resident_mib
from bench.messages import IDLE_S, asyncio_ms, rates
from sheepgroup.testing.cluster import Cluster
from sheepgroup.testing.network import Network

WHERE = "3 hosts"
FAULTS = {"SIGKILL": signal.SIGKILL, "silence": signal.SIGSTOP}
TARGETS_MS = {"SIGKILL": 380, "silence": 950}
STREAMS = {
    "100 B": (100, 300_000, 1.0, "messages/s"),
    "4 KiB": (4096, 20_000, 4096 / 1e6, "MB/s"),
}
"""The size and number of the messages of a round, and what one of them counts for in the unit."""


@contextmanager
def knet(bench: Bench, *, store: bool) -> Iterator[Cluster]:
    with Network(3) as network, bench.cluster("knet", store=store) as cluster:
        network.seat(cluster)
        yield cluster.start(0).format().start(1).start(2)


@contextmanager
def corosync(bench: Bench) -> Iterator[Corosync]:
    with Network(3) as network, bench.folder() as folder, Corosync(folder, network) as ring:
        ring.start(0, 1, 2).wait_members(3)
        yield ring


def can_run(bench: Bench) -> bool:
    return bool(bench.drivers("knet")) and has_network(bench)


@case
def knet_failover(bench: Bench) -> None:
    """A node of three is killed or frozen, and starts again: knet and corosync, in network namespaces."""
    if not can_run(bench):
        return
    starts = []
    with knet(bench, store=True) as cluster:
        for fault in FAULTS:
            samples = []
            for turn in range(bench.size(9)):
                # Every other victim is the node that has just come back; the rest are the oldest.
                samples.append(ms_to_lose(cluster, turn // 2 % 3, fault))
                starts.append(ms_to_serve(cluster, turn // 2 % 3))
            bench.record(
                f"{fault} to a new membership, {WHERE}", "knet", samples, "ms", target=TARGETS_MS[fault]
            )
    bench.record(f"process start to member, {WHERE}", "knet", starts, "ms", target=1000)
    if has_corosync(bench):
        corosync_failover(bench)


def corosync_failover(bench: Bench) -> None:
    starts = []
    with corosync(bench) as ring:
        for fault, number in FAULTS.items():
            samples = []
            for victim in range(bench.size(3)):
                pause_at_random()
                began = time.monotonic()
                ring[victim].daemon.send_signal(number)
                samples.append(1000 * (ring.wait_members(2, *{0, 1, 2} - {victim}) - began))
                ring[victim].daemon.kill()
                ring[victim].daemon.wait()
                began = time.monotonic()
                starts.append(1000 * (ring.start(victim).wait_members(3) - began))
            bench.record(f"{fault} to a new membership, {WHERE}", "corosync", samples, "ms", peer=True)
    bench.record(f"process start to member, {WHERE}", "corosync", starts, "ms", peer=True)


def corosync_ms(ring: Corosync, size: int, count: int, rounds: int) -> list[float]:
    samples = []
    for _ in range(rounds + 1):
        time.sleep(IDLE_S)
        began = ring[1].send(size, count)
        samples.append(1000 * (ring[2].wait("delivered") - began))
    return samples[1:]


@case
def knet_messages(bench: Bench) -> None:
    """Ordered messages from the second node to the third at an MTU of 1500, and the daemons' idle memory."""
    if not can_run(bench):
        return
    with knet(bench, store=False) as cluster:
        memory = [resident_mib(pid) for pid in cluster.pids(0, 1, 2)]
        bench.record(f"idle daemon, memory, {WHERE}", "knet", memory, "MiB")
        samples = run_async(asyncio_ms(cluster, bytes(100), 1, bench.size(300)))
        bench.record(f"idle message, {WHERE}", "knet", samples, "ms", target=2)
        for name, (size, full, worth, unit) in STREAMS.items():
            count = bench.size(full)
            samples = run_async(asyncio_ms(cluster, bytes(size), count, 5))
            bench.record(f"messages of {name}, {WHERE}", "knet", rates(samples, count * worth), unit)
    if not has_corosync(bench):
        return
    with corosync(bench) as ring:
        memory = [resident_mib(member.daemon.pid) for member in ring.members.values()]
        bench.record(f"idle daemon, memory, {WHERE}", "corosync", memory, "MiB", peer=True)
        bench.record(
            f"idle message, {WHERE}", "corosync", corosync_ms(ring, 100, 1, bench.size(300)), "ms", peer=True
        )
        for name, (size, full, worth, unit) in STREAMS.items():
            count = bench.size(full)
            samples = corosync_ms(ring, size, count, 5)
            bench.record(
                f"messages of {name}, {WHERE}", "corosync", rates(samples, count * worth), unit, peer=True
            )
