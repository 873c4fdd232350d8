"""What a node does with a directory that is not as it left it."""

import pytest

from tests.functional.checks import back_up, exits_with, files_in, restore

pytestmark = [pytest.mark.drivers("local"), pytest.mark.cluster(store=False)]


def flip(path, offset):
    content = bytearray(path.read_bytes())
    content[offset] ^= 0x10
    path.write_bytes(content)


@pytest.mark.parametrize("tear", [lambda log: log[:-3], lambda log: log + bytes(100)], ids=["cut", "zeros"])
def test_a_torn_last_write_does_no_harm(cluster, tear):
    history = cluster.start(0, 1).format().history()
    log = cluster.crash()[1].dir / "epochs"
    log.write_bytes(tear(log.read_bytes()))
    assert cluster.start(0, 1).history(1)[:-1] == history
    assert cluster.json("epoch", "verify", "--dir", cluster[1].dir, status=None)["ok"]


@pytest.mark.drivers("knet")  # Another driver would remember that the record was active after all.
def test_a_record_that_was_torn_before_it_was_acknowledged_is_forgotten(cluster):
    cluster.start(0).format().crash()
    log, tail = cluster[0].dir / "epochs", cluster[0].dir / "epochs.tail"
    before, tail_before = log.read_bytes(), tail.read_bytes()
    cluster.start(0, 1).crash()
    log.write_bytes(before + log.read_bytes()[len(before) :][:60])
    tail.write_bytes(tail_before)
    info = cluster.start(0).info()
    assert (info.status, info.epoch, info.term) == ("running", 1, 2)


@pytest.mark.parametrize(
    ("name", "harm", "word"),
    [
        ("epochs", lambda path: flip(path, 90), "damaged"),
        ("epochs", lambda path: flip(path, 32), "damaged"),
        ("epochs", lambda path: path.write_bytes(b""), "damaged"),
        ("epochs", lambda path: path.unlink(), "gone"),
        ("identity", lambda path: flip(path, 25), "damaged"),
        ("identity", lambda path: path.unlink(), "gone"),
    ],
    ids=["record", "frame-header", "empty-log", "no-log", "identity", "no-identity"],
)
def test_other_damage_is_reported_and_left_as_it_is(cluster, name, harm, word):
    node = cluster.start(0).format().crash()[0]
    harm(node.dir / name)
    files = files_in(node.dir)
    said = exits_with(cluster, 0, 1)
    assert word in said
    assert str(node.dir) in said
    assert files_in(node.dir) == files


def test_a_damaged_log_is_mended_from_a_healthy_node(cluster):
    cluster.start(0, 1).format().crash()
    flip(cluster[1].dir / "epochs", 90)
    assert "epoch mend" in exits_with(cluster, 1, 1)
    cluster.start(0).run("epoch", "mend", "--dir", cluster[1].dir)
    info = cluster.start(1).info()
    assert (info.status, info.epoch) == ("running", 1)


@pytest.mark.cluster(store=True, timeout_s=1)
@pytest.mark.parametrize(
    ("harm", "flags"),
    [(lambda log: flip(log, 90), []), (lambda log: log.unlink(), ["--force"])],
    ids=["record", "no-log"],
)
def test_a_node_with_no_other_rebuilds_its_log_and_keeps_its_objects(cluster, harm, flags):
    before = cluster.start(0).format().objects().put("kept", b"baa")
    cluster.client().set_placement(zone="a later record")
    with cluster.client().lock("a") as lock:
        token = lock.token
    harm(cluster.stop(0)[0].dir / "epochs")
    assert "--alone" in exits_with(cluster, 0, 1)
    cluster.run("epoch", "mend", "--dir", cluster[0].dir, "--alone", *flags)

    store = cluster.start(0).wait_running().objects()
    assert store.get("kept") == b"baa"
    assert store.put("kept", b"baa again").version > before.version
    assert cluster.client().acquire("a").token > token


def test_a_node_that_holds_the_history_from_before_a_rebuild_is_refused(cluster):
    cluster.start(0).format().start(1).client().set_placement(zone="a later record")
    log = cluster.wait_running().crash()[0].dir / "epochs"
    flip(log, log.read_bytes().index(b"n1"))
    mend = ["epoch", "mend", "--dir", cluster[0].dir, "--alone"]
    assert "last ran with n1" in cluster.run(*mend, status=1).stderr
    cluster.run(*mend, "--force")
    assert cluster.start(0).info().members == ["n0"]
    assert "part" in exits_with(cluster, 1, 3)


def test_a_restored_backup_does_not_count_as_gathered(cluster):
    back_up(cluster.start(0, 1).format(), 1)
    cluster.client().set_placement(zone="after the backup")
    restore(cluster.wait_running().crash(), 1)

    info = cluster.start(0, 1).info(0)
    assert (info.status, info.epoch, info.missing) == ("waiting", 2, ["n1"])
    assert "lost" in info.reply.missing[0].why
    assert cluster.recover().history(1) == cluster.history(0)


@pytest.mark.cluster(store=True)
def test_a_restored_backup_that_joins_serves_no_old_value(cluster):
    keys = [f"key {number}" for number in range(20)]
    client = cluster.start(0, 1, 2).format(copies=2).objects(0)
    for key in keys:
        client.put(key, b"old")
    back_up(cluster.stop(2), 2)
    cluster.start(2)
    for key in keys:
        client.put(key, b"new")
    restore(cluster.stop(2), 2)
    assert set(map(cluster.start(2).objects(2).get, keys)) == {b"new"}
