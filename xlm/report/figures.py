"""The report's figures, as SVG. A run has one colour in all of them."""

import html
import io
import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from xlm.report.runs import Map

# The Okabe-Ito palette, which colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_STYLE: Any = {
    "svg.fonttype": "none",  # the browser has fonts for every script
    "font.family": "sans-serif",
    "font.size": 9,
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.color": "#e8e8e8",
}
_MOST_MARKED = 30  # a line with more points has no markers
_LONGEST_WORD = 20  # characters of an axis label


@dataclass(frozen=True)
class Line:
    run: int
    xs: Sequence[float]
    ys: Sequence[float]
    faint: bool = False


def colour(run: int) -> str:
    return COLOURS[run % len(COLOURS)]


def _figure(title: str, draw: Callable[[Axes], None], height: float = 2.5) -> str:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        figure = Figure((3.9, height), layout="constrained")
        draw(figure.subplots())
        figure.savefig(svg := io.StringIO(), format="svg")
    drawing = re.sub(r"(?s)^.*?(?=<svg)|<metadata>.*?</metadata>", "", svg.getvalue())
    return f"<figure><figcaption>{html.escape(title)}</figcaption>{drawing}</figure>"


def lines(title: str, axis: str, some: Sequence[Line], *, shares: bool = False) -> str:
    def draw(axes: Axes) -> None:
        for line in some:
            is_marked = len(line.xs) == 1 or (len(line.xs) <= _MOST_MARKED and not line.faint)
            axes.plot(
                line.xs, line.ys, "--" if line.faint else "-", color=colour(line.run),
                alpha=0.55 if line.faint else 1, linewidth=1 if line.faint else 1.6,
                marker="o" if is_marked else "", markersize=3,
            )  # fmt: skip
        axes.set_xlabel(axis)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        if shares:
            axes.set_ylim(-0.02, 1.02)
            axes.yaxis.set_major_formatter(PercentFormatter(1))

    return _figure(title, draw) if any(line.xs for line in some) else ""


def word_links(title: str, sides: Sequence[Sequence[str]], links: Sequence[tuple[int, int]]) -> str:
    def draw(axes: Axes) -> None:
        first, second = ([word[:_LONGEST_WORD] for word in side] for side in sides)
        axes.scatter([j for _, j in links], [i for i, _ in links], 50, marker="s", color=colour(0))
        axes.set_xticks(range(len(second)), second, rotation=90)
        axes.set_yticks(range(len(first)), first)
        axes.set(xlim=(-0.5, len(second) - 0.5), ylim=(len(first) - 0.5, -0.5), axisbelow=True)

    return _figure(title, draw, height=3.9)


def sentence_map(title: str, placed: Map) -> str:
    def draw(axes: Axes) -> None:
        for number, ((x, y), (other_x, other_y)) in enumerate(zip(*placed.points, strict=True), 1):
            axes.plot([x, other_x], [y, other_y], color="#b0b0b0", linewidth=0.8, zorder=1)
            axes.annotate(str(number), (x, y), (3, 3), textcoords="offset points", fontsize=7)
        marks = [
            axes.scatter(
                [x for x, _ in side], [y for _, y in side], 16, marker=shape, color=shade, zorder=2
            )
            for side, shape, shade in zip(placed.points, "o^", ("#333333", "#e69f00"), strict=True)
        ]
        axes.legend(marks, placed.languages, loc="upper center", ncols=2, bbox_to_anchor=(0.5, 0))
        axes.set(xticks=[], yticks=[])

    return _figure(title, draw, height=3.6)
