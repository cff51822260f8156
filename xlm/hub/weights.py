"""Renaming weights between our transformer and a family's."""

import re
from collections.abc import Mapping

import torch
from torch import Tensor

from xlm.hub.families import Family

_JOINED = ("query", "key", "value")  # GPT-2 keeps these in one matrix, in this order
_OLD_NAMES = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}


def their_name(name: str, family: Family) -> str:
    if name in family.head:
        return family.head[name]
    module, _, kind = name.rpartition(".")
    if module in family.head:
        return f"{family.head[module]}.{kind}"
    layer = re.search(r"\d+", module)
    theirs = family.modules[re.sub(r"\d+", "{}", module)].format(layer and layer[0])
    return f"{family.base}{theirs}.{kind}"


def label_head_names(family: Family) -> dict[str, str]:
    """Their names for the Classifier's own weights."""
    kinds = ("weight", "bias")
    return {f"{a}.{kind}": f"{b}.{kind}" for a, b in family.label_head.items() for kind in kinds}


def _is_transposed(name: str, weight: Tensor, family: Family) -> bool:
    return family.architecture == "gpt2" and name.startswith("blocks.") and weight.dim() == 2


def to_theirs(weights: Mapping[str, Tensor], family: Family) -> dict[str, Tensor]:
    parts: dict[str, list[Tensor]] = {}
    for name, weight in weights.items():
        weight = weight.T if _is_transposed(name, weight, family) else weight
        parts.setdefault(their_name(name, family), []).append(weight)
    theirs = {
        name: torch.cat(some, -1) if len(some) > 1 else some[0].contiguous()
        for name, some in parts.items()
    }
    if "head.weight" in weights and "output_bias" in weights:  # an untied head reads its own copy
        theirs[their_name("head.bias", family)] = weights["output_bias"].clone()
    return theirs


def to_ours(theirs: Mapping[str, Tensor], names: list[str], family: Family) -> dict[str, Tensor]:
    """Those of `names` that they have. A model saved without a head has no `base` in its names."""
    found = {}
    for name, weight in theirs.items():
        for old, new in _OLD_NAMES.items():
            name = name.replace(old, new)
        found[name.removeprefix(family.base)] = weight
    ours = {}
    for name in names:
        aliases = (
            ["head.bias", name] if name == "output_bias" and "head.weight" in names else [name]
        )
        keys = [their_name(alias, family).removeprefix(family.base) for alias in aliases]
        if key := next(filter(found.__contains__, keys), None):
            weight, module = found[key], name.rpartition(".")[0].rpartition(".")[2]
            if family.architecture == "gpt2" and module in _JOINED:
                weight = weight.chunk(len(_JOINED), -1)[_JOINED.index(module)]
            ours[name] = weight.T if _is_transposed(name, weight, family) else weight
    return ours
