import pytest

from sheepgroup.client.store import StoreClient


@pytest.fixture
def connect():
    """`connect(cluster, node=0)` gives a client that is patient enough for a loaded machine."""
    clients = []

    def open_client(cluster, node=0, timeout=60):
        clients.append(StoreClient(cluster[node].address, cluster.credentials(), timeout=timeout))
        return clients[-1]

    yield open_client
    for client in clients:
        client.close()
