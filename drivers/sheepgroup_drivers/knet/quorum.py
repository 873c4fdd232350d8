"""Who must agree to a view, or vouch for a lease."""

from collections.abc import Iterable, Sequence, Set

from sheepgroup_drivers.knet.messages import Member, Standing

Voters = tuple[int, ...]
"""Places in the roster, oldest first."""


def voters_of(members: Sequence[Member], standing: Standing) -> Voters:
    """The admitted members; everyone, as long as none of them is admitted."""
    admitted = set(standing.admitted)
    ranks = tuple(rank for rank, member in enumerate(members) if member.incarnation in admitted)
    return ranks or tuple(range(len(members)))


def votes_lacking(voters: Voters, present: Set[int]) -> int:
    """A majority is needed; exactly half will do if it holds the oldest."""
    needed = (len(voters) + 1) // 2 if voters[0] in present else len(voters) // 2 + 1
    return max(0, needed - len(present & set(voters)))


def is_quorum(voter_sets: Iterable[Voters], present: Set[int]) -> bool:
    """While a change of voters is under way, a quorum is one of the old voters and of the new."""
    return not any(votes_lacking(voters, present) for voters in voter_sets)
