"""Asks many nodes about themselves at once."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress

from sheepgroup.client.group import AsyncClient
from sheepgroup.errors import SheepgroupError
from sheepgroup.rpc.admin_pb2 import ClusterInfo
from sheepgroup.rpc.credentials import Credentials
from sheepgroup.rpc.group_pb2 import Node

_TIMEOUT_S = 2
_ASKED_AT_ONCE = 256


async def ask_each(nodes: Iterable[Node], credentials: Credentials) -> dict[str, ClusterInfo]:
    """By id, the answers of those that answer in time."""
    answers: dict[str, ClusterInfo] = {}
    turns = asyncio.Semaphore(_ASKED_AT_ONCE)

    async def ask(node: Node) -> None:
        with suppress(SheepgroupError):
            async with turns, AsyncClient(node.address, credentials, timeout=_TIMEOUT_S) as client:
                answer = await client.info()
            # Another node may have taken over the address.
            if answer.node.id == node.id:
                answers[node.id] = answer

    await asyncio.gather(*map(ask, nodes))
    return answers
