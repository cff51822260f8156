"""Drawing the report's figures, as SVG. A run has one colour in all of them."""

import html
import io
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from xlm.align.gold import Link
from xlm.report.runs import SentenceMap

# The Okabe-Ito palette, which colour-blind readers can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
# The marker and the colour of each language in a map of sentences.
_LANGUAGE_MARKS = (("o", "#333333"), ("^", "#e69f00"))
_STYLE: Any = {
    "svg.fonttype": "none",  # Text stays text, since the browser has fonts for every script.
    "font.family": "sans-serif",
    "font.size": 9,
    "text.parse_math": False,  # A dollar sign in a corpus starts no formula.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.color": "#e8e8e8",
}
_WIDTH_INCHES = 3.9  # three figures fill the page's width
_MOST_MARKERS = 30  # on a line with more points, they would run together
_LONGEST_LABEL = 20  # in characters; a longer word would squeeze the plot


@dataclass(frozen=True)
class Line:
    run: int  # its index on the page, which sets the colour
    xs: Sequence[float]
    ys: Sequence[float]
    dashed: bool = False


def colour(run: int) -> str:
    return _COLOURS[run % len(_COLOURS)]


def line_chart(title: str, x_label: str, lines: Sequence[Line], *, percent: bool = False) -> str:
    """Draw lines, or nothing if none has a point. `percent` is for values from 0 to 1."""
    if not any(line.xs for line in lines):
        return ""
    with _new_figure(height=2.5) as (figure, axes):
        for line in lines:
            _plot_line(axes, line)
        axes.set_xlabel(x_label)
        axes.xaxis.set_major_locator(MaxNLocator(nbins=6, integer=True))
        if percent:
            # The slack keeps a line at 0% or 100% off the frame.
            axes.set_ylim(-0.02, 1.02)
            axes.yaxis.set_major_formatter(PercentFormatter(xmax=1))
        return _as_html(title, figure)


def _plot_line(axes: Axes, line: Line) -> None:
    style: dict[str, Any]
    if line.dashed:
        style = {"linestyle": "--", "alpha": 0.55, "linewidth": 1}
        has_markers = len(line.xs) == 1  # A single point would be invisible without one.
    else:
        style = {"linestyle": "-", "alpha": 1, "linewidth": 1.6}
        has_markers = len(line.xs) <= _MOST_MARKERS
    marker = "o" if has_markers else ""
    axes.plot(line.xs, line.ys, color=colour(line.run), marker=marker, markersize=3, **style)


def link_matrix(
    title: str, source_words: Sequence[str], target_words: Sequence[str], links: Sequence[Link]
) -> str:
    """Draw a square for each link, with the source's words as rows and the target's as columns."""
    rows = [i for i, _ in links]
    columns = [j for _, j in links]
    row_labels = [word[:_LONGEST_LABEL] for word in source_words]
    column_labels = [word[:_LONGEST_LABEL] for word in target_words]
    with _new_figure(height=_WIDTH_INCHES) as (figure, axes):
        axes.scatter(columns, rows, s=50, marker="s", color=colour(0))
        axes.set_xticks(range(len(column_labels)), column_labels, rotation=90)
        axes.set_yticks(range(len(row_labels)), row_labels)
        axes.set_xlim(-0.5, len(column_labels) - 0.5)
        axes.set_ylim(len(row_labels) - 0.5, -0.5)  # The first word is at the top.
        axes.set_axisbelow(True)
        return _as_html(title, figure)


def map_chart(title: str, sentence_map: SentenceMap) -> str:
    """Draw each sentence as a point, with a numbered line to its translation."""
    with _new_figure(height=3.6) as (figure, axes):
        for number, (first, second) in enumerate(sentence_map.pairs, start=1):
            axes.plot(
                [first.x, second.x], [first.y, second.y], color="#b0b0b0", linewidth=0.8, zorder=1
            )
            axes.annotate(
                str(number),
                xy=(first.x, first.y),
                xytext=(3, 3),
                textcoords="offset points",
                fontsize=7,
            )
        handles = []
        for side, (marker, shade) in enumerate(_LANGUAGE_MARKS):
            xs = [pair[side].x for pair in sentence_map.pairs]
            ys = [pair[side].y for pair in sentence_map.pairs]
            handles.append(axes.scatter(xs, ys, s=16, marker=marker, color=shade, zorder=2))
        axes.legend(
            handles, sentence_map.languages, loc="upper center", ncols=2, bbox_to_anchor=(0.5, 0)
        )
        # Principal components have no units worth reading.
        axes.set(xticks=[], yticks=[])
        return _as_html(title, figure)


@contextmanager
def _new_figure(height: float) -> Iterator[tuple[Figure, Axes]]:
    """Yield an empty figure. The report's style holds until the block ends, so save it there."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        # matplotlib only measures the text, so a script that its fonts lack does no harm.
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        figure = Figure((_WIDTH_INCHES, height), layout="constrained")
        yield figure, figure.subplots()


def _as_html(title: str, figure: Figure) -> str:
    file = io.StringIO()
    figure.savefig(file, format="svg")
    # Inside a page, a drawing needs neither the XML prologue nor the metadata.
    document = file.getvalue()
    svg = document[document.index("<svg") :]
    svg = re.sub(r"<metadata>.*?</metadata>", "", svg, flags=re.DOTALL)
    return f"<figure><figcaption>{html.escape(title)}</figcaption>{svg}</figure>"
