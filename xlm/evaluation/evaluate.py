"""`xlm evaluate`: computing all the metrics of a trained model on given data."""

import dataclasses
import logging
import tempfile
from collections.abc import Collection, Sequence
from contextlib import suppress

import torch

from xlm import registry
from xlm.check.questions import require_sound
from xlm.check.swaps import require_model_order
from xlm.config import EvaluateOptions
from xlm.config.inference import Evaluation, ScoredRows
from xlm.data.cache import Cache
from xlm.data.dataset import Corpus, encode_source
from xlm.data.formats import ALIGNED, TEXT, ReadOptions, Source
from xlm.data.holdout import HeldOut
from xlm.data.languages import UNDETERMINED, Languages
from xlm.data.reader import read_source
from xlm.data.sources import find_sources, map_paths, named_alike, spelt_alike
from xlm.data.splits import TEST, choose_files
from xlm.errors import DataError, OptionError
from xlm.evaluation.alignment import gain_scores, pool_vectors, pools_of, retrieval_scores
from xlm.evaluation.floors import failures_to_learn
from xlm.evaluation.losses import RowLosses, row_losses, validation_scores
from xlm.evaluation.minimal_pairs import MinimalPairs, minimal_pair_scores
from xlm.inference.ensemble import Ensemble
from xlm.metrics.base import GAIN, LOSSES, RETRIEVAL, Metric, Metrics
from xlm.tasks.batch import Feed
from xlm.tasks.lookup import get_model, metrics_of
from xlm.tasks.multitask import MultiTaskModel, data_formats
from xlm.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

# By full name. The few that are text are sacreBLEU's signatures.
Scores = dict[str, float | str]

# For retrieval and the TLM gain. Retrieval compares every sentence with every other.
_MOST_PAIRS = 10_000


@dataclasses.dataclass
class Details:
    """What the scores rest on, by OBJECTIVE/LANG. `evaluate` fills it in."""

    rows: dict[str, ScoredRows] = dataclasses.field(default_factory=dict)
    # Unless it is None, this gets the losses that are asked for, or all if there are no `rows`.
    losses: dict[str, RowLosses] | None = None


def evaluate(
    network: MultiTaskModel,
    data: Sequence[str],
    options: EvaluateOptions,
    ensemble: Ensemble,
    trained_digests: Collection[str] = (),
    details: Details | None = None,
) -> Scores:
    """Return the scores that --metrics names, or else all that this model has on `data`.

    `trained_digests` are those of the sources that it was trained on.
    """
    asked = [_find_metric(name, network.metrics) for name in options.metrics]
    if not data:
        raise DataError("there is no data to score. Name some, as for --train.")

    scores: Scores = {}
    # A temporary cache keeps test data, which is read once, from filling the user's.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        cache = Cache(scratch)
        choice = choose_files([map_paths(spec, cache.keep_pipe) for spec in data], TEST)
        for note in choice.notes:
            log.info("%s", note)
        minimal_pairs = []
        others = []
        for source in _sources(network, choice.specs, options):
            if _is_among(source, trained_digests):
                log.warning("%s is training data: its scores do not tell of new text.", source.name)
            if source.kind == MinimalPairs.layout:
                minimal_pairs.append(source)
            else:
                others.append(source)
        if others:
            if not options.trust_data:
                _require_sound(network, others, cache)
            corpus = _encode(others, network.tokenizer, cache)
            wanted = asked or list(network.metrics.values())
            scores |= _corpus_scores(network, corpus, options, wanted, ensemble, details)
        scores |= minimal_pair_scores(network, minimal_pairs, options)
    return _only_asked(network, scores, asked)


# Which metrics


def _find_metric(name: str, model_metrics: Metrics) -> Metric:
    if name in model_metrics:
        return model_metrics[name]
    # A metric of a task that the model lacks is no slip: a later error says what it needs.
    built_in_tasks = [get_model(task) for task in registry.TASKS]
    known = metrics_of(built_in_tasks) | model_metrics
    if name not in known:
        raise OptionError(f"--metrics must be one of {', '.join(known)}, not {name!r}.")
    return known[name]


def _only_asked(network: MultiTaskModel, scores: Scores, asked: Sequence[Metric]) -> Scores:
    """Keep the scores of the `asked` metrics, or all if none is. Raise for one that has none."""
    metrics = network.metrics
    if not asked:
        if not scores:
            raise _no_such_score(network, metrics["loss"])
        return scores
    computed = [metrics.of(name) for name in scores]
    for metric in asked:
        if metric not in computed:
            raise _no_such_score(network, metric)
    return {name: score for name, score in scores.items() if metrics.of(name) in asked}


def _no_such_score(network: MultiTaskModel, metric: Metric) -> DataError:
    return DataError(
        f"this {network.options.task} model has no {metric.name} on that data: it takes "
        f"{metric.needs}."
    )


# The data


def _sources(network: MultiTaskModel, specs: list[str], options: EvaluateOptions) -> list[Source]:
    """Find the data as training would, with its languages named as the model names them."""
    sources = _find_sources(network, specs, options)
    sources = _with_known_languages(sources, network.languages)
    if network.options.lang_embed:
        # This raises for a language that has no embedding.
        for source in sources:
            for language in source.languages:
                network.languages.find(language, "the data's language")
    return sources


