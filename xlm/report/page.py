"""The report's HTML. Whatever comes from a run is escaped, and the page loads and runs nothing."""

import itertools
import re
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from html import escape

from xlm import registry
from xlm.data.sources import few_pairs
from xlm.metrics.base import LOSSES, RETRIEVAL
from xlm.report.figures import Line, colour, lines, sentence_map, word_links
from xlm.report.runs import Map, Run
from xlm.tasks.lookup import get_model, metrics_of
from xlm.text.tokenizer import on_one_line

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
_COMMONEST, _MOST_FIGURES = 12, 18
_LINKED_WORDS = 12
_PER_RUN = {"seed", "savedir", "re_training", "stop_after", "overwrite", "device", "threads"}


def page(runs: Sequence[Run]) -> str:
    key = (
        f'<span><b style="color: {colour(n)}">━</b> {escape(run.name)}</span>'
        for n, run in enumerate(runs)
    )
    sections = [
        ("Summary", "", _side_by_side(runs, _summary)),
        (
            "Across seeds",
            "The best checkpoints of runs that differ only in --seed: the mean ± the sample "
            "standard deviation, and the range.",
            _across_seeds(runs),
        ),
        ("Loss", "Nats a target. Solid is validation, and dashed is training.", _losses(runs)),
        ("Other scores", "On the validation data.", _other_scores(runs)),
        ("Learning rate and speed", "", _rates(runs)),
        (
            "Retrieval by layer",
            "How often a sentence's nearest neighbour in the other language is its translation, at "
            "the last validation. Vectors are centred. Layer 0 is the embeddings, and dashed "
            "is chance.",
            _retrieval(runs),
        ),
        (
            "Map of parallel sentences",
            "The first two principal components of the last layer's centred vectors. A line joins "
            "a sentence to its translation, so short lines mean aligned languages.",
            _maps(runs),
        ),
        (
            "Word alignment",
            "The links that `xlm align` finds in one validation pair, with the best checkpoint.",
            _grid(figure for run in runs for figure in _links(run)),
        ),
        ("Samples", "Greedy answers to validation texts, at the last validation.", _samples(runs)),
        ("Vocabulary", "On the training text.", _side_by_side(runs, _vocabulary)),
        ("Settings", "", _settings(runs)),
    ]
    return "\n".join(
        [
            f"{_HEAD}<title>{escape(', '.join(run.name for run in runs))}</title>",
            f"<header><h1>xlm</h1>{''.join(key)}</header>",
            *(f"<h2>{title}</h2><p>{note}</p>{body}" for title, note, body in sections if body),
        ]
    )


def _table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def row(cells: Sequence[object], tag: str) -> str:
        return "<tr>" + "".join(f'<{tag} dir="auto">{escape(str(c))}</{tag}>' for c in cells)

    body = "".join(row(cells, "td") for cells in rows)
    return body and f'<div class="table"><table>{row(head, "th")}{body}</table></div>'


def _side_by_side(runs: Sequence[Run], facts_of: Callable[[Run], dict[str, str]]) -> str:
    facts = list(map(facts_of, runs))
    titles = dict.fromkeys(title for each in facts for title in each)
    rows = ([title, *(each.get(title, "") for each in facts)] for title in titles)
    return _table(["", *(run.name for run in runs)], rows)


def _grid(figures: Iterable[str]) -> str:
    """Lay out the first figures. They are drawn only on demand, since each takes a while."""
    shown = list(itertools.islice(filter(None, figures), _MOST_FIGURES + 1))
    more = f"<p>Only the first {_MOST_FIGURES} are drawn. metrics.jsonl has all scores.</p>"
    body = "".join(shown[:_MOST_FIGURES])
    return body and f'<div class="figures">{body}</div>' + more * (len(shown) > _MOST_FIGURES)


def _names(runs: Sequence[Run]) -> list[str]:
    return list(dict.fromkeys(name for run in runs for row in run.rows for name in row))


