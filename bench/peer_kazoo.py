"""Plain kazoo recipes, on the same kind of server as the `zookeeper` driver's cases. They keep no epochs."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

from kazoo.client import KazooClient

from bench.harness import Bench, case
from bench.locks import ROUNDS, UNCONTENDED, ms_to_lock
from bench.peers import TIMEOUT_S, time_departures
from sheepgroup.testing.cluster_host import PATIENCE_S
from sheepgroup.testing.zookeeper import ZooKeeperServer

PARTY = "/members"


@contextmanager
def connected(address: str) -> Iterator[KazooClient]:
    with closing(KazooClient(address, timeout=TIMEOUT_S)) as client:
        client.start()
        try:
            yield client
        finally:
            client.stop()


@case
def peer_kazoo(bench: Bench) -> None:
    """The Party and Lock recipes."""
    if not bench.has_zookeeper():
        return

    def watch() -> Callable[[], None]:
        changes = [threading.Event(), threading.Event()]
        for client, change in zip((first, second), changes, strict=True):
            assert client.get_children(PARTY, watch=lambda _, change=change: change.set())

        def wait() -> None:
            assert all(change.wait(PATIENCE_S) for change in changes)
            assert not first.get_children(PARTY)

        return wait

    with (
        bench.folder() as folder,
        ZooKeeperServer(folder) as server,
        connected(server.address) as first,
        connected(server.address) as second,
    ):
        time_departures(bench, "kazoo", [__name__, server.address], watch)
        lock = first.Lock("/bench")
        bench.record(UNCONTENDED, "kazoo", ms_to_lock(lambda: lock, bench.size(ROUNDS)), "ms", peer=True)


def be_a_member(address: str) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    with connected(address) as client:
        party = client.ShallowParty(PARTY)
        party.join()
        print(flush=True)
        signal.sigwait([signal.SIGTERM])
        party.leave()


if __name__ == "__main__":
    be_a_member(sys.argv[1])
