"""Pytest fixtures for clusters of real processes. Put this in your top conftest.py:

pytest_plugins = ["sheepgroup.testing.plugin"]
"""

from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack
from typing import Any

import pytest

from sheepgroup.testing import needs
from sheepgroup.testing.cluster import DRIVERS, Cluster
from sheepgroup.testing.zookeeper import ZooKeeperServer

_CLUSTERS = pytest.StashKey[list[Cluster]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("sheepgroup").addoption(
        "--driver",
        action="append",
        choices=DRIVERS,
        help="run cluster tests on this driver only; may be repeated",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "drivers(*names): run this cluster test on these drivers only")
    config.addinivalue_line("markers", "cluster(**options): options for `Cluster`, such as store=False")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "cluster_driver" in metafunc.fixturenames:
        marker = metafunc.definition.get_closest_marker("drivers")
        metafunc.parametrize("cluster_driver", marker.args if marker else DRIVERS)


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    def wanted(item: pytest.Item) -> bool:
        callspec = getattr(item, "callspec", None)
        if not callspec or "cluster_driver" not in callspec.params:
            return True
        # A mark on one parameter set is not yet there when the drivers are chosen.
        limits = [marker.args for marker in item.iter_markers("drivers")][:1]
        limits += [marker.args for marker in callspec.marks if marker.name == "drivers"]
        limits.append(config.getoption("--driver"))
        return all(callspec.params["cluster_driver"] in limit for limit in limits if limit)

    config.hook.pytest_deselected(items=[item for item in items if not wanted(item)])
    items[:] = filter(wanted, items)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None]:
    yield
    for cluster in item.stash.get(_CLUSTERS, []):
        cluster.check_logs()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if report.failed:
        report.sections += [
            ("Logs of the nodes", cluster.logs()) for cluster in item.stash.get(_CLUSTERS, [])
        ]
    return report


@pytest.fixture(scope="session")
def zookeeper_server(tmp_path_factory: pytest.TempPathFactory) -> Iterator[ZooKeeperServer]:
    """One server that all tests share, so none may stop it."""
    needs.zookeeper()
    with ZooKeeperServer(tmp_path_factory.mktemp("zookeeper")) as server:
        yield server


@pytest.fixture
def make_cluster(
    request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory
) -> Iterator[Callable[..., Cluster]]:
    """`make_cluster(driver="local", **options)` gives a `Cluster` that is watched and cleaned up."""
    clusters = request.node.stash.setdefault(_CLUSTERS, [])
    marked: dict[str, Any] = {}
    for marker in request.node.iter_markers("cluster"):
        marked = marker.kwargs | marked

    def make(driver: str = "local", **options: Any) -> Cluster:
        if driver == "zookeeper" and "zookeeper" not in options:
            options["zookeeper"] = request.getfixturevalue("zookeeper_server")
        folder = tmp_path_factory.mktemp("cluster")
        cluster = resources.enter_context(Cluster(folder, driver, **marked | options))
        clusters.append(cluster)
        return cluster

    with ExitStack() as resources:
        yield make


@pytest.fixture
def cluster(make_cluster: Callable[..., Cluster], cluster_driver: str) -> Cluster:
    """A cluster with no node started yet. The test runs once for each driver."""
    return make_cluster(cluster_driver)
