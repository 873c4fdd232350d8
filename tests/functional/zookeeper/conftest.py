from contextlib import ExitStack, closing

import pytest

from sheepgroup.testing import needs
from sheepgroup.testing.zookeeper import ZooKeeperServer
from tests.functional.zookeeper.rig import Rig


@pytest.fixture
def make_rig():
    """Takes a server that is not started yet. Both are closed after the test."""
    needs.zookeeper()
    with ExitStack() as resources:
        yield lambda server: resources.enter_context(closing(Rig(resources.enter_context(closing(server)))))


@pytest.fixture
def rig(zookeeper_server):
    with closing(Rig(zookeeper_server)) as rig:
        yield rig


@pytest.fixture
def own_rig(make_rig, tmp_path):
    """Its server is running, and may be stopped, or asked for its figures."""
    return make_rig(ZooKeeperServer(tmp_path).start())
