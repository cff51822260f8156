"""`xlm evaluate`: computing all the metrics of a trained model on given data."""

import logging
import tempfile
from collections.abc import Sequence
from contextlib import suppress

import torch

from xlm import registry
from xlm.config import EvaluateOptions
from xlm.config.inference import Evaluation
from xlm.data.cache import Cache
from xlm.data.dataset import Corpus, encode_source
from xlm.data.formats import ReadOptions, Source
from xlm.data.holdout import HeldOut
from xlm.data.languages import UNDETERMINED
from xlm.data.reader import read_source
from xlm.data.sources import find_sources, map_paths, named_alike
from xlm.errors import DataError, OptionError
from xlm.evaluation.alignment import gain_scores, pool_vectors, pools_of, retrieval_scores
from xlm.evaluation.losses import validation_scores
from xlm.inference.ensemble import Ensemble
from xlm.metrics.base import GAIN, RETRIEVAL, Metric, Metrics
from xlm.tasks.base import declared_metrics
from xlm.tasks.lookup import get_model, metrics_of
from xlm.tasks.multitask import MultiTaskModel, data_formats

log = logging.getLogger(__name__)

_MOST_PAIRS = 10_000  # for retrieval and the TLM gain
_MINIMAL_PAIRS = "minimal_pairs"  # the hook, and its layout


def evaluate(
    network: MultiTaskModel, data: Sequence[str], options: EvaluateOptions, ensemble: Ensemble
) -> dict[str, float | str]:
    metrics = network.metrics
    asked = [metrics.get(name) or _foreign_metric(name, metrics) for name in options.metrics]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        cache = Cache(scratch)
        sources = _sources(network, [map_paths(spec, cache.keep_pipe) for spec in data], options)
        contrasts = [each for each in sources if each.kind == _MINIMAL_PAIRS]
        others = [each for each in sources if each not in contrasts]
        encoded = [encode_source(each, network.tokenizer, HeldOut(), cache) for each in others]
        for note in (note for each in encoded for note in each.notes):
            log.info("%s", note)
        corpus = Corpus([each.train for each in encoded])
        scores = (
            _scores(network, corpus, options, asked or [*metrics.values()], ensemble)
            if others
            else {}
        )
        if contrasts:
            scores |= registry.hook(_MINIMAL_PAIRS).minimal_pair_scores(network, contrasts, options)
    if asked:
        scores = {name: score for name, score in scores.items() if metrics.of(name) in asked}
    for metric in asked or ([] if scores else [metrics["loss"]]):
        if metric not in map(metrics.of, scores):
            raise DataError(
                f"this {network.options.task} model has no {metric.name} on that data: it takes "
                f"{metric.needs}."
            )
    return scores


def _foreign_metric(name: str, own: Metrics) -> Metric:
    """Look up a metric of a task that the model lacks, so the error can say what it needs."""
    known = metrics_of(map(get_model, registry.TASKS)) | own
    if name not in known:
        raise OptionError(f"--metrics must be one of {', '.join(known)}, not {name!r}.")
    return known[name]


def _sources(network: MultiTaskModel, specs: list[str], options: EvaluateOptions) -> list[Source]:
    if not specs:
        raise DataError("there is no data to score. Name some, as for --train.")
    formats, languages, trained = data_formats(network.options), network.languages, network.options
    pairs = any(f.aligned for f in formats) or bool(
        {*options.metrics} & {RETRIEVAL.name, GAIN.name}
    )
    lines = "sentences" if pairs and trained.lines == "document" else trained.lines

    more = (
        [registry.hook(_MINIMAL_PAIRS).MinimalPairs()] if _MINIMAL_PAIRS in registry.HOOKS else []
    )

    def find(columns: tuple[str, ...]) -> list[Source]:
        reading = ReadOptions(lines, columns, options.encoding)
        return find_sources(specs, reading, more + formats, pairs=pairs, scoring=True)

    found = []
    if trained.columns and not options.columns and any(f.has_fields for f in formats):
        with suppress(DataError):  # try the --columns of training first
            found = [each for each in find(trained.columns) if next(read_source(each))]
    found = found or find(options.columns)
    known = [*((name,) for name in languages.names if name != UNDETERMINED), *languages.pairs]
    sources = [named_alike(source, known) for source in found]
    if len({each.languages for each in sources}) < len({each.languages for each in found}):
        sources = found  # two datasets would have shared one name, and so one score
    for given, source in zip(found, sources, strict=True):
        if given.languages != source.languages:
            log.info("Reading %s as %s.", source.name, ",".join(dict.fromkeys(source.languages)))
    if network.options.lang_embed:
        for name in (name for source in sources for name in source.languages):
            languages.find(name, "the data's language")
    return sources


@torch.no_grad()
def _scores(
    network: MultiTaskModel,
    corpus: Corpus,
    options: EvaluateOptions,
    wanted: Sequence[Metric],
    ensemble: Ensemble,
) -> dict[str, float | str]:
    scores: dict[str, float | str] = {}
    rows = options.batch_size
    if not all(metric.slow for metric in wanted):
        scores |= _losses(network, corpus, rows)
    for task in network.by_name.values():
        if any(metric.slow and metric in wanted for metric in declared_metrics(type(task))):
            scores |= ensemble.join(task).evaluate(corpus, Evaluation(**vars(options)))
    for pool in pools_of(network, corpus, _MOST_PAIRS) if {GAIN, RETRIEVAL} & {*wanted} else ():
        log.info("Comparing %s distinct pairs of %s", f"{len(pool):,}", "-".join(pool.languages))
        if GAIN in wanted:
            scores |= gain_scores(network, pool, rows)
        if RETRIEVAL in wanted:
            scores |= retrieval_scores(pool, pool_vectors(network, pool, options.center, rows))
    return scores


def _losses(network: MultiTaskModel, corpus: Corpus, rows: int) -> dict[str, float]:
    feeds = [(task, feed) for task in network.by_name.values() for feed in task.feeds(corpus)]
    for _, feed in feeds:
        for reason, count in feed.dropped.items():
            what = "pair(s) " * (len(feed.languages) > 1) + reason
            log.warning("%s: the losses leave out %d %s.", feed.name, count, what)
    for language in corpus.languages:
        counts = corpus.counts(language)
        if unknown := counts[network.tokenizer.unk_id] / counts.sum():
            message = "%s: %.2f%% of tokens are unknown to the vocabulary, which flatters any loss."
            log.warning(message, language, 100 * unknown)
    return validation_scores(feeds, rows)
