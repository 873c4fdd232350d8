"""An epoch log to read, whether from a node or from a directory, with equal epoch numbers folded."""

import time
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter
from pathlib import Path

from sheepgroup.cli.formatting import AnyNode, nodes_json, status_word
from sheepgroup.cli.output import count, iso_time, say_to_stderr
from sheepgroup.disk.directory import LOG_FILE, read_log
from sheepgroup.disk.epoch_log import EpochLog
from sheepgroup.errors import SheepgroupError
from sheepgroup.group.records import Entry, Record, Start
from sheepgroup.rpc import group_pb2
lazy from sheepgroup.client import Client

Activation = Record | group_pb2.Epoch
"""One record of the log, as it is stored or as a watch tells it. The two have the same fields."""

_RECORDS_AT_ONCE = 256
_POLL_S = 0.2
_CAUSES_SHOWN = 3


def start_of(record: Activation) -> Start:
    if isinstance(record, Record):
        return record.start
    return Start[group_pb2.Start.Name(record.start).removeprefix("START_")]


def is_restart(record: Activation) -> bool:
    """Whether the cluster or a member started anew, as against a removal, a failed join or a new setting."""
    return start_of(record) is not Start.NONE or any(change.kind == "rejoined" for change in record.changes)


@dataclass(slots=True)
class Epoch:
    """The records that share an epoch number: the one that began it, and then restarts and the like."""

    records: Sequence[Activation]

    @property
    def first(self) -> Activation:
        return self.records[0]

    @property
    def number(self) -> int:
        return self.first.epoch

    @property
    def members(self) -> Sequence[AnyNode]:
        """With the names and addresses that they had last."""
        return self.records[-1].members

    def summary(self) -> str:
        restarts = [record for record in self.records[1:] if is_restart(record)]
        others = Counter(
            record.cause
            for record in self.records[1:]
            if not is_restart(record) or any(change.kind == "removed" for change in record.changes)
        )
        later = [cause + (f", {times} times" if times > 1 else "") for cause, times in others.items()]
        if len(later) > _CAUSES_SHOWN:
            later[_CAUSES_SHOWN:] = [f"{len(later) - _CAUSES_SHOWN} more"]
        if restarts:
            forced = sum(start_of(record) is Start.FORCED for record in restarts)
            later.append(count(len(restarts), "restart") + (f", {forced} forced" if forced else ""))
        return self.first.cause + (f"; then {'; '.join(later)}" if later else "")

    def as_json(self) -> dict[str, object]:
        return {
            "epoch": self.number,
            **_record_json(self.first),
            "members": nodes_json(self.members),
            "restarts": [_record_json(record) for record in self.records[1:]],
        }


def _record_json(record: Activation) -> dict[str, object]:
    return {
        "term": record.term,
        "time": iso_time(record.time_ms),
        "cause": record.cause,
        "start": start_of(record),
        "ordered_by": record.ordered_by,
        "changes": [{"name": c.name, "id": c.id, "kind": c.kind, "detail": c.detail} for c in record.changes],
        "set_aside": [{"name": c.name, "id": c.id, "reason": c.detail} for c in record.set_aside],
    }


def fold(records: Iterable[Activation]) -> Iterator[Epoch]:
    return (Epoch(list(alike)) for _, alike in groupby(records, attrgetter("epoch")))


class RecordSource(ABC):
    last_term: int
    """The last record that the node has served."""

    @abstractmethod
    def records(self, first_term: int, last_term: int) -> Iterator[Activation]: ...

    @abstractmethod
    def follow(self) -> Iterator[Activation]:
        """The records after `last_term`, as they come."""

    def record(self, term: int) -> Activation:
        [found] = self.records(term, term)
        return found

    def last_number(self) -> int:
        return self.record(self.last_term).epoch if self.last_term else 0

    def first_term_of(self, number: int) -> int:
        terms = range(1, self.last_term + 1)
        return bisect_left(terms, number, key=lambda term: self.record(term).epoch) + 1

    def epoch(self, number: int) -> Epoch:
        if not 1 <= number <= (last := self.last_number()):
            known = f"the last is {last}" if last else "the log is empty"
            raise SheepgroupError(f"There is no epoch {number}; {known}.")
        return Epoch(list(self.records(self.first_term_of(number), self.first_term_of(number + 1) - 1)))

    def oldest_first(self, first_term: int = 1) -> Iterator[Epoch]:
        return fold(self.records(first_term, self.last_term))

    def newest_first(self) -> Iterator[Epoch]:
        backwards = (
            record
            for last in range(self.last_term, 0, -_RECORDS_AT_ONCE)
            for record in reversed(list(self.records(max(1, last - _RECORDS_AT_ONCE + 1), last)))
        )
        return (Epoch(epoch.records[::-1]) for epoch in fold(backwards))


class NodeHistory(RecordSource):
    def __init__(self, client: Client) -> None:
        self._client = client
        with client.watch() as events:
            self.last_term = next(event.state.term for event in events if event.HasField("state"))

    def records(self, first_term: int, last_term: int) -> Iterator[Record]:
        if first_term <= last_term:
            with self._client.copy_log(first_term, last_term) as batches:
                for batch in batches:
                    yield from [Entry(raw).record for raw in batch.records]

    def follow(self) -> Iterator[Activation]:
        told = "running"
        with self._client.watch(self.last_term + 1) as events:
            for event in events:
                if event.HasField("epoch"):
                    yield event.epoch
                elif (status := status_word(event.state.status)) not in (told, "changing"):
                    # Silence must not pass for a cluster in which nothing happens.
                    say_to_stderr(f"{status.upper()}: {event.state.reason}")
                    told = status


class DirectoryHistory(RecordSource):
    def __init__(self, folder: Path, log: EpochLog) -> None:
        self.folder = folder
        self.log = log
        self.last_term = log.served_term

    def records(self, first_term: int, last_term: int) -> Iterator[Record]:
        return (entry.record for entry in self.log.entries(first_term, last_term))

    def follow(self) -> Iterator[Activation]:
        told_term, read_at = self.last_term, None
        while True:
            file = (self.folder / LOG_FILE).stat()
            if (file.st_size, file.st_mtime_ns) != read_at:
                read_at = file.st_size, file.st_mtime_ns
                now = DirectoryHistory(self.folder, read_log(self.folder))
                yield from now.records(told_term + 1, now.last_term)
                told_term = max(told_term, now.last_term)
            time.sleep(_POLL_S)
