"""Health, can-stop and removal work from the public reports alone, and so for anyone's storage node."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from sheepgroup.errors import TimedOut, WrongState
from sheepgroup.rpc import group_pb2 as pb
from sheepgroup.rpc.admin_pb2 import HEALTH_OK, Retirement
from sheepgroup.testing.cluster import wait_until
from tests.functional.test_examples import NOTICEBOARD, boards

pytestmark = pytest.mark.drivers("local")


def troubles(cluster, node=0):
    return [(each.code, each.node) for each in cluster.client(node).health().troubles]


@pytest.mark.drivers("local", "knet", "zookeeper")
@pytest.mark.cluster(attach=[*NOTICEBOARD, "serve"])
def test_the_noticeboard_has_health_and_can_remove_its_own_node(cluster):
    cluster.start(0, 1).format(copies=2).run("post", "lunch", "at noon", program=NOTICEBOARD)
    cluster.start(2).run("cluster", "wait", "--recovered")
    assert boards(cluster) == [{"lunch": "at noon"}] * 3
    assert cluster.run("cluster", "health").stdout.startswith("OK: ")
    assert cluster.client().can_stop("n1").can_stop

    shown = cluster.json("node", "remove", "n0", node=0)
    assert (shown["removed"], shown["lost_shards"], cluster.wait_exit(0)) == (True, 0, 0)
    assert cluster.wait_running().client(1).wait_recovered().health == HEALTH_OK
    with pytest.raises(WrongState, match="Add a node first"):
        cluster.client(1).retire_node("n2")

    cluster.stop(2).wait_running()
    with pytest.raises(TimedOut, match="Bring n2 back"):
        cluster.client(1).wait_recovered(0)
    shown = cluster.json("cluster", "health", status=1)
    assert shown["health"] == "degraded" and shown["troubles"][0]["node"] == "n2"


class Storage:
    """Storage nodes that say what the test tells them to."""

    def __init__(self, cluster, stack):
        self.cluster, self.stack, self.nodes = cluster, stack, {}

    def start(self, *numbers, reports_data=True, **options):
        self.cluster.launch(*numbers)
        for number in numbers:
            wait_until(lambda: self.cluster.info(number))  # noqa: B023
            client = self.stack.enter_context(self.cluster.new_client(number))
            self.nodes[number] = self.stack.enter_context(client.attach(reports_data=reports_data, **options))
        return self.cluster.settle()

    def say(self, state, *numbers, **fields):
        last = self.cluster.wait_running().info().reply.last
        when = {"forced_starts": last.forced_starts, "term": last.term}
        for number in numbers or self.cluster.up:
            self.nodes[number].report_data(pb.DataReport(**when, state=state, redundant=True, **fields))


@pytest.fixture
def storage(make_cluster):
    with ExitStack() as stack:
        yield Storage(make_cluster("local", args=["--attach"]), stack)


def test_a_drain_outlives_its_command_and_a_power_cut_and_waits_for_every_report(storage):
    cluster = storage.start(0, 1, 2).format(copies=2)
    storage.say(pb.DATA_STATE_RECOVERED)
    command = cluster.spawn("node", "remove", "n2")
    cluster.wait_info(0, lambda info: info.reply.last.draining)
    command.terminate()
    assert command.wait(60) != 0

    cluster.crash()[2].args = ["--weight", 2]
    storage.start(0, 1, 2).wait_running()
    listed = {node["name"]: (node["weight"], node["draining"]) for node in cluster.json("node", "list")}
    assert listed == {"n0": (1, False), "n1": (1, False), "n2": (0, True)}
    storage.say(pb.DATA_STATE_RECOVERING, 0)
    storage.say(pb.DATA_STATE_RECOVERED, 1, 2)
    wait_until(lambda: troubles(cluster) == [("recovering", ""), ("draining", "n2")])

    with cluster.client(1).retire_node("n2") as steps:
        assert next(steps).stage == Retirement.STAGE_DRAINING
        storage.say(pb.DATA_STATE_RECOVERED, 0)
        *_, last = steps
    assert last.HasField("lost_shards") and last.reason.startswith("Nothing is lost")
    assert last.stage == Retirement.STAGE_REMOVED and not last.epoch.draining and cluster.wait_exit(2) == 0
    assert not storage.start(2).wait_running().info().reply.last.draining, "it comes back as an empty node"


def test_a_weight_cancels_a_drain_and_two_drains_cannot_take_the_last_zone(storage):
    cluster = storage.start(0, 1).format(copies=1)
    storage.say(pb.DATA_STATE_RECOVERED)

    def begin(number):
        try:
            return cluster.client(number).retire_node(f"n{number}")
        except WrongState as refusal:
            assert "Add a node first" in str(refusal)
            return None

    with ThreadPoolExecutor() as threads:
        [steps] = filter(None, threads.map(begin, (0, 1)))
    epoch = cluster.client().set_placement(next(steps).node.name, weight=3)
    assert not epoch.draining and sorted(node.weight for node in epoch.members) == [1, 3]
    with pytest.raises(WrongState, match="cancelled"):
        list(steps)


def test_good_news_is_confirmed_with_every_member(make_cluster):
    cluster = make_cluster("local", store=False).start(0, 1, 2).format()
    assert cluster.client().can_stop("n1").can_stop
    cluster.freeze(2)
    assert not cluster.client().can_stop("n1").can_stop
    cluster.thaw(2)


def test_a_trouble_is_shown_on_every_member_and_logged_as_it_begins_and_ends(storage):
    cluster = storage.start(0, 1).format(copies=2)
    storage.say(pb.DATA_STATE_RECOVERED, 0)
    cluster.wait_info(1, lambda info: [each.node for each in info.reply.health.troubles] == ["n1"])
    storage.say(pb.DATA_STATE_RECOVERED, 1, space=pb.SPACE_FULL)
    cluster.wait_log(0, "Trouble disk-full: The disk of n1 is full")
    info = cluster.json("cluster", "info")
    assert (info["status"], info["health"]) == ("running", "unavailable")
    assert [(each["code"], each["node"]) for each in info["troubles"]] == [("disk-full", "n1")]
    assert cluster.client().can_stop("n1").can_stop and not cluster.client().can_stop("n0").can_stop
    storage.say(pb.DATA_STATE_RECOVERED, 1)
    cluster.wait_log(0, "The trouble disk-full of n1 has ended")


def test_a_storage_node_that_makes_no_reports_is_never_taken_for_recovered(storage):
    cluster = storage.start(0, 1, reports_data=False).format(copies=1)
    assert troubles(cluster)[0][0] == "storage-unreported" and not cluster.client().can_stop("n1").can_stop
    assert "makes no reports" in cluster.run("cluster", "wait", "--recovered", status=1).stderr
    with pytest.raises(WrongState, match="needs force"):
        cluster.client().remove_node("n1")
    shown = json.loads(cluster.run("node", "remove", "n1", "--json", status=1).stdout)
    assert (shown["removed"], shown["lost_shards"]) == (False, None)
    assert list(cluster.client().retire_node("n1", force=True))[-1].stage == Retirement.STAGE_REMOVED
    assert cluster.wait_exit(1) == 0


def test_the_dry_run_of_a_forced_start_asks_the_storage_node(storage):
    def forecast(request):
        kept = ", ".join(node.name for node in request.kept)
        return pb.Forecast(outcome=pb.Forecast.OUTCOME_SOME_UNAVAILABLE, reason=f"{kept} lacks half.")

    cluster = storage.start(0, 1).format(copies=1).crash()
    told = storage.start(0, forecast=forecast).run("cluster", "recover").stdout
    assert "Data: Some data would be unavailable. n0 lacks half." in told
    cluster.crash()
    assert storage.start(0).client().recover().forecast.outcome == pb.Forecast.OUTCOME_UNKNOWN


def test_a_draining_node_has_no_weight_in_its_own_list_or_in_a_forecast(storage):
    def forecast(request):
        return pb.Forecast(reason=f"Weights: {[node.weight for node in request.kept]}.")

    cluster = storage.start(0, 1).format(copies=1)
    storage.say(pb.DATA_STATE_RECOVERED)
    with cluster.client(0).retire_node("n1") as steps:
        assert next(steps).reason.startswith("It waits for the report"), "once the log has the drain"
    assert [node["weight"] for node in cluster.wait_running().json("node", "list", node=1)] == [1, 0]

    cluster.crash()[1].args = ["--weight", 1]
    recovery = storage.start(1, forecast=forecast).client(1).recover()
    assert (recovery.kept[0].weight, recovery.forecast.reason) == (0, "Weights: [0.0].")


def say_that_data_waits_for(storage, node_id, held_shards=0):
    lost = pb.Dependency(node_id=node_id, lost_shards=2, held_shards=held_shards)
    shards = pb.ShardReport(total=5, unavailable=2, dependencies=[lost])
    storage.say(pb.DATA_STATE_UNAVAILABLE, waits_for=[node_id], shards=shards)


def drain_text(cluster):
    return next(each.text for each in cluster.client(0).health().troubles if each.code == "draining")


def test_whoever_follows_a_drain_is_not_told_that_a_forced_removal_lost_nothing(storage):
    cluster = storage.start(0, 1).format(copies=1)
    storage.say(pb.DATA_STATE_RECOVERED)
    with cluster.client(0).retire_node("n1") as steps:
        node = next(steps).node
        cluster.kill(1).wait_running()
        say_that_data_waits_for(storage, node.id)
        assert "Start it; then" in drain_text(cluster) and "remove n1 --force" in drain_text(cluster)
        assert list(cluster.client(0).retire_node("n1", force=True))[-1].lost_shards == 2
        *_, last = steps
    assert last.stage == Retirement.STAGE_REMOVED and not last.HasField("lost_shards")
    assert "another order" in last.reason


def test_an_interrupted_forced_drain_says_how_to_end_it(storage):
    cluster = storage.start(0, 1).format(copies=1)
    node_id = cluster.info(1).reply.node.id
    say_that_data_waits_for(storage, node_id, held_shards=1)
    with cluster.client(0).retire_node("n1", force=True) as steps:
        next(steps)
    say_that_data_waits_for(storage, node_id, held_shards=1)
    wait_until(lambda: "remove n1 --force" in drain_text(cluster))
    with pytest.raises(WrongState, match="--force"):
        cluster.client(0).retire_node("n1")
    say_that_data_waits_for(storage, node_id)
    assert list(cluster.client(0).retire_node("n1", force=True))[-1].lost_shards == 2 + 2


def test_a_forced_drain_is_refused_if_nobody_can_say_when_the_rest_has_moved(storage):
    cluster = storage.start(0, 1).format(copies=1)
    storage.say(pb.DATA_STATE_UNAVAILABLE, waits_for=[cluster.info(1).reply.node.id])
    with pytest.raises(WrongState, match="node set n1 --weight 0"):
        cluster.client(0).retire_node("n1", force=True)
    assert not cluster.info().reply.last.draining


def test_no_node_can_stop_while_the_storage_node_of_another_hangs(storage):
    hang, hung, end = (threading.Event() for _ in range(3))

    def report():
        if hang.is_set():
            hung.set()
            end.wait()
        return pb.StorageReport()

    storage.start(0)
    cluster = storage.start(1, report=report).format(copies=2)
    storage.stack.callback(end.set)
    storage.say(pb.DATA_STATE_RECOVERED)
    assert cluster.client(0).can_stop("n0").can_stop
    hang.set()
    assert hung.wait(60) and not cluster.client(0).can_stop("n0").can_stop


def test_a_start_is_not_forced_beside_a_cluster_that_is_changing(make_cluster):
    cluster = make_cluster("local", store=False, timeout_s=4).start(1).start(0, 2).format()
    cluster.kill(0).wait_running()
    cluster[0].spec = f"local:{cluster.folder / 'another-ring'}"
    cluster.launch(0).wait_status("waiting", 0).freeze(2)
    with ThreadPoolExecutor() as threads:
        threads.submit(cluster.client(1).set_placement, zone="waits for n2")
        cluster.wait_status("changing", 1)
        with pytest.raises(WrongState, match="running now on n1"):
            cluster.client(0).recover(force=True)
    cluster.kill(2)
