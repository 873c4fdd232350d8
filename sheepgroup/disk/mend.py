"""Replaces a damaged epoch log with a healthy node's, without forgetting what this node acknowledged."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

from sheepgroup.disk import directory, files, frames
from sheepgroup.disk.epoch_log import read_floor, whole_log
from sheepgroup.disk.tail import Tail, read_tail
from sheepgroup.errors import Damaged, WrongState
from sheepgroup.folders import sync_folder
from sheepgroup.group.log import LogWrite
from sheepgroup.group.records import Entry, lineage_at


class SalvagedLog:
    """What can still be read from the intact frames of a damaged log."""

    def __init__(self, data: bytes) -> None:
        self.entries: dict[int, Entry] = {}
        self.last_term = self.served_term = self.lost_term = 0
        self.end_is_known = False
        self.uncertain_terms: set[int] = set()
        """Terms whose records may be void proposals that an unreadable frame had replaced."""
        floor, frame_end = read_floor(data), 0
        for offset, header in frames.search_headers(data):
            if offset != frame_end:
                self.uncertain_terms.update(range(self.served_term + 1, self.last_term + 1))
            for replaced in range(header.first_term, self.last_term + 1):
                self.entries.pop(replaced, None)
                self.uncertain_terms.discard(replaced)
            if body := frames.body_at(data, offset, header):
                self.entries.update(enumerate(frames.decode_body(body), header.first_term))
            self.last_term = header.first_term + header.records - 1
            self.served_term, self.lost_term = header.served_term, header.lost_term
            frame_end = offset + frames.HEADER.size + header.body_bytes
            self.end_is_known = floor <= offset and frame_end >= len(data)


@contextmanager
def damaged_log(folder: Path) -> Iterator[tuple[directory.Identity, SalvagedLog]]:
    """Takes a stopped node's directory, unless its log is sound."""
    path = folder / directory.LOG_FILE
    with directory.locked(folder), directory.explain_os_errors(folder):
        identity = directory.read_identity(folder)
        try:
            directory.read_log(folder).verify()
        except Damaged:
            pass
        else:
            raise WrongState(f"{path} is not damaged; nothing was changed.")
        tail_file = directory.open_tail_file(folder)
        tail = read_tail(tail_file) if tail_file else None
        yield identity, _salvage(path.read_bytes() if path.exists() else b"", tail)


def _salvage(log: bytes, tail: Tail | None) -> SalvagedLog:
    """Salvages the log together with the tail file's copy of its end, unless that copy is older."""
    own = SalvagedLog(log)
    if not tail or (own.served_term, own.last_term) > (tail.served_term, SalvagedLog(tail.frames).last_term):
        return own
    log = log.ljust(tail.synced_bytes, b"\0")
    salvaged = SalvagedLog(log[: tail.start] + tail.frames + log[tail.start + len(tail.frames) :])
    if tail.frames and max(len(log), read_floor(log) + 1) <= tail.start + len(tail.frames):
        salvaged.end_is_known = True  # Also when the log is what an interrupted mend has left.
    salvaged.served_term = max(salvaged.served_term, tail.served_term)
    salvaged.last_term = max(salvaged.last_term, tail.served_term)
    return salvaged


def replace_log(folder: Path, entries: Sequence[Entry], served_term: int, lost_term: int) -> Path | None:
    """Returns where the old log is kept, if there was one."""
    path = folder / directory.LOG_FILE
    kept = directory.make_aside(folder) / directory.LOG_FILE if path.exists() else None
    if kept:
        os.link(path, kept)
        sync_folder(kept.parent)
    writes = [LogWrite(term, [entry], 0, 0) for term, entry in enumerate(entries, 1)]
    writes.append(LogWrite(len(entries) + 1, (), served_term, lost_term))
    files.write_whole(path, whole_log(writes))
    # Remove the old tail file last. While it is there the new log counts as damaged, so an interrupted mend
    # can be run again.
    (folder / directory.TAIL_FILE).unlink(missing_ok=True)
    sync_folder(folder)
    return kept


def mend_log(
    folder: Path, records: Sequence[bytes], *, source_is_latest: bool = False, store_term: int = 0
) -> Path | None:
    """Writes `records`, a served history, as the node's log. Returns where the damaged one is kept.

    `source_is_latest` vouches that nothing ran after them, as when they come from a running node.
    `store_term` is the last term that its storage node is known to have entered.
    """
    with damaged_log(folder) as (identity, salvaged):
        me, entries = identity.id, [Entry(raw) for raw in records]
        own_terms = [t for t, e in enumerate(entries, 1) if me.encode() in e.raw and e.record.member(me)]
        _check_source(entries, own_terms, salvaged)
        # Members sync a record before it is active. If this node cannot show one that lists it, its directory
        # may be an old backup, and its store may lack that term's writes.
        unproven = [
            t for t in own_terms if t > salvaged.served_term and salvaged.entries.get(t) != entries[t - 1]
        ]
        entries += _unserved_tail(entries, salvaged, source_is_latest, may_be_old=bool(unproven))
        lost_term = max([salvaged.lost_term, *(term for term in unproven if term > store_term)])
        return replace_log(folder, entries, own_terms[-1], lost_term)


def _check_source(entries: list[Entry], own_terms: list[int], salvaged: SalvagedLog) -> None:
    served_term = salvaged.served_term
    if not own_terms:
        raise WrongState("The healthy node has no epoch with this node in it; ask a node of its own cluster.")
    if len(entries) < served_term:
        raise WrongState(
            f"The healthy node's log ends at term {len(entries)}, and this one served term {served_term}; "
            "ask a node that ran later."
        )
    if served_term and served_term not in own_terms:
        raise WrongState(
            f"The healthy node has another term {served_term} than this one served; ask another."
        )
    term = max((term for term in salvaged.entries if term <= served_term), default=0)
    if term and lineage_at(entries[-1].record.lineage, term) != salvaged.entries[term].record.lineage:
        raise WrongState("The healthy node is on the other side of a forced start; ask another.")


def _unserved_tail(
    entries: list[Entry], salvaged: SalvagedLog, source_is_latest: bool, *, may_be_old: bool
) -> list[Entry]:
    """The records that this node stored after the end of `entries`.

    They must be kept: one may be active elsewhere, and the gather rule takes a record that a member lacks for
    one that never was.
    """
    terms = range(len(entries) + 1, salvaged.last_term + 1)
    tail = [salvaged.entries[term] for term in terms if term in salvaged.entries]
    chained = all(child.record.parent == parent.hash for parent, child in pairwise([entries[-1], *tail]))
    if salvaged.end_is_known and not may_be_old and len(tail) == len(terms) and chained:
        return tail
    if source_is_latest:
        return []
    raise WrongState(
        "The end of the damaged log is unreadable or old, so this node may have run after the healthy one. "
        "Mend it from a running node; or use --force, which gives up any such epochs."
    )
