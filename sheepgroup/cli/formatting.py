"""Nodes and statuses as the commands show them, in JSON and in words."""

import re
from collections.abc import Iterable
from functools import lru_cache

from sheepgroup.cli.output import listed
from sheepgroup.errors import SheepgroupError
from sheepgroup.rpc import group_pb2
lazy from sheepgroup.client import Client
lazy from sheepgroup.group.records import Member
lazy from sheepgroup.rpc import admin_pb2

type AnyNode = group_pb2.Node | Member
"""A node from the wire or from a directory; the two have the same fields."""


_RECENT_RECORDS = 50


def status_word(status: group_pb2.Status.ValueType) -> str:
    return group_pb2.Status.Name(status).removeprefix("STATUS_").lower()


def health_word(health: admin_pb2.ClusterHealth) -> str:
    return admin_pb2.Health.Name(health.health).removeprefix("HEALTH_").lower()


def health_json(health: admin_pb2.ClusterHealth) -> dict[str, object]:
    troubles = [{"code": each.code, "node": each.node or None, "text": each.text} for each in health.troubles]
    return {"health": health_word(health), "troubles": troubles}


@lru_cache(maxsize=4096)
def name_order(name: str) -> tuple[str, str]:
    """Puts n2 before n10."""
    return re.sub("[0-9]+", lambda digits: digits[0].zfill(20), name), name


def by_name[N: AnyNode](nodes: Iterable[N]) -> list[N]:
    return sorted(nodes, key=lambda node: name_order(node.name))


def names(nodes: Iterable[AnyNode], most: int = 12) -> str:
    return listed(sorted([node.name for node in nodes], key=name_order), most)


def node_json(node: AnyNode) -> dict[str, object]:
    return {
        "name": node.name,
        "id": node.id,
        "address": node.address,
        "zone": node.zone,
        "weight": node.weight,
        "store_address": node.store_address,
    }


def nodes_json(nodes: Iterable[AnyNode]) -> list[dict[str, object]]:
    return [node_json(node) for node in by_name(nodes)]


def left_lately(client: Client, info: admin_pb2.ClusterInfo) -> str:
    """Who has left a running cluster and is not back. The current epoch alone would say that all is well."""
    if info.status != group_pb2.STATUS_RUNNING:
        return ""
    try:
        recent = client.epochs(max(1, info.last.term - _RECENT_RECORDS), info.last.term)
    except SheepgroupError as error:
        return f"unknown: {error}"
    latest = {change.id: (change, record.epoch) for record in recent for change in record.changes}
    members = {member.id for member in info.last.members}
    away = [
        f"{change.name} (epoch {epoch}: {change.detail or change.kind})"
        for change, epoch in latest.values()
        if change.id not in members and change.kind != "removed"
    ]
    return listed(sorted(away, key=name_order), most=6)
