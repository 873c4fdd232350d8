"""Which shards a forced start would leave unavailable: a dry run of peering, for all shards at once."""

from collections.abc import Mapping, Sequence

from sheepgroup.rpc.group_pb2 import Forecast
from sheepgroup.store.core import peering
from sheepgroup.store.core.peering import Term
from sheepgroup.store.messages import PeerInfo, ShardHistory

_MAX_NAMED = 8


def newest_histories(shards: int, infos: Mapping[str, PeerInfo]) -> list[ShardHistory]:
    return [peering.newest_history(shard, infos.values()) for shard in range(shards)]


def forecast(
    start: Term, earlier: Sequence[Term], histories: Sequence[ShardHistory], infos: Mapping[str, PeerInfo]
) -> Forecast:
    """`start` is the forced start, and `earlier` the terms before it, back to the oldest of `histories`."""
    terms, layout = (*earlier, start), start.layout
    removals = {node: term.number for term in terms for node in term.removed}
    forced = [term for term in terms if term.forced]
    unavailable, awaited = 0, set[str]()
    for shard, history in enumerate(histories):
        since = [term for term in earlier if term.number > history.at]
        prior = peering.trace(shard, history, since, removals, infos, forced)
        unavailable += bool(prior.unheard) or len(layout.replicas(shard)) < layout.quorum
        awaited.update(*prior.awaited)
    if not unavailable:
        return Forecast(outcome=Forecast.OUTCOME_ALL_AVAILABLE, shards=layout.shards)
    reasons = []
    if (zones := len(layout.replicas(0))) < layout.quorum:
        reasons.append(f"The data needs {layout.quorum} zones, and would have {zones}.")
    if awaited:
        names = {node: name for term in terms for node, name in term.names.items()}
        listed = sorted(names.get(node, node) for node in awaited)
        rest = f" and {len(listed) - _MAX_NAMED} more" if len(listed) > _MAX_NAMED else ""
        reasons.append(f"Data would wait for {', '.join(listed[:_MAX_NAMED])}{rest}.")
    return Forecast(
        outcome=Forecast.OUTCOME_SOME_UNAVAILABLE,
        shards=layout.shards,
        unavailable_shards=unavailable,
        reason=" ".join(reasons),
    )
