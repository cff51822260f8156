"""Validation during training: scores, and sample generations."""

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
from typing import Any

import torch

from xlm.config import GenerateOptions
from xlm.config.inference import Evaluation
from xlm.data.dataset import Corpus
from xlm.errors import DataError, OptionError, XLMError, did_you_mean
from xlm.evaluation.losses import Map, TaskFeed, validation_batches, validation_scores
from xlm.metrics.base import ACCURACY, ACCURACY_FLOOR
from xlm.tasks.base import Task, declared_metrics
from xlm.tasks.batch import Example, Feed, Request
from xlm.tasks.multitask import MultiTaskModel
from xlm.text.tokenizer import on_one_line
from xlm.training.pair_validation import JobResult, PairValidation
from xlm.training.run_dir import SAMPLES, RunDirectory

log = logging.getLogger(__name__)

# Decoding is slow, so a --best-metric that needs it is computed on some of the rows.
_DECODED_FOR_ONE = 1000  # if it names one language or direction; else --decoded-rows in all
_FEWEST_DECODED = 20  # of each feed
_PROBED_ROWS = 2  # enough to learn the names of the scores
_BASELINES = ("/chance", f"/{ACCURACY_FLOOR}")  # scores that no training changes

# What validation costs, in tokens of training.
_COST_OF_READING = 0.25  # a token, without a backward pass
_COST_OF_DECODING = 1
_GPU_COST_IN_UPDATES = 15  # for validating, samples and a snapshot, however little the data
_COST_MARGIN = 1.5  # keeps a third of --valid-share for the last validation and calibrating

_SHOWN_CHARACTERS = 150  # at each end of a sample's long prompt
_SAMPLE_TOKENS = 40  # keep a sample to about a line


