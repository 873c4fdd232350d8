import uuid

import pytest

from sheepgroup.testing.conformance.suite import DriverConformance


@pytest.fixture
def target(zookeeper_server):
    return f"{zookeeper_server.address}/conformance-{uuid.uuid4().hex}"


class TestZooKeeperDriver(DriverConformance):
    driver = "sheepgroup_drivers.zookeeper.driver:ZooKeeperDriver"


class TestZooKeeperDriverWithPacksAndShortSegments(DriverConformance):
    driver = "tests.functional.zookeeper.small_limits:SmallLimitsDriver"
