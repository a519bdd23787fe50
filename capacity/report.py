"""A report as a list of blocks, shown in a terminal or as one self-contained HTML page.

Every string in a block is plain text, whoever wrote it: both renderers escape it.
"""

import base64
import hashlib
import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from html import escape
from importlib import resources

import rich.box
import rich.console
import rich.table
import rich.text

_FIGURE = re.compile(r"[-+<>$ ]*([\d,.]+(e[-+]?\d+)? ?[a-zA-Z%/]{0,5})?")  # with any short unit


@dataclass(frozen=True, slots=True)
class Heading:
    text: str


@dataclass(frozen=True, slots=True)
class Text:
    text: str
    strong: bool = False


@dataclass(frozen=True, slots=True)
class Code:
    """Lines to copy, never wrapped."""

    text: str


@dataclass(frozen=True, slots=True)
class Table:
    """Columns of figures are aligned right."""

    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    marked_row: int | None = None

    def is_numeric(self, column: int) -> bool:
        return all(_FIGURE.fullmatch(row[column]) for row in self.rows)


@dataclass(frozen=True, slots=True)
class Series:
    name: str
    points: Sequence[tuple[float, float]]  # a point that is not finite is left out
    joined: bool = True  # False draws the points alone


@dataclass(frozen=True, slots=True)
class LineChart:
    """Shown in HTML only."""

    title: str
    x_label: str
    y_label: str
    series: Sequence[Series]
    targets: Mapping[str, float] = field(default_factory=dict)  # labelled horizontal lines
    log_y: bool = False


@dataclass(frozen=True, slots=True)
class Cell:
    value: float | None  # higher is darker; None is not shaded
    text: str
    marked: bool = False


@dataclass(frozen=True, slots=True)
class HeatGrid:
    row_title: str
    column_title: str
    rows: Sequence[str]
    columns: Sequence[str]
    cells: Sequence[Sequence[Cell]]  # by row, then column

    @property
    def corner(self) -> str:
        return f"{self.row_title} \\ {self.column_title}"


Block = Heading | Text | Code | Table | LineChart | HeatGrid


def print_report(blocks: Iterable[Block]) -> None:
    console = rich.console.Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = max(console.width, 120)
    for block in blocks:
        match block:
            case Heading(text):
                console.print()
                console.print(_printable(text), style="bold underline")
            case Text(text, strong):
                console.print(_printable(text), style="bold" if strong else None)
            case Code(text):
                console.print(_printable(text), soft_wrap=True)
            case Table():
                console.print(_terminal_table(block))
            case HeatGrid():
                rows = [
                    [name, *(cell.text + (" *" if cell.marked else "") for cell in cells)]
                    for name, cells in zip(block.rows, block.cells, strict=True)
                ]
                console.print(_terminal_table(Table([block.corner, *block.columns], rows)))


def _printable(text: str) -> rich.text.Text:
    """Without the control characters by which a name could drive the terminal."""
    return rich.text.Text("".join(c if c.isprintable() or c == "\n" else "?" for c in text))


def _terminal_table(block: Table) -> rich.table.Table:
    table = rich.table.Table(
        box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True
    )
    for index, name in enumerate(block.columns):
        justify: rich.console.JustifyMethod = "right" if block.is_numeric(index) else "left"
        table.add_column(_printable(name), justify=justify, overflow="fold")
    for index, row in enumerate(block.rows):
        style = "bold green" if index == block.marked_row else None
        table.add_row(*(_printable(cell) for cell in row), style=style)
    return table


def html_report(title: str, blocks: Iterable[Block]) -> str:
    """Write it out as UTF-8. Its content policy lets it load nothing and run only its script."""
    script = _asset("vendor/uplot/uPlot.iife.min.js") + _asset("report_page/charts.js")
    style = _asset("vendor/uplot/uPlot.min.css") + _asset("report_page/style.css")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    body = "\n".join(_html(block) for block in blocks)
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<title>{escape(title)}</title>
<style>{style}</style>
</head>
<body>
<main>
<h1>{escape(title)}</h1>
{body}
</main>
<script>{script}</script>
</body>
</html>
"""


def _asset(path: str) -> str:
    return resources.files("capacity").joinpath(path).read_text("utf-8")


def _html(block: Block) -> str:
    match block:
        case Heading(text):
            return f"<h2>{escape(text)}</h2>"
        case Text(text, strong):
            return f"<p{_classes(strong=strong)}>{escape(text)}</p>"
        case Code(text):
            return f"<pre>{escape(text)}</pre>"
        case Table():
            return _table_html(block)
        case LineChart():
            return _chart_html(block)
        case HeatGrid():
            return _grid_html(block)


def _classes(**wanted: bool) -> str:
    names = " ".join(name for name, is_wanted in wanted.items() if is_wanted)
    return f' class="{names}"' if names else ""


def _table_html(table: Table) -> str:
    aligned = [_classes(number=table.is_numeric(index)) for index in range(len(table.columns))]

    def cells(tag: str, texts: Sequence[str]) -> str:
        pairs = zip(aligned, texts, strict=True)
        return "".join(f"<{tag}{align}>{escape(text)}</{tag}>" for align, text in pairs)

    rows = "".join(
        f"<tr{_classes(marked=index == table.marked_row)}>{cells('td', row)}</tr>"
        for index, row in enumerate(table.rows)
    )
    return f'<div class="wide"><table><tr>{cells("th", table.columns)}</tr>{rows}</table></div>'


def _grid_html(grid: HeatGrid) -> str:
    values = [cell.value for row in grid.cells for cell in row if cell.value is not None]
    low, high = min(values, default=0), max(values, default=0)

    def cell_html(cell: Cell) -> str:
        heat = 0.0 if cell.value is None else 8 + 47 * (cell.value - low) / (high - low or 1)
        marked = _classes(marked=cell.marked)
        return f'<td{marked} style="--heat:{heat:.0f}%">{escape(cell.text)}</td>'

    head = "".join(f"<th>{escape(name)}</th>" for name in (grid.corner, *grid.columns))
    rows = "".join(
        f"<tr><th>{escape(name)}</th>{''.join(map(cell_html, cells))}</tr>"
        for name, cells in zip(grid.rows, grid.cells, strict=True)
    )
    return f'<div class="wide"><table class="grid"><tr>{head}</tr>{rows}</table></div>'


def _chart_html(chart: LineChart) -> str:
    # The chart library wants one list of x values for all series.
    columns = [_by_x(series, chart.log_y) for series in chart.series]
    keys = sorted({key for column in columns for key in column})
    spec = {
        "xLabel": chart.x_label,
        "yLabel": chart.y_label,
        "logY": chart.log_y,
        "targets": [(name, y) for name, y in chart.targets.items() if math.isfinite(y)],
        "series": [{"name": series.name, "joined": series.joined} for series in chart.series],
        "data": [[x for x, _ in keys], *([column.get(key) for key in keys] for column in columns)],
    }
    return (
        f'<figure data-chart="{escape(json.dumps(spec))}">'
        f"<figcaption>{escape(chart.title)}</figcaption></figure>"
    )


def _by_x(series: Series, log_y: bool) -> dict[tuple[float, int], float]:
    """Keyed by x and a count, so that two points at one x both survive."""
    seen: Counter[float] = Counter()
    column = {}
    for x, y in series.points:
        if math.isfinite(x) and math.isfinite(y) and (y > 0 or not log_y):
            column[x, seen[x]] = y
            seen[x] += 1
    return column
