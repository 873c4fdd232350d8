"""Lock sessions that move between members, and the wrong shortcuts that the simulator must catch."""

import math

import pytest

from sheepgroup.group.lock_messages import LockOutcome
from sheepgroup.group.locks import LockTable
from sheepgroup.group.sessions import Sessions
from simulators.group.clients import LockClient
from simulators.group.lock_schedule import hold_up, lock_schedule, running_site
from simulators.group.schedule import wait
from simulators.world import Violation, World, run_batch

SEEDS = 500


@pytest.mark.soak
def test_a_lock_never_has_two_holders_while_sessions_move_and_daemons_fail():
    run_batch(lock_schedule, quick=30)


def join_line(process, *, movable=True, hold_s=8.0):
    client = LockClient(
        process, "a", shared=False, hold_s=hold_s, wait_s=math.inf, movable=movable, delay_s=0.005, careless=0
    )
    process.world.run(0.3)
    return client


def holder_and_two_waiters(seed, fault, *, movable=True):
    """The fault strikes the daemon of the holder and of the first waiter."""
    site = running_site(World(seed), [0.75] * 3)
    victim, other = site.world.random.sample(site.processes, 2)
    clients = [join_line(victim, movable=movable), join_line(victim, movable=movable), join_line(other)]
    site.world.run(site.world.random.random())
    fault(victim)
    wait(site, lambda: all(client.finished for client in clients), 60)
    assert not any(client.lost for client in clients), "a lock was lost"
    assert site.locks.holds == [client.hold for client in clients]


@pytest.mark.parametrize(
    "fault",
    [
        lambda process: process.crash(),
        lambda process: process.pause(),
        lambda process: process.site.network.partition({process.machine: 1}),
        lambda process: process.step(process.node.stop, "It was told to."),
    ],
    ids=["killed", "paused", "cut off", "stopped"],
)
def test_the_loss_of_one_daemon_costs_no_lock_and_no_place_in_line(fault):
    for seed in range(4):
        holder_and_two_waiters(seed, fault)


def test_a_daemon_that_is_dropped_for_a_moment_keeps_the_sessions_that_cannot_move():
    def pause_until_dropped(process):
        earlier = process.node.participant
        process.pause()
        process.world.run(1.0)
        process.resume()
        process.world.run(0.5)
        assert process.node.participant is not earlier

    for seed in range(4):
        holder_and_two_waiters(seed, pause_until_dropped, movable=False)


def test_a_longer_lease_is_granted_once_a_record_covers_it():
    site = running_site(World(0), [0.75] * 3)
    process = site.processes[1]
    join_line(process)
    process.timeout_s = 3
    assert process.node.sessions.lease_s == 3
    assert wait(site, lambda: process.node.sessions.lease_s == 7.5)
    assert process.log.entry(process.log.last_term).record.lease_s == 7.5


def dies_before_its_longer_lease_is_known(world):
    site = running_site(world, [0.75] * 3)
    victim, other = site.processes[1:]
    join_line(victim, movable=False, hold_s=30)
    waiter = join_line(other)
    hold_up(victim, victim.port, "send", 5)
    victim.timeout_s = 6
    world.run(1.5)
    victim.crash()
    assert wait(site, lambda: waiter.hold)


def moves_past_a_slow_daemon(world):
    """The slow daemon's `Open` comes after that of the next one, which is by then slow to read."""
    site = running_site(world, [0.75] * 3)
    first, slow, last = site.processes
    holder = join_line(first, hold_s=12)
    join_line(first)
    hold_up(slow, slow.port, "send", 1)
    holder.move(slow)
    world.run(0.1)
    holder.move(last)
    world.run(0.3)
    hold_up(last, last, "deliver", 10)
    assert wait(site, lambda: holder.finished) and not holder.lost


@pytest.mark.parametrize("schedule", [dies_before_its_longer_lease_is_known, moves_past_a_slow_daemon])
def test_a_slow_daemon_makes_no_second_holder(schedule):
    schedule(World(0))


@pytest.mark.parametrize("seed", [87, 89])
def test_an_open_that_comes_after_its_session_has_ended_leaves_nothing_in_the_table(seed):
    lock_schedule(World(seed))


def planting(owner, name):
    """Makes a fault of a function that takes the original of `owner.name` first."""
    original = getattr(owner, name)

    def decorate(planted):
        def plant(patch):
            patch.setattr(owner, name, lambda *args: planted(original, *args))

        plant.__name__ = planted.__name__
        return plant

    return decorate


@planting(Sessions, "renew")
def lease_before_the_open_is_delivered(renew, sessions, stream, now, confirmed_at):
    session = sessions._streams[stream]
    if session.arriving and not session.ended:
        sessions._tell_stream(session, LockOutcome.OPENED)
        return max(0, confirmed_at + sessions.lease_s - now)
    return renew(sessions, stream, now, confirmed_at)


def any_home_may_release(patch):
    patch.setattr(LockTable, "is_home", lambda table, session, member, attempt: session in table.sessions)


@planting(LockTable, "owners_left")
def lease_over_ends_sessions_that_have_moved(owners_left, table, left, time_ms):
    owners_left(table, left, time_ms)
    had = dict(table._left_behind)
    table._not_moved = lambda owner: [each for each in had.get(owner, ()) if each in table.sessions]


def an_earlier_attempt_stands(patch):
    patch.setattr(LockTable, "may_open", lambda table, request: True)


def new_home_ignores_the_old_lease(patch):
    patch.setattr(LockTable, "lease_of", lambda table, session: 0.0)


def longer_lease_before_its_record(patch):
    patch.setattr(Sessions, "_covered_s", lambda sessions, state: math.inf)


@planting(LockTable, "wait_out_earlier_run")
def cold_start_waits_for_the_timeout_only(wait_out, table, run, lease_s):
    wait_out(table, run, (lease_s - 1.5) / 2)


@planting(Sessions, "disconnect")
def lock_of_an_arriving_session_expires(disconnect, sessions, stream):
    sessions._streams[stream].arriving = False
    disconnect(sessions, stream)


def client_believes_a_daemon_that_ignores_open(patch):
    open_session = Sessions.open
    patch.setattr(LockClient, "_believes", lambda client, stream: True)
    patch.setattr(
        Sessions,
        "open",
        lambda sessions, stream, opening, kept: kept or open_session(sessions, stream, opening, kept),
    )


@pytest.mark.parametrize(
    ("plant", "schedule", "first_seed"),
    [
        (lease_before_the_open_is_delivered, lock_schedule, 5),
        (any_home_may_release, lock_schedule, 2),
        (lease_over_ends_sessions_that_have_moved, lock_schedule, 7),
        (an_earlier_attempt_stands, moves_past_a_slow_daemon, 0),
        (new_home_ignores_the_old_lease, lock_schedule, 0),
        (longer_lease_before_its_record, dies_before_its_longer_lease_is_known, 0),
        (cold_start_waits_for_the_timeout_only, lock_schedule, 5),
        (lock_of_an_arriving_session_expires, lock_schedule, 0),
        (client_believes_a_daemon_that_ignores_open, lock_schedule, 1),
    ],
)
def test_a_planted_fault_is_caught(monkeypatch, plant, schedule, first_seed):
    plant(monkeypatch)
    for seed in range(first_seed, SEEDS):
        try:
            schedule(World(seed))
        except Violation as violation:
            if "both hold" in str(violation):
                return
    pytest.fail(f"No schedule of {SEEDS} had two holders.")
