"""Validation during training: scores, sample generations, and calibrating at the end."""

import itertools
import json
import logging
import math
import operator
import statistics
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from xlm.atomic import write_text
from xlm.checkpoint import BEST, Checkpoint
from xlm.config import GenerateOptions
from xlm.config.inference import Evaluation
from xlm.data.dataset import Corpus
from xlm.errors import DataError, OptionError, XLMError, did_you_mean
from xlm.evaluation.losses import Map, TaskFeed, validation_batches, validation_scores
from xlm.tasks.base import Task
from xlm.tasks.batch import Example, Feed, Request
from xlm.tasks.multitask import MultiTaskModel
from xlm.text.tokenizer import on_one_line
from xlm.training.run_dir import SAMPLES, RunDirectory

if TYPE_CHECKING:
    from xlm.training.pair_validation import Found

log = logging.getLogger(__name__)

_MAX_DECODED = 1000  # rows, for a slow --best-metric that names its languages
_MEAN_DECODED, _FEWEST_DECODED = 200, 20  # for a mean: of all feeds together, and of each
# What a token of validation costs, in tokens of training: read once, or decoded.
_READING_COST, _DECODING_COST = 0.25, 1
_GPU_UPDATES = (
    15  # a GPU's validation, samples and snapshot take this long, however little the data
)
_SHOWN = 150  # characters at each end of a long prompt
_NEW_TOKENS = 40


