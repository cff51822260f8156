"""What a run measures and shows of its model at each validation."""

import itertools
import json
import logging
import operator
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any

from xlm.atomic import write_text
from xlm.config import GenerateOptions
from xlm.config.fields import did_you_mean
from xlm.config.scoring import TEXT_METRICS
from xlm.data.corpus import Corpus
from xlm.data.records import Case
from xlm.errors import DataError, OptionError
from xlm.evaluation.alignment import Pool, gain_scores, pool_vectors, pools_of, retrieval_scores
from xlm.evaluation.examples import map_of, samples_of
from xlm.evaluation.losses import Map, TaskFeed, validation_scores
from xlm.evaluation.translations import translation_scores, translators
from xlm.evaluation.written import metric_of, writer_of, written_scores
from xlm.tasks.network import Network
from xlm.text.tokenizer import on_one_line
from xlm.training.folder import SAMPLES

log = logging.getLogger(__name__)

_MOST_TRANSLATED = 1000
_TOKENS_AT_ONCE = 4096
_SHOWN = 150  # characters at each end of a long prompt

_Found = tuple[dict[str, float], list[dict[str, Any]]]  # scores, and maps


class Validation:
    def __init__(
        self,
        network: Network,
        corpus: Corpus,
        feeds: Sequence[TaskFeed],
        autocast: Callable[[], AbstractContextManager[Any]],
    ) -> None:
        """Tries itself on a few rows, so that a mistake shows before the first update."""
        self._network, self._feeds, self._autocast = network, feeds, autocast
        self._options = options = network.options
        self._pools = pools_of(network, corpus, options.valid_pairs)
        self._maps: list[dict[str, Any]] = []
        # Translating is slow, so it is done only in a direction whose score chooses the best.
        self._to_translate = {
            direction: self._first_pairs(corpus, direction)
            for direction in translators(network)
            for metric in ("bleu", "chrf")
            if options.best_score_name == f"valid/translation/{'-'.join(direction)}/{metric}"
        }
        self._to_write = {
            name: corpus.cases(name)[:_MOST_TRANSLATED]
            for name, _ in corpus.templated()
            if options.best_score_name.startswith(f"valid/prompted/{name}/")
            and self._best_metric in TEXT_METRICS
        }
        names = [name for name in self.scores(probe=True) if not name.endswith("/chance")]
        if "valid/loss" not in names:
            raise DataError("the validation data has nothing to predict. Give other --valid data.")
        if options.best_score_name not in names:
            raise OptionError(
                f"--best-metric must be one of this run's scores: {', '.join(names)}."
                + did_you_mean(options.best_score_name, names)
            )

    @property
    def _best_metric(self) -> str:
        return metric_of(self._options.best_score_name.rpartition("/")[2])

    def _first_pairs(self, corpus: Corpus, direction: tuple[str, str]) -> list[tuple[str, str]]:
        longest = max(self._options.src_maxlen, self._options.tgt_maxlen)
        pairs = itertools.islice(corpus.pair_texts(*direction), _MOST_TRANSLATED)
        return [pair for pair in pairs if len(self._network.tokenizer.encode(pair[0])) <= longest]

    def scores(self, share: Map = map, probe: bool = False) -> dict[str, float]:
        """`share` can deal the work to processes."""
        self._network.eval()
        most, rows = 2 if probe else None, self._options.micro_batch_size
        with self._autocast():
            scores = validation_scores(self._feeds, rows, probe=probe, share=share)
        pools = [pool.first(most) for pool in self._pools]
        jobs = [partial(job, pool) for pool in pools for job in (self._gain, self._retrieval)]
        jobs += [
            partial(self._translation, way, p[:most]) for way, p in self._to_translate.items() if p
        ]
        jobs += [partial(self._writing, name, c[:most]) for name, c in self._to_write.items()]
        self._maps = []
        for more, maps in share(operator.call, jobs):
            scores |= more
            self._maps += maps
        return {f"valid/{name}": score for name, score in scores.items()}

    def _rows(self, pool: Pool) -> int:
        longest = sum(max(map(len, side)) for side in pool.sides)
        return self._options.micro_batch_size or max(1, _TOKENS_AT_ONCE // longest)

    def _gain(self, pool: Pool) -> _Found:
        with self._autocast():
            return gain_scores(self._network, pool, self._rows(pool)), []

    def _retrieval(self, pool: Pool) -> _Found:
        with self._autocast():
            vectors = pool_vectors(self._network, pool, True, self._rows(pool))
        is_finite = all(side.isfinite().all() for side in vectors)
        maps = [map_of(pool, vectors, self._network.tokenizer)] if is_finite else []
        return retrieval_scores(pool, vectors), maps

    def _translation(self, direction: tuple[str, str], pairs: list[tuple[str, str]]) -> _Found:
        greedy = GenerateOptions(lang=direction[0], to=direction[1], beam=1)
        return translation_scores(translators(self._network)[direction], pairs, greedy)[0], []

    def _writing(self, name: str, cases: list[Case]) -> _Found:
        writer, greedy = writer_of(self._network), GenerateOptions(beam=1)
        assert writer is not None
        return written_scores(writer, name, cases, [self._best_metric], greedy)[0], []

    def show_samples(self, folder: Path, update: int) -> None:
        """Print them, and keep them for the report with the maps of the last `scores`."""
        if not self._options.show_samples:
            return
        self._network.eval()
        samples = samples_of(self._feeds, self._options.show_samples)
        for sample in samples:
            prompt = sample["prompt"]
            prompt = (
                prompt if len(prompt) <= 2 * _SHOWN else f"{prompt[:_SHOWN]}…{prompt[-_SHOWN:]}"
            )
            log.info("  %s  →  %s", on_one_line(prompt), on_one_line(sample["output"]))
        kept = {"update": update, "samples": samples, "maps": self._maps}
        write_text(folder / SAMPLES, json.dumps(kept, ensure_ascii=False))
