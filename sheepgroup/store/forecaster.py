"""Gathers what a forecast of a forced start needs: each kept node's state, and the epoch log."""

import asyncio
from collections.abc import Awaitable, Callable

from sheepgroup.errors import Unavailable
from sheepgroup.rpc import group_pb2 as group
from sheepgroup.rpc.credentials import Credentials
from sheepgroup.store.core.forecast import forecast, newest_histories
from sheepgroup.store.core.node import TermReader
from sheepgroup.store.core.peering import Term
from sheepgroup.store.links import Link
from sheepgroup.store.messages import REQUESTS, PeerInfo, Preview, Refusal
from sheepgroup.store_protocol import SHARDS

_ANSWER_WAIT_S = 3.0


async def answer_forecast(
    request: group.ForecastRequest,
    credentials: Credentials,
    read_terms: Callable[[int, int], Awaitable[list[Term] | Refusal]],
) -> group.Forecast:
    """Raises `Unavailable`, with the reason, if the outcome cannot be known."""
    reader = TermReader()
    last, start = reader.read([request.last, _forced_start(request)])
    kept = [node for node in request.kept if node.store_address]
    answers = await asyncio.gather(*(_ask(node, start.number, credentials) for node in kept))
    infos = {}
    for node, answer in zip(kept, answers, strict=True):
        if isinstance(answer, Refusal):
            raise Unavailable(f"The storage node of {node.name} does not answer.")
        infos[node.id] = answer
    histories = newest_histories(SHARDS, infos)
    first = max(min(history.at for history in histories), 1)
    earlier = await read_terms(first, last.number - 1) if first < last.number else []
    if isinstance(earlier, Refusal):
        raise Unavailable("This node's epoch log lacks records. Ask the node that ran last.")
    return await asyncio.to_thread(forecast, start, [*earlier, last], histories, infos)


def _forced_start(request: group.ForecastRequest) -> group.Epoch:
    return group.Epoch(
        term=request.last.term + 1,
        forced_starts=request.last.forced_starts + 1,
        copies=request.last.copies,
        members=request.kept,
        start=group.START_FORCED,
    )


async def _ask(node: group.Node, term: int, credentials: Credentials) -> PeerInfo | Refusal:
    """Over a connection of its own, since the node may have another address than in the last term."""
    answers: asyncio.Queue[PeerInfo | Refusal] = asyncio.Queue()
    link = Link(node, credentials, _ANSWER_WAIT_S, lambda: None)
    try:
        link.send(0, REQUESTS.encode(Preview(term)), answers.put_nowait, slow=False)
        return await answers.get()
    finally:
        await link.close()
