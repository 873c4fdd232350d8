"""The store's core under seeded faults, and the proof that the checkers would notice if it were wrong."""

from contextlib import suppress

import pytest
from msgspec.structs import replace

from sheepgroup.store.core import data_report, doubts, keys, peering, stats
from sheepgroup.store.core.node import NodeCore
from sheepgroup.store.core.pings import Pings
from sheepgroup.store.core.router import Router
from sheepgroup.store.core.shard import ReadPlan
from sheepgroup.store.core.writes import Writes
from sheepgroup.store.messages import Lookup, Save, term_in
from sheepgroup.store.placement import Layout
from sheepgroup.store.replica import Replica
from sheepgroup.testing.linearizability import NotLinearizable
from simulators.store.disk import Disk
from simulators.store.health_schedule import health_schedule
from simulators.store.schedule import schedule
from simulators.world import Violation, World, run_batch


@pytest.mark.soak
def test_every_key_is_linearizable_and_the_store_heals():
    run_batch(schedule, quick=200)


@pytest.mark.soak
def test_what_health_and_can_stop_promise_is_true():
    run_batch(health_schedule, quick=100)


@pytest.mark.parametrize("schedule", [schedule, health_schedule])
def test_a_seed_always_gives_the_same_run(schedule):
    first, second = World(7, tracing=True), World(7, tracing=True)
    schedule(first)
    schedule(second)
    assert first.trace == second.trace and len(first.trace) > 100


def read_without_confirming_the_term(patch):
    read_state = keys.Keys.read_state

    async def read_locally(self, shard, key, with_data=False, reject_through=b""):
        if not (with_data and shard.plan and shard.plan.in_sync):
            return await read_state(self, shard, key, with_data, reject_through)
        found = await self._tasks.ask(self._primary.node, Lookup(key, True))
        return self._read(shard.plan, dict.fromkeys(shard.replicas, found))

    patch.setattr(keys.Keys, "read_state", read_locally)


def accept_old_terms(patch):
    receive = Router.receive

    def lenient(self, fence, request, respond):
        receive(
            self, max(fence, self.fence) if isinstance(request, Lookup | Save) else fence, request, respond
        )

    patch.setattr(Router, "receive", lenient)


def ignore_the_epoch_log(patch):
    patch.setattr(peering, "_may_have_peered", lambda *_: ())


def show_unfinished_writes(patch):
    get = keys.Keys.get

    async def hasty(self, key, with_data):
        state = await self.read_state(self._primary.shard(key), key, with_data)
        return state if state.live and state.data else await get(self, key, with_data)

    patch.setattr(keys.Keys, "get", hasty)


def trust_old_copies(patch):
    patch.setattr(ReadPlan, "newest", lambda self, stamps: max(stamps.values(), default=b""))


def forget_earlier_attempts(patch):
    successor = Writes._next_row
    patch.setattr(Writes, "_next_row", lambda self, shard, write, row: successor(self, shard, write, None))


def trust_copied_files(patch):
    patch.setattr(peering, "_is_doubted", lambda each, report: peering._overlaps(each, report.interrupted))


def trust_a_store_that_crashed(patch):
    at_start = doubts.at_start
    patch.setattr(
        doubts,
        "at_start",
        lambda superblock, *rest: at_start(replace(superblock, stopped_cleanly=True), *rest),
    )


def trust_a_store_that_was_dropped(patch):
    patch.setattr(NodeCore, "_doubt_membership", lambda _: None)


def doubt_only_the_terms_that_were_served(patch):
    at_start = doubts.at_start

    def through_served(superblock, node, served_term, *rest):
        superblock = at_start(superblock, node, served_term, *rest)
        end = max(served_term, term_in(superblock.fence))
        copied, interrupted = (
            tuple((first, min(last, end)) for first, last in spans)
            for spans in (superblock.copied, superblock.interrupted)
        )
        return replace(superblock, copied=copied, interrupted=interrupted)

    patch.setattr(doubts, "at_start", through_served)
    overlook_terms_that_were_never_entered(patch)


def overlook_terms_that_were_never_entered(patch):
    """Once the log shows that a membership has ended, its terms are doubted. That would hide other faults."""
    follow = NodeCore._follow_membership
    patch.setattr(
        NodeCore, "_follow_membership", lambda self, epoch: self.router.fence and follow(self, epoch)
    )


def build_on_unsynced_bytes(patch):
    patch.setattr(Disk, "write_again", lambda _: None)


def overlook_lost_terms(patch):
    enter = Replica.enter
    patch.setattr(Replica, "enter", lambda self, fence, term, _: enter(self, fence, term, 0))
    overlook_terms_that_were_never_entered(patch)


