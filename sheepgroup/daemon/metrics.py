"""Prometheus metrics. This module is imported only when an address is given."""

import asyncio
from collections.abc import Iterator

from prometheus_client import REGISTRY, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from sheepgroup.daemon.attachment import StorageAttachment
from sheepgroup.daemon.runner import Runner
from sheepgroup.errors import SheepgroupError
from sheepgroup.group.status import Status
from sheepgroup.rpc.address import split_address

SCRAPE_WAIT_S = 5.0


def serve_metrics(address: str, runner: Runner, attachment: StorageAttachment) -> None:
    host, port = split_address(address)
    REGISTRY.register(_NodeCollector(runner, attachment))
    try:
        start_http_server(port, host)
    except OSError as error:
        raise SheepgroupError(f"Cannot serve metrics on {address}: {error.strerror}.") from None


class _NodeCollector(Collector):
    def __init__(self, runner: Runner, attachment: StorageAttachment) -> None:
        self._runner = runner
        self._attachment = attachment
        self._loop = asyncio.get_running_loop()

    def describe(self) -> list[Metric]:
        return []  # Or registering would call `collect`, which waits for the loop that is registering.

    def collect(self) -> list[Metric]:
        async def on_the_loop() -> list[Metric]:
            return [*self._of_group(), *self._of_links()]

        return asyncio.run_coroutine_threadsafe(on_the_loop(), self._loop).result(SCRAPE_WAIT_S)

    def _of_group(self) -> Iterator[Metric]:
        runner, report = self._runner, self._runner.status_report()
        status = GaugeMetricFamily("sheepgroup_status", "1 for the node's status.", labels=["status"])
        for candidate in Status:
            status.add_metric([candidate], float(candidate is report.status))
        yield status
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
        if storage := self._attachment.report:
            gauges["storage_used_bytes"] = ("Space that the storage node uses.", storage.used_bytes)
            gauges["storage_free_bytes"] = ("Space that the storage node has left.", storage.free_bytes)
        for name, (meaning, value) in gauges.items():
            yield GaugeMetricFamily(f"sheepgroup_{name}", meaning, value)
        yield CounterMetricFamily(
            "sheepgroup_notes", "Messages delivered at this node.", runner.notes_delivered
        )
        yield CounterMetricFamily(
            "sheepgroup_pauses", "Times that this node found itself paused.", runner.pauses
        )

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
