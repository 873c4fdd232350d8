"""Health, can-stop and removal work from the public reports alone, and so for anyone's storage node."""

import json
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

    assert cluster.json("node", "remove", "n0", node=0)["removed"] and cluster.wait_exit(0) == 0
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
