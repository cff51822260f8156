"""Metrics for text generated from records, against all references. All are out of 100."""

import statistics
from collections.abc import Callable, Collection, Sequence
from types import ModuleType

import regex

from xlm.errors import require
from xlm.metrics.base import BLEU, CHRF, Metric
from xlm.metrics.translation import bleu_and_chrf, spaced, without_subwords
from xlm.prompted import sparql

_ROUGE_VARIANTS = ("rouge1", "rouge2", "rougeL")
_NEEDS = "a model with a template, and records"
RECORD_METRICS = (
    BLEU,
    CHRF,
    Metric("rouge", scale=100, slow=True, needs=_NEEDS, variants=_ROUGE_VARIANTS),
    Metric("answer_f1", scale=100, slow=True, needs=_NEEDS),
    Metric("exact_match", scale=100, slow=True, needs=_NEEDS),
    Metric("parses", scale=100, slow=True, needs=_NEEDS),
    Metric("token_f1", scale=100, slow=True, needs=_NEEDS),
)
METRIC_NAMES = [metric.name for metric in RECORD_METRICS]

# The optional dependencies, by the metric that needs each.
_LIBRARIES = {
    "rouge": "rouge_score.rouge_scorer",
    "answer_f1": "torchmetrics.functional.text",
    "parses": "rdflib",
}
# Unicode's punctuation, and the symbols of ASCII, which rouge-score also drops.
_PUNCTUATION = regex.compile(r"[\p{P}\u2000-\u206f$+<=>^`|~]")
# SQuAD's script removes only ASCII's punctuation. That of other scripts goes too, as in MLQA's.
_NON_LATIN_PUNCTUATION = regex.compile(r"(?![\x00-\xff\u2000-\u206f])\p{P}")

_References = Sequence[Sequence[str]]  # several for each hypothesis


def require_libraries(metrics: Collection[str]) -> None:
    for metric in metrics:
        if metric in _LIBRARIES:
            _library(metric)


def _library(metric: str) -> ModuleType:
    return require(_LIBRARIES[metric], f"the score `{metric}`", "scores")


def record_scores(
    hypotheses: list[str],
    references: _References,
    metrics: Collection[str],
    entities: Sequence[Sequence[str]] | None = None,
) -> dict[str, float | str]:
    """Score `hypotheses`. With each record's gold `entities`, token F1 also gets its floor."""
    hypotheses, references = without_subwords(hypotheses, references)
    scores = bleu_and_chrf(hypotheses, references, metrics)
    if "rouge" in metrics:
        scores.update(_rouge(hypotheses, references))
    if "answer_f1" in metrics:
        scores["answer_f1"] = _answer_f1(hypotheses, references)
    if "exact_match" in metrics:
        scores["exact_match"] = _mean_of_best(_is_same_query, hypotheses, references)
    if "parses" in metrics:
        scores["parses"] = 100 * statistics.fmean(map(sparql.parses, hypotheses))
    if "token_f1" in metrics:
        scores["token_f1"] = _mean_of_best(sparql.token_f1, hypotheses, references)
        if entities is not None:
            baselines = list(map(sparql.baseline_query, entities))
            scores["token_f1_floor"] = _mean_of_best(sparql.token_f1, baselines, references)
    return scores


def _mean_of_best(
    score: Callable[[str, str], float], hypotheses: Sequence[str], references: _References
) -> float:
    """Score each hypothesis against the reference that suits it best, and average in percent."""
    best_scores = []
    for hypothesis, alternatives in zip(hypotheses, references, strict=True):
        best_scores.append(max(score(hypothesis, reference) for reference in alternatives))
    return 100 * statistics.fmean(best_scores)


def _is_same_query(query: str, reference: str) -> bool:
    return sparql.canonical(query) == sparql.canonical(reference)


class _RougeTokenizer:
    """Words in any script. rouge-score's own tokenizer keeps only a to z, where the two agree."""

    def tokenize(self, text: str) -> list[str]:
        return spaced(_PUNCTUATION.sub(" ", text.lower())).split()


def _rouge(hypotheses: Sequence[str], references: _References) -> dict[str, float]:
    scorer = _library("rouge").RougeScorer(_ROUGE_VARIANTS, tokenizer=_RougeTokenizer())
    best_scores = []
    for hypothesis, alternatives in zip(hypotheses, references, strict=True):
        best_scores.append(scorer.score_multi(alternatives, hypothesis))
    means = {}
    for variant in _ROUGE_VARIANTS:
        means[variant] = 100 * statistics.fmean(score[variant].fmeasure for score in best_scores)
    return means


def _answer_f1(hypotheses: Sequence[str], references: _References) -> float:
    predictions = []
    targets = []
    for number, (hypothesis, alternatives) in enumerate(zip(hypotheses, references, strict=True)):
        answers = list(map(_answer_words, alternatives))
        predictions.append({"id": str(number), "prediction_text": _answer_words(hypothesis)})
        targets.append({"id": str(number), "answers": {"text": answers}})
    return float(_library("answer_f1").squad(predictions, targets)["f1"])


def _answer_words(text: str) -> str:
    return spaced(_NON_LATIN_PUNCTUATION.sub(" ", text))
