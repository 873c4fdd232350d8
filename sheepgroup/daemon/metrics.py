"""Prometheus metrics. This module is imported only when an address is given.

A figure that is not known is left out, since a 0 would pass for good news.
"""

import asyncio
import logging
import re
import socket
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate
from socketserver import ThreadingTCPServer

from prometheus_client import REGISTRY, MetricsHandler
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from sheepgroup.client.metrics import LATENCY_BOUNDS_S
from sheepgroup.daemon.attachment import StorageAttachment
from sheepgroup.daemon.health_monitor import HealthMonitor
from sheepgroup.daemon.runner import Runner
from sheepgroup.errors import SheepgroupError
from sheepgroup.group.health import Health, count_zones
from sheepgroup.group.status import Status
from sheepgroup.hosts import is_ipv6, look_up_blocking
from sheepgroup.rpc import group_pb2
from sheepgroup.rpc.address import split_address

logger = logging.getLogger(__name__)

SCRAPE_WAIT_S = 5.0
MAX_LABEL_VALUES = 16
"""Of a storage node's operations, and of the causes of each one's errors."""
_LABEL_VALUE = re.compile(r"[a-z0-9_]{1,32}")
_BUCKETS = (*map(str, LATENCY_BOUNDS_S), "+Inf")
_SHARD_STATES = ("peering", "unavailable", "recovering", "deferred", "undersized")


def serve_metrics(
    address: str, runner: Runner, attachment: StorageAttachment, monitor: HealthMonitor
) -> None:
    REGISTRY.register(_NodeCollector(runner, attachment, monitor))
    try:
        server = _Server(*split_address(address))
    except OSError as error:
        raise SheepgroupError(f"Cannot serve metrics on {address}: {error.strerror}.") from None
    threading.Thread(target=server.serve_forever, name="metrics", daemon=True).start()


class _Handler(MetricsHandler):
    timeout = 30  # Or a scraper that has vanished would keep its thread for ever.


