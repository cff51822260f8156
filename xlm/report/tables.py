"""The report's tables, as HTML. A table without rows is an empty string."""

import statistics
from collections.abc import Sequence
from html import escape

from torch import Tensor

from xlm.config.fields import flag
from xlm.config.sharing import without_folders
from xlm.data.sources import few_pairs
from xlm.report.runs import Run
from xlm.text.tokenizer import Tokenizer, on_one_line

# What a table says about one run: a text for each row's title.
Facts = dict[str, str]

_COMMONEST_TOKENS = 12  # as many as fit on a line
# Runs that differ only in these options repeat one experiment.
_INCIDENTAL_OPTIONS = {
    "seed",
    "savedir",
    "re_training",
    "stop_after",
    "overwrite",
    "device",
    "threads",
}


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    if not rows:
        return ""
    html = _row(header, "th")
    for cells in rows:
        html += _row(cells, "td")
    return f'<div class="table"><table>{html}</table></div>'


def _row(cells: Sequence[str], tag: str) -> str:
    # With dir="auto", Arabic or Hebrew in a cell runs from right to left.
    return "<tr>" + "".join(f'<{tag} dir="auto">{escape(cell)}</{tag}>' for cell in cells)


def folded(title: str, html: str) -> str:
    """Hide `html` until the reader clicks on the title."""
    return f"<details><summary>{title}</summary>{html}</details>"


def _side_by_side(runs: Sequence[Run], facts_by_run: Sequence[Facts]) -> str:
    """Return a table with a column for each run, and a row for each title that any run has."""
    titles: Facts = {}
    for facts in facts_by_run:
        titles |= facts
    rows = []
    for title in titles:
        cells = [facts.get(title, "") for facts in facts_by_run]
        rows.append([title, *cells])
    names = [run.name for run in runs]
    return table(["", *names], rows)


def summary(runs: Sequence[Run]) -> str:
    return _side_by_side(runs, [_summary_facts(run) for run in runs])


def _summary_facts(run: Run) -> Facts:
    state = run.checkpoint.state
    options = run.checkpoint.options
    parameters = sum(weight.numel() for weight in state["weights"].values())
    minutes = ""
    if run.rows:
        minutes = f"{run.rows[-1].get('seconds', 0) / 60:.1f}"
    facts = {
        "Task": options.task,
        "Languages": ", ".join(run.checkpoint.languages.names),
        "Parameters": f"{parameters:,}",
        "Updates": f"{state['iteration']:,}",
        "Minutes of training": minutes,
    }
    if run.validates_on_training:
        facts["Validation"] = "on training data: its scores do not tell of new text"
    if run.best:
        facts["Best checkpoint"] = f"update {run.best.state['iteration']:,}"
        for name, score in run.best.scores.items():
            if name in ("valid/loss", options.best_score_name):
                facts[f"  its {name}"] = f"{score:.3f}"
    return facts


def across_seeds(runs: Sequence[Run]) -> str:
    rows = []
    for repeats in _experiments(runs):
        best_scores = {run.name: run.best.scores for run in repeats if run.best}
        if len(best_scores) > 1:
            rows += _spread_rows(best_scores)
    return table(["Runs", "Score", "Mean", "Range"], rows)


def _experiments(runs: Sequence[Run]) -> list[list[Run]]:
    """Group the runs that differ only in their seed. A seed counts once in a group."""
    runs_by_settings: dict[str, dict[int, Run]] = {}
    for run in runs:
        options = run.checkpoint.options
        values = options.to_dict()
        for name in _INCIDENTAL_OPTIONS:
            values.pop(name, None)
        runs_by_seed = runs_by_settings.setdefault(repr(values), {})
        runs_by_seed.setdefault(options.seed, run)
    return [list(runs_by_seed.values()) for runs_by_seed in runs_by_settings.values()]


