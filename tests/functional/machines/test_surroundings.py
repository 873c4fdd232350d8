"""A node in a container, on a board without a clock, and on a machine whose disk was not mounted."""

import glob
import os
import shlex
import signal
import subprocess
import time

import pytest

from sheepgroup.testing import needs
from sheepgroup.testing.cluster import wait_until
from tests.functional.checks import one_sentence
from tests.functional.machines.machine import prepare, stores_and_reads, troubles

NO_SUCH_USER = 54_321
FAKETIME = "faketime/libfaketimeMT.so.1"


@pytest.fixture
def cluster(make_cluster):
    needs.namespaces()
    return make_cluster("knet")


def test_a_nameless_user_with_no_environment_on_a_read_only_root(cluster):
    folder = shlex.quote(str(cluster.folder))
    prepare(
        cluster[0],
        f"mount --bind {folder} {folder}",
        *(f"mount --rbind {path} {path}" for path in ("/tmp", "/var/tmp", "/dev/shm")),
        *(f"mount -o remount,bind,ro {path}" for path in ("/tmp", "/var/tmp", "/dev/shm", "/")),
    )
    # The user is us by another number, and so may still read the checkout.
    as_nobody = ["unshare", f"--map-user={NO_SUCH_USER}", f"--map-group={NO_SUCH_USER}", "env", "-i"]
    cluster[0].prefix = [*cluster[0].prefix, *as_nobody]
    for command in (["cluster", "info"], ["serve", "--dir", cluster[0].dir]):
        assert "name the key in SHEEPGROUP_KEY_FILE" in one_sentence(cluster.run(*command, status=1))
    cluster[0].prefix += [f"SHEEPGROUP_KEY_FILE={cluster.key_file}", f"SHEEPGROUP_NODE={cluster[0].address}"]
    cluster.start(0).run("cluster", "format", "--copies", 1)
    assert stores_and_reads(cluster)
    large = "x" * (3 << 20)
    cluster.run("object", "put", "large", "-", input=large)
    assert cluster.run("object", "get", "large").stdout == large
    cluster.run("lock", "run", "a", "--", "/bin/true")
    cluster.stop(0)


@pytest.mark.parametrize(("victim", "number", "status"), [(1, signal.SIGTERM, 0), (2, signal.SIGKILL, 1)])
def test_process_1_collects_orphans_and_ends_as_any_daemon_does(cluster, victim, number, status):
    cluster[0].prefix = ["unshare", "--pid", "--fork", "--mount-proc"]
    family = cluster.start(0).format().pids(0)
    subprocess.run(["nsenter", "--pid", f"--target={family[1]}", "sh", "-c", "true & exec true"], check=True)
    wait_until(lambda: cluster.pids(0) == family, "the orphan to be collected")
    os.kill(family[victim], number)
    assert cluster.wait_exit(0) == status
    assert ("was killed by SIGKILL" if status else "It was told to") in cluster[0].log()


def test_a_node_starts_in_1970_and_follows_the_clock_when_it_is_set(cluster):
    libraries = [*glob.glob(f"/usr/lib*/*/{FAKETIME}"), *glob.glob(f"/usr/lib*/{FAKETIME}")]
    needs.require(libraries, "needs libfaketime: apt-get install faketime")
    setting = cluster.folder / "clock"

    def set_clock(to):
        (draft := cluster.folder / "draft").write_text(f"{round(to - time.time()):+}")
        draft.replace(setting)

    def is_dated(about):
        cluster.objects().put("key", b"value")
        return abs(cluster.objects().stat("key").time_ms / 1000 - about) < 3600

    cluster[0].env = {
        "LD_PRELOAD": libraries[0],
        "FAKETIME_TIMESTAMP_FILE": str(setting),
        "FAKETIME_NO_CACHE": "1",
        "FAKETIME_DONT_FAKE_MONOTONIC": "1",
        "NO_FAKE_STAT": "1",
    }
    set_clock(10)
    term = cluster.start(0).format().info().term
    assert is_dated(0)
    lock = cluster.client().acquire("a")
    for date in (time.time(), time.time() + 1e9, time.time()):
        set_clock(date)
        assert is_dated(date)
    assert lock.held
    assert cluster.info().term == term
    assert cluster.stop(0).start(0).objects().get("key") == b"value"


def test_a_node_that_starts_without_its_disk_is_named_and_so_is_the_wait_that_follows(cluster):
    cluster.start(0, 1, 2).format(copies=2).objects().put("key", b"value")
    real = cluster.info(2).reply.node.id
    prepare(cluster.stop(2)[2], f"mount -t tmpfs none {shlex.quote(str(cluster[2].dir))}")
    blank = cluster.start(2).info(2).reply.node.id
    text = wait_until(lambda: troubles(cluster).get("name-taken"), "the trouble")
    assert real in text and blank in text and "mount" in text
    cluster.shutdown()[2].prefix = ()
    cluster.launch(0, 1, 2)
    cluster.wait_info(0, lambda info: info.present == ["n0", "n1", "n2"] and info.missing == ["n2"])
    shown = " ".join(cluster.run("cluster", "info", status=None).stdout.split())
    assert blank in shown and "mounted" in shown
    assert cluster.recover().objects().get("key") == b"value"
