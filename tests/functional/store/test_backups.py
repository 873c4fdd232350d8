"""A store that was copied, or did not stop cleanly, may be the present one or an old one."""

import io
import os
import shutil
import signal
import subprocess

import pytest

from sheepgroup import errors
from sheepgroup.client.store import Conflict
from sheepgroup.testing import needs
from sheepgroup.testing.cluster import wait_until
from sheepgroup.testing.cluster_host import is_alive
from tests.functional.store.disks import put_all, read_all, recovered, sample, served


def key_on(store, *names):
    return next(k for k in map(str, range(999)) if {c.name for c in store.locate(k).copies} == {*names})


def restore(backup, folder):
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(backup, folder)


def restore_the_database_in_place(backup, folder):
    for path in backup.glob("store/store.db*"):
        shutil.copyfile(path, folder / "store" / path.name)


def back_up_while_it_runs(cluster, number, backup):
    cluster.freeze(number)
    shutil.copytree(cluster[number].dir, backup)
    cluster.thaw(number)


@pytest.mark.parametrize("put_back", [restore, restore_the_database_in_place])
def test_a_backup_from_the_last_term_waits_for_another_copy(make_cluster, connect, tmp_path, put_back):
    cluster = make_cluster(timeout_s=10)  # The copy must not outlast it, or a new term begins.
    store = connect(cluster.start(0, 1, 2).format(copies=2))
    store.put(key := key_on(store, "n1", "n2"), b"old")
    back_up_while_it_runs(cluster, 1, tmp_path / "backup")
    store.put(key, b"new")
    cluster.shutdown()
    put_back(tmp_path / "backup", cluster[1].dir)

    served(cluster.start(0, 1).recover(), store)
    with pytest.raises(errors.Unavailable, match=r"waits for n2.* n1 .*copied or restored"):
        store.get(key)
    assert [node.name for node in store.health().waits_for] == ["n2"]

    recovered(cluster.start(2), store)
    assert store.get(key) == b"new"
    served(cluster.stop(2), store)
    assert store.get(key) == b"new", "once it is in sync again, it is trusted alone"


def test_a_cluster_that_is_moved_file_by_file_serves_at_once(make_cluster, connect, tmp_path):
    cluster = make_cluster()
    store = connect(cluster.start(0, 1, 2).format(copies=3))
    objects = put_all(store, sample("old", large=1))
    served(cluster.kill(2), store)
    objects |= put_all(store, sample("new", large=1))
    cluster.shutdown()
    for number in (0, 1):
        restore(cluster[number].dir.rename(tmp_path / f"{number}"), cluster[number].dir)
    assert read_all(connect(cluster.start(0, 1))) == objects


@pytest.mark.parametrize("part", [".", "store"])
def test_a_backup_from_an_earlier_term_does_not_pass_for_the_present(make_cluster, connect, tmp_path, part):
    cluster = make_cluster()
    store = connect(cluster.start(0, 1).format(copies=1))
    key = key_on(store, "n1")
    store.put(key, b"old")
    shutil.copytree(restored := cluster.stop(1)[1].dir / part, tmp_path / "backup")
    served(cluster.start(1), store)
    store.put(key, b"new")
    cluster.stop(1)
    restore(tmp_path / "backup", restored)
    served(cluster.start(1), store)
    with pytest.raises(errors.Unavailable, match="has lost its data"):
        store.get(key)
    store.get_into(key, sink := io.BytesIO(), stale=True)
    assert sink.getvalue() == b"old"


def run_from_image(node, image):
    """The mount is the node's alone, and goes with it."""
    mount = image.with_name("mount")
    mount.mkdir(exist_ok=True)
    script = 'mount -o loop "$1" "$2" && shift 2 && exec "$@"'
    node.dir, node.prefix = mount / "node", ["unshare", "--mount", "sh", "-c", script, "sh", image, mount]


@pytest.fixture
def image(tmp_path):
    needs.namespaces()
    needs.program("mkfs.ext4", "e2fsprogs")
    subprocess.run(["mkfs.ext4", "-q", tmp_path / "image", "128M"], check=True, capture_output=True)
    return tmp_path / "image"


def take_snapshot(node, image):
    """Unlike a copy of the files, it keeps their inodes and ctimes."""
    snapshot, mount = image.with_name("snapshot"), f"/proc/{node.pid}/root{node.dir.parent}"
    subprocess.run(["fsfreeze", "--freeze", mount], check=True)
    try:
        subprocess.run(["cp", "--sparse=always", image, snapshot], check=True)
    finally:
        subprocess.run(["fsfreeze", "--unfreeze", mount], check=True)
    return snapshot


