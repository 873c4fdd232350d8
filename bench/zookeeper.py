"""Cold starts of many daemons on one ZooKeeper server, and the elections of an ensemble."""

import os
import statistics
import sys
import time
from contextlib import closing
from datetime import datetime

from bench.harness import Bench, case, long_case, ms_since
from sheepgroup.driver import DEFAULT_PATIENCE_S
from sheepgroup.testing.cluster import Cluster, wait_until
from sheepgroup.testing.cluster_host import process_stat
from sheepgroup.testing.conformance.group import Group
from sheepgroup.testing.zookeeper import ZooKeeperEnsemble

HELD_AT_THE_GATE = """
import os, signal
from sheepgroup.cli.main import main
from sheepgroup_drivers.zookeeper.driver import ZooKeeperDriver

async def stop_and_open(driver, open_driver=ZooKeeperDriver.open):
    os.kill(os.getpid(), signal.SIGSTOP)
    await open_driver(driver)

ZooKeeperDriver.open = stop_and_open
main()
"""
"""A daemon that stops once it is up, just before it turns to ZooKeeper."""


def release_together(cluster: Cluster, count: int) -> float:
    """Loads the daemons, and returns the wall time at which all were let go."""
    at_once = 2 * len(os.sched_getaffinity(0))
    for number in range(count):
        cluster[number].program = (sys.executable, "-c", HELD_AT_THE_GATE)
    for first in range(0, count, at_once):
        numbers = range(first, min(first + at_once, count))
        cluster.launch(*numbers)
        for number in numbers:
            wait_until(lambda pid=cluster[number].pid: process_stat(pid)[0] == b"T", "a daemon to load")
    began = time.time()
    cluster.thaw(*range(count))
    return began


def served_at(cluster: Cluster, number: int) -> float:
    """Read from the log, since asking so many daemons would slow them down."""
    log = cluster.wait_log(number, "is active")[number].log(latest_run=True)
    line = next(line for line in log.splitlines() if "is active" in line)
    return datetime.fromisoformat(line.split()[0]).timestamp()


def cold_starts(bench: Bench, count: int, rounds: int, target_ms: float | None = None) -> float:
    """Records the time from the release after a power cut until all serve, and returns its median."""
    samples, terms = [], []
    with bench.cluster("zookeeper", store=False) as cluster:
        release_together(cluster, count)
        cluster.wait_info(0, lambda info: len(info.present) == count)
        cluster.format()
        for _ in range(rounds):
            term = cluster.info().term
            began = release_together(cluster.crash(), count)
            samples.append(1000 * (max(served_at(cluster, number) for number in range(count)) - began))
            terms.append(cluster.wait_running().info().term - term)
    bench.record(f"cold start of {count} nodes", "zookeeper", samples, "ms", target=target_ms)
    bench.record(f"activations in a cold start of {count} nodes", "zookeeper", terms, "terms", target=1)
    return statistics.median(samples)


@case
def zookeeper_cold_start(bench: Bench) -> None:
    """16 daemons without stores gather after a power cut."""
    if bench.drivers("zookeeper"):
        cold_starts(bench, 16, bench.size(5), target_ms=900)


@long_case
def zookeeper_128(bench: Bench) -> None:
    """The same with 128, which takes the whole machine and 8 GiB, and the growth from 16."""
    if bench.drivers("zookeeper"):
        small = cold_starts(bench, 16, bench.size(3), target_ms=900)
        large = cold_starts(bench, 128, bench.size(2))
        bench.record("cold start: growth from 16 to 128 nodes", "zookeeper", [large / small], "times")


@long_case
def zookeeper_election(bench: Bench) -> None:
    """From the kill of an ensemble's leader until three members hear each other again."""
    if not bench.drivers("zookeeper"):
        return
    driver, samples = "sheepgroup_drivers.zookeeper.driver:ZooKeeperDriver", []
    with (
        bench.folder() as folder,
        ZooKeeperEnsemble(folder) as ensemble,
        closing(Group(folder, driver, f"{ensemble.address}/election", {}, DEFAULT_PATIENCE_S)) as group,
    ):
        members = group.form(3)
        for _ in range(bench.size(10)):
            leader = ensemble.start().leader()
            group.gather(*members)
            began = time.monotonic()
            leader.kill()
            group.quiesce(*members)
            samples.append(ms_since(began))
    bench.record("pause for an election", "zookeeper", samples, "ms")
    bench.record("longest pause for an election", "zookeeper", [max(samples)], "ms")
