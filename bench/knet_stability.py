"""What knet's short timeout costs in false alarms, and what a large cluster costs in CPU."""

import os
import sys
import time
from contextlib import closing

from bench.harness import Bench, long_case, ms_since
from bench.knet import can_run
from bench.membership import cpu_s, ms_to_lose, pause_at_random, start_in_turns
from sheepgroup.errors import Unavailable
from sheepgroup.testing.cluster import Cluster
from sheepgroup.testing.cluster_host import Processes
from sheepgroup.testing.network import Network

FILL_DISK = """
import os, shutil, sys
block = os.urandom(1 << 20)
while True:
    with open(os.path.join(sys.argv[1], "filler"), "wb", buffering=0) as file:
        for _ in range(min(2048, shutil.disk_usage(sys.argv[1]).free >> 22)):
            file.write(block)
        os.fsync(file.fileno())
"""
"""Writes 2 GiB, or a quarter of the free space, as fast as the disk takes it, again and again."""


def form(bench: Bench, cluster: Cluster, count: int) -> None:
    began = time.monotonic()
    start_in_turns(cluster, count).format()
    bench.record(f"{count} daemons: first start to running", "knet", [ms_since(began) / 1000], "s")


def stay_together(bench: Bench, cluster: Cluster, setting: str, seconds: float) -> None:
    """Sends a message every second, so that a hung cluster does not pass for a steady one."""
    count, term = len(cluster.up), cluster.info().term
    began, samples, turn = time.monotonic(), [], 0
    while time.monotonic() < began + seconds:
        time.sleep(1)
        sent, turn = time.monotonic(), turn + 1
        try:
            cluster.client(turn % count).notify(b"still here")
        except Unavailable:
            continue
        samples.append(ms_since(sent))
    records = [record for record in cluster.wait_running().history() if record.term > term]
    drops = sum(change.kind == "silent" for record in records for change in record.changes)
    what = f"{count} daemons {setting}, {seconds:g} s"
    bench.record(f"{what}: false alarms", "knet", [drops], "drops", target=0)
    bench.record(f"{what}: new epochs", "knet", [len(records)], "epochs", target=0)
    bench.record(f"{what}: refused messages", "knet", [turn - len(samples)], "messages", target=0)
    bench.record(f"{what}: notify", "knet", samples, "ms")


def on_a_busy_machine(bench: Bench, count: int) -> None:
    for driver in bench.drivers("knet"):
        with bench.cluster(driver, store=False) as cluster, closing(Processes()) as load:
            form(bench, cluster, count)
            for _ in os.sched_getaffinity(0):
                load.spawn([sys.executable, "-c", "while True: pass"])
            load.spawn([sys.executable, "-c", FILL_DISK, cluster.folder])
            stay_together(bench, cluster, "on a busy machine", 60 * bench.minutes)


@long_case
def knet_3_busy(bench: Bench) -> None:
    """3 daemons stay in one epoch for --minutes, beside a busy loop on every core and a disk being filled."""
    on_a_busy_machine(bench, 3)


@long_case
def knet_16_busy(bench: Bench) -> None:
    """As knet-3-busy, with the most daemons that have the shortest timeout."""
    on_a_busy_machine(bench, 16)


@long_case
def knet_32_busy(bench: Bench) -> None:
    """As knet-3-busy, with 32 daemons."""
    on_a_busy_machine(bench, 32)


def over_far_links(bench: Bench, count: int) -> None:
    if not can_run(bench):
        return
    with Network(count) as network, bench.cluster("knet", store=False) as cluster:
        network.seat(cluster)
        for host in network.hosts:
            host.delay(0.08)
            host.rule("numgen random mod 100 < 2 drop")
        start_in_turns(cluster, count).format()
        stay_together(bench, cluster, "over far links", 60 * bench.minutes)
        round_trips = [1000 * link.latency_s for link in cluster.client().links()]
        bench.record(f"{count} daemons over far links: round trip", "knet", round_trips, "ms")


@long_case
def knet_3_far(bench: Bench) -> None:
    """3 daemons stay in one epoch for --minutes, with 80 ms of delay and 2% loss in each direction."""
    over_far_links(bench, 3)


@long_case
def knet_16_far(bench: Bench) -> None:
    """As knet-3-far, with 16 daemons."""
    over_far_links(bench, 16)


def idle_and_kill(bench: Bench, count: int) -> None:
    for driver in bench.drivers("knet"):
        with bench.cluster(driver, store=False) as cluster:
            form(bench, cluster, count)
            stay_together(bench, cluster, "at rest", bench.size(20))
            pause_at_random()
            pids, seconds = cluster.pids(*cluster.up), bench.size(20)
            before = [cpu_s(pid) for pid in pids]
            time.sleep(seconds)
            shares = [100 * (cpu_s(pid) - used) / seconds for pid, used in zip(pids, before, strict=True)]
            bench.record(f"{count} idle daemons: CPU of all", driver, [sum(shares)], "% of a core")
            bench.record(f"{count} idle daemons: CPU of the busiest", driver, [max(shares)], "% of a core")
            # The first victim is one of the oldest, and the others are spread over the ranks.
            kills = [ms_to_lose(cluster, victim, "SIGKILL") for victim in range(0, count, count // 4)]
            target = 500 if count <= 64 else None
            bench.record(f"{count} daemons: SIGKILL to a new membership", driver, kills, "ms", target=target)


@long_case
def knet_64(bench: Bench) -> None:
    """64 daemons form one cluster, idle, and lose four members one by one."""
    idle_and_kill(bench, 64)


@long_case
def knet_128(bench: Bench) -> None:
    """As knet-64, with 128 daemons, which need about 6 GiB of memory."""
    idle_and_kill(bench, 128)
