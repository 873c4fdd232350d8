"""The object store, with 3 nodes, 3 copies and every write synced, beside SeaweedFS."""

import asyncio
import io
import itertools
import os
import random
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

from bench import store_seaweedfs
from bench.harness import Bench, case, long_case, ms_since, timed_ms
from sheepgroup.client.runner import run
from sheepgroup.client.store import AsyncStoreClient, StoreClient
from sheepgroup.testing.cluster import Cluster, wait_until

SMALL = os.urandom(4096)
ROUNDS = 3
IN_FLIGHT = 256


class Discard(io.RawIOBase):
    def write(self, data) -> int:
        return len(data)


class Zeros(io.RawIOBase):
    """Reads like a pipe: so many bytes, once."""

    def __init__(self, size: int) -> None:
        self.left = size

    def read(self, size: int = -1) -> bytes:
        size = min(size, self.left)
        self.left -= size
        return bytes(size)


async def rate(action: Callable[[int], Awaitable[object]], count: int, in_flight: int) -> float:
    numbers = iter(range(count))

    async def worker() -> None:
        for number in numbers:
            await action(number)

    began = time.monotonic()
    await asyncio.gather(*(worker() for _ in range(in_flight)))
    return count / (time.monotonic() - began)


async def measure(bench: Bench, subject: str, store, large: Path, in_flight: int, peer: bool) -> None:
    """`store` has put, get, put_from and get_into."""
    names = itertools.count()

    async def row(what: str, unit: str, target: float | None, sample: Callable[[], Awaitable[float]]) -> None:
        samples = [await sample() for _ in range(ROUNDS)]
        bench.record(what, subject, samples, unit, target=None if peer else target, peer=peer)

    def put(_: int) -> Awaitable[object]:
        return store.put(f"small/{next(names)}", SMALL)

    async def get(number: int) -> None:
        assert await store.get(f"small/{number % 100}") == SMALL

    async def put_large(_: int) -> None:
        with large.open("rb") as source:
            await store.put_from("large", source)

    async def megabytes_per_s(action: Callable[[int], Awaitable[object]]) -> float:
        return await rate(action, 1, 1) * large.stat().st_size / 1e6

    await rate(put, 100, 1)
    await row("4 KiB puts, one at a time", "puts/s", 500, lambda: rate(put, bench.size(1000), 1))
    await row("4 KiB puts, many in flight", "puts/s", 5300, lambda: rate(put, bench.size(10_000), in_flight))
    await row("4 KiB gets, one at a time", "gets/s", None, lambda: rate(get, bench.size(1000), 1))
    await row("4 KiB gets, many in flight", "gets/s", None, lambda: rate(get, bench.size(10_000), in_flight))
    await row("large put", "MB/s", 90, lambda: megabytes_per_s(put_large))
    await row("large get", "MB/s", 300, lambda: megabytes_per_s(lambda _: store.get_into("large", Discard())))


@case
def store_speed(bench: Bench) -> None:
    """Puts and gets, small and large, beside SeaweedFS."""

    async def ours(cluster: Cluster) -> None:
        async with AsyncStoreClient(cluster[0].address, cluster.credentials()) as store:
            await measure(bench, cluster.driver, store, large, IN_FLIGHT, peer=False)

    with bench.folder() as folder:
        large = folder / "large"
        large.write_bytes(os.urandom(bench.size(200) << 20))
        # Objects do not pass through the driver, so one stands for all.
        for driver in bench.drivers()[:1]:
            with bench.cluster(driver) as cluster:
                run(ours(cluster.start(0, 1, 2).format(copies=3)))
        if bench.has(store_seaweedfs.program(), "SeaweedFS", store_seaweedfs.INSTALL):
            with store_seaweedfs.running(folder) as theirs:
                run(measure(bench, "SeaweedFS", theirs, large, store_seaweedfs.IN_FLIGHT, peer=True))


@case
def store_interfaces(bench: Bench) -> None:
    """Objects through the blocking client and the command, and the filling of a new node."""
    with bench.folder() as folder, bench.cluster(bench.drivers()[0]) as cluster:
        small, large, tree, count = folder / "small", folder / "large", folder / "tree", bench.size(5000)
        small.write_bytes(SMALL)
        large.write_bytes(os.urandom(bench.size(200) << 20))
        tree.mkdir()
        for _ in range(count):
            (tree / os.urandom(8).hex()).write_bytes(os.urandom(int(2 ** random.uniform(6, 15))))
        store, megabytes = cluster.start(0, 1, 2).format(copies=3).objects(), large.stat().st_size / 1e6

        def row(
            what: str,
            subject: str,
            worth: float,
            unit: str,
            action: Callable[[], object],
            rounds: int = ROUNDS,
        ) -> None:
            bench.record(what, subject, [1000 * worth / ms for ms in timed_ms(action, rounds)], unit)

        def command(*arguments: object) -> Callable[[], object]:
            return lambda: cluster.run("object", *arguments)

        def put_large() -> None:
            with large.open("rb") as source:
                store.put_from("large", source)

        row(
            "4 KiB puts, one at a time",
            "blocking",
            1,
            "puts/s",
            lambda: store.put("small", SMALL),
            bench.size(500),
        )
        row("4 KiB puts, one at a time", "command", 1, "puts/s", command("put", "small", small))
        row("4 KiB gets, one at a time", "blocking", 1, "gets/s", lambda: store.get("small"), bench.size(500))
        row("4 KiB gets, one at a time", "command", 1, "gets/s", command("get", "small", small))
        row("large put", "blocking", megabytes, "MB/s", put_large)
        row("large put", "command", megabytes, "MB/s", command("put", "large", large))
        row("large get", "blocking", megabytes, "MB/s", lambda: store.get_into("large", Discard()))
        row("large get", "command", megabytes, "MB/s", command("get", "large", large))
        row("a folder put", "command", count, "files/s", command("put", "-r", "tree", tree))
        row("a folder fetched", "command", count, "files/s", command("get", "-r", "tree", folder / "back"))
        row("a listing", "blocking", count, "keys/s", lambda: list(store.list("tree/")))
        row("a listing", "command", count, "keys/s", command("list", "tree/"))
        began = time.monotonic()
        cluster.start(3).run("cluster", "wait", "--recovered")
        bench.record("a fourth node: start to recovered", "command", [ms_since(began) / 1000], "s")


