"""A directory that has gone back in time, in part or whole, forks no history and repeats no token."""

import shutil

import pytest

from sheepgroup.errors import WrongState
from tests.functional.checks import back_up, exits_with, restore
from tests.functional.test_examples import NOTICEBOARD

pytestmark = pytest.mark.cluster(store=False, timeout_s=1)


def token(cluster):
    with cluster.client().lock("a") as lock:
        return lock.token


@pytest.mark.drivers("knet")  # Which remembers nothing, so that the node must know by itself.
@pytest.mark.parametrize("attach", [False, True], ids=["witness", "attach"])
def test_a_log_that_has_lost_its_last_bytes_still_waits_for_its_last_members(cluster, attach):
    if attach:
        cluster.attach = [*NOTICEBOARD, "serve"]
    cluster.start(0).format().start(1)
    history, earlier = cluster.history(), token(cluster)
    log = cluster.shutdown()[0].dir / "epochs"
    log.write_bytes(log.read_bytes()[:-100])

    info = cluster.start(0).info()
    assert (info.status, info.missing) == ("waiting", ["n1"])
    assert "had lost its end" in cluster[0].log(latest_run=True)
    assert cluster.start(1).history(0)[:-1] == history
    assert token(cluster) > earlier


@pytest.mark.drivers("local")
def test_a_log_that_is_replaced_by_an_older_copy_stops_the_node_until_it_is_mended(cluster):
    log = cluster.start(0).format()[0].dir / "epochs"
    older = log.read_bytes()
    cluster.start(1).client().set_placement(zone="a later record")
    history = cluster.wait_running().history()
    cluster.shutdown()
    log.write_bytes(older)

    assert "has lost state" in exits_with(cluster, 0, 1)
    assert not cluster.json("epoch", "verify", "--dir", cluster[0].dir, status=1)["ok"]
    mend = ["epoch", "mend", "--dir", cluster[0].dir]
    assert "last ran with n1" in cluster.run(*mend, "--alone", status=1).stderr
    cluster.run(*mend, "--from-dir", cluster[1].dir)
    assert cluster.start(0, 1).history(0)[:-1] == history


def restored_beside_a_node_that_had_left(cluster):
    back_up(cluster.start(0, 1).format(), 0)
    cluster.stop(1).wait_running().start(2).wait_running().crash()
    cluster[0].dir.rename(cluster.folder / "newest")
    shutil.copytree(cluster.folder / "backup-0", cluster[0].dir)
    return cluster.start(0, 1)


@pytest.mark.drivers("local", "zookeeper")
def test_a_backup_and_a_node_that_had_left_wait_for_the_later_history(cluster):
    info = restored_beside_a_node_that_had_left(cluster).info()
    assert (info.status, info.missing) == ("waiting", ["n0", "n2"])
    assert "epoch 3" in info.reason and "backup" in info.reason

    assert cluster.start(2).info().missing == ["n0"]
    shutil.rmtree(cluster.stop(0)[0].dir)
    (cluster.folder / "newest").rename(cluster[0].dir)
    last = cluster.start(0).wait_running().info().reply.last
    assert (last.epoch, last.forced_starts) == (4, 0)


@pytest.mark.drivers("local")
def test_a_forced_start_overrides_what_the_driver_remembers_for_good(cluster):
    told = restored_beside_a_node_that_had_left(cluster).run("cluster", "recover").stdout
    assert "leave out n2" in told and "up to epoch 3" in told and "would be given up" in told
    cluster.recover().crash()
    assert cluster.start(0, 1).info().status == "running"


@pytest.mark.drivers("local")
def test_the_side_that_a_forced_start_left_out_is_not_called_a_backup(cluster):
    restored_beside_a_node_that_had_left(cluster).recover().crash()
    shutil.rmtree(cluster[0].dir)
    (cluster.folder / "newest").rename(cluster[0].dir)
    info = cluster.start(0, 2).info()
    assert "forced" in info.reason and "backup" not in info.reason
    assert cluster.recover().info().members == ["n0", "n2"]


@pytest.mark.drivers("knet")
def test_the_node_with_the_later_history_is_not_told_to_give_it_up(cluster):
    restored_beside_a_node_that_had_left(cluster).wait_running()
    said = exits_with(cluster, 2, 3)
    assert "may hold the newer data" in said
    assert "reset" not in said.replace(str(cluster.folder), "")


@pytest.mark.drivers("local", "knet")
def test_a_cluster_that_is_restored_whole_again_and_again_repeats_no_token(cluster):
    back_up(cluster.start(0).format().stop(0), 0)
    tokens = [token(cluster.start(0))]
    for _ in range(2):
        restore(cluster.stop(0), 0)
        if cluster.start(0).info().status == "waiting":
            cluster.recover()
        tokens.append(token(cluster))
    assert tokens == sorted(set(tokens))


@pytest.mark.drivers("knet")
def test_a_watch_that_resumes_beyond_a_restored_history_is_refused(cluster):
    back_up(cluster.start(0).format().stop(0), 0)
    seen = cluster.start(0).client().set_placement(zone="after the backup").term
    restore(cluster.stop(0), 0)
    with pytest.raises(WrongState, match="restored"), cluster.start(0).client().watch(seen + 1) as events:
        next(iter(events))


def stopped_with_a_log_older_than_its_store(make_cluster, stop):
    cluster = make_cluster("knet", store=True).start(0).format(copies=2)
    older = {name: (cluster[0].dir / name).read_bytes() for name in ("epochs", "epochs.tail")}
    cluster.start(1).objects().put("key", b"new")
    stop(cluster)
    for name, content in older.items():
        (cluster[0].dir / name).write_bytes(content)
    return cluster


@pytest.mark.drivers("knet")
def test_a_log_that_is_older_than_its_store_starts_only_by_force(make_cluster):
    cluster = stopped_with_a_log_older_than_its_store(make_cluster, lambda it: it.shutdown())
    info = cluster.start(0).info()
    assert info.status == "waiting" and "storage node of n0 took part in term 2" in info.reason
    assert cluster.recover().objects().get("key") == b"new"
    assert cluster.stop(0).start(0).info().status == "running"


@pytest.mark.drivers("knet")
def test_a_log_that_is_older_than_its_store_still_joins_a_running_cluster(make_cluster):
    cluster = stopped_with_a_log_older_than_its_store(make_cluster, lambda it: it.stop(0).wait_running())
    assert cluster.start(0).wait_running().objects(0).get("key") == b"new"
