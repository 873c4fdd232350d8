"""After a failed sync the page cache shows bytes that the disk never got. Nothing may be built on them."""

import pytest

from sheepgroup import errors
from sheepgroup.testing import needs
from tests.functional.store.disks import contents, put_all, read_all, sample
from tests.functional.store.thin_disk import thin_disk


@pytest.fixture
def disk(tmp_path):
    with thin_disk(tmp_path) as disk:
        yield disk


@pytest.fixture
def node(disk, make_cluster):
    """A cluster of one node, on the disk."""
    cluster = make_cluster()
    disk.seat(cluster[0])
    return cluster.start(0).format(copies=1)


def put_until_refused(store, objects, size):
    with pytest.raises((errors.Unavailable, errors.LimitReached)):
        for number in range(1000):
            store.put(key := f"failing/{number}", data := contents(key, size))
            objects[key] = data
    return key


def survivors(disk, node, connect, unacknowledged):
    disk.lose_cache()
    found = read_all(connect(node.start(0)))
    found.pop(unacknowledged, None)
    return found


@pytest.mark.parametrize("end", ["kill", "stop"])
def test_puts_after_a_failed_sync_of_the_write_ahead_log_outlive_the_cache(disk, node, connect, end):
    objects = put_all(connect(node), sample("old", small=5, large=1))
    disk.fail_syncs()
    refused = put_until_refused(connect(node, timeout=2), objects, 60_000)
    assert node.wait_exit(0) == 1
    disk.mend()

    objects |= put_all(connect(node.start(0)), sample("new", small=5, large=1))
    getattr(node, end)(0)
    assert survivors(disk, node, connect, refused) == objects


def test_a_failed_sync_of_the_database_stops_the_node_and_loses_nothing(disk, node, connect):
    # The write-ahead log grows to its full size, so that only the database needs new blocks.
    objects = put_all(connect(node), {f"old/{n}": contents(n, 60_000) for n in range(200)})
    disk.fail_syncs()
    refused = put_until_refused(connect(node, timeout=2), objects, 60_000)
    assert node.wait_exit(0) == 1
    disk.mend()

    objects |= put_all(connect(node.start(0)), {f"new/{n}": contents(n, 60_000) for n in range(200)})
    node.kill(0)
    assert survivors(disk, node, connect, refused) == objects


def test_epochs_and_puts_after_a_failed_sync_of_the_epoch_log_outlive_the_cache(disk, make_cluster, connect):
    cluster = make_cluster()
    disk.seat(cluster[1])
    # Or the store's sync would be the first to fail.
    cluster[1].store = False
    cluster.start(0, 1).format(copies=1).stop(1).wait_running()
    # What n1 has missed fills whole blocks, which no later write touches.
    for number in range(40):
        cluster.client().set_placement("n0", zone=f"{number:250}".replace(" ", "z"))
    disk.lose_cache()  # With it go the blocks that ext4 has set aside for small files, which would not fail.
    disk.fail_syncs()
    assert cluster.launch(1).wait_exit(1) == 1 and "epoch" in cluster[1].log(latest_run=True)
    disk.mend()

    cluster[1].store, cluster[1].args = True, ["--weight", 1]
    store = connect(cluster.start(1))
    objects = put_all(store, sample("new"))
    history = cluster.history(1)
    cluster.crash()
    disk.lose_cache()
    assert cluster.start(0, 1).history(1)[: len(history)] == history
    assert read_all(store) == objects


def test_an_upload_whose_sync_fails_is_refused_and_can_be_made_again(disk, node, connect):
    objects = put_all(connect(node), {f"old/{n}": contents(n, 60_000) for n in range(200)})
    # It is large enough for a sync to run beside its writes.
    objects["large"] = contents("large", 20 << 20)
    disk.fail_syncs()
    with pytest.raises((errors.Unavailable, errors.LimitReached)):
        connect(node, timeout=2).put("large", objects["large"])
    disk.mend()
    if node[0].alive:
        node.kill(0)
    connect(node.start(0)).put("large", objects["large"])
    node.kill(0)
    assert survivors(disk, node, connect, None) == objects


def test_a_node_starts_on_a_full_disk_where_writing_again_needs_room(tmp_path, make_cluster, connect):
    needs.program("mkfs.btrfs", "btrfs-progs")
    with thin_disk(tmp_path, "mkfs.btrfs -q") as disk:
        cluster = make_cluster("local")
        disk.seat(cluster[0])
        store = connect(cluster.start(0).format())
        objects = put_all(store, {f"{n}": contents(f"{n}", 60_000) for n in range(120)})
        cluster.kill(0)
        disk.fill()
        assert read_all(connect(cluster.start(0))) == objects
