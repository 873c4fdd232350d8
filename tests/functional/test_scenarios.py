from pathlib import Path

import pytest

from sheepgroup.errors import InvalidInput
from sheepgroup.testing.scenario import Scenario

SCENARIOS = [Scenario.read(path) for path in sorted(Path(__file__).with_name("scenarios").glob("*.txt"))]

pytestmark = pytest.mark.cluster(store=False)


@pytest.mark.parametrize(
    "scenario", [pytest.param(s, id=s.name, marks=pytest.mark.drivers(*s.drivers)) for s in SCENARIOS]
)
def test_scenario(cluster, scenario):
    scenario.run(cluster)


def scenario_of(folder, text):
    (folder / "own.txt").write_text(text)
    return Scenario.read(folder / "own.txt")


@pytest.mark.parametrize("outcome", ["running 2: 0", "running 1: 0 1", "waiting", "down"])
def test_a_wrong_outcome_fails_and_names_its_line(make_cluster, tmp_path, outcome):
    scenario = scenario_of(tmp_path, f"start 0 -> unformatted\n\nformat -> {outcome}  # wrong\n")
    with pytest.raises(AssertionError, match=r"own\.txt:3: format"):
        scenario.run(make_cluster())


def test_an_epoch_that_no_step_saw_fails(make_cluster, tmp_path):
    cluster = make_cluster().start(0, 1).format()
    with pytest.raises(AssertionError, match="The log holds"):
        scenario_of(tmp_path, "stop 1 -> running 2: 0").run(cluster)


@pytest.mark.parametrize(
    "text", ["", "start -> waiting", "crash 1 -> down", "start 0", "start 0 -> running 1:", "drivers: nfs"]
)
def test_a_malformed_scenario_is_refused(tmp_path, text):
    with pytest.raises(InvalidInput, match=r"own\.txt"):
        scenario_of(tmp_path, text)
