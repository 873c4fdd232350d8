"""The join checks, and what a refused node tells its operator."""

from collections.abc import Iterator
from itertools import zip_longest

from sheepgroup.driver import Incarnation
from sheepgroup.group.log import Log, Tip, hash_at
from sheepgroup.group.messages import Refuse
from sheepgroup.group.records import Member, Record, lineage_at, names_of
from sheepgroup.group.state import GroupState, overlap


def conflicts(state: GroupState) -> Iterator[tuple[Incarnation, Refuse]]:
    """Refusals for a wrong version or a duplicate id or name, each with the member that must send it.

    For a duplicate that is the earlier node, which proves by sending that it is alive. If it were sent by
    another, a node that restarts quickly would be refused as a duplicate of its own dead process.
    """
    if state.announced.keys() <= state.active_members:
        return  # They were checked before they were admitted, and every member runs this at each change.
    by_id: dict[str, Incarnation] = {}
    by_name: dict[str, list[Incarnation]] = {}
    spoken = state.protocols
    for joiner, hello in state.announced.items():
        with_name = by_name.setdefault(hello.member.name, [])
        same_name = next((other for other in with_name if not _foreign(state, joiner, other)), None)
        if spoken and not overlap(spoken, hello.protocols):
            yield next(iter(state.announced)), refuse_version(joiner, spoken)
        elif same_id := by_id.get(hello.member.id):
            yield same_id, Refuse(joiner, "duplicate-id", _name_and_address(state.announced[same_id].member))
        elif same_name:
            yield (
                same_name,
                Refuse(joiner, "duplicate-name", _name_and_address(state.announced[same_name].member)),
            )
        else:
            by_id[hello.member.id] = joiner
            with_name.append(joiner)


def refuse_version(joiner: Incarnation, spoken: tuple[int, int]) -> Refuse:
    return Refuse(joiner, "version", _span(spoken))


def check_history(joiner: Incarnation, tip: Tip, log: Log, last: Record) -> Refuse | None:
    """Refuses a node unless the records that it has served are a prefix of `log` up to `last`."""
    if not tip.served_term:
        return None
    if tip.bound_to != last.cluster_id:
        return Refuse(joiner, "foreign-cluster", last.cluster_id)
    if tip.served_term <= last.term and hash_at(log, tip.served_term) == tip.served_hash:
        return None
    served = lineage_at(tip.lineage, tip.served_term)
    for its, ours in zip_longest(served, lineage_at(last.lineage, tip.served_term)):
        if its != ours:
            return Refuse(joiner, "diverged", "forced", min(b.term for b in (its, ours) if b) - 1)
    # The histories differ without a forced start, so a directory was copied or restored.
    return Refuse(joiner, "diverged", "", min(tip.served_term - 1, last.term))


def explain(refusal: Refuse, me: Member, log: Log, protocols: tuple[int, int], folder: str) -> str:
    """What differs, and what to do. `folder` is the node's directory, quoted for a shell."""
    compare = f"`sheepgroup epoch verify --dir {folder} OTHER`"
    match refusal.code:
        case "version":
            why = f"it speaks protocol {_span(protocols)}, and the group {refusal.detail}."
            advice = "Run a version of Sheepgroup that shares a protocol with the others."
        case "duplicate-id":
            why = f"{refusal.detail} is alive and has the same id, so one directory is a copy of the other."
            advice = (
                f"Its data is untouched, and this one may hold the newer data: {compare}, with the other's "
                "directory, shows which does. Run only that one. A further node needs an empty directory."
            )
        case "duplicate-name":
            why = f"{refusal.detail} is another node with the same name."
            advice = "Start this one with another --name."
        case "foreign-cluster":
            own = log.entry(log.served_term).record.cluster_id
            why = f"it belongs to the cluster {own}, and the one that runs here is {refusal.detail}."
            advice = (
                "Check --dir and --driver. Its data is untouched, and this cluster has no copy of it. "
                f"Only if nobody needs it, make this an empty node: sheepgroup node reset --dir {folder}"
            )
        case _:
            why = _fork(refusal, log)
            advice = (
                f"Its data is untouched, and it may hold the newer data: {compare}, with a running node's "
                "directory, shows what each side did. To keep this side, stop the other and start this one's "
                "nodes, with `cluster recover --force` if they wait; to keep both, start them with a "
                "--driver of their own."
            )
            if refusal.detail:
                advice += (
                    " Once you have chosen, `sheepgroup node reset` empties the nodes of the other side."
                )
            else:
                advice += " Nobody forced a start, so one side was started from an old backup."
    return f"{me.name} cannot join ({refusal.code}): {why} {advice}"


def _fork(refusal: Refuse, log: Log) -> str:
    exact = bool(refusal.detail)
    own = log.entry(refusal.common_term + 1 if exact else log.served_term).record
    common = log.entry(refusal.common_term).record.epoch if refusal.common_term else 0
    served = f"it served epoch {own.epoch} ({names_of(own.members)}), which this cluster never had"
    if exact:
        return f"{served}; a forced start parts the two histories after epoch {common}."
    return f"{served}; the two histories part after epoch {common} at the latest."


def _foreign(state: GroupState, one: Incarnation, other: Incarnation) -> bool:
    """Whether the two nodes belong to different clusters.

    Such nodes may share a name. Otherwise a node of another cluster that came first could get the rightful
    one refused as a duplicate.
    """
    running = state.active.record.cluster_id if state.active else None
    clusters = {
        running if it in state.active_members else state.announced[it].tip.bound_to for it in (one, other)
    }
    return len(clusters - {None}) == 2


def _name_and_address(member: Member) -> str:
    return f"{member.name} at {member.address}"


def _span(protocols: tuple[int, int]) -> str:
    return str(protocols[0]) if protocols[0] == protocols[1] else f"{protocols[0]} to {protocols[1]}"
