"""Converting config.json and state dict keys between transformers' conventions and xlm's."""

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
    if given.get("is_causal") is False and next(iter(family.classes)) == "causal":
        raise Unsupported("it has is_causal = false")
    hf = family.defaults | {key: value for key, value in given.items() if value is not None}
    width = hf[family.settings["embed_dim"]]
    hf.setdefault("n_inner", 4 * width)
    values = {"gated_dim": 4 * width} | {field: hf[key] for field, key in family.settings.items()}
    if family.base == "roberta.":  # its positions start after the padding id
        values["first_position"] = hf.get("pad_token_id", 1) + 1
        values["positions"] -= values["first_position"]
    if kind == "xlm" and hf.get("use_lang_emb", True) and hf.get("n_langs", 1) > 1:
        values["segments"] = hf["n_langs"]
    values["context"] = values.get("positions") or hf["max_position_embeddings"]
    if family.architecture == "llama":
        values |= _read_attention(hf, width, values["heads"])
    if kind == "mistral":  # within its window, it is a Llama
        values["context"] = min(values["context"], hf.get("sliding_window", values["context"]))
    return TransformerConfig(**values, architecture=family.architecture)


def _read_attention(hf: Mapping[str, Any], width: int, heads: int) -> dict[str, Any]:
    if hf.get("head_dim", width // heads) * heads != width:
        raise Unsupported("its heads together are not as wide as the model")
    rotary = {**hf.get("rope_scaling", {}), **hf.get("rope_parameters", {})}
    scaling = rotary.get("rope_type", rotary.get("type", "default"))
    if scaling not in ("default", "llama3"):
        raise Unsupported(f"its rotary positions are scaled by {scaling}")
    shared = hf.get("num_key_value_heads", heads)
    base = float(rotary.get("rope_theta", hf.get("rope_theta", 10_000)))
    if not 0 < base < math.inf:
        raise ValueError(f"its rope_theta is {base}")
    return {
        "shared_heads": 0 if shared == heads else shared,
        "projection_bias": hf["model_type"] == "qwen2",
        "rotary_base": base,
        "rotary_stretch": tuple(rotary[key] for key in _STRETCH) if scaling == "llama3" else None,
    }


def write_config(config: TransformerConfig, kind: str, task: str, context: int) -> dict[str, Any]:
    """Return the config.json keys that determine what the class for `task` computes."""
    family = FAMILIES[kind]
    hf = {key: getattr(config, field) for field, key in family.settings.items()}
    hf |= {"model_type": kind, "architectures": [family.classes[task]], "dtype": "float32"}
    hf |= {key: accepted[0] for key, accepted in family.required.items()}
    hf |= family.pooling if task == "classifier" else {}
    if family.architecture == "llama":
        stretch = dict(zip(_STRETCH, config.rotary_stretch or (), strict=False))
        rotary = {"rope_type": "llama3" if stretch else "default", **stretch}
        return hf | {
            "num_key_value_heads": config.shared_heads or config.heads,
            "max_position_embeddings": context,
            "rope_parameters": rotary | {"rope_theta": config.rotary_base},
            # transformers 4 and most other readers know only these two.
            "rope_theta": config.rotary_base,
            "rope_scaling": rotary if stretch else None,
        }
    hf[family.settings["positions"]] = config.first_position + config.positions
    if family.architecture == "bert":
        hf["is_decoder"] = task == "causal"
    if kind == "xlm":
        if config.gated_dim != 4 * config.embed_dim:
            raise Unsupported("XLMWithLMHeadModel needs a --hidden-dim of four times --embed-dim")
        hf |= {"causal": task == "causal", "n_langs": max(1, config.segments)}
    return hf


def their_name(name: str, family: Family) -> str:
    if name in family.head:
        return family.head[name]
    module, _, kind = name.rpartition(".")
    if module in family.head:
        return f"{family.head[module]}.{kind}"
    layer = re.search(r"\d+", module)
    hf_module = family.modules[re.sub(r"\d+", "{}", module)].format(layer and layer[0])
    return f"{family.base}{hf_module}.{kind}"


def label_head_names(family: Family) -> dict[str, str]:
    """Map the state dict keys of xlm's classification head to those of transformers."""
    kinds = ("weight", "bias")
    return {f"{a}.{kind}": f"{b}.{kind}" for a, b in family.label_head.items() for kind in kinds}


def _is_transposed(name: str, weight: Tensor, family: Family) -> bool:
    return family.architecture == "gpt2" and name.startswith("blocks.") and weight.dim() == 2


def to_theirs(weights: Mapping[str, Tensor], family: Family) -> dict[str, Tensor]:
    parts: dict[str, list[Tensor]] = {}
    for name, weight in weights.items():
        weight = weight.T if _is_transposed(name, weight, family) else weight
        parts.setdefault(their_name(name, family), []).append(weight)
    state = {
        name: torch.cat(some, -1) if len(some) > 1 else some[0].contiguous()
        for name, some in parts.items()
    }
    if "head.weight" in weights and "output_bias" in weights:  # an untied head has its own bias
        state[their_name("head.bias", family)] = weights["output_bias"].clone()
    return state


def to_ours(state: Mapping[str, Tensor], names: list[str], family: Family) -> dict[str, Tensor]:
    """Return the weights in `names` that `state` has. Its keys may lack the `base` prefix."""
    found = {}
    for name, weight in state.items():
        for old, new in _OLD_NAMES.items():
            name = name.replace(old, new)
        found[name.removeprefix(family.base)] = weight
    weights = {}
    for name in names:
        aliases = (
            ["head.bias", name] if name == "output_bias" and "head.weight" in names else [name]
        )
        keys = [their_name(alias, family).removeprefix(family.base) for alias in aliases]
        if key := next(filter(found.__contains__, keys), None):
            weight, module = found[key], name.rpartition(".")[0].rpartition(".")[2]
            if family.architecture == "gpt2" and module in _JOINED:
                weight = weight.chunk(len(_JOINED), -1)[_JOINED.index(module)]
            weights[name] = weight.T if _is_transposed(name, weight, family) else weight
    return weights
