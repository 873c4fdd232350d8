"""Makes a sound log of a damaged one, for a node that has no other to copy from.

Every term keeps its number, so that object versions still only grow. The hashes change from
the first lost record on, which makes this a fork, and it is recorded as one: a node that holds the old
history is refused, like one that a forced start left out.
"""

import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from sheepgroup.disk.directory import Identity
from sheepgroup.disk.mend import SalvagedLog, damaged_log, replace_log
from sheepgroup.errors import LimitReached, WrongState
from sheepgroup.group.locks import MAX_FORCED_STARTS
from sheepgroup.group.records import (
    Branch,
    Change,
    Entry,
    Lineage,
    Member,
    Record,
    Start,
    lineage_at,
    names_of,
)

_LOST = "its record of this term was lost"


@dataclass(frozen=True)
class Rebuilt:
    lost_records: int
    last: Record
    kept: Path | None
    """Where the damaged log is."""


def rebuild_log(
    folder: Path, ordered_by: str, *, force: bool = False, known_term: int = 0, known_forced_starts: int = 0
) -> Rebuilt:
    """Rebuilds the log, and ends it with a forced start of this node alone, after every known term."""
    with damaged_log(folder) as (identity, salvaged):
        last_term = max(salvaged.last_term, known_term, 1)
        if not force:
            _check_alone(identity, salvaged, last_term)
        entries = _sound_beginning(salvaged)
        records = list(_with_placeholders(identity, salvaged, last_term))
        lineage = _forked(records[-1].lineage, len(entries) + 1)
        while len(records) == last_term or len(lineage) - 1 <= known_forced_starts:
            records.append(_forced_start(identity, records[-1], ordered_by))
            lineage = _forked(lineage, len(records))
        if len(lineage) - 1 > MAX_FORCED_STARTS:
            raise LimitReached(f"This history would pass the limit of {MAX_FORCED_STARTS} forced starts.")
        for record in records[len(entries) :]:
            parent = entries[-1].hash if entries else b""
            entries.append(Entry.of(replace(record, parent=parent, lineage=lineage_at(lineage, record.term))))
        kept = replace_log(folder, entries, len(entries), salvaged.lost_term)
        return Rebuilt(last_term - len(salvaged.entries), entries[-1].record, kept)


def _check_alone(identity: Identity, salvaged: SalvagedLog, last_term: int) -> None:
    """Raises unless this node is the only member of its last served record and of all later ones.

    The later ones count too, because they may have become active on the other nodes.
    """
    terms = range(max(salvaged.served_term, 1), last_term + 1)
    known = [salvaged.entries[term].record for term in terms if term in salvaged.entries]
    if others := {member.id: member for r in known for member in r.members if member.id != identity.id}:
        raise WrongState(
            f"This node last ran with {names_of(others.values())}; mend its log from another node. "
            "If they are gone for good, --force goes on without them."
        )
    if not salvaged.end_is_known or len(known) < len(terms) or not salvaged.uncertain_terms.isdisjoint(terms):
        raise WrongState(
            "The last record cannot be read, so nothing proves that this node ran alone. "
            "If it did, or the others are gone for good, add --force."
        )


def _sound_beginning(salvaged: SalvagedLog) -> list[Entry]:
    entries: list[Entry] = []
    while entry := salvaged.entries.get(len(entries) + 1):
        if entry.record.parent != (entries[-1].hash if entries else b""):
            break
        entries.append(entry)
    return entries


def _with_placeholders(identity: Identity, salvaged: SalvagedLog, last_term: int) -> Iterator[Record]:
    """A lost record is taken to be like the one before it, or else like the first that is left."""
    if salvaged.entries:
        record = replace(salvaged.entries[min(salvaged.entries)].record, epoch=1)
    else:
        record = Record(1, 1, b"", (), 1, (_blank_member(identity),), _now_ms(), Start.NONE, "", (), 0)
    for term in range(1, last_term + 1):
        if term in salvaged.entries:
            record = salvaged.entries[term].record
        else:
            change = Change(identity.id, _own_member(identity, record).name, "changed", _LOST)
            record = replace(
                record, term=term, start=Start.NONE, ordered_by="", changes=(change,), failed_joins=()
            )
        yield record


def _forced_start(identity: Identity, before: Record, ordered_by: str) -> Record:
    me = _own_member(identity, before)
    left_out = [Change(other.id, other.name, "left-out") for other in before.members if other != me]
    return replace(
        before,
        term=before.term + 1,
        epoch=before.epoch + (before.members != (me,)),
        members=(me,),
        time_ms=_now_ms(),
        start=Start.FORCED,
        ordered_by=ordered_by,
        changes=(Change(me.id, me.name, "changed", "its log was rebuilt"), *left_out),
        failed_joins=(),
    )


def _forked(lineage: Lineage, term: int) -> Lineage:
    """With a new branch at this term. At term 1 that makes a new cluster id."""
    branches = {branch.term: branch for branch in (*lineage, Branch(term, os.urandom(16).hex()))}
    return tuple(branches[each] for each in sorted(branches))


def _own_member(identity: Identity, record: Record) -> Member:
    return record.member(identity.id) or _blank_member(identity)


def _blank_member(identity: Identity) -> Member:
    return Member(identity.id, identity.first_name, "", 1.0, "", "")


def _now_ms() -> int:
    return time.time_ns() // 1_000_000
