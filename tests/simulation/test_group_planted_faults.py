"""The simulator can fail: each wrong shortcut is planted in the shipped code, and must be caught."""

import re

import pytest
from msgspec import structs

from sheepgroup.disk import frames
from sheepgroup.disk.epoch_log import EpochLog
from sheepgroup.group import gather, proposals, record_builder, tokens
from sheepgroup.group.hint import Hint
from sheepgroup.group.locks import LockTable
from sheepgroup.group.messages import Ack
from sheepgroup.group.participant import Participant
from sheepgroup.group.proposer import Proposer
from sheepgroup.group.records import Start
from sheepgroup.group.state import GroupState
from simulators.group.restores import restores
from simulators.group.schedule import schedule
from simulators.world import ScheduleFailed, Violation, World, run_seed

SEEDS = 5000


def first_seed_that_shows(complaint, schedule=schedule):
    for seed in range(SEEDS):
        try:
            schedule(World(seed))
        except Violation as violation:
            if re.search(complaint, str(violation)):
                return seed
        except AssertionError:
            pass  # The product's own assertions prove nothing about the checkers.
    pytest.fail(f"No schedule of {SEEDS} showed {complaint!r}.")


def replace(monkeypatch, owner, name):
    """Puts the decorated function in place of `owner.name`, and hands it the original first."""
    original = getattr(owner, name)
    return lambda planted: monkeypatch.setattr(owner, name, lambda *args: planted(original, *args))


def test_serving_before_the_last_acknowledgement_is_caught(monkeypatch):
    @replace(monkeypatch, GroupState, "acknowledge")
    def all_but_one_will_do(acknowledge, state, sender, ack, time_ms):
        if state.proposal and ack.round == state.proposal.round and len(state.unacked - {sender}) == 1:
            state.unacked = {sender}
        return acknowledge(state, sender, ack, time_ms)

    first_seed_that_shows("one of its members has not synced it")


def test_keeping_a_record_that_never_became_active_is_caught(monkeypatch):
    monkeypatch.setattr(gather, "never_active", lambda last, ends: False)
    first_seed_that_shows("G2: all of the last record are gathered, and the cluster does not run")


def test_a_restart_without_a_record_is_caught(monkeypatch):
    @replace(monkeypatch, record_builder, "next_record")
    def reuse_the_last_record(next_record, state, parent, admitted, start, time_ms):
        record = next_record(state, parent, admitted, start, time_ms)
        return parent.record if start is Start.GATHERED and record.epoch == parent.record.epoch else record

    @replace(monkeypatch, Participant, "_store_and_acknowledge")
    def have_nothing_to_store(store, participant, state, proposal, now):
        if proposal.entry.hash in state.shared_records:
            participant.send(Ack(proposal.round))
        else:
            store(participant, state, proposal, now)

    @replace(monkeypatch, GroupState, "_activate")
    def activate_again(activate, state, proposal, time_ms):
        state.shared_records.setdefault(proposal.entry.record.parent, proposal.entry)
        activate(state, proposal, time_ms)

    first_seed_that_shows(r"serves term (\d+) .* after term \1 ")


def test_a_dropped_member_that_keeps_a_group_running_is_caught(monkeypatch):
    @replace(monkeypatch, Participant, "on_view")
    def keep_running(on_view, participant, view, now):
        founds_alone = not participant.state and view.members == (participant.me,)
        on_view(participant, view, now)
        log, was_active = participant._context.log, participant._context.last_known_epoch
        if founds_alone and log.served_term and was_active == log.entry(log.served_term):
            hello = Proposer(participant._context, participant)._hello(participant.state)
            participant.state.announced[participant.me] = hello
            participant.state.active, participant.state.active_members, participant.state.outdated = (
                was_active,
                {participant.me},
                True,
            )

    first_seed_that_shows("G1: a fork")
    first_seed_that_shows("G2: .* starts without all of")


def test_a_missing_sync_is_caught_with_a_seed_and_a_trace(monkeypatch):
    def store_without_sync(log, write):
        frame = frames.encode_frame(write)
        log._file.truncate(log._end)
        log._file.write(log._end, frame)
        return frame

    monkeypatch.setattr(EpochLog, "store", store_without_sync)
    seed = first_seed_that_shows("has not synced it")
    with pytest.raises(ScheduleFailed, match=f"(?s)has sent Proposal.*SERVES.*SHEEPGROUP_SEED={seed}"):
        run_seed(schedule, seed)


def test_a_served_mark_that_is_not_synced_is_caught(monkeypatch):
    @replace(monkeypatch, EpochLog, "store")
    def sync_only_records(store, log, write):
        if write.entries:
            return store(log, write)
        log._file.write(log._end, frame := frames.encode_frame(write))
        return frame

    first_seed_that_shows("has forgotten it")


def test_building_on_what_a_failed_sync_left_in_the_cache_is_caught(monkeypatch):
    monkeypatch.setattr(EpochLog, "make_durable", lambda log: log._file.sync())
    first_seed_that_shows("has not synced it|does not open")


def test_passing_a_lock_on_before_the_lease_has_ended_is_caught(monkeypatch):
    @replace(monkeypatch, LockTable, "owners_left")
    def wait_half_the_lease(owners_left, table, left, time_ms):
        owners_left(table, left, time_ms)
        table.leases |= {owner: table.leases[owner] / 2 for owner in left if owner in table.leases}

    first_seed_that_shows("both hold")


def test_granting_at_once_after_a_cold_start_is_caught(monkeypatch):
    monkeypatch.setattr(LockTable, "wait_out_earlier_run", lambda table, run, lease_s: None)
    first_seed_that_shows("both hold")


def test_tokens_that_begin_anew_in_each_term_are_caught(monkeypatch):
    @replace(monkeypatch, LockTable, "begin_term")
    def ignore_the_term(begin_term, table, record, time_ms):
        table.next_token = 0
        begin_term(table, structs.replace(record, token_limit=tokens.RESERVED), time_ms)

    first_seed_that_shows("the token")


def test_taking_a_lost_end_for_a_torn_write_is_caught(monkeypatch):
    monkeypatch.setattr(EpochLog, "_restore", lambda log, tail: None)
    first_seed_that_shows("has forgotten it")


def test_starting_though_the_driver_remembers_a_later_record_is_caught(monkeypatch):
    monkeypatch.setattr(Hint, "is_beyond", lambda hint, last: False)
    first_seed_that_shows("G8: .* starts without", restores)


def test_tokens_that_follow_only_from_the_log_are_caught(monkeypatch):
    monkeypatch.setattr(tokens, "limit_at_start", lambda earlier, *_, forced: earlier + tokens.RESERVED)
    first_seed_that_shows("the tokens do not grow", restores)


def test_ending_a_drain_before_all_have_recovered_is_caught(monkeypatch):
    monkeypatch.setattr(proposals, "is_drained", lambda record, reports, node: True)
    first_seed_that_shows("was not emptied")


def test_a_drain_that_a_cold_start_forgets_is_caught(monkeypatch):
    @replace(monkeypatch, GroupState, "_activate")
    def forget_the_marks(activate, state, proposal, time_ms):
        activate(state, proposal, time_ms)
        if proposal.entry.record.start is not Start.NONE:
            state.draining = {}

    first_seed_that_shows("forgets a drain")
