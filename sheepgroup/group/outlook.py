"""What a node tells people: its status, the reason for it, and what they can do."""

from enum import StrEnum

from msgspec import Struct

from sheepgroup.group.hint import Hint
from sheepgroup.group.initiative import Census
from sheepgroup.group.node import Node
from sheepgroup.group.records import Entry, Member, list_names, names_of
from sheepgroup.group.state import GroupState

_FORCE = (
    "If that cannot be done, `sheepgroup cluster recover` shows what a start without them would give up, "
    "and `--force` makes it."
)


class Status(StrEnum):
    UNFORMATTED = "unformatted"
    WAITING = "waiting"
    RUNNING = "running"
    CHANGING = "changing"
    ISOLATED = "isolated"
    SHUTDOWN = "shutdown"


class Outlook(Struct, frozen=True):
    status: Status
    reason: str
    last: Entry | None
    next_steps: list[str] = []
    present: list[Member] = []
    missing: list[tuple[Member, str]] = []
    strangers: list[Member] = []


def status_of(node: Node, *, leased: bool) -> Status:
    """Cheap enough to ask after every event. `leased` says whether the driver's lease holds."""
    stay, log = node.stay, node.context.log
    if node.stopping:
        return Status.SHUTDOWN
    if not node.able:
        return Status.WAITING
    if not stay or not stay.view or not leased:
        return Status.ISOLATED
    state, census = stay.state, node.initiative and node.initiative.census
    if not state or state.proposal:
        return Status.CHANGING
    if state.active:
        serving = stay.warm and not state.outdated and log.served_term == state.active.record.term
        return Status.RUNNING if serving else Status.CHANGING
    if not census or (census.history and census.history.complete):
        return Status.CHANGING
    formatted = census.history or census.remembered or node.context.remembered
    return Status.WAITING if formatted else Status.UNFORMATTED


def outlook_of(node: Node, *, leased: bool, trouble: str) -> Outlook:
    """`trouble` is the driver's account of why there is no lease."""
    status, log = status_of(node, leased=leased), node.context.log
    last = log.entry(log.served_term) if log.served_term else None
    state, census = node.stay and node.stay.state, node.initiative and node.initiative.census
    if node.stopping:
        return Outlook(status, f"This node is stopping. {node.stopping.reason}", last)
    if not node.able:
        steps = ["Start the storage node, or see why it is silent; this node joins as soon as it attaches."]
        return Outlook(status, "This node waits for its storage node.", last, steps)
    if status is Status.ISOLATED:
        return _isolated(node, last, trouble)
    if state and (state.active or state.proposal):
        return _warm(node, status, state, last)
    if not census or status is Status.CHANGING:
        return Outlook(status, "The nodes that are here are comparing their epoch logs.", last)
    if status is Status.UNFORMATTED:
        reason = f"No cluster has been made yet. Here: {names_of(census.present)}."
        steps = ["Start all the first nodes, then run `sheepgroup cluster format`."]
        return Outlook(status, reason, None, steps, census.present)
    return _waiting(census, node.context.remembered)


def _isolated(node: Node, last: Entry | None, trouble: str) -> Outlook:
    if not node.context.journal.idle and not node.stay:
        return Outlook(
            Status.ISOLATED, node.away, last, ["Check this node's disk; it rejoins once that answers."]
        )
    why = trouble or (
        "Its lease has run out." if node.stay and node.stay.view else "It is looking for its group."
    )
    steps = [
        "Bring back the network, or what this node cannot reach; it rejoins by itself.",
        "Ask another node (`--node`) whether the cluster runs without this one.",
    ]
    return Outlook(Status.ISOLATED, f"This node is cut off, and serves nothing. {why}", last, steps)


