"""Scoring runs on the same data, and estimating each setting's scores."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from xlm.compare.bootstrap import Estimate, estimate
from xlm.compare.measures import LOSSES, MEASURED, Measure, measures_of
from xlm.compare.settings import Setting, settings_of
from xlm.config import EvaluateOptions
from xlm.errors import DataError, OptionError, XLMError, listed
from xlm.evaluation.evaluate import Details
from xlm.model import Model

log = logging.getLogger(__name__)

# Two vocabularies cut a text into other windows, so losses are paired by equal parts of it.
_MOST_BLOCKS = 100


@dataclass(frozen=True)
class Row:
    setting: Setting
    scores: dict[str, Estimate]  # by their full names


def compare(
    runs: Sequence[str],
    data: Sequence[str],
    options: EvaluateOptions,
    open_model: Callable[[str], Model],
) -> list[Row]:
    """Return a row for each setting. The first is the baseline."""
    for name in options.metrics:
        if name not in MEASURED:
            raise OptionError(f"--metrics must be among {', '.join(MEASURED)}, not {name!r}.")
    settings = settings_of(runs)
    measures = {}
    vocabularies = set()
    for run in runs:
        log.info("Scoring %s", run)
        model = open_model(run)
        vocabularies.add(model.tokenizer.fingerprint)
        measures[run] = _measure(model, run, data, options)

    rows = [Row(setting, {}) for setting in settings]
    for name in _shared_names(measures, options.metrics, len(vocabularies) == 1):
        by_run = _paired({run: measures[run][name] for run in runs}, name)
        baseline = None
        for row in rows:
            seeds = [by_run[run] for run in row.setting.runs]
            row.scores[name] = estimate(seeds, baseline)
            baseline = baseline or seeds
    return rows


def _measure(
    model: Model, run: str, data: Sequence[str], options: EvaluateOptions
) -> dict[str, Measure]:
    asks_for_loss = any(name in LOSSES for name in options.metrics)
    details = Details(losses={} if asks_for_loss or not options.metrics else None)
    try:
        scores = model.evaluate_in_detail(data, options, details)
    except XLMError as error:
        raise type(error)(f"{run}: {error}") from None
    return measures_of(scores, details)


def _shared_names(
    measures: Mapping[str, Mapping[str, Measure]], asked: Sequence[str], share_tokens: bool
) -> list[str]:
    """Return the scores to show: by default those of outputs, or else one loss of each text."""
    first, *others = measures.values()
    names = [name for name in first if all(name in other for other in others)]
    if not share_tokens:
        if "loss" in asked:
            raise OptionError(
                "these runs have different vocabularies, so their losses do not compare. Ask for "
                "bits_per_byte, or train them with one --tokenizer."
            )
        names = [name for name in names if _metric(name) != "loss"]
    if not asked:
        of_outputs = [name for name in names if _metric(name) not in LOSSES]
        in_bits = [name for name in names if _metric(name) == "bits_per_byte"]
        names = of_outputs or in_bits or names
    if not names:
        subjects = []
        for run, of_run in measures.items():
            own = dict.fromkeys(name.rpartition("/")[0] for name in of_run)
            subjects.append(f"{run} has {listed(own) or 'none'}")
        raise DataError(f"the runs have no score in common to compare: {'; '.join(subjects)}.")
    return names


def _metric(name: str) -> str:
    return name.rpartition("/")[2]


def _paired(by_run: dict[str, Measure], name: str) -> dict[str, Measure]:
    sizes = {run: len(measure.counts) for run, measure in by_run.items()}
    if _metric(name) in LOSSES:
        blocks = min(_MOST_BLOCKS, *sizes.values())
        return {run: measure.in_blocks(blocks) for run, measure in by_run.items()}
    if len(set(sizes.values())) > 1:
        counts = listed(f"{size:,} for {run}" for run, size in sizes.items())
        raise DataError(f"the runs read different rows for {name}: {counts}. Give --columns.")
    return by_run
