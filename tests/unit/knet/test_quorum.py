import itertools

import pytest

from sheepgroup_drivers.knet.quorum import is_quorum, votes_lacking


@pytest.mark.parametrize("size", range(1, 9))
def test_of_any_two_sides_exactly_one_is_a_quorum(size):
    voters = tuple(range(1, size + 1))
    for count in range(size + 1):
        for side in map(set, itertools.combinations(voters, count)):
            assert is_quorum([voters], side | {0}) != is_quorum([voters], set(voters) - side)


@pytest.mark.parametrize(
    ("voters", "present", "lacking"), [(3, {1}, 1), (4, {0}, 1), (4, {1}, 2), (4, {1, 2}, 1), (5, {0}, 2)]
)
def test_lacking_votes_are_counted_with_the_oldests_casting_vote(voters, present, lacking):
    assert votes_lacking(tuple(range(voters)), present) == lacking


def test_a_change_of_voters_needs_both_the_old_and_the_new():
    voter_sets = [(0,), (0, 1, 2)]
    assert [is_quorum(voter_sets, side) for side in ({0}, {1, 2}, {0, 2})] == [False, False, True]
