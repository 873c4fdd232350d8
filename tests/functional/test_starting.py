import shutil

import pytest

from sheepgroup.testing.cluster import names, wait_until
from sheepgroup.testing.cluster_host import PATIENCE_S

pytestmark = pytest.mark.cluster(store=False)

NEVER_S = PATIENCE_S * 1.5
"""A timeout that no wait of a test outlasts."""


def test_after_a_power_cut_the_cluster_names_whom_it_waits_for(cluster):
    cluster.start(0, 1, 2).format().crash()
    assert cluster.start(2).info().missing == ["n0", "n1"]

    info = cluster.start(0).json("cluster", "info")
    assert (info["status"], info["epoch"]) == ("waiting", 1)
    assert [(node["name"], node["address"]) for node in info["missing"]] == [("n1", cluster[1].address)]
    assert sorted(node["name"] for node in info["present"]) == ["n0", "n2"]
    shown = cluster.run("cluster", "info").stdout
    assert cluster[1].address in shown
    assert "recover" in shown

    info = cluster.start(1).info()
    assert (info.status, info.epoch, info.term) == ("running", 1, 2)


@pytest.mark.cluster(timeout_s=NEVER_S)
def test_many_nodes_that_come_at_once_all_join_in_few_epochs(cluster):
    newcomers = range(1, 8)
    # The founder sleeps until all are up, since processes take longer to start than epochs to agree.
    cluster.start(0).format().freeze(0).launch(*newcomers)
    for number in newcomers:
        wait_until(lambda number=number: cluster.info(number))
    assert cluster.thaw(0).wait_running().info().epoch <= 4


@pytest.mark.cluster(timeout_s=NEVER_S)
def test_a_quick_restart_does_not_wait_for_its_own_leftovers(cluster):
    cluster.start(0, 1, 2).format()
    assert cluster.kill(0).start(0).info().members == ["n0", "n1", "n2"]
    assert cluster.crash().start(0, 1, 2).info().status == "running"


def test_a_node_that_was_long_away_catches_up_and_disturbs_nobody(cluster):
    cluster.start(0, 1, 2).format().stop(2).wait_running()
    for weight in range(100):
        last = cluster.client().set_placement(zone=f"zone {weight}")
    history = cluster.start(2).history(2)
    assert history == cluster.history(0)
    assert [(change.name, change.kind) for record in history[last.term :] for change in record.changes] in (
        [("n2", "joined")],
        [("n2", "rejoined")],
    )


def test_a_wiped_directory_does_not_pass_for_the_node_that_had_its_port(cluster):
    cluster.start(0, 1).format().crash()
    shutil.rmtree(cluster[1].dir)
    info = cluster.start(0, 1).info(0)
    assert (info.status, info.present, info.missing) == ("waiting", ["n0", "n1"], ["n1"])
    assert info.reply.missing[0].node.id != cluster.info(1).reply.node.id
    assert "directory" in info.reply.missing[0].why
    assert cluster.run("cluster", "format", node=1, status=1).stderr


def test_identity_follows_the_directory_and_not_the_address(cluster):
    before = cluster.start(0, 1).format().crash().start(0, 1).info().reply.last
    cluster.crash()
    cluster[0].port, cluster[1].port = cluster[1].port, cluster.ports.reserve()
    after = cluster.start(0, 1).info().reply.last
    assert after.epoch == before.epoch
    assert [node.id for node in after.members] == [node.id for node in before.members]
    assert {node.name: node.address for node in after.members} == {
        "n0": cluster[0].address,
        "n1": cluster[1].address,
    }


def test_a_stranger_that_starts_first_does_not_keep_the_real_cluster_down(cluster):
    cluster.start(2, 3).format().crash().start(0, 1).format().crash()
    cluster.start(2).launch(0)
    assert cluster.wait_info(0, lambda info: info.strangers == ["n2"]).missing == ["n1"]

    assert cluster.launch(1).wait_exit(2) == 3
    info = cluster.wait_running().info()
    assert (info.epoch, info.term, info.members) == (1, 2, ["n0", "n1"])


@pytest.mark.cluster(store=True)
def test_a_node_that_loses_its_disk_leaves_and_says_why(cluster):
    cluster.start(0, 1, 2).format()
    cluster[2].dir.rename(cluster.folder / "unplugged")
    left = cluster.wait_running(0, 1).info().reply.last
    assert [change.name for change in left.changes] == ["n2"]
    assert "No such file or directory" in left.cause
    assert cluster.wait_exit(2) == 1


@pytest.mark.cluster(store=True)
def test_processes_that_outlive_many_epochs_use_no_stale_address_or_placement(cluster):
    client = cluster.start(0, 1, 2).format(copies=2).client(0)
    stored = {}
    for step in range(12):
        if step % 6 == 0:
            cluster.stop(2)
            cluster[2].port = cluster.ports.reserve()
            cluster.start(2)
        client.set_placement(node=f"n{step % 3}", weight=1 + step * 7 % 5, zone=f"zone {step}")
        for key in (f"key {step}", f"key {step // 2}"):
            stored[key] = f"{key} at step {step}".encode()
            cluster.objects(0).put(key, stored[key])
        assert {key: cluster.objects(step % 3).get(key) for key in stored} == stored


@pytest.mark.cluster(timeout_s=1)
def test_a_paused_node_is_dropped_finds_out_and_rejoins(cluster):
    cluster.start(0, 1, 2).format().freeze(2).wait_running()
    assert ("n2", "silent") in [(c.name, c.kind) for record in cluster.history() for c in record.changes]
    cluster.thaw(2).wait_running().wait_log(2, "paused")


@pytest.mark.drivers("local")
def test_a_forced_start_shows_first_what_it_would_give_up(cluster):
    cluster.start(0, 1, 2).format().crash().start(0, 1)
    assert "n2" in cluster.run("cluster", "recover", status=None).stdout
    assert cluster.settle().info().status == "waiting"

    cluster.run("cluster", "recover", "--force")
    last = cluster.wait_running().info().reply.last
    assert (last.epoch, last.forced_starts, names(last.members)) == (2, 1, ["n0", "n1"])
    assert [(change.name, change.kind) for change in last.changes if change.name == "n2"] == [
        ("n2", "left-out")
    ]


@pytest.mark.drivers("local")
def test_a_blank_node_that_has_met_a_cluster_refuses_to_format(cluster):
    cluster.start(0, 1).format().crash().start(0, 2).stop(0).settle()
    cluster.run("cluster", "format", status=1)
    assert cluster.info().status == "waiting"
