import json
import shutil

import pytest

from sheepgroup.disk import directory
from sheepgroup.group.log import LogWrite
from tests.functional.cli.histories import Story, forked


@pytest.fixture
def story(tmp_path):
    """Epoch 5 has n0 and n1, and was restarted; n2 left at epoch 2, came back, and left again at 5."""
    story = Story(tmp_path, ["n0", "n1", "n2"]).leave("n2", how="silent").join("n2").join("n3")
    return story.leave("n2", "n3").restart()


def numbers(epochs):
    return [epoch["epoch"] for epoch in epochs]


def missing(verdict):
    return [node["name"] for node in verdict["missing"]]


def contents(folder):
    return {
        path: (path.stat().st_mtime_ns, path.read_bytes()) for path in folder.rglob("*") if path.is_file()
    }


def test_a_node_and_its_directory_tell_the_same_history(idle):
    idle.start(0, 1).format().kill(1).wait_running().crash().start(0).wait_running()
    folder, before = idle[0].dir, contents(idle[0].dir)
    epochs = idle.json("epoch", "list")
    assert [[member["name"] for member in epoch["members"]] for epoch in epochs] == [["n0", "n1"], ["n0"]]
    assert [(change["name"], change["kind"]) for change in epochs[1]["changes"]] == [("n1", "gone")]
    assert [restart["start"] for restart in epochs[1]["restarts"]] == ["gathered"]
    assert idle.json("epoch", "list", "--dir", folder) == epochs
    assert idle.json("epoch", "show", 2) == idle.json("epoch", "show", 2, "--dir", folder) == epochs[1]
    assert idle.json("epoch", "verify")["ok"]
    assert "the last is 2" in idle.run("epoch", "show", 3, status=1).stderr
    assert "process gone" in idle.run("epoch", "report", "-").stdout
    assert contents(folder) == before


def test_list_filters_by_member_and_by_time(idle, story):
    folders = story.write()

    def listed(*args):
        return numbers(idle.json("epoch", "list", *args, "--dir", folders["n2"], folders["n0"]))

    assert listed("--member", "n3") == [4, 5]
    assert listed("--since", "2027-01-02T09:10Z", "--until", "2027-01-02T10:20+01:00") == [2, 3]
    assert listed("--since", "2027-01-02T09:50") == [5]
    assert listed("--member", "n2", "--last", 2) == [3, 5]


def test_a_terminal_gets_the_latest_epochs_and_a_pipe_all(idle, story, on_terminal):
    for _ in range(200):
        story.leave("n1").restart().join("n1")
    folder = story.write()["n0"]
    hint, _, *rows = on_terminal(idle, "epoch", "list", "--dir", folder, env={"COLUMNS": "200"}).splitlines()
    assert "--all" in hint and [int(row.split()[0]) for row in rows] == list(range(386, 406))
    piped = idle.run("epoch", "list", "--dir", folder).stdout
    assert len(piped.splitlines()) == 1 + 405
    assert idle.run("epoch", "list", "--last", 405, "--dir", folder).stdout == piped


def test_diff_names_the_changes_and_the_share_of_data_that_moves(idle, story):
    folder = story.write()["n0"]
    grown = idle.json("epoch", "diff", 3, 4, "--dir", folder)
    assert ([node["name"] for node in grown["joined"]], grown["left"]) == (["n3"], [])
    assert grown["moved_share"] == pytest.approx(1 / 4, abs=0.1)
    assert "- n2 at" in idle.run("epoch", "diff", 1, 2, "--dir", folder).stdout
    assert "No data moves" in idle.run("epoch", "diff", 1, 3, "--dir", folder).stdout


def test_watch_gives_each_epoch_once_and_resumes_with_no_gap(idle):
    idle.start(0, 1).format().stop(1).wait_running()
    live = idle.spawn("epoch", "watch", "--json")
    offline = idle.spawn("epoch", "watch", "--json", "--dir", idle[0].dir)

    def read(watcher, count):
        return numbers(json.loads(watcher.stdout.readline()) for _ in range(count))

    assert read(live, 1) == read(offline, 1) == [2]
    idle.start(1)
    assert read(live, 1) == [3]
    idle.crash()
    assert live.wait() == 1 and "--from 4" in live.stderr.read()

    idle.start(0, 1).wait_running().stop(1).wait_running().start(1)
    resumed = idle.spawn("epoch", "watch", "--json", "--from", 4)
    assert read(resumed, 2) == [4, 5] and read(offline, 3) == [3, 4, 5]
    idle.shutdown()
    assert resumed.wait() == 0 and resumed.stdout.read() == ""


