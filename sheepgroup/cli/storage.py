"""The built-in store's figures, and `cluster check`."""

from typing import Any
lazy import asyncio

import click

from sheepgroup.cli import output
from sheepgroup.cli.options import connect, json_option, node_option
from sheepgroup.cli.progress import progress_bar
from sheepgroup.errors import SheepgroupError
from sheepgroup.rpc.group_pb2 import STATUS_RUNNING, Epoch
lazy from sheepgroup.client import Client
lazy from sheepgroup.client.runner import run
lazy from sheepgroup.client.store import StoreClient
lazy from sheepgroup.rpc.admin_pb2 import ClusterInfo
lazy from sheepgroup.rpc.store_pb2 import StoreHealth

_GLANCE_S = 0.5
_COUNTS = (
    "objects",
    "bytes",
    "shards",
    "peering",
    "unavailable",
    "recovering",
    "deferred",
    "undersized",
    "bytes_left",
)


def open_store(client: Client, timeout: float = 10) -> StoreClient:
    return StoreClient(client.address, client.credentials, timeout=timeout)


def _has_store_address(epoch: Epoch) -> bool:
    return any(node.store_address for node in epoch.members)


def _plain(stats: StoreHealth) -> dict[str, Any]:
    return {name: getattr(stats, name) for name in _COUNTS} | {
        "seconds_left": round(stats.seconds_left, 1),
        "grace_left_s": round(stats.grace_left_s, 1),
        "waits_for": [{"name": node.name, "id": node.id} for node in stats.waits_for],
        "troubles": list(stats.troubles),
    }


def store_stats(client: Client, info: ClusterInfo) -> dict[str, Any] | None:
    """None if the cluster stores nothing, or its storage nodes do not answer at once."""
    if info.status != STATUS_RUNNING or not _has_store_address(info.last):
        return None
    with open_store(client, _GLANCE_S) as store:
        try:
            return _plain(run(asyncio.wait_for(store.inner.health(), 2 * _GLANCE_S)))
        except SheepgroupError, TimeoutError:
            return None


def describe_stats(stats: dict[str, Any]) -> list[tuple[str, str]]:
    def shards(state: str) -> str:
        return f"{stats[state]} of {stats['shards']} shards"

    data = f"{output.count(stats['objects'], 'object')}, {output.size(stats['bytes'])}"
    if unserved := stats["unavailable"] + stats["peering"]:
        data = "not counted" if unserved == stats["shards"] else f"{data} in the shards that are served"
    rows = [("data", data)]
    if stats["unavailable"]:
        rows.append(("unavailable", shards("unavailable")))
    if stats["peering"]:
        rows.append(("peering", shards("peering")))
    if stats["recovering"]:
        estimate = f", about {output.duration(stats['seconds_left'])}" if stats["seconds_left"] else ""
        rows.append(
            ("recovering", f"{shards('recovering')}; {output.size(stats['bytes_left'])} to copy{estimate}")
        )
    if stats["deferred"]:
        left = output.duration(stats["grace_left_s"])
        rows.append(
            ("grace", f"{shards('deferred')} wait {left} more for an absent node before old data moves")
        )
    if stats["undersized"]:
        rows.append(
            ("short", f"{shards('undersized')} have fewer copies than they should, for want of zones")
        )
    return rows + [("store", problem) for problem in stats["troubles"]]


@click.command()
@json_option
@node_option
def check(as_json: bool) -> None:
    """Verify every copy now, and repair or move what needs it. Exits 1 if anything is unavailable."""
    with open_store(connect()) as store, progress_bar("Checking", in_bytes=False):
        result = store.check()
    counts = {name: getattr(result, name) for name in ("objects", "degraded", "unavailable", "repaired")}
    if as_json:
        output.say_json(
            counts | {"unavailable_shards": result.unavailable_shards, "troubles": list(result.troubles)}
        )
    else:
        if result.unavailable_shards:
            del counts["unavailable"]
        rows = [(name, f"{number:,}") for name, number in counts.items()]
        if result.unavailable_shards:
            rows.append(("unavailable", f"all objects in {output.count(result.unavailable_shards, 'shard')}"))
        output.say_fields(rows + [("trouble", trouble) for trouble in result.troubles])
    if result.unavailable:
        raise click.exceptions.Exit(1)
