"""A directory that was copied may be an old backup, or the present one on a new disk."""

import io
import shutil

import pytest

from sheepgroup import errors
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
    cluster = make_cluster()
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
    assert store.get(key) == b"new", "once it is level again, it is trusted alone"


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
