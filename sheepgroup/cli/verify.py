"""`sheepgroup epoch verify`: checks logs, and says what a start from them would do."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from sheepgroup.cli.compare_logs import Directory, LogComparison, compare_logs
from sheepgroup.cli.formatting import AnyNode, names, nodes_json
from sheepgroup.cli.output import count, listed, say, say_prose, say_table
from sheepgroup.errors import Damaged
from sheepgroup.group.gather import History
lazy from sheepgroup.client import Client

_COLUMNS = ("dir", "name", "epoch", "term", "state")


@dataclass
class Verdict:
    problems: list[str] = field(default_factory=list)
    findings: list[str] = field(default_factory=list)
    missing: Sequence[AnyNode] = ()
    epoch: int = 0
    directories: list[dict[str, object]] = field(default_factory=list)

    def as_json(self) -> dict[str, object]:
        return {
            "ok": not self.problems,
            "missing": nodes_json(self.missing),
            "epoch": self.epoch,
            "problems": self.problems,
            "findings": self.findings,
            "directories": self.directories,
        }

    def say(self) -> None:
        for problem in self.problems:
            say_prose(problem, "PROBLEM:", "red")
        if not self.problems:
            say_prose("Every record is sound, and there is one history.", "OK:", "green")
        for finding in self.findings:
            say_prose(finding)
        if self.directories:
            say()
            rows = ([row[column] or "" for column in _COLUMNS] for row in self.directories)
            say_table([column.upper() for column in _COLUMNS], rows)


def verify_node(client: Client) -> Verdict:
    """The node checks each checksum as it reads, so the chain is what remains."""
    found = client.info()
    verdict = Verdict(missing=[absentee.node for absentee in found.missing], epoch=found.last.epoch)
    term, parent_hash = 0, b""
    try:
        for record in (record for batch in client.epoch_batches() for record in batch.epochs):
            if (record.term, record.parent_hash) != (term + 1, parent_hash):
                raise Damaged(f"Record {term + 1} of {found.node.name} does not follow from the one before.")
            term, parent_hash = record.term, record.hash
    except Damaged as error:
        verdict.problems.append(str(error))
    verdict.findings = [
        f"Read {count(term, 'record')} from {found.node.name} alone; to compare nodes, give --dir for each.",
        found.reason,
    ]
    return verdict


def verify_directories(folders: Sequence[Path]) -> Verdict:
    verdict = Verdict()
    sound: dict[Path, Directory] = {}
    for folder in folders:
        try:
            directory = Directory(folder)
            directory.log.verify()
            sound[folder] = directory
        except Damaged as error:
            verdict.problems.append(str(error))
    found = compare_logs(list(sound.values()))
    verdict.problems += found.forks()
    if found.gathering.histories:
        history = found.gathering.histories[0]
        verdict.epoch, verdict.missing = history.last.record.epoch, history.missing
        verdict.findings += _start_forecast(history, list(sound.values()))
    elif sound:
        verdict.findings.append("No cluster has run on these directories.")
    verdict.findings += _oddities(list(sound.values()))
    verdict.directories = [_row(folder, sound.get(folder), found) for folder in folders]
    return verdict


def _start_forecast(history: History, directories: list[Directory]) -> list[str]:
    last = history.last.record
    holders = [
        d for d in directories if d.log.last_term >= last.term and d.log.entry(last.term) == history.last
    ]
    lines = [
        f"The newest is epoch {last.epoch} (term {last.term}), in {listed(str(d.folder) for d in holders)}."
    ]
    if history.complete:
        lines.append(f"All its members are here ({names(last.members)}), so these would start by themselves.")
    if history.absent:
        lines.append(f"To start, these directories need {names(history.absent, most=100)} to come back.")
    if history.lost_state:
        lines.append(
            f"The record of epoch {last.epoch} is lost from {names(history.lost_state)}, as when an old "
            "backup is restored; a start would wait for the newer directory."
        )
    if history.ambiguous:
        lines.append("Another record may have run in its place; only the nodes that are away can tell.")
    return lines


def _oddities(directories: list[Directory]) -> list[str]:
    lines, first_seen = [], dict[str, Directory]()
    for directory in directories:
        if (twin := first_seen.setdefault(directory.identity.id, directory)) is not directory:
            lines.append(
                f"{twin.folder} and {directory.folder} are copies of one node; start only the newer."
            )
        if directory.log.restored_bytes:
            lines.append(
                f"The log in {directory.folder} lacks its end, which a start restores from its copy."
            )
        elif directory.log.torn_bytes:
            lines.append(f"{directory.folder} ends in a write that was cut short, which does no harm.")
    return lines


def _row(folder: Path, directory: Directory | None, found: LogComparison) -> dict[str, object]:
    if directory is None:
        return dict.fromkeys((*_COLUMNS, "id")) | {"dir": str(folder), "state": "damaged"}
    return {
        "dir": str(folder),
        "name": directory.name,
        "id": directory.identity.id,
        "epoch": directory.last_number(),
        "term": directory.last_term,
        "state": _state(directory, found),
    }


def _state(directory: Directory, found: LogComparison) -> str:
    branch = next(branch for branch in found.branches if directory in branch.holders)
    if branch is not found.branches[0]:
        return "forked" if branch.shared_terms else "foreign"
    if not directory.log.last_term or not found.gathering.histories:
        return "blank"
    last = found.gathering.histories[0].last
    has_last = directory.log.last_term >= last.record.term and directory.log.entry(last.record.term) == last
    return "newest" if has_last else "behind"
