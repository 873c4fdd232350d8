"""The released version 0.1.1 and this one do not mix, and a cluster goes from one to the other whole."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from sheepgroup.rpc.group_pb2 import STORAGE_KIND_UNREPORTED
from sheepgroup.testing import needs
from tests.functional.checks import back_up, exits_with, files_in

RELEASED = "f1c4e45"


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """The environment in which a node runs the released code."""
    needs.program("git")
    command = ["git", "archive", RELEASED, "sheepgroup", "drivers"]
    archive = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True)
    needs.require(archive.returncode == 0, f"needs the commit {RELEASED}: git fetch --unshallow")
    folder = tmp_path_factory.mktemp("released")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return {"PYTHONPATH": f"{folder}{os.pathsep}{folder / 'drivers'}", "PYTHONSAFEPATH": "1"}


def is_refused(cluster, number):
    term = cluster.info().term
    said = exits_with(cluster, number, 3)
    return "(version)" in said and cluster.wait_running().info().term == term


@pytest.mark.cluster(timeout_s=2)
def test_the_later_comer_is_refused_either_way_and_an_upgrade_of_all_keeps_everything(cluster, released):
    for number in range(3):
        cluster[number].env = released
    cluster[2].store = False
    cluster.start(0, 1, 2).format(copies=2).objects().put("kept", b"baa")
    with cluster.client().lock("a") as lock:
        earlier = lock.token

    files = files_in(cluster.stop(2).wait_running()[2].dir)
    cluster[2].env = {}
    assert is_refused(cluster, 2)
    assert files_in(cluster[2].dir) == files  # So it can go back to the old version.

    history = cluster.history()
    for node in (node for epoch in history for node in epoch.members if node.store_address):
        node.storage = STORAGE_KIND_UNREPORTED  # The released version does not send this field.
    cluster.shutdown()
    cluster[0].env = cluster[1].env = {}
    assert cluster.start(0, 1).history()[:-1] == history
    assert cluster.objects(1).get("kept") == b"baa"
    assert cluster.client().acquire("a").token > earlier

    cluster[2].env = released
    assert is_refused(cluster, 2)
    cluster[2].env = {}
    assert cluster.start(2).info().members == ["n0", "n1", "n2"]

    cluster.stop(2)[2].env = released
    assert "format 2" in exits_with(cluster, 2, 1)


@pytest.mark.drivers("knet")
@pytest.mark.cluster(store=False)
def test_an_upgrade_that_was_undone_with_a_backup_can_be_made_again(cluster, released):
    cluster[0].env = released
    back_up(cluster.start(0).format().stop(0), 0)
    cluster[0].env = {}
    cluster.start(0).stop(0).start(0).stop(0)
    shutil.copytree(cluster.folder / "backup-0", cluster[0].dir, dirs_exist_ok=True)  # Leaves the tail file.
    cluster[0].env = released
    cluster.start(0).stop(0).start(0).stop(0)

    cluster[0].env = {}
    assert cluster.start(0).info().status == "running"
    cluster.stop(0)[0].env = released
    assert "format 2" in exits_with(cluster, 0, 1)


@pytest.mark.drivers("knet")
@pytest.mark.cluster(store=False)
def test_a_later_comer_is_refused_either_way_by_a_knet_group_with_zones_and_relays(cluster, released):
    for number, zone in enumerate("aaaabbcd"):
        cluster[number].env, cluster[number].args = released, ["--zone", zone]
    cluster.start(*range(8)).format()
    assert is_refused(cluster, 8)

    cluster.shutdown()
    for number in range(8):
        cluster[number].env = {}
    cluster.start(*range(8)).wait_running()[9].env = released
    assert is_refused(cluster, 9)
