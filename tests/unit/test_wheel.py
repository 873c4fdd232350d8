import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_wheel_has_the_fixture_and_the_conformance_kit_and_no_simulator(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        names = set(wheel.namelist())

    testing = {str(path.relative_to(ROOT)) for path in (ROOT / "sheepgroup/testing").rglob("*.py")}
    assert {"sheepgroup/testing/plugin.py", "sheepgroup/testing/conformance/__init__.py"} <= testing <= names
    folders = {name.partition("/")[0] for name in names if ".dist-info/" not in name}
    assert folders == {"sheepgroup", "sheepgroup_drivers"}
    assert [name for name in names if "simulat" in name] == []
