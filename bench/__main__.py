"""Runs the cases, and prints one table."""

import importlib
import json
import pkgutil
import signal
import sys
import tempfile
import traceback
from pathlib import Path
from typing import TextIO

import click

import bench
from bench import chart, report
from bench.harness import CASES, LONG_CASES, Bench
from sheepgroup.testing.cluster import DRIVERS


def chosen_cases(words: tuple[str, ...]) -> list[str]:
    usual = [name for name in CASES if name not in LONG_CASES]
    chosen = []
    for word in words:
        matches = [word] if word in CASES else [name for name in usual if name.startswith(word)]
        if not matches:
            raise click.UsageError(f"There is no case {word!r}; --list shows them.")
        chosen += matches
    return list(dict.fromkeys(chosen)) or usual


def run_cases(run: Bench, names: list[str]) -> list[str]:
    """Returns the cases that failed. One failure does not cost the figures of the others."""
    failed = []
    for name in names:
        print(name, file=sys.stderr)
        run.case = name
        try:
            CASES[name](run)
        except Exception:
            traceback.print_exc()
            failed.append(name)
    return failed


@click.command()
@click.argument("words", metavar="[CASE]...", nargs=-1)
@click.option("--list", "list_only", is_flag=True, help="Show the cases, and run none.")
@click.option("--driver", "drivers", multiple=True, type=click.Choice(DRIVERS), help="Only this driver.")
@click.option("--quick", is_flag=True, help="A tenth of the rounds and sizes, to see that the cases work.")
@click.option(
    "--minutes",
    type=click.FloatRange(0, min_open=True),
    default=20,
    show_default=True,
    help="How long `endurance` runs on each driver.",
)
@click.option("--json", "json_file", type=click.File("w", lazy=False), help="Also write every sample here.")
@click.option("--chart", "chart_file", type=click.File("w"), help="Also draw the headline here, as SVG.")
@click.option(
    "--dir",
    "parent",
    type=click.Path(exists=True, file_okay=False, writable=True),
    default="/var/tmp",
    show_default=True,
    help="Where the nodes keep their data. On a tmpfs a sync costs nothing.",
)
def main(
    words: tuple[str, ...],
    list_only: bool,
    drivers: tuple[str, ...],
    quick: bool,
    minutes: float,
    json_file: TextIO | None,
    chart_file: TextIO | None,
    parent: str,
) -> None:
    """Measures Sheepgroup and its peers in one run. CASE is a name, or the start of several."""
    for module in pkgutil.iter_modules(bench.__path__):
        if module.name != "__main__":
            importlib.import_module(f"bench.{module.name}")
    if list_only:
        for name, function in CASES.items():
            summary = (function.__doc__ or "").partition("\n")[0]
            print(f"{name:24}{summary}{' (only when named)' if name in LONG_CASES else ''}")
        return
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the folders are removed.
    names, machine = chosen_cases(words), report.machine()
    with tempfile.TemporaryDirectory(prefix="sheepgroup-bench-", dir=parent) as scratch:
        run = Bench(Path(scratch), drivers or DRIVERS, quick, minutes)
        failed = run_cases(run, names)
    print(", ".join(f"{name} {value}" for name, value in machine.items()), end="\n\n")
    print(report.as_table(run.figures))
    for line in [*(f"Skipped {line}" for line in run.skipped), *(f"FAILED {name}" for name in failed)]:
        print(line)
    if json_file:
        outcome = {"quick": quick, "skipped": run.skipped, "failed": failed}
        json.dump(
            {"machine": machine, **outcome, "figures": report.as_json(run.figures)}, json_file, indent=1
        )
    if chart_file:
        chart_file.write(chart.as_svg(run.figures))
    sys.exit(bool(failed))


main()
