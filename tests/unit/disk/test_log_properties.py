"""Whatever happens to the log's bytes, it reads as it was, or less its last write, or says it is damaged."""

from random import Random

from hypothesis import given, settings
from hypothesis import strategies as st

from sheepgroup.disk.epoch_log import EpochLog
from sheepgroup.errors import Damaged
from sheepgroup.group.log import LogWrite
from sheepgroup.group.records import Entry
from simulators.group.disk import Interrupted, SimulatedFile

seeded = settings(derandomize=True, deadline=None, database=None)


@st.composite
def histories(draw):
    """Writes that append, replace an unserved tail, or mark a record served."""
    writes, last, served = [], 0, 0
    for _ in range(draw(st.integers(1, 6))):
        if last > served and draw(st.booleans()):
            served = last
            writes.append(LogWrite(last + 1, (), served, 0))
        else:
            first = draw(st.integers(served + 1, last + 1))
            raws = draw(st.lists(st.binary(min_size=1, max_size=80), min_size=1, max_size=3))
            last = first + len(raws) - 1
            writes.append(LogWrite(first, [Entry(raw) for raw in raws], served, 0))
    return writes


def expected(writes):
    raws, served = [], 0
    for write in writes:
        raws[write.first_term - 1 :] = [entry.raw for entry in write.entries]
        served = write.served_term
    return raws, served


def written(writes, seed=0):
    file = SimulatedFile(Random(seed))
    log, ends = EpochLog(file, "log"), [file.size()]
    for write in writes:
        log.commit(log.store(write))
        ends.append(file.size())
    return file, log, ends


def contents(log):
    return [entry.raw for entry in log.entries()], log.served_term


def read(content):
    try:
        return contents(EpochLog(SimulatedFile(Random(0), content), "the log"))
    except Damaged as damage:
        assert str(damage).startswith("the log ")
        return Damaged


@seeded
@given(histories())
def test_a_log_reads_back_as_written(writes):
    file, log, _ = written(writes)
    assert contents(log) == read(file.durable) == expected(writes)


@settings(seeded, max_examples=30)
@given(histories())
def test_any_truncation_is_a_dropped_tail_or_reported(writes):
    file, _, ends = written(writes)
    last_with_records = max(index for index, write in enumerate(writes) if write.entries)
    for size in range(file.size()):
        whole = sum(end <= size for end in ends) - 1
        if whole == len(writes) - 1:
            assert read(file.durable[:size]) == expected(writes[:-1])
        elif whole < last_with_records:
            assert read(file.durable[:size]) is Damaged
        else:
            assert read(file.durable[:size]) in (expected(writes[:whole]), Damaged)


@settings(seeded, max_examples=30)
@given(histories(), st.integers(1, 255))
def test_any_flipped_byte_is_harmless_a_dropped_tail_or_reported(writes, flip):
    file, _, ends = written(writes)
    for offset in range(file.size()):
        damaged = bytearray(file.durable)
        damaged[offset] ^= flip
        if offset < ends[0]:
            assert read(bytes(damaged)) in (expected(writes), Damaged)
        elif offset < ends[-2]:
            assert read(bytes(damaged)) is Damaged
        else:
            assert read(bytes(damaged)) == expected(writes[:-1])


@settings(seeded, max_examples=300)
@given(histories(), st.lists(st.integers(0, 4), min_size=1, max_size=3), st.integers(0, 1000))
def test_power_cuts_during_a_write_lose_at_most_that_write(writes, cuts, seed):
    file, log, _ = written(writes[:-1], seed)
    for calls in cuts:
        file.calls_left = calls
        try:
            log.store(writes[-1])
        except Interrupted:
            allowed = [expected(writes[:-1]), expected(writes)]
        else:
            allowed = [expected(writes)]
        file.lose_power()
        log = EpochLog(file, "log")
        assert contents(log) in allowed
        if contents(log) == expected(writes):
            return
    file.calls_left = float("inf")
    log.store(writes[-1])
    assert read(file.durable) == expected(writes)


def test_the_simulated_disk_loses_and_tears_only_what_was_not_synced():
    outcomes = set()
    for seed in range(50):
        file = SimulatedFile(Random(seed), b"")
        file.write(0, b"synced")
        file.sync()
        file.write(6, b"x" * 200)
        file.lose_power()
        assert file.durable.startswith(b"synced")
        outcomes.add((min(file.size(), 7) if file.size() < 206 else 206, b"\0" in file.durable))
    assert outcomes == {(6, False), (7, False), (206, False), (206, True)}
