"""What users stored with an earlier version opens, whole."""

import random
import shutil
from pathlib import Path

import pytest

from sheepgroup.errors import NotFound

OBJECTS = {"small": b"baa", "empty": b"", "dir/größer": random.Random(1).randbytes(70_000)}


@pytest.mark.drivers("local")
def test_a_directory_of_format_1_opens_with_its_history_and_its_objects(cluster):
    folder = shutil.copytree(Path(__file__).with_name("stored") / "format-1", cluster[0].dir)
    assert cluster.json("epoch", "verify", "--dir", folder)["ok"]

    history = cluster.start(0).wait_running().history()
    assert [(e.term, e.epoch, e.forced_starts, sorted(m.name for m in e.members)) for e in history] == [
        (1, 1, 0, ["n0", "n1"]),
        (2, 2, 1, ["n0"]),
        (3, 3, 1, ["n0"]),
        (4, 3, 1, ["n0"]),
    ]
    assert history[-1].members[0].zone == "rack 1"
    objects = cluster.objects(0)
    assert {each.key: objects.get(each.key) for each in objects.list()} == OBJECTS
    with pytest.raises(NotFound):
        objects.get("deleted")
    objects.put("small", b"new")
    assert objects.get("small") == b"new"
