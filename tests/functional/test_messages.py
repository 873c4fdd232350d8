from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from sheepgroup import limits
from sheepgroup.client import LockLost
from sheepgroup.client.runner import run
from sheepgroup.errors import InvalidInput, LimitReached, SheepgroupError, Unavailable
from sheepgroup.rpc import group_pb2
from sheepgroup.rpc.channels import open_channel
from sheepgroup.rpc.group_pb2_grpc import GroupStub
from sheepgroup.testing.cluster_host import PATIENCE_S

pytestmark = pytest.mark.cluster(store=False)


def read_until(stream, last):
    """Messages, and the terms of the epochs among them, up to the message `last`."""
    seen = []
    while last not in seen[-1:]:
        event = stream.next(PATIENCE_S)
        seen += [event.epoch.term] if event.HasField("epoch") else event.notes.payloads
    return seen


def test_all_members_see_messages_and_epochs_in_one_order(cluster):
    cluster.start(0, 1, 2).format()
    streams = [cluster.client(number).watch(notes=True) for number in range(3)]

    def send(number):
        with cluster.client(number).sender() as sender:
            for count in range(1000):
                sender.send(b"%d %d" % (number, count))
                if count % 200 == 100:
                    cluster.client(number).set_placement(zone=f"zone {number} {count}")

    with ThreadPoolExecutor() as pool:
        list(pool.map(send, range(3)))
    largest = bytes(limits.MAX_NOTE_BYTES)
    cluster.client(1).notify(b"", largest, b"end")

    first, *others = (read_until(stream, b"end") for stream in streams)
    assert others == [first, first]
    assert [item for item in first if isinstance(item, int)] == list(range(1, cluster.info().term + 1))
    messages = [item for item in first if isinstance(item, bytes)]
    assert messages[3000:] == [b"", largest, b"end"]
    for number in range(3):
        own = [message for message in messages if message.startswith(b"%d " % number)]
        assert own == [b"%d %d" % (number, count) for count in range(1000)]


def test_blocked_operations_take_turns_and_each_result_comes_before_the_next_turn(cluster):
    cluster.start(0, 1).format()
    stream = cluster.client(0).watch(notes=True)

    def operate(number):
        client = cluster.client(number % 2)
        turn = client.block()
        client.notify(b"begin %d" % turn.token)
        client.unblock(turn, b"result %d" % turn.token)
        return turn.token

    with ThreadPoolExecutor(6) as pool:
        tokens = sorted(pool.map(operate, range(12)))
    expected = [b"%s %d" % (word, token) for token in tokens for word in (b"begin", b"result")]
    assert read_until(stream, expected[-1])[1:] == expected


@pytest.mark.drivers("local")
def test_a_subscriber_that_stops_reading_is_cut_off_and_holds_nobody_up(cluster):
    cluster.start(0).format()
    with cluster.new_client() as sleeper, sleeper.watch(notes=True) as stalled:
        healthy = cluster.client().watch(notes=True)
        # Twice the backlog, since the transport's buffers take some.
        for count in range(2 * limits.MAX_SUBSCRIBER_BACKLOG_BYTES // limits.MAX_NOTE_BYTES):
            message = (b"%d" % count).ljust(limits.MAX_NOTE_BYTES)
            cluster.client().notify(message)
            read_until(healthy, message)
        with pytest.raises(LimitReached, match="behind"):
            read_until(stalled, message)
    assert cluster.info().term == 1


@pytest.mark.drivers("local")
def test_oversize_input_is_refused_by_the_client_and_by_the_daemon(cluster):
    client = cluster.start(0).format().client()
    message, name = bytes(limits.MAX_NOTE_BYTES + 1), "é" * 128
    for call in (lambda: client.notify(message), lambda: client.acquire(name)):
        with pytest.raises(InvalidInput, match="at most"):
            call()
    assert "255" in cluster.run("lock", "run", name, "--", "true", status=2).stderr

    async def as_another_language():
        async with open_channel(client.address, client.credentials) as channel:
            stub = GroupStub(channel)
            acquire = group_pb2.LockRequest.Acquire(id=1, name=name)
            locks = stub.Locks(iter([group_pb2.LockRequest(acquire=acquire)]))
            assert (await locks.read()).replies[0].refused.why == group_pb2.LockReply.Refused.WHY_INVALID
            calls = [
                stub.Notify(group_pb2.Notes(payloads=[b"fits", message])),
                stub.NotifyStream(iter([group_pb2.Notes(payloads=[message])])),
                stub.SetPlacement(group_pb2.SetPlacementRequest(zone=name)),
                stub.SetPlacement(group_pb2.SetPlacementRequest(weight=float("nan"))),
            ]
            return [await call.code() for call in calls]

    stream = client.watch(notes=True)
    assert run(as_another_language()) == [grpc.StatusCode.INVALID_ARGUMENT] * 4
    client.notify(b"next")
    assert read_until(stream, b"next") == [1, b"next"]


@pytest.mark.drivers("local")
def test_a_cluster_that_is_not_running_takes_no_message_or_lock(cluster):
    client = cluster.start(0, 1).format().crash().start(0).client()
    for call in (lambda: client.notify(b"early"), lambda: client.acquire("early", wait=0)):
        with pytest.raises(Unavailable, match="n1"):
            call()


@pytest.mark.drivers("local")
@pytest.mark.cluster(store=True)
def test_a_new_zone_or_weight_makes_one_epoch_and_outlasts_a_restart(cluster):
    client = cluster.start(0, 1).format().client(0)
    zone = "rack '7'; <b>ü</b>"
    assert client.set_placement("n1", zone=zone).epoch == 2
    assert client.set_placement("n1", weight=2.5).epoch == 3
    assert client.set_placement("n1", weight=2.5).epoch == 3
    with pytest.raises(SheepgroupError, match="n9"):
        client.set_placement("n9", weight=1)

    last = cluster.wait_running().crash().start(0, 1).info().reply.last
    assert last.epoch == 3
    assert [(node.zone, node.weight) for node in last.members if node.name == "n1"] == [(zone, 2.5)]


@pytest.mark.drivers("local")
def test_a_result_that_is_sent_after_its_turn_has_passed_on_reaches_nobody(cluster):
    cluster.start(0, 1).format()
    stream, late = cluster.client(1).watch(notes=True), cluster.client(0).block()
    late.release()
    turn = cluster.client(1).block()
    late.inner.check = lambda: None  # As if its holder had been paused just after that check.
    with pytest.raises(LockLost, match="nothing was delivered"):
        cluster.client(0).unblock(late, b"late")
    with pytest.raises(InvalidInput, match="in all"):
        cluster.client(1).notify(bytes(limits.MAX_NOTE_BYTES), b"more", fence=turn)
    cluster.client(1).unblock(turn, b"in time")
    assert read_until(stream, b"in time")[1:] == [b"in time"]


@pytest.mark.drivers("local")
def test_a_holder_that_reads_up_to_its_fence_has_seen_all_earlier_results(cluster):
    cluster.start(0, 1).format()
    streams = [cluster.client(number % 2).watch(notes=True) for number in range(8)]

    def count_on(number):
        client, seen = cluster.client(number % 2), 0
        client.notify(fence=(turn := client.block()))
        while (notes := streams[number].next(PATIENCE_S).notes).fence.token != turn.token:
            seen += len(notes.payloads)
        client.unblock(turn, b"one more")
        return seen

    with ThreadPoolExecutor(8) as pool:
        assert sorted(pool.map(count_on, range(8))) == list(range(8))
