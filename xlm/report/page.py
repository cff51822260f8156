"""The report's page: its sections, and which figures they show.

Whatever comes from a run is escaped, and the page loads and runs nothing.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from typing import NamedTuple

from xlm import registry
from xlm.align.aligner import Aligner
from xlm.align.options import AlignOptions
from xlm.metrics.base import LOSSES, RETRIEVAL, Metrics
from xlm.report import tables
from xlm.report.figures import Line, colour, line_chart, link_matrix, map_chart
from xlm.report.runs import MappedSentence, Run
from xlm.tasks.lookup import get_model, metrics_of

_HEAD = """<!doctype html><html lang="en"><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #222; background: #fff; max-width: 1200px;
  margin: 0 auto 4em; padding: 0 1em }
header { position: sticky; top: 0; background: #fff; padding: .6em 0;
  border-bottom: 1px solid #ccc }
header span { margin-left: 1.2em } h1 { display: inline; font-size: 1.2em }
h2 { margin: 1.6em 0 .2em } h2 + p { color: #555; margin-top: 0 }
.figures { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(100%, 340px), 1fr));
  gap: 1em }
figure { margin: 0 } figcaption { font-weight: 600 } svg { width: 100%; height: auto }
.table { overflow-x: auto } table { border-collapse: collapse; margin: .5em 0 }
th, td { text-align: start; vertical-align: top; padding: .2em 1.4em .2em 0; white-space: pre-wrap;
  border-bottom: 1px solid #e8e8e8; overflow-wrap: break-word; max-width: 32em }
</style>"""

# In a section. A run in many languages has hundreds of scores, and each figure takes a while.
MOST_FIGURES = 18
# A matrix of links reads best for sentences of about this many words, and not beyond twice that.
_IDEAL_WORDS = 12
_MOST_WORDS = 2 * _IDEAL_WORDS


class _Section(NamedTuple):
    title: str
    body: str  # A section without one is left out.
    note: str = ""


def page(runs: Sequence[Run]) -> str:
    title = escape(", ".join(run.name for run in runs))
    legend = ""
    for index, run in enumerate(runs):
        name = escape(run.name)
        if run.validates_on_training:
            name += " (scored on training data)"
        legend += f'<span><b style="color: {colour(index)}">━</b> {name}</span>'
    parts = [f"{_HEAD}<title>{title}</title>", f"<header><h1>xlm</h1>{legend}</header>"]
    for section in _sections(runs):
        if section.body:
            parts.append(f"<h2>{section.title}</h2><p>{section.note}</p>{section.body}")
    return "\n".join(parts)


def _sections(runs: Sequence[Run]) -> list[_Section]:
    return [
        _Section("Summary", tables.summary(runs)),
        _Section(
            "Across seeds",
            tables.across_seeds(runs),
            "The best checkpoints of runs that differ only in --seed: the mean ± the sample "
            "standard deviation, and the range.",
        ),
        _Section(
            "Loss",
            _grid(_loss_figures(runs)),
            "Nats a target. Solid is validation, and dashed is training.",
        ),
        _Section("Other scores", _grid(_score_figures(runs)), "On the validation data."),
        _Section("Learning rate and speed", _grid(_rate_figures(runs))),
        _Section(
            "Retrieval by layer",
            _grid(_retrieval_figures(runs)),
            "How often a sentence's nearest neighbour in the other language is its translation, at "
            "the last validation. Vectors are centred. Layer 0 is the embeddings, and dashed "
            "is chance.",
        ),
        _Section(
            "Map of parallel sentences",
            _grid(_map_figures(runs)),
            "The first two principal components of the last layer's centred vectors. A line joins "
            "a sentence to its translation, so short lines mean aligned languages.",
        ),
        _Section(
            "Word alignment",
            _grid(_link_figures(runs)),
            "The links that `xlm align` finds in one validation pair, with the best checkpoint.",
        ),
        _Section(
            "Samples",
            tables.samples(runs),
            "Greedy answers to validation texts, at the last validation.",
        ),
        _Section("Vocabulary", tables.vocabulary(runs), "On the training text."),
        _Section("Settings", tables.settings(runs)),
    ]


def _grid(figures: Iterable[str]) -> str:
    """Lay out the first figures. They come from a generator, so that the rest are never drawn."""
    shown: list[str] = []
    footnote = ""
    for figure in figures:
        if not figure:
            continue
        if len(shown) == MOST_FIGURES:
            footnote = (
                f"<p>Only the first {MOST_FIGURES} are drawn. metrics.jsonl has all scores.</p>"
            )
            break
        shown.append(figure)
    if not shown:
        return ""
    return f'<div class="figures">{"".join(shown)}</div>{footnote}'


def _score_names(runs: Sequence[Run]) -> list[str]:
    """Return every name that any run has logged, in the order of their first appearance."""
    scores: dict[str, float] = {}
    for run in runs:
        for row in run.rows:
            scores |= row
    return list(scores)


def _curves(runs: Sequence[Run], score: str, dashed: bool = False) -> list[Line]:
    lines = []
    for index, run in enumerate(runs):
        updates, values = run.curve(score)
        lines.append(Line(index, updates, values, dashed))
    return lines


def _loss_figures(runs: Sequence[Run]) -> Iterator[str]:
    """Draw the total loss, and that of each objective and language, such as causal/en."""
    names = set(_score_names(runs))
    losses = set()
    for name in names:
        loss = name.partition("/")[2]  # without the leading train/ or valid/
        if loss.endswith("/loss"):
            losses.add(loss)

    # The total of a single loss would only repeat it.
    if len(losses) != 1:
        yield _loss_figure(runs, "all", "loss")
    # The validated losses come first, in case there are too many to draw.
    validated = {loss for loss in losses if f"valid/{loss}" in names}
    for loss in sorted(validated) + sorted(losses - validated):
        yield _loss_figure(runs, loss.removesuffix("/loss"), loss)


def _loss_figure(runs: Sequence[Run], title: str, loss: str) -> str:
    training = _curves(runs, f"train/{loss}", dashed=True)
    validation = _curves(runs, f"valid/{loss}")
    return line_chart(title, "update", training + validation)


def _score_figures(runs: Sequence[Run]) -> Iterator[str]:
    """Draw the validation scores that have no section of their own."""
    metrics = _built_in_metrics(runs)
    for name in sorted(_score_names(runs)):
        metric = metrics.of(name)
        if re.fullmatch("valid/.*/.*", name) and metric not in (*LOSSES, RETRIEVAL):
            title = name.removeprefix("valid/")
            yield line_chart(title, "update", _curves(runs, name), percent=metric.scale == 1)


def _built_in_metrics(runs: Sequence[Run]) -> Metrics:
    """Return the metrics of the runs' tasks. A custom task's code is never imported."""
    tasks = []
    for run in runs:
        for name in run.checkpoint.options.task.split("+"):
            if name in registry.TASKS:
                tasks.append(get_model(name))
    return metrics_of(tasks)


def _rate_figures(runs: Sequence[Run]) -> Iterator[str]:
    yield line_chart("learning rate", "update", _curves(runs, "train/lr"))
    yield line_chart("tokens a second", "update", _curves(runs, "train/tokens_per_second"))


def _retrieval_figures(runs: Sequence[Run]) -> Iterator[str]:
    for name in _score_names(runs):
        # Each direction, such as en-de, has one such score.
        match = re.fullmatch("valid/retrieval/(.*)/chance", name)
        if match:
            yield _retrieval_figure(runs, direction=match[1])


def _retrieval_figure(runs: Sequence[Run], direction: str) -> str:
    prefix = f"valid/retrieval/{direction}"
    lines = []
    for index, run in enumerate(runs):
        scores = run.last_validation
        accuracies: list[float] = []
        while f"{prefix}/accuracy@{len(accuracies)}" in scores:
            accuracies.append(scores[f"{prefix}/accuracy@{len(accuracies)}"])
        layers = range(len(accuracies))
        chance = scores.get(f"{prefix}/chance", 0)
        lines.append(Line(index, layers, [chance] * len(layers), dashed=True))
        lines.append(Line(index, layers, accuracies))
    return line_chart(direction.replace("-", " → "), "layer", lines, percent=True)


def _map_figures(runs: Sequence[Run]) -> Iterator[str]:
    for run in runs:
        for sentence_map in run.maps:
            chart = map_chart(f"{run.name}: {'-'.join(sentence_map.languages)}", sentence_map)
            rows = []
            for number, (first, second) in enumerate(sentence_map.pairs, start=1):
                rows.append([str(number), first.text, second.text])
            sentences = tables.table(["", *sentence_map.languages], rows)
            yield f"<div>{chart}{tables.folded('Sentences', sentences)}</div>"


def _link_figures(runs: Sequence[Run]) -> Iterator[str]:
    """Align one pair of each run's first map."""
    for run in runs:
        checkpoint = run.best or run.checkpoint
        # Building the model of a custom task, named MODULE:CLASS, would import its code.
        if not run.maps or ":" in checkpoint.options.task:
            continue
        languages = run.maps[0].languages
        source, target = min(run.maps[0].pairs, key=_distance_from_ideal_length)
        source_words = source.text.split()[:_MOST_WORDS]
        target_words = target.text.split()[:_MOST_WORDS]
        if not source_words or not target_words:
            continue
        aligner = Aligner(checkpoint.network().eval(), AlignOptions(), languages)
        (links,) = aligner([(" ".join(source_words), " ".join(target_words))])
        yield link_matrix(f"{run.name}: {'-'.join(languages)}", source_words, target_words, links)


def _distance_from_ideal_length(pair: Iterable[MappedSentence]) -> int:
    return sum(abs(len(sentence.text.split()) - _IDEAL_WORDS) for sentence in pair)
