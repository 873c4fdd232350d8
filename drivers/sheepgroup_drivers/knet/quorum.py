"""Which sets of members may decide a view or renew a lease."""

from collections.abc import Iterable, Sequence, Set

from sheepgroup_drivers.knet.messages import Member, Standing

Voters = tuple[int, ...]
"""The ranks of the members that vote, oldest first."""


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
    """As in Raft's joint consensus: while the voters change, a majority of both old and new is needed."""
    return not any(votes_lacking(voters, present) for voters in voter_sets)
