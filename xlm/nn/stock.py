"""Whether a transformer is the stock one, or a researcher has changed it.

The fast decoding steps and the exports restate the model, so they hold only for the stock one.
Two checks cover the ways to change it:

1. The instance must be what `Transformer(config)` builds. This finds swapped or added modules,
   hooks, parametrizations, changed attributes and replaced methods.
2. The code must compute what it always has: a miniature with fixed weights must give the stored
   `FINGERPRINTS`. This finds patched classes and edits of the source.

Neither reads the model's weights, so the answer does not depend on how far it has been trained.
"""

import dataclasses
import functools
import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import xlm.nn.attention
import xlm.nn.ops
import xlm.nn.rotary
import xlm.nn.transformer
from xlm.nn import kernels
from xlm.nn.kv_cache import KVCache
from xlm.nn.transformer import Transformer, TransformerConfig

# What `fingerprint` gives for xlm's own code. Do not renew these for an experiment: decoding and
# exporting would then ignore it. tests/nn/test_stock.py says when and how to renew them.
FINGERPRINTS: dict[str, tuple[float, ...]] = {
    "llama": (18064, 4.8169501, 0.5129713, 20080, -3.0240671, 4.0399411),
    "gpt2": (20448, -1.8888465, -2.8362573, 22112, -6.1546151, -5.4142216),
    "bert": (20776, 2.369849, -0.1231112, 22440, 4.2182565, 0.803222),
    "xlm": (20472, -1.8072786, 0.1250484, 22136, -0.567722, 4.8613218),
    "distilbert": (20776, 2.369849, -0.1231112, 22440, 4.2182565, 0.803222),
    "modernbert": (18360, 4.0172573, -1.0723619, 20376, -3.3518554, -2.3709183),
}
# The miniature runs in float64, where CPUs differ by many orders of magnitude less than this.
FINGERPRINT_TOLERANCE = 1e-5

_MINIATURE: dict[str, Any] = {
    "vocab_size": 24,
    "embed_dim": 16,
    "intermediate_size": 24,
    "layers": 8,  # An edit may concern only every fourth layer, or the deeper ones.
    "heads": 2,
    "norm_eps": 0.1,  # With so large a value, it matters where the epsilon is added.
    "rotary_base": 100.0,
    "local_rotary_base": 10.0,
    "local_reach": 4,
    "context": 0,
    "dropout": 0.0,
    "attention_dropout": 0.0,
    "activation_dropout": 0.0,
    "adapters": (),
    "adapter_rows": 0,
    "adapter_writes": False,
}
# The miniature is tried with all of these switches off, and with all of them on.
_SWITCHES: dict[str, tuple[Any, Any]] = {
    "segments": (0, 2),
    "tied_embed": (True, False),
    "first_position": (0, 2),
    "kv_heads": (0, 1),
    "projection_bias": (False, True),
    "rope_scaling": (None, (8.0, 1.0, 4.0, 64)),
    "head_width": (0, 12),
    "qk_norm": (False, True),
    "local_layers": ((), (1,)),
}
_PROBE_LENGTH = 272  # It shows a sliding window of up to 256 tokens.

# Attributes that do not affect what a model computes in evaluation mode.
_NEUTRAL_ATTRIBUTES = {
    *vars(nn.Module()),  # Parameters, submodules and hooks are compared separately.
    "_compiled_call_impl",
    "_adapter_name",
    "checkpoint_activations",
    "dropout",
    "sparse",
    "takes_shortcuts",
}
# The modules whose functions and classes make up the forward pass.
_MODEL_CODE = (xlm.nn.transformer, xlm.nn.attention, xlm.nn.rotary, xlm.nn.ops, F)


class EquivalentForward:
    """A stand-in for a module's `forward` that computes the same, and so counts as no change."""

    def __init__(self, stand_in: Callable[..., Any]) -> None:
        self._stand_in = stand_in

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._stand_in(*arguments, **keywords)

    @classmethod
    def install(cls, module: nn.Module, stand_in: Callable[..., Any]) -> None:
        # If the researcher has replaced `forward`, that must still show.
        was_replaced = "forward" in vars(module) and not isinstance(module.forward, cls)
        module.forward = stand_in if was_replaced else cls(stand_in)


