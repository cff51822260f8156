"""A comparison as text, JSON, CSV, Markdown or LaTeX. The names of runs stay text in each."""

import dataclasses
import json
import re
from collections.abc import Sequence

from xlm.compare.bootstrap import CONFIDENCE, RESAMPLES, Estimate
from xlm.compare.comparison import Row
from xlm.compare.measures import LOSSES
from xlm.text.tokenizer import on_one_line
from xlm.tsv import as_table

_CSV_HEADER = ("setting", "seeds", "score", "mean", "std", "low", "high", "p_value")
_LEAST_SHOWN_P = 0.001
_IN_LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": "$<$",
    ">": "$>$",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    "[": "{[}",  # After a line's end, these would be read as its argument.
    "*": "{*}",
    **{mark: "\\" + mark for mark in "&%$#_{}"},
}


def formatted(rows: Sequence[Row], form: str) -> str:
    if form == "json":
        return _as_json(rows)
    if form == "csv":
        return _as_csv(rows)
    cells = [[on_one_line(cell) for cell in line] for line in _cells(rows)]
    writers = {"text": _as_text, "markdown": _as_markdown, "latex": _as_latex}
    return "\n".join(writers[form](cells, _caption(rows))) + "\n"


def _as_json(rows: Sequence[Row]) -> str:
    objects = []
    for row in rows:
        scores = {name: dataclasses.asdict(estimate) for name, estimate in row.scores.items()}
        objects.append(dataclasses.asdict(row.setting) | {"scores": scores})
    return json.dumps(objects, ensure_ascii=False) + "\n"


def _as_csv(rows: Sequence[Row]) -> str:
    lines = [list(_CSV_HEADER)]
    for row in rows:
        for name, estimate in row.scores.items():
            values = dataclasses.astuple(estimate)
            numbers = ["" if value is None else f"{value:.6g}" for value in values]
            lines.append([row.setting.name, str(len(row.setting.runs)), name, *numbers])
    return as_table(lines, ",")


def _cells(rows: Sequence[Row]) -> list[list[str]]:
    """Return the header, and then a line for each setting."""
    names = list(rows[0].scores)
    has_one_subject = len({name.rpartition("/")[0] for name in names}) == 1
    header = ["Setting", "Seeds"]
    for name in names:
        title = name.rpartition("/")[2] if has_one_subject else name.partition("/")[2]
        header += [title.replace("/", " ").replace("_", " "), f"{CONFIDENCE:.0%} CI", "p"]
    lines = [header]
    for row in rows:
        line = [row.setting.name, str(len(row.setting.runs))]
        for name in names:
            line += _score_cells(row.scores[name], digits=3 if name.endswith(LOSSES) else 1)
        lines.append(line)
    return lines


def _score_cells(estimate: Estimate, digits: int) -> list[str]:
    score = f"{estimate.mean:.{digits}f}"
    if estimate.std is not None:
        score += f" ± {estimate.std:.{digits}f}"
    p_value = ""
    if estimate.p_value is not None:
        is_tiny = estimate.p_value < _LEAST_SHOWN_P
        p_value = f"< {_LEAST_SHOWN_P}" if is_tiny else f"{estimate.p_value:.3f}"
    return [score, f"{estimate.low:.{digits}f} to {estimate.high:.{digits}f}", p_value]


def _caption(rows: Sequence[Row]) -> str:
    subjects = dict.fromkeys(name.rpartition("/")[0] for name in rows[0].scores)
    return (
        f"{', '.join(subjects)}: mean ± standard deviation over seeds. Intervals, and p against "
        f"the first row, are from {RESAMPLES:,} paired resamples of the test rows and the seeds."
    )


def _as_text(cells: list[list[str]], caption: str) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in cells]
    return [*lines, "", caption]


def _as_markdown(cells: list[list[str]], caption: str) -> list[str]:
    def escaped(text: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", text)

    header, *body = [f"| {' | '.join(map(escaped, line))} |" for line in cells]
    return [header, "|---|" + "--:|" * (len(cells[0]) - 1), *body, "", escaped(caption)]


def _as_latex(cells: list[list[str]], caption: str) -> list[str]:
    def escaped(text: str) -> str:
        return text.translate(str.maketrans(_IN_LATEX))

    header, *body = [" & ".join(map(escaped, line)) + r" \\" for line in cells]
    opening = r"\begin{tabular}{l" + "r" * (len(cells[0]) - 1) + "}"
    rule = r"\hline"
    return [f"% {escaped(caption)}", opening, rule, header, rule, *body, rule, r"\end{tabular}"]