def _find_sources(
    network: MultiTaskModel, specs: list[str], options: EvaluateOptions
) -> list[Source]:
    trained = network.options
    formats = data_formats(trained)
    # Files of one stem, such as test.en and test.de, must be aligned only if pairs are needed.
    trained_on_pairs = any(data_format.aligned for data_format in formats)
    pairs = trained_on_pairs or RETRIEVAL.name in options.metrics or GAIN.name in options.metrics
    lines = trained.lines
    if pairs and lines == "document":
        lines = "sentences"

    def find(columns: tuple[str, ...]) -> list[Source]:
        reading = ReadOptions(lines=lines, columns=columns, encoding=options.encoding)
        return find_sources(specs, reading, [MinimalPairs(), *formats], pairs=pairs, scoring=True)

    has_fields = any(data_format.has_fields for data_format in formats)
    if has_fields and trained.columns and not options.columns:
        # Test data mostly has the columns of the training data. If not, reading its start fails.
        with suppress(DataError):
            sources = [source for source in find(trained.columns) if _starts_with_rows(source)]
            if sources:
                return sources
    return find(options.columns)


def _starts_with_rows(source: Source) -> bool:
    first_block = next(read_source(source))
    return len(first_block) > 0


def _with_known_languages(sources: list[Source], languages: Languages) -> list[Source]:
    """Where the data or the model has no names for its languages, take the model's."""
    known: list[tuple[str, ...]] = [(name,) for name in languages.names if name != UNDETERMINED]
    known += languages.pairs
    renamed = [named_alike(spelt_alike(source, languages.names), known) for source in sources]

    names_before = {source.languages for source in sources}
    names_after = {source.languages for source in renamed}
    if len(names_after) < len(names_before):
        # Two datasets would share one name, and so one score.
        return sources
    for before, after in zip(sources, renamed, strict=True):
        if before.languages != after.languages:
            log.info("Reading %s as %s.", after.name, ",".join(dict.fromkeys(after.languages)))
    return renamed


def _is_among(source: Source, digests: Collection[str]) -> bool:
    """Aligned files may have been trained on in the other order, or as plain text."""
    readings = [source]
    if source.kind == ALIGNED:
        mirrored = tuple(part[::-1] for part in source.parts)
        readings.append(
            dataclasses.replace(source, languages=source.languages[::-1], parts=mirrored)
        )
        for side, language in enumerate(source.languages):
            files = tuple((part[side],) for part in source.parts)
            readings.append(Source((language,), TEXT, files, source.options))
    return any(reading.digest in digests for reading in readings)


def _require_sound(network: MultiTaskModel, sources: Sequence[Source], cache: Cache) -> None:
    """Raise if the scores would be those of misaligned, swapped or damaged text."""
    require_sound([], sources, cache, pairs=True)
    for source in sources:
        require_model_order(source, network.languages, network.tokenizer)


def _encode(sources: Sequence[Source], tokenizer: Tokenizer, cache: Cache) -> Corpus:
    # With nothing held out, all of a source is in its training split.
    all_encoded = [encode_source(source, tokenizer, HeldOut(), cache) for source in sources]
    for encoded in all_encoded:
        for note in encoded.notes:
            log.info("%s", note)
    return Corpus([encoded.train for encoded in all_encoded])


# The scores


@torch.no_grad()
def _corpus_scores(
    network: MultiTaskModel,
    corpus: Corpus,
    options: EvaluateOptions,
    wanted: Sequence[Metric],
    ensemble: Ensemble,
    details: Details | None,
) -> Scores:
    """Run only the passes that the `wanted` metrics need. A pass may give other scores too."""
    scores: Scores = {}
    if any(not metric.slow for metric in wanted):
        scores |= _loss_scores(network, corpus, options.batch_size)
    keeps_rows = details is not None and any(metric not in LOSSES for metric in wanted)
    request = Evaluation(**vars(options), keeps_rows=keeps_rows)
    for task in network.by_name.values():
        if keeps_rows or task.needs_evaluating(wanted):
            scores |= ensemble.join(task).evaluate(corpus, request)
    if details is not None:
        details.rows |= request.rows
        if details.losses is not None and (options.metrics or not details.rows):
            tasks = network.by_name.values()
            details.losses |= row_losses([(t, feed) for t in tasks for feed in t.feeds(corpus)])
    if GAIN in wanted or RETRIEVAL in wanted:
        scores |= _alignment_scores(network, corpus, options, wanted)
    for failure in failures_to_learn(scores):
        log.warning("%s", failure)
    return scores


def _loss_scores(network: MultiTaskModel, corpus: Corpus, batch_size: int) -> dict[str, float]:
    feeds = []
    for task in network.by_name.values():
        task.check_scored_lengths(corpus)
        for feed in task.feeds(corpus):
            _warn_of_dropped(feed)
            feeds.append((task, feed))
    for language in corpus.languages:
        counts = corpus.counts(language)
        unknown_share = counts[network.tokenizer.unk_id] / counts.sum()
        if unknown_share:
            log.warning(
                "%s: %.2f%% of tokens are unknown to the vocabulary, which flatters any loss.",
                language,
                100 * unknown_share,
            )
    return validation_scores(feeds, batch_size)


def _warn_of_dropped(feed: Feed) -> None:
    for reason, count in feed.dropped.items():
        what = f"pair(s) {reason}" if len(feed.languages) > 1 else reason
        log.warning("%s: the losses leave out %d %s.", feed.name, count, what)


def _alignment_scores(
    network: MultiTaskModel, corpus: Corpus, options: EvaluateOptions, wanted: Sequence[Metric]
) -> dict[str, float]:
    scores: dict[str, float] = {}
    for pool in pools_of(network, corpus, _MOST_PAIRS):
        log.info("Comparing %s distinct pairs of %s", f"{len(pool):,}", "-".join(pool.languages))
        if GAIN in wanted:
            scores |= gain_scores(network, pool, options.batch_size)
        if RETRIEVAL in wanted:
            vectors = pool_vectors(network, pool, options.center, options.batch_size)
            scores |= retrieval_scores(pool, vectors)
    return scores
