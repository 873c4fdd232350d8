"""Corners of the group layer that only some order of events reaches."""

import asyncio
import resource
import signal
import sys
from contextlib import suppress

import pytest

from sheepgroup.client.runner import run
from sheepgroup.errors import TimedOut, Unavailable, WrongState
from sheepgroup.rpc.channels import open_channel
from sheepgroup.rpc.group_pb2 import LockRequest
from sheepgroup.rpc.group_pb2_grpc import GroupStub
from sheepgroup.testing.cluster import wait_until

pytestmark = [pytest.mark.drivers("local"), pytest.mark.cluster(store=False)]


def test_a_blank_node_that_remembers_a_cluster_is_not_formatted_through_another(cluster):
    cluster.start(0, 1).format().crash().start(0, 2).stop(0).launch(3)
    assert cluster.wait_info(3, lambda info: info.present == ["n2", "n3"]).status == "waiting"
    with pytest.raises(WrongState):
        cluster.client(3).format()


def test_a_session_that_began_before_the_cluster_ran_gets_a_free_lock(cluster):
    cluster.timeout_s = 60
    client = cluster.start(0).client(0)
    with pytest.raises(Unavailable):
        client.acquire("a")
    cluster.format()
    with client.lock("a") as lock:
        assert lock.held


def test_a_longer_lease_of_an_earlier_run_is_waited_out_only_once(cluster):
    cluster.timeout_s = 1.5
    cluster.start(0).format().shutdown()
    cluster.timeout_s = 1
    cluster.start(0)
    wait_until(lambda: len(cluster.history()) == 3, "a record with the shorter lease")
    assert {epoch.epoch for epoch in cluster.history()} == {1}


@pytest.mark.parametrize("flag", ["--listen", "--metrics", "--store-listen"])
def test_a_host_with_an_empty_label_is_wrong_usage(cluster, flag):
    said = cluster.run("serve", "--dir", cluster[0].dir, flag, "127.0..1:7000", status=2).stderr
    assert "is not HOST:PORT" in said


def test_a_malformed_driver_spec_leaves_no_directory_behind(cluster):
    cluster.run("serve", "--dir", cluster[0].dir, "--driver", "zookeeper:nonsense", status=2)
    assert not cluster[0].dir.exists()


def test_a_burst_of_grants_comes_in_few_messages_so_that_no_renewal_waits_long_behind_it(cluster):
    cluster.timeout_s = 60
    writer = cluster.start(0).format().client().acquire("a")

    async def batches_for(readers):
        async with open_channel(cluster[0].address, cluster.credentials()) as channel:
            call = GroupStub(channel).Locks()
            for number in range(readers):
                await call.write(LockRequest(acquire=LockRequest.Acquire(id=number, name="a", shared=True)))
            wait_until(lambda: len(cluster.client().list_locks()[0].waiters) == readers, "all to be in line")
            writer.release()
            sizes = []
            while sum(sizes) < readers:
                sizes.append(len((await call.read()).replies))
            return len(sizes)

    assert asyncio.run(batches_for(600)) == 2


WAITER = """
from sheepgroup.client import Client
with Client() as client:
    lock = client.acquire("a")
    print("held", flush=True)
    lock.lost.wait()
    import gc; gc.collect()
"""


def test_a_waiter_whose_lease_lapsed_gets_the_lock_in_the_end_and_loses_it_quietly(cluster):
    cluster.timeout_s = 2
    client = cluster.start(0).format().client()
    first = client.acquire("a")
    waiter = cluster.spawn("-c", WAITER, program=[sys.executable])
    wait_until(lambda: client.list_locks()[0].waiters, "the waiter to be in line")
    waiter.send_signal(signal.SIGSTOP)
    with suppress(TimedOut):
        client.acquire("a", wait=2.5)  # Longer than the waiter's lease.
    first.release()
    wait_until(lambda: not client.list_locks(), "its turn to pass")
    waiter.send_signal(signal.SIGCONT)
    assert waiter.stdout.readline() == "held\n"
    cluster.kill(0)
    assert waiter.communicate(timeout=60) == ("", "")


def test_a_client_that_closes_its_side_still_gets_every_reply(cluster):
    cluster.start(0).format()

    async def replies():
        async with open_channel(cluster[0].address, cluster.credentials()) as channel:
            renewals = (LockRequest(renew=LockRequest.Renew(id=number)) for number in range(50))
            return [
                reply.lease.id
                async for batch in GroupStub(channel).Locks(renewals)
                for reply in batch.replies
            ]

    for _ in range(10):
        assert run(replies()) == list(range(50))


def test_a_daemon_takes_all_the_descriptors_that_it_may_since_each_client_needs_one(cluster):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(soft, hard - 1), hard))
    try:
        cluster.start(0)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    assert resource.prlimit(cluster[0].pid, resource.RLIMIT_NOFILE) == (hard, hard)
