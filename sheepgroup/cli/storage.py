"""Commands on the stored data as a whole: `cluster check`, `node remove`, and the progress of recovery."""

import math
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import click

from sheepgroup.cli import output
from sheepgroup.cli.options import connect, json_option, node_option
from sheepgroup.cli.progress import progress_bar
from sheepgroup.errors import InvalidInput, SheepgroupError, TimedOut, Unavailable, WrongState

if TYPE_CHECKING:
    from sheepgroup.client import Client
    from sheepgroup.client.store import StoreClient
    from sheepgroup.rpc.admin_pb2 import ClusterInfo
    from sheepgroup.rpc.group_pb2 import Epoch, Node
    from sheepgroup.rpc.store_pb2 import StoreHealth

_POLL_S = 0.1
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


def _store(client: "Client", timeout: float = 10) -> "StoreClient":
    from sheepgroup.client.store import StoreClient

    return StoreClient(client.address, client.credentials, timeout=timeout)


def _stores_data(epoch: "Epoch") -> bool:
    return any(node.store_address for node in epoch.members)


def _plain(health: "StoreHealth") -> dict[str, Any]:
    return {name: getattr(health, name) for name in _COUNTS} | {
        "seconds_left": round(health.seconds_left, 1),
        "grace_left_s": round(health.grace_left_s, 1),
        "waits_for": [{"name": node.name, "id": node.id} for node in health.waits_for],
        "troubles": list(health.troubles),
    }


def storage_health(client: "Client", info: "ClusterInfo") -> dict[str, Any] | None:
    """None if the cluster stores nothing, or its storage nodes do not answer at once."""
    import asyncio

    from sheepgroup.client.runner import run
    from sheepgroup.rpc.group_pb2 import STATUS_RUNNING

    if info.status != STATUS_RUNNING or not _stores_data(info.last):
        return None
    with _store(client, _GLANCE_S) as store:
        try:
            return _plain(run(asyncio.wait_for(store.inner.health(), 2 * _GLANCE_S)))
        except (SheepgroupError, TimeoutError):
            return None


def describe_health(health: dict[str, Any]) -> list[tuple[str, str]]:
    def shards(state: str) -> str:
        return f"{health[state]} of {health['shards']} shards"

    data = f"{output.count(health['objects'], 'object')}, {output.size(health['bytes'])}"
    if unserved := health["unavailable"] + health["peering"]:
        data = "not counted" if unserved == health["shards"] else f"{data} in the shards that are served"
    rows = [("data", data)]
    if health["unavailable"]:
        rows.append(("unavailable", shards("unavailable")))
    if health["peering"]:
        rows.append(("peering", shards("peering")))
    if health["recovering"]:
        estimate = f", about {output.duration(health['seconds_left'])}" if health["seconds_left"] else ""
        rows.append(
            ("recovering", f"{shards('recovering')}; {output.size(health['bytes_left'])} to copy{estimate}")
        )
    if health["deferred"]:
        left = output.duration(health["grace_left_s"])
        rows.append(
            ("grace", f"{shards('deferred')} wait {left} more for an absent node before old data moves")
        )
    if health["undersized"]:
        rows.append(
            ("short", f"{shards('undersized')} have fewer copies than they should, for want of zones")
        )
    return rows + [("trouble", trouble) for trouble in health["troubles"]]


def _unfinished(health: "StoreHealth") -> int:
    return health.peering + health.unavailable + health.recovering + health.deferred


def _follow(
    store: "StoreClient",
    title: str,
    left: "Callable[[StoreHealth], int]",
    timeout_s: float,
    without: str = "",
) -> None:
    deadline, most = time.monotonic() + timeout_s, 0
    with progress_bar(title, in_bytes=False) as update:
        while True:
            try:
                health = store.health(without)
            except Unavailable as error:
                if timeout_s == math.inf:
                    raise
                story = str(error)
            else:
                if not (shards := left(health)):
                    return
                rows = [f"{label}: {text.rstrip('.')}" for label, text in describe_health(_plain(health))[1:]]
                most, story = max(most, shards), "; ".join(rows) + "."
                update(most - shards, most, "".join(rows[:1]))
            if time.monotonic() >= deadline:
                raise TimedOut(f"The data has not recovered in time. {story[:1].upper()}{story[1:]}")
            time.sleep(_POLL_S)


def wait_recovered(client: "Client", timeout_s: float) -> None:
    """Returns when every shard is served, and no data is left to move."""
    if _stores_data(client.info().last):
        with _store(client, min(max(timeout_s, 1), 10)) as store:
            _follow(store, "Recovering", _unfinished, timeout_s)


@click.command()
@json_option
@node_option
def check(as_json: bool) -> None:
    """Verify every copy now, and repair or move what needs it. Exits 1 if anything is unavailable."""
    with _store(connect()) as store, progress_bar("Checking", in_bytes=False):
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


