"""Scoring tags: accuracy over words and, as seqeval does, micro-averaged scores over spans.

Sentences are first turned into counts, which can be added up over batches and processes.
"""

import re
from collections import Counter
from collections.abc import Sequence

from xlm.metrics.base import ACCURACY, Metric
from xlm.tag.spans import Span

_NEEDS = "a tagger, and tags such as B-PER and I-PER"
F1 = Metric("f1", scale=1, by_type=True, needs=_NEEDS)
PRECISION = Metric("precision", scale=1, needs=_NEEDS)
RECALL = Metric("recall", scale=1, needs=_NEEDS)


def count_words(predicted: Sequence[str], gold: Sequence[str]) -> Counter[str]:
    correct = 0
    for predicted_tag, gold_tag in zip(predicted, gold, strict=True):
        if predicted_tag == gold_tag:
            correct += 1
    return Counter(words=len(gold), correct=correct)


def count_labels(gold: Sequence[str]) -> Counter[str]:
    """Count the words of each plain label, as in "label NOUN"."""
    return Counter(f"label {tag}" for tag in gold)


def count_spans(predicted: Sequence[Span], gold: Sequence[Span]) -> Counter[str]:
    """Count spans in all, as in "gold", and by their type, as in "gold PER"."""
    predicted_spans = set(predicted)
    gold_spans = set(gold)
    spans_by_group = {
        "predicted": predicted_spans,
        "gold": gold_spans,
        "matched": predicted_spans & gold_spans,
    }
    counts: Counter[str] = Counter()
    for group, spans in spans_by_group.items():
        for span in spans:
            counts[group] += 1
            if span.type:  # the tags B and I have none
                counts[f"{group} {span.type}"] += 1
    return counts


def word_scores(counts: Counter[str]) -> dict[str, float]:
    return {ACCURACY.name: counts["correct"] / counts["words"]}


def label_scores(counts: Counter[str]) -> dict[str, float]:
    """Return the accuracy of giving every word the commonest label."""
    label_counts = [count for name, count in counts.items() if name.startswith("label ")]
    return {f"{ACCURACY.name}_floor": max(label_counts) / counts["words"]}


def span_scores(counts: Counter[str]) -> dict[str, float]:
    scores = {
        F1.name: _f1(counts["matched"], counts["predicted"], counts["gold"]),
        PRECISION.name: counts["matched"] / max(1, counts["predicted"]),
        RECALL.name: counts["matched"] / max(1, counts["gold"]),
    }
    span_types = {name.partition(" ")[2] for name in counts if " " in name}
    for span_type in sorted(span_types):
        # In a score's full name, / and @ are separators.
        name = f"{F1.name}_{re.sub('[/@]', '_', span_type)}"
        scores[name] = _f1(
            matched=counts[f"matched {span_type}"],
            predicted=counts[f"predicted {span_type}"],
            gold=counts[f"gold {span_type}"],
        )
    return scores


def _f1(matched: int, predicted: int, gold: int) -> float:
    return 2 * matched / max(1, predicted + gold)
