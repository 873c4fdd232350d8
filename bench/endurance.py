"""Random faults under client load. It fails if anything is lost, and reports what has grown."""

import os
import random
import statistics
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial

from bench.corosync import has_network
from bench.endurance_clients import Listener, LockUsers, ObjectUser, Talker, keep_stepping
from bench.harness import Bench, long_case, ms_since
from bench.membership import resident_mib
from sheepgroup.client.store import StoreClient
from sheepgroup.disk.directory import STORE_FOLDER
from sheepgroup.testing.cluster import Cluster, wait_until
from sheepgroup.testing.network import Network
from sheepgroup.testing.zookeeper import ZooKeeperServer

NODES = range(5)
VETERAN = 0
"""The node that is never restarted, and so shows a leak."""
LONGEST_FAULT_S = 6
"""Twice the timeout, so that some faults pass unnoticed and some do not."""
FLAT_PERCENT = 10

Fault = Callable[[], Callable[[], object]]
"""Strikes a minority of the nodes, or what they depend on, and returns what ends the fault."""


def minority(among: Sequence[int]) -> list[int]:
    victims = random.sample(among, random.choice((1, 1, 2)))
    print(*(f"n{number}" for number in victims), end=" ", file=sys.stderr)
    return victims


def faults_of(cluster: Cluster, network: Network | None, server: ZooKeeperServer | None) -> dict[str, Fault]:
    def on_nodes(strike: Callable[..., object], undo: Callable[..., object], among: Sequence[int]) -> Fault:
        def fault() -> Callable[[], object]:
            victims = minority(among)
            strike(*victims)
            return partial(undo, *victims)

        return fault

    def cut_off(*victims: int) -> None:
        network.partition(victims, [number for number in NODES if number not in victims])

    mortals = [number for number in NODES if number != VETERAN]
    faults = {
        "kill": on_nodes(cluster.kill, cluster.launch, mortals),
        "stop": on_nodes(cluster.stop, cluster.launch, mortals),
        "pause": on_nodes(cluster.freeze, cluster.thaw, NODES),
    }
    if network:
        faults["cut off"] = on_nodes(cut_off, lambda *_: network.heal(), NODES)
    if server:
        faults["pause ZooKeeper"] = lambda: server.pause() or server.resume
        faults["kill ZooKeeper"] = lambda: server.kill().start
    return faults


def usage(cluster: Cluster) -> dict[tuple[str, str], float]:
    """What the veteran uses, by name and unit. Its epoch log is left out: that is meant to grow."""
    figures = {}
    for process, pid in zip(("daemon", "storage node"), cluster.pids(VETERAN), strict=True):
        figures[f"{process}, memory", "MiB"] = resident_mib(pid)
        figures[f"{process}, file descriptors", "open"] = len(os.listdir(f"/proc/{pid}/fd"))
        figures[f"{process}, threads", "threads"] = len(os.listdir(f"/proc/{pid}/task"))
    disk_mib = 0.0
    for path in (cluster[VETERAN].dir / STORE_FOLDER).rglob("*"):
        with suppress(FileNotFoundError):
            disk_mib += path.stat().st_blocks / 2048
    return figures | {("storage node, disk", "MiB"): disk_mib}


def strike_again_and_again(
    bench: Bench, cluster: Cluster, faults: dict[str, Fault], stop: threading.Event
) -> None:
    deadline = time.monotonic() + 60 * bench.minutes
    usages, recoveries = [], []
    while not stop.wait(random.uniform(0.5, 2)) and (time.monotonic() < deadline or not usages):
        name, seconds = random.choice(list(faults)), random.uniform(0, LONGEST_FAULT_S)
        print(f"  {time.strftime('%T', time.gmtime())} {name}", end=" ", file=sys.stderr)
        undo = faults[name]()
        print(f"for {seconds:.1f} s", file=sys.stderr)
        stop.wait(seconds)
        undo()
        began = time.monotonic()
        cluster.wait_running()
        recoveries.append(ms_since(began))
        usages.append(usage(cluster))
    if usages:
        bench.record("endurance: end of a fault to all running", cluster.driver, recoveries, "ms")
        record_growth(bench, cluster.driver, usages)


def record_growth(bench: Bench, driver: str, usages: list[dict[tuple[str, str], float]]) -> None:
    """The last quarter against the second, since caches fill in the first."""
    quarter = max(1, len(usages) // 4)
    early, late = usages[: 2 * quarter][-quarter:], usages[-quarter:]
    for what, unit in usages[0]:
        before, after = ([figures[what, unit] for figures in part] for part in (early, late))
        growth = 100 * (statistics.median(after) / statistics.median(before) - 1)
        bench.record(f"endurance: {what}", driver, after, unit)
        bench.record(f"endurance: {what}, growth", driver, [growth], "%", target=FLAT_PERCENT)


def endure(bench: Bench, cluster: Cluster, faults: dict[str, Fault]) -> None:
    cluster.start(*NODES).format(copies=3)
    stop = threading.Event()
    with ExitStack() as stack:
        clients = [stack.enter_context(cluster.new_client(number)) for number in NODES]
        stores = [stack.enter_context(StoreClient(c.address, credentials=c.credentials)) for c in clients]
        users, lockers = [ObjectUser(f"user {number}", stores) for number in range(4)], LockUsers(clients)
        listeners = [Listener(client, stop) for client in clients]
        crowds = {"object calls": users, "locks": [lockers] * 3, "messages": [Talker(clients)]}
        with ThreadPoolExecutor(32) as pool:
            running = {
                what: [pool.submit(keep_stepping, member.step, stop) for member in crowd]
                for what, crowd in (crowds | {"listening": listeners}).items()
            }
            began = time.monotonic()
            try:
                strike_again_and_again(bench, cluster, faults, stop)
            finally:
                stop.set()
    answered = {what: sum(run.result() for run in runs) for what, runs in running.items()}
    for what in crowds:
        assert answered[what], f"No {what} were answered"
        rate = answered[what] * 1000 / ms_since(began)
        bench.record(f"endurance: {what} answered", cluster.driver, [rate], "calls/s")
    lockers.check()
    check_after_a_power_cut(cluster, users, listeners)


def check_after_a_power_cut(cluster: Cluster, users: list[ObjectUser], listeners: list[Listener]) -> None:
    history = cluster.crash().launch(*NODES).wait_running().history()
    assert all(cluster.history(number) == history for number in NODES), "The nodes' epoch logs differ"
    served = set().union(*(listener.served for listener in listeners))
    assert served and served <= {(record.term, record.hash) for record in history}, "A served epoch is gone"
    for user in users:
        for register in user.registers:
            store = cluster.objects(random.choice(NODES))
            wait_until(lambda r=register, s=store: ObjectUser.read(r, s) or True, register.key)


@long_case
def endurance(bench: Bench) -> None:
    """Kills, pauses, partitions and restarts for --minutes on each driver, with every answer checked."""
    for driver in bench.drivers():
        with ExitStack() as stack:
            network = server = None
            if driver == "zookeeper":
                server = stack.enter_context(ZooKeeperServer(stack.enter_context(bench.folder())))
            if driver == "knet" and has_network(bench):
                network = stack.enter_context(Network(len(NODES)))
            cluster = stack.enter_context(bench.cluster(driver, zookeeper=server))
            if network:
                network.seat(cluster)
            endure(bench, cluster, faults_of(cluster, network, server))
