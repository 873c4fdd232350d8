import itertools

import pytest

from sheepgroup_drivers.knet.messages import Member, Standing
from sheepgroup_drivers.knet.quorum import Voters, is_quorum, pack_admitted, voters_of, votes_lacking


def sides(ranks):
    return [set(side) for count in range(len(ranks) + 1) for side in itertools.combinations(ranks, count)]


def voters_in(zones, gone=()):
    """One voter for each letter, which is its zone."""
    members = [Member(bytes([rank]) * 16, b"", 0, "", (), 3.0) for rank in range(len(zones))]
    zone_of = {member.incarnation: zone for member, zone in zip(members, zones, strict=True)}
    standing = Standing(pack_admitted(zone_of.keys(), zone_of))
    return voters_of([member for rank, member in enumerate(members) if rank not in gone], standing)


@pytest.mark.parametrize("size", range(1, 9))
def test_of_any_two_sides_exactly_one_is_a_quorum(size):
    voters = Voters(tuple(range(1, size + 1)))
    for side in sides(voters.ranks):
        assert is_quorum([voters], side | {0}) != is_quorum([voters], set(voters.ranks) - side)


@pytest.mark.parametrize(
    ("voters", "present", "lacking"), [(3, {1}, 1), (4, {0}, 1), (4, {1}, 2), (4, {1, 2}, 1), (5, {0}, 2)]
)
def test_lacking_votes_are_counted_with_the_oldests_casting_vote(voters, present, lacking):
    assert votes_lacking(Voters(tuple(range(voters))), present) == lacking


def test_a_change_of_voters_needs_both_the_old_and_the_new():
    voter_sets = [Voters((0,)), Voters((0, 1, 2))]
    assert [is_quorum(voter_sets, side) for side in ({0}, {1, 2}, {0, 2})] == [False, False, True]


def test_with_any_zones_exactly_one_of_two_sides_is_a_quorum_and_one_zone_of_three_may_be_lost():
    for size in range(3, 7):
        for rest in itertools.product("abcd", repeat=size - 1):
            zones = ("a", *rest)
            voters, everyone = [voters_in(zones)], set(range(size))
            for side in sides(range(1, size)):
                assert is_quorum(voters, side) != is_quorum(voters, everyone - side), (zones, side)
            for lost in set(zones) if len(set(zones)) > 2 else ():
                assert is_quorum(voters, {rank for rank in everyone if zones[rank] != lost}), (zones, lost)


def test_zones_are_counted_only_while_one_of_three_or_more_has_half_the_voters_that_are_left():
    assert voters_in("abac").zones == ((0, 2), (1,), (3,))
    assert voters_in("aabbc").zones == voters_in("aaab").zones == voters_in("abac", gone=[3]).zones == ()
