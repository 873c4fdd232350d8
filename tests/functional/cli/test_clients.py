"""What the Python clients add to the services: deadlines, leases, batching, and tidy ends."""

import asyncio
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from pathlib import Path

import pytest

from sheepgroup.client import AsyncClient, Client, LockLost
from sheepgroup.errors import TimedOut, Unavailable
from sheepgroup.testing.cluster import wait_until
from sheepgroup.testing.cluster_host import PATIENCE_S


def public(kind):
    return {name for name in dir(kind) if not name.startswith("_")}


def payloads(events, count):
    received = []
    while len(received) < count:
        received += events.next(PATIENCE_S).notes.payloads
    return received


def test_both_clients_have_the_same_methods():
    assert public(Client) == public(AsyncClient)


def test_no_call_hangs_on_a_frozen_node(idle):
    def send():
        with client.sender() as sender:
            sender.send(b"x")

    def attach():
        with client.attach():
            pass

    idle.start(0).format().freeze(0)
    with Client(idle[0].address, idle.credentials(), timeout=0.05) as client:
        reads = [client.info, client.epochs, client.watch, client.links, client.list_locks, client.copy_log]
        orders = [client.format, client.recover, client.notify, lambda: client.wait(0.05), send, attach]
        for call in [*reads, *orders, lambda: client.acquire("a")]:
            with pytest.raises(TimedOut):
                call()


def test_a_holder_hears_of_a_frozen_node_before_its_lease_ends(idle):
    client = idle.start(0).format().client()
    with pytest.raises(LockLost, match="did not renew"), client.lock("a") as lock:
        first_lease = lock.valid_until
        wait_until(lambda: lock.valid_until > first_lease, "a renewal")
        heard_at = []
        lock.inner.on_lost(lambda: heard_at.append(time.monotonic()))
        idle.freeze(0)
        assert lock.lost.wait(PATIENCE_S) and not lock.held
        assert wait_until(lambda: heard_at)[0] < lock.valid_until


def test_a_holder_whose_event_loop_was_stuck_knows_by_the_clock(running):
    async def stall():
        async with running.async_client() as client, client.lock("stuck") as lock:
            with running.client(1).lock("stuck"):
                assert lock.lost.is_set() and not lock.held and "did not renew" in lock.why_lost

    with pytest.raises(LockLost):
        asyncio.run(stall())


def test_a_cancelled_wait_leaves_the_line(running):
    async def give_up():
        async with running.async_client() as client:
            async with client.lock("line"):
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(client.acquire("line"), 0.1)
            async with client.lock("line", wait=0) as lock:
                assert lock.held

    asyncio.run(give_up())


def test_closing_the_client_loses_its_locks_and_ends_its_waits(running):
    client = running.new_client()
    lock = client.acquire("closed")
    with ThreadPoolExecutor() as pool:
        waiter = pool.submit(client.acquire, "closed")
        wait_until(lambda: any(each.waiters for each in client.list_locks()))
        client.close()
        assert lock.lost.is_set() and not lock.held
        with pytest.raises(Unavailable, match="closed"):
            waiter.result(PATIENCE_S)


def test_a_client_goes_on_after_its_node_has_restarted(idle):
    with idle.start(0).format().new_client() as client:
        lock = client.acquire("a")
        idle.kill(0)
        assert lock.lost.wait(PATIENCE_S)
        idle.launch(0)
        client.wait()
        with client.lock("a") as again:
            assert again.token > lock.token


def test_a_stream_loses_nothing_to_a_timeout_and_can_be_closed_from_another_thread(running):
    events = running.client().watch(notes=True)
    while not events.next().HasField("state"):
        pass
    with pytest.raises(TimedOut):
        events.next(0.01)
    running.client().notify(b"one", b"two")
    assert payloads(events, 2) == [b"one", b"two"]
    with ThreadPoolExecutor() as pool:
        rest = pool.submit(list, events)
        events.close()
        assert rest.result(PATIENCE_S) == []


def test_threads_share_a_sender_and_each_keeps_its_order(running):
    def send(thread):
        for number in range(3000):
            sender.send(b"%d %d " % (thread, number) + bytes(1 << 20 if number == 9 else 200)[20:])

    with running.client(1).watch(notes=True) as events:
        with running.client(0).sender() as sender, ThreadPoolExecutor() as pool:
            list(pool.map(send, range(3)))
        assert sender.delivered == 9000
        received = [tuple(map(int, payload.split()[:2])) for payload in payloads(events, 9000)]
    for thread in range(3):
        assert [number for sent_by, number in received if sent_by == thread] == list(range(3000))


def test_a_sender_delivers_without_a_flush(running):
    async def send_one():
        async with running.async_client() as client, aclosing(client.watch(notes=True)) as events:
            await anext(events)
            async with client.sender() as sender:
                await sender.send(b"alone")
                return await anext(event.notes.payloads async for event in events if event.notes.payloads)

    assert asyncio.run(send_one()) == [b"alone"]


def test_a_program_that_closes_nothing_ends_in_silence(running):
    program = (
        "from sheepgroup.client import Client\n"
        "client = Client(); events = client.watch(); next(events); lock = client.acquire('untidy')"
    )
    assert running.run("-c", program, program=[sys.executable]).stderr == ""


def test_the_examples_in_the_manual_run(running):
    page = (Path(__file__).parents[3] / "docs" / "clients.md").read_text()
    program = "".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    epoch, token, note = running.run("-c", program, program=[sys.executable]).stdout.splitlines()
    assert epoch.startswith("epoch 1 ") and token.startswith("token ") and note == "b'hello'"


@pytest.mark.cluster(timeout_s=60)
def test_a_crowd_of_requests_does_not_hold_up_the_lease(idle):
    """It counts the renewals among the grants, since how long those take is up to the machine."""
    leases = set()

    async def take(client, number):
        lock = await client.acquire(f"volume {number}")
        leases.add(lock.valid_until)
        return lock

    async def take_many():
        client = AsyncClient(idle[0].address, idle.credentials(), timeout=60)
        async with client, client.lock("first"):
            locks = await asyncio.gather(*(take(client, number) for number in range(6000)))
            assert all(lock.held for lock in locks)
            assert len({lock.name for lock in await client.list_locks()}) == 6001
        assert len(leases) > 20

    idle.start(0).format()
    asyncio.run(take_many())
