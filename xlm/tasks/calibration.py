"""Fitting a translator's decoding to its validation references.

A small model loops, copies its source, and ends too early. One setting is fitted against each. With
a lexicon, its weight and the coverage penalty are fitted first, and leave the others little to do.
The references also show which kinds of numbers are rewritten, and how far to trust a translation.
"""

import dataclasses
import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any

from xlm.config import GenerateOptions, flag
from xlm.metrics.translation import bleu_and_chrf, length_ratio, sentence_chrfs
from xlm.segments.confidence import fit_confidence, mean_features
from xlm.segments.verbatim import rewritten_kinds
from xlm.tasks.batch import Request
from xlm.tasks.pairs import Direction
from xlm.tasks.translator import CONFIDENCE, REWRITTEN, Translated, Translator
from xlm.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

Pair = tuple[str, str]  # a source and its reference

COUNTED_PAIRS = 1000  # of a direction, for statistics that need no decoding and so are cheap
_FEWEST_PAIRS = 16  # of a direction; settings fitted on fewer would be noise
_BATCH_SIZE = 64

_NGRAM_SIZES = range(3, 9)  # Real text often repeats shorter ones, and longer ones stop no loop.
_REPEATING_SHARE = 0.05  # of the references may repeat an n-gram of the size that is blocked
_OFF_TARGET_PENALTIES = (0.0, 1.0)  # It harms closely related languages, so both are tried.

_LEXICON_WEIGHTS = (0.02, 0.05, 0.1, 0.2, 0.35, 0.5, 0.7, 0.9)
_COVERAGE_PENALTIES = (0.25, 0.5, 1.0, 2.0, 3.0, 4.5, 6.0)
_FIRST_TRIED = (4, 3)  # places in those two
# chrF rewards padding. So BLEU counts too, and each 1% of length beyond this costs half a point.
_LEAST_BLEU_WEIGHT = 0.5
_PAIRS_FOR_WHOLE_BLEU = 400  # On fewer, BLEU is too noisy to count as much as chrF.
_LONGEST_LENGTH = 1.05
_PADDING_COST = 50
# The network alone must win by this much, as it does far worse on text unlike its training pairs.
_NETWORK_MARGIN = 0.3

# The length is fitted to the references' and not to a score, since chrF rewards padding. It stays
# a little short: the last tenth would be mostly padding.
_WANTED_LENGTH = 0.92
_LENGTH_TOLERANCE = 0.03
_BISECTIONS = 4
_RATIO_HEADROOM = 1.5  # The bisection reaches this far above the references' own ratio.
_LARGEST_RATIO = 100  # that --min-length-ratio takes


