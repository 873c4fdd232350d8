"""`sheepgroup epoch report`: one HTML page, with a lane for each node and a column for each record."""

import html
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.resources import files
from itertools import groupby
from typing import Self

from sheepgroup.cli.formatting import name_order, names
from sheepgroup.cli.history import Activation, RecordSource, start_of
from sheepgroup.cli.output import count, iso_time
from sheepgroup.group.records import Start
from sheepgroup.logs import printable

_MAX_WIDE_COLUMNS = 10
_MAX_TALL_LANES = 24
_MARKS = {
    "joined": ("+", "joined"),
    "rejoined": ("↻", "rejoined"),
    "changed": ("~", "changed"),
    "goodbye": ("−", "said goodbye"),  # noqa: RUF001
    "gone": ("×", "process gone"),  # noqa: RUF001
    "silent": ("?", "silent"),
    "expelled": ("!", "expelled"),
    "left-out": ("/", "left out"),
    "removed": ("■", "removed for good"),
}
_STARTS = {Start.FORMAT: "format", Start.GATHERED: "restart", Start.FORCED: "forced start"}


@dataclass(frozen=True)
class Chart:
    """The end of one history."""

    records: Sequence[Activation]
    source: str
    fork_term: int | None

    @classmethod
    def of(cls, history: RecordSource, most: int, source: str, fork_term: int | None) -> Self:
        first_term = max(1, history.last_term - most + 1)
        return cls(list(history.records(first_term, history.last_term)), source, fork_term)

    def lanes(self) -> dict[str, str]:
        """Each node's id and label, in the order of the labels."""
        latest = {change.id: change.name for record in self.records for change in record.changes}
        latest |= {member.id: member.name for record in self.records for member in record.members}
        ordered = sorted(latest.items(), key=lambda lane: name_order(lane[1]))
        namesakes = [list(alike) for _, alike in groupby(ordered, lambda lane: lane[1])]
        return {
            id_: f"{name} ({id_[:4]})" if len(alike) > 1 else name
            for alike in namesakes
            for id_, name in alike
        }


def _text(value: object) -> str:
    return html.escape(printable(str(value)))


def render(charts: Sequence[Chart], forks: Sequence[str]) -> str:
    title = f"Epochs of cluster {_text(charts[0].records[-1].cluster_id[:8])}"
    columns = max(len(chart.records) for chart in charts)
    return "\n".join(
        [
            '<!doctype html><html lang="en"><head><meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; """
            """style-src 'unsafe-inline'">""",
            f"<title>{title}</title>",
            f"<style>{files('sheepgroup.cli').joinpath('report.css').read_text('utf-8')}</style>",
            f"</head><body><h1>{title}</h1>",
            *(f'<p class="alarm">{_text(fork)}</p>' for fork in forks),
            _legend(charts),
            *(part for number, chart in enumerate(charts) for part in _chart(chart, number, columns)),
            *(part for number, chart in enumerate(charts) for part in _causes(chart, number)),
            "</body></html>\n",
        ]
    )


def _legend(charts: Sequence[Chart]) -> str:
    kinds = {change.kind for chart in charts for record in chart.records for change in record.changes}
    starts = {start_of(record) for chart in charts for record in chart.records}
    keys = [
        '<i class="swatch member"></i>member',
        *(f'<i class="swatch {s}"></i>{_STARTS[s]}' for s in (Start.GATHERED, Start.FORCED) if s in starts),
        *(f'<b class="{kind}">{sign}</b>{words}' for kind, (sign, words) in _MARKS.items() if kind in kinds),
    ]
    return f'<ul class="legend">{"".join(f"<li>{key}</li>" for key in keys)}</ul>'


