"""What a forced start would give up: who is left out, whether they run, and what data is unavailable."""

from collections.abc import Iterable, Sequence

from sheepgroup.daemon.attachment import StorageAttachment
from sheepgroup.daemon.translate import epoch_message, node_message
from sheepgroup.errors import WrongState
from sheepgroup.group.records import Entry, Member, list_names, names_of
from sheepgroup.rpc.admin_pb2 import Recovery
from sheepgroup.rpc.credentials import Credentials
from sheepgroup.rpc.group_pb2 import STATUS_RUNNING, Forecast
lazy from sheepgroup.client.node_info import ask_each


class Probe:
    """Asks the nodes that would be left out whether they run, each once."""

    def __init__(self, credentials: Credentials) -> None:
        self._credentials = credentials
        self._runs: dict[str, bool] = {}

    async def recovery(self, last: Entry, kept: Sequence[Member], later: Iterable[Member] = ()) -> Recovery:
        """`later` are members of a record after `last`, which only the driver remembers."""
        kept_ids = {member.id for member in kept}
        candidates = {member.id: member for member in (*last.record.members, *later)}
        left_out = [node_message(member) for member in candidates.values() if member.id not in kept_ids]
        if unasked := [node for node in left_out if node.id not in self._runs]:
            answers = await ask_each(unasked, self._credentials)
            for node in unasked:
                info = answers.get(node.id)
                ours = info is not None and info.last.cluster_id == last.record.cluster_id
                self._runs[node.id] = ours and answers[node.id].status == STATUS_RUNNING
        return Recovery(
            last=epoch_message(last),
            kept=map(node_message, kept),
            left_out=left_out,
            running=[node for node in left_out if self._runs[node.id]],
        )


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
