"""Locks on three nodes."""

import asyncio
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, AsyncExitStack
from functools import partial

from bench.harness import Bench, awaited_ms, case, ms_since, run_async, timed_ms
from sheepgroup.client import AsyncClient
from sheepgroup.testing.cluster import Cluster
from sheepgroup.testing.cluster_host import PATIENCE_S

UNCONTENDED = "uncontended lock"
ROUNDS = 300


def ms_to_lock(lock: Callable[[], AbstractContextManager[object]], rounds: int) -> list[float]:
    """Until the lock is held; giving it back is not counted."""
    samples = []
    for _ in range(rounds + 1):
        began = time.monotonic()
        with lock():
            samples.append(ms_since(began))
    return samples[1:]


async def ms_to_lock_async(cluster: Cluster, rounds: int) -> list[float]:
    samples = []
    async with cluster.async_client(1) as client:
        for _ in range(rounds + 1):
            began = time.monotonic()
            async with client.lock("bench"):
                samples.append(ms_since(began))
    return samples[1:]


@case
def lock(bench: Bench) -> None:
    """A lock that nobody else wants, through each interface."""
    for driver in bench.drivers():
        with bench.cluster(driver, store=False) as cluster:
            cluster.start(0, 1, 2).format()
            rounds, target = bench.size(ROUNDS), 3 if driver == "local" else None
            samples = ms_to_lock(partial(cluster.client(1).lock, "bench"), rounds)
            bench.record(UNCONTENDED, f"{driver}, blocking", samples, "ms", target=target)
            samples = run_async(ms_to_lock_async(cluster, rounds))
            bench.record(UNCONTENDED, f"{driver}, asyncio", samples, "ms", target=target)
            samples = timed_ms(partial(cluster.run, "lock", "run", "bench", "--", "true"), bench.size(15))
            bench.record("`lock run NAME -- true`", driver, samples, "ms")


async def take_turns(cluster: Cluster, contenders: int, grants: int) -> list[float]:
    """Grants a second of one exclusive lock, for which clients of their own stand in line."""
    turns = max(1, grants // contenders)

    async def contend(client: AsyncClient) -> None:
        for _ in range(turns):
            async with client.lock("bench"):
                pass

    async with AsyncExitStack() as stack:
        clients = [await stack.enter_async_context(cluster.async_client(n % 3)) for n in range(contenders)]
        samples = await awaited_ms(lambda: asyncio.gather(*map(contend, clients)), 3)
    return [turns * contenders * 1000 / elapsed_ms for elapsed_ms in samples]


async def hold_many(bench: Bench, cluster: Cluster, count: int) -> None:
    async with cluster.async_client(1) as client:
        began = time.monotonic()
        async with asyncio.timeout(PATIENCE_S):
            locks = await asyncio.gather(*(client.acquire(f"volume {number}") for number in range(count)))
        bench.record(
            f"take {count:,} locks at once", cluster.driver, [count * 1000 / ms_since(began)], "locks/s"
        )
        listing = await asyncio.to_thread(timed_ms, partial(cluster.run, "lock", "list"), 3)
        bench.record(f"`lock list` of {count:,} locks", cluster.driver, listing, "ms")
        for held in locks:
            held.check()
        await asyncio.gather(*(held.release() for held in locks))


@case
def lock_crowds(bench: Bench) -> None:
    """The usual number of contenders and of locks, and ten times as many."""
    for driver in bench.drivers():
        with bench.cluster(driver, store=False) as cluster:
            cluster.start(0, 1, 2).format()
            for contenders in (24, 240):
                samples = run_async(take_turns(cluster, contenders, bench.size(720)))
                bench.record(f"one lock among {contenders} clients", driver, samples, "grants/s")
            for count in (1000, 10_000):
                run_async(hold_many(bench, cluster, bench.size(count)))
