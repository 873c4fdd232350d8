import random
from pathlib import Path

import sheepgroup

EVERYONE = range(8)


def real_files():
    sources = sorted(Path(sheepgroup.__file__).parent.rglob("*.py"), key=lambda path: path.stat().st_size)
    files = {f"source/{number}/{path.name}": path.read_bytes() for number, path in enumerate(sources[::-10])}
    return files | {"empty": b"", "large": random.Random(60).randbytes(5 << 20)}


def test_eight_nodes_keep_their_history_and_their_files_through_three_power_cuts(cluster):
    # Sixteen processes that start at once on a small machine may starve each other for some seconds.
    cluster.timeout_s = 20
    cluster.start(*EVERYONE).format(copies=6)
    files = real_files()
    for number, (key, content) in enumerate(files.items()):
        cluster.objects(number % 8).put(key, content)

    for cut in range(3):
        last, *others = random.Random(cut).sample(EVERYONE, 8)
        assert cluster.crash().start(*others).info().missing == [f"n{last}"]
        cluster.start(last)
        files[f"after cut {cut}"] = b"%d" % cut
        cluster.objects(last).put(f"after cut {cut}", b"%d" % cut)

        history = cluster.history(last)
        assert [record.epoch for record in history] == [1] * (cut + 2)
        for number in EVERYONE:
            assert cluster.history(number) == history
            assert [key for key in files if cluster.objects(number).get(key) != files[key]] == []

    assert [epoch["epoch"] for epoch in cluster.json("epoch", "list")] == [1]
