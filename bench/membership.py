"""How soon a cluster is right again after a failure, and what a node costs when nothing happens."""

import asyncio
import os
import random
import signal
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, aclosing
from functools import partial
from pathlib import Path

from bench.harness import Bench, awaited_ms, case, ms_since, run_async, timed_ms
from sheepgroup.disk.directory import read_log
from sheepgroup.rpc.group_pb2 import Event
from sheepgroup.testing.cluster import Cluster, names
from sheepgroup.testing.cluster_host import PATIENCE_S, process_stat, signal_all

FAULTS = {"SIGKILL": signal.SIGKILL, "SIGTERM": signal.SIGTERM, "silence": signal.SIGSTOP}
ROUNDS = {"SIGKILL": 12, "SIGTERM": 12, "silence": 6}
KILL_TO_DISK = "SIGKILL to the new epoch on disk"
TARGETS_MS = {
    "local": {"SIGKILL": 25, "SIGTERM": 25, "silence": 1000},
    "zookeeper": {"SIGKILL": 250, "SIGTERM": 30, "silence": 3500},
}


def pause_at_random() -> None:
    """Lets the last change die down, and puts the fault anywhere between two heartbeats."""
    time.sleep(random.uniform(0.3, 1.3))


def watch_closely(condition: Callable[[], bool], what: str) -> None:
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline, f"Waited in vain for {what}"
        time.sleep(0.0005)


async def ms_to_epoch(
    cluster: Cluster, watchers: list[int], members: list[int], act: Callable[[], object]
) -> float:
    """From `act` until each watcher has been told of an epoch of these members, which is then synced."""
    wanted = names(cluster[number] for number in members)

    async def sees_it(events: AsyncIterator[Event]) -> None:
        while names((await anext(events)).epoch.members) != wanted:
            pass

    async with AsyncExitStack() as stack, asyncio.timeout(PATIENCE_S):
        streams = []
        for number in watchers:
            client = await stack.enter_async_context(cluster.async_client(number))
            next_term = (await client.info()).last.term + 1
            streams.append(await stack.enter_async_context(aclosing(client.watch(next_term))))
            await anext(streams[-1])
        await asyncio.to_thread(pause_at_random)
        began = time.monotonic()
        act()
        await asyncio.gather(*map(sees_it, streams))
        return ms_since(began)


def ms_to_lose(cluster: Cluster, victim: int, fault: str) -> float:
    pids = [cluster[victim].pid] if fault == "SIGTERM" else cluster.pids(victim)
    survivors = [number for number in cluster.up if number != victim]
    strike = partial(signal_all, pids, FAULTS[fault])
    elapsed_ms = run_async(ms_to_epoch(cluster, survivors, survivors, strike))
    cluster.kill(victim)
    return elapsed_ms


def ms_to_serve(cluster: Cluster, number: int) -> float:
    """From the start of the process until the node says that it runs."""
    launched_at = []

    def launch() -> None:
        launched_at.append(time.monotonic())
        cluster.launch(number)

    # A client that tried the node itself from the start would add its own backoff.
    run_async(ms_to_epoch(cluster, cluster.up, [*cluster.up, number], launch))
    cluster.client(number).wait()
    return ms_since(launched_at[0])


@case
def failover(bench: Bench) -> None:
    """A node of three is killed, stopped or frozen, and starts again; each node takes its turn."""
    for driver in bench.drivers():
        starts = []
        for fault, rounds in ROUNDS.items():
            samples = []
            while len(samples) < bench.size(rounds):
                with bench.cluster(driver) as cluster:
                    cluster.start(0, 1, 2).format()
                    for victim in range(min(3, bench.size(rounds))):
                        samples.append(ms_to_lose(cluster, victim, fault))
                        starts.append(ms_to_serve(cluster, victim))
            target = TARGETS_MS.get(driver, {}).get(fault)
            bench.record(f"{fault} to a new membership", driver, samples, "ms", target=target)
        bench.record("process start to serving", driver, starts, "ms", target=1000)


