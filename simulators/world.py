"""Virtual time, one source of chance, and a trace: all that a schedule may depend on."""

import heapq
import itertools
import os
import random
from collections import deque
from collections.abc import Callable
from typing import Any

TRACE_LINES = 300


class Violation(AssertionError):
    """A checker saw a guarantee broken."""


class ScheduleFailed(AssertionError):
    """Holds the seed and the end of the trace; its cause is what went wrong."""


class World:
    def __init__(self, seed: int, *, tracing: bool = False) -> None:
        self.seed = seed
        self.random = random.Random(seed)
        self.now = 0.0
        self.tracing = tracing
        self.trace: deque[str] = deque(maxlen=None if "SHEEPGROUP_SEED" in os.environ else TRACE_LINES)
        self._agenda: list[tuple[float, int, Callable[..., object], tuple[Any, ...]]] = []
        self._order = itertools.count()

    def at(self, time: float, action: Callable[..., object], *arguments: Any) -> None:
        """Actions that are due at the same time run in the order in which they were scheduled."""
        heapq.heappush(self._agenda, (max(time, self.now), next(self._order), action, arguments))

    def after(self, delay_s: float, action: Callable[..., object], *arguments: Any) -> None:
        self.at(self.now + delay_s, action, *arguments)

    def run(self, duration_s: float, until: Callable[[], bool] | None = None) -> bool:
        """Lets time pass. With `until`, stops as soon as that holds, and says whether it came to hold."""
        end, agenda = self.now + duration_s, self._agenda
        while not (until and until()):
            if not agenda or agenda[0][0] > end:
                self.now = end
                return False
            self.now, _, action, arguments = heapq.heappop(agenda)
            action(*arguments)
        return True

    def note(self, template: str, *values: object) -> None:
        """Adds `template % values` to the trace, which is made only when a failed seed is replayed."""
        if self.tracing:
            self.trace.append(f"{self.now:10.4f}  {template % values}")


def run_seed(schedule: Callable[[World], None], seed: int) -> None:
    try:
        schedule(World(seed))
    except Exception as first:
        replay = World(seed, tracing=True)
        try:
            schedule(replay)
        except Exception as again:
            lines = [*replay.trace, f"{type(again).__name__}: {again}", f"Replay with SHEEPGROUP_SEED={seed}"]
            raise ScheduleFailed("\n".join([f"seed {seed} failed", *lines])) from again
        raise RuntimeError(
            f"seed {seed} failed once and passed on replay: it is not deterministic"
        ) from first


def run_batch(schedule: Callable[[World], None], quick: int) -> None:
    """Runs `quick` seeds, unless SHEEPGROUP_SEED names one, or SHEEPGROUP_SEEDS a range such as 0:100000."""
    if seed := os.environ.get("SHEEPGROUP_SEED"):
        run_seed(schedule, int(seed))
        return
    seeds = os.environ.get("SHEEPGROUP_SEEDS", f"0:{quick}")
    first, _, end = seeds.partition(":")
    if not (first.isdecimal() and end.isdecimal() and int(first) < int(end)):
        raise ValueError(f"SHEEPGROUP_SEEDS must be FIRST:END, with FIRST below END, not {seeds!r}.")
    for number in range(int(first), int(end)):
        run_seed(schedule, number)
