"""What a forced start would give up: who is left out, whether they run, and what data is unavailable."""

import asyncio
import time
from collections.abc import Iterable, Sequence

from sheepgroup.daemon.attachment import StorageAttachment
from sheepgroup.daemon.translate import epoch_message, node_message
from sheepgroup.errors import WrongState
from sheepgroup.group.records import Entry, Member, list_names, names_of
from sheepgroup.rpc.admin_pb2 import Recovery
from sheepgroup.rpc.credentials import Credentials
from sheepgroup.rpc.group_pb2 import STATUS_CHANGING, STATUS_RUNNING, Forecast, Node
lazy from sheepgroup.client.node_info import ask_each

_ASK_EVERY_S = 0.1


async def plan(
    last: Entry, kept: Sequence[Member], later: Iterable[Member], credentials: Credentials, patience_s: float
) -> Recovery:
    """`later` are members of a record after `last`, which only the driver remembers."""
    kept_ids = {member.id for member in kept}
    candidates = {member.id: member for member in (*last.record.members, *later)}
    left_out = [node_message(member) for member in candidates.values() if member.id not in kept_ids]
    running = await _running_ids(left_out, last.record.cluster_id, credentials, patience_s)
    return Recovery(
        last=epoch_message(last),
        kept=map(node_message, kept),
        left_out=left_out,
        running=[node for node in left_out if node.id in running],
    )


async def _running_ids(
    nodes: list[Node], cluster_id: str, credentials: Credentials, patience_s: float
) -> set[str]:
    """A node that is changing may be about to run, so it counts unless it settles on something else."""
    deadline = time.monotonic() + patience_s
    while nodes:
        answers = await ask_each(nodes, credentials)
        status = {node: info.status for node, info in answers.items() if info.last.cluster_id == cluster_id}
        nodes = [node for node in nodes if status.get(node.id) in (STATUS_RUNNING, STATUS_CHANGING)]
        if not nodes or STATUS_RUNNING in status.values() or time.monotonic() >= deadline:
            break
        await asyncio.sleep(_ASK_EVERY_S)
    return {node.id for node in nodes}


def refuse_if_running(recovery: Recovery) -> None:
    if running := list_names(node.name for node in recovery.running):
        raise WrongState(
            f"The cluster is running now on {running}, and a forced start would split it in two. "
            "Mend the path between the nodes, or their --driver; or stop those nodes first."
        )


async def forecast(
    last: Entry, kept: Sequence[Member], attachment: StorageAttachment, *, stored_data: bool
) -> Forecast:
    """`stored_data` says whether any node of the cluster has."""
    if not stored_data:
        return Forecast(outcome=Forecast.OUTCOME_ALL_AVAILABLE, reason="The cluster stores no data.")
    if not (storage := [member for member in kept if member.stores_data]):
        reason = "None of the nodes that are kept stores data."
        return Forecast(outcome=Forecast.OUTCOME_SOME_UNAVAILABLE, reason=reason)
    if attachment.report is None:
        return Forecast(
            reason=f"This node has no storage node to ask; ask {names_of(storage[:1])} with --node."
        )
    return await attachment.forecast(epoch_message(last), map(node_message, kept))