def primary_of(store: StoreClient, key: str) -> int:
    return int(store.locate(key).copies[0].name.removeprefix("n"))


@case
def store_failover(bench: Bench) -> None:
    """From the SIGKILL of a key's primary to the next acknowledged write to that key."""
    for driver in bench.drivers():
        with bench.cluster(driver) as cluster:
            cluster.start(0, 1, 2).format(copies=3)
            samples = []
            with StoreClient(cluster[0].address, cluster.credentials()) as store:
                for number in range(max(bench.size(10), 2)):
                    store.put(key := f"key {number}", SMALL)
                    victim, began = primary_of(store, key), time.monotonic()
                    cluster.kill(victim)
                    store.put(key, SMALL)
                    samples.append(ms_since(began))
                    cluster.start(victim).wait_running()
                    store.check()
            bench.record("SIGKILL of a primary to a write", driver, samples, "ms", target=1000)


def peak_mib(cluster: Cluster) -> list[float]:
    """The most that each storage node has had in memory."""
    statuses = [Path(f"/proc/{cluster.pids(number)[-1]}/status").read_text() for number in cluster.up]
    return [int(status.partition("VmHWM:")[2].split()[0]) / 1024 for status in statuses]


def until_served(store: StoreClient, term: int) -> None:
    wait_until(lambda: (health := store.health()).term >= term and not health.peering, "the shards to peer")


def measure_at_size(bench: Bench, cluster: Cluster, subject: str) -> None:
    restarts, peerings = [], []
    with StoreClient(cluster[0].address, cluster.credentials()) as store:
        pages = timed_ms(lambda: store.list_page("object/", after="object/5"), 10)
        bench.record("a page of 1,000 keys", subject, pages, "ms")
        bench.record("storage node, peak memory", subject, peak_mib(cluster), "MiB", target=200)
        for _ in range(ROUNDS):
            term, began = cluster.info().term, time.monotonic()
            cluster.kill(2)
            until_served(store, term + 1)
            peerings.append(ms_since(began))
            term, began = cluster.info().term, time.monotonic()
            cluster.launch(2)
            until_served(store, term + 1)
            restarts.append(ms_since(began))
    bench.record("SIGKILL to all shards served", subject, peerings, "ms")
    bench.record("restart to all shards served", subject, restarts, "ms")


@long_case
def store_scale(bench: Bench) -> None:
    """A restart, peering, a page of a listing and memory, with 100,000 objects and with a million."""

    async def fill(first: int, end: int) -> None:
        async with AsyncStoreClient(cluster[0].address, cluster.credentials(), timeout=60) as store:
            await rate(
                lambda number: store.put(f"object/{first + number}", SMALL[:100]), end - first, IN_FLIGHT
            )

    with bench.cluster(bench.drivers()[0]) as cluster:
        cluster.start(0, 1, 2).format(copies=3)
        for first, end in itertools.pairwise((0, bench.size(100_000), bench.size(1_000_000))):
            run(fill(first, end))
            measure_at_size(bench, cluster, f"{end:,} objects")


@long_case
def store_huge(bench: Bench) -> None:
    """One object of 10 GiB, from a stream and back, and the memory that it takes. It needs 30 GiB of disk."""
    size = bench.size(10) << 30
    with bench.cluster(bench.drivers()[0]) as cluster:
        cluster.start(0, 1, 2).format(copies=3)
        with StoreClient(cluster[0].address, cluster.credentials()) as store:
            (put_ms,) = timed_ms(lambda: store.put_from("huge", Zeros(size)), 1, warm_up=0)
            (get_ms,) = timed_ms(lambda: store.get_into("huge", Discard()), 1, warm_up=0)
            assert store.stat("huge").size == size
        subject = f"{size >> 30} GiB"
        bench.record("huge put", subject, [size / put_ms / 1000], "MB/s", target=90)
        bench.record("huge get", subject, [size / get_ms / 1000], "MB/s", target=300)
        bench.record("storage node, peak memory", subject, peak_mib(cluster), "MiB", target=200)
