import pytest

pytest.register_assert_rewrite("tests.functional.checks")
pytest_plugins = ["sheepgroup.testing.plugin"]