def find_change(transformer: Transformer) -> str | None:
    """Say how `transformer` differs from the stock model of its config; None if it does not."""
    if nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks:
        return "a forward hook is registered for all modules"
    code = _current_code()
    if _edited_fingerprint(_miniature(transformer.config), code) is not None:
        return "the code of xlm.nn has been edited or patched, and computes something else"
    return _changed_module(transformer, _skeleton(transformer.config, code), "transformer")


def _current_code() -> tuple[object, ...]:
    """Return the model's functions and methods, so that no cached answer outlives a patch."""
    functions: list[object] = []
    for module in _MODEL_CODE:
        for value in filter(callable, vars(module).values()):
            functions.append(value)
            if isinstance(value, type) and not value.__module__.startswith("torch"):
                functions += filter(callable, vars(value).values())
    return tuple(functions)


# The instance


@functools.lru_cache(maxsize=16)
def _skeleton(config: TransformerConfig, code: tuple[object, ...]) -> Transformer:
    """Return a newly built model without weights. `code` is only part of the cache's key."""
    with torch.random.fork_rng(devices=[]), torch.device("meta"), xlm.nn.ops.skipping_init():
        return Transformer(config, skip_init=True)


def _changed_module(module: nn.Module | None, stock: nn.Module | None, path: str) -> str | None:
    if type(module) is not type(stock):
        return f"{path} has been replaced by a {type(module).__name__}"
    if module is None or stock is None:
        return None
    if module._forward_hooks or module._forward_pre_hooks:
        return f"{path} has a forward hook"
    if module._modules.keys() != stock._modules.keys():
        return f"{path} has other submodules"
    if _parameter_shapes(module) != _parameter_shapes(stock):
        return f"{path} has other parameters"

    for name in vars(module).keys() - _NEUTRAL_ATTRIBUTES:
        value = vars(module)[name]
        # The stock code never reads an attribute that it does not know.
        is_known = hasattr(stock, name)
        if is_known and not isinstance(value, EquivalentForward):
            stock_value = getattr(stock, name)
            if isinstance(value, Tensor) or value != stock_value:
                return f"{path}.{name} has been changed"

    for name, child in module._modules.items():
        change = _changed_module(child, stock._modules[name], f"{path}.{name}")
        if change:
            return change
    return None


def _parameter_shapes(module: nn.Module) -> dict[str, tuple[type, torch.Size]]:
    shapes: dict[str, tuple[type, torch.Size]] = {}
    for name, parameter in module._parameters.items():
        if parameter is not None:
            shapes[name] = (type(parameter), parameter.shape)  # A quantized one has another type.
    return shapes


# The code


@functools.lru_cache(maxsize=16)
def _miniature(config: TransformerConfig) -> TransformerConfig:
    """Shrink `config`. The architecture stays, and so does any field that a researcher added."""
    positions = _PROBE_LENGTH if config.positions else 0
    switches_off = {name: off for name, (off, _) in _SWITCHES.items()}
    return dataclasses.replace(config, positions=positions, **_MINIATURE, **switches_off)


def edited_fingerprint(config: TransformerConfig) -> tuple[float, ...] | None:
    """Return the `fingerprint` of edited code, for a checkpoint to store; None for stock code."""
    return _edited_fingerprint(_miniature(config), _current_code())


@functools.lru_cache(maxsize=16)
def _edited_fingerprint(
    miniature: TransformerConfig, code: tuple[object, ...]
) -> tuple[float, ...] | None:
    try:
        computed = fingerprint(miniature)
    except Exception:
        return ()  # Changed code may reject the miniature in any way; the stock code never does.
    stock = FINGERPRINTS.get(miniature.architecture)  # None if the researcher has added it
    return None if same_fingerprint(computed, stock) else computed


def same_fingerprint(first: Sequence[float] | None, second: Sequence[float] | None) -> bool:
    """Whether two fingerprints differ by no more than CPUs do. None equals only None."""
    if first is None or second is None:
        return first is second
    return len(first) == len(second) and torch.allclose(
        torch.tensor(first, dtype=torch.float64),
        torch.tensor(second, dtype=torch.float64),
        rtol=0,
        atol=FINGERPRINT_TOLERANCE,
        equal_nan=True,  # Changed code may give NaN on the miniature, and still train.
    )


def fingerprint(config: TransformerConfig) -> tuple[float, ...]:
    """Sum up in a few numbers what the present code computes for `config`'s architecture."""
    bare = _miniature(config)
    switches_on = {name: on for name, (_, on) in _SWITCHES.items()}
    with torch.random.fork_rng(devices=[]), torch.device("cpu"), torch.no_grad():
        return *_probe(bare), *_probe(dataclasses.replace(bare, **switches_on))


