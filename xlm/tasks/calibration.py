"""Fitting a translator's decoding to its validation references.

A small model loops, copies its source, and ends too early. One setting is fitted against each.
"""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from xlm.config import GenerateOptions, flag
from xlm.metrics.translation import bleu_and_chrf, length_ratio
from xlm.tasks.pairs import Direction
from xlm.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

Pair = tuple[str, str]  # a source and its reference
Translate = Callable[[Sequence[str], GenerateOptions], list[str]]

COUNTED_PAIRS = 1000  # of a direction, for statistics that need no decoding and so are cheap
_DECODED_PAIRS = 256  # of all directions together, since they are decoded up to six times
_FEWEST_PAIRS = 16  # of a direction; settings fitted on fewer would be noise
_BATCH_SIZE = 64

_NGRAM_SIZES = range(3, 9)  # Real text often repeats shorter ones, and longer ones stop no loop.
_REPEATING_SHARE = 0.05  # of the references may repeat an n-gram of the size that is blocked
_OFF_TARGET_PENALTIES = (0.0, 1.0)  # It harms closely related languages, so both are tried.

# The length is fitted to the references' and not to a score, since chrF rewards padding. It stays
# a little short: the last tenth would be mostly padding.
_WANTED_LENGTH = 0.92
_LENGTH_TOLERANCE = 0.03
_BISECTIONS = 4
_RATIO_HEADROOM = 1.5  # The bisection reaches this far above the references' own ratio.
_LARGEST_RATIO = 100  # that --min-length-ratio takes


def calibrate(
    translate: Translate,
    tokenizer: Tokenizer,
    pairs_by_direction: Mapping[Direction, Sequence[Pair]],
) -> dict[str, Any]:
    """Return the settings by direction. A direction with too few pairs gets none."""
    decoded_pairs = max(_FEWEST_PAIRS, _DECODED_PAIRS // max(1, len(pairs_by_direction)))
    settings = {}
    for direction, pairs in pairs_by_direction.items():
        if len(pairs) >= _FEWEST_PAIRS:
            step = math.ceil(len(pairs) / decoded_pairs)
            trials = _Trials(translate, direction, pairs[::step])
            settings["-".join(direction)] = _fit(trials, tokenizer, pairs)
    return settings


class _Trials:
    """Translates the same few sources with one set of settings after another."""

    def __init__(self, translate: Translate, direction: Direction, pairs: Sequence[Pair]) -> None:
        self.direction = direction
        self._translate = translate
        self._sources = [source for source, _ in pairs]
        self._references = [reference for _, reference in pairs]

    def translations(self, settings: Mapping[str, Any]) -> list[str]:
        origin, target = self.direction
        options = {**settings, "lang": origin, "to": target, "batch_size": _BATCH_SIZE}
        return self._translate(self._sources, GenerateOptions.of(options))

    def chrf(self, translations: Sequence[str]) -> float:
        references = [[reference] for reference in self._references]
        return float(bleu_and_chrf(translations, references, ["chrf++"])["chrf++"])

    def length(self, translations: Sequence[str]) -> float:
        """Return their length, as a share of the references'."""
        return length_ratio(translations, self._references)


def _fit(trials: _Trials, tokenizer: Tokenizer, pairs: Sequence[Pair]) -> dict[str, Any]:
    reference_ids = [tokenizer.encode(reference) for _, reference in pairs]
    settings: dict[str, Any] = {"no_repeat_ngram": unrepeated_ngram(reference_ids)}

    by_penalty = {}
    for penalty in _OFF_TARGET_PENALTIES:
        by_penalty[penalty] = trials.translations(settings | {"off_target_penalty": penalty})
    best_penalty = max(by_penalty, key=lambda penalty: trials.chrf(by_penalty[penalty]))
    settings["off_target_penalty"] = best_penalty

    source_tokens = sum(len(tokenizer.encode(source)) for source, _ in pairs)
    reference_tokens = sum(len(ids) for ids in reference_ids)
    highest_ratio = min(_LARGEST_RATIO, _RATIO_HEADROOM * reference_tokens / max(1, source_tokens))
    free_length = trials.length(by_penalty[best_penalty])
    min_ratio, length = _fit_length(trials, settings, free_length, highest_ratio)
    settings["min_length_ratio"] = min_ratio

    flags = " ".join(f"{flag(name)} {value:g}" for name, value in settings.items())
    name = "-".join(trials.direction)
    log.info("Calibrated %s: %s, for a length ratio of %.2f", name, flags, length)
    return settings


def _fit_length(
    trials: _Trials, settings: Mapping[str, Any], free_length: float, highest_ratio: float
) -> tuple[float, float]:
    """Bisect for --min-length-ratio. Return the best one tried, and the length that it gives."""
    if free_length >= _WANTED_LENGTH - _LENGTH_TOLERANCE:
        return 0.0, free_length
    lengths = {0.0: free_length}
    low = 0.0
    high = highest_ratio
    for _ in range(_BISECTIONS):
        ratio = round((low + high) / 2, 2)
        lengths[ratio] = trials.length(trials.translations({**settings, "min_length_ratio": ratio}))
        if abs(lengths[ratio] - _WANTED_LENGTH) <= _LENGTH_TOLERANCE:
            break
        if lengths[ratio] < _WANTED_LENGTH:
            low = ratio
        else:
            high = ratio
    best_ratio = min(lengths, key=lambda ratio: abs(lengths[ratio] - _WANTED_LENGTH))
    return best_ratio, lengths[best_ratio]


def unrepeated_ngram(texts: Sequence[Sequence[int]]) -> int:
    """Return the shortest n-gram that real text seldom repeats, or 0 if it repeats them all."""
    for size in _NGRAM_SIZES:
        repeating_texts = [ids for ids in texts if _repeats_an_ngram(ids, size)]
        if len(repeating_texts) <= _REPEATING_SHARE * len(texts):
            return size
    return 0


def _repeats_an_ngram(ids: Sequence[int], size: int) -> bool:
    ngrams = [tuple(ids[start : start + size]) for start in range(len(ids) - size + 1)]
    return len(set(ngrams)) < len(ngrams)
