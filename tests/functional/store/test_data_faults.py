"""Ways in which other stores have lost or falsified data."""

import io
import shutil

import pytest

from sheepgroup import errors
from sheepgroup.client.runner import run
from sheepgroup.rpc import store_pb2 as wire
from sheepgroup.rpc.channels import open_channel
from sheepgroup.rpc.store_pb2_grpc import StorePeerStub, StoreStub
from sheepgroup.store import messages
from sheepgroup.store_protocol import BLOCK_BYTES
from sheepgroup.testing.cluster import wait_until
from tests.functional.store.disks import (
    LARGE,
    contents,
    files,
    fill_disk,
    flip_a_byte,
    folder,
    give_small_disk,
    put_all,
    query,
    read_all,
    recovered,
    sample,
    served,
)


def primary_of(store, key):
    return int(store.locate(key).copies[0].name[1:])


def used_bytes(cluster, number):
    return cluster.info(number).reply.storage.used_bytes


def test_recovery_onto_a_full_disk_keeps_the_old_copy(make_cluster, connect):
    cluster = make_cluster()
    give_small_disk(cluster, 1)
    cluster[1].args = ["--weight", 0]
    store = connect(cluster.start(0, 1).format(copies=1))
    objects = put_all(store, sample("old", small=10, large=2))
    junk = fill_disk(cluster, 1, leaving=12 << 20)
    cluster.client().set_placement("n1", weight=1_000_000)
    wait_until(lambda: "n1: its disk is full" in str(store.health().troubles), "the trouble to be named")
    assert read_all(store) == objects and len(files(cluster, 0)) == 2
    assert store.check().degraded == len(objects)

    junk.unlink()
    assert store.check().degraded == 0
    wait_until(lambda: not files(cluster, 0), "the old copies to go")
    assert read_all(store) == objects


def test_a_full_disk_refuses_puts_and_still_serves_reads_and_deletes(make_cluster, connect):
    cluster = make_cluster()
    give_small_disk(cluster, 1, "80m")
    store = connect(cluster.start(0, 1).format(copies=2))
    objects = put_all(store, sample("old", small=10, large=2))
    for size in (8 * LARGE, 60_000):
        with pytest.raises(errors.LimitReached, match="disk of n1 is full"):
            for number in range(1000):
                store.put(key := f"{size}/{number}", data := contents(key, size))
                objects[key] = data
    assert read_all(store) == objects
    assert cluster.stop(0).start(0).wait_running().info().members == ["n0", "n1"], "the epoch log has room"

    fill_disk(cluster, 1)
    assert read_all(store) == objects
    for key in objects:
        store.delete(key)

    def has_room():
        try:
            return store.put("again", bytes(LARGE))
        except errors.LimitReached:
            return None

    wait_until(has_room, "the deletes to make room")


def test_a_shutdown_in_the_middle_of_recovery_loses_nothing(make_cluster, connect):
    cluster = make_cluster(config="[store]\nrecovery_bytes_per_s = 100_000")
    store = connect(cluster.start(0).format(copies=1))
    objects = put_all(store, sample("old", small=150))
    cluster.start(1)
    wait_until(lambda: used_bytes(cluster, 1), "recovery to begin")
    assert served(cluster, store).recovering and read_all(store) == objects
    info = cluster.run("cluster", "wait", "--recovered", "--timeout", 1, status=1)
    assert "to copy" in info.stderr
    cluster.shutdown()

    cluster.config = ""
    cluster.start(0, 1).run("cluster", "wait", "--recovered")
    assert read_all(store) == objects
    cluster.shutdown()
    assert sum(query(cluster, n, "SELECT count(*) FROM objects")[0][0] for n in (0, 1)) == len(objects)


def test_a_forced_start_deletes_nothing(make_cluster, connect):
    cluster = make_cluster()
    store = connect(cluster.start(0, 1, 2).format(copies=3))
    objects = put_all(store, sample("old"))
    cluster.crash().start(0)
    assert "n1" in cluster.run("object", "get", "old/small 0", status=1).stderr
    stale = cluster.run("object", "get", "--stale", "old/large 0", text=False)
    assert stale.stdout == objects["old/large 0"] and b"stale" in stale.stderr

    cluster.recover()
    with pytest.raises(errors.Unavailable, match="n1 or n2"):
        store.get("old/small 0")
    assert cluster.json("cluster", "check", status=1)["objects"] == len(objects)
    cluster.start(3, 4)
    assert store.check().degraded == 0
    cluster.stop(0)
    assert read_all(store) == objects


