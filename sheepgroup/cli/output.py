"""Output for a terminal or a pipe. All text passes through here, and none can carry control characters."""

import json
import os
import re
import shutil
import sys
import time
from collections.abc import Iterable, Sequence
from itertools import islice

import click
lazy import msgspec
lazy from rich.console import Console
lazy from rich.table import Table
lazy from rich.text import Text

from sheepgroup.logs import printable

_MAX_PADDED_WIDTH = 40
_MAX_FITTED_ROWS = 300
_JSON_VALUES_AT_ONCE = 256
_UNITS_OF_TIME = (("d", 86_400), ("h", 3600), ("min", 60))


def on_terminal() -> bool:
    return sys.stdout.isatty()


def _styled(text: str, color: str | None) -> str:
    return click.style(text, fg=color, bold=True) if color and not os.environ.get("NO_COLOR") else text


def say(text: str = "", *, color: str | None = None) -> None:
    """Prints one line, and flushes it."""
    click.echo(_styled(printable(text), color))


def say_prose(text: str, label: str = "", color: str | None = None) -> None:
    """Prints sentences after a label. On a terminal they wrap at spaces, though not inside a `command`."""
    text = printable(text)
    if on_terminal():
        indent = len(label) + 1 if label else 0
        text = f"\n{' ' * indent}".join(_wrap(text, shutil.get_terminal_size().columns - indent))
    click.echo(f"{_styled(label, color)} {text}" if label else text)


def _wrap(text: str, width: int) -> list[str]:
    lines: list[str] = []
    for word in re.findall(r"(?:`[^`]*`|\S)+", text):
        if lines and len(lines[-1]) + len(word) < width:
            lines[-1] += f" {word}"
        else:
            lines.append(word)
    return lines


def say_to_stderr(text: str) -> None:
    click.echo(printable(text), err=True)


def say_json(value: object) -> None:
    """Prints one line of ASCII."""
    click.echo(json.dumps(value))


def say_json_list(values: Iterable[object]) -> None:
    """As `say_json`, without holding a long list in memory."""
    rest, separator = iter(values), ""
    sys.stdout.write("[")
    while batch := list(islice(rest, _JSON_VALUES_AT_ONCE)):
        # msgspec encodes several times as fast as `json`, but escapes only what JSON must.
        text = msgspec.json.format(msgspec.json.encode(batch), indent=0).decode()[1:-1]
        if not text.isascii() or "\x7f" in text:
            text = re.sub("[^ -~]+", lambda run: json.dumps(run[0])[1:-1], text)
        sys.stdout.write(separator + text)
        separator = ", "
    click.echo("]")


def say_fields(fields: Sequence[tuple[str, str]]) -> None:
    """Prints labels and values in two columns, and leaves out the empty values."""
    width = max(len(label) for label, _ in fields)
    for label, value in fields:
        if value:
            say_prose(value, f"{label:{width}} ")


def say_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Fits the table to a terminal. In a pipe each row is one whole line, and no cell is empty."""
    cells = [[printable(str(cell)) or "-" for cell in row] for row in rows]
    if on_terminal() and len(cells) <= _MAX_FITTED_ROWS:
        _say_fitted(headings, cells)
        return
    cells.insert(0, list(headings))
    widths = [min(max(map(len, column)), _MAX_PADDED_WIDTH) for column in zip(*cells, strict=True)]
    click.echo("\n".join("  ".join(map(str.ljust, row, widths, strict=False)).rstrip() for row in cells))


def _say_fitted(headings: Sequence[str], cells: list[list[str]]) -> None:
    table = Table(box=None, pad_edge=False, header_style="" if os.environ.get("NO_COLOR") else "bold")
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in cells:
        table.add_row(*map(Text, row))
    Console().print(table)


def count(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def listed(names: Iterable[str], most: int = 12) -> str:
    """The names with commas between, and a count in place of the rest if they are many."""
    every = list(names)
    if len(every) <= most:
        return ", ".join(every)
    return f"{', '.join(every[: most - 1])} and {len(every) - most + 1} more"


def iso_time(time_ms: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time_ms // 1000))


def duration(seconds: float) -> str:
    for unit, length in _UNITS_OF_TIME:
        if seconds >= 2 * length:
            return f"{seconds // length:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"


def size(size_bytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if size_bytes < 1024:
            return f"{size_bytes:.{0 if unit == 'B' else 1}f} {unit}"
        size_bytes /= 1024
    return f"{size_bytes:.1f} PiB"