class Validation:
    def __init__(
        self,
        network: MultiTaskModel,
        corpus: Corpus,
        feeds: Sequence[TaskFeed],
        autocast: Callable[[], AbstractContextManager[Any]],
    ) -> None:
        """Run a trial validation on a few rows, so that errors show before the first update."""
        self._network, self._feeds, self._autocast = network, feeds, autocast
        self._options = options = network.options
        self._pairs = None
        if corpus.language_pairs:
            from xlm.training.pair_validation import PairValidation

            self._pairs = PairValidation(network, corpus, autocast)
        self._maps: list[dict[str, Any]] = []
        self._corpus, self._best = corpus, network.metrics.of(options.best_score_name)
        self._is_mean = self._best.name != "loss" and options.best_score_name.count("/") == 1
        self._decoded_rows = _MAX_DECODED
        if self._is_mean:
            paired = [feed for _, feed in feeds if feed.languages[1:]] or feeds
            self._decoded_rows = max(_FEWEST_DECODED, _MEAN_DECODED // max(1, len(paired)))
        names = [name for name in self.scores(probe=True) if not name.endswith("/chance")]
        if "valid/loss" not in names:
            raise DataError("the validation data has nothing to predict. Give other --valid data.")
        if options.best_score_name not in names:
            raise OptionError(
                f"--best-metric must be one of this run's scores: {', '.join(names)}."
                + did_you_mean(options.best_score_name, names)
            )

    def scores(self, share: Map = map, probe: bool = False) -> dict[str, float]:
        """Return the validation scores. `share` maps jobs over ranks; `probe` uses a few rows."""
        self._network.eval()
        most, rows = 2 if probe else None, self._options.micro_batch_size
        with self._autocast():
            scores = validation_scores(self._feeds, rows, probe=probe, share=share)
        jobs = self._pairs.jobs(most) if self._pairs else []
        tasks = self._network.by_name.values()
        for task in filter(self._decodes, tasks):
            jobs.append(partial(self._decoded, task, most or self._decoded_rows))
        self._maps = []
        for more, maps in share(operator.call, jobs):
            scores |= more
            self._maps += maps
        parts = [score for name, score in scores.items() if name.endswith(f"/{self._best.name}")]
        if self._is_mean and parts:
            scores[self._best.name] = statistics.fmean(parts)
        for warning in () if probe else (w for task in tasks for w in task.warnings(scores)):
            log.warning("%s", warning)
        return {f"valid/{name}": score for name, score in scores.items()}

    def _decodes(self, task: Task) -> bool:
        """Decoding is slow, so it is done only to choose the best checkpoint, and for guards."""
        return any(m.always or (m.slow and m == self._best) for m in task.all_metrics())

    def epochs_between(self, epoch_length: int, device: torch.device) -> int:
        """Return how often to validate. Work is counted and not timed, so that runs repeat."""
        if (share := self._options.valid_share) == 1:
            return 1
        cost = float(_GPU_UPDATES * self._options.tokens_per_update * (device.type != "cpu"))
        for task, feed in self._feeds:
            batches = validation_batches(task, feed, len(feed.batches) // 2)
            cost += _READING_COST * len(feed.batches) * sum(b.tokens.numel() for b in batches)
            if self._decodes(task):
                rows, length = batches[0].tokens.shape
                rows = min(self._decoded_rows, rows * len(feed.batches))
                cost += _DECODING_COST * rows * length * min(2, len(batches))  # both directions
        cost += _READING_COST * self._pairs.tokens_read if self._pairs else 0
        # A third of the share is kept for the last validation, the samples and calibrating.
        return max(
            1, math.ceil(1.5 * cost / share / epoch_length / self._options.tokens_per_update)
        )

    @torch.no_grad()
    def calibrate(self, run: RunDirectory, device: torch.device) -> None:
        """Store each task's fitted decoding settings in the best checkpoint, once."""
        if not (run.path / BEST).is_file():
            return
        if "calibration" not in (best := Checkpoint(run.path / BEST, whole=True)).state:
            tasks = best.network(self._options.task).to(device).eval().by_name
            with warnings.catch_warnings(action="ignore"):
                found = {name: task.calibrate(self._corpus) for name, task in tasks.items()}
            run.write(BEST, best.state | {"calibration": found})

    @torch.no_grad()
    def _decoded(self, task: Task, limit: int) -> "Found":
        subject = self._options.best_score_name.removeprefix("valid/").rpartition("/")[0]
        greedy = Evaluation(
            metrics=(self._best.name,), beam=1, subject=subject or None, limit=limit
        )
        scores = task.evaluate(self._corpus, greedy)
        return {name: score for name, score in scores.items() if not isinstance(score, str)}, []

    def show_samples(self, folder: Path, update: int) -> None:
        """Log sample generations, and save them for the report with the latest sentence maps."""
        if not self._options.show_samples:
            return
        self._network.eval()
        samples = _samples(self._feeds, self._options.show_samples)
        for sample in samples:
            prompt = sample["prompt"]
            prompt = (
                prompt if len(prompt) <= 2 * _SHOWN else f"{prompt[:_SHOWN]}…{prompt[-_SHOWN:]}"
            )
            log.info("  %s  →  %s", on_one_line(prompt), on_one_line(sample["output"]))
        kept = {"update": update, "samples": samples, "maps": self._maps}
        write_text(folder / SAMPLES, json.dumps(kept, ensure_ascii=False))


def _examples(task: Task, feed: Feed) -> Iterator[tuple[Task, Feed, Example]]:
    """Yield a feed's example prompts, from its middle batch on, as pairs come longest first."""
    yield from ((task, feed, example) for example in feed.samples)
    for index in range(len(feed.batches) // 2, len(feed.batches)):
        for row in zip(*feed.sides(index), strict=True):
            sides = [ids.tolist() for ids in row]
            if (example := task.example(sides, feed.languages)) is None:
                return
            yield task, feed, example


@torch.no_grad()
def _samples(feeds: Sequence[TaskFeed], count: int) -> list[dict[str, str]]:
    """Decode greedily the same prompts at every validation, taken from each feed in turn."""
    turns = itertools.zip_longest(*itertools.starmap(_examples, feeds))
    examples = filter(None, itertools.chain.from_iterable(turns))
    return [
        {"prompt": example.prompt, "output": output, "expected": example.expected}
        for task, feed, example in itertools.islice(examples, count)
        if (output := _answer(task, example, feed.languages)) is not None
    ]


def _answer(task: Task, example: Example, languages: Sequence[str]) -> str | None:
    origin = next(name for name in languages if name != example.to)
    known = origin if origin in task.languages.names else None
    about = {"to": example.to, "lang": known, "template": example.template}
    options = GenerateOptions.of(about | {"temperature": 0, "max_new_tokens": _NEW_TOKENS})
    if not (job := task.job(example.prompt, options)) or not task.trained_for(job):
        return None
    with warnings.catch_warnings(action="ignore"):
        try:
            return task.respond(job, [Request(example.prompt, 0)], options)[0][0].text
        except XLMError:  # a text that `generate` would refuse must not end a run
            return None