def _spread_rows(scores_by_run: dict[str, dict[str, float]]) -> list[list[str]]:
    """Return a row for each score that all of the runs have."""
    all_scores = list(scores_by_run.values())
    rows = []
    for name in all_scores[0]:
        values = [scores[name] for scores in all_scores if name in scores]
        # Retrieval has a score for every layer and direction, which would swamp the table.
        if len(values) < len(all_scores) or name.startswith("valid/retrieval/"):
            continue
        mean = f"{statistics.fmean(values):.3f} ± {statistics.stdev(values):.3f}"
        extremes = f"{min(values):.3f}–{max(values):.3f}"
        rows.append([", ".join(scores_by_run), name, mean, extremes])
    return rows


def samples(runs: Sequence[Run]) -> str:
    rows = []
    for run in runs:
        for sample in run.samples:
            rows.append([run.name, sample.prompt, sample.output, sample.expected])
    return table(["Run", "Prompt", "Output", "In the data"], rows)


def vocabulary(runs: Sequence[Run]) -> str:
    return _side_by_side(runs, [_vocabulary_facts(run) for run in runs])


def _vocabulary_facts(run: Run) -> Facts:
    tokenizer = run.checkpoint.tokenizer
    languages = run.checkpoint.languages
    facts = {"Size": f"{len(tokenizer):,} types, {tokenizer.splitter.kind}"}
    if languages.counts is None:
        return facts

    # Control tokens are not text, except for <unk>, which stands for some.
    all_counts = languages.counts.clone()  # [languages, vocabulary]
    control_ids = set(tokenizer.controls.values()) - {tokenizer.unk_id}
    all_counts[:, list(control_ids)] = 0
    counts_by_language = dict(zip(languages.names, all_counts, strict=True))

    for language, counts in counts_by_language.items():
        if counts.any():
            facts[language] = _token_usage(tokenizer, counts)
    for first, second in few_pairs(languages.pairs):
        in_first = counts_by_language[first] > 0
        in_second = counts_by_language[second] > 0
        in_both = int((in_first & in_second).sum())
        in_either = int((in_first | in_second).sum())
        share = in_both / max(1, in_either)
        facts[f"{first}-{second}"] = f"{share:.1%} of the types that either uses are shared"
    return facts


def _token_usage(tokenizer: Tokenizer, counts: Tensor) -> str:
    """Describe one language's text, from how often it uses each token."""
    tokens = int(counts.sum())
    types = int(counts.count_nonzero())
    fallback_share = int(counts[tokenizer.fallback_ids].sum()) / tokens
    commonest_ids = counts.topk(min(_COMMONEST_TOKENS, types)).indices.tolist()
    commonest = " ".join(on_one_line(tokenizer.tokens[i]) for i in commonest_ids)
    return (
        f"{tokens:,} tokens of {types:,} types; {fallback_share:.2%} are unknown or bytes\n"
        f"{commonest}"
    )


def settings(runs: Sequence[Run]) -> str:
    """Show a single run's flags. Of several runs, show those that differ, and fold the rest."""
    flags_by_run = [_flags(run) for run in runs]
    all_flags = _side_by_side(runs, flags_by_run)
    if len(runs) == 1:
        return all_flags
    differing_by_run = []
    for flags in flags_by_run:
        differing = {}
        for name, value in flags.items():
            if any(other.get(name) != value for other in flags_by_run):
                differing[name] = value
        differing_by_run.append(differing)
    return _side_by_side(runs, differing_by_run) + folded("All settings", all_flags)


def _flags(run: Run) -> Facts:
    flags = {}
    imported = run.checkpoint.imported
    hub_name = imported["name"] if imported else None
    for name, value in without_folders(run.checkpoint.options.to_dict(), hub_name).items():
        # The folder always differs between runs, and heads the column already.
        if value in (None, []) or name == "savedir":
            continue
        flags[flag(name)] = "\n".join(value) if isinstance(value, list) else str(value)
    return flags
