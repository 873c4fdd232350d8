"""Replaces a damaged epoch log with a healthy node's."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from sheepgroup.disk import directory, files, frames
from sheepgroup.disk.epoch_log import EMPTY_LOG
from sheepgroup.errors import Damaged, WrongState
from sheepgroup.group.log import LogWrite
from sheepgroup.group.records import Entry, Record, lineage_at


class _Remains(NamedTuple):
    """What the sound frames of a damaged log still tell."""

    served_term: int
    lost_term: int
    record: Record | None
    """The last that can be read, up to `served_term`."""


def mend_log(folder: Path, records: Sequence[bytes]) -> Path | None:
    """Writes `records`, a whole history, as the node's log. Returns where the damaged one is kept."""
    path = folder / directory.LOG_FILE
    with directory.locked(folder), directory.explained(folder):
        me = directory.read_identity(folder).id
        try:
            directory.read_log(folder).verify()
        except Damaged:
            pass
        else:
            raise WrongState(f"{path} is not damaged; nothing was changed.")
        entries = [Entry(raw) for raw in records]
        own_terms = [t for t, e in enumerate(entries, 1) if me.encode() in e.raw and e.record.member(me)]
        remains = _salvage(path.read_bytes() if path.exists() else b"")
        _check_source(entries, own_terms, remains)
        kept = directory.make_aside(folder) / directory.LOG_FILE if path.exists() else None
        if kept:
            os.link(path, kept)
            files.sync_folder(kept.parent)
        writes = [LogWrite(term, [entry], 0, 0) for term, entry in enumerate(entries, 1)]
        writes.append(LogWrite(len(entries) + 1, (), own_terms[-1], remains.lost_term))
        files.write_whole(path, EMPTY_LOG + b"".join(map(frames.encode_frame, writes)))
        return kept


def _salvage(data: bytes) -> _Remains:
    headers = list(frames.search_headers(data))
    served_term = max((header.served_term for _, header in headers), default=0)
    lost_term = max((header.lost_term for _, header in headers), default=0)
    for offset, header in reversed(headers):
        if header.first_term <= served_term and (body := frames.body_at(data, offset, header)):
            served = frames.decode_body(body)[: served_term - header.first_term + 1]
            return _Remains(served_term, lost_term, served[-1].record)
    return _Remains(served_term, lost_term, None)


def _check_source(entries: list[Entry], own_terms: list[int], remains: _Remains) -> None:
    served_term, _, record = remains
    if not own_terms:
        raise WrongState("The healthy node has no epoch with this node in it; ask a node of its own cluster.")
    if len(entries) < served_term:
        raise WrongState(
            f"The healthy node's log ends at term {len(entries)}, and this one served term {served_term}; "
            "ask a node that ran later."
        )
    if served_term and served_term not in own_terms:
        raise WrongState(
            f"The healthy node has another term {served_term} than this node served; ask another."
        )
    if record and lineage_at(entries[-1].record.lineage, record.term) != record.lineage:
        raise WrongState("The healthy node is on the other side of a forced start; ask another.")