def ms_to_disk(cluster: Cluster, victim: int) -> float:
    """A log shows a term as served only after every member has synced its record."""
    pids, term = cluster.pids(victim), cluster.info().term
    folders = [cluster[number].dir for number in cluster.up if number != victim]
    pause_at_random()
    began = time.monotonic()
    signal_all(pids, signal.SIGKILL)
    watch_closely(lambda: all(read_log(folder).served_term > term for folder in folders), "a new epoch")
    return ms_since(began)


@case
def failover_on_disk(bench: Bench) -> None:
    """A kill, timed as Sheepdog's is: by watching the survivors' files, with no client to tell."""
    for driver in bench.drivers():
        with bench.cluster(driver) as cluster:
            cluster.start(0, 1, 2).format()
            samples = []
            for turn in range(bench.size(ROUNDS["SIGKILL"])):
                samples.append(ms_to_disk(cluster, turn % 3))
                cluster.kill(turn % 3).start(turn % 3).wait_running()
        bench.record(KILL_TO_DISK, driver, samples, "ms")


@case
def many_nodes(bench: Bench) -> None:
    """Ten times the usual nodes, without stores: a kill, and the last node of a cold start."""
    count = max(3, bench.size(30))
    for driver in bench.drivers():
        with bench.cluster(driver, store=False) as cluster:
            start_in_turns(cluster, count).format()
            kills = []
            for victim in range(0, count, 6):
                kills.append(ms_to_lose(cluster, victim, "SIGKILL"))
                cluster.start(victim)
            bench.record(f"SIGKILL to a new membership, {count} nodes", driver, kills, "ms")
            start_in_turns(cluster.crash(), count - 1)
            bench.record(
                f"last of {count} nodes: start to serving", driver, [ms_to_serve(cluster, count - 1)], "ms"
            )


def start_in_turns(cluster: Cluster, count: int) -> Cluster:
    """As many at a time as the machine can start without starving those that are up."""
    at_once = 2 * len(os.sched_getaffinity(0))
    for first in range(0, count, at_once):
        cluster.start(*range(first, min(first + at_once, count)))
    return cluster


@case
def info(bench: Bench) -> None:
    """`cluster info` through each interface."""

    async def with_asyncio(cluster: Cluster) -> list[float]:
        async with cluster.async_client() as client:
            return await awaited_ms(client.info, bench.size(300))

    for driver in bench.drivers():
        with bench.cluster(driver) as cluster:
            cluster.start(0, 1, 2).format()
            command = timed_ms(partial(cluster.run, "cluster", "info"), bench.size(15))
            bench.record("`cluster info`", driver, command, "ms", target=300)
            bench.record(
                "info", f"{driver}, blocking", timed_ms(cluster.client().info, bench.size(300)), "ms"
            )
            bench.record("info", f"{driver}, asyncio", run_async(with_asyncio(cluster)), "ms")


def cpu_s(pid: int) -> float:
    user, system = process_stat(pid)[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def resident_mib(pid: int) -> float:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / (1 << 20)


@case
def idle(bench: Bench) -> None:
    """Memory and CPU of three nodes that nobody uses."""
    seconds = bench.size(20)
    for driver in bench.drivers():
        with bench.cluster(driver) as cluster:
            pids = cluster.start(0, 1, 2).format().pids(0, 1, 2)
            pause_at_random()
            before = [cpu_s(pid) for pid in pids]
            time.sleep(seconds)
            cpu = [100 * (cpu_s(pid) - used) / seconds for pid, used in zip(pids, before, strict=True)]
            memory = [resident_mib(pid) for pid in pids]
        bench.record("idle daemon, memory", driver, memory[:3], "MiB", target=60)
        bench.record("idle daemon, CPU", driver, cpu[:3], "% of a core", target=0.5)
        bench.record("idle storage node, memory", driver, memory[3:], "MiB")
        bench.record("idle storage node, CPU", driver, cpu[3:], "% of a core")
