"""The group layer at its stated limits. Work is counted, and never timed."""

import random
import sys
from collections import deque

import pytest
from msgspec.structs import replace

from sheepgroup.disk.epoch_log import EpochLog
from sheepgroup.driver import MAX_HINT_BYTES, MAX_PAYLOAD_BYTES, Message, View
from sheepgroup.group import effects, participant, proposals
from sheepgroup.group.context import Context
from sheepgroup.group.gather import Gathering, History
from sheepgroup.group.hint import hint_for
from sheepgroup.group.lock_messages import Acquire, Open
from sheepgroup.group.locks import MAX_FORCED_STARTS, Lock, LockTable
from sheepgroup.group.log import LogWrite, Tip, tip_of
from sheepgroup.group.messages import MESSAGES, CatchUp, Hello, Proposal, Welcome
from sheepgroup.group.node import Node
from sheepgroup.group.records import Branch, Entry, Member, Record, Start
from sheepgroup.group.session_state import Request, why_waiting
from sheepgroup.group.state import GroupState
from simulators.group.disk import Directory

LONGEST_LINEAGE = tuple(Branch(1, f"{number:032x}") for number in range(MAX_FORCED_STARTS + 1))


def incarnation(number):
    return number.to_bytes(16)


def longest_member(number, letter="a"):
    address = ".".join([letter * 63] * 4)[:253] + ":65535"
    return Member(f"{number:032x}", f"{number}".ljust(255, letter), letter * 255, 1.0, address, address)


def log_of(*memberships):
    log = EpochLog(Directory.blank(random.Random(0)).file, "log")
    for term, members in enumerate(memberships, 1):
        parent = tip_of(log).hash
        record = Record(term, term, parent, LONGEST_LINEAGE, 3, members, 0, Start.NONE, "", (), 3, 9)
        log.commit(log.store(LogWrite(term, [Entry.of(record)], term, 0)))
    return log


def running_state(log, members, active_members, joiners_tip):
    state = GroupState(
        active=log.entry(log.last_term), active_members=set(map(incarnation, range(active_members)))
    )
    state.locks.begin_term(state.active.record, 0)
    for number, member in enumerate(members):
        state.announced[incarnation(number)] = Hello(0, (1, 1), member, joiners_tip, 3, False, "r" * 255)
    return state


def sent_by_leader(state, log):
    due = proposals.leader_messages(state, log, 0, admit_joiners=True)
    assert max(len(MESSAGES.encode(message)) for message in due) <= MAX_PAYLOAD_BYTES
    return due


def lines_run(action):
    lines = 0

    def count(frame, event, _):
        nonlocal lines
        lines += event == "line"
        return count

    outer = sys.gettrace()
    sys.settrace(count)
    try:
        action()
    finally:
        sys.settrace(outer)
    return lines


def test_a_joiner_gets_a_record_apart_if_it_would_not_fit_beside_the_next():
    members = tuple(map(longest_member, range(640)))
    log = log_of(members[:-1])
    state = running_state(log, members, 639, Tip())
    (catch_up,) = sent_by_leader(state, log)
    assert catch_up == CatchUp(incarnation(639), 1, [log.entry(1)])

    state.announced[catch_up.member] = replace(state.announced[catch_up.member], tip=tip_of(log))
    (proposal,) = sent_by_leader(state, log)
    assert proposal.entry.record.members == members
    assert proposal.entry.record.changes[0].detail == "r" * 255


def test_a_record_fits_a_message_when_all_return_with_the_longest_of_everything_changed():
    log = log_of(tuple(map(longest_member, range(640))))
    changed = tuple(longest_member(number, "b") for number in range(640))
    (proposal,) = sent_by_leader(running_state(log, changed, 1, tip_of(log)), log)
    assert proposal.entry.record.members == changed
    assert len(proposal.entry.record.changes) == 639 + 640


def test_a_cold_start_leaves_a_joiner_for_later_if_what_it_lacks_would_not_fit():
    members = tuple(map(longest_member, range(640)))
    log = log_of(members[:-1])
    state = running_state(log, members, 0, tip_of(log))
    state.active = None
    state.announced[incarnation(639)] = replace(state.announced[incarnation(639)], tip=Tip())
    history = History(log.entry(1), [members[0].id], [], [], ambiguous=False)
    (proposal,) = proposals.cold_start_messages(state, incarnation(0), Gathering([history], {}), log, 0)
    assert len(MESSAGES.encode(proposal)) <= MAX_PAYLOAD_BYTES
    assert proposal.entry.record.members == members[:-1]


def test_a_hint_fits_the_driver_whatever_the_cluster():
    log = log_of(tuple(map(longest_member, range(640))))
    assert len(hint_for(log.entry(1))) <= MAX_HINT_BYTES


