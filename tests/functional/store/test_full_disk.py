"""Another program fills a node's disk, and keeps taking whatever is freed."""

import pytest

from sheepgroup import errors
from sheepgroup.testing.cluster import wait_until
from tests.functional.store.disks import contents, put_all, read_all, sample
from tests.functional.store.thin_disk import thin_disk


@pytest.mark.parametrize("driver", ["knet", "zookeeper"])
def test_a_node_whose_disk_is_kept_full_stays_and_serves_reads_and_deletes(
    driver, tmp_path, make_cluster, connect
):
    with thin_disk(tmp_path) as disk:
        cluster = make_cluster(driver)
        disk.seat(cluster[2])
        store, client = connect(cluster.start(0, 1, 2).format(copies=3), timeout=20), cluster.client(0)
        objects = put_all(store, sample("old", small=350, large=2))

        def troubles():
            return [(each.code, each.node) for each in client.health().troubles]

        with disk.kept_full():
            wait_until(lambda: ("disk-full", "n2") in troubles(), "the full disk to be named")
            with pytest.raises((errors.LimitReached, errors.Unavailable), match="disk of n2 is full"):
                store.put("refused", contents("refused", 100_000))
            # Enough for the write-ahead log to be checkpointed.
            for key in list(objects)[20:]:
                store.delete(key)
                del objects[key]
            # Enough for the epoch log to need new blocks.
            for number in range(8):
                client.set_placement("n0", zone=f"{number:z>250}")
            assert read_all(store) == objects
            store.delete(objects.popitem()[0])
            assert {c.kind for each in cluster.history() for c in each.changes if c.name == "n2"} == {
                "joined"
            }
            cluster.stop(2).start(2).wait_running()
            # n2 is now needed for every read.
            assert cluster.stop(1).wait_running().info().members == ["n0", "n2"]
            assert read_all(connect(cluster, 2)) == objects
            store.delete(objects.popitem()[0])
            wait_until(lambda: ("disk-full", "n2") in troubles(), "the full disk to be named in this term")

        wait_until(lambda: ("disk-full", "n2") not in troubles(), "the trouble to end")
        objects |= put_all(store, sample("new", small=5, large=1))
        assert read_all(store) == objects
        cluster.stop(0, 2)