def test_verify_says_which_is_newest_and_who_must_come_back(idle, story):
    folders = story.write()
    verdict = idle.json("epoch", "verify", "--dir", folders["n2"], "--dir", folders["n0"])
    assert verdict["ok"] and missing(verdict) == ["n1"]
    assert [(row["name"], row["state"]) for row in verdict["directories"]] == [
        ("n2", "behind"),
        ("n0", "newest"),
    ]
    assert missing(idle.json("epoch", "verify", "--dir", folders["n2"])) == ["n0", "n1", "n3"]
    assert "would start" in idle.run("epoch", "verify", "--dir", *folders.values()).stdout


def test_verify_drops_a_record_that_never_became_active_and_knows_a_backup_from_it(idle, story):
    folders = story.write()
    backup = shutil.copytree(folders["n1"], story.folder / "backup")
    proposal = story.join("n2").entries[-1]
    with directory.open_node(folders["n0"], None) as (_, log):
        log.store(LogWrite(7, [proposal], 6, 0))
    verdict = idle.json("epoch", "verify", "--dir", folders["n0"], folders["n1"])
    assert (verdict["ok"], verdict["epoch"], missing(verdict)) == (True, 5, [])

    story.write()
    verdict = idle.json("epoch", "verify", "--dir", folders["n0"], backup, folders["n2"])
    assert missing(verdict) == ["n1"] and "backup" in " ".join(verdict["findings"])


def test_verify_names_a_fork_and_a_stranger(idle, tmp_path):
    folders = [*forked(tmp_path / "ours").values(), Story(tmp_path / "theirs", ["x"]).write()["x"]]
    verdict = idle.json("epoch", "verify", "--dir", *folders, status=1)
    assert not verdict["ok"]
    assert [row["state"] for row in verdict["directories"]] == ["forked", "forked", "newest", "foreign"]
    fork, stranger = verdict["problems"]
    assert "fork after epoch 5" in fork and "forced by root@admin" in fork
    assert "different clusters" in stranger


def test_damage_is_found_and_mended_and_the_damaged_log_is_kept(idle, story):
    folders = story.write()
    log = folders["n1"] / directory.LOG_FILE
    damaged = bytearray(log.read_bytes())
    damaged[200] ^= 1
    log.write_bytes(damaged)
    verdict = idle.json("epoch", "verify", "--dir", *folders.values(), status=1)
    assert str(log) in verdict["problems"][0] and missing(verdict) == ["n1"]
    assert "mend" in idle.run("epoch", "list", "--dir", folders["n1"], status=1).stderr

    idle.run("epoch", "mend", "--dir", folders["n1"], "--from-dir", folders["n2"], status=1)
    assert log.read_bytes() == damaged
    idle.run("epoch", "mend", "--dir", folders["n1"], "--from-dir", folders["n0"])
    assert missing(idle.json("epoch", "verify", "--dir", *folders.values())) == []
    assert [kept.read_bytes() for kept in folders["n1"].glob("aside-*/epochs")] == [damaged]


def test_a_log_with_no_readable_end_is_mended_from_a_stopped_node_only_by_force(idle, story):
    folders = story.write()
    (folders["n1"] / directory.LOG_FILE).unlink()
    mend = ["epoch", "mend", "--dir", folders["n1"], "--from-dir", folders["n0"]]
    assert "--force" in idle.run(*mend, status=1).stderr
    idle.run(*mend, "--force")
    assert missing(idle.json("epoch", "verify", "--dir", *folders.values())) == []


def test_what_is_not_a_node_directory_is_named_and_left_alone(idle, tmp_path):
    assert "No such file" in idle.run("epoch", "verify", "--dir", tmp_path / "nowhere", status=1).stderr
    assert "not a Sheepgroup node" in idle.run("epoch", "list", "--dir", tmp_path, status=1).stderr
    assert not list(tmp_path.iterdir())
