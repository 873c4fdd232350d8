"""The gather rule: which record a stopped cluster starts from, and whom it waits for.

1. Take the longest log of each history.
2. If a gathered member of its last record lacks that record, it never became active: drop it, and go back
   to 1. But a record that anyone has served, or built on, stands; a member that lacks it has lost state.
3. When one last record remains and all its members are gathered, the cluster may start, unless the driver
   remembers a later record, or a storage node has entered a later term.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct

from sheepgroup.group.hint import Hint
from sheepgroup.group.log import Tip
from sheepgroup.group.records import Entry, Lineage, Member, NodeId, Record, lineage_at


class LogEnd(NamedTuple):
    """Where a log ends, once a record that never became active is dropped."""

    term: int
    hash: bytes
    lineage: Lineage


class EnteredTerm(NamedTuple):
    """The last term that a storage node took part in. Later ones compare as greater."""

    forced_starts: int = 0
    term: int = 0


class History(Struct, frozen=True):
    last: Entry
    holders: list[NodeId]
    """The gathered nodes that have `last`, in the order in which they were given."""
    absent: list[Member]
    lost_state: list[Member]
    """Members that are here without `last`, though they once synced it."""
    ambiguous: bool
    """Whether another record may have been active in its place."""
    later: Hint | None = None
    """A record that was active after `last`, and that no gathered node has."""
    entered_later: Mapping[NodeId, EnteredTerm] = {}
    """The gathered nodes whose storage nodes took part in a term after `last`, which their logs have lost."""

    @property
    def missing(self) -> list[Member]:
        return [*self.absent, *self.lost_state]

    @property
    def complete(self) -> bool:
        return not self.missing and not self.ambiguous and not self.later and not self.entered_later


class Gathering(Struct, frozen=True):
    histories: list[History]
    """The one to start first: complete before incomplete, then forced before not, then longest."""
    needed_records: dict[NodeId, LogEnd]
    """Records that the rule must see before it can decide, each under a node that has it."""

    def history_for(self, tip: Tip) -> History | None:
        """The history that a node with this tip would start in."""
        return next((h for h in self.histories if follows(tip, h.last.record)), None)


def follows(tip: Tip, last: Record) -> bool:
    return tip.served_term <= last.term and tip.may_follow(last.lineage)


def gather(
    tips: Mapping[NodeId, Tip],
    entries: Mapping[bytes, Entry],
    hints: Sequence[Hint] = (),
    entered: Mapping[NodeId, EnteredTerm] = frozendict(),
) -> Gathering:
    """Applies the rule to the gathered nodes. `entries` holds, by hash, the records that are at hand."""
    ends = {node: LogEnd(tip.term, tip.hash, tip.lineage) for node, tip in tips.items()}
    standing = {tip.served_hash for tip in tips.values()} | {tip.parent for tip in tips.values()}
    standing |= {hint.hash for hint in hints}
    newest_first = sorted(hints, key=lambda hint: (len(hint.lineage), hint.term), reverse=True)
    while True:
        holders = _longest(ends)
        if needed_records := {nodes[0]: end for end, nodes in holders.items() if end.hash not in entries}:
            return Gathering([], needed_records)
        decided = {end.lineage for end in holders if end.hash in standing}
        dropped = [
            end
            for end in holders
            if end.hash not in standing and (end.lineage in decided or never_active(entries[end.hash], ends))
        ]
        if not dropped:
            break
        for end in dropped:
            for node in holders[end]:
                ends[node] = LogEnd(end.term - 1, tips[node].parent, lineage_at(end.lineage, end.term - 1))
    candidates = Counter(end.lineage for end in holders if end.hash not in standing)
    histories = [
        History(
            entries[end.hash],
            nodes,
            absent=[member for member in entries[end.hash].record.members if member.id not in ends],
            lost_state=_lacking(entries[end.hash], ends),
            ambiguous=candidates[end.lineage] > 1,
            later=next((hint for hint in newest_first if hint.is_beyond(entries[end.hash])), None),
            entered_later=_entered_later(entries[end.hash].record, tips, entered),
        )
        for end, nodes in holders.items()
    ]
    histories.sort(key=lambda h: (not h.complete, -h.last.record.forced_starts, -h.last.record.term))
    return Gathering(histories, {})


def never_active(last: Entry, ends: Mapping[NodeId, LogEnd]) -> bool:
    return bool(_lacking(last, ends))


def _entered_later(
    last: Record, tips: Mapping[NodeId, Tip], entered: Mapping[NodeId, EnteredTerm]
) -> dict[NodeId, EnteredTerm]:
    """The terms of a blank node, or of one from another history, say nothing of this history."""
    return {
        node: term
        for node, term in entered.items()
        if term > (last.forced_starts, last.term) and tips[node].served_term and follows(tips[node], last)
    }


def _lacking(last: Entry, ends: Mapping[NodeId, LogEnd]) -> list[Member]:
    return [m for m in last.record.members if m.id in ends and ends[m.id].hash != last.hash]


def _longest(ends: Mapping[NodeId, LogEnd]) -> dict[LogEnd, list[NodeId]]:
    """The ends that no gathered log goes beyond, each with the nodes that have it."""
    reach = _reach(ends.values())
    holders: dict[LogEnd, list[NodeId]] = {}
    for node, end in ends.items():
        if end.term and end.term == reach[end.lineage]:
            holders.setdefault(end, []).append(node)
    return holders


def _reach(ends: Iterable[LogEnd]) -> dict[Lineage, int]:
    """For each lineage, the first term that a log must have on it so as not to be part of a longer one."""
    reach: dict[Lineage, int] = {}
    for end in ends:
        reach[end.lineage] = max(reach.get(end.lineage, 0), end.term)
    for lineage in list(reach):
        for forced in range(1, len(lineage)):
            reach[lineage[:forced]] = max(reach.get(lineage[:forced], 0), lineage[forced].term)
    return reach
