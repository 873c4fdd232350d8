import re
import shutil

import pytest

from sheepgroup.errors import WrongState
from sheepgroup.testing.cluster import wait_until

HOSTILE = "[bold red]a\x1b[2J\n\x9b\u202eb"


def names(nodes):
    return [node["name"] for node in nodes]


def test_each_status_leads_with_a_verdict_and_the_next_step(idle):
    idle.start(0, 1)
    verdict, step, *_ = idle.run("cluster", "info").stdout.splitlines()
    assert verdict.startswith("UNFORMATTED: ") and "`sheepgroup cluster format`" in step

    assert "epoch 1 has n0, n1, and keeps 2 copies" in idle.run("cluster", "format", "--copies", 2).stdout
    assert idle.run("cluster", "info").stdout.startswith("RUNNING: Health is ok. ")
    assert names(idle.json("cluster", "shutdown")["stopped"]) == ["n0", "n1"]
    assert (idle.wait_exit(0), idle.wait_exit(1)) == (0, 0)

    verdict, step, *_ = idle.start(0).run("cluster", "info").stdout.splitlines()
    assert verdict.startswith("WAITING: ") and step.startswith("Next: Start n1") and idle[1].address in step
    info = idle.json("cluster", "info")
    assert (info["status"], info["epoch"]) == ("waiting", 1)
    assert [names(info[key]) for key in ("members", "present", "missing")] == [["n0", "n1"], ["n0"], ["n1"]]
    assert info["missing"][0]["address"] == idle[1].address
    assert "n1" in idle.run("cluster", "wait", "--timeout", 0.2, status=1).stderr
    assert [node["state"] for node in idle.json("node", "list")] == ["waiting", "missing"]


def test_recover_changes_nothing_until_it_is_forced(idle):
    idle.start(0, 1).format().crash().start(0)
    told = idle.run("cluster", "recover").stdout
    assert "Nothing was changed" in told and "leave out n1" in told and "--force" in told
    assert idle.info().status == "waiting"
    forced = idle.json("cluster", "recover", "--force")
    assert (forced["epoch"], names(forced["kept"]), names(forced["left_out"])) == (2, ["n0"], ["n1"])
    idle.run("cluster", "recover", "--force", status=1)


def test_recover_warns_when_the_missing_nodes_are_running(idle):
    idle.start(0, 1).format().stop(0).wait_running()
    assert "n0 (epoch 2: said goodbye)" in idle.run("cluster", "info").stdout
    idle[0].spec = f"local:{idle.folder / 'another-ring'}"
    idle.launch(0).wait_status("waiting", 0)
    told = idle.run("cluster", "recover", node=0).stdout
    assert "running now on n1" in told and "--force" not in told
    assert names(idle.json("cluster", "recover", node=0)["running"]) == ["n1"]
    with pytest.raises(WrongState, match="running now on n1"):
        idle.client(0).recover(force=True)
    assert idle.info(0).status == "waiting"


def test_wait_outlasts_a_missing_key_and_a_node_that_is_not_up(idle):
    late_key = idle.folder / "late.key"
    waiter = idle.spawn("cluster", "wait", env={"SHEEPGROUP_KEY_FILE": str(late_key)})
    assert "No node listens" in idle.run("cluster", "wait", "--timeout", 0.3, status=1).stderr
    no_key = {"SHEEPGROUP_KEY_FILE": str(late_key), "SHEEPGROUP_CERT_DIR": ""}
    assert "is empty" in idle.run("cluster", "wait", "--timeout", 9999, env=no_key, status=None).stderr
    late_key.hardlink_to(idle.key_file)
    idle.start(0).format()
    assert waiter.wait() == 0 and "running" in waiter.stdout.read()


@pytest.mark.cluster(timeout_s=30)
def test_node_list_shows_what_each_node_says_and_does_not_wait_for_a_frozen_one(make_cluster):
    cluster = make_cluster("local").start(0, 1).format()
    changed = cluster.json("node", "set", "n1", "--zone", "rack 2", "--weight", 2.5)
    assert (changed["epoch"], changed["node"]["zone"]) == (2, "rack 2")
    assert "n0, n1" in cluster.run("node", "set", "n7", "--weight", 1, status=1).stderr
    wait_until(lambda: cluster.info(1).reply.storage.free_bytes)
    n0, n1 = cluster.json("node", "list")
    assert (n1["name"], n1["state"], n1["zone"], n1["weight"]) == ("n1", "running", "rack 2", 2.5)
    assert n1["version"] == n0["version"] != "" and n1["free_bytes"] > 0

    _, first, second = cluster.freeze(1).run("node", "list").stdout.splitlines()
    assert first.split()[:2] == ["n0", "running"] and second.split()[:2] == ["n1", "unreachable"]


def test_node_links_shows_each_peer(make_cluster, running):
    cluster = make_cluster("knet", store=False).start(0, 1).format()
    [link] = cluster.json("node", "links")
    assert (link["peer"], link["link"], link["up"]) == ("n1", 0, True) and link["mtu"] >= 576
    assert cluster.run("node", "links").stdout.splitlines()[1].split()[:4] == [
        "n1",
        "0",
        link["address"],
        "active",
    ]
    assert running.json("node", "links") == []


def test_reset_spares_a_live_node_and_can_be_undone(idle):
    folder, before = idle.start(0).format()[0].dir, idle.info().reply.node.id
    assert "in use" in idle.run("node", "reset", "--dir", folder, status=1).stderr
    aside = folder / idle.stop(0).json("node", "reset", "--dir", folder)["kept_in"]
    assert list(folder.iterdir()) == [aside]
    assert "blank already" in idle.run("node", "reset", "--dir", folder).stdout
    for path in aside.iterdir():
        shutil.move(path, folder)
    assert idle.start(0).wait_running().info().reply.node.id == before


def test_no_output_passes_on_control_characters_or_obeys_markup(idle, on_terminal):
    idle[0].name, idle[0].args = HOSTILE, ["--zone", HOSTILE]
    idle.start(0).format()
    with idle.client().lock(HOSTILE, process=HOSTILE):
        for command in ("cluster info", "node list", "epoch list", "epoch show 1", "lock list"):
            for output in (
                idle.run(*command.split()).stdout,
                on_terminal(idle, *command.split(), env={"NO_COLOR": "1", "COLUMNS": "400"}),
            ):
                assert r"[bold red]a\x1b[2J\n\x9b\u202eb" in output
                assert output.replace("\n", "").isprintable()
        assert idle.json("lock", "list")[0]["name"] == HOSTILE
    assert idle.run("node", "set", HOSTILE + "?", "--weight", 0, status=1).stderr.strip().isprintable()


def test_a_terminal_gets_colour_and_lines_that_fit(running, on_terminal):
    for command in ("cluster info", "node list", "epoch list"):
        shown = on_terminal(running, *command.split())
        plain = re.sub(r"\x1b\[[0-9;]*m", "", shown)
        assert plain != shown
        assert all(len(line) <= 80 for line in plain.splitlines() if "local:" not in line)
