"""Which sets of members may decide a view or renew a lease.

A quorum is a majority of the voters. That survives the loss of any zone, unless one has half the voters or
more. Only then, and with three zones or more, it is a majority of the zones, each by a majority of its own.
Two such quorums share a zone, and so a voter. Used always, that rule would survive fewer losses of nodes.
"""

from collections.abc import Hashable, Iterable, Mapping, Sequence, Set

from msgspec import Struct

from sheepgroup.driver import INCARNATION_BYTES, Incarnation
from sheepgroup_drivers.knet.messages import Member, Standing

Ranks = tuple[int, ...]


class Voters(Struct, frozen=True):
    ranks: Ranks
    """Oldest first."""
    zones: tuple[Ranks, ...] = ()
    """The same ranks by zone, the oldest voter's first. Empty unless zones are counted."""


def zones_to_count[T](zone_of: Mapping[T, Hashable]) -> tuple[tuple[T, ...], ...]:
    """The voters grouped by zone, or nothing if a plain majority is to be counted."""
    zones: dict[Hashable, list[T]] = {}
    for voter, zone in zone_of.items():
        zones.setdefault(zone, []).append(voter)
    if len(zones) < 3 or 2 * max(map(len, zones.values())) < len(zone_of):
        return ()
    return tuple(map(tuple, zones.values()))


def pack_admitted(admitted: Set[Incarnation], zones: Mapping[Incarnation, str]) -> tuple[bytes, ...]:
    """The value of `Standing.admitted`."""
    voters = sorted(admitted)
    counted = zones_to_count({voter: zones.get(voter) or voter for voter in voters})
    return (*voters, *(voter + bytes([number]) for number, zone in enumerate(counted) for voter in zone))


def voters_of(members: Sequence[Member], standing: Standing) -> Voters:
    """The admitted members; everyone, as long as none of them is admitted.

    A view inherits a standing that may list members who have left, so the need for zones is tested anew.
    """
    admitted = set(standing.admitted)
    numbers = {entry[:-1]: entry[-1] for entry in standing.admitted if len(entry) > INCARNATION_BYTES}
    zone_of = {
        rank: numbers.get(member.incarnation, member.incarnation)
        for rank, member in enumerate(members)
        if member.incarnation in admitted
    }
    return Voters(tuple(zone_of or range(len(members))), zones_to_count(zone_of))


def majority_lacking(ranks: Ranks, present: Set[int]) -> int:
    """A majority is needed; exactly half will do if it holds the oldest."""
    needed = (len(ranks) + 1) // 2 if ranks[0] in present else len(ranks) // 2 + 1
    return max(0, needed - len(present & set(ranks)))


def votes_lacking(voters: Voters, present: Set[int]) -> int:
    if not voters.zones:
        return majority_lacking(voters.ranks, present)
    lacking = [majority_lacking(zone, present) for zone in voters.zones]
    zones_present = {number for number, votes in enumerate(lacking) if not votes}
    zones_lacking = majority_lacking(tuple(range(len(lacking))), zones_present)
    return sum(sorted(filter(None, lacking))[:zones_lacking])


def is_quorum(voter_sets: Iterable[Voters], present: Set[int]) -> bool:
    """As in Raft's joint consensus: while the voters change, a majority of both old and new is needed."""
    return not any(votes_lacking(voters, present) for voters in voter_sets)
