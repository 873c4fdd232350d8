"""The README's chart, from the figures of a run."""

from collections.abc import Sequence
from html import escape

from bench.report import Figure

HEADLINE = {
    "SIGKILL to a new membership, 3 hosts": "A process is killed",
    "silence to a new membership, 3 hosts": "A host falls silent",
    "stall when a link fails": "One of two links fails",
    "stall when a black hole opens": "An MTU black hole opens",
    "SIGKILL to a new membership": "A process is killed, all on one machine",
}
_WIDTH, _NAMES, _BARS, _LINE = 720, 230, 400, 22
_OURS, _THEIRS = "#0969da", "#8c959f"


def as_svg(figures: Sequence[Figure]) -> str:
    """For each failure, ours and the best peer. Each group has a linear scale of its own."""
    parts, y = [_text(12, _LINE, "Until the cluster is right again (shorter is better)", "bold")], _LINE
    for what, title in HEADLINE.items():
        ours = [figure for figure in figures if figure.what == what and not figure.peer]
        peers = [figure for figure in figures if figure.what == what and figure.peer]
        if not ours or not peers:
            continue
        group = [*ours, min(peers, key=lambda figure: figure.median)]
        y += _LINE * 3 // 2
        parts.append(_text(12, y, title, "bold"))
        for figure in group:
            y += _LINE
            parts += _bar(y, figure, max(each.median for each in group))
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{y + _LINE}" '
        'font-family="sans-serif" font-size="13">'
    )
    return "\n".join([head, '<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>\n"])


def _bar(y: int, figure: Figure, longest_ms: float) -> list[str]:
    width, ms = max(round(_BARS * figure.median / longest_ms), 1), figure.median
    colour = _THEIRS if figure.peer else _OURS
    return [
        _text(24, y, figure.subject if figure.peer else f"Sheepgroup, {figure.subject}"),
        f'<rect x="{_NAMES}" y="{y - 12}" width="{width}" height="15" fill="{colour}"/>',
        _text(_NAMES + width + 6, y, f"{ms:.0f} ms" if ms < 1000 else f"{ms / 1000:.3g} s"),
    ]


def _text(x: int, y: int, text: str, weight: str = "normal") -> str:
    return f'<text x="{x}" y="{y}" font-weight="{weight}">{escape(text)}</text>'
