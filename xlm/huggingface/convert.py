"""Converting config.json and state dict keys between transformers' conventions and xlm's."""

import json
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from xlm.huggingface.families import FAMILIES, Family
from xlm.nn.transformer import TransformerConfig

_STRETCH = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
_GLOBAL, _LOCAL = "full_attention", "sliding_attention"  # ModernBERT's layer types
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
    values = {"intermediate_size": 4 * width} | {
        field: hf[key] for field, key in family.settings.items()
    }
    if family.base == "roberta.":  # its positions start after the padding id
        values["first_position"] = hf.get("pad_token_id", 1) + 1
        values["positions"] -= values["first_position"]
    if kind == "xlm" and hf.get("use_lang_emb", True) and hf.get("n_langs", 1) > 1:
        values["segments"] = hf["n_langs"]
    values["context"] = values.get("positions") or hf["max_position_embeddings"]
    if family.architecture == "llama":
        values |= _read_attention(hf, width, values["heads"])
    if kind == "modernbert":
        values |= _read_local_attention(hf, values["layers"])
    if kind == "distilbert":
        values["norm_eps"] = 1e-12
    if kind == "mistral":  # within its window, it is a Llama
        values["context"] = min(values["context"], hf.get("sliding_window", values["context"]))
    return TransformerConfig(**values, architecture=family.architecture)


def _read_attention(hf: Mapping[str, Any], width: int, heads: int) -> dict[str, Any]:
    rotary = {**hf.get("rope_scaling", {}), **hf.get("rope_parameters", {})}
    scaling, base = _read_rotary(rotary, hf.get("rope_theta", 10_000), ("default", "llama3"))
    shared, head_dim = hf.get("num_key_value_heads", heads), hf.get("head_dim", width // heads)
    return {
        "head_width": 0 if head_dim * heads == width else head_dim,
        "qk_norm": hf["model_type"] == "qwen3",
        "kv_heads": 0 if shared == heads else shared,
        "projection_bias": hf["model_type"] == "qwen2",
        "rotary_base": base,
        "rope_scaling": tuple(rotary[key] for key in _STRETCH) if scaling == "llama3" else None,
    }


def _read_rotary(
    rotary: Mapping[str, Any], base: float, supported: tuple[str, ...] = ("default",)
) -> tuple[str, float]:
    """Return RoPE's kind of scaling, and its base."""
    if (scaling := rotary.get("rope_type", rotary.get("type", "default"))) not in supported:
        raise Unsupported(f"its rotary positions are scaled by {scaling}")
    if not 0 < (base := float(rotary.get("rope_theta", base))) < math.inf:
        raise ValueError(f"its rope_theta is {base}")
    return scaling, base


def _read_local_attention(hf: Mapping[str, Any], layers: int) -> dict[str, Any]:
    def base(layer_type: str, key: str) -> float:
        own = hf.get("rope_parameters", {}).get(layer_type) or {}
        return _read_rotary({**own, **hf.get("rope_scaling", {})}, hf[key])[1]

    period = hf["global_attn_every_n_layers"]
    types = hf.get("layer_types") or [_LOCAL if n % period else _GLOBAL for n in range(layers)]
    return {
        "local_layers": tuple(n for n, each in enumerate(types) if each == _LOCAL),
        "local_reach": hf["local_attention"] // 2,
        "rotary_base": base(_GLOBAL, "global_rope_theta"),
        "local_rotary_base": base(_LOCAL, "local_rope_theta"),
    }


def _write_local_attention(config: TransformerConfig) -> dict[str, Any]:
    bases = {_GLOBAL: config.rotary_base, _LOCAL: config.local_rotary_base}
    types = [_LOCAL if n in config.local_layers else _GLOBAL for n in range(config.layers)]
    return {
        "layer_types": types,
        "local_attention": 2 * config.local_reach,
        "rope_parameters": {k: {"rope_type": "default", "rope_theta": v} for k, v in bases.items()},
        # transformers 4 knows only these.
        "global_attn_every_n_layers": [*types, _GLOBAL].index(_GLOBAL, 1),
        "global_rope_theta": config.rotary_base,
        "local_rope_theta": config.local_rotary_base,
    }


def write_config(config: TransformerConfig, kind: str, task: str, context: int) -> dict[str, Any]:
    """Return the config.json keys that determine what the class for `task` computes."""
    family = FAMILIES[kind]
    hf = {key: getattr(config, field) for field, key in family.settings.items()}
    hf |= {"model_type": kind, "architectures": [family.classes[task]], "dtype": "float32"}
    hf |= {key: accepted[0] for key, accepted in family.required.items()}
    hf |= family.pooling if task == "classifier" else {}
    if family.architecture == "llama":
        stretch = dict(zip(_STRETCH, config.rope_scaling or (), strict=False))
        rotary = {"rope_type": "llama3" if stretch else "default", **stretch}
        return hf | {
            "num_key_value_heads": config.kv_heads or config.heads,
            "head_dim": config.head_dim,
            "max_position_embeddings": context,
            "rope_parameters": rotary | {"rope_theta": config.rotary_base},
            # transformers 4 and most other readers know only these two.
            "rope_theta": config.rotary_base,
            "rope_scaling": rotary if stretch else None,
        }
    if kind == "modernbert":
        return hf | _write_local_attention(config) | {"max_position_embeddings": context}
    hf[family.settings["positions"]] = config.first_position + config.positions
    if family.architecture == "bert":
        hf["is_decoder"] = task == "causal"
    if kind == "xlm":
        if config.intermediate_size != 4 * config.embed_dim:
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


def _is_transposed(name: str, weight: Tensor, family: Family) -> bool:
    return family.architecture == "gpt2" and name.startswith("blocks.") and weight.dim() == 2


def _by_their_name(names: Iterable[str], family: Family) -> dict[str, list[str]]:
    """Group the weights that transformers keeps in one matrix, such as query, key and value."""
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(their_name(name, family), []).append(name)
    return groups


def to_theirs(weights: Mapping[str, Tensor], family: Family) -> dict[str, Tensor]:
    state = {}
    for key, names in _by_their_name(weights, family).items():
        weight = torch.cat([weights[name] for name in names]) if names[1:] else weights[names[0]]
        state[key] = (weight.T if _is_transposed(names[0], weight, family) else weight).contiguous()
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
    weights: dict[str, Tensor] = {}
    for group in _by_their_name(names, family).values():
        aliases = group[:1]
        if group == ["output_bias"] and "head.weight" in names:
            aliases.insert(0, "head.bias")
        elif group == ["embedding.weight"] and "head.weight" not in names:
            aliases.append("head.weight")  # of tied weights, either may be the saved one
        keys = [their_name(alias, family).removeprefix(family.base) for alias in aliases]
        if key := next(filter(found.__contains__, keys), None):
            weight = found[key].T if _is_transposed(group[0], found[key], family) else found[key]
            weights |= zip(group, weight.tensor_split(len(group)), strict=True)
    return weights
