"""A copy whose file cannot be opened is a damaged copy, and no reason for its node to stop."""

import os
import resource
import shutil
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir

import pytest

from sheepgroup import errors
from sheepgroup.testing import needs
from sheepgroup.testing.cluster import wait_until
from tests.functional.store.disks import LARGE, contents, files, put_all, read_all, recovered


def a_folder(path):
    path.unlink()
    (path / "inner").mkdir(parents=True)


def a_loop(path):
    path.unlink()
    path.symlink_to(path.name)


def a_fifo(path):
    path.unlink()
    os.mkfifo(path)


def a_socket(path):
    path.unlink()
    with chdir(path.parent), socket.socket(socket.AF_UNIX) as listener:
        listener.bind(path.name)


def forbidden(path):
    path.chmod(0)


def in_a_forbidden_folder(path):
    path.parent.chmod(0)


def in_a_plain_file(path):
    shutil.rmtree(path.parent)
    path.parent.touch()


def in_a_loop(path):
    shutil.rmtree(path.parent)
    path.parent.symlink_to(path.parent.name)


FAULTS = (a_folder, a_loop, a_fifo, a_socket, forbidden, in_a_forbidden_folder, in_a_plain_file, in_a_loop)


@pytest.fixture
def pair(make_cluster):
    """Two nodes with two copies. Modes bind n0, even if it is root."""
    cluster = make_cluster()
    if os.geteuid() == 0:
        needs.program("setpriv", "util-linux")
        cluster[0].prefix = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"]
    yield cluster
    subprocess.run(["chmod", "-R", "u+rwX", cluster[0].dir], check=True)


def put_and_spoil(cluster, store):
    """Gives each fault one of n0's files, in a folder that has no other."""
    objects, alone = {}, []
    while len(alone) < len(FAULTS):
        objects |= put_all(store, {f"key {len(objects)}": contents(len(objects), 100_000)})
        alone = [path for path in files(cluster, 0) if len(os.listdir(path.parent)) == 1]
    for fault, path in zip(FAULTS, alone, strict=True):
        fault(path)
    return objects


def test_the_check_finds_and_repairs_files_that_cannot_be_opened(pair, connect):
    store = connect(pair.start(0, 1).format(copies=2), timeout=20)
    objects = put_and_spoil(pair, store)
    result = store.check()
    assert (result.repaired, result.degraded, result.unavailable) == (len(FAULTS), 0, 0)
    assert read_all(connect(pair.stop(1).stop(0).start(0))) == objects


def test_the_scrub_finds_and_repairs_a_file_that_cannot_be_opened(pair, connect):
    pair[0].config = "[store]\nscrub_every_s = 0.2"
    connect(pair.start(0, 1).format(copies=2)).put("key", contents("key", LARGE))
    (path,) = files(pair, 0)
    good = path.read_bytes()
    forbidden(path)
    wait_until(
        lambda: path.stat().st_mode & 0o400 and path.read_bytes() == good, "the scrub to repair the copy", 20
    )


def test_a_read_goes_past_a_file_that_cannot_be_opened(pair, connect):
    store = connect(pair.start(0, 1).format(copies=2), timeout=20)
    objects = put_and_spoil(pair, store)
    assert read_all(store) == objects


def test_keys_whose_files_cannot_be_opened_are_deleted_and_replaced(pair, connect):
    store = connect(pair.start(0, 1).format(copies=2), timeout=20)
    for key in put_and_spoil(pair, store):
        store.delete(key)
    wait_until(lambda: "Cannot remove" in pair[0].log() or not pair[0].alive, "the sweep", 20)
    assert pair[0].alive
    objects = put_all(store, {f"key {number}": contents(-number, 100_000) for number in range(8)})
    assert read_all(store) == objects

    pair.shutdown()
    subprocess.run(["chmod", "-R", "u+rwX", pair[0].dir], check=True)
    recovered(pair.start(0, 1), store)
    wait_until(lambda: len(files(pair, 0)) == len(objects), "the file that was out of reach to go", 20)


def test_a_node_that_is_out_of_descriptors_condemns_no_copy_and_skips_none(pair, connect):
    store = connect(pair.start(0).format(copies=1))
    objects = put_all(store, {"kept": contents(1, LARGE), "deleted": contents(2, LARGE)})
    assert read_all(store) == objects and store.check().unavailable == 0
    hasty = connect(pair, timeout=1)
    assert hasty.get("kept") == objects["kept"]
    _, pid = pair.pids(0)
    limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    store.delete("deleted")
    with pytest.raises(errors.Unavailable, match="Too many open files"):
        hasty.get("kept")
    with ThreadPoolExecutor(1) as pool:
        check = pool.submit(store.check)
        try:
            wait_until(lambda: "The scrub waits" in pair[0].log() or check.done(), "the scrub to begin")
            assert not check.done()
        finally:
            resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)
        assert check.result().unavailable == 0
    assert store.get("kept") == objects["kept"] and "damaged" not in pair[0].log()