def calibrate(
    translator: Translator, pairs_by_direction: Mapping[Direction, Sequence[Pair]]
) -> dict[str, Any]:
    """Return the calibration by direction. A direction with too few pairs gets none."""
    # Each is decoded about ten times, so the directions share a number of them.
    shared_pairs = 2 * translator.layout.options.decoded_rows
    decoded_pairs = max(_FEWEST_PAIRS, shared_pairs // max(1, len(pairs_by_direction)))
    calibration: dict[str, Any] = {}
    # It sees each direction's calibration as that grows.
    translator = dataclasses.replace(translator, calibration=calibration)
    for direction, pairs in pairs_by_direction.items():
        if len(pairs) < _FEWEST_PAIRS:
            continue
        name = "-".join(direction)
        calibration[name] = {REWRITTEN: rewritten_kinds(pairs)}
        step = math.ceil(len(pairs) / decoded_pairs)
        trials = _Trials(translator, direction, pairs[::step])
        tokenizer = translator.layout.tokenizer
        settings = _fit(trials, tokenizer, pairs, has_lexicon=name in translator.lexicons)
        calibration[name] |= settings | {CONFIDENCE: trials.confidence(settings)}
    return calibration


class _Trials:
    """Translates the same few sources with one set of settings after another."""

    def __init__(self, translator: Translator, direction: Direction, pairs: Sequence[Pair]) -> None:
        self.direction = direction
        self._translator = translator
        self._requests = [Request(source, seed=0) for source, _ in pairs]
        self._references = [reference for _, reference in pairs]
        self._results: dict[GenerateOptions, tuple[list[Translated], list[str]]] = {}
        self._scores: dict[tuple[str, ...], float] = {}

    def _result(self, settings: Mapping[str, Any]) -> tuple[list[Translated], list[str]]:
        # A least length of 0 is none, and needs no trial of its own.
        least = {"min_length_ratio": settings.get("min_length_ratio") or None}
        options = GenerateOptions.of({**settings, **least, "batch_size": _BATCH_SIZE})
        if options not in self._results:
            results = self._translator.translated(self._requests, self.direction, options)
            texts = [result.passage.joined(result.sentences(0, options))[0] for result in results]
            self._results[options] = (results, texts)
        return self._results[options]

    def _translated(self, settings: Mapping[str, Any]) -> list[str]:
        return self._result(settings)[1]

    def confidence(self, settings: Mapping[str, Any]) -> dict[str, Any] | None:
        """Fit the confidence to the chrF of each translation that the network had a part in."""
        results, texts = self._result(settings)
        rows = []
        chrfs = []
        for result, chrf in zip(results, sentence_chrfs(texts, self._references), strict=True):
            segments = [segment for segment in result.passage.segments if segment.has_words]
            hypotheses = [samples[0] for samples in result.hypotheses if samples]
            if segments:
                rows.append(mean_features(segments, hypotheses))
                chrfs.append(chrf / 100)
        return fit_confidence(rows, chrfs) if len(rows) >= _FEWEST_PAIRS else None

    def score(self, settings: Mapping[str, Any]) -> float:
        translations = tuple(self._translated(settings))
        if translations not in self._scores:
            scores = bleu_and_chrf(translations, [[text] for text in self._references])
            padding = max(0, self.length(settings) - _LONGEST_LENGTH)
            self._scores[translations] = (
                float(scores["chrf"])
                + bleu_weight(len(translations)) * float(scores["bleu"])
                - _PADDING_COST * padding
            )
        return self._scores[translations]

    def length(self, settings: Mapping[str, Any]) -> float:
        """Return the translations' length, as a share of the references'."""
        return length_ratio(self._translated(settings), self._references)


def bleu_weight(pairs: int) -> float:
    return min(1.0, max(_LEAST_BLEU_WEIGHT, pairs / _PAIRS_FOR_WHOLE_BLEU))


def _fit(
    trials: _Trials, tokenizer: Tokenizer, pairs: Sequence[Pair], has_lexicon: bool
) -> dict[str, Any]:
    reference_ids = [tokenizer.encode(reference) for _, reference in pairs]
    settings: dict[str, Any] = {"no_repeat_ngram": unrepeated_ngram(reference_ids)}
    fit = _fit_lexicon if has_lexicon else _fit_off_target
    settings = fit(trials, settings)

    source_tokens = sum(len(tokenizer.encode(source)) for source, _ in pairs)
    reference_tokens = sum(len(ids) for ids in reference_ids)
    highest_ratio = min(_LARGEST_RATIO, _RATIO_HEADROOM * reference_tokens / max(1, source_tokens))
    min_ratio, length = _fit_length(trials, settings, highest_ratio)
    settings["min_length_ratio"] = min_ratio

    flags = " ".join(f"{flag(name)} {value:g}" for name, value in settings.items())
    name = "-".join(trials.direction)
    log.info("Calibrated %s: %s, for a length ratio of %.2f", name, flags, length)
    return settings


def _fit_off_target(trials: _Trials, settings: dict[str, Any]) -> dict[str, Any]:
    candidates = [settings | {"off_target_penalty": penalty} for penalty in _OFF_TARGET_PENALTIES]
    return max(candidates, key=trials.score)


def _fit_lexicon(trials: _Trials, settings: dict[str, Any]) -> dict[str, Any]:
    """Climb the grid of weights and coverage penalties, one step along one of them at a time."""

    def settings_at(place: tuple[int, int]) -> dict[str, Any]:
        return settings | {
            "lexicon_weight": _LEXICON_WEIGHTS[place[0]],
            "coverage_penalty": _COVERAGE_PENALTIES[place[1]],
            "off_target_penalty": _OFF_TARGET_PENALTIES[-1],
        }

    place = _FIRST_TRIED
    while True:
        start = place
        for weight_step, penalty_step in ((-1, 0), (1, 0), (0, 1), (0, -1)):
            weight = min(max(place[0] + weight_step, 0), len(_LEXICON_WEIGHTS) - 1)
            penalty = min(max(place[1] + penalty_step, 0), len(_COVERAGE_PENALTIES) - 1)
            if trials.score(settings_at((weight, penalty))) > trials.score(settings_at(place)):
                place = (weight, penalty)
        if place == start:
            break

    mixed = _fit_off_target(trials, settings_at(place))
    alone = settings | {"lexicon_weight": 0.0, "off_target_penalty": mixed["off_target_penalty"]}
    if trials.score(alone) > trials.score(mixed) + _NETWORK_MARGIN:
        return alone
    return mixed


def _fit_length(
    trials: _Trials, settings: Mapping[str, Any], highest_ratio: float
) -> tuple[float, float]:
    """Bisect for --min-length-ratio. Return the best one tried, and the length that it gives."""
    free_length = trials.length(settings)
    if free_length >= _WANTED_LENGTH - _LENGTH_TOLERANCE:
        return 0.0, free_length
    lengths = {0.0: free_length}
    low = 0.0
    high = highest_ratio
    for _ in range(_BISECTIONS):
        ratio = round((low + high) / 2, 2)
        lengths[ratio] = trials.length({**settings, "min_length_ratio": ratio})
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
