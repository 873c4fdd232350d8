"""The range of lock tokens that a record reserves.

A token is a rank of 9 bits, which each forced start raises, followed by a counter. A start moves the counter
up to the wall clock, so that a cluster restored from backups does not hand out a token twice.
"""

from sheepgroup.group.records import Record

COUNT_BITS = 54
MAX_RANK = (1 << 63 - COUNT_BITS) - 1
RESERVED = 1 << 20
"""Tokens per record. The clock moves as far in a quarter of a second, so it stays ahead of the counter."""

_ORIGIN_MS = 1_577_836_800_000  # 2020
_PER_MS = 1 << 12
_LAST_COUNT = 3 << COUNT_BITS - 2
"""Reached in 2124. A later clock is taken to be wrong, since it would leave too few tokens."""
_SLACK = 60_000 * _PER_MS


def limit_of(record: Record) -> int:
    """Above every token that was granted up to the end of this record's term."""
    # Format 1 wrote no limit: its tokens were the forced starts, 30 bits of term, and 24 of a count.
    return record.token_limit or (record.forced_starts << COUNT_BITS) + (record.term + 1 << 24)


def limit_at_start(
    earlier_limit: int, forced_starts: int, time_ms: int, chance: bytes, *, forced: bool
) -> int:
    """The token limit of a format or a cold start. `chance` is random bytes."""
    rank, count = divmod(earlier_limit, 1 << COUNT_BITS)
    rank = min(max(rank + forced, forced_starts), MAX_RANK)
    clock = (time_ms - _ORIGIN_MS) * _PER_MS
    if count - _SLACK <= clock < _LAST_COUNT:
        count = max(count, clock)
    else:
        # The clock is unusable. A random step makes it unlikely that two starts from the same backup hand out
        # the same tokens.
        count += int.from_bytes(chance[:4])
    return (rank << COUNT_BITS) + count + RESERVED
