"""The cluster fixture, used from a project of its own."""

import subprocess
import sys
from contextlib import closing

import pytest

from sheepgroup.testing import needs
from sheepgroup.testing.cluster import wait_until
from sheepgroup.testing.cluster_host import Ports, is_alive

USERS_TESTS = """
import os, signal, pytest

pytestmark = pytest.mark.cluster(store=False)

def test_fails(cluster):
    assert cluster.start(0).info().status == "running"

def test_passes_over_a_traceback(cluster):
    cluster[0].log_file.write_text("Traceback (most recent call last):")

@pytest.mark.drivers("knet")
def test_on_another_driver(cluster):
    assert False

@pytest.mark.cluster(store=True)
def test_is_killed(cluster):
    print("pids", *cluster.start(0, 1).freeze(1).pids(0, 1), flush=True)
    os.kill(os.getpid(), signal.SIGKILL)
"""


def run_pytest(folder, *args):
    (folder / "conftest.py").write_text('pytest_plugins = ["sheepgroup.testing.plugin"]')
    (folder / "test_own.py").write_text(USERS_TESTS)
    command = [sys.executable, "-m", "pytest", "--driver=local", f"--basetemp={folder / 'temp'}", *args]
    return subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, text=True).stdout


def test_a_failure_shows_the_logs_and_a_traceback_is_a_failure(tmp_path):
    output = run_pytest(tmp_path, "-k", "not killed")
    assert " 2 failed, 8 deselected " in output
    assert "n0: Unformatted" in output
    assert "There is a traceback in the log of n0" in output


def test_no_node_outlives_a_test_run_that_is_killed(tmp_path):
    pids = run_pytest(tmp_path, "-s", "-k", "killed").partition("pids")[2].split()
    assert len(pids) == 4
    wait_until(lambda: not any(is_alive(int(pid)) for pid in pids))


def test_a_port_is_reserved_only_once():
    with closing(Ports()) as first, closing(Ports()) as second:
        assert len({ports.reserve() for ports in (first, second) for _ in range(400)}) == 800


@pytest.mark.parametrize(("no_skip", "outcome"), [("", pytest.skip), ("1", pytest.fail)])
def test_a_missing_program_skips_unless_that_is_forbidden(monkeypatch, no_skip, outcome):
    monkeypatch.setenv("SHEEPGROUP_NO_SKIP", no_skip)
    with pytest.raises(
        (pytest.skip.Exception, pytest.fail.Exception), match="apt-get install shears"
    ) as raised:
        needs.program("no-such-program", "shears")
    assert raised.type is outcome.Exception


def test_a_command_cannot_be_forked_beside_the_threads_of_grpc(make_cluster):
    with pytest.raises(TypeError, match="preexec_fn"):
        make_cluster().spawn("--version", preexec_fn=int)
