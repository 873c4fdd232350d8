"""What a black hole and a failed link cost three nodes in network namespaces, beside corosync.

Messages go from the first node to a client of the third, at which every fault strikes.
"""

import queue
import random
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from itertools import cycle

from bench.corosync import Corosync, has_corosync, has_network
from bench.harness import Bench, case, ms_since
from bench.messages import receive
from sheepgroup.testing.cluster_host import wait_until
from sheepgroup.testing.network import Network

JUMBO, HOLE = 9000, 1500
SIZES = (8 << 10, 128 << 10)
PATIENCE_S = 120
COROSYNC_HEADERS = 103
"""Corosync shows the MTU less its headers. This is their size, to within a block of its cipher."""


@dataclass
class Subject:
    pass_message: Callable[[int, float], object]
    """Takes a size and a timeout, and returns when the message has arrived, or raises `queue.Empty`."""
    mtu: Callable[[], int]
    """The largest IP packet size that either of the first two nodes shows towards the third."""


Start = Callable[[Bench, Network], AbstractContextManager[Subject]]


@contextmanager
def knet(bench: Bench, network: Network) -> Iterator[Subject]:
    with bench.cluster("knet", store=False) as cluster, ThreadPoolExecutor(1) as pool:
        network.seat(cluster)
        for host in network.hosts:
            links = ", ".join(f'{{host = "{address}"}}' for address in host.addresses)
            cluster[host.number].config = f"[knet]\nlinks = [{links}]\n"
        client = cluster.start(0, 1, 2).format().client(0)
        term = cluster.info().term

        def pass_message(size: int, timeout_s: float) -> None:
            arrival = pool.submit(receive, events, 1)
            client.notify(bytes(size))
            arrival.result(timeout_s)

        def mtu() -> int:
            return max(link.mtu for n in (0, 1) for link in cluster.client(n).links() if link.peer == "n2")

        with cluster.client(2).watch(notes=True) as events:
            next(events)
            yield Subject(pass_message, mtu)
        assert cluster.info().term == term, "The fault cost an epoch"


@contextmanager
def corosync(bench: Bench, network: Network) -> Iterator[Subject]:
    with bench.folder() as folder, Corosync(folder, network) as ring:
        ring.start(0, 1, 2).wait_members(3)

        def pass_message(size: int, timeout_s: float) -> None:
            ring[0].send(size)
            ring[2].wait("delivered", timeout_s)

        yield Subject(pass_message, lambda: max(ring[n].mtu(2) for n in (0, 1)) + COROSYNC_HEADERS)


def subjects(bench: Bench) -> list[Start]:
    if not (bench.drivers("knet") and has_network(bench)):
        return []
    return [knet, corosync] if has_corosync(bench) else [knet]


def rounds(bench: Bench, start: Start) -> range:
    """A round of corosync's can take minutes."""
    return range(bench.size(5) if start is knet else 1)


def record(bench: Bench, what: str, start: Start, samples: list[float], target: float | None = None) -> None:
    ours, patience_s = start is knet, bench.size(PATIENCE_S)
    name = start.__name__ + (f" (not yet after {patience_s} s)" if max(samples) >= 1000 * patience_s else "")
    bench.record(what, name, samples, "ms", target=target if ours else None, peer=not ours)


def message_ms(bench: Bench, subject: Subject, size: int) -> float:
    began = time.monotonic()
    with suppress(queue.Empty):
        subject.pass_message(size, bench.size(PATIENCE_S))
    return ms_since(began)


def right_mtu_ms(bench: Bench, subject: Subject, mtu: int) -> float:
    began = time.monotonic()
    while abs(subject.mtu() - mtu) > 32 and time.monotonic() < began + bench.size(PATIENCE_S):
        time.sleep(0.02)
    return ms_since(began)


def longest_stall_ms(bench: Bench, subject: Subject, fault: Callable[[], object]) -> float:
    """The slowest of the messages that flow from before the fault until a second after it has returned."""
    over = threading.Event()

    def flow() -> float:
        longest_ms, sizes = 0.0, cycle(SIZES)
        while not over.wait(0.005):
            longest_ms = max(longest_ms, message_ms(bench, subject, next(sizes)))
        return longest_ms

    with ThreadPoolExecutor(1) as pool:
        stall = pool.submit(flow)
        try:
            time.sleep(1 + random.random())
            fault()
            time.sleep(1)
        finally:
            over.set()
        return stall.result()


def black_hole_at_run_time(bench: Bench, start: Start) -> tuple[float, float]:
    shown_ms = []
    with Network(3, mtu=JUMBO, offload=False) as network, start(bench, network) as subject:
        wait_until(lambda: subject.mtu() > JUMBO - 100, "the MTU of the interfaces")

        def fault() -> None:
            network[2].drop_above(HOLE)
            shown_ms.append(right_mtu_ms(bench, subject, HOLE))

        return longest_stall_ms(bench, subject, fault), shown_ms[0]


@case
def links_black_hole(bench: Bench) -> None:
    """Interfaces at 9000 and a node that drops packets above 1500, from its start or from later on."""
    for start in subjects(bench):
        for what, limit in [("first 128 KiB message", JUMBO), ("first 128 KiB message, black hole", HOLE)]:
            samples = []
            for _ in rounds(bench, start):
                with Network(3, mtu=JUMBO, offload=False) as network:
                    network[2].drop_above(limit)
                    with start(bench, network) as subject:
                        samples.append(message_ms(bench, subject, SIZES[1]))
            record(bench, what, start, samples)
        stalls, shown = zip(
            *(black_hole_at_run_time(bench, start) for _ in rounds(bench, start)), strict=True
        )
        record(bench, "stall when a black hole opens", start, list(stalls), 1000)
        record(bench, "black hole to the right MTU shown", start, list(shown), 3000)


@case
def links_failover(bench: Bench) -> None:
    """The first of a node's two links falls silent."""
    for start in subjects(bench):
        samples = []
        for _ in range(bench.size(5)):
            with Network(3, links=2, offload=False) as network, start(bench, network) as subject:
                samples.append(longest_stall_ms(bench, subject, lambda: network.isolate(2, link=0)))
        record(bench, "stall when a link fails", start, samples, 400)
