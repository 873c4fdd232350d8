import pytest

from sheepgroup.testing.conformance.suite import DriverConformance


class TestKnetDriver(DriverConformance):
    driver = "sheepgroup_drivers.knet.driver:KnetDriver"

    @pytest.fixture
    def target(self):
        return "{peers}"
