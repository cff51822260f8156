"""Fitting a translator's decoding to its validation references.

A small model ends too early and loops. The length is fitted to the references' and not to a
score, since chrF rewards padding. It stays a little short: the last tenth would be mostly padding.
"""

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from xlm.config import GenerateOptions
from xlm.data.dataset import Corpus
from xlm.evaluation.bleu import length_ratio

if TYPE_CHECKING:
    from xlm.tasks.translation import Direction, TranslationLM

log = logging.getLogger(__name__)

_ROWS, _FEWEST_ROWS, _COUNTED_ROWS = 256, 16, 1000  # decoded in all; in a direction; only counted
_NGRAMS = range(3, 9)
_REPEATING_SHARE = 0.05  # of the references may repeat the n-gram that is blocked
_LENGTH, _TOLERANCE, _BISECTIONS = 0.92, 0.03, 4


def calibrate(task: "TranslationLM", corpus: Corpus) -> dict[str, Any]:
    """Return the settings by direction. With under 16 pairs, a direction gets none."""
    found, rows = {}, max(_FEWEST_ROWS, _ROWS // max(1, len(task.directions)))
    for direction in task.directions:
        if len(pairs := task.pairs_to_score(corpus, direction, _COUNTED_ROWS)) >= _FEWEST_ROWS:
            found["-".join(direction)] = _fit(task, direction, pairs, rows)
    return found


def _fit(
    task: "TranslationLM", direction: "Direction", pairs: Sequence[tuple[str, str]], rows: int
) -> dict[str, Any]:
    source_ids, reference_ids = ([task.tokenizer.encode(p[n]) for p in pairs] for n in (0, 1))
    sources, references = zip(*pairs[:: -(-len(pairs) // rows)], strict=True)
    settings: dict[str, Any] = {"no_repeat_ngram": unrepeated_ngram(reference_ids)}

    def ratio_at(least: float) -> float:
        about = {"lang": direction[0], "to": direction[1], "min_length_ratio": least}
        options = GenerateOptions.of(settings | about | {"batch_size": 64})
        return length_ratio(task.translations(sources, options), references)

    ratios, low = {0.0: ratio_at(0)}, 0.0
    high = min(100, 1.5 * sum(map(len, reference_ids)) / max(1, sum(map(len, source_ids))))
    for _ in range(_BISECTIONS * (ratios[0] < _LENGTH - _TOLERANCE)):
        least = round((low + high) / 2, 2)
        ratio = ratios[least] = ratio_at(least)
        if abs(ratio - _LENGTH) <= _TOLERANCE:
            break
        low, high = (least, high) if ratio < _LENGTH else (low, least)
    least = min(ratios, key=lambda each: abs(ratios[each] - _LENGTH))
    log.info(
        "Calibrated %s-%s: --no-repeat-ngram %d --min-length-ratio %g, for a length ratio of %.2f",
        *direction, settings["no_repeat_ngram"], least, ratios[least],
    )  # fmt: skip
    return settings | {"min_length_ratio": least}


def unrepeated_ngram(texts: Sequence[Sequence[int]]) -> int:
    """Return the shortest n-gram that real text seldom repeats, or 0 if it repeats them all."""

    def repeats(ids: Sequence[int], size: int) -> bool:
        grams = [tuple(ids[start : start + size]) for start in range(len(ids) - size + 1)]
        return len({*grams}) < len(grams)

    most = _REPEATING_SHARE * len(texts)
    return next((n for n in _NGRAMS if sum(repeats(ids, n) for ids in texts) <= most), 0)
