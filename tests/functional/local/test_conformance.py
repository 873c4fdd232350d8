import pytest

from sheepgroup.testing.conformance.suite import DriverConformance


class TestLocalDriver(DriverConformance):
    driver = "sheepgroup_drivers.local.driver:LocalDriver"
    keeps_hints = True

    @pytest.fixture
    def target(self, tmp_path):
        return str(tmp_path / "group")
