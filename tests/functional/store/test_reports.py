"""What the built-in store tells its daemon of its disk and of a forced start."""

import pytest

from sheepgroup import errors
from sheepgroup.testing.cluster import wait_until
from tests.functional.store.disks import LARGE, fill_disk, give_small_disk


def test_a_disk_that_puts_fill_is_reported_and_logged_before_and_once_it_is_full(make_cluster, connect):
    cluster = make_cluster()
    give_small_disk(cluster, 0, "80m")
    store = connect(cluster.start(0).format(copies=1))
    client = cluster.client()

    def wait_for(*codes):
        wait_until(lambda: tuple(each.code for each in client.health().troubles) == codes, f"{codes}")

    wait_for()
    junk = fill_disk(cluster, 0, leaving=28 << 20)
    wait_for("disk-nearly-full")
    store.put("fits", bytes(8 * LARGE))
    for _ in range(3):
        with pytest.raises(errors.LimitReached):
            store.put("too large", bytes(12 * LARGE))
    wait_for("disk-full")
    junk.unlink()
    wait_for()
    assert cluster[0].log().count("is full, so puts that need this node are refused") == 1