def test_a_paused_primary_that_wakes_is_refused_by_the_term(make_cluster, connect):
    cluster = make_cluster(timeout_s=2)
    store = connect(cluster.start(0, 1, 2).format(copies=3))
    store.put("key", b"old")
    paused, epoch = primary_of(store, "key"), cluster.history()[-1]
    stores = {node.name: node for node in epoch.members}

    async def open_stream():
        channel = open_channel(stores[f"n{paused}"].store_address, cluster.credentials())
        call = StoreStub(channel).Do()
        await call.read()
        return channel, call

    async def as_the_old_primary(peer):
        async with open_channel(peer.store_address, cluster.credentials()) as channel:
            lookup = messages.REQUESTS.encode(messages.Lookup("key"))
            call = StorePeerStub(channel).Exchange()
            await call.write(wire.Envelope(fence=epoch.term, to=peer.id, tags=[1], messages=[lookup]))
            return messages.ANSWERS.decode((await call.read()).messages[0])

    channel, call = run(open_stream())
    cluster.freeze(paused)
    store.put("key", b"new")
    # The request is waiting in the node's socket when it wakes.
    run(call.write(wire.Requests(requests=[wire.Request(fence=epoch.term, get=wire.Get(key="key"))])))
    assert isinstance(run(as_the_old_primary(stores[f"n{cluster.up[0]}"])), messages.Refusal)
    cluster.thaw(paused)
    assert run(call.read()).replies[0].failure in (wire.FAILURE_RETRY, wire.FAILURE_MOVED)
    run(channel.close())
    assert connect(cluster.wait_running(), paused).get("key") == b"new"


def test_a_damaged_copy_is_never_served_or_spread_and_is_repaired(make_cluster, connect):
    cluster = make_cluster()
    store = connect(cluster.start(0, 1).format(copies=2))
    objects = put_all(store, sample("old", small=12, large=8))
    cluster.shutdown()
    query(cluster, 0, "UPDATE bodies SET data = zeroblob(length(data))")
    first, second, third, *others = files(cluster, 0)
    first.unlink()
    second.write_bytes(third.read_bytes())
    third.write_bytes(third.read_bytes()[:-9])
    for path in others:
        flip_a_byte(path, BLOCK_BYTES + 99)

    cluster.start(0, 1)
    assert (
        store.get("old/large 0", offset=BLOCK_BYTES, length=200) == objects["old/large 0"][BLOCK_BYTES:][:200]
    )
    assert all(store.get(key) == objects[key] for key in list(objects)[::2])
    cluster.start(2)
    assert store.check().degraded == 0
    cluster.stop(1)
    assert read_all(store) == objects


def test_the_scrub_and_the_check_find_damage_that_nobody_reads(make_cluster, connect):
    cluster = make_cluster()
    cluster[1].config = "[store]\nscrub_every_s = 0.2"
    store = connect(cluster.start(0, 1).format(copies=2))
    store.put("key", contents("key", LARGE))
    (first,), (second,) = files(cluster, 0), files(cluster, 1)
    good = first.read_bytes()
    flip_a_byte(second, 5)
    wait_until(lambda: second.read_bytes() == good, "the scrub to repair the copy")
    recovered(cluster, store)

    flip_a_byte(first, 5)
    assert (
        cluster.json("cluster", "check").items()
        >= {"objects": 1, "degraded": 0, "unavailable": 0, "repaired": 1}.items()
    )
    assert first.read_bytes() == good

    cluster.freeze(0, 1)
    for path in (first, second):
        flip_a_byte(path, 5)
    served(cluster.thaw(0, 1), store)
    assert store.check().unavailable == 1
    with pytest.raises(errors.Damaged, match="Every copy"):
        store.get_into("key", io.BytesIO())
    flip_a_byte(first, 5)
    assert store.check().unavailable == 0 and second.read_bytes() == good, "a fault that passes loses nothing"


