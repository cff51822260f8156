"""Fitting a translator's decoding to its validation references.

A small model ends too early, loops, and copies its source. The length is fitted to the references'
and not to a score, since chrF rewards padding. It stays a little short: the last tenth would be
mostly padding.
"""

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from xlm.config import GenerateOptions, flag
from xlm.data.dataset import Corpus
from xlm.metrics.translation import bleu_and_chrf, length_ratio

if TYPE_CHECKING:
    from xlm.tasks.translation import Direction, TranslationLM

log = logging.getLogger(__name__)

_ROWS, _FEWEST_ROWS, _COUNTED_ROWS = 256, 16, 1000  # decoded in all; in a direction; only counted
_NGRAMS = range(3, 9)
_REPEATING_SHARE = 0.05  # of the references may repeat the n-gram that is blocked
_OFF_TARGET_PENALTIES = (0.0, 1.0)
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

    def written(**trial: float) -> list[str]:
        about = {"lang": direction[0], "to": direction[1], "batch_size": 64}
        return task.translations(sources, GenerateOptions.of(settings | about | trial))

    def score(texts: Sequence[str]) -> float:
        return float(bleu_and_chrf(texts, [[text] for text in references], ["chrf++"])["chrf++"])

    tried = {penalty: written(off_target_penalty=penalty) for penalty in _OFF_TARGET_PENALTIES}
    penalty = settings["off_target_penalty"] = max(tried, key=lambda each: score(tried[each]))
    ratios, low = {0.0: length_ratio(tried[penalty], references)}, 0.0
    high = min(100, 1.5 * sum(map(len, reference_ids)) / max(1, sum(map(len, source_ids))))
    for _ in range(_BISECTIONS * (ratios[0] < _LENGTH - _TOLERANCE)):
        least = round((low + high) / 2, 2)
        ratio = ratios[least] = length_ratio(written(min_length_ratio=least), references)
        if abs(ratio - _LENGTH) <= _TOLERANCE:
            break
        low, high = (least, high) if ratio < _LENGTH else (low, least)
    least = min(ratios, key=lambda each: abs(ratios[each] - _LENGTH))
    settings["min_length_ratio"] = least
    shown = " ".join(f"{flag(name)} {value:g}" for name, value in settings.items())
    log.info("Calibrated %s-%s: %s, for a length ratio of %.2f", *direction, shown, ratios[least])
    return settings


def unrepeated_ngram(texts: Sequence[Sequence[int]]) -> int:
    """Return the shortest n-gram that real text seldom repeats, or 0 if it repeats them all."""

    def repeats(ids: Sequence[int], size: int) -> bool:
        grams = [tuple(ids[start : start + size]) for start in range(len(ids) - size + 1)]
        return len({*grams}) < len(grams)

    most = _REPEATING_SHARE * len(texts)
    return next((n for n in _NGRAMS if sum(repeats(ids, n) for ids in texts) <= most), 0)
