"""Telling from its scores that a classifier, a tagger or TLM has not learnt."""

from collections.abc import Mapping
from typing import Any

from xlm.metrics.base import ACCURACY, ACCURACY_FLOOR, GAIN

# Guessing has a macro-F1 of 0.5 at most. A model that is clearly above that finds rare labels,
# which can cost it more accuracy than it gains.
_LEARNT_MACRO_F1 = 0.6
_LEAST_GAIN = 0.05  # in nats; a model that was never trained on pairs has up to 0.04

_ADVICE = (
    "Check that the labels belong to the texts; then train for longer, with a lower --lr, on more "
    "rows, or from a pretrained model (--init)."
)


def failures_to_learn(scores: Mapping[str, Any]) -> list[str]:
    """Return a message for each objective and language in which a constant answer is as good."""
    messages = []
    for name in scores:
        subject, _, metric = name.rpartition("/")
        sign = None
        if metric == ACCURACY_FLOOR:
            sign = _no_better_than_majority(scores, subject)
        elif metric == "recall" and scores[name] == 0:
            is_faultless = scores.get(f"{subject}/{ACCURACY.name}", 1) == 1  # there are no spans
            sign = None if is_faultless else "it finds none of the spans"
        elif metric == GAIN.name and _is_idle_tlm(scores, subject):
            messages.append(
                f"The model hardly reads the other side of a pair: its gain in "
                f"{subject.removeprefix('valid/')} is {scores[name]:.2f}. Train for longer, or "
                "leave out --translate-share 0, since translating aligns languages far sooner."
            )
        if sign:
            where = subject.removeprefix("valid/")
            messages.append(f"The model has not learnt {where}: {sign}. {_ADVICE}")
    return messages


def _is_idle_tlm(scores: Mapping[str, Any], subject: str) -> bool:
    """Whether TLM is all that it has learnt from pairs, and has taught it nothing."""
    translates = any("translation/" in name for name in scores)
    gain = scores[f"{subject}/{GAIN.name}"]
    return f"{subject}/loss" in scores and not translates and bool(gain < _LEAST_GAIN)


def _no_better_than_majority(scores: Mapping[str, Any], subject: str) -> str | None:
    accuracy = scores[f"{subject}/{ACCURACY.name}"]
    floor = scores[f"{subject}/{ACCURACY_FLOOR}"]
    if floor == 1:  # data with a single label cannot tell
        return None
    if accuracy > floor or scores.get(f"{subject}/macro_f1", 0) >= _LEARNT_MACRO_F1:
        return None
    return (
        f"its accuracy is {accuracy:.1%}, and always giving the commonest label "
        f"would score {floor:.1%}"
    )
