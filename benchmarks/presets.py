"""The settings under which the figures for `tiny`, `small` and `base` were measured.

A size preset leaves the regularization and the methods to be fitted to the data and the budget.
These benchmarks compare runs with different budgets, or with peers that have no such methods, so
they fix them all.
"""

from typing import Any

from xlm.config.train import AUTO

_FOR_EVERY_SIZE = {
    "dropout": 0.1,
    "weight_decay": 0.01,
    "subword_dropout": 0,
    "spread_masks": False,
    "valid_share": 1,
    "valid_pairs": 1000,
    "decoded_rows": 200,
    "best_metric": "valid/loss",
    # These matter only to a translator.
    "translate_share": 0.75,
    "reverse_share": 0.5,
    "target_position": 0,
    "calibrate": False,
    "lexicon": False,
    "substitution_share": 0,
    "rdrop_weight": 0,
    "src_maxlen": 128,
    "tgt_maxlen": 128,
}
_FOR_TINY = {"dropout": 0, "spread_masks": True}


def fixed_preset(name: str) -> dict[str, Any]:
    """Return the flags for a size preset with nothing fitted. `auto` stays fitted."""
    if name == AUTO:
        return {"preset": name}
    flags = {"preset": name} | _FOR_EVERY_SIZE
    if name == "tiny":
        flags |= _FOR_TINY
    return flags
