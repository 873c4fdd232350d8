"""Figures, and how they are compared and shown."""

import os
import platform
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from sheepgroup import __version__


@dataclass(frozen=True)
class Figure:
    case: str
    what: str
    subject: str
    samples: tuple[float, ...]
    unit: str
    target: float | None = None
    peer: bool = False

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def spread(self) -> tuple[float, float]:
        """The 10th and the 90th percentile."""
        if len(self.samples) == 1:
            return self.median, self.median
        deciles = statistics.quantiles(self.samples, n=10, method="inclusive")
        return deciles[0], deciles[-1]

    @property
    def more_is_better(self) -> bool:
        return self.unit.endswith("/s")

    @property
    def meets_target(self) -> bool | None:
        if self.target is None:
            return None
        return self.median >= self.target if self.more_is_better else self.median <= self.target

    def ratios(self, figures: Sequence[Figure]) -> dict[str, float]:
        """How many times better this is than each peer that was measured doing the same, best peer first."""
        ratios = {
            other.subject: self.median / other.median if self.more_is_better else other.median / self.median
            for other in figures
            if other.peer
            and (other.what, other.unit) == (self.what, self.unit)
            and self.median * other.median
        }
        return {} if self.peer else dict(sorted(ratios.items(), key=lambda item: item[1]))


def machine() -> dict[str, Any]:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return {
        "sheepgroup": __version__,
        "python": platform.python_version(),
        "kernel": platform.release(),
        "cpu": next(models, platform.machine()),
        "cores": len(os.sched_getaffinity(0)),
        "load": round(os.getloadavg()[0], 2),
    }


def as_json(figures: Sequence[Figure]) -> list[dict[str, Any]]:
    return [
        asdict(figure)
        | {
            "median": figure.median,
            "spread": figure.spread,
            "meets_target": figure.meets_target,
            "ratios": figure.ratios(figures),
        }
        for figure in figures
    ]


def as_table(figures: Sequence[Figure]) -> str:
    """A Markdown table, in which the rows that measure the same thing stand together."""
    rows = [["what", "subject", "median", "10% to 90%", "samples", "target", "times better than"]]
    for what in dict.fromkeys(figure.what for figure in figures):
        alike = sorted((figure for figure in figures if figure.what == what), key=lambda figure: figure.peer)
        rows += [[what if figure is alike[0] else "", *_cells(figure, figures)] for figure in alike]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths, strict=False))} |" for row in rows)


def _cells(figure: Figure, figures: Sequence[Figure]) -> list[str]:
    verdict = "met" if figure.meets_target else "MISSED"
    return [
        figure.subject,
        f"{_number(figure.median)} {figure.unit}",
        " to ".join(map(_number, figure.spread)) if len(figure.samples) > 1 else "",
        str(len(figure.samples)),
        "" if figure.target is None else f"{_number(figure.target)} {verdict}",
        ", ".join(f"{peer} {_number(ratio)}" for peer, ratio in figure.ratios(figures).items()),
    ]


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
