"""A report as HTML: one page with no scripts and nothing to fetch, or the same within a notebook."""

import math
from base64 import b64encode
from collections.abc import Iterable
from html import escape
from pathlib import Path

from matplotlib.ticker import MaxNLocator

from gcu_zoo.report.document import Answer, Block, Bullets, Command, Heading, Intervals, Picture, Table

_COLOURS = {"better": "#007a5a", "worse": "#c24d00", "equivalent": "#0072b2"}
_STYLE = """
.gcu-zoo { overflow-wrap: anywhere; }
.gcu-zoo img { max-width: 100%; }
.gcu-zoo li { margin: 0.4em 0; }
.gcu-zoo pre { white-space: pre-wrap; }
.gcu-zoo .answer { font-size: 1.35em; font-weight: 600; line-height: 1.35; }
.gcu-zoo .caption { font-size: 0.875em; opacity: 0.75; }
.gcu-zoo .table { overflow-x: auto; overflow-wrap: normal; margin-top: 1.5em; }
.gcu-zoo table { border-collapse: collapse; font-size: 0.9em; font-variant-numeric: tabular-nums; }
.gcu-zoo th, .gcu-zoo td { border-bottom: 1px solid #8885; padding: 0.3em 1em 0.3em 0; text-align: left; }
.gcu-zoo td.short { white-space: nowrap; }
.gcu-zoo td.shaded { white-space: nowrap; text-align: center; padding: 0.3em 0.7em; }
.gcu-zoo .interval { display: grid; grid-template-columns: 2fr 4fr 2fr; gap: 0 1.5em; align-items: center; }
.gcu-zoo .interval svg { width: 100%; height: 100%; min-height: 3em; contain: size; overflow: visible; }
.gcu-zoo .interval .figure { font-size: 0.875em; line-height: 1.25; }
@media (max-width: 640px) {
  .gcu-zoo .interval { grid-template-columns: 1fr 1fr; gap: 0.2em 0.5em; margin-top: 0.6em; }
  .gcu-zoo .interval svg { grid-area: 2 / 1 / 3 / 3; min-height: 1.5em; }
  .gcu-zoo .interval .figure { text-align: right; }
}
"""
_PAGE = """<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>Activation report</title>
<style>
body {{ font: 16px/1.5 system-ui, sans-serif; max-width: 62em; margin: 1em auto; padding: 0 1em; }}
h1 {{ font-size: 0.9em; font-weight: normal; opacity: 0.75; }}
h2 {{ font-size: 1.15em; }}
h3 {{ font-size: 1em; margin-top: 2em; }}
</style>
</head>
<body>
{body}
</body>
</html>
"""


def as_page(blocks: Iterable[Block], folder: Path) -> str:
    return _PAGE.format(body=as_html(blocks, folder))


def as_html(blocks: Iterable[Block], folder: Path) -> str:
    """The pictures are inside it, so that it can be sent alone."""
    # The last two classes keep a notebook from reading the text between two dollar signs as mathematics.
    body = "\n".join(_html(block, folder) for block in blocks)
    return f'<div class="gcu-zoo tex2jax_ignore mathjax_ignore">\n<style>{_STYLE}</style>\n{body}\n</div>'


def _html(block: Block, folder: Path) -> str:
    match block:
        case Heading(level, text):
            return _tag(f"h{level}", text)
        case Answer(text):
            return _tag("p", text, "answer")
        case Intervals():
            return _intervals(block)
        case Bullets(items):
            return f"<ul>{''.join(_tag('li', item) for item in items)}</ul>"
        case Table(header, rows, caption, shades):
            cells = [[_tag("th", title) for title in header]]
            cells += [
                [_cell(text, shades.get((row, column))) for column, text in enumerate(texts)]
                for row, texts in enumerate(rows)
            ]
            body = "\n".join(f"<tr>{''.join(row)}</tr>" for row in cells)
            return f'<div class="table"><table>{body}</table></div>{_tag("p", caption, "caption")}'
        case Picture(stem, kind, caption):
            if not (file := folder / f"{stem}.png").exists():
                return ""
            source = f"data:image/png;base64,{b64encode(file.read_bytes()).decode()}"
            return f'<img alt="Plot of the {kind}" src="{source}">{_tag("p", caption, "caption")}'
        case Command(text):
            return _tag("pre", text)
    return _tag("p", block)


def _cell(text: object, shade: float | None) -> str:
    if shade is None:
        return _tag("td", text, "short" * (len(str(text)) < 30))
    return f'<td class="shaded" style="background: #009e73{round(160 * shade):02x}">{escape(str(text))}</td>'


def _intervals(plot: Intervals) -> str:
    """Each row is its own drawing, in percentages, so that the text keeps its size on a narrow screen."""
    ends = [x for row in plot.rows for x in (row.low, row.value, row.high) if math.isfinite(x)]
    least, most = min(-plot.margin, *ends), max(plot.margin, *ends)
    locator = MaxNLocator(5, steps=[1, 2, 5, 10], integer=plot.is_ratio)
    ticks = locator.tick_values(*((least, most) if least < most else (-1, 1)))

    def place(x: float) -> float:
        return round(min(max(6 + 88 * (x - ticks[0]) / (ticks[-1] - ticks[0]), 0), 100), 2)

    def line(start: float, end: float, heights: tuple[int, int], style: str) -> str:
        return (
            f'<line x1="{place(start)}%" x2="{place(end)}%" y1="{heights[0]}%" y2="{heights[1]}%" {style}/>'
        )

    def row(label: str, drawing: str, figure: str) -> str:
        return f'<div class="interval">{_tag("span", label)}<svg>{drawing}</svg>{figure}</div>'

    width = place(plot.margin) - place(-plot.margin)
    ground = f'<rect x="{place(-plot.margin)}%" width="{width:.2f}%" height="100%" fill="#0072b222"/>'
    ground += "".join(line(x, x, (0, 100), 'stroke="#8883"') for x in ticks)
    ground += line(0, 0, (0, 100), 'stroke="currentColor"')
    rows = []
    for item in plot.rows:
        colour = _COLOURS.get(item.verdict, "#6b6b6b")
        marks = line(item.low, item.high, (50, 50), f'stroke="{colour}" stroke-width="3"')
        marks += f'<circle cx="{place(item.value)}%" cy="50%" r="5" fill="{colour}"/>'
        verdict = f'<b style="color: {colour}">{escape(item.verdict)}</b>'
        rows.append(
            row(item.label, ground + marks, f'<span class="figure">{verdict}<br>{escape(item.text)}</span>')
        )
    axis = "".join(
        f'<text x="{place(x)}%" y="1.2em" text-anchor="middle" font-size="0.8em" fill="currentColor">'
        f"{f'×{10**x:.3g}' if plot.is_ratio else f'{x + 0:g}'}</text>"
        for x in ticks
    )
    return "\n".join([*rows, row("", axis, ""), _tag("p", plot.caption, "caption")])


def _tag(name: str, text: object, kind: str = "") -> str:
    attribute = f' class="{kind}"' if kind else ""
    return f"<{name}{attribute}>{escape(str(text))}</{name}>"
