from contextlib import ExitStack

import pytest

from sheepgroup.testing import needs
from sheepgroup.testing.network import Network


@pytest.fixture
def machines(make_cluster):
    """`machines(2)` gives a network, and a cluster on knet with a node on each of its hosts."""
    needs.namespaces()

    def make(count, *, store=True, **options):
        network = networks.enter_context(Network(count, **options))
        cluster = make_cluster("knet", store=store)
        network.seat(cluster)
        for number in range(count):
            cluster[number].port = 7000
        return network, cluster

    with ExitStack() as networks:
        yield make
