"""Converting config.json and state dicts between transformers' conventions and xlm's.

Names that begin with `hf_` hold transformers' form of a thing.
"""

import json
import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from xlm.huggingface.families import FAMILIES, Family
from xlm.nn.transformer import TransformerConfig

# The keys of Llama 3's RoPE scaling, in the order of TransformerConfig.rope_scaling.
_ROPE_SCALING_KEYS = (
    "factor",
    "low_freq_factor",
    "high_freq_factor",
    "original_max_position_embeddings",
)
_DEFAULT_ROPE_THETA = 10_000  # transformers' default for Llama and its relatives
_FEED_FORWARD_RATIO = 4  # to the model's width: GPT-2's default, and XLM's only choice
_DISTILBERT_NORM_EPS = 1e-12  # It is fixed in transformers' code, so config.json lacks it.
# ModernBERT's two types of layer.
_GLOBAL = "full_attention"
_LOCAL = "sliding_attention"
# The first BERTs were converted from TensorFlow, and still have its names.
_TENSORFLOW_NAMES = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}


class Unsupported(Exception):
    """A model that xlm and transformers would compute differently. The message says why."""


# Reading config.json


def read_config(hf_config: Mapping[str, Any]) -> TransformerConfig:
    """Return the config with which xlm computes the same. A missing key raises KeyError."""
    family = _supported_family(hf_config)
    model_type = hf_config["model_type"]
    # In config.json, null stands for the default.
    settings = family.defaults | {k: value for k, value in hf_config.items() if value is not None}

    width = settings[family.config_keys["embed_dim"]]
    settings.setdefault("n_inner", _FEED_FORWARD_RATIO * width)  # GPT-2 may leave it out.
    fields = {"intermediate_size": _FEED_FORWARD_RATIO * width}  # XLM has no key for it.
    for field, key in family.config_keys.items():
        fields[field] = settings[key]

    if family.base_prefix == "roberta.":
        # RoBERTa's positions start after the padding id, and the rows before that are unused.
        fields["first_position"] = settings.get("pad_token_id", 1) + 1
        fields["positions"] -= fields["first_position"]
    fields["context"] = fields.get("positions") or settings["max_position_embeddings"]

    if family.architecture == "llama":
        fields |= _read_llama_attention(settings, width, fields["heads"])
    if model_type == "mistral" and "sliding_window" in settings:
        # Within its window, Mistral is a Llama.
        fields["context"] = min(fields["context"], settings["sliding_window"])
    if model_type == "modernbert":
        fields |= _read_local_attention(settings, fields["layers"])
    if model_type == "distilbert":
        fields["norm_eps"] = _DISTILBERT_NORM_EPS
    if model_type == "xlm" and settings.get("use_lang_emb", True):
        languages = settings.get("n_langs", 1)
        if languages > 1:
            fields["segments"] = languages
    return TransformerConfig(**fields, architecture=family.architecture)


def _supported_family(hf_config: Mapping[str, Any]) -> Family:
    model_type = hf_config.get("model_type")
    if model_type not in FAMILIES:
        raise Unsupported(f"its model_type is {model_type or 'not given'}")
    family = FAMILIES[model_type]
    if hf_config.get("quantization_config"):
        raise Unsupported("its weights are quantised")
    for key, supported_values in family.supported.items():
        value = hf_config.get(key)
        if value is not None and value not in supported_values:
            raise Unsupported(f"it has {key} = {json.dumps(value)}")
    if hf_config.get("is_causal") is False and family.pretrained_as == "causal":
        raise Unsupported("it has is_causal = false")
    return family


