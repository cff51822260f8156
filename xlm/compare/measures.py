"""Scores as functions of counts that add up over the test rows, so that rows can be resampled."""

import dataclasses
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from xlm.config.inference import ScoredRows
from xlm.evaluation.evaluate import Details, Scores
from xlm.evaluation.losses import RowLosses
from xlm.metrics.translation import sacrebleu_metrics, without_subwords
from xlm.prompted.metrics import record_scores
from xlm.tag.scores import count_spans, count_words
from xlm.tag.spans import spans_in

_MEANS_OF_RECORDS = ("exact_match", "parses", "token_f1", "answer_f1", "rouge1", "rouge2", "rougeL")
_SACREBLEU = ("chrf", "chrf++", "bleu")
LOSSES = ("bits_per_byte", "loss")
MEASURED = (*_SACREBLEU, "macro_f1", "f1", "accuracy", *_MEANS_OF_RECORDS, "rouge", *LOSSES)


@dataclass(frozen=True)
class Measure:
    counts: np.ndarray  # [rows, n]
    of_sums: Callable[[np.ndarray], float]  # the score, from the sum [n] of any rows

    def score(self, weights: np.ndarray | None = None) -> float:
        """`weights` [rows] say how often each row counts."""
        return self.of_sums(self.counts.sum(0) if weights is None else weights @ self.counts)

    def in_blocks(self, blocks: int) -> "Measure":
        """Join neighbouring rows, so that there are only so many."""
        starts = np.arange(blocks) * len(self.counts) // blocks
        return dataclasses.replace(self, counts=np.add.reduceat(self.counts, starts))


def measures_of(scores: Scores, details: Details) -> dict[str, Measure]:
    """Return a measure for each of the `scores` that has one. Fractions become percentages."""
    measures = {}
    for subject, rows in details.rows.items():
        names = [name for name in MEASURED if f"{subject}/{name}" in scores]
        for name, measure in _of_outputs(subject.partition("/")[0], rows, names):
            measures[f"{subject}/{name}"] = measure
    for subject, losses in (details.losses or {}).items():
        for name in LOSSES:
            if f"{subject}/{name}" in scores:
                measures[f"{subject}/{name}"] = _of_losses(losses, name)
    return measures


def _of_outputs(
    objective: str, rows: ScoredRows, names: Collection[str]
) -> Iterator[tuple[str, Measure]]:
    if objective in ("classify", "tag"):
        gold = [references[0] for references in rows.references]
        if objective == "classify":
            by_name = _of_labels(rows.outputs, gold)
        else:
            by_name = _of_tags(rows.outputs, gold, has_spans="f1" in names)
        yield from ((name, by_name[name]) for name in names if name in by_name)
        return
    outputs, references = without_subwords(rows.outputs, rows.references)
    for name in names:
        if name in _SACREBLEU:
            yield name, _of_sacrebleu(outputs, references, name)
        elif name in _MEANS_OF_RECORDS:
            asked = ["rouge" if name.startswith("rouge") else name]
            counts = []
            for output, alternatives in zip(outputs, references, strict=True):
                counts.append([record_scores([output], [alternatives], asked)[name], 1])
            yield name, Measure(np.array(counts, float), _ratio)


def _of_sacrebleu(
    outputs: Sequence[str], references: Sequence[Sequence[str]], name: str
) -> Measure:
    metrics, streams = sacrebleu_metrics(references, [name])
    metric = metrics[name]
    # sacreBLEU's own significance tests resample by these two methods.
    counts = metric._extract_corpus_statistics(outputs, streams)
    return Measure(
        np.array(counts, float), lambda sums: metric._compute_score_from_stats(sums.tolist()).score
    )


def _of_labels(predicted: Sequence[str], gold: Sequence[str]) -> dict[str, Measure]:
    labels = np.unique([*predicted, *gold])
    is_predicted = np.array(predicted)[:, None] == labels  # [rows, labels]
    is_gold = np.array(gold)[:, None] == labels
    matched = (is_predicted & is_gold).astype(float)
    occurrences = is_predicted.astype(float) + is_gold
    return {
        "macro_f1": Measure(np.hstack([matched, occurrences]), _macro_f1),
        "accuracy": Measure(np.stack([100 * matched.sum(1), np.ones(len(gold))], 1), _ratio),
    }


def _macro_f1(sums: np.ndarray) -> float:
    matched, occurrences = np.split(sums, 2)
    occurs = occurrences > 0
    return float(np.mean(200 * matched[occurs] / occurrences[occurs]))


def _of_tags(predicted: Sequence[str], gold: Sequence[str], has_spans: bool) -> dict[str, Measure]:
    """A row has a sentence's tags, with spaces between them."""
    of_words = []
    of_spans = []
    for predicted_row, gold_row in zip(predicted, gold, strict=True):
        tags, gold_tags = predicted_row.split(" "), gold_row.split(" ")
        words = count_words(tags, gold_tags)
        of_words.append([100 * words["correct"], words["words"]])
        if has_spans:
            spans = count_spans(spans_in(tags), spans_in(gold_tags))
            of_spans.append([200 * spans["matched"], spans["predicted"] + spans["gold"]])
    return {
        "f1": Measure(np.array(of_spans, float), _ratio),
        "accuracy": Measure(np.array(of_words, float), _ratio),
    }


def _of_losses(losses: RowLosses, name: str) -> Measure:
    counts = np.array(losses.rows, float)  # [rows, (nats, targets)]
    if name == "bits_per_byte":
        assert losses.bytes_per_token
        counts *= [1 / math.log(2), losses.bytes_per_token]
    return Measure(counts, _ratio)


def _ratio(sums: np.ndarray) -> float:
    return float(sums[0] / sums[1]) if sums[1] else 0.0
