"""`sheepgroup node remove`"""

import math
from collections.abc import Iterator

import click

from sheepgroup.cli import output
from sheepgroup.cli.options import connect, json_option, node_option
from sheepgroup.cli.storage import follow, open_store, stores_data
from sheepgroup.errors import InvalidInput, Unavailable, WrongState
from sheepgroup.rpc.group_pb2 import STATUS_RUNNING, Epoch, Node
lazy from sheepgroup.client import Client
lazy from sheepgroup.client.store import StoreClient
lazy from sheepgroup.rpc.store_pb2 import StoreHealth


def _epochs(client: Client) -> Iterator[Epoch]:
    with client.epoch_batches() as batches:
        for batch in batches:
            yield from batch.epochs


def _find(client: Client, name: str) -> Node:
    """A node that has not been given up. Names may have been used twice."""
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


def _decided(store: StoreClient, node: Node) -> StoreHealth:
    follow(store, "Peering", lambda health: health.peering, 30)
    return store.health(node.id)


def _loss(node: Node, health: StoreHealth | None) -> str:
    if not health or not health.lost:
        if away := [each.name for each in (health.waits_for if health else ()) if each.id != node.id]:
            return (
                f"No shard depends on {node.name} alone, but some wait for {output.listed(away)}. "
                f"If those do not return with their data, {node.name} may have the last copy."
            )
        return f"Nothing is lost with {node.name}: no shard depends on it alone."
    served = health.shards - health.unavailable
    guess = (
        f" (about {output.count(round(health.objects * health.lost / served), 'object')})"
        if health.objects
        else ""
    )
    where = f"{health.lost} of {health.shards} shards"
    return f"Data in {where}{guess} has no other copy, and is lost with {node.name}."


def _empty(client: Client, store: StoreClient, node: Node, last: Epoch, force: bool) -> None:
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

    def left(health: StoreHealth) -> int:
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
    follow(store, f"Emptying {node.name}", lambda h: h.term < term or left(h), math.inf, node.id)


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
    client = connect()
    if (info := client.info()).status != STATUS_RUNNING:
        raise WrongState(f"A node can be removed only from a running cluster. {info.reason}")
    node, health = _find(client, name), None
    is_member = any(each.id == node.id for each in info.last.members)
    if stores_data(info.last):
        with open_store(client) as store:
            if is_member and node.store_address:
                _empty(client, store, node, info.last, force)
            health = _decided(store, node)
    unknown = not health and any(
        each.id == node.id and each.store_address for e in _epochs(client) for each in e.members
    )
    loss = f"No storage node is up to say what is lost with {node.name}." if unknown else _loss(node, health)
    emptied = is_member and not unknown and not (health and (health.lost or health.held))
    epoch = client.remove_node(node.id, force=True) if emptied or force else None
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
