"""Which members the next view leaves out. Every member computes this, so that they agree on who proposes."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence, Set

from sheepgroup.driver import Departure
from sheepgroup_drivers.knet.failure_detector import Suspicion, Suspicions

Reports = Mapping[int, Suspicions]
"""The suspicions of this member and of each member that it hears, by the reporter's rank."""


def unreachable_by_all(me: int, reports: Reports, watches: Callable[[int, int], bool]) -> list[int]:
    """The members that all their watchers suspect, if one has timed them out or their port refuses all."""
    levels = {
        rank: [said.get(rank, 0) for author, said in reports.items() if author == me or watches(author, rank)]
        for rank in reports[me]
    }
    return [
        rank
        for rank, said in levels.items()
        if min(said) >= (Suspicion.LATE if max(said) >= Suspicion.SILENT else Suspicion.UNREACHABLE)
    ]


def break_bad_links(
    reports: Reports, gone: Set[int], tie_break: Callable[[int], object], spared: int | None
) -> list[int]:
    """Picks members to drop until the rest all hear each other: first the one with most bad links.

    Among equals, the one with the greatest `tie_break` goes.
    """
    suspect_links, broken = set(), set()
    for author, suspicions in reports.items():
        for rank, level in suspicions.items():
            if author not in gone and rank not in gone and author != rank:
                suspect_links.add(link := frozenset((author, rank)))
                if level >= Suspicion.SILENT:
                    broken.add(link)
    chosen = []
    while broken:
        bad_links = Counter(rank for link in suspect_links for rank in link)
        suspects = {rank for link in broken for rank in link} - {spared}
        chosen.append(worst := max(suspects, key=lambda rank: (bad_links[rank], tie_break(rank))))
        suspect_links = {link for link in suspect_links if worst not in link}
        broken &= suspect_links
    return chosen


def expelled(
    requests: Mapping[int, Sequence[int]], late: Set[int], departures: Mapping[int, Departure]
) -> list[int]:
    """The members to expel. Requests count oldest first, and those of an expelled member are ignored.

    A late member holds up the log and makes healthy ones look idle, so while any is late only the late are
    expelled.
    """
    chosen: list[int] = []
    for author in sorted(requests):
        if author not in chosen and departures.get(author, Departure.GOODBYE) is Departure.GOODBYE:
            chosen += [rank for rank in requests[author] if not late or rank in late]
    return chosen
