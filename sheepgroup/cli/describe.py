"""Nodes and statuses as the commands show them, in JSON and in words."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import TYPE_CHECKING, TypeAlias, TypeVar

from sheepgroup.cli.output import listed
from sheepgroup.rpc import group_pb2

if TYPE_CHECKING:
    from sheepgroup.group.records import Member

AnyNode: TypeAlias = "group_pb2.Node | Member"
"""A node from the wire or from a directory; the two have the same fields."""

N = TypeVar("N", bound=AnyNode)


def status_word(status: "group_pb2.Status.ValueType") -> str:
    return group_pb2.Status.Name(status).removeprefix("STATUS_").lower()


@lru_cache(maxsize=4096)
def name_order(name: str) -> tuple[str, str]:
    """Puts n2 before n10."""
    return re.sub("[0-9]+", lambda digits: digits[0].zfill(20), name), name


def by_name(nodes: Iterable[N]) -> list[N]:
    return sorted(nodes, key=lambda node: name_order(node.name))


def names(nodes: Iterable[AnyNode], most: int = 12) -> str:
    return listed((node.name for node in by_name(nodes)), most)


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