class _Server(ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True

    def __init__(self, host: str, port: int) -> None:
        endpoint = look_up_blocking(host, port)[0]
        self.address_family = socket.AF_INET6 if is_ipv6(endpoint) else socket.AF_INET
        super().__init__(endpoint, _Handler)

    def handle_error(self, request: object, client_address: object) -> None:
        error = sys.exception()
        # Scrapers and probes hang up when they please.
        level = logging.DEBUG if isinstance(error, ConnectionError) else logging.WARNING
        logger.log(level, "A request for metrics from %s failed: %r.", client_address, error)


class _NodeCollector(Collector):
    def __init__(self, runner: Runner, attachment: StorageAttachment, monitor: HealthMonitor) -> None:
        self._runner = runner
        self._attachment = attachment
        self._monitor = monitor
        self._loop = asyncio.get_running_loop()

    def describe(self) -> list[Metric]:
        return []  # Or registering would call `collect`, which waits for the loop that is registering.

    def collect(self) -> list[Metric]:
        async def on_the_loop() -> list[Metric]:
            return [*self._of_group(), *self._of_health(), *self._of_storage(), *self._of_links()]

        return asyncio.run_coroutine_threadsafe(on_the_loop(), self._loop).result(SCRAPE_WAIT_S)

    def _of_group(self) -> Iterator[Metric]:
        runner, report = self._runner, self._runner.status_report()
        yield _one_of("status", "1 for the node's status.", Status, report.status)
        last, participant = report.last and report.last.record, runner.node.participant
        locks = participant.state.locks.locks.values() if participant and participant.state else ()
        gauges = {
            "epoch": ("The last epoch.", last.epoch if last else 0),
            "term": ("The last term.", last.term if last else 0),
            "forced_starts": ("Forced starts in this history.", last.forced_starts if last else 0),
            "members": ("Members of the last epoch.", len(last.members) if last else 0),
            "nodes_present": ("Nodes admitted now.", len(report.present)),
            "nodes_missing": ("Nodes that the start or the next epoch waits for.", len(report.missing)),
            "lock_holders": ("Lock holders in the cluster.", sum(len(lock.holders) for lock in locks)),
            "lock_waiters": ("Lock waiters in the cluster.", sum(len(lock.waiters) for lock in locks)),
            "subscribers": ("Subscribers of this node.", len(runner.feed.subscribers)),
        }
        for name, (meaning, value) in gauges.items():
            yield _gauge(name, meaning, value)
        yield CounterMetricFamily(
            "sheepgroup_notes", "Messages delivered at this node.", runner.notes_delivered
        )
        yield CounterMetricFamily(
            "sheepgroup_pauses", "Times that this node found itself paused.", runner.pauses
        )

    def _of_health(self) -> Iterator[Metric]:
        facts, found = self._monitor.facts(), self._monitor.assess()
        yield _one_of("health", "1 for the health of the cluster's data.", Health, found.health)
        yield _gauges("troubles", "Troubles that stand.", "code", found.counts)
        yield _gauge("recovered", "1 if every object is served and has all its copies.", found.recovered)
        if record := facts.record:
            yield _gauge("copies", "Copies wanted of each object.", record.copies)
            yield _gauge("storage_zones", "Zones that take a share of the data.", count_zones(record.members))
            yield _gauge("nodes_draining", "Nodes that are being emptied.", len(record.draining))
            if facts.former is not None:
                absent = {node.id for node in facts.former} - {member.id for member in record.members}
                yield _gauge("nodes_absent", "Storage nodes that are away and not removed.", len(absent))
        if shards := found.shards:
            yield _gauge("shards", "Shards in the cluster.", shards.total)
            in_state = {state: getattr(shards, state) for state in _SHARD_STATES}
            yield _gauges("shards_in_state", "Shards that are not served, or lack a copy.", "state", in_state)
            yield _gauge(
                "objects_unreadable", "Objects with no good copy at hand.", shards.unreadable_objects
            )
            yield _gauge("recovery_left_bytes", "What recovery has yet to copy.", shards.bytes_left)

    def _of_storage(self) -> Iterator[Metric]:
        if not (report := self._attachment.report):
            return
        yield _gauge("storage_used_bytes", "Space that the storage node uses.", report.used_bytes)
        yield _gauge("storage_free_bytes", "Space that the storage node has left.", report.free_bytes)
        if data := self._attachment.data:
            yield from _of_data(data)
        if report.HasField("metrics"):
            yield from _of_work(report.metrics)

    def _of_links(self) -> Iterator[Metric]:
        links = self._runner.driver.report().links
        for name, meaning, attribute in (
            ("up", "Whether the link works.", "up"),
            ("latency_seconds", "The link's latency.", "latency_s"),
            ("loss_ratio", "The share of datagrams that the link loses.", "loss"),
            ("mtu_bytes", "The IP packet size in use.", "mtu"),
        ):
            family = GaugeMetricFamily(f"sheepgroup_link_{name}", meaning, labels=["peer", "link"])
            for link in links:
                family.add_metric([link.peer, str(link.link)], float(getattr(link, attribute)))
            yield family


def _of_data(data: group_pb2.DataReport) -> Iterator[Metric]:
    spaces = {number: name.removeprefix("SPACE_").lower() for name, number in group_pb2.Space.items()}
    yield _one_of("storage_space", "1 for how full the disk is.", spaces.values(), spaces.get(data.space))
    yield _gauge("storage_missing_copies", "Copies here that are damaged or lacking.", data.missing_copies)
    yield _gauge("storage_slowest_sync_seconds", "The longest sync of the last 10 s.", data.slowest_sync_s)
    unreachable = {each.node_id for each in data.complaints if each.kind == each.KIND_UNREACHABLE}
    yield _gauge("storage_unreachable_peers", "Storage nodes that this one cannot reach.", len(unreachable))


def _of_work(counts: group_pb2.StorageMetrics) -> Iterator[Metric]:
    yield _gauge("storage_objects", "Copies that this node holds.", counts.objects)
    for unit, value in (("bytes", counts.recovered_bytes), ("objects", counts.recovered_objects)):
        yield CounterMetricFamily(f"sheepgroup_storage_recovered_{unit}", "What recovery has copied.", value)
    requests = CounterMetricFamily("sheepgroup_storage_requests", "Answered requests.", labels=["operation"])
    errors = CounterMetricFamily(
        "sheepgroup_storage_request_errors", "Failed requests.", labels=["operation", "cause"]
    )
    durations = HistogramMetricFamily(
        "sheepgroup_storage_request_duration_seconds", "How long requests took.", labels=["operation"]
    )
    whole = {each.name: each for each in counts.operations if len(each.latency_counts) == len(_BUCKETS)}
    for name, operation in _fit_labels(whole):
        requests.add_metric([name], sum(operation.latency_counts))
        buckets = list(zip(_BUCKETS, accumulate(operation.latency_counts), strict=True))
        durations.add_metric([name], buckets, operation.latency_sum_s)
        for cause, count in _fit_labels(operation.errors):
            errors.add_metric([name, cause], count)
    yield from (requests, errors, durations)


def _fit_labels[T](by_label: Mapping[str, T]) -> list[tuple[str, T]]:
    """Anyone may write a storage node, and each label value that it invents is a series in Prometheus."""
    labels = sorted(filter(_LABEL_VALUE.fullmatch, by_label))
    return [(label, by_label[label]) for label in labels[:MAX_LABEL_VALUES]]


def _gauge(name: str, meaning: str, value: float) -> Metric:
    return GaugeMetricFamily(f"sheepgroup_{name}", meaning, float(value))


def _gauges(name: str, meaning: str, label: str, values: Mapping[str, float]) -> Metric:
    family = GaugeMetricFamily(f"sheepgroup_{name}", meaning, labels=[label])
    for key, value in values.items():
        family.add_metric([key], float(value))
    return family


def _one_of(name: str, meaning: str, choices: Iterable[str], chosen: str | None) -> Metric:
    """A series for each choice, under a label that is the last word of the name."""
    return _gauges(name, meaning, name.rpartition("_")[2], {each: each == chosen for each in choices})
