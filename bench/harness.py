"""What a benchmark case is given.

@case
def notify(bench: Bench) -> None:
    '''The first line is shown by --list.'''
    for driver in bench.drivers():
        with bench.cluster(driver, store=False) as cluster:
            client = cluster.start(0, 1, 2).format().client()
            bench.record("notify", driver, timed_ms(lambda: client.notify(b"x"), bench.size(500)), "ms")
"""

import shutil
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from bench.report import Figure
from sheepgroup.client import runner
from sheepgroup.testing import zookeeper
from sheepgroup.testing.cluster import DRIVERS, Cluster

Case = Callable[["Bench"], None]

CASES: dict[str, Case] = {}
LONG_CASES: set[str] = set()


def case(function: Case) -> Case:
    name = function.__name__.replace("_", "-")
    assert name not in CASES, f"Two cases are named {name}"
    CASES[name] = function
    return function


def long_case(function: Case) -> Case:
    """A case that runs only when its whole name is given."""
    LONG_CASES.add(function.__name__.replace("_", "-"))
    return case(function)


class Bench:
    def __init__(self, scratch: Path, drivers: Sequence[str], quick: bool, minutes: float) -> None:
        self.quick = quick
        self.minutes = minutes
        """How long a case that runs by the clock should take for each driver."""
        self.case = ""
        self.figures: list[Figure] = []
        self.skipped: list[str] = []
        self._scratch = scratch
        self._drivers = drivers

    def size(self, full: int) -> int:
        """A number of rounds or items: a tenth of it under --quick."""
        return max(1, full // 10) if self.quick else full

    def has(self, met: object, what: str, remedy: str) -> bool:
        """Whether `met`; if not, the report says that `what` was skipped, and how to get it."""
        line = f"{what}: {remedy}"
        if not met and line not in self.skipped:
            self.skipped.append(line)
        return bool(met)

    def has_program(self, name: str, remedy: str) -> bool:
        return self.has(shutil.which(name), name, remedy)

    def has_zookeeper(self) -> bool:
        return self.has(zookeeper.installed(), "ZooKeeper", "apt-get install zookeeper")

    def drivers(self, *among: str) -> list[str]:
        """The drivers that were asked for and can run here."""
        asked = [driver for driver in among or DRIVERS if driver in self._drivers]
        return [driver for driver in asked if driver != "zookeeper" or self.has_zookeeper()]

    @contextmanager
    def folder(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(dir=self._scratch) as folder:
            yield Path(folder)

    @contextmanager
    def cluster(self, driver: str, **options: Any) -> Iterator[Cluster]:
        """A `Cluster` in a folder of its own, whose logs are shown if the case fails."""
        with ExitStack() as resources:
            folder = resources.enter_context(self.folder())
            cluster = resources.enter_context(Cluster(folder, driver, **options))
            try:
                yield cluster
                cluster.check_logs()
            except Exception:
                for node in cluster.nodes.values():
                    print(f"--- {node.name}\n{node.log()[-4000:]}", file=sys.stderr)
                raise

    def record(
        self,
        what: str,
        subject: str,
        samples: Iterable[float],
        unit: str,
        *,
        target: float | None = None,
        peer: bool = False,
    ) -> None:
        """Adds a row. `subject` is a driver or a peer; ours are compared with the peers of the same `what`.

        More is better if the unit ends in "/s", and otherwise less is.
        """
        figure = Figure(self.case, what, subject, tuple(samples), unit, target, peer)
        self.figures.append(figure)
        print(f"  {what}, {subject}: {figure.median:.4g} {unit}", file=sys.stderr, flush=True)


def run_async[T](coroutine: Coroutine[Any, Any, T]) -> T:
    """Uses the blocking clients' event loop. Given a second one, gRPC would wake both for each event."""
    return runner.run(coroutine)


def ms_since(began: float) -> float:
    """`began` is a reading of `time.monotonic`, which all processes share."""
    return (time.monotonic() - began) * 1000


def timed_ms(action: Callable[[], object], rounds: int, *, warm_up: int = 1) -> list[float]:
    samples = []
    for _ in range(warm_up + rounds):
        began = time.monotonic()
        action()
        samples.append(ms_since(began))
    return samples[warm_up:]


async def awaited_ms(
    action: Callable[[], Awaitable[object]], rounds: int, *, warm_up: int = 1
) -> list[float]:
    samples = []
    for _ in range(warm_up + rounds):
        began = time.monotonic()
        await action()
        samples.append(ms_since(began))
    return samples[warm_up:]
