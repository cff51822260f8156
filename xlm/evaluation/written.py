"""Scores for what a model writes from records, against all their references. All are out of 100."""

import re
import statistics
import warnings
from collections.abc import Collection, Sequence

import torch

from xlm.config import GenerateOptions
from xlm.data.records import Case
from xlm.errors import XLMWarning
from xlm.evaluation import sparql
from xlm.evaluation.translations import overlap_scores
from xlm.extras import require
from xlm.tasks.network import Network
from xlm.tasks.prompted import PromptedLM

_ROUGES = ("rouge1", "rouge2", "rougeL")
_LIBRARIES = {
    "rouge": "rouge_score.rouge_scorer",
    "answer_f1": "torchmetrics.functional.text",
    "parses": "rdflib",
}
# Of Chinese and Japanese, which put no spaces between words, each character is a word.
_WORD = re.compile(
    r"[\u3040-\u30ff\u3400-\u9fff]|[^\s_!-/:-@\[-`{-~\u2000-\u206f\u3000-\u30ff\u3400-\u9fff\uff00-\uff0f\uff1a-\uff20]+"
)


def writer_of(network: Network) -> PromptedLM | None:
    return next((task for task in network.by_name.values() if isinstance(task, PromptedLM)), None)


def metric_of(score: str) -> str:
    """The metric that gives a score of this name."""
    return "rouge" if score in _ROUGES else score.removesuffix("_signature").removesuffix("_floor")


@torch.no_grad()
def written_scores(
    task: PromptedLM,
    data: str,
    cases: Sequence[Case],
    metrics: Collection[str],
    options: GenerateOptions,
) -> tuple[dict[str, float], dict[str, str]]:
    """Of the first target field: the scores, and their signatures."""
    for metric in _LIBRARIES.keys() & metrics:  # before the slow part
        require(_LIBRARIES[metric], f"the score `{metric}`", "scores")
    with warnings.catch_warnings(action="ignore", category=XLMWarning):
        outputs = task.answer(
            data, [(case.question, n << 32) for n, case in enumerate(cases)], options
        )
    written = [next(iter(output.details["fields"].values())) for (output,) in outputs]
    references = [[reference[0] for reference in case.references] for case in cases]
    scores, signatures = overlap_scores(written, references, data.rpartition("_")[2], metrics)
    scores |= {name: 100 * share for name, share in _shares(written, references, metrics).items()}
    entities = [case.question.record.get("entities") for case in cases]
    if "token_f1" in metrics and all(isinstance(some, list) for some in entities):
        floor = sparql.token_f1([sparql.skeleton(some or ()) for some in entities], references)
        scores["token_f1_floor"] = 100 * floor
    prefix = f"prompted/{data}/"
    return {prefix + n: s for n, s in scores.items()}, {
        prefix + n: s for n, s in signatures.items()
    }


def _shares(
    written: list[str], references: list[list[str]], metrics: Collection[str]
) -> dict[str, float]:
    pairs, shares = list(zip(written, references, strict=True)), dict[str, float]()
    if "rouge" in metrics:
        scorer = require(_LIBRARIES["rouge"], "").RougeScorer(_ROUGES, tokenizer=_Words())
        best = [scorer.score_multi(golds, text) for text, golds in pairs]
        shares |= {n: statistics.fmean(each[n].fmeasure for each in best) for n in _ROUGES}
    if "answer_f1" in metrics:
        found = require(_LIBRARIES["answer_f1"], "").squad(
            [{"id": str(n), "prediction_text": text} for n, text in enumerate(written)],
            [{"id": str(n), "answers": {"text": golds}} for n, golds in enumerate(references)],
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


class _Words:
    """rouge-score's own tokenizer drops every letter but a to z. On those, this one agrees."""

    def tokenize(self, text: str) -> list[str]:
        return _WORD.findall(text.lower())
