"""The end of a run: calibrating its best checkpoint, and scoring it beside mere counting."""

import logging
import warnings
from collections.abc import Mapping
from typing import Any

import torch

from xlm.checkpoint import BEST, Checkpoint
from xlm.config.inference import Evaluation
from xlm.data.dataset import Corpus
from xlm.lexicon.lexicon import lexicons_to_state
from xlm.metrics.base import FLOORS
from xlm.tasks.defaults import Data
from xlm.tasks.mixing import MixingTask
from xlm.tasks.multitask import MultiTaskModel
from xlm.tasks.translation import TranslationLM
from xlm.training.lexicons import count_synthetic_lexicons
from xlm.training.run_dir import RunDirectory

log = logging.getLogger(__name__)

_SCORED_PAIRS = 200  # of each direction


def read_ahead(network: MultiTaskModel, data: Data) -> None:
    """Read the text that `conclude` will count, since a file may change during the run."""
    for task in network.by_name.values():
        if isinstance(task, MixingTask):
            task.read_ahead(data.train)
            task.read_ahead(data.valid)


@torch.no_grad()
def conclude(
    run: RunDirectory, trained: MultiTaskModel, data: Data, device: torch.device
) -> dict[str, Any]:
    """Return the validation scores that this has changed: a classifier's or a tagger's."""
    if not (run.path / BEST).is_file():
        return {}
    options = trained.options
    best = Checkpoint(run.path / BEST, whole=True)
    has_ngrams = any(isinstance(task, MixingTask) for task in trained.by_name.values())
    back_translates = any(task.decodes_batches for task in trained.by_name.values())
    counts = back_translates and options.lexicon
    has_work = options.calibrate or best.lexicons or has_ngrams or counts
    if "calibration" in best.state or not has_work:
        return {}
    network = best.network(options.task).to(device).eval()
    scores: dict[str, Any] = {}
    with warnings.catch_warnings(action="ignore"):
        if counts:
            count_synthetic_lexicons(network, data.train, best.state["iteration"])
        calibration = {}
        for name, task in network.by_name.items():
            if options.calibrate:
                calibration[name] = task.calibrate(data.valid)
            if isinstance(task, MixingTask):
                log.info("Counting character n-grams")
                ngrams = task.count_ngrams(data.train, data.valid)
                calibration[name] = calibration.get(name, {}) | ngrams
            task.calibration = calibration.get(name, {})
        if calibration or network.lexicons.keys() != best.lexicons.keys():
            lexicons = lexicons_to_state(network.lexicons)
            run.write(BEST, best.state | {"calibration": calibration, "lexicons": lexicons})
        if network.lexicons:
            _log_beside_floors(network, data.valid)
        for task in network.by_name.values():
            if isinstance(task, MixingTask):
                scores |= task.evaluate(data.valid, Evaluation(keeps_rows=True))
    _log_beside_ngrams(scores)
    return {f"valid/{name}": score for name, score in scores.items()}


def _log_beside_ngrams(scores: Mapping[str, Any]) -> None:
    subjects = [name.rpartition("/")[0] for name in scores if name.endswith("/accuracy_ngrams")]
    for subject in subjects:
        if f"{subject}/macro_f1" in scores:
            title = "macro-F1"
            metric = "macro_f1"
        elif f"{subject}/f1" in scores:
            title = "F1"
            metric = "f1"
        else:
            title = "accuracy"
            metric = "accuracy"
        score = scores[f"{subject}/{metric}"]
        part = metric.removeprefix("macro_")  # as in f1_network
        of_network = scores.get(f"{subject}/{part}_network")
        of_ngrams = scores[f"{subject}/{part}_ngrams"]
        line = f"Validation {subject}: {title} {score:.1%}"
        if of_network is not None:
            line += f" with n-grams; the network alone, {of_network:.1%}"
        log.info("%s", f"{line}; n-grams alone, {of_ngrams:.1%}")
        if of_network is None and of_ngrams > score:
            log.warning("The n-grams beat the network. With --ngrams, a model uses both.")


def _log_beside_floors(network: MultiTaskModel, valid: Corpus) -> None:
    request = Evaluation(metrics=(FLOORS.name,), limit=_SCORED_PAIRS)
    for task in network.by_name.values():
        if not (isinstance(task, TranslationLM) and task.translates):
            continue
        scores = task.evaluate(valid, request)
        for direction in network.lexicons:
            subject = f"translation/{direction}"
            if f"{subject}/chrf" not in scores:
                continue
            log.info(
                "Validation %s: chrF %.1f and BLEU %.1f; word for word, %.1f and %.1f",
                direction,
                scores[f"{subject}/chrf"],
                scores[f"{subject}/bleu"],
                scores[f"{subject}/chrf_word_for_word"],
                scores[f"{subject}/bleu_word_for_word"],
            )