class Validation:
    def __init__(
        self,
        network: MultiTaskModel,
        corpus: Corpus,
        feeds: Sequence[TaskFeed],
        autocast: Callable[[], AbstractContextManager[Any]],
    ) -> None:
        """Run a trial validation on a few rows, so that errors show before the first update."""
        self._network = network
        self._options = network.options
        self._corpus = corpus
        self._feeds = feeds
        self._autocast = autocast
        self._pairs = PairValidation(network, corpus, autocast) if corpus.language_pairs else None
        self._maps: list[dict[str, Any]] = []  # of sentence embeddings, for `xlm report`

        best = self._options.best_score_name
        self._best_metric = network.metrics.of(best)
        # A name such as valid/chrf, without languages, is the mean over them.
        self._best_is_mean = self._best_metric.name != "loss" and best.count("/") == 1
        self._decoded_rows = _DECODED_FOR_ONE
        if self._best_is_mean:
            paired = [feed for _, feed in feeds if len(feed.languages) > 1]
            decoded_feeds = len(paired) or len(feeds) or 1
            self._decoded_rows = max(_FEWEST_DECODED, self._options.decoded_rows // decoded_feeds)

        names = [name for name in self.scores(probe=True) if not name.endswith(_BASELINES)]
        if "valid/loss" not in names:
            raise DataError("the validation data has nothing to predict. Give other --valid data.")
        if best not in names:
            raise OptionError(
                f"--best-metric must be one of this run's scores: {', '.join(names)}."
                + did_you_mean(best, names)
            )

    def scores(self, share: Map = map, probe: bool = False) -> dict[str, float]:
        """Return the validation scores. `share` maps jobs over ranks; `probe` uses a few rows."""
        self._network.eval()
        with self._autocast():
            scores = validation_scores(
                self._feeds, self._options.micro_batch_size, probe=probe, share=share
            )
        self._maps = []
        for result in share(operator.call, self._slow_jobs(probe)):
            scores |= result.scores
            self._maps += result.maps

        best = self._best_metric.name
        by_language = _by_language(scores, best)
        if self._best_is_mean and by_language:
            scores[best] = statistics.fmean(by_language)
        if not probe:
            for task in self._network.by_name.values():
                for warning in task.warnings(scores):
                    log.warning("%s", warning)
        return {f"valid/{name}": score for name, score in scores.items()}

    def _slow_jobs(self, probe: bool) -> list[Callable[[], JobResult]]:
        jobs = []
        if self._pairs:
            jobs += self._pairs.jobs(_PROBED_ROWS if probe else None)
        rows = _PROBED_ROWS if probe else self._decoded_rows
        for task in self._network.by_name.values():
            if self._decodes(task):
                jobs.append(partial(self._decoded_scores, task, rows))
        return jobs

    def _decodes(self, task: Task) -> bool:
        """Decoding is slow, so it is done only to choose the best checkpoint, and for guards."""
        for metric in declared_metrics(type(task)):
            if metric.always or (metric.slow and metric == self._best_metric):
                return True
        return False

    @torch.no_grad()
    def _decoded_scores(self, task: Task, rows: int) -> JobResult:
        subject = self._options.best_score_name.removeprefix("valid/").rpartition("/")[0]
        # A lexicon is the same at every update, and would hide what the network learns.
        greedy = Evaluation(
            metrics=(self._best_metric.name,),
            beam=1,
            lexicon_weight=0,
            as_is=True,
            subject=subject or None,
            limit=rows,
        )
        scores = task.evaluate(self._corpus, greedy)
        # The scores that are text are signatures, which metrics.jsonl leaves out.
        return JobResult({name: x for name, x in scores.items() if not isinstance(x, str)})

    def epochs_between(self, epoch_length: int, device: torch.device) -> int:
        """Return how often to validate. Work is counted and not timed, so that runs repeat."""
        if self._options.valid_share == 1:
            return 1
        update_tokens = self._options.tokens_per_update
        cost = 0.0
        if device.type != "cpu":
            cost += _GPU_COST_IN_UPDATES * update_tokens
        if self._pairs:
            cost += _COST_OF_READING * self._pairs.tokens_read
        for task, feed in self._feeds:
            cost += self._cost_of_feed(task, feed)
        allowed_per_epoch = self._options.valid_share * epoch_length * update_tokens
        return max(1, math.ceil(_COST_MARGIN * cost / allowed_per_epoch))

    def _cost_of_feed(self, task: Task, feed: Feed) -> float:
        """Estimate it from the feed's middle batch, which has rows of average length."""
        batches = validation_batches(task, feed, len(feed.batches) // 2)
        tokens = len(feed.batches) * sum(batch.tokens.numel() for batch in batches)
        cost = _COST_OF_READING * tokens
        if self._decodes(task):
            rows, length = batches[0].tokens.shape
            rows = min(self._decoded_rows, rows * len(feed.batches))
            directions = min(2, len(batches))
            cost += _COST_OF_DECODING * rows * length * directions
        return cost

    def show_samples(self, run: RunDirectory, update: int) -> None:
        """Log sample generations, and save them for the report with the latest sentence maps."""
        if not self._options.show_samples:
            return
        self._network.eval()
        samples = _samples(self._feeds, self._options.show_samples)
        for sample in samples:
            prompt = sample["prompt"]
            if len(prompt) > 2 * _SHOWN_CHARACTERS:
                prompt = f"{prompt[:_SHOWN_CHARACTERS]}…{prompt[-_SHOWN_CHARACTERS:]}"
            log.info("  %s  →  %s", on_one_line(prompt), on_one_line(sample["output"]))
        content = {"update": update, "samples": samples, "maps": self._maps}
        run.write_text(SAMPLES, json.dumps(content, ensure_ascii=False))


def _by_language(scores: dict[str, float], metric: str) -> list[float]:
    """Return a metric's scores. Beside a tagger's accuracy, that of masked tokens is left out."""
    of_tokens = []
    of_labels = []
    for name, score in scores.items():
        subject, _, name_of_metric = name.rpartition("/")
        if not subject or name_of_metric != metric:
            continue
        if metric == ACCURACY.name and f"{subject}/perplexity" in scores:
            of_tokens.append(score)
        else:
            of_labels.append(score)
    return of_labels or of_tokens


@torch.no_grad()
def _samples(feeds: Sequence[TaskFeed], count: int) -> list[dict[str, str]]:
    """Decode the same prompts greedily at every validation."""
    samples = []
    for task, feed, example in itertools.islice(_examples_in_turn(feeds), count):
        output = _answer(task, example, feed.languages)
        if output is not None:
            sample = {"prompt": example.prompt, "output": output, "expected": example.expected}
            samples.append(sample)
    return samples


def _examples_in_turn(feeds: Sequence[TaskFeed]) -> Iterator[tuple[Task, Feed, Example]]:
    streams = [_examples(task, feed) for task, feed in feeds]
    for turn in itertools.zip_longest(*streams):
        for (task, feed), example in zip(feeds, turn, strict=True):
            if example is not None:
                yield task, feed, example


def _examples(task: Task, feed: Feed) -> Iterator[Example]:
    """Yield a feed's example prompts, from its middle batch on, as pairs come longest first."""
    yield from feed.samples
    for index in range(len(feed.batches) // 2, len(feed.batches)):
        for row in zip(*feed.sides(index), strict=True):
            example = task.example([ids.tolist() for ids in row], feed.languages)
            if example is None:
                return
            yield example


def _answer(task: Task, example: Example, languages: Sequence[str]) -> str | None:
    origin = next(name for name in languages if name != example.to)
    options = GenerateOptions.of(
        {
            "to": example.to,
            "lang": origin if origin in task.languages.names else None,
            "template": example.template,
            "temperature": 0,
            "max_new_tokens": _SAMPLE_TOKENS,
        }
    )
    job = task.job(example.prompt, options)
    if not job:
        return None
    with warnings.catch_warnings(action="ignore"):
        try:
            return task.respond(job, [Request(example.prompt, 0)], options)[0][0].text
        except XLMError:  # a text that `generate` would refuse must not end a run
            return None
