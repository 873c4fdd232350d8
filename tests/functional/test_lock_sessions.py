"""A client with several addresses goes on through another member."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from sheepgroup.client import Client
from sheepgroup.client.connection import Connection
from sheepgroup.errors import InvalidInput, Unavailable, WrongState
from sheepgroup.rpc import group_pb2 as pb
from sheepgroup.rpc.group_pb2_grpc import GroupStub
from sheepgroup.testing.cluster import wait_until
from sheepgroup.testing.cluster_host import PATIENCE_S

pytestmark = pytest.mark.cluster(store=False)


def client_of(cluster, *numbers, **options):
    return Client([cluster[number].address for number in numbers], cluster.credentials(), **options)


def claims(client):
    (lock,) = client.list_locks()
    return [(claim.node, claim.token) for claim in lock.holders], [claim.node for claim in lock.waiters]


def outlives_its_lease(lock):
    """Waits until the lock is held for longer than any lease that had been granted so far."""
    end = lock.valid_until
    wait_until(lambda: time.monotonic() > end or not lock.held)
    return lock.held


def test_a_lock_its_token_and_a_place_in_line_outlive_a_silent_daemon(cluster):
    check_move(cluster, "freeze")


@pytest.mark.drivers("knet")
@pytest.mark.parametrize("fault", ["kill", "stop"])
def test_a_lock_its_token_and_a_place_in_line_outlive_a_daemon_that_ends(cluster, fault):
    check_move(cluster, fault)


def check_move(cluster, fault):
    cluster.start(0, 1, 2).format()
    observer = cluster.client(2)
    with client_of(cluster, 0, 1) as holder, client_of(cluster, 0, 1) as first, ThreadPoolExecutor() as pool:
        lock = holder.acquire("disk")
        early = pool.submit(first.acquire, "disk", wait=PATIENCE_S)
        wait_until(lambda: claims(observer)[1] == ["n0"])
        late = pool.submit(observer.acquire, "disk", wait=PATIENCE_S)
        wait_until(lambda: claims(observer)[1] == ["n0", "n2"])

        getattr(cluster, fault)(0)

        wait_until(lambda: claims(observer) == ([("n1", lock.token)], ["n1", "n2"]))
        assert outlives_its_lease(lock) if fault == "freeze" else lock.held
        assert holder.address == cluster[1].address
        lock.release()
        assert early.result().token > lock.token and not late.done()
        early.result().release()
        late.result().release()


@pytest.mark.drivers("local")
def test_lock_run_goes_on_through_the_members_that_it_has_learned(cluster):
    cluster.start(0, 1, 2).format()
    script = "echo $SHEEPGROUP_LOCK_TOKEN; until [ -e $0 ]; do sleep 0.02; done; exit 7"
    done = cluster.folder / "done"
    running = cluster.spawn("lock", "run", "job", "--", "sh", "-c", script, done, node=0)
    token = int(running.stdout.readline())
    with client_of(cluster, 0, 1, 2) as observer:
        for _ in range(2):
            ((home, _),), _ = claims(observer)
            cluster.kill(int(home[1:]))
            wait_until(lambda home=home: claims(observer)[0][0][0] != home)
        assert claims(observer)[0][0][1] == token
        done.touch()
        assert running.wait(PATIENCE_S) == 7
        assert not observer.list_locks()


@pytest.mark.drivers("local")
def test_a_lock_stays_when_the_only_other_member_leaves_and_moves_there_once_it_is_back(cluster):
    cluster.start(0, 1).format()
    with client_of(cluster, 0, discover=True) as client:
        lock, events = client.acquire("disk"), client.watch()
        cluster.stop(1)
        next(event for event in events if len(event.epoch.members) == 1)
        next(events)  # By now the client has learned from that epoch.
        assert outlives_its_lease(lock), lock.why_lost
        cluster.start(1).kill(0)
        wait_until(lambda: not lock.held or claims(cluster.client(1)) == ([("n1", lock.token)], []))
        assert lock.held


@pytest.mark.drivers("knet")
def test_a_lock_asked_of_a_node_that_has_just_been_cut_off_is_asked_of_the_next(cluster):
    cluster.start(0, 1, 2).format()
    with client_of(cluster, 0, 1, 2, timeout=PATIENCE_S) as client, ThreadPoolExecutor() as pool:
        client.acquire("keeps the session")
        cluster.freeze(1, 2).wait_status("isolated", 0)
        asking = pool.submit(client.acquire, "disk")
        wait_until(lambda: asking.done() or client.address != cluster[0].address)
        cluster.thaw(1, 2)
        assert asking.result(PATIENCE_S).token


@pytest.mark.drivers("local")
def test_a_holder_with_one_address_keeps_its_lock_while_its_daemon_joins_again(cluster):
    cluster.start(0, 1).format()
    lock = cluster.client(0).acquire("disk")
    cluster.freeze(0)
    wait_until(lambda: len(cluster.client(1).info().last.members) == 1)
    cluster.thaw(0)
    assert outlives_its_lease(lock)
    assert claims(cluster.client(1)) == ([("n0", lock.token)], [])


@pytest.mark.drivers("local")
def test_with_no_member_left_the_lock_is_lost_in_time_and_a_waiter_fails(cluster):
    cluster.start(0, 1).format()
    with client_of(cluster, 0, 1, timeout=2) as client, ThreadPoolExecutor() as pool:
        lock = client.acquire("disk")
        waiting = pool.submit(client.acquire, "disk")
        wait_until(lambda: claims(cluster.client(1))[1])
        cluster.crash()
        assert lock.lost.wait(PATIENCE_S) and not lock.held
        with pytest.raises(Unavailable, match="No node listens"):
            waiting.result(PATIENCE_S)


@pytest.mark.drivers("local")
def test_reads_and_locks_pass_a_dead_node_but_a_message_is_not_sent_twice(cluster):
    cluster.start(0, 1).format().kill(0)
    for call in (
        Client.info,
        Client.epochs,
        Client.list_locks,
        lambda client: client.acquire("disk").release(),
    ):
        with client_of(cluster, 0, 1) as client:
            call(client)
            assert client.address == cluster[1].address
    with client_of(cluster, 0, 1) as client:
        with pytest.raises(Unavailable):
            client.notify(b"once")
        client.notify(b"again")
        with pytest.raises(InvalidInput, match="one address"), client.attach():
            pass
    with pytest.raises(InvalidInput, match="at least one"):
        client_of(cluster)


@pytest.mark.drivers("local")
def test_a_watch_resumes_with_no_gap_in_the_epochs_and_ends_with_the_cluster(cluster):
    cluster.start(0, 1, 2, 3).format()
    events = []

    def at(number):
        served = cluster.client(number).info().last
        return (
            events
            and events[-1].state.status == pb.STATUS_RUNNING
            and events[-1].state.term == served.term
            and len(served.members) == 4 - number
        )

    with client_of(cluster, 0, 1, 2, 3) as client:
        watching = threading.Thread(target=lambda: events.extend(client.watch(1)), daemon=True)
        watching.start()
        wait_until(lambda: at(0))
        for number, fault in enumerate((cluster.kill, cluster.stop, cluster.freeze)):
            fault(number)
            cluster.client(3).set_placement(zone=f"z{number}")
            wait_until(lambda number=number: at(number + 1))
        epochs = cluster.client(3).epochs()
        cluster.kill(2)
        cluster.client(3).shutdown()
        watching.join(PATIENCE_S)
    assert [event.epoch for event in events if event.HasField("epoch")] == epochs
    statuses = [event.state.status for event in events if event.HasField("state")]
    assert statuses.count(pb.STATUS_ISOLATED) >= 3 and statuses[-1] == pb.STATUS_SHUTDOWN


@pytest.mark.drivers("local")
def test_a_watch_passes_a_node_that_knows_of_no_cluster(cluster):
    cluster.start(0, 2).format()
    cluster[1].spec = f"local:{cluster.folder / 'another ring'}"
    cluster.launch(1).wait_status("unformatted", 1)
    with client_of(cluster, 0, 1, 2) as client:
        events = client.watch()
        cluster.kill(0)
        while len(events.next(PATIENCE_S).epoch.members) != 1:
            pass


@pytest.mark.drivers("local")
@pytest.mark.parametrize("longer", [False, True], ids=["as long", "longer"])
def test_a_watch_does_not_resume_in_another_history(cluster, longer):
    cluster.start(0, 1).format().stop(1).wait_running()
    with client_of(cluster, 0, 1) as client:
        events = client.watch()
        next(event for event in events if event.epoch.term and len(event.epoch.members) == 1)
        cluster.kill(0).start(1).recover()
        if longer:
            cluster.client(1).set_placement(zone="elsewhere")
        assert events.next(PATIENCE_S).state.status == pb.STATUS_RUNNING  # Still from the first node.
        with pytest.raises(WrongState):
            while events.next(PATIENCE_S).state.status != pb.STATUS_RUNNING:
                pass


@pytest.mark.drivers("local")
def test_a_bad_open_is_refused_with_its_cause(cluster):
    asyncio.run(send_bad_opens(cluster.start(0).format()))


async def send_bad_opens(cluster):
    connection = Connection(cluster[0].address, cluster.credentials())
    opening, kept = pb.LockRequest.Open, pb.LockRequest.Open.Kept
    good = opening(session=bytes(16), attempt=1)
    for opens, cause in (
        ([opening(session=b"short")], "16 bytes"),
        ([opening(session=bytes(16), kept=[kept(id=1), kept(id=1)])], "once"),
        ([opening(session=bytes(16), kept=[kept(id=1, wait_s=-1)])], "A wait"),
        ([good, good], "first request"),
    ):
        call = connection.stub(GroupStub).Locks(iter([pb.LockRequest(open=each) for each in opens]))
        with pytest.raises(InvalidInput, match=cause):
            _ = [batch async for batch in connection.replies(call)]
    await connection.close()
