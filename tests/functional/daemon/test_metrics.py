"""The metrics of real nodes, and the alert rules that read them."""

import re
import socket
import struct
import subprocess
import urllib.request
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from sheepgroup.client.store import StoreClient
from sheepgroup.errors import Unavailable
from sheepgroup.rpc.address import split_address
from sheepgroup.rpc.group_pb2 import StorageMetrics, StorageReport
from sheepgroup.testing import needs
from sheepgroup.testing.cluster import wait_until

pytestmark = pytest.mark.drivers("local")

RULES = Path("deploy/prometheus/alerts.yml")


class Scraper:
    def __init__(self, cluster):
        self.address = f"127.0.0.1:{cluster.ports.reserve()}"
        cluster[0].args = ["--metrics", self.address]

    def text(self):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{self.address}/metrics") as page:
            return page.read().decode()

    def scrape(self):
        """The samples, by names such as "health ok"."""
        samples = (s for family in text_string_to_metric_families(self.text()) for s in family.samples)
        return {" ".join([s.name.removeprefix("sheepgroup_"), *s.labels.values()]): s.value for s in samples}

    def wait(self, expected):
        def showing():
            return (seen := self.scrape()).items() >= expected.items() and seen

        return wait_until(showing, lambda: f"{expected} in {self.scrape()}")


@pytest.fixture
def scraper(cluster):
    return Scraper(cluster)


@pytest.mark.cluster(store=False)
def test_metrics_show_status_epoch_and_who_is_missing(cluster, scraper):
    cluster.start(0, 1).format()
    scraper.wait({"status running": 1, "epoch": 1, "health ok": 1})
    cluster.crash().start(0)
    waiting = scraper.scrape()
    assert waiting["status waiting"] == waiting["nodes_missing"] == waiting["health unavailable"] == 1
    assert waiting["troubles not-running"] == 1
    assert waiting["status running"] == waiting["recovered"] == 0
    assert not waiting.keys() & {"copies", "nodes_absent", "shards", "objects_unreadable", "storage_objects"}


def test_metrics_follow_the_loss_of_two_nodes_of_three_and_their_return(cluster, scraper):
    cluster.start(0, 1, 2).format(3).objects().put("first", b"baa")
    whole = scraper.wait({"health ok": 1, "recovered": 1, "storage_objects": 1, "storage_space enough": 1})
    assert (whole["copies"], whole["storage_zones"], whole["nodes_absent"]) == (3, 3, 0)
    assert not any(value for name, value in whole.items() if name.startswith(("troubles", "shards_in_state")))

    cluster.stop(2)
    degraded = {"health degraded": 1, "troubles too-few-zones": 1, "recovered": 0, "nodes_absent": 1}
    scraper.wait(degraded | {"shards_in_state undersized": whole["shards"]})
    for number in range(30):
        cluster.objects().put(f"missed {number}", b"baa")
    puts = wait_until(lambda: scraper.scrape().get("storage_request_duration_seconds_count put"))
    assert 0 < puts <= scraper.scrape()["storage_requests_total put"]

    cluster.stop(1)
    down = {"health unavailable": 1, "health ok": 0, "storage_zones": 1, "nodes_absent": 2}
    seen = scraper.wait(down | {"shards_in_state unavailable": whole["shards"]})
    assert seen["status running"] == 1 and seen["troubles data-unavailable"]
    with (
        StoreClient(cluster[0].address, cluster.credentials(), timeout=1) as hasty,
        pytest.raises(Unavailable),
    ):
        hasty.get("first")
    wait_until(lambda: any(name.startswith("storage_request_errors_total") for name in scraper.scrape()))
    check_that_all_metrics_exist(scraper.text())

    cluster.start(1, 2)
    scraper.wait({"health ok": 1, "recovered": 1, "recovery_left_bytes": 0, "storage_objects": 31})
    wait_until(lambda: scraper.scrape()["storage_recovered_objects_total"])


def check_that_all_metrics_exist(text):
    """Those of the rules, with their label values; and the manual has every one that does."""
    for name, label, values in re.findall(r'(sheepgroup_\w+)(?:\{(\w+)=~?"(.*?)"\})?', RULES.read_text()):
        for value in values.split("|"):
            assert (f'\n{name}{{{label}="{value}"}} ' if label else f"\n{name}") in text
    manual = Path("docs/configuration.md").read_text()
    for name in re.findall(r"^# TYPE sheepgroup_(\w+)", text, re.MULTILINE):
        assert re.search(rf"`{name}[`{{]", manual), name


@pytest.mark.cluster(args=["--attach"])
def test_of_anothers_storage_node_only_sound_counts_are_shown(cluster, scraper):
    counts = [2, *[0] * 13, 1]
    operations = [
        StorageMetrics.Operation(name="get", latency_counts=counts, errors={"full": 1, "No\nGood": 1}),
        StorageMetrics.Operation(name="get", latency_counts=counts, errors={"full": 1}),
        StorageMetrics.Operation(name="few_buckets", latency_counts=[1]),
        StorageMetrics.Operation(name='"', latency_counts=counts),
        *(StorageMetrics.Operation(name=f"x{n}", latency_counts=counts, errors={"A": 1}) for n in range(99)),
    ]
    cluster.launch(0).wait_info(0, bool)
    with cluster.client().attach("", lambda: StorageReport(metrics=StorageMetrics(operations=operations))):
        seen = scraper.wait({"storage_requests_total get": 3})
        assert scraper.text().count('storage_requests_total{operation="get"}') == 1
    buckets = [
        seen[f"storage_request_duration_seconds_bucket {le} get"] for le in ("0.00025", "10.0", "+Inf")
    ]
    assert buckets == [2, 2, 3]
    assert sum(name.startswith("storage_requests_total") for name in seen) == 16
    assert [name for name in seen if "errors" in name] == ["storage_request_errors_total full get"]
    assert not seen.keys() & {"storage_requests_total few_buckets", "storage_space enough"}


@pytest.mark.cluster(store=False)
def test_a_scraper_that_resets_its_connection_leaves_no_traceback(cluster, scraper):
    cluster.start(0)
    for sent in (b"", b"GET /met", b"GET /metrics HTTP/1.1\r\n\r\n") * 3:
        with socket.create_connection(split_address(scraper.address)) as connection:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            connection.sendall(sent)
            if sent == b"GET /met":
                scraper.scrape()  # The server has taken the connection by now.
    assert scraper.scrape()["status unformatted"] == 1
    log = cluster.stop(0)[0].log()
    assert "Traceback" not in log and "reset" not in log


def test_promtool_passes_the_tests_of_every_rule():
    needs.program("promtool", "prometheus")
    tests = RULES.with_name("alerts_test.yml")
    subprocess.run(["promtool", "test", "rules", tests], check=True)
    firing = re.findall(r"alertname: (\w+)\n +exp_alerts:", tests.read_text())
    assert set(firing) == set(re.findall(r"- alert: (\w+)", RULES.read_text()))
