import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from sheepgroup.errors import TimedOut
from sheepgroup.testing.cluster import wait_until
from sheepgroup.testing.cluster_host import PATIENCE_S

pytestmark = pytest.mark.cluster(store=False)

# Says again and again, as a holder would ask before each write, until when the lock is surely its own.
HOLDER = """
import time
from sheepgroup.client import Client
lock = Client().acquire("disk")
while lock.held:
    print(lock.token, lock.valid_until, flush=True)
    time.sleep(0.01)
"""


@pytest.fixture
def background(cluster):
    pool = ThreadPoolExecutor(8)
    yield pool.submit
    pool.shutdown(wait=False)


def wait_for_waiters(cluster, count):
    wait_until(lambda: sum(len(lock.waiters) for lock in cluster.client().list_locks()) == count)


def granted(client, name):
    return client.acquire(name, wait=PATIENCE_S), time.monotonic()


def test_twenty_four_readers_can_be_seen_cannot_starve_a_writer_and_can_be_broken(cluster, background):
    cluster.start(0, 1, 2).format()
    with ExitStack() as stack:
        clients = [stack.enter_context(cluster.new_client(number % 3)) for number in range(24)]
        readers = [c.acquire("volume", shared=True, process=f"vm{n}") for n, c in enumerate(clients)]
        writer = background(cluster.client(1).acquire, "volume")
        wait_for_waiters(cluster, 1)
        late_reader = background(cluster.client(2).acquire, "volume", shared=True)
        wait_for_waiters(cluster, 2)

        (listed,) = cluster.json("lock", "list")
        assert sorted((holder["token"], holder["node"]) for holder in listed["holders"]) == [
            (reader.token, f"n{number % 3}") for number, reader in enumerate(readers)
        ]
        assert [waiter["node"] for waiter in listed["waiters"]] == ["n1", "n2"]

        # Some give the lock back, some just go away, and one forgets it.
        for reader in readers[:12]:
            reader.release()
        for client in clients[12:23]:
            client.close()
        wait_until(lambda: len(cluster.client().list_locks()[0].holders) == 1)
        (forgetful,) = cluster.client().list_locks()[0].holders
        assert forgetful.process.startswith("vm23, pid ")
        assert forgetful.age_s > 0
        assert not writer.done()

        cluster.run("lock", "break", "volume")
        assert not readers[23].held
        assert writer.result(PATIENCE_S).token > readers[23].token
        assert not late_reader.done()
        writer.result().release()
        late_reader.result(PATIENCE_S).release()
        wait_until(lambda: not cluster.client().list_locks())


@pytest.mark.cluster(timeout_s=1.5)
def test_tokens_grow_across_every_kind_of_restart_and_leases_are_waited_out(cluster):
    earlier = cluster.start(0, 1).format().client().acquire("disk")
    for restart in (
        lambda: cluster.crash().start(0, 1),
        lambda: cluster.crash().start(1).recover(),
        lambda: cluster.shutdown().start(1),
    ):
        lock, granted_at = granted(restart().client(), "disk")
        assert lock.token > earlier.token
        assert granted_at >= earlier.valid_until
        assert not earlier.held
        earlier = lock


@pytest.mark.cluster(timeout_s=2)
def test_a_lock_passes_on_only_after_the_lease_of_a_holder_that_was_lost(cluster, background):
    cluster.start(0, 1, 2).format()
    faults = [
        (lambda holder: holder.kill(), lambda: None),
        (lambda holder: holder.send_signal(signal.SIGSTOP), lambda: None),
        (lambda holder: cluster.freeze(2), lambda: cluster.thaw(2).wait_running()),
        (lambda holder: cluster.kill(2), lambda: None),
    ]
    for strike, heal in faults:
        holder = cluster.spawn(program=[sys.executable, "-c", HOLDER], node=2)
        claims = [holder.stdout.readline()]
        heir = background(granted, cluster.client(0), "disk")
        wait_for_waiters(cluster, 1)
        strike(holder)
        lock, granted_at = heir.result(PATIENCE_S)

        # A holder that wakes up must see for itself that the lock is gone, and so end.
        holder.send_signal(signal.SIGCONT)
        holder.wait(PATIENCE_S)
        token, valid_until = [*claims, *holder.stdout][-1].split()
        assert lock.token > int(token)
        assert granted_at >= float(valid_until)
        lock.release()
        heal()


def test_a_goodbye_tells_the_holders_and_waits_for_them(cluster, background):
    cluster.start(0, 1).format()
    lock = cluster.client(1).acquire("disk")
    heir = background(granted, cluster.client(0), "disk")
    wait_for_waiters(cluster, 1)
    cluster[1].process.terminate()
    assert lock.lost.wait(PATIENCE_S)
    lock.release()
    assert heir.result(PATIENCE_S)[1] >= lock.valid_until
    assert cluster.wait_exit(1) == 0


@pytest.mark.drivers("local")
def test_a_request_whose_deadline_passes_leaves_the_queue(cluster):
    client = cluster.start(0).format().client()
    with client.lock("disk"):
        for wait in (0, 0.1):
            with pytest.raises(TimedOut, match="n0"):
                client.acquire("disk", wait=wait)
        assert not client.list_locks()[0].waiters
    assert client.acquire("disk", wait=0).held


@pytest.mark.drivers("local")
def test_lock_run_gives_a_token_passes_on_the_status_and_ends_the_command_with_the_lock(cluster):
    cluster.start(0).format()
    done = cluster.run(
        "lock", "run", "job", "--", "sh", "-c", "echo $SHEEPGROUP_LOCK_TOKEN; exit 7", status=7
    )
    running = cluster.spawn(
        "lock", "run", "job", "--", "sh", "-c", "echo $SHEEPGROUP_LOCK_TOKEN; exec sleep 600"
    )
    assert int(running.stdout.readline()) > int(done.stdout) > 0

    cluster.kill(0)
    _, errors = running.communicate(timeout=PATIENCE_S)  # The pipes close only when `sleep` has ended.
    assert running.returncode == 1
    assert "lost" in errors


def test_a_node_that_is_alone_grants_a_lock(cluster):
    with cluster.start(0).format().client().lock("a", wait=10) as lock:
        assert lock.held