def _warm(node: Node, status: Status, state: GroupState, served: Entry | None) -> Outlook:
    present, last = state.members(state.admitted), state.active or served
    awaited = [(member, "has not answered yet") for member in state.members(state.awaited)]
    if status is Status.RUNNING and last:
        reason = f"Epoch {last.record.epoch} is running with {names_of(present)}."
        return Outlook(status, reason, last, present=present)
    if state.proposal:
        epoch = state.proposal.entry.record.epoch
        reason = f"Epoch {epoch} is proposed, and waits for {names_of(m for m, _ in awaited)} to store it."
    elif node.stay and not node.stay.warm and last:
        reason = f"This node is joining, and has {node.context.log.last_term} of {last.record.term} records."
    else:
        reason = "The members have changed, and the next epoch is being agreed."
    return Outlook(status, reason, last, present=present, missing=awaited)


def _waiting(census: Census, remembered: Entry | None) -> Outlook:
    history = census.history
    if not history:
        missing = [(member, "is not here") for member in (remembered.record.members if remembered else ())]
        reason = "These nodes are empty, and the nodes that hold the cluster's history have gone again."
        steps = [
            *_start_steps([member for member, _ in missing]),
            "To make a new cluster instead, stop all the nodes that are here, start them again, and format.",
        ]
        return Outlook(Status.WAITING, reason, remembered, steps, census.present, missing)
    if history.later:
        return _behind(census, history.last, history.later)
    epoch = history.last.record.epoch
    here = {
        key: member for member in census.present + census.strangers for key in (member.name, member.address)
    }
    missing = [(m, _absence(m, here.get(m.name) or here.get(m.address))) for m in history.absent]
    missing += [
        (member, f"is here, but has lost its record of epoch {epoch}") for member in history.forgetful
    ]
    missing.sort(key=lambda absentee: (len(absentee[0].name), absentee[0].name))
    reason = f"The cluster is stopped, and starts by itself when all nodes of epoch {epoch} are gathered. "
    if missing:
        reason += "; ".join(f"{member.name} {why}" for member, why in missing[:4])
        reason += f"; and {len(missing) - 4} more." if len(missing) > 4 else "."
    else:
        reason += "Another record may have run in its place; start the nodes that are still away."
    if census.strangers:
        reason += f" Here, but of another history: {names_of(census.strangers)}."
    steps = _start_steps(history.absent)
    if history.forgetful:
        steps.append(
            f"Give {names_of(history.forgetful)} the newest directory back, if an older one was restored."
        )
    return Outlook(
        Status.WAITING, reason, history.last, [*steps, _FORCE], census.present, missing, census.strangers
    )


def _behind(census: Census, last: Entry, later: Hint) -> Outlook:
    here = {member.id for member in census.present + census.strangers}
    absent = [member for member in later.members if member.id not in here]
    forgetful = [member for member in later.members if member.id in here]
    missing = [(member, _absence(member, None)) for member in absent]
    missing += [(member, f"is here, but has lost its record of epoch {later.epoch}") for member in forgetful]
    reason = (
        f"The cluster is stopped, and these nodes lack the end of its history. They know it up to epoch "
        f"{last.record.epoch} (term {last.record.term}), but the driver remembers that epoch {later.epoch} "
        f"(term {later.term}) ran, with {names_of(later.members)} among its members."
    )
    steps = _start_steps(absent)
    if forgetful:
        reason += (
            f" The directory of {names_of(forgetful)} is from before that, as when a backup is restored."
        )
        steps.append(f"Give {names_of(forgetful)} the newest directory back.")
    return Outlook(Status.WAITING, reason, last, [*steps, _FORCE], census.present, missing, census.strangers)


def _absence(member: Member, lookalike: Member | None) -> str:
    if lookalike:
        return (
            f"is not here: the node {lookalike.name} at {lookalike.address} has another id, "
            "so its directory is new or is another's"
        )
    return f"is not here, and was last seen at {member.address}"


def _start_steps(absent: list[Member]) -> list[str]:
    places = list_names(f"{member.name} (last at {member.address})" for member in absent)
    return [f"Start {places}, on the directory that each had."] if absent else []
