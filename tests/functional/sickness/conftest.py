import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

from sheepgroup.testing import needs
from sheepgroup.testing.network import Network
from tests.functional.store.test_histories import ReachableZooKeeper


@pytest.fixture(scope="session")
def slow_syncs_library(tmp_path_factory):
    needs.program("cc", "gcc libc6-dev")
    library = tmp_path_factory.mktemp("preload") / "slow_syncs.so"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-o", library, Path(__file__).with_name("slow_syncs.c")], check=True
    )
    return library


@pytest.fixture
def slow(cluster, slow_syncs_library):
    """Starts three nodes, and gives for each the file whose presence makes its syncs slow."""
    switches = [cluster.folder / f"n{number}.slow" for number in range(3)]
    for number, switch in enumerate(switches):
        cluster[number].env |= {"LD_PRELOAD": str(slow_syncs_library), "SLOW_WHILE": str(switch)}
    cluster.start(0, 1, 2).format(copies=3).client().wait_recovered()
    return switches


@pytest.fixture
def machines(cluster_driver, make_cluster, tmp_path):
    """A network, and a running cluster of three on its hosts, whose stores are on port 7100."""
    needs.namespaces()
    with ExitStack() as stack:
        network, options = stack.enter_context(Network(3)), {}
        if cluster_driver == "zookeeper":
            needs.zookeeper()
            options["zookeeper"] = stack.enter_context(ReachableZooKeeper(tmp_path, network.observer))
        cluster = make_cluster(cluster_driver, **options)
        network.seat(cluster)
        for number in range(3):
            cluster[number].port = 7000
        cluster.start(0, 1, 2).format(copies=3).client().wait_recovered()
        yield network, cluster
        cluster.crash()