def keep_data_when_removed(patch):
    patch.setattr(doubts, "must_give_up", lambda *_: False)


def promise_that_nothing_is_lost(patch):
    patch.setattr(stats, "sole_holders", lambda *_: (set(), set()))


def end_a_drain_at_once(patch):
    dependencies = data_report._dependencies

    def only_losses(*given):
        found = dependencies(*given)
        for each in found:
            each.needed, each.held_shards = False, 0
        return found

    patch.setattr(data_report, "_dependencies", only_losses)


def ignore_zones(patch):
    init = Layout.__init__
    patch.setattr(
        Layout,
        "__init__",
        lambda self, storage_members, *rest: init(
            self, [s._replace(zone="") for s in storage_members], *rest
        ),
    )


def wait_for_removed_nodes(patch):
    trace = peering.trace
    patch.setattr(peering, "trace", lambda shard, old, since, _, *rest: trace(shard, old, since, {}, *rest))


# Some faults show in few schedules, so each search starts at a seed that is known to show it.
@pytest.mark.parametrize(
    ("plant", "first_seed", "verdict"),
    [
        (read_without_confirming_the_term, 35, NotLinearizable),
        (ignore_the_epoch_log, 15, NotLinearizable),
        (trust_old_copies, 65, NotLinearizable),
        (forget_earlier_attempts, 74, NotLinearizable),
        (keep_data_when_removed, 5, Violation),
        (wait_for_removed_nodes, 7, Violation),
        (build_on_unsynced_bytes, 2, Violation),
        (trust_a_store_that_crashed, 322, NotLinearizable),
        (trust_a_store_that_was_dropped, 386, NotLinearizable),
        (doubt_only_the_terms_that_were_served, 321, NotLinearizable),
        (trust_copied_files, 179, NotLinearizable),
        (overlook_lost_terms, 88, NotLinearizable),
        (ignore_zones, 276, Violation),
        (promise_that_nothing_is_lost, 458, NotLinearizable),
        (end_a_drain_at_once, 14, NotLinearizable),
        (accept_old_terms, 1203, NotLinearizable),
        (show_unfinished_writes, 734, NotLinearizable),
    ],
)
def test_the_checkers_catch_a_planted_fault(plant, first_seed, verdict, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(verdict):
        for seed in range(first_seed, 3000):
            with suppress(Violation if verdict is NotLinearizable else NotLinearizable):
                schedule(World(seed))


def send_no_pings(patch):
    patch.setattr(Pings, "_needed_nodes", lambda _: set())


def count_as_recovered(patch, state):
    state_of = stats.state_of
    patch.setattr(stats, "state_of", lambda shard: state_of(shard).replace(state, "recovered"))


def count_peering_as_served(patch):
    count_as_recovered(patch, "peering")
    patch.setattr(data_report, "PEERING_WAIT_S", 0)


def count_deferred_as_recovered(patch):
    count_as_recovered(patch, "deferred")


def count_recovering_as_recovered(patch):
    count_as_recovered(patch, "recovering")


def hide_a_full_disk(patch):
    make = data_report.make_report
    patch.setattr(data_report, "make_report", lambda *given: make(*given[:2], given[2]._replace(space=0)))


def stop_without_a_quorum(patch):
    patch.setattr(data_report, "_needed_for_quorum", lambda _: [])


def stop_the_last_node_of_an_old_set(patch):
    patch.setattr(data_report, "_needed_to_peer", lambda *_: [])


def never_end_recovery(patch):
    make = data_report.make_report

    def recovering(*given):
        report = make(*given)
        report.shards.recovering = report.shards.total
        return report

    patch.setattr(data_report, "make_report", recovering)


@pytest.mark.parametrize(
    ("plant", "first_seed", "verdict"),
    [
        (send_no_pings, 11, "health is ok, but"),
        (count_peering_as_served, 0, "health is ok, but"),
        (count_deferred_as_recovered, 30, "health is ok, but"),
        (count_recovering_as_recovered, 1, "health is ok, but"),
        (hide_a_full_disk, 9, "health is ok, but"),
        (stop_without_a_quorum, 6, "was allowed to stop, but"),
        (stop_the_last_node_of_an_old_set, 12, "was allowed to stop, but"),
        (never_end_recovery, 0, "has healed, but"),
    ],
)
def test_the_checkers_catch_a_planted_false_report(plant, first_seed, verdict, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(Violation, match=verdict):
        for seed in range(first_seed, 3000):
            try:
                health_schedule(World(seed))
            except (Violation, NotLinearizable) as found:
                if verdict in str(found):
                    raise
