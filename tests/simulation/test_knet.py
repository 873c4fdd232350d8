import math
import os
import subprocess
import sys

import pytest

from sheepgroup.testing.conformance.rules import ContractBroken
from sheepgroup_drivers.knet import lease, ordered_log, paxos, quorum, send_queue, sequencer
from sheepgroup_drivers.knet.failure_detector import FailureDetector
from simulators.knet.network import PacketNetwork
from simulators.knet.schedule import (
    contract_schedule,
    one_bad_node_schedule,
    split_schedule,
    zone_change_schedule,
    zone_loss_schedule,
)
from simulators.knet.under_group import group_schedule
from simulators.world import Violation, World, run_batch


def schedule_with_any_windows(world):
    """One schedule in four has windows and batches so small that every message reaches their limits."""
    with pytest.MonkeyPatch.context() as patch:
        if world.seed % 4 == 3:
            for module in send_queue, sequencer:
                patch.setattr(module, "BATCH_BYTES", 1)
            patch.setattr(sequencer, "UNSTABLE_BYTES", 1)
            patch.setattr(ordered_log, "_GROUP_WINDOW_BYTES", 1)
            patch.setattr(ordered_log, "_SMALLEST_WINDOW_BYTES", 50)
        special = {
            7: split_schedule,
            8: zone_change_schedule,
            9: zone_loss_schedule,
            10: one_bad_node_schedule,
        }
        special.get(world.seed % 17, contract_schedule)(world)


@pytest.mark.soak
def test_knet_keeps_the_driver_contract_through_faults_and_comes_back():
    run_batch(schedule_with_any_windows, quick=400)


@pytest.mark.soak
def test_the_group_keeps_its_guarantees_over_knet():
    run_batch(group_schedule, quick=100)


def any_half_is_a_quorum(patch):
    patch.setattr(
        quorum, "majority_lacking", lambda ranks, present: 2 * len(present & set(ranks)) < len(ranks)
    )


def any_half_is_a_quorum_and_only_the_group_is_checked(patch):
    any_half_is_a_quorum(patch)
    patch.setattr(PacketNetwork, "check_decision", lambda self, config: None)


def delivery_before_all_hold_it(patch):
    patch.setattr(sequencer.Sequencer, "held_by_all", lambda self: max(self._acked))


def proposers_ignore_what_was_accepted(patch):
    patch.setattr(paxos.Proposer, "_highest_accepted", lambda self: None)


def voters_change_at_once(patch):
    on_order = ordered_log.OrderedLog.on_order

    def forget_the_old_voters(self, order):
        on_order(self, order)
        self.voter_sets[:] = self.voter_sets[-1:] * len(self.voter_sets)

    patch.setattr(ordered_log.OrderedLog, "on_order", forget_the_old_voters)


def any_echo_renews_the_lease(patch):
    patch.setattr(
        lease, "is_quorum", lambda voter_sets, present: len(present) > 1 or len(voter_sets[0].ranks) < 2
    )


def the_relays_echoes_alone_renew_the_lease(patch):
    def or_a_relay(voter_sets, present):
        return quorum.is_quorum(voter_sets, present) or (len(present) > 1 and not present.isdisjoint({0, 1}))

    patch.setattr(lease, "is_quorum", or_a_relay)


def a_relay_confirms_whatever_has_arrived(patch):
    latest = lease.Confirmations.latest
    patch.setattr(lease.Confirmations, "latest", lambda self, rank, renewed_at: latest(self, rank, math.inf))


def members_rely_on_the_relays_whatever_happens(patch):
    patch.setattr(FailureDetector, "_is_useful", lambda self, relay: True)


def zones_are_never_counted(patch):
    patch.setattr(quorum, "zones_to_count", lambda zone_of: ())


def any_voter_stands_for_its_zone(patch):
    votes_lacking = quorum.votes_lacking

    def with_whole_zones(voters, present):
        return votes_lacking(
            voters, set(present).union(*(zone for zone in voters.zones if present & set(zone)))
        )

    patch.setattr(quorum, "votes_lacking", with_whole_zones)


@pytest.mark.parametrize(
    ("plant", "schedule", "complaint"),
    [
        (any_half_is_a_quorum, contract_schedule, "The group split"),
        (any_half_is_a_quorum_and_only_the_group_is_checked, group_schedule, "G1"),
        (delivery_before_all_hold_it, contract_schedule, "stayed, and missed"),
        (proposers_ignore_what_was_accepted, contract_schedule, "The group split"),
        (voters_change_at_once, contract_schedule, "The group split"),
        (any_echo_renews_the_lease, contract_schedule, "The lease of"),
        (the_relays_echoes_alone_renew_the_lease, split_schedule, "The lease of"),
        (a_relay_confirms_whatever_has_arrived, split_schedule, "The lease of"),
        (members_rely_on_the_relays_whatever_happens, split_schedule, "The majority did not go on"),
        (zones_are_never_counted, zone_loss_schedule, "The loss of one zone"),
        (any_voter_stands_for_its_zone, zone_change_schedule, "The group split"),
        (voters_change_at_once, zone_change_schedule, "The group split"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_planted_fault_is_caught(monkeypatch, plant, schedule, complaint):
    plant(monkeypatch)
    for seed in range(1500):
        try:
            schedule(World(seed))
        except (Violation, ContractBroken, IndexError) as error:
            if complaint in str(error):
                return
    pytest.fail("No schedule showed the fault.")


def trace_of(seed):
    world = World(seed, tracing=True)
    contract_schedule(world)
    return [*world.trace, world.random.random()]


def test_a_seed_replays_exactly_in_another_process():
    program = "from tests.simulation.test_knet import *; print([trace_of(seed) for seed in range(15)])"
    output = subprocess.check_output(
        [sys.executable, "-c", program], env={**os.environ, "PYTHONHASHSEED": "1"}
    )
    assert output == f"{[trace_of(seed) for seed in range(15)]}\n".encode()