def test_a_snapshot_of_a_running_replica_waits_for_another_copy(make_cluster, connect, image):
    cluster = make_cluster()
    run_from_image(cluster[2], image)
    store = connect(cluster.start(0, 1, 2, 3, 4).format(copies=3))
    store.put(key := key_on(store, "n2", "n3", "n4"), b"old")
    snapshot = take_snapshot(cluster[2], image)
    store.put(key, b"new")
    served(cluster.kill(2), store)
    served(cluster.kill(3, 4), store)
    run_from_image(cluster[2], snapshot)

    served(cluster.start(2), store)
    with pytest.raises(errors.Unavailable, match="waits for n3 or n4, since n2 crashed or dropped out"):
        store.get(key)

    served(cluster.start(3), store)
    assert store.get(key) == b"new"
    recovered(cluster.start(4), store)
    served(cluster.kill(3, 4), store)
    assert store.get(key) == b"new", "once it is in sync again, it is trusted alone"


def test_a_backup_with_a_record_that_was_not_yet_served_waits_for_another_copy(
    make_cluster, connect, tmp_path
):
    cluster = make_cluster(timeout_s=30)
    store = connect(cluster.start(0, 1, 2, 3).format(copies=2))
    store.put(key := key_on(store, "n1", "n2"), b"old")
    size = (log := cluster[1].dir / "epochs").stat().st_size
    # No record is served until the frozen node has stored it too.
    cluster.freeze(2).kill(3)
    wait_until(lambda: log.stat().st_size > size, "n1 to store the next record")
    subprocess.run(["cp", "-a", cluster[1].dir, tmp_path / "backup"], check=True)
    recovered(cluster.thaw(2), store)
    store.put(key, b"new")
    cluster.kill(1, 2).wait_running()
    restore(tmp_path / "backup", cluster[1].dir)

    served(cluster.start(1), store)
    with pytest.raises(errors.Unavailable, match=r"waits for .*n2"):
        store.get(key)
    served(cluster.start(2), store)
    assert store.get(key) == b"new"


def test_a_replica_that_stopped_cleanly_is_trusted_alone(make_cluster, connect):
    cluster = make_cluster()
    store = connect(cluster.start(0, 1, 2).format(copies=2))
    store.put(key := key_on(store, "n1", "n2"), b"value")
    cluster.freeze(2).stop(1).kill(2).wait_running()
    served(cluster.start(1), store)
    assert store.get(key) == b"value"


def test_after_a_power_cut_a_forced_start_serves_without_the_node_that_it_leaves_out(make_cluster, connect):
    cluster = make_cluster()
    store = connect(cluster.start(0, 1, 2).format(copies=3))
    objects = put_all(store, sample("old", small=8, large=0))
    dry_run = cluster.crash().start(0, 1).run("cluster", "recover").stdout
    assert "would count as heard" in " ".join(dry_run.split())
    assert not served(cluster.recover(), store).unavailable
    assert not served(cluster.crash().start(0, 1), store).unavailable
    assert read_all(store) == objects


def test_a_cluster_that_is_restored_whole_repeats_no_version(make_cluster, connect, tmp_path):
    cluster = make_cluster("knet")  # It remembers nothing, so the restore cannot be told.
    connect(cluster.start(0).format(copies=1)).put("key", b"old")
    shutil.copytree(cluster.stop(0)[0].dir, tmp_path / "backup")
    lost = connect(cluster.start(0)).put("key", b"lost").version
    restore(tmp_path / "backup", cluster.stop(0)[0].dir)
    store = connect(cluster.start(0))
    assert store.put("key", b"other").version != lost
    with pytest.raises(Conflict):
        store.put("key", b"built on the lost one", if_version=lost)


def test_one_start_without_the_store_loses_nothing(make_cluster, connect, tmp_path):
    cluster = make_cluster()
    objects = put_all(connect(cluster.start(0).format(copies=1)), sample("old", small=8, large=1))
    folder = cluster.stop(0)[0].dir / "store"
    folder.rename(tmp_path / "unmounted")
    assert served(cluster.start(0), connect(cluster)).unavailable
    shutil.rmtree(cluster.stop(0)[0].dir / "store")
    (tmp_path / "unmounted").rename(folder)
    assert read_all(connect(cluster.start(0))) == objects


def test_a_replica_that_was_dropped_waits_for_another_copy(make_cluster, connect):
    """It cannot tell a pause from a virtual machine that went back to a snapshot with its memory."""
    cluster = make_cluster(timeout_s=2)
    store = connect(cluster.start(0, 1, 2).format(copies=2))
    store.put(key := key_on(store, "n1", "n2"), b"value")
    cluster.freeze(1).kill(2).wait_running()
    served(cluster.thaw(1), store)
    with pytest.raises(errors.Unavailable, match=r"waits for n2.* n1 crashed or dropped out"):
        store.get(key)
    served(cluster.start(2), store)
    assert store.get(key) == b"value"


def test_a_store_whose_daemon_was_killed_does_not_count_as_stopped_cleanly(make_cluster, connect):
    """To kill the daemon is the remedy for a machine that went back to a snapshot with its memory."""
    cluster = make_cluster("local")
    connect(cluster.start(0).format(copies=1)).put("key", b"value")
    daemon, store = cluster.pids(0)
    os.kill(daemon, signal.SIGKILL)
    cluster.wait_exit(0)
    wait_until(lambda: not is_alive(store), "the storage node to end")
    cluster.start(0).wait_log(0, "did not stop cleanly")
