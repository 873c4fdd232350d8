"""Ordered messages on three nodes: sent through one, and timed at a subscriber of another."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, aclosing

from bench.harness import Bench, case, ms_since, run_async
from sheepgroup.limits import MAX_NOTE_BYTES
from sheepgroup.rpc.group_pb2 import Event
from sheepgroup.testing.cluster import Cluster
from sheepgroup.testing.cluster_host import PATIENCE_S

SMALL = bytes(100)
IDLE_S = 0.005
LATENCY_TARGETS_MS = {"local": 2, "zookeeper": 5}
RATE_TARGETS = {"local": 100_000, "zookeeper": 30_000}


def receive(events: Iterator[Event], count: int) -> None:
    while count > 0:
        count -= len(next(events).notes.payloads)


async def receive_async(events: AsyncIterator[Event], count: int) -> None:
    while count > 0:
        count -= len((await anext(events)).notes.payloads)


def blocking_ms(cluster: Cluster, payload: bytes, count: int, rounds: int) -> list[float]:
    """For each round, from the first of `count` messages until the subscriber has the last."""
    samples = []
    client = cluster.client(1)
    with ThreadPoolExecutor(1) as pool, cluster.client(2).watch(notes=True) as events:
        for _ in range(rounds + 1):
            arrival = pool.submit(lambda: receive(events, count) or time.monotonic())
            time.sleep(IDLE_S)
            began = time.monotonic()
            if count == 1:
                client.notify(payload)
            else:
                with client.sender() as sender:
                    for _ in range(count):
                        sender.send(payload)
            samples.append((arrival.result(PATIENCE_S) - began) * 1000)
    return samples[1:]


async def asyncio_ms(
    cluster: Cluster, payload: bytes, count: int, rounds: int, subscribers: int = 1
) -> list[float]:
    """As `blocking_ms`, until the last of the subscribers has the last message."""

    async def send() -> None:
        if count == 1:
            return await client.notify(payload)
        async with client.sender() as sender:
            for _ in range(count):
                await sender.send(payload)
        return None

    samples, streams = [], []
    async with AsyncExitStack() as stack:
        client = await stack.enter_async_context(cluster.async_client(1))
        for number in range(2, 2 + subscribers):
            subscriber = await stack.enter_async_context(cluster.async_client(number % 3))
            streams.append(await stack.enter_async_context(aclosing(subscriber.watch(notes=True))))
            await anext(streams[-1])
        for _ in range(rounds + 1):
            arrivals = asyncio.gather(*(receive_async(events, count) for events in streams))
            await asyncio.sleep(IDLE_S)
            began = time.monotonic()
            sending = asyncio.create_task(send())
            await asyncio.wait_for(arrivals, PATIENCE_S)
            samples.append(ms_since(began))
            await sending
    return samples[1:]


def through_both(
    cluster: Cluster, payload: bytes, count: int, rounds: int
) -> Iterator[tuple[str, list[float]]]:
    yield f"{cluster.driver}, blocking", blocking_ms(cluster, payload, count, rounds)
    yield f"{cluster.driver}, asyncio", run_async(asyncio_ms(cluster, payload, count, rounds))


def rates(samples_ms: list[float], amount: float) -> list[float]:
    return [amount * 1000 / elapsed_ms for elapsed_ms in samples_ms]


@case
def notify(bench: Bench) -> None:
    """One message on an idle cluster, and streams of small and of large ones."""
    small, large = bench.size(200_000), bench.size(50)
    for driver in bench.drivers():
        with bench.cluster(driver, store=False) as cluster:
            cluster.start(0, 1, 2).format()
            for subject, samples in through_both(cluster, SMALL, 1, bench.size(300)):
                bench.record("idle notify", subject, samples, "ms", target=LATENCY_TARGETS_MS.get(driver))
            for subject, samples in through_both(cluster, SMALL, small, 3):
                target = RATE_TARGETS.get(driver)
                bench.record("messages of 100 B", subject, rates(samples, small), "messages/s", target=target)
            for subject, samples in through_both(cluster, bytes(MAX_NOTE_BYTES), large, 3):
                bench.record("messages of 1 MiB", subject, rates(samples, large), "MiB/s")


@case
def subscribers(bench: Bench) -> None:
    """The usual number of subscribers and ten times as many, each on its own connection, in one process."""
    count = bench.size(20_000)
    for driver in bench.drivers():
        with bench.cluster(driver, store=False) as cluster:
            cluster.start(0, 1, 2).format()
            for many in (12, 120):
                samples = run_async(asyncio_ms(cluster, SMALL, 1, bench.size(50), many))
                bench.record(f"idle notify to {many} subscribers", driver, samples, "ms")
                samples = run_async(asyncio_ms(cluster, SMALL, count, 3, many))
                bench.record(
                    f"messages of 100 B to {many} subscribers", driver, rates(samples, count), "messages/s"
                )
