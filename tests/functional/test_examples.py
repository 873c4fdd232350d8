import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from sheepgroup.testing import needs
from sheepgroup.testing.cluster import wait_until
from sheepgroup.testing.scenario import Scenario

ROOT = Path(__file__).parents[2]
NOTICEBOARD = [sys.executable, ROOT / "examples" / "noticeboard.py"]


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def built_wheel(folder):
    run(sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", folder, cwd=ROOT)
    return next(folder.glob("*.whl"))


def git_url(folder):
    """A repository of the files as they are now, committed or not."""
    needs.program("git")
    env = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    git = [
        "git",
        "--git-dir",
        folder / "repo",
        "--work-tree",
        ROOT,
        "-c",
        "user.name=test",
        "-c",
        "user.email=-",
    ]
    run("git", "init", "--bare", folder / "repo", env=env)
    run(*git, "add", "--all", env=env, cwd=ROOT)
    run(*git, "commit", "--message", "test", env=env, cwd=ROOT)
    return f"git+{(folder / 'repo').as_uri()}"


@pytest.mark.parametrize("package", [built_wheel, git_url])
def test_an_installed_copy_runs_the_demo_and_leaves_nothing_behind(tmp_path, package):
    programs, home = tmp_path / "venv" / "bin", tmp_path / "home"
    run(sys.executable, "-m", "venv", "--without-pip", programs.parent)
    pip = [sys.executable, "-m", "pip", "--python", programs / "python"]
    run(*pip, "install", "--no-compile", "--constraint", ROOT / "requirements.lock", package(tmp_path))
    (tmp_path / "demo.py").write_bytes((ROOT / "examples" / "demo.py").read_bytes())
    home.mkdir()
    options = {"cwd": home, "env": {"PATH": os.defpath, "HOME": str(home), "TMPDIR": str(home)}}

    assert "serve" in run(programs / "sheepgroup", "--help", **options)
    story = run(programs / "python", tmp_path / "demo.py", **options)
    assert "WAITING" in story
    assert "The file survived" in story
    assert list(home.iterdir()) == []
    for name in ("sheepgroup", "sheepgroup_drivers"):
        assert list(programs.parent.glob(f"lib/*/site-packages/{name}/py.typed"))


def boards(cluster):
    files = (cluster[number].attached_dir / "board.json" for number in cluster.up)
    replicas = (json.loads(file.read_text()) if file.exists() else {} for file in files)
    return [{topic: text for topic, (_, text) in replica.items()} for replica in replicas]


@pytest.mark.drivers("local")
@pytest.mark.cluster(attach=[*NOTICEBOARD, "serve"], timeout_s=2)
@pytest.mark.parametrize("name", ["stale-node-starts-first", "random-1"])
def test_the_noticeboard_survives_restarts(cluster, name):
    expected = {}

    def post_and_compare(step):
        if step.status == "running":
            # Every other post replaces an earlier one, which the nodes that are down still hold.
            topic = "latest" if step.epoch % 2 else f"epoch {step.epoch}"
            expected[topic] = step.where
            cluster.run("post", topic, step.where, program=NOTICEBOARD)
            wait_until(
                lambda: boards(cluster) == [expected] * len(cluster.up),
                lambda: f"{expected} in each of {boards(cluster)}",
            )

    Scenario.read(Path(__file__).with_name("scenarios") / f"{name}.txt").run(cluster, post_and_compare)
    assert f"epoch {cluster.info().epoch}: " in cluster[cluster.up[0]].log()


def test_the_noticeboard_stays_under_a_hundred_lines():
    assert len(NOTICEBOARD[1].read_text().splitlines()) < 100
