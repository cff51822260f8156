"""Scores of one label for each row."""

from collections.abc import Mapping

import torch
from torch import Tensor


def label_counts(predicted: Tensor, gold: Tensor, labels: int) -> dict[str, Tensor]:
    """Return counts [labels], which add up over batches."""
    return {
        "gold": gold.bincount(minlength=labels),
        "predicted": predicted.bincount(minlength=labels),
        "matched": gold[gold == predicted].bincount(minlength=labels),
    }


def accuracy_and_f1(counts: Mapping[str, Tensor]) -> tuple[float, float]:
    """The F1 is the mean over the labels that are among the targets or the predictions."""
    matched = counts["matched"].to(torch.float64)
    occurrences = counts["gold"] + counts["predicted"]
    occurs = occurrences > 0
    f1 = 2 * matched[occurs] / occurrences[occurs]
    return float(matched.sum()) / int(counts["gold"].sum()), float(f1.mean())
