"""What several nodes' directories say together: which is newest, where they fork, and who is missing."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from sheepgroup.cli.formatting import name_order
from sheepgroup.cli.history import DirectoryHistory
from sheepgroup.cli.output import iso_time, listed
from sheepgroup.disk.directory import Identity, read_identity, read_log
from sheepgroup.group.gather import Gathering, gather
from sheepgroup.group.log import hash_at, tip_of
from sheepgroup.group.records import Start


class Directory(DirectoryHistory):
    def __init__(self, folder: Path) -> None:
        self.identity: Identity = read_identity(folder)
        super().__init__(folder, read_log(folder))
        log = self.log
        recorded = (
            log.entry(term).record.member(self.identity.id)
            for term in (log.last_term, log.served_term)
            if term
        )
        self.name = next((member.name for member in recorded if member), self.identity.first_name)

    def shared_terms(self, other: Directory) -> int:
        """How many served records the two have in common. A hash vouches for all before it."""
        terms = range(1, min(self.last_term, other.last_term) + 1)
        return bisect_left(terms, True, key=lambda t: hash_at(self.log, t) != hash_at(other.log, t))


@dataclass
class Branch:
    """A history that no other directory goes beyond, and the directories that hold a part of it."""

    newest: Directory
    shared_terms: int
    """With the first branch."""
    holders: list[Directory] = field(default_factory=list)

    @property
    def names(self) -> str:
        return listed(sorted((directory.name for directory in self.holders), key=name_order), most=5)


@dataclass(frozen=True)
class LogComparison:
    branches: list[Branch]
    """The one that a start would choose comes first."""
    gathering: Gathering

    def fork_term(self, branch: Branch) -> int | None:
        """The first record in which the branch differs from another of its cluster."""
        others = self.branches[1:] if branch is self.branches[0] else [branch]
        return min((other.shared_terms + 1 for other in others if other.shared_terms), default=None)

    def forks(self) -> list[str]:
        return [_describe_fork(self.branches[0], other) for other in self.branches[1:]]


def compare_logs(directories: Sequence[Directory]) -> LogComparison:
    # Of several copies of one node's directory, the newest stands for it.
    oldest_first = sorted(directories, key=lambda directory: (directory.log.last_term, directory.last_term))
    nodes = {directory.identity.id: directory for directory in oldest_first}
    ends = [e for d in nodes.values() for e in d.log.entries(max(1, d.log.last_term - 1))]
    gathering = gather(
        {id_: tip_of(d.log) for id_, d in nodes.items()}, {entry.hash: entry for entry in ends}
    )
    chosen = gathering.histories[0].holders if gathering.histories else []
    branches: list[Branch] = []
    for directory in sorted(directories, key=lambda d: -d.last_term):
        if not any(_lies_on(directory, branch) for branch in branches):
            branches.append(Branch(directory, 0))
    branches.sort(key=lambda branch: not any(_lies_on(nodes[id_], branch) for id_ in chosen))
    for directory in directories:
        next(branch for branch in branches if _lies_on(directory, branch)).holders.append(directory)
    for branch in branches:
        branch.shared_terms = branch.newest.shared_terms(branches[0].newest)
    return LogComparison(branches, gathering)


def _lies_on(directory: Directory, branch: Branch) -> bool:
    return directory.shared_terms(branch.newest) == directory.last_term


def _describe_fork(first: Branch, other: Branch) -> str:
    if not other.shared_terms:
        return f"{other.names} and {first.names} belong to different clusters."
    parting = first.newest.record(other.shared_terms)
    sides = "; ".join(_describe_side(branch, other.shared_terms + 1) for branch in (first, other))
    return f"The histories fork after epoch {parting.epoch} (term {parting.term}): {sides}."


def _describe_side(branch: Branch, first_term: int) -> str:
    entry = branch.newest.log.entry(first_term).record
    forced = f" from a start forced by {entry.ordered_by} at {iso_time(entry.time_ms)}"
    return f"{branch.names} went on to epoch {branch.newest.last_number()}" + (
        forced if entry.start is Start.FORCED else ""
    )