def _probe(config: TransformerConfig) -> tuple[float, float, float]:
    """Return the number of weights, and digests of a whole pass and of a cached step."""
    model = Transformer(config, skip_init=True).double().eval()
    for name, parameter in model.named_parameters():
        parameter.copy_(_fixed_weights(name, parameter.shape))
    tokens = _fixed_tokens(_PROBE_LENGTH, config.vocab_size)
    whole_pass = model(tokens, prefix=torch.tensor([5]), segments=tokens % 2)

    cache = KVCache(lengths=torch.tensor([6]), new_tokens=1)
    model(tokens[:, :6], cache=cache)
    step = model(tokens[:, 6:7], positions=torch.tensor([[6]]), cache=cache)

    weights = sum(parameter.numel() for parameter in model.parameters())
    return weights, _digest(model.logits(whole_pass)), _digest(model.logits(step))


def _noise(name: str, shape: torch.Size) -> Tensor:
    """Return numbers in [-1, 1] that look random, and depend on no generator or torch version."""
    start = zlib.crc32(name.encode()) % 100_000
    integers = torch.arange(start, start + math.prod(shape), dtype=torch.float64)
    return integers.square().sin().view(shape)


def _fixed_weights(name: str, shape: torch.Size) -> Tensor:
    if name.endswith("bias"):
        return 0.1 * _noise(name, shape)  # Large biases would make all positions alike.
    if len(shape) < 2:
        return 6 * _noise(name, shape)  # Large activations show a clamp or a soft cap.
    return _noise(name, shape) * math.sqrt(2 / shape[-1])


def _fixed_tokens(length: int, vocab_size: int) -> Tensor:
    steps = torch.arange(length)
    return ((steps * steps // 3 + steps) % vocab_size)[None]


def _digest(logits: Tensor) -> float:
    return float((logits * _noise("digest", logits.shape)).sum() / math.sqrt(logits.numel()))


# The shortcuts of training


def check_shortcuts(transformer: Transformer) -> None:
    """Turn off the shortcuts that would miss a change of the model.

    The C kernels know nothing of an edit to the torch code that they stand in for. Skipping
    positions breaks a feed-forward layer that looks at its neighbours, and the chunked loss never
    calls `logits`. Most changes are indifferent to all three, and keep their speed.
    """
    kernels.set_enabled(True)
    if find_change(transformer) is None:
        return
    with _trial_weights(transformer), torch.random.fork_rng(devices=[]), torch.no_grad():
        if transformer.takes_shortcuts:
            _keep_if_same(transformer, functools.partial(setattr, transformer, "takes_shortcuts"))
        if edited_fingerprint(transformer.config) is not None:
            _keep_if_same(transformer, kernels.set_enabled)


def _keep_if_same(transformer: Transformer, switch: Callable[[bool], None]) -> None:
    """Leave a shortcut's `switch` on only if a trial gives the same loss without it."""
    try:
        switch(False)
        plain = _trial_loss(transformer)
        switch(True)
        # In float32 the two differ by rounding, about 1e-7.
        switch(math.isclose(_trial_loss(transformer), plain, rel_tol=2e-6))
    except Exception:
        # If the model is at fault rather than a shortcut, its first real batch will say so.
        switch(False)


def _trial_loss(transformer: Transformer) -> float:
    tokens = _fixed_tokens(16, transformer.config.vocab_size).view(2, 8)
    select = (torch.arange(16) % 3 == 1).view(2, 8)
    hidden = transformer(tokens.to(transformer.device), select=select)
    return float(transformer.loss(hidden, tokens[select].to(transformer.device)).total)


@contextmanager
def _trial_weights(model: nn.Module) -> Iterator[None]:
    """Lend the model random weights, in evaluation mode: a new block's zeros would hide a fault."""
    modes = {module: module.training for module in model.modules()}
    originals = {parameter: parameter.data for parameter in model.parameters()}
    generator = torch.Generator().manual_seed(0)
    try:
        for parameter in originals:
            std = parameter.size(-1) ** -0.5 if parameter.dim() > 1 else 1.0
            parameter.data = (std * torch.randn(parameter.shape, generator=generator)).to(parameter)
        model.eval()
        yield
    finally:
        for parameter, data in originals.items():
            parameter.data = data
        for module, training in modes.items():
            module.training = training
