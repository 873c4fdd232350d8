import uuid

import pytest

from sheepgroup.testing import needs
from sheepgroup.testing.conformance.server_suite import ServerConformance
from sheepgroup.testing.conformance.suite import DriverConformance
from sheepgroup.testing.zookeeper import ZooKeeperServer


@pytest.fixture
def target(zookeeper_server):
    return f"{zookeeper_server.address}/conformance-{uuid.uuid4().hex}"


class TestZooKeeperDriver(DriverConformance):
    driver = "sheepgroup_drivers.zookeeper.driver:ZooKeeperDriver"
    keeps_hints = True


class TestZooKeeperServerFaults(ServerConformance):
    driver = TestZooKeeperDriver.driver
    long_timeout_s = 100.0  # Java may take long to start on a busy machine.
    survives_restarts = True

    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, tmp_path_factory):
        needs.zookeeper()
        with ZooKeeperServer(tmp_path_factory.mktemp("zookeeper")) as server:
            yield server

    @pytest.fixture
    def target(self, server):
        return f"{server.address}/conformance-{uuid.uuid4().hex}"


class TestZooKeeperDriverWithPacksAndShortSegments(DriverConformance):
    driver = "tests.functional.zookeeper.small_limits:SmallLimitsDriver"

    # These pass hardly any entries, so packs and segments have no part in them.
    test_an_idle_member_keeps_its_place_and_its_lease = None
    test_a_group_that_was_frozen_as_a_whole_comes_back = None
    test_a_running_minority_goes_on_or_gives_up_when_told = None
    test_members_with_different_timeouts_keep_each_other = None
    test_the_last_hint_outlives_the_group = None
    test_a_dropped_member_does_not_overwrite_a_later_hint = None
    test_with_the_default_timeout_a_frozen_member_is_dropped_and_comes_back = None
    test_nobody_joins_without_the_key = None