def test_a_catch_up_does_not_add_a_large_record_to_others():
    members = tuple(map(longest_member, range(900)))  # As large as 640 with their changes.
    log = log_of(members[:200], members, members[:1])
    (catch_up,) = sent_by_leader(running_state(log, members[:2], 1, Tip()), log)
    assert catch_up.entries == [log.entry(1)]


def test_a_crowd_that_is_far_behind_gets_its_catch_ups_a_few_at_a_time():
    members = tuple(map(longest_member, range(100)))
    log = log_of(*[members[:1]] * 20)
    state = running_state(log, members, 1, Tip())
    while len(state.catching_up) < 99:
        due = sent_by_leader(state, log)
        assert sum(len(MESSAGES.encode(message)) for message in due) < 8 << 20
        assert not any(isinstance(message, Proposal) for message in due)
        assert all(state.begin_catch_up(catch_up) for catch_up in due)


def test_a_joiners_time_to_answer_counts_from_the_end_of_a_long_welcome(monkeypatch):
    monkeypatch.setattr(participant, "WELCOME_PART_BYTES", 50)
    timeout_s, now = 3, 0
    node = Node(
        Context(
            longest_member(0), log_of(), timeout_s, bytes, lambda: 0, lambda: timeout_s, lambda: timeout_s
        )
    )
    node.enter(now)
    me, joiner = node.participant.me, incarnation(1)
    stream = deque([View(1, (me,), (me,), {})])
    welcomed_at = expelled_at = None
    while expelled_at is None:
        now += 0.5
        assert now < 100
        if now == 5:
            stream.append(View(2, (me, joiner), (joiner,), {}))
        events = [stream.popleft()] if stream else []
        if any(isinstance(e, Message) and isinstance(MESSAGES.decode(e.payload), Welcome) for e in events):
            welcomed_at = now
        node.deliver(now, events)
        for effect in node.take_effects():
            if isinstance(effect, effects.Send):
                stream.append(Message(me, effect.payload))
            elif effect == effects.Expel(joiner):
                expelled_at = now
    assert welcomed_at > 5 + timeout_s
    assert expelled_at - welcomed_at == pytest.approx(timeout_s, abs=0.5)


def claim_id(claim):
    return incarnation(claim) + bytes(8)


def ask(table, name, claim, owner, *, shared=False):
    table.open(Open(incarnation(claim), 0), incarnation(owner), "n", 3)
    table.acquire(Acquire(name, claim_id(claim), shared, f"p{claim}"), "n", 0)


def test_the_end_of_many_leases_costs_no_more_for_each_lock_than_that_of_few():
    def lines_for_each_lock(owners):
        table = LockTable(tokens_left=1 << 20)
        for number in range(10 * owners):
            ask(table, f"l{number}", number, number % owners)
        gone = [incarnation(owner) for owner in range(owners)]
        table.owners_left(gone, 0)
        lines = lines_run(lambda: [table.lease_over(owner, 0) for owner in gone])
        assert not table.locks
        return lines / (10 * owners)

    assert lines_for_each_lock(100) <= 1.1 * lines_for_each_lock(10)


def test_locks_pass_on_in_the_order_of_the_table_also_when_owners_leave_between_two_leases():
    table = LockTable(tokens_left=1 << 20)
    for claim, (name, owner) in enumerate(
        [("z", 1), ("y", 2), ("x", 1), ("w", 2), *((n, 3) for n in "wxyz")]
    ):
        ask(table, name, claim, owner)
    table.granted.clear()
    for owner in map(incarnation, (1, 2)):
        table.owners_left([owner], 0)
        table.lease_over(owner, 0)
        table.lease_over(owner, 0)
    assert [claim.name for claim in table.granted] == ["z", "x", "y", "w"]


def test_a_crowd_of_readers_is_granted_in_one_pass_over_the_queue():
    class Queue(dict):
        """Each pass over a dict first steps over all that was removed from its front."""

        passes = 0

        def values(self):
            self.passes += 1
            return super().values()

    queue = Queue()
    table = LockTable({"l": Lock(waiters=queue)}, tokens_left=1 << 20)
    for claim in range(101):
        ask(table, "l", claim, 0, shared=claim > 0)
    queue.passes = 0
    table.release(claim_id(0), 0)
    assert (len(table.locks["l"].holders), queue.passes) == (100, 1)


def test_telling_a_waiter_who_holds_the_lock_costs_the_same_for_any_crowd_of_holders():
    def time_out_behind(holders):
        table = LockTable(tokens_left=1 << 20)
        for claim in range(holders):
            ask(table, "l", claim, 0, shared=True)
        waiter, told = Request(None, 1, "l", claim_id(holders), 0), []
        lines = lines_run(lambda: told.append(why_waiting(waiter, table)))
        assert told[0].endswith(f"p7 through n and {holders - 8} more.")
        return lines

    assert time_out_behind(1000) == time_out_behind(10)