def _epochs(client: "Client") -> Iterator["Epoch"]:
    with client.epoch_batches() as batches:
        for batch in batches:
            yield from batch.epochs


def _find(client: "Client", last: "Epoch", name: str) -> "Node":
    """A member, or else a node of the past that has not been given up. Names may have been used twice."""
    if member := next((node for node in last.members if name in (node.name, node.id)), None):
        return member
    found: dict[str, Node] = {}
    removed = False
    for epoch in _epochs(client):
        found.update((node.id, node) for node in epoch.members if name in (node.name, node.id))
        for change in epoch.changes:
            removed |= change.kind == "removed" and found.pop(change.id, None) is not None
    if len(found) > 1:
        raise InvalidInput(
            f"Several nodes have had the name {name}; give one of their ids: {', '.join(found)}."
        )
    if not found:
        raise WrongState(
            f"{name} has been removed already." if removed else f"This cluster has never had a node {name}."
        )
    return found.popitem()[1]


def _decided(store: "StoreClient", node: "Node") -> "StoreHealth":
    _follow(store, "Peering", lambda health: health.peering, 30)
    return store.health(node.id)


def _loss(node: "Node", health: "StoreHealth | None") -> str:
    if not health or not health.lost:
        return f"Nothing is lost with {node.name}: no shard depends on it alone."
    served = health.shards - health.unavailable
    guess = (
        f" (about {output.count(round(health.objects * health.lost / served), 'object')})"
        if health.objects
        else ""
    )
    where = f"{health.lost} of {health.shards} shards"
    return f"Data in {where}{guess} has no other copy, and is lost with {node.name}."


def _empty(client: "Client", store: "StoreClient", node: "Node", last: "Epoch", force: bool) -> None:
    health = _decided(store, node)
    # Shards that wait for a member wait for data that it has lost, and only giving it up ends that.
    giving_up = force and any(each.id == node.id for each in health.waits_for)
    zones = {
        each.zone or each.id
        for each in last.members
        if each.id != node.id and each.store_address and each.weight
    }
    if len(zones) < last.copies:
        if giving_up:
            return
        raise WrongState(
            f"{node.name} cannot be emptied: the cluster keeps {last.copies} of each object, "
            f"and only {output.count(len(zones), 'zone')} would be left. "
            f"Add a node first; or stop {node.name}, and remove it with --force."
        )
    told: set[str] = set()

    def left(health: "StoreHealth") -> int:
        if health.unavailable and not giving_up:
            raise Unavailable(
                f"{node.name} cannot be emptied while data is unavailable. {health.troubles[0]}"
            )
        if not (health.peering or health.unavailable):
            for trouble in set(health.troubles) - told:
                told.add(trouble)
                output.say_to_stderr(trouble)
        return health.held + health.peering

    left(health)
    term = client.set_placement(node.id, weight=0).term
    _follow(store, f"Emptying {node.name}", lambda h: h.term < term or left(h), math.inf, node.id)


@click.command()
@click.argument("name")
@click.option("--force", is_flag=True, help="Give up a node that is not a member, and what only it holds.")
@json_option
@node_option
def remove(name: str, force: bool, as_json: bool) -> None:
    """Take a node out for good, by name or id.

    A member is emptied first, and then stopped. For any other node this shows what would be lost, and
    changes nothing without --force.
    """
    from sheepgroup.rpc.group_pb2 import STATUS_RUNNING

    client = connect()
    if (info := client.info()).status != STATUS_RUNNING:
        raise WrongState(f"A node can be removed only from a running cluster. {info.reason}")
    node, health = _find(client, info.last, name), None
    is_member = any(each.id == node.id for each in info.last.members)
    if _stores_data(info.last):
        with _store(client) as store:
            if is_member and node.store_address:
                _empty(client, store, node, info.last, force)
            health = _decided(store, node)
    unknown = not health and any(
        each.id == node.id and each.store_address for e in _epochs(client) for each in e.members
    )
    loss = f"No storage node is up to say what is lost with {node.name}." if unknown else _loss(node, health)
    emptied = is_member and not unknown and not (health and (health.lost or health.held))
    epoch = client.remove_node(node.id) if emptied or force else None
    if as_json:
        named = {"name": node.name, "id": node.id, "address": node.address}
        lost = None if unknown else health.lost if health else 0
        output.say_json({"node": named, "removed": bool(epoch), "lost_shards": lost, "reason": loss})
    else:
        output.say(loss)
        if epoch:
            output.say(f"{node.name} is removed, in epoch {epoch.epoch}.")
    if not epoch:
        raise WrongState(f"Nothing was changed. To give {node.name} up for good, add --force.")
