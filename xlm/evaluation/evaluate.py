"""All the scores of a trained model on named data."""

import logging
import tempfile
from collections.abc import Sequence
from functools import partial

from xlm.config import EvaluateOptions, GenerateOptions
from xlm.config.scoring import LOSS_METRICS, METRICS, TEXT_METRICS
from xlm.config.templates import templates_of
from xlm.data.cache import Cache
from xlm.data.corpus import Corpus
from xlm.data.encoded import encode_source
from xlm.data.language_names import UNDETERMINED
from xlm.data.reader import read_source
from xlm.data.record_sources import find_records
from xlm.data.sources import ReadOptions, Source, find_sources, map_paths, named_alike
from xlm.errors import DataError
from xlm.evaluation.alignment import gain_scores, pool_vectors, pools_of, retrieval_scores
from xlm.evaluation.losses import validation_scores
from xlm.evaluation.translations import translation_scores, translators
from xlm.evaluation.written import metric_of, writer_of, written_scores
from xlm.tasks.network import Network
from xlm.tasks.prompted import PromptedLM

log = logging.getLogger(__name__)

_MOST_PAIRS = 10_000  # for retrieval and the TLM gain
_PAIRS = "pairs, as in en,de=test.en,test.de"
_NEEDS = dict.fromkeys(TEXT_METRICS, "a model with a template, and records") | {
    "bits_per_byte": "a causal or masked model, and text",
    "macro_f1": "a classifier, and a table with labels",
    "name_accuracy": "a table model, and tables",
    "bleu": f"a model that translates, and {_PAIRS}, in its languages",
    "chrf": f"a model that translates, and {_PAIRS}, in its languages",
    "retrieval": f"two or more {_PAIRS}",
    "gain": f"a model that fills masks, and two or more {_PAIRS}",
}


def evaluate(
    network: Network, data: Sequence[str], options: EvaluateOptions
) -> dict[str, float | str]:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        cache = Cache(scratch)
        sources = _sources(network, [map_paths(spec, cache.keep_pipe) for spec in data], options)
        encoded = [encode_source(each, network.tokenizer, frozenset(), cache) for each in sources]
        for each in encoded:
            for note in each.findings.describe(each.source.name, each.source.paths):
                log.info("%s", note)
        corpus = Corpus([(each.source, each.sides) for each in encoded])
        scores = _scores(network, corpus, options)
    for metric in options.metrics or ([] if scores else ["loss"]):
        if not any(_metric_of(name) == metric for name in scores):
            needs = _NEEDS.get(metric, "data of the kind and the languages that it was trained on")
            raise DataError(
                f"this {network.options.task} model has no {metric} on that data: it takes {needs}."
            )
    return scores


def _sources(network: Network, specs: list[str], options: EvaluateOptions) -> list[Source]:
    if not specs:
        raise DataError("there is no data to score. Name some, as for --train.")
    tasks, languages = network.by_name.values(), network.languages
    wants_pairs = {*options.metrics} & {"bleu", "chrf", "retrieval", "gain"}
    templates = templates_of(network.options)
    pairs = bool(wants_pairs or templates) or any(task.reads_pairs for task in tasks)
    labels, sheets = any(t.reads_labels for t in tasks), any(t.reads_tables for t in tasks)
    lines = "sentences" if pairs and network.options.lines == "document" else network.options.lines

    def find(columns: tuple[str, ...]) -> list[Source]:
        reading = ReadOptions(lines, columns, options.encoding)
        plain = partial(
            find_sources, options=reading, pairs=pairs, labels=labels, sheets=sheets, scoring=True
        )
        return find_records(specs, reading, templates, plain) if templates else plain(specs)

    try:  # records and labels are read by the columns of training, where a table has them
        found = find(options.columns or (network.options.columns if labels or templates else ()))
        for source in found if templates else ():
            next(read_source(source))
    except DataError:
        found = find(options.columns)
    known = [*((name,) for name in languages.names if name != UNDETERMINED), *languages.pairs]
    sources = [named_alike(source, known) for source in found]
    if len({each.languages for each in sources}) < len({each.languages for each in found}):
        sources = found  # two kinds of data would have got one name, and one score
    for given, source in zip(found, sources, strict=True):
        if given.languages != source.languages:
            log.info("Reading %s as %s.", source.name, ",".join(dict.fromkeys(source.languages)))
    if network.options.lang_embed:
        for name in (name for source in sources for name in source.languages):
            languages.find(name, "the data's language")
    return sources


def _metric_of(name: str) -> str:
    if name.startswith("retrieval/"):
        return "retrieval"
    return metric_of(name.rpartition("/")[2])


def _scores(network: Network, corpus: Corpus, options: EvaluateOptions) -> dict[str, float | str]:
    wanted, rows = set(options.metrics or METRICS), options.batch_size
    scores: dict[str, float | str] = {}
    if wanted & {*LOSS_METRICS}:
        scores |= _losses(network, corpus, rows)
    search = {"beam": options.beam, "length_penalty": options.length_penalty, "batch_size": rows}
    if writer := writer_of(network):
        scores |= _written(writer, corpus, options.metrics, GenerateOptions.of(search))
    if wanted & {"bleu", "chrf"}:
        only = options.to and network.languages.find(options.to, "--to")
        for (origin, target), task in translators(network).items():
            if only in (None, target) and (pairs := list(corpus.pair_texts(origin, target))):
                log.info("Translating %s lines from %s into %s", f"{len(pairs):,}", origin, target)
                how = GenerateOptions.of(search | {"lang": origin, "to": target})
                for part in translation_scores(task, pairs, how):
                    scores |= part
    for pool in pools_of(network, corpus, _MOST_PAIRS) if wanted & {"gain", "retrieval"} else ():
        log.info("Comparing %s distinct pairs of %s", f"{len(pool):,}", "-".join(pool.languages))
        if "gain" in wanted:
            scores |= gain_scores(network, pool, rows)
        if "retrieval" in wanted:
            scores |= retrieval_scores(pool, pool_vectors(network, pool, options.center, rows))
    if options.metrics:
        return {name: score for name, score in scores.items() if _metric_of(name) in wanted}
    return scores


def _written(
    writer: PromptedLM, corpus: Corpus, asked: Sequence[str], how: GenerateOptions
) -> dict[str, float | str]:
    scores: dict[str, float | str] = {}
    for name, _ in corpus.templated():
        usual = writer.promptings[writer.template_name(name)].template.metrics
        if metrics := {*(asked or usual)} & {*TEXT_METRICS}:
            cases = corpus.cases(name)
            log.info("Writing the targets of %s records", f"{len(cases):,}")
            for part in written_scores(writer, name, cases, metrics, how):
                scores |= part
    return scores


def _losses(network: Network, corpus: Corpus, rows: int) -> dict[str, float]:
    feeds = [(task, feed) for task in network.by_name.values() for feed in task.feeds(corpus)]
    for _, feed in feeds:
        for reason, count in feed.dropped.items():
            what = "pair(s) " * (len(feed.languages) > 1) + reason
            log.warning("%s: the losses leave out %d %s.", feed.name, count, what)
    for language in corpus.languages:
        counts = corpus.counts(language)
        if unknown := counts[network.tokenizer.unk_id] / counts.sum():
            log.warning(
                "%s: %.2f%% of tokens are unknown to the vocabulary, which flatters any loss.",
                language,
                100 * unknown,
            )
    return validation_scores(feeds, rows)
