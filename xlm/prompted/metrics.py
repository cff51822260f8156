"""Metrics for text generated from records, against all references. All are out of 100."""

import statistics
from collections.abc import Collection, Sequence
from functools import partial
from typing import TYPE_CHECKING

import regex

from xlm.errors import require
from xlm.metrics.base import BLEU, CHRF, Metric
from xlm.metrics.translation import bleu_and_chrf, spaced, without_subwords
from xlm.prompted import sparql

if TYPE_CHECKING:
    from xlm.prompted.records import Case

_ROUGES = ("rouge1", "rouge2", "rougeL")
_points = partial(Metric, scale=100, slow=True, needs="a model with a template, and records")
RECORD_METRICS = (
    BLEU,
    CHRF,
    _points("rouge", variants=_ROUGES),
    *map(_points, ("answer_f1", "exact_match", "parses", "token_f1")),
)
_LIBRARIES = {
    "rouge": "rouge_score.rouge_scorer",
    "answer_f1": "torchmetrics.functional.text",
    "parses": "rdflib",
}
_PUNCTUATION = regex.compile(r"[\p{P}\u2000-\u206f$+<=>^`|~]")
# SQuAD's script removes only ASCII's. That of other scripts goes too, as in MLQA's.
_OTHER_PUNCTUATION = regex.compile(r"(?![\x00-\xff\u2000-\u206f])\p{P}")


def require_libraries(metrics: Collection[str]) -> None:
    for metric in _LIBRARIES.keys() & metrics:
        require(_LIBRARIES[metric], f"the score `{metric}`", "scores")


def record_scores(
    written: list[str], cases: Sequence["Case"], metrics: Collection[str]
) -> dict[str, float | str]:
    given = [[reference[0] for reference in case.references] for case in cases]
    written, references = without_subwords(written, given)
    scores = bleu_and_chrf(written, references, metrics)
    scores |= {name: 100 * share for name, share in _shares(written, references, metrics).items()}
    entities = [case.question.record.get("entities") for case in cases]
    if "token_f1" in metrics and all(isinstance(some, list) for some in entities):
        floor = sparql.token_f1([sparql.skeleton(some or ()) for some in entities], references)
        scores["token_f1_floor"] = 100 * floor
    return scores


def _shares(
    written: list[str], references: Sequence[Sequence[str]], metrics: Collection[str]
) -> dict[str, float]:
    pairs, shares = list(zip(written, references, strict=True)), dict[str, float]()
    if "rouge" in metrics:
        scorer = require(_LIBRARIES["rouge"], "").RougeScorer(_ROUGES, tokenizer=_Words())
        best = [scorer.score_multi(golds, text) for text, golds in pairs]
        shares |= {n: statistics.fmean(each[n].fmeasure for each in best) for n in _ROUGES}
    if "answer_f1" in metrics:
        found = require(_LIBRARIES["answer_f1"], "").squad(
            [{"id": str(n), "prediction_text": _answer(text)} for n, text in enumerate(written)],
            [
                {"id": str(n), "answers": {"text": [*map(_answer, golds)]}}
                for n, golds in enumerate(references)
            ],
        )
        shares["answer_f1"] = float(found["f1"]) / 100
    if "exact_match" in metrics:
        matches = (sparql.canonical(text) in map(sparql.canonical, golds) for text, golds in pairs)
        shares["exact_match"] = statistics.fmean(matches)
    if "parses" in metrics:
        shares["parses"] = statistics.fmean(map(sparql.parses, written))
    if "token_f1" in metrics:
        shares["token_f1"] = sparql.token_f1(written, references)
    return shares


def _answer(text: str) -> str:
    return spaced(_OTHER_PUNCTUATION.sub(" ", text))


class _Words:
    """A ROUGE tokenizer for any script. It matches rouge-score's on a to z, all that one keeps."""

    def tokenize(self, text: str) -> list[str]:
        return spaced(_PUNCTUATION.sub(" ", text.lower())).split()
