"""The end of a run: calibrating its best checkpoint, and scoring it beside its lexicon alone."""

import logging
import warnings

import torch

from xlm.checkpoint import BEST, Checkpoint
from xlm.config import TrainOptions
from xlm.config.inference import Evaluation
from xlm.data.dataset import Corpus
from xlm.metrics.base import FLOORS
from xlm.tasks.multitask import MultiTaskModel
from xlm.tasks.translation import TranslationLM
from xlm.training.run_dir import RunDirectory

log = logging.getLogger(__name__)

_SCORED_PAIRS = 200  # of each direction


@torch.no_grad()
def conclude(run: RunDirectory, options: TrainOptions, valid: Corpus, device: torch.device) -> None:
    if not (run.path / BEST).is_file():
        return
    best = Checkpoint(run.path / BEST, whole=True)
    if "calibration" in best.state or not (options.calibrate or best.lexicons):
        return
    network = best.network(options.task).to(device).eval()
    with warnings.catch_warnings(action="ignore"):
        if options.calibrate:
            calibration = {}
            for name, task in network.by_name.items():
                task.calibration = task.calibrate(valid)
                calibration[name] = task.calibration
            run.write(BEST, best.state | {"calibration": calibration})
        if network.lexicons:
            _log_beside_floors(network, valid)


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
