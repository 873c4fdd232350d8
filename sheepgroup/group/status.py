"""What a node tells people: its status, the reason for it, and what they can do."""

from enum import StrEnum

from msgspec import Struct

from sheepgroup.group.gather import History
from sheepgroup.group.hint import Hint
from sheepgroup.group.node import Node
from sheepgroup.group.proposer import GatherSummary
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


class StatusReport(Struct, frozen=True):
    status: Status
    reason: str
    last: Entry | None
    next_steps: list[str] = []
    present: list[Member] = []
    missing: list[tuple[Member, str]] = []
    strangers: list[Member] = []


def status_of(node: Node, *, leased: bool) -> Status:
    """Cheap enough to ask after every event. `leased` says whether the driver's lease holds."""
    participant, log = node.participant, node.context.log
    if node.stopping:
        return Status.SHUTDOWN
    if not node.ready:
        return Status.WAITING
    if not participant or not participant.view or not leased:
        return Status.ISOLATED
    state, summary = participant.state, node.proposer and node.proposer.summary
    if state and node.self_check.aside_because and not participant.is_active:
        return Status.WAITING
    if not state or state.proposal:
        return Status.CHANGING
    if state.active:
        serving = participant.is_active and not state.outdated and log.served_term == state.active.record.term
        return Status.RUNNING if serving else Status.CHANGING
    if not summary or (summary.history and summary.history.complete):
        return Status.CHANGING
    formatted = summary.history or summary.knows_cluster or node.context.last_known_epoch
    return Status.WAITING if formatted else Status.UNFORMATTED


def status_report_of(node: Node, *, leased: bool, trouble: str) -> StatusReport:
    """`trouble` is the driver's explanation of why there is no lease."""
    status, log = status_of(node, leased=leased), node.context.log
    last = log.entry(log.served_term) if log.served_term else None
    state, summary = node.participant and node.participant.state, node.proposer and node.proposer.summary
    if node.stopping:
        return StatusReport(status, f"This node is stopping. {node.stopping.reason}", last)
    if not node.ready:
        steps = ["Start the storage node, or see why it is silent; this node joins as soon as it attaches."]
        reason = f"This node waits for its storage node. {node.not_ready_because}".rstrip()
        return StatusReport(status, reason, last, steps)
    if status is Status.ISOLATED:
        return _isolated(node, last, trouble)
    if state and state.active and status is Status.WAITING:
        reason = (
            f"This node is set aside, because {node.self_check.aside_because}. The others run without it."
        )
        steps = ["Mend that; the node returns by itself once it is well, or when the data needs it."]
        return StatusReport(status, reason, state.active, steps, state.members(state.active_members))
    if state and (state.active or state.proposal):
        return _running(node, status, state, last)
    if not summary or status is Status.CHANGING:
        return StatusReport(status, "The nodes that are here are comparing their epoch logs.", last)
    if status is Status.UNFORMATTED:
        reason = f"No cluster has been made yet. Here: {names_of(summary.present)}."
        steps = ["Start all the first nodes, then run `sheepgroup cluster format`."]
        return StatusReport(status, reason, None, steps, summary.present)
    return _waiting(summary, node.context.last_known_epoch)


def _isolated(node: Node, last: Entry | None, trouble: str) -> StatusReport:
    if not node.context.barrier.idle and not node.participant:
        return StatusReport(
            Status.ISOLATED,
            node.left_because,
            last,
            ["Check this node's disk; it rejoins once that answers."],
        )
    why = trouble or (
        "Its lease has run out."
        if node.participant and node.participant.view
        else "It is looking for its group."
    )
    steps = [
        "Bring back the network, or what this node cannot reach; it rejoins by itself.",
        "Ask another node (`--node`) whether the cluster runs without this one.",
    ]
    return StatusReport(Status.ISOLATED, f"This node is cut off, and serves nothing. {why}", last, steps)


def _running(node: Node, status: Status, state: GroupState, served: Entry | None) -> StatusReport:
    present, last = state.members(state.admitted), state.active or served
    awaited = [(member, "has not answered yet") for member in state.members(state.awaited)]
    if status is Status.RUNNING and last:
        reason = f"Epoch {last.record.epoch} is running with {names_of(present)}."
        return StatusReport(status, reason, last, present=present)
    if state.proposal:
        epoch = state.proposal.entry.record.epoch
        reason = f"Epoch {epoch} is proposed, and waits for {names_of(m for m, _ in awaited)} to store it."
    elif node.participant and not node.participant.is_active and last:
        reason = f"This node is joining, and has {node.context.log.last_term} of {last.record.term} records."
    else:
        reason = "The members have changed, and the next epoch is being agreed."
    return StatusReport(status, reason, last, present=present, missing=awaited)


