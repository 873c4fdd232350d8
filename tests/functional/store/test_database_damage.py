"""Damage to which SQLite itself says nothing."""

import os
import re

import pytest

from sheepgroup import errors
from sheepgroup.testing.cluster import wait_until
from tests.functional.store.disks import (
    contents,
    flip_a_byte,
    folder,
    put_all,
    query,
    read_all,
    recovered,
    sample,
)


def test_the_check_finds_a_key_that_has_rotted_and_the_node_stays_out(make_cluster, connect):
    cluster = make_cluster()
    objects = put_all(connect(cluster.start(0, 1).format(copies=2)), sample("old", small=5, large=1))
    cluster.shutdown()
    query(cluster, 1, "UPDATE objects SET key = 'old/smell 3' WHERE key = 'old/small 3'")
    store = connect(cluster.start(0, 1))
    store.check()
    assert cluster.wait_exit(1) == 1 and "filed under another key" in cluster[1].log()
    assert cluster.launch(1).wait_exit(1) == 1 and "move the store away" in cluster[1].log(latest_run=True)

    folder(cluster, 1).rename(cluster.folder / "away")
    cluster.start(1)
    assert store.check().degraded == 0 and read_all(store) == objects


@pytest.mark.parametrize(
    "statement",
    [
        "DELETE FROM objects WHERE key = 'old/small 3'",
        "UPDATE objects SET key = CAST(x'6fff' AS TEXT) WHERE key = 'old/small 3'",
        "UPDATE objects SET stamp = zeroblob(12) WHERE key = 'old/small 3'",
    ],
    ids=["lost row", "key that is no text", "stamp"],
)
def test_the_check_of_an_only_copy_fails_if_its_index_is_damaged(make_cluster, connect, statement):
    cluster = make_cluster()
    objects = put_all(connect(cluster.start(0).format(copies=1)), sample("old", small=5, large=0))
    query(cluster.stop(0), 0, statement)
    recovered(cluster.start(0), connect(cluster))
    with pytest.raises(errors.Unavailable):
        connect(cluster, timeout=1).check()
    assert cluster.wait_exit(0) == 1
    assert cluster.launch(0).wait_exit(0) == 1
    os.unlink(re.search(r"delete (\S+unsound)", cluster[0].log(latest_run=True))[1])
    assert connect(cluster.start(0)).get("old/small 0") == objects["old/small 0"]


def test_damage_in_the_middle_of_the_write_ahead_log_is_reported_and_not_cut_off(make_cluster, connect):
    cluster = make_cluster()
    store = connect(cluster.start(0).format(copies=1))
    for number in range(20):
        store.put(f"key {number}", contents(number))
    wal = folder(cluster.kill(0), 0) / "store.db-wal"
    flip_a_byte(wal, wal.read_bytes().index(contents(10)[:50]))
    before = wal.read_bytes()
    cluster.launch(0)
    wait_until(lambda: not cluster[0].alive or cluster.info(0).status == "running", "the start to end")
    assert not cluster[0].alive and cluster.wait_exit(0) == 1 and wal.read_bytes() == before

    os.truncate(wal, int(re.search(r"truncate -s (\d+)", cluster[0].log())[1]))
    assert read_all(connect(cluster.start(0))) == {f"key {number}": contents(number) for number in range(10)}
