"""Whom the next view leaves out. Every member works it out, so that they agree on who leads the ballot."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence, Set

from sheepgroup.driver import Departure
from sheepgroup_drivers.knet.failure_detector import Suspicion, Suspicions

Reports = Mapping[int, Suspicions]
"""The opinions of this member, and of those that it hears."""


def unreachable_by_all(me: int, reports: Reports) -> list[int]:
    """Those whom nobody hears, and who have had their time or whose port refuses everyone."""
    levels = {rank: [suspicions.get(rank, 0) for suspicions in reports.values()] for rank in reports[me]}
    return [
        rank
        for rank, said in levels.items()
        if min(said) >= (Suspicion.LATE if max(said) >= Suspicion.SILENT else Suspicion.UNREACHABLE)
    ]


def break_bad_links(
    reports: Reports, gone: Set[int], tie_break: Callable[[int], object], spared: int | None
) -> list[int]:
    """Few members without whom the rest hear each other: first the one with the most bad links.

    `tie_break` decides between members that have as many, and is greater for the one that goes.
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
    """Older members are heard first, and the expelled not at all.

    While a member is late it holds up the stream, and makes everyone else look idle: then only it can go.
    """
    chosen: list[int] = []
    for author in sorted(requests):
        if author not in chosen and departures.get(author, Departure.GOODBYE) is Departure.GOODBYE:
            chosen += [rank for rank in requests[author] if not late or rank in late]
    return chosen