def _waiting(summary: GatherSummary, last_known_epoch: Entry | None) -> StatusReport:
    history = summary.history
    if not history:
        missing = [
            (member, "is not here")
            for member in (last_known_epoch.record.members if last_known_epoch else ())
        ]
        reason = "These nodes are empty, and the nodes that hold the cluster's history have gone again."
        steps = [
            *_start_steps([member for member, _ in missing]),
            "To make a new cluster instead, stop all the nodes that are here, start them again, and format.",
        ]
        return StatusReport(Status.WAITING, reason, last_known_epoch, steps, summary.present, missing)
    if history.later:
        return _behind(summary, history.last, history.later)
    if history.entered_later:
        return _behind_storage(summary, history)
    epoch = history.last.record.epoch
    here = {
        key: member for member in summary.present + summary.strangers for key in (member.name, member.address)
    }
    missing = [(m, _absence(m, here.get(m.name) or here.get(m.address))) for m in history.absent]
    missing += [
        (member, f"is here, but has lost its record of epoch {epoch}") for member in history.lost_state
    ]
    missing.sort(key=lambda absentee: (len(absentee[0].name), absentee[0].name))
    reason = f"The cluster is stopped, and starts by itself when all nodes of epoch {epoch} are gathered. "
    if missing:
        reason += "; ".join(f"{member.name} {why}" for member, why in missing[:4])
        reason += f"; and {len(missing) - 4} more." if len(missing) > 4 else "."
    else:
        reason += "Another record may have run in its place; start the nodes that are still away."
    if summary.strangers:
        reason += f" Here, but of another history: {names_of(summary.strangers)}."
    steps = _start_steps(history.absent)
    if history.lost_state:
        steps.append(
            f"Give {names_of(history.lost_state)} the newest directory back, if an older one was restored."
        )
    return StatusReport(
        Status.WAITING, reason, history.last, [*steps, _FORCE], summary.present, missing, summary.strangers
    )


def _behind(summary: GatherSummary, last: Entry, later: Hint) -> StatusReport:
    if later.was_forced_without(last):
        reason = (
            f"The cluster is stopped. These nodes ran up to epoch {last.record.epoch}, but the driver "
            f"remembers that a start was forced without that epoch, and ran with {names_of(later.members)}."
        )
        steps = [
            f"To go on with that side, start {names_of(later.members)} on the directories that it used.",
            "To go on with these nodes instead, and give that side up: `sheepgroup cluster recover --force`.",
        ]
        missing = [(member, "ran after a forced start") for member in later.members]
        return StatusReport(Status.WAITING, reason, last, steps, summary.present, missing, summary.strangers)
    here = {member.id for member in summary.present + summary.strangers}
    absent = [member for member in later.members if member.id not in here]
    lost_state = [member for member in later.members if member.id in here]
    missing = [(member, _absence(member, None)) for member in absent]
    missing += [(member, f"is here, but has lost its record of epoch {later.epoch}") for member in lost_state]
    reason = (
        f"The cluster is stopped, and these nodes lack the end of its history. They know it up to epoch "
        f"{last.record.epoch} (term {last.record.term}), but the driver remembers that epoch {later.epoch} "
        f"(term {later.term}) ran, with {names_of(later.members)} among its members."
    )
    steps = _start_steps(absent)
    if lost_state:
        reason += (
            f" The directory of {names_of(lost_state)} is from before that, as when a backup is restored."
        )
        steps.append(f"Give {names_of(lost_state)} the newest directory back.")
    return StatusReport(
        Status.WAITING, reason, last, [*steps, _FORCE], summary.present, missing, summary.strangers
    )


def _behind_storage(summary: GatherSummary, history: History) -> StatusReport:
    behind = [member for member in summary.present if member.id in history.entered_later]
    last, later = history.last.record, max(history.entered_later.values())
    forced = ", after a forced start" if later.forced_starts > last.forced_starts else ""
    reason = (
        f"The cluster is stopped, and these nodes lack the end of its history. They know it up to epoch "
        f"{last.epoch} (term {last.term}), but the storage node of {names_of(behind)} took part in term "
        f"{later.term}{forced}. So the epoch log is older than the data, as when a backup is restored."
    )
    missing = [(member, _absence(member, None)) for member in history.absent]
    missing += [
        (member, f"is here, but has lost its record of term {history.entered_later[member.id].term}")
        for member in behind
    ]
    steps = [
        "Start the nodes that ran last; their logs have the rest.",
        f"Give {names_of(behind)} the newest directory back.",
        _FORCE,
    ]
    return StatusReport(
        Status.WAITING, reason, history.last, steps, summary.present, missing, summary.strangers
    )


def _absence(member: Member, lookalike: Member | None) -> str:
    if lookalike:
        return (
            f"is not here: the node {lookalike.name} at {lookalike.address} has another id, "
            f"{lookalike.id} in place of {member.id}, so one of the two was started on an empty or wrong "
            "directory, as when a disk is not mounted"
        )
    return f"is not here, and was last seen at {member.address}"


def _start_steps(absent: list[Member]) -> list[str]:
    places = list_names(f"{member.name} (last at {member.address})" for member in absent)
    return [f"Start {places}, on the directory that each had."] if absent else []
