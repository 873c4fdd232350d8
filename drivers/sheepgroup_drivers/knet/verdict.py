"""Whom the next view leaves out. Every member works it out, so that they agree on who leads the ballot."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence, Set

from sheepgroup.driver import Departure
from sheepgroup_drivers.knet.suspicion import Opinion, Opinions

Reports = Mapping[int, Opinions]
"""The opinions of this member, and of those that it hears."""


def unheard(me: int, reports: Reports) -> list[int]:
    """Those whom nobody hears, and who have had their time or whose port refuses everyone."""
    levels = {place: [opinions.get(place, 0) for opinions in reports.values()] for place in reports[me]}
    return [
        place
        for place, said in levels.items()
        if min(said) >= (Opinion.LATE if max(said) >= Opinion.SILENT else Opinion.UNREACHABLE)
    ]


def odd_ones_out(
    reports: Reports, gone: Set[int], blame: Callable[[int], object], spared: int | None
) -> list[int]:
    """Few members without whom the rest hear each other: first the one with the most bad links.

    `blame` decides between members that have as many, and is greater for the one that goes.
    """
    doubtful, broken = set(), set()
    for author, opinions in reports.items():
        for place, level in opinions.items():
            if author not in gone and place not in gone and author != place:
                doubtful.add(link := frozenset((author, place)))
                if level >= Opinion.SILENT:
                    broken.add(link)
    chosen = []
    while broken:
        bad_links = Counter(place for link in doubtful for place in link)
        suspects = {place for link in broken for place in link} - {spared}
        chosen.append(worst := max(suspects, key=lambda place: (bad_links[place], blame(place))))
        doubtful = {link for link in doubtful if worst not in link}
        broken &= doubtful
    return chosen


def expelled(
    requests: Mapping[int, Sequence[int]], late: Set[int], losses: Mapping[int, Departure]
) -> list[int]:
    """Older members are heard first, and the expelled not at all.

    While a member is late it holds up the stream, and makes everyone else look idle: then only it can go.
    """
    chosen: list[int] = []
    for author in sorted(requests):
        if author not in chosen and losses.get(author, Departure.GOODBYE) is Departure.GOODBYE:
            chosen += [place for place in requests[author] if not late or place in late]
    return chosen
