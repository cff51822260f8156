"""Quality estimation: a sentence's confidence is the chrF that it is expected to have, from 0 to 1.

It is a linear function of a few features, fitted on the validation pairs by ridge regression.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from xlm.decoding.search import Hypothesis
from xlm.lexicon.counts import LEFT_OUT
from xlm.lexicon.lexicon import Lexicon
from xlm.lexicon.words import Word, folded
from xlm.segments.segment import Segment

Features = dict[str, float]  # Checkpoints store weights under these names.

_RIDGE = 60.0  # as many pairs speak for a weight of 0
_DOUBTFUL_SHARE = 0.2  # of the validation pairs are marked as doubtful
_UNFITTED_DOUBTFUL = 0.25
_LOWEST_LOG_PROBABILITY = -10.0  # a token; a blocked n-gram would else outweigh everything
_STEM = 5  # letters


def features_of(segment: Segment, hypothesis: Hypothesis) -> Features:
    knowledge = segment.knowledge
    source = segment.words
    length = len(hypothesis.ids) + 1
    text = knowledge.tokenizer.decode(hypothesis.ids)
    output = knowledge.split(text)
    keys = {word.key for word in source}
    log_probability = max(hypothesis.log_probability / length, _LOWEST_LOG_PROBABILITY)
    features = {
        "log_probability": log_probability,
        "probability": min(1.0, math.exp(log_probability)),
        "length": math.log(len(segment.ids) + 1),
        "token_length": len(text) / length,  # A rare or an invented word is in small pieces.
        "copied": _mean(output, [word.key in keys for word in output]),
        "verbatim": segment.verbatim_share(),
    }
    if knowledge.lexicon:
        features |= _lexicon_features(source, output, knowledge.lexicon)
    return features


def _lexicon_features(source: Sequence[Word], output: Sequence[Word], lexicon: Lexicon) -> Features:
    stems = {folded(word.text)[:_STEM] for word in output}
    offered: dict[str, float] = {}
    known = []
    sureness = []
    followed = []
    for word in source:
        count = lexicon.counts.occurrences.get(word.key, 0)
        known.append(count / (count + 1))
        translations = lexicon.translations_alone(word)
        sureness.append(known[-1] * max(translations.values(), default=0))
        written = 0.0
        for text, probability in translations.items():
            stem = folded(text.strip().rpartition(" ")[2])[:_STEM]
            if text != LEFT_OUT and stem in stems:
                written += probability
                offered[stem] = offered.get(stem, 0) + probability * known[-1]
        followed.append(written)
    support = [min(1, offered.get(folded(word.text)[:_STEM], 0)) for word in output]
    return {
        "known": _mean(source, known),
        "sureness": _mean(source, sureness),
        "followed": _mean(source, followed),
        "supported": _mean(output, support),
    }


def _mean(words: Sequence[Word], values: Sequence[float]) -> float:
    """Weigh each word's value by its length, as chrF does."""
    total = sum(len(word.text) * value for word, value in zip(words, values, strict=True))
    return total / max(1, sum(len(word.text) for word in words))


def mean_features(segments: Sequence[Segment], hypotheses: Sequence[Hypothesis]) -> Features:
    """Return those of a whole text, in which each segment counts by its length."""
    length = sum(len(segment.ids) for segment in segments)
    means: Features = {}
    for segment, hypothesis in zip(segments, hypotheses, strict=True):
        for name, value in features_of(segment, hypothesis).items():
            means[name] = means.get(name, 0) + value * len(segment.ids) / length
    return means


def fit_confidence(rows: Sequence[Features], chrfs: Sequence[float]) -> dict[str, Any]:
    """Return what a calibration stores, from translations' features and their chrF, from 0 to 1."""
    names = list(rows[0])
    values = np.array([[row[name] for name in names] for row in rows])
    means = values.mean(0)
    spreads = values.std(0) + 1e-6
    scaled = (values - means) / spreads
    gram = scaled.T @ scaled + _RIDGE * np.eye(len(names))
    weights = np.linalg.solve(gram, scaled.T @ (np.array(chrfs) - np.mean(chrfs))) / spreads
    weights[values.std(0) < 1e-3] = 0  # Such a feature tells nothing here, and may vary elsewhere.
    intercept = np.mean(chrfs) - means @ weights
    return {
        "weights": dict(zip(names, weights.tolist(), strict=True)),
        "intercept": float(intercept),
        "doubtful": float(np.quantile(intercept + values @ weights, _DOUBTFUL_SHARE)),
    }


def confidence_of(features: Features, fitted: Mapping[str, Any] | None) -> float:
    """Without a fit, it is the mean probability of a token."""
    if fitted is None:
        return features["probability"]
    total = sum(weight * features.get(name, 0) for name, weight in fitted["weights"].items())
    return float(min(1.0, max(0.0, fitted["intercept"] + total)))


def is_doubtful(confidence: float, fitted: Mapping[str, Any] | None) -> bool:
    return bool(confidence < (fitted["doubtful"] if fitted else _UNFITTED_DOUBTFUL))
