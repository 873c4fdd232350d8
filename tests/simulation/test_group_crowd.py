import os
from dataclasses import asdict

import pytest

from simulators.group.crowd import cold_start_and_loss
from simulators.world import World

SMALL = 50
LARGE = 1000 if "SHEEPGROUP_SEEDS" in os.environ else 200


@pytest.mark.soak
def test_bytes_and_work_for_a_node_grow_no_faster_than_the_cluster():
    small, large = (asdict(cold_start_and_loss(World(0), size, lost=10)) for size in (SMALL, LARGE))
    for measure in small:
        # The tenth is for longer names, and for the ten lost nodes being a smaller share.
        assert 0 < large[measure] / LARGE <= 1.1 * small[measure] / SMALL, measure
