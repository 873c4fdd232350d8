import os
import subprocess
import sys

import pytest

from sheepgroup.group import participant, proposals, tokens
from simulators.group.restores import restores
from simulators.group.schedule import schedule
from simulators.world import World, run_batch


def schedule_with_any_limits(world):
    """One in four runs with limits so small that backlogs, split welcomes and spent tokens are common."""
    with pytest.MonkeyPatch.context() as patch:
        if world.seed % 4 == 3:
            patch.setattr(proposals, "HISTORY_BYTES", 1)
            patch.setattr(participant, "WELCOME_PART_BYTES", 400)
            patch.setattr(tokens, "RESERVED", 2)
        if world.seed % 8 == 7:
            patch.setattr(proposals, "MAX_PAYLOAD_BYTES", 0)  # No proposal has room for history.
            patch.setattr(proposals, "CATCH_UPS_AT_ONCE", 1)
        schedule(world)


@pytest.mark.soak
def test_the_group_keeps_its_guarantees_through_faults_and_comes_back():
    run_batch(schedule_with_any_limits, quick=500)


@pytest.mark.soak
def test_restored_backups_repeat_no_token_and_fork_nothing_that_the_driver_remembers():
    run_batch(restores, quick=60)


def trace_of(seed):
    world = World(seed, tracing=True)
    schedule(world)
    return [*world.trace, world.random.random()]


def test_a_seed_replays_exactly_in_another_process():
    program = "from tests.simulation.test_group import *; print([trace_of(seed) for seed in range(20)])"
    outputs = {
        subprocess.check_output([sys.executable, "-c", program], env={**os.environ, "PYTHONHASHSEED": hashes})
        for hashes in ("1", "2")
    }
    assert outputs == {f"{[trace_of(seed) for seed in range(20)]}\n".encode()}
