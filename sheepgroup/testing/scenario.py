"""Restart scenarios: text files of steps, each with what every node that is up must then report.

drivers: local knet
start 0  -> unformatted
format   -> running 1: 0
crash    -> down
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from sheepgroup.errors import InvalidInput
from sheepgroup.testing.cluster import DRIVERS, Cluster, names

_STEP = re.compile(
    r"(?:(?P<node_action>start|stop|kill)\s+(?P<node>\d+)|(?P<action>crash|format|shutdown|recover))\s*->\s*"
    r"(?:(?P<status>down|unformatted|waiting)|running\s+(?P<epoch>\d+):(?P<members>(?:\s+\d+)+))",
    re.ASCII,
)


@dataclass(frozen=True)
class Step:
    where: str
    """Its file, line number and text."""
    action: str
    node: int | None
    status: str
    epoch: int
    members: tuple[int, ...]

    @classmethod
    def parse(cls, line: str, where: str) -> Self:
        match = _STEP.fullmatch(line)
        if not match:
            raise InvalidInput(f"{where}: this is not a step such as 'start 0 -> running 2: 0 1'.")
        return cls(
            where,
            action=match["node_action"] or match["action"],
            node=int(match["node"]) if match["node"] else None,
            status=match["status"] or "running",
            epoch=int(match["epoch"] or 0),
            members=tuple(map(int, (match["members"] or "").split())),
        )

    def take(self, cluster: Cluster) -> None:
        if self.action == "format":
            cluster.format(copies=1)
        else:
            getattr(cluster, self.action)(*([] if self.node is None else [self.node]))

    def check(self, cluster: Cluster) -> None:
        if self.status == "down":
            assert not cluster.up, f"The nodes {cluster.up} are up"
            return
        cluster.settle()
        for number in cluster.up:
            info = cluster.info(number)
            story = f"{cluster[number].name} reports {info}"
            assert info.status == self.status, story
            if self.status == "running":
                assert (info.epoch, info.members) == (self.epoch, self.member_names(cluster)), story

    def member_names(self, cluster: Cluster) -> list[str]:
        return names(cluster[number] for number in self.members)


@dataclass(frozen=True)
class Scenario:
    name: str
    drivers: tuple[str, ...]
    steps: tuple[Step, ...]

    @classmethod
    def read(cls, path: Path) -> Self:
        drivers: tuple[str, ...] = DRIVERS
        steps = []
        for number, whole_line in enumerate(path.read_text("utf-8-sig").splitlines(), 1):
            line = whole_line.partition("#")[0].strip()
            if line.startswith("drivers:"):
                drivers = tuple(line.removeprefix("drivers:").split())
                if not drivers or set(drivers) - set(DRIVERS):
                    raise InvalidInput(f"{path}:{number}: name some of the drivers {', '.join(DRIVERS)}.")
            elif line:
                steps.append(Step.parse(line, f"{path}:{number}: {line}"))
        if not steps:
            raise InvalidInput(f"{path} has no steps.")
        return cls(path.stem, drivers, tuple(steps))

    def run(self, cluster: Cluster, after_step: Callable[[Step], object] = lambda step: None) -> None:
        """Takes and checks each step, and calls `after_step`, in which to check a storage node's own data."""
        for step in self.steps:
            try:
                step.take(cluster)
                step.check(cluster)
                after_step(step)
            except Exception as error:
                error.add_note(f"At {step.where}")
                raise
        if self.steps[-1].status == "running":
            self._check_histories(cluster)

    def _check_histories(self, cluster: Cluster) -> None:
        seen = {step.epoch: step.member_names(cluster) for step in self.steps if step.status == "running"}
        histories = [cluster.history(number) for number in cluster.up]
        assert all(history == histories[0] for history in histories), "The nodes' epoch logs differ"
        recorded = {(record.epoch, *names(record.members)) for record in histories[0]}
        expected = {(epoch, *members) for epoch, members in seen.items()}
        assert recorded == expected, f"The log holds {sorted(recorded)}, and not {sorted(expected)}"
