import json
import os
import subprocess
import sys
from pathlib import Path


def bench(*args):
    env = {name: value for name, value in os.environ.items() if name != "SHEEPDOG_PROGRAMS"}
    command = [sys.executable, "-m", "bench", *args]
    return subprocess.run(command, cwd=Path(__file__).parents[2], env=env, capture_output=True, text=True)


def test_a_run_reports_its_figures_and_how_to_get_a_missing_peer(tmp_path):
    report = tmp_path / "report.json"
    run = bench("--quick", "--driver", "local", "--dir", tmp_path, "--json", report, "lock", "peer-sheepdog")
    assert run.returncode == 0, run.stderr
    assert "| uncontended lock" in run.stdout
    assert "Skipped Sheepdog: set SHEEPDOG_PROGRAMS" in run.stdout
    subjects = {figure["subject"] for figure in json.loads(report.read_text())["figures"]}
    assert subjects == {"local", "local, blocking", "local, asyncio"}
    assert list(tmp_path.iterdir()) == [report]


def test_an_unknown_case_is_refused():
    run = bench("nonesuch")
    assert run.returncode == 2
    assert "no case 'nonesuch'" in run.stderr
