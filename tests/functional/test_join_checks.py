import shutil
import sys

import pytest

from tests.functional.checks import exits_with, files_in

pytestmark = pytest.mark.cluster(store=False)

FROM_THE_FUTURE = """
import sheepgroup.group.messages
sheepgroup.group.messages.PROTOCOLS = (900, 901)
from sheepgroup.cli.main import main
main()
"""


def refused(cluster, number):
    """Starts a node that must be turned away at no cost to itself or the others, and returns what it said."""
    term, files = cluster.info().term, files_in(cluster[number].dir)
    said = exits_with(cluster, number, 3)
    assert files == {} or files_in(cluster[number].dir) == files
    assert cluster.wait_running().info().term == term
    return said


def test_a_node_with_no_protocol_in_common_is_refused(cluster):
    cluster.start(0, 1).format().stop(1).wait_running()
    cluster[1].program = [sys.executable, "-c", FROM_THE_FUTURE]
    said = refused(cluster, 1)
    assert "protocol" in said
    assert "900" in said


def test_a_node_of_another_cluster_is_refused_until_it_is_reset(cluster):
    cluster.start(1).format().stop(1).start(0).format()
    said = refused(cluster, 1)
    assert cluster.info().reply.last.cluster_id[:8] in said
    assert f"sheepgroup node reset --dir {cluster[1].dir}" in said

    cluster.run("node", "reset", "--dir", cluster[1].dir)
    assert cluster.start(1).info(1).members == ["n0", "n1"]


@pytest.mark.cluster(store=True)
def test_two_forced_halves_name_the_fork_and_both_keep_their_data(cluster):
    cluster.start(0, 1).format(copies=2).objects().put("shared", b"before")
    for half in (0, 1):
        cluster.crash().start(half).recover().objects().put("shared", b"half %d" % half)
    cluster.crash().start(0)

    said = exits_with(cluster, 1, 3)
    assert "after epoch 1" in said
    assert cluster.wait_running().info().epoch == 2
    assert cluster.objects().get("shared") == b"half 0"
    assert cluster.stop(0).start(1).objects().get("shared") == b"half 1"


def test_a_node_that_served_another_branch_is_refused(cluster):
    cluster.start(0, 1).format().crash().start(1).recover().stop(1).start(0).recover()
    said = refused(cluster, 1)
    assert "after epoch 1" in said
    assert "node reset" in said


def test_a_clone_is_refused_and_the_original_is_undisturbed(cluster):
    cluster.start(0, 1).format()
    shutil.copytree(cluster[1].dir, cluster[2].dir)
    said = refused(cluster, 2)
    assert cluster[1].address in said
    assert "epoch verify" in said and "node reset" not in said
    assert cluster.info().members == ["n0", "n1"]


def test_a_second_node_with_a_name_in_use_is_refused(cluster):
    cluster.start(0).format()
    cluster[1].name = "n0"
    assert "--name" in refused(cluster, 1)
    cluster[1].name = "n1"
    assert cluster.start(1).info().members == ["n0", "n1"]
