"""Tokens across starts, under any clock."""

from datetime import UTC, datetime
from random import Random

import pytest

from sheepgroup.group.records import Branch, Record, Start
from sheepgroup.group.tokens import MAX_RANK, RESERVED, limit_at_start, limit_of


def start(earlier, year, seed=0, forced=False):
    time_ms = int(datetime(year, 1, 1, tzinfo=UTC).timestamp()) * 1000
    return limit_at_start(earlier, 0, time_ms, Random(seed).randbytes(16), forced=forced)


def test_they_grow_and_keep_to_63_bits_whatever_the_clock_says():
    chance, limit, forced_starts = Random(0), 0, 0
    for seed in range(5000):
        forced = forced_starts < MAX_RANK and chance.random() < 0.2
        forced_starts += forced
        earlier, limit = limit, start(limit, chance.choice((1970, 2027, 2123, 2200, 9999)), seed, forced)
        assert earlier <= limit - RESERVED and limit < 2**63
    assert forced_starts == MAX_RANK


@pytest.mark.parametrize("year", [1970, 2027, 2080, 2200])
def test_without_a_forced_start_they_are_exact_as_floating_point_numbers(year):
    assert start(start(0, 2027), year) < 2**53


@pytest.mark.parametrize(("backup_year", "year"), [(2027, 1970), (2027, 2200), (2040, 2027)])
def test_starts_from_one_backup_do_not_overlap_though_the_clock_is_of_no_use(backup_year, year):
    one, other = (start(start(0, backup_year), year, seed) for seed in (1, 2))
    assert abs(one - other) > RESERVED


def test_a_forced_start_outranks_all_that_the_side_which_it_left_out_does_later():
    common = start(0, 2027)
    assert start(common, 1970, forced=True) - RESERVED > start(common, 2123)


@pytest.mark.parametrize("forced_starts", [0, 3])
def test_they_begin_above_those_of_format_1(forced_starts):
    lineage, term = (Branch(1, "c"),) * (forced_starts + 1), 10**8
    record = Record(term, 1, b"", lineage, 1, (), 0, Start.NONE, "", (), 3)
    last_token = (forced_starts << 30 | term) << 24 | 0xFFFFFF
    assert start(limit_of(record), 2027) - RESERVED > last_token