def _curves(runs: Sequence[Run], score: str, faint: bool = False) -> list[Line]:
    return [Line(n, *run.curve(score), faint) for n, run in enumerate(runs)]


def _summary(run: Run) -> dict[str, str]:
    state, options = run.checkpoint.state, run.checkpoint.options
    facts = {
        "Task": options.task,
        "Languages": ", ".join(run.checkpoint.languages.names),
        "Parameters": f"{sum(weight.numel() for weight in state['weights'].values()):,}",
        "Updates": f"{state['iteration']:,}",
        "Minutes of training": f"{run.rows[-1].get('seconds', 0) / 60:.1f}" if run.rows else "",
    }
    if run.best:
        facts["Best checkpoint"] = f"update {run.best.state['iteration']:,}"
        shown = {"valid/loss", options.best_score_name}
        facts |= {f"  its {n}": f"{v:.3f}" for n, v in run.best.scores.items() if n in shown}
    return facts


def _across_seeds(runs: Sequence[Run]) -> str:
    groups: dict[str, dict[int, Run]] = {}
    for run in runs:
        options = run.checkpoint.options
        shared = [item for item in options.to_dict().items() if item[0] not in _PER_RUN]
        groups.setdefault(repr(shared), {}).setdefault(options.seed, run)
    rows = []
    for group in groups.values():
        scores = {run.name: run.best.scores for run in group.values() if run.best}
        for name in next(iter(scores.values())) if len(scores) > 1 else ():
            values = [each[name] for each in scores.values() if name in each]
            if len(values) == len(scores) and not name.startswith("valid/retrieval/"):
                spread = f"{statistics.fmean(values):.3f} ± {statistics.stdev(values):.3f}"
                rows.append(
                    [", ".join(scores), name, spread, f"{min(values):.3f}–{max(values):.3f}"]
                )
    return _table(["Runs", "Score", "Mean", "Range"], rows)


def _losses(runs: Sequence[Run]) -> str:
    scores = [name.partition("/")[2] for name in _names(runs) if name.endswith("/loss")]
    validated = {name.partition("/")[2] for name in _names(runs) if name.startswith("valid/")}
    parts = sorted({*scores} - {"loss"}, key=lambda score: (score not in validated, score))
    return _grid(
        lines(
            score.removesuffix("loss").rstrip("/") or "all",
            "update",
            _curves(runs, f"train/{score}", faint=True) + _curves(runs, f"valid/{score}"),
        )
        for score in (["loss", *parts] if len(parts) != 1 else parts)
    )


def _other_scores(runs: Sequence[Run]) -> str:
    tasks = {name for run in runs for name in run.checkpoint.options.task.split("+")}
    metrics = metrics_of(map(get_model, tasks & registry.TASKS.keys()))  # no user's code
    return _grid(
        lines(name[6:], "update", _curves(runs, name), shares=metrics.of(name).scale == 1)
        for name in sorted(_names(runs))
        if re.fullmatch("valid/.*/.*", name) and metrics.of(name) not in (*LOSSES, RETRIEVAL)
    )


def _rates(runs: Sequence[Run]) -> str:
    titles = {"train/lr": "learning rate", "train/tokens_per_second": "tokens a second"}
    return _grid(lines(title, "update", _curves(runs, name)) for name, title in titles.items())


def _retrieval(runs: Sequence[Run]) -> str:
    def figure(prefix: str) -> str:
        some = []
        for n, run in enumerate(runs):
            scores = run.last_validation
            layers = range(sum(name.startswith(f"{prefix}accuracy@") for name in scores))
            accuracies = [scores.get(f"{prefix}accuracy@{layer}", 0) for layer in layers]
            chance = [scores.get(f"{prefix}chance", 0)] * len(layers)
            some += [Line(n, layers, chance, faint=True), Line(n, layers, accuracies)]
        return lines(prefix.split("/")[2].replace("-", " → "), "layer", some, shares=True)

    chances = (name for name in _names(runs) if re.fullmatch("valid/retrieval/.*/chance", name))
    return _grid(figure(name.removesuffix("chance")) for name in chances)