def _read_llama_attention(settings: Mapping[str, Any], width: int, heads: int) -> dict[str, Any]:
    # transformers 4 writes `rope_scaling` and `rope_theta`; 5 writes `rope_parameters`.
    rope = {**settings.get("rope_scaling", {}), **settings.get("rope_parameters", {})}
    rope_type = _read_rope_type(rope, supported=("default", "llama3"))
    rotary_base = _read_rope_theta(rope, settings.get("rope_theta", _DEFAULT_ROPE_THETA))
    rope_scaling = None
    if rope_type == "llama3":
        rope_scaling = tuple(rope[key] for key in _ROPE_SCALING_KEYS)

    kv_heads = settings.get("num_key_value_heads", heads)
    head_dim = settings.get("head_dim", width // heads)
    # In TransformerConfig, 0 stands for the size that follows from the width and the heads.
    return {
        "head_width": 0 if head_dim * heads == width else head_dim,
        "kv_heads": 0 if kv_heads == heads else kv_heads,
        "qk_norm": settings["model_type"] == "qwen3",
        "projection_bias": settings["model_type"] == "qwen2",
        "rotary_base": rotary_base,
        "rope_scaling": rope_scaling,
    }


def _read_local_attention(settings: Mapping[str, Any], layers: int) -> dict[str, Any]:
    """Read which of ModernBERT's layers see only their neighbours, and how far."""
    layer_types = settings.get("layer_types")
    if not layer_types:
        period = settings["global_attn_every_n_layers"]
        layer_types = [_GLOBAL if layer % period == 0 else _LOCAL for layer in range(layers)]
    local_layers = [layer for layer, layer_type in enumerate(layer_types) if layer_type == _LOCAL]
    return {
        "local_layers": tuple(local_layers),
        "local_reach": settings["local_attention"] // 2,  # The window spans both directions.
        "rotary_base": _read_layer_theta(settings, _GLOBAL, settings["global_rope_theta"]),
        "local_rotary_base": _read_layer_theta(settings, _LOCAL, settings["local_rope_theta"]),
    }


def _read_layer_theta(settings: Mapping[str, Any], layer_type: str, default: float) -> float:
    layer_rope = settings.get("rope_parameters", {}).get(layer_type) or {}
    rope = {**layer_rope, **settings.get("rope_scaling", {})}
    _read_rope_type(rope, supported=("default",))
    return _read_rope_theta(rope, default)


def _read_rope_type(rope: Mapping[str, Any], supported: tuple[str, ...]) -> str:
    rope_type = rope.get("rope_type", rope.get("type", "default"))  # `type` is the older key.
    if rope_type not in supported:
        raise Unsupported(f"its rotary positions are scaled by {rope_type}")
    return str(rope_type)


def _read_rope_theta(rope: Mapping[str, Any], default: float) -> float:
    theta = float(rope.get("rope_theta", default))
    if not 0 < theta < math.inf:
        raise ValueError(f"its rope_theta is {theta}")
    return theta


# Writing config.json


def write_config(
    config: TransformerConfig, model_type: str, kind: str, context: int
) -> dict[str, Any]:
    """Return the config.json keys that determine what the class of this `kind` computes."""
    family = FAMILIES[model_type]
    hf_config: dict[str, Any] = {
        "model_type": model_type,
        "architectures": [family.classes[kind]],
        "dtype": "float32",
    }
    for field, key in family.config_keys.items():
        hf_config[key] = getattr(config, field)
    for key, supported_values in family.supported.items():
        hf_config[key] = supported_values[0]
    if kind == "classifier":
        hf_config |= family.pooling

    if config.switches.positions == "rotary":
        hf_config["max_position_embeddings"] = context
    else:
        hf_config[family.config_keys["positions"]] = config.first_position + config.positions

    if family.architecture == "llama":
        hf_config |= _write_llama_attention(config)
    elif family.architecture == "modernbert":
        hf_config |= _write_local_attention(config)
    elif family.architecture == "bert":
        hf_config["is_decoder"] = kind == "causal"
    elif family.architecture == "xlm":
        if config.intermediate_size != _FEED_FORWARD_RATIO * config.embed_dim:
            raise Unsupported("XLMWithLMHeadModel needs a --hidden-dim of four times --embed-dim")
        hf_config["causal"] = kind == "causal"
        hf_config["n_langs"] = max(1, config.segments)
    return hf_config


def _write_llama_attention(config: TransformerConfig) -> dict[str, Any]:
    rope: dict[str, Any] = {"rope_type": "default"}
    if config.rope_scaling:
        rope = dict(zip(_ROPE_SCALING_KEYS, config.rope_scaling, strict=True))
        rope["rope_type"] = "llama3"
    return {
        "num_key_value_heads": config.kv_heads or config.heads,
        "head_dim": config.head_dim,
        "rope_parameters": rope | {"rope_theta": config.rotary_base},
        # transformers 4 and most other readers know only these two.
        "rope_theta": config.rotary_base,
        "rope_scaling": rope if config.rope_scaling else None,
    }


def _write_local_attention(config: TransformerConfig) -> dict[str, Any]:
    layer_types = []
    for layer in range(config.layers):
        layer_types.append(_LOCAL if layer in config.local_layers else _GLOBAL)
    # The period is the number of the second global layer, or past the end if there is none.
    period = [*layer_types, _GLOBAL].index(_GLOBAL, 1)
    return {
        "layer_types": layer_types,
        "local_attention": 2 * config.local_reach,
        "rope_parameters": {
            _GLOBAL: {"rope_type": "default", "rope_theta": config.rotary_base},
            _LOCAL: {"rope_type": "default", "rope_theta": config.local_rotary_base},
        },
        # transformers 4 knows only these.
        "global_attn_every_n_layers": period,
        "global_rope_theta": config.rotary_base,
        "local_rope_theta": config.local_rotary_base,
    }


# Weights


def hf_weight_name(name: str, family: Family) -> str:
    """Return transformers' state dict key for one of `Transformer`'s."""
    if name in family.lm_head:  # The output bias belongs to no module.
        return family.lm_head[name]
    module, _, parameter = name.rpartition(".")
    if module in family.lm_head:
        return f"{family.lm_head[module]}.{parameter}"
    if module.startswith("blocks."):
        _, layer, module_in_block = module.split(".", 2)
        hf_module = family.block_modules[module_in_block].format(layer)
    else:
        hf_module = family.stack_modules[module]
    return f"{family.base_prefix}{hf_module}.{parameter}"


def to_hf_weights(weights: Mapping[str, Tensor], family: Family) -> dict[str, Tensor]:
    hf_weights = {}
    for hf_name, names in _group_by_hf_name(weights, family).items():
        weight = weights[names[0]]
        if len(names) > 1:
            weight = torch.cat([weights[name] for name in names])
        if _is_transposed(names[0], weight, family):
            weight = weight.T
        hf_weights[hf_name] = weight.contiguous()
    if "head.weight" in weights and "output_bias" in weights:
        # In transformers an untied head has a bias of its own. safetensors stores no tensor twice.
        hf_weights[hf_weight_name("head.bias", family)] = weights["output_bias"].clone()
    return hf_weights


def from_hf_weights(
    hf_weights: Mapping[str, Tensor], names: list[str], family: Family
) -> dict[str, Tensor]:
    """Return those of the weights in `names` that `hf_weights` has, under xlm's names."""
    stored = {_plain_name(hf_name, family): weight for hf_name, weight in hf_weights.items()}
    is_tied = "head.weight" not in names
    weights: dict[str, Tensor] = {}
    for group in _group_by_hf_name(names, family).values():
        weight = _find_weight(stored, group[0], family, is_tied)
        if weight is None:
            continue
        if _is_transposed(group[0], weight, family):
            weight = weight.T
        for name, part in zip(group, weight.tensor_split(len(group)), strict=True):
            weights[name] = part
    return weights


def _plain_name(hf_name: str, family: Family) -> str:
    """Spell a key in one way. A model that was saved without a head lacks the base prefix."""
    for tensorflow_name, torch_name in _TENSORFLOW_NAMES.items():
        hf_name = hf_name.replace(tensorflow_name, torch_name)
    return hf_name.removeprefix(family.base_prefix)


def _find_weight(
    stored: Mapping[str, Tensor], name: str, family: Family, is_tied: bool
) -> Tensor | None:
    candidates = [name]
    if name == "output_bias" and not is_tied:
        candidates = ["head.bias", name]  # An untied head uses its own bias, if it has one.
    elif name == "embedding.weight" and is_tied:
        candidates = [name, "head.weight"]  # Of tied weights, either may be the saved one.
    for candidate in candidates:
        key = _plain_name(hf_weight_name(candidate, family), family)
        if key in stored:
            return stored[key]
    return None


def _group_by_hf_name(names: Iterable[str], family: Family) -> dict[str, list[str]]:
    """Group the weights that transformers keeps in one matrix, such as query, key and value."""
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(hf_weight_name(name, family), []).append(name)
    return groups


def _is_transposed(name: str, weight: Tensor, family: Family) -> bool:
    """GPT-2's blocks store their matrices as [in, out], where torch's Linear has [out, in]."""
    return family.architecture == "gpt2" and name.startswith("blocks.") and weight.dim() == 2
