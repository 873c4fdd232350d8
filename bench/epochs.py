"""A long history."""

import time
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from bench.harness import Bench, case, ms_since, timed_ms
from bench.membership import ms_to_serve, resident_mib
from sheepgroup.disk import directory, frames
from sheepgroup.group.log import LogWrite
from sheepgroup.group.records import Change, Entry, Start


def lengthen_logs(folders: list[Path], last_term: int) -> None:
    """Appends to stopped nodes' logs what they would have written, had a weight changed again and again."""
    log = directory.read_log(folders[0])
    entry, written = log.entry(log.last_term), bytearray()
    for term in range(log.last_term + 1, last_term + 1):
        parent = entry.record
        changed = replace(parent.members[0], weight=term % 2)
        record = replace(
            parent,
            term=term,
            epoch=parent.epoch + 1,
            parent=entry.hash,
            start=Start.NONE,
            members=(changed, *parent.members[1:]),
            changes=(Change(changed.id, changed.name, "changed", f"weight {changed.weight}"),),
        )
        entry = Entry.of(record)
        written += frames.encode_frame(LogWrite(term, [entry], term - 1, 0))
        written += frames.encode_frame(LogWrite(term + 1, [], term, 0))
    for folder in folders:
        with (folder / directory.LOG_FILE).open("ab") as file:
            file.write(written)


@case
def long_log(bench: Bench) -> None:
    """Opening, listing and catching up with a log of 100,000 epochs."""
    count = bench.size(100_000)
    for driver in bench.drivers():
        with bench.cluster(driver, store=False) as cluster:

            def record(what: str, samples: list[float], unit: str = "ms") -> None:
                bench.record(f"{count:,} epochs: {what}", cluster.driver, samples, unit)

            cluster.start(0, 1, 2).format().shutdown()
            lengthen_logs([cluster[number].dir for number in range(3)], count)
            cluster.start(0, 1, 2)
            record("start to serving", [ms_to_serve(cluster.stop(n).wait_running(), n) for n in range(3)])
            record("a new node, start to serving", [ms_to_serve(cluster, number) for number in (3, 4)])
            began = time.monotonic()
            history = cluster.history(4)
            record("read by a client", [ms_since(began)])
            assert len(history) > count
            for command in (["list"], ["list", "--json"], ["show", 2], ["verify", "--dir", cluster[0].dir]):
                samples = timed_ms(partial(cluster.run, "epoch", *command), 3, warm_up=0)
                record(f"`epoch {' '.join(map(str, command[:2]))}`", samples)
            record("daemon memory", [resident_mib(cluster[number].pid) for number in cluster.up], "MiB")