def _maps(runs: Sequence[Run]) -> str:
    def figure(run: Run, placed: Map) -> str:
        rows = ([n, *texts] for n, texts in enumerate(zip(*placed.texts, strict=True), 1))
        drawn = sentence_map(f"{run.name}: {'-'.join(placed.languages)}", placed)
        listing = _table(["", *placed.languages], rows)
        return f"<div>{drawn}<details><summary>Sentences</summary>{listing}</details></div>"

    return _grid(figure(run, placed) for run in runs for placed in run.maps)


def _links(run: Run) -> Iterator[str]:
    checkpoint = run.best or run.checkpoint
    if not run.maps or ":" in checkpoint.options.task or "aligner" not in registry.HOOKS:
        return  # a custom task's code is never imported
    network, align = checkpoint.network().eval(), registry.hook("aligner")
    for placed in run.maps[:1]:
        # The pair that is nearest to a length at which the picture reads well.
        pairs = zip(*placed.texts, strict=True)
        pair = min(pairs, key=lambda pair: sum(abs(len(t.split()) - _LINKED_WORDS) for t in pair))
        sides = [text.split()[: 2 * _LINKED_WORDS] for text in pair]
        aligner = align.Aligner(network, align.AlignOptions(), placed.languages)
        (links,) = aligner([tuple(map(" ".join, sides))])
        if all(sides):
            yield word_links(f"{run.name}: {'-'.join(placed.languages)}", sides, links)


def _samples(runs: Sequence[Run]) -> str:
    rows = ([run.name, *sample] for run in runs for sample in run.samples)
    return _table(["Run", "Prompt", "Output", "In the data"], rows)


def _vocabulary(run: Run) -> dict[str, str]:
    tokenizer, languages = run.checkpoint.tokenizer, run.checkpoint.languages
    facts = {"Size": f"{len(tokenizer):,} types, {tokenizer.splitter.kind}"}
    if languages.counts is None:
        return facts
    all_counts, controls = languages.counts.clone(), {*tokenizer.controls.values()}
    all_counts[:, list(controls - {tokenizer.unk_id})] = 0
    for name, counts in zip(languages.names, all_counts, strict=True):
        if tokens := int(counts.sum()):
            fallback = int(counts[tokenizer.fallback_ids].sum()) / tokens
            commonest = counts.topk(min(_COMMONEST, int(counts.count_nonzero()))).indices.tolist()
            facts[name] = (
                f"{tokens:,} tokens of {counts.count_nonzero():,} types; {fallback:.2%} are "
                "unknown or bytes\n" + " ".join(on_one_line(tokenizer.tokens[i]) for i in commonest)
            )
    used = all_counts > 0
    for a, b in few_pairs(languages.pairs):
        first, second = (used[languages.names.index(name)] for name in (a, b))
        share = int((first & second).sum()) / max(1, int((first | second).sum()))
        facts[f"{a}-{b}"] = f"{share:.1%} of the types that either uses are shared"
    return facts


def _settings(runs: Sequence[Run]) -> str:
    def settings(run: Run) -> dict[str, str]:
        return {
            "--" + name.replace("_", "-"): "\n".join(value)
            if isinstance(value, list)
            else str(value)
            for name, value in run.checkpoint.options.to_dict().items()
            if value not in (None, []) and name != "savedir"
        }

    def differing(run: Run) -> dict[str, str]:
        return {k: v for k, v in settings(run).items() if any(o.get(k) != v for o in all_settings)}

    all_settings = list(map(settings, runs))
    if len(runs) == 1:
        return _side_by_side(runs, settings)
    rest = f"<details><summary>All settings</summary>{_side_by_side(runs, settings)}</details>"
    return _side_by_side(runs, differing) + rest
