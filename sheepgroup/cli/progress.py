"""A progress bar on stderr, if that is a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

lazy from rich import progress
lazy from rich.console import Console

from sheepgroup.logs import printable

Update = Callable[..., None]
"""Takes the work that is done, the work in all or 0 if that is not known, and perhaps a remark."""


@contextmanager
def progress_bar(title: str, *, in_bytes: bool = True, wanted: bool = True) -> Iterator[Update]:
    if not (wanted and sys.stderr.isatty()):
        yield lambda *_: None
        return
    amounts = (
        progress.DownloadColumn(binary_units=True),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
    )
    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        *(amounts if in_bytes else [progress.TaskProgressColumn()]),
        progress.TextColumn("{task.fields[remark]}", markup=False),
    )
    with progress.Progress(
        *columns, console=Console(stderr=True), transient=True, redirect_stdout=False
    ) as bar:
        task = bar.add_task(printable(title)[:40], total=None, remark="")

        def update(done: int, total: int, remark: str = "") -> None:
            bar.update(task, completed=done, total=total or None, remark=printable(remark))

        yield update
