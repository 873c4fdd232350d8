"""What Sheepgroup writes is closed to other users, whatever the umask."""

import os
import subprocess

import pytest

from sheepgroup.testing.cluster import wait_until
from tests.functional.store.disks import put_all, read_all, sample


@pytest.fixture(autouse=True)
def open_umask():
    before = os.umask(0)
    yield
    os.umask(before)


def open_paths(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.lstat().st_mode & 0o077)


def test_a_node_writes_nothing_that_others_can_read_into_an_open_directory(make_cluster, tmp_path):
    cluster = make_cluster()
    cluster[0].dir.mkdir(0o755)
    put_all(cluster.start(0).format().objects(), sample("old", small=1, large=1))
    cluster.run("key", "export", tmp_path / "certificate", "--role", "reader")
    cluster.run("object", "get", "old/small 0", tmp_path / "fetched")
    cluster.kill(0)
    assert not open_paths(cluster[0].dir) + open_paths(cluster.folder / "ring")
    assert not open_paths(tmp_path / "certificate")
    assert (tmp_path / "fetched").stat().st_mode & 0o777 == 0o666


def test_a_start_closes_what_was_left_open_and_nothing_of_anyone_elses(make_cluster, tmp_path):
    cluster = make_cluster()
    home = cluster[0].dir
    cluster.start(0).stop(0).run("node", "reset", "--dir", home)
    objects = put_all(cluster.start(0).format().objects(), sample("old", small=1, large=1))
    cluster.kill(0)
    (home / "notes").touch()
    (tmp_path / "elsewhere").touch()
    (home / "store" / "link").symlink_to(tmp_path / "elsewhere")
    subprocess.run(["chmod", "-R", "go+rX", home], check=True)

    assert read_all(cluster.start(0).objects()) == objects
    cluster.stop(0)
    # An anchor is empty, and must keep its ctime.
    assert [path for path in open_paths(home) if "/anchor-" not in path] == ["notes", "store/link"]
    assert (tmp_path / "elsewhere").stat().st_mode & 0o777 == 0o666
    assert "copied" not in cluster.start(0)[0].log(latest_run=True)


def test_a_directory_that_is_no_nodes_keeps_its_modes(make_cluster):
    cluster = make_cluster()
    (cluster[0].dir / "store").mkdir(parents=True)
    assert cluster.launch(0).wait_exit(0) == 1
    assert open_paths(cluster[0].dir) == ["store"]


def test_dev_closes_its_folders_and_logs(make_cluster, tmp_path):
    cluster, home = make_cluster(), tmp_path / "dev"
    (home / "logs").mkdir(parents=True)
    (home / "logs" / "n1.log").touch()
    dev = cluster.spawn("dev", "--nodes", 1, "--dir", home, "--listen", cluster[0].address)
    wait_until(lambda: cluster.info(0).status == "running", "the cluster to run")
    dev.terminate()
    dev.communicate()
    assert not open_paths(home)
