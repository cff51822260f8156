"""Converting config.json and the weights' names between a family's form and ours."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from xlm.huggingface.families import FAMILIES, Family
from xlm.nn.transformer import TransformerConfig

_STRETCH = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
_JOINED = ("query", "key", "value")  # GPT-2 keeps these in one matrix, in this order
_OLD_NAMES = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}


class Unsupported(Exception):
    """A model that our transformer would compute differently. The message says why."""


def read_config(given: Mapping[str, Any]) -> TransformerConfig:
    kind = given.get("model_type")
    if kind not in FAMILIES:
        raise Unsupported(f"its model_type is {kind or 'not given'}")
    family = FAMILIES[kind]
    if given.get("quantization_config"):
        raise Unsupported("its weights are quantised")
    for key, accepted in family.required.items():
        if given.get(key) not in (None, *accepted):
            raise Unsupported(f"it has {key} = {json.dumps(given[key])}")
    theirs = family.defaults | {key: value for key, value in given.items() if value is not None}
    width = theirs[family.settings["embed_dim"]]
    theirs.setdefault("n_inner", 4 * width)
    values = {"gated_dim": 4 * width} | {ours: theirs[key] for ours, key in family.settings.items()}
    if family.base == "roberta.":  # it counts on from the id of its padding
        values["first_position"] = theirs.get("pad_token_id", 1) + 1
        values["positions"] -= values["first_position"]
    if kind == "xlm" and theirs.get("use_lang_emb", True) and theirs.get("n_langs", 1) > 1:
        values["segments"] = theirs["n_langs"]
    values["context"] = values.get("positions") or theirs["max_position_embeddings"]
    if family.architecture == "llama":
        values |= _read_attention(theirs, width, values["heads"])
    if kind == "mistral":  # within its window, it is a Llama
        values["context"] = min(values["context"], theirs.get("sliding_window", values["context"]))
    return TransformerConfig(**values, architecture=family.architecture)


def _read_attention(theirs: Mapping[str, Any], width: int, heads: int) -> dict[str, Any]:
    if theirs.get("head_dim", width // heads) * heads != width:
        raise Unsupported("its heads together are not as wide as the model")
    rotary = {**theirs.get("rope_scaling", {}), **theirs.get("rope_parameters", {})}
    scaling = rotary.get("rope_type", rotary.get("type", "default"))
    if scaling not in ("default", "llama3"):
        raise Unsupported(f"its rotary positions are scaled by {scaling}")
    shared = theirs.get("num_key_value_heads", heads)
    base = float(rotary.get("rope_theta", theirs.get("rope_theta", 10_000)))
    if not 0 < base < math.inf:
        raise ValueError(f"its rope_theta is {base}")
    return {
        "shared_heads": 0 if shared == heads else shared,
        "projection_bias": theirs["model_type"] == "qwen2",
        "rotary_base": base,
        "rotary_stretch": tuple(rotary[key] for key in _STRETCH) if scaling == "llama3" else None,
    }


def write_config(config: TransformerConfig, kind: str, job: str, context: int) -> dict[str, Any]:
    """The keys that decide the arithmetic of the class that does `job`."""
    family = FAMILIES[kind]
    theirs = {key: getattr(config, ours) for ours, key in family.settings.items()}
    theirs |= {"model_type": kind, "architectures": [family.classes[job]], "dtype": "float32"}
    theirs |= {key: accepted[0] for key, accepted in family.required.items()}
    theirs |= family.pooling if job == "classifier" else {}
    if family.architecture == "llama":
        stretch = dict(zip(_STRETCH, config.rotary_stretch or (), strict=False))
        rotary = {"rope_type": "llama3" if stretch else "default", **stretch}
        return theirs | {
            "num_key_value_heads": config.shared_heads or config.heads,
            "max_position_embeddings": context,
            "rope_parameters": rotary | {"rope_theta": config.rotary_base},
            # transformers 4 and most other readers know only these two.
            "rope_theta": config.rotary_base,
            "rope_scaling": rotary if stretch else None,
        }
    theirs[family.settings["positions"]] = config.first_position + config.positions
    if family.architecture == "bert":
        theirs["is_decoder"] = job == "causal"
    if kind == "xlm":
        if config.gated_dim != 4 * config.embed_dim:
            raise Unsupported("XLMWithLMHeadModel needs a --hidden-dim of four times --embed-dim")
        theirs |= {"causal": job == "causal", "n_langs": max(1, config.segments)}
    return theirs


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