def test_a_deleted_object_stays_deleted_when_its_tombstone_is_gone_and_a_node_returns(make_cluster, connect):
    cluster = make_cluster(config="[store]\ngrace_s = 0\ntombstone_s = 0")
    store = connect(cluster.start(0, 1, 2).format(copies=2))
    objects = put_all(store, sample("old"))
    cluster.stop(2)
    for key in list(objects)[1::2]:
        store.delete(key)
        del objects[key]

    def tombstones():
        return [key for key in list(sample("old"))[1::2] if has_record(key)]

    def has_record(key):
        with pytest.raises((errors.NotFound, errors.Unavailable)) as failure:
            store.get_into(key, io.BytesIO(), stale=True)
        return failure.type is errors.NotFound

    wait_until(lambda: not tombstones(), "the tombstones to be collected")
    assert query(cluster, 2, "SELECT count(*) FROM objects")[0][0] > len(objects) * 2 / 3 / 2
    cluster.start(2)
    assert read_all(store) == objects
    result = store.check()
    assert (result.objects, result.degraded, read_all(store)) == (len(objects), 0, objects)


def test_a_reboot_moves_no_old_data_and_the_node_gets_only_what_it_missed(make_cluster, connect):
    cluster = make_cluster()
    store = connect(cluster.start(0, 1, 2, 3).format(copies=3))
    old = put_all(store, sample("old", small=0, large=16))

    def inodes():
        return {(path, path.stat().st_ino) for number in range(4) for path in files(cluster, number)}

    before = inodes()
    health = recovered(cluster.kill(3), store)
    assert health.deferred and 0 < health.grace_left_s <= 600
    assert read_all(store) == old and inodes() == before
    assert cluster.json("cluster", "info")["storage"]["deferred"] == health.deferred
    new = put_all(store, sample("new", small=0, large=6))
    assert len(inodes() - before) == 3 * len(new), "new writes are fully copied at once"

    assert not recovered(cluster.start(3), store).deferred
    wait_until(
        lambda: sum(len(files(cluster, number)) for number in range(4)) == 3 * len(old | new),
        "the stand-ins to drop their copies",
    )
    assert before <= inodes() and read_all(store) == old | new


def test_data_that_is_down_to_one_copy_does_not_wait_for_the_grace_time(make_cluster, connect):
    cluster = make_cluster()
    store = connect(cluster.start(0, 1, 2).format(copies=2))
    objects = put_all(store, sample("old"))
    assert not recovered(cluster.kill(2), store).deferred
    assert read_all(connect(cluster.kill(1).wait_running())) == objects


def test_a_failed_disk_makes_the_node_leave_and_an_emptied_store_vouches_for_nothing(make_cluster, connect):
    cluster = make_cluster()
    store = connect(cluster.start(0, 1).format(copies=1))
    objects = put_all(store, sample("old", large=0))
    lost = [key for key in objects if primary_of(store, key) == 1]
    shutil.rmtree(folder(cluster, 1))
    assert cluster.wait_exit(1) == 1 and "No such file" in cluster[1].log()
    assert "cannot use" in str(cluster.wait_running().history()[-1].changes)

    cluster.start(1)
    with pytest.raises(errors.Unavailable, match=r"n1 \(which is here, but has lost its data\)"):
        store.get(lost[0])
    cluster.run("node", "remove", "n1", "--force")
    cluster.wait_exit(1)
    assert read_all(store) == {key: data for key, data in objects.items() if key not in lost}


def test_a_store_that_is_not_this_nodes_is_refused_untouched(make_cluster, connect):
    cluster = make_cluster()
    objects = put_all(connect(cluster.start(0).format()), sample("old", small=3, large=1))
    cluster.stop(0).start(1).stop(1)
    shutil.rmtree(folder(cluster, 1))
    folder(cluster, 0).rename(folder(cluster, 1))
    assert cluster.launch(1).wait_exit(1) == 1 and "belongs to the node" in cluster[1].log()
    folder(cluster, 1).rename(folder(cluster, 0))
    assert read_all(connect(cluster.start(0))) == objects
