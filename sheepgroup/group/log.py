"""The epoch log as the group layer sees it: how it is read, summarised and appended to."""

from collections.abc import Sequence
from typing import Protocol

from msgspec import Struct

from sheepgroup.group.records import Entry, Lineage, NodeId, lineage_at


class Log(Protocol):
    """The part of the epoch log that is synced to disk."""

    @property
    def last_term(self) -> int: ...

    @property
    def served_term(self) -> int:
        """Records up to here are never replaced."""

    @property
    def lost_term(self) -> int:
        """The last term that had this node as a member but was missing from its log, as after a restore."""

    def entry(self, term: int) -> Entry: ...


class LogWrite(Struct, frozen=True):
    """One atomic change. Its entries replace those from `first_term` on."""

    first_term: int
    entries: Sequence[Entry]
    served_term: int
    lost_term: int


class Tip(Struct, frozen=True, array_like=True):
    """All that others need to know of a log. Term 0 is the empty log."""

    term: int = 0
    hash: bytes = b""
    parent: bytes = b""
    lineage: Lineage = ()
    served_term: int = 0
    served_hash: bytes = b""

    @property
    def bound_to(self) -> str | None:
        """The cluster in which the node has served."""
        return self.lineage[0].id if self.served_term else None

    def may_follow(self, lineage: Lineage) -> bool:
        """Whether the node's served records have the same format and forced starts as `lineage`."""
        return lineage_at(lineage, self.served_term) == lineage_at(self.lineage, self.served_term)


def hash_at(log: Log, term: int) -> bytes:
    return log.entry(term).hash if term else b""


def tip_of(log: Log) -> Tip:
    if not log.last_term:
        return Tip()
    last = log.entry(log.last_term)
    served_hash = hash_at(log, log.served_term)
    return Tip(
        log.last_term, last.hash, last.record.parent, last.record.lineage, log.served_term, served_hash
    )


def first_missing_term(tip: Tip, log: Log, last_term: int) -> int:
    """The first term up to `last_term` that a node must be sent. Its served records must match `log`."""
    for term, its_hash in ((tip.term, tip.hash), (tip.term - 1, tip.parent)):
        if 0 <= term <= last_term and hash_at(log, term) == its_hash:
            return term + 1
    return tip.served_term + 1


def append_entries(
    log: Log, me: NodeId, first_term: int, entries: Sequence[Entry], last_active_term: int
) -> LogWrite:
    """The write that makes the log end in `entries`. Those up to `last_active_term` were active."""
    known = 0
    while known < len(entries) - 1 and first_term + known <= log.last_term:
        if log.entry(first_term + known).raw != entries[known].raw:
            break
        known += 1
    first_term, entries = first_term + known, entries[known:]
    assert log.served_term < first_term <= log.last_term + 1, "a served record is never replaced"
    assert entries[0].record.parent == hash_at(log, first_term - 1), "the log is one chain"
    lost_term, my_id = log.lost_term, me.encode()
    for term, entry in enumerate(entries, first_term):
        # A record becomes active only after all its members have synced it. If this node was a member and
        # lacks it, its directory was restored from a backup, and its store must be told.
        lacked = term > log.last_term or log.entry(term).raw != entry.raw
        if term <= last_active_term and lacked and my_id in entry.raw and entry.record.member(me):
            lost_term = term
    return LogWrite(first_term, entries, log.served_term, lost_term)


def mark_served(log: Log, term: int) -> LogWrite:
    return LogWrite(log.last_term + 1, (), term, log.lost_term)