def _summary(chart: Chart) -> str:
    first, last = chart.records[0], chart.records[-1]
    restarts = sum(start_of(record) is Start.GATHERED for record in chart.records)
    forced = sum(start_of(record) is Start.FORCED for record in chart.records)
    earlier = f" {count(first.term - 1, 'earlier record')} not drawn; see --last." if first.term > 1 else ""
    return (
        f"Epochs {first.epoch} to {last.epoch}, from {iso_time(first.time_ms)} to {iso_time(last.time_ms)}, "
        f"with {count(restarts, 'restart')} and {count(forced, 'forced start')}. "
        f"It ends with {count(len(last.members), 'member')}.{earlier}"
    )


def _chart(chart: Chart, number: int, columns: int) -> Iterator[str]:
    lanes = chart.lanes()
    shape = (
        f"{'wide' if columns <= _MAX_WIDE_COLUMNS else 'narrow'} {'dense' * (len(lanes) > _MAX_TALL_LANES)}"
    )
    yield f"<h2>The history in {_text(chart.source)}</h2><p>{_summary(chart)}</p>"
    yield '<div class="scroller">'
    yield f'<div class="chart {shape}" style="--columns:{columns};--lanes:{len(lanes)}">'
    yield '<div class="corner">epoch</div>'
    for column, record in enumerate(chart.records, 2):
        yield _heading(chart, number, record, column)
    rows = {id_: row for row, id_ in enumerate(lanes, 2)}
    for id_, label in lanes.items():
        yield f'<div class="lane" style="grid-row:{rows[id_]}" title="{_text(label)}">{_text(label)}</div>'
    yield from _bars(chart, rows)
    for column, record in enumerate(chart.records, 2):
        yield from _marks(record, column, rows)
    yield "</div></div>"


def _marks(record: Activation, column: int, rows: dict[str, int]) -> Iterator[str]:
    drawn = set()
    for change in record.changes:
        # A node may have two changes in one record; the first is drawn, and the table has both.
        if change.id not in drawn:
            drawn.add(change.id)
            sign, words = _MARKS.get(change.kind, ("•", change.kind))
            detail = _text(change.detail or words)
            yield (
                f'<div class="mark" style="grid-area:{rows[change.id]}/{column}" '
                f'title="{_text(change.name)}, epoch {record.epoch}: {detail}">'
                f'<b class="{_text(change.kind)}">{sign}</b><span>{detail}</span></div>'
            )


def _heading(chart: Chart, number: int, record: Activation, column: int) -> str:
    start, time = start_of(record), iso_time(record.time_ms)
    forks_here = record.term == chart.fork_term
    kind = f"{start}{' fork' * forks_here}"
    event = ", ".join(filter(None, ["fork" * forks_here, _STARTS.get(start)]))
    return (
        f'<a class="heading {kind}" style="grid-column:{column}" href="#record-{number}-{record.term}" '
        f'title="{time}: {_text(record.cause)}"><strong>{record.epoch}</strong>'
        f"<time>{time[5:10]} {time[11:19]}</time><em>{event}</em></a>"
        f'<div class="band {kind}" style="grid-column:{column}"></div>'
    )


def _bars(chart: Chart, rows: dict[str, int]) -> Iterator[str]:
    """One bar for each unbroken stay, so that the page grows with the changes and not with their product."""
    since: dict[str, int] = {}
    members_by_column = [*({member.id for member in record.members} for record in chart.records), set()]
    for column, members in enumerate(members_by_column, 2):
        for id_ in sorted(since.keys() - members):
            yield f'<div class="member" style="grid-area:{rows[id_]}/{since.pop(id_)}/auto/{column}"></div>'
        since |= dict.fromkeys(members - since.keys(), column)


def _causes(chart: Chart, number: int) -> Iterator[str]:
    yield f"<h2>Causes in {_text(chart.source)}, newest first</h2><table>"
    yield "<tr><th>Epoch</th><th>Term</th><th>Time</th><th>Cause</th><th>Members</th></tr>"
    for record in reversed(chart.records):
        cells = record.epoch, record.term, iso_time(record.time_ms), record.cause, names(record.members, 6)
        row = "".join(f"<td>{_text(cell)}</td>" for cell in cells)
        yield f'<tr id="record-{number}-{record.term}" class="{start_of(record)}">{row}</tr>'
    yield "</table>"
