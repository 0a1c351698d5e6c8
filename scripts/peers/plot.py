"""The rows of the case `load` as bar charts, in SVG."""

import re
from collections.abc import Sequence
from html import escape

from .report import Row, figure

WIDTH, LABELS, BAR, PANEL_GAP = 490, 230, 20, 44
COLUMNS = 2


def bars_of(rows: Sequence[Row]) -> dict[str, float]:
    """LMCache's best variant may differ from row to row, and goes unnamed."""
    peers = {re.sub(", shared .*", "", row.baseline): row.baseline_value for row in rows}
    return {"kvrack": rows[0].value} | dict(reversed(peers.items()))


def panel(rows: Sequence[Row]) -> str:
    bars, work = bars_of(rows), rows[0].work.capitalize()
    title = f"{work}: higher" if rows[0].unit == "1/s" else f"{work}, in {rows[0].unit}: lower"
    parts = [f'<text y="14" font-weight="bold">{escape(title)} is better</text>']
    for number, (name, value) in enumerate(bars.items()):
        top, length = 24 + number * BAR, (WIDTH - LABELS - 60) * value / max(bars.values())
        colour = "#1f6feb" if name == "kvrack" else "#9aa4ae"
        parts += [
            f'<text y="{top + 12}">{escape(name)}</text>',
            f'<rect x="{LABELS}" y="{top}" width="{length:.0f}" height="15" fill="{colour}"/>',
            f'<text x="{LABELS + length + 6:.0f}" y="{top + 12}">{figure(value)}</text>',
        ]
    return "\n".join(parts)


def draw(rows: Sequence[Row]) -> str:
    works = list(dict.fromkeys(row.work for row in rows))
    height = PANEL_GAP + BAR * len(bars_of(rows))
    # The first has a line of its own, so that each median stands beside its percentile.
    places = [0, *range(COLUMNS, COLUMNS + len(works) - 1)]
    panels = [
        f'<g transform="translate({10 + place % COLUMNS * WIDTH} {8 + place // COLUMNS * height})">'
        f"\n{panel([row for row in rows if row.work == work])}\n</g>"
        for place, work in zip(places, works, strict=True)
    ]
    size = f'width="{COLUMNS * WIDTH + 10}" height="{(places[-1] // COLUMNS + 1) * height}"'
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    )
    return "\n".join([head, f'<rect {size} fill="white"/>', *panels, "</svg>\n"])
