"""A pytest plugin: with `--card NAME`, torch believes that it has this GPU.

The process must have loaded shim.cpp before torch; see test_cards.py.
"""

import functools
import os
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import varlen

from tests.simulated_gpu.tensor import CPU, OnCard, aten, usage
from xlm.nn import stock, transformer


@dataclass(frozen=True)
class Card:
    device: str
    name: str = ""
    capability: tuple[int, int] = (0, 0)


CARDS = {
    "H100": Card("cuda", "NVIDIA H100 80GB HBM3", (9, 0)),
    "T4": Card("cuda", "Tesla T4", (7, 5)),  # without bfloat16 and flash attention
    "MPS": Card("mps"),
}
_AMPERE = (8, 0)
_HOPPER = (9, 0)
# Every other way to make a tensor ends in one of these.
_FACTORIES = [
    aten.arange.default, aten.arange.start, aten.arange.start_step, aten.empty.memory_format,
    aten.empty_strided.default, aten.scalar_tensor.default,
]  # fmt: skip

_library = torch.library.Library("aten", "IMPL")  # Its kernels last only as long as it does.
_torch_attention = F.scaled_dot_product_attention
_stock_parameter_shapes = stock._parameter_shapes


def pytest_addoption(parser):
    parser.addoption("--card", choices=list(CARDS), required=True)


def pytest_configure(config):
    os.environ.pop("LD_PRELOAD", None)  # A compiler that xlm starts has no use for the shim.
    install(CARDS[config.getoption("card")])


def install(card):
    OnCard.card = torch.device(card.device, 0)
    for factory in _FACTORIES:
        _library.impl(factory, functools.partial(_new_tensor, factory), card.device.upper())
    torch._C._set_only_lift_cpu_tensors(True)  # torch.tensor fills a CPU tensor, and moves it.
    torch.__future__.set_swap_module_params_on_conversion(True)  # A parameter keeps its identity.
    torch.nn.Parameter.data = property(Tensor.data.__get__, _set_parameters_data)
    torch.autograd.set_multithreading_enabled(False)
    Tensor.pin_memory = Tensor.clone
    stock._parameter_shapes = _parameter_shapes
    if card.device == "mps":
        _install_mps()
    else:
        _install_cuda(card)


def _new_tensor(factory, *args, **kwargs):
    return OnCard(factory(*args, **kwargs | {"device": CPU, "pin_memory": None}))


def _set_parameters_data(parameter, new):
    """torch lets a parameter on the CPU take a card's tensor in place."""
    if isinstance(new, OnCard):
        torch.utils.swap_tensors(parameter, torch.nn.Parameter(new, parameter.requires_grad))
    else:
        Tensor.data.__set__(parameter, new)


def _parameter_shapes(module):
    """xlm would take a weight of our type for a changed one, and forgo its fast decoding step."""
    shapes = {}
    for name, (kind, shape) in _stock_parameter_shapes(module).items():
        shapes[name] = (torch.nn.Parameter if kind is OnCard else kind, shape)
    return shapes


def _answer(module, **answers):
    """Replace functions of `module` by ones that always give the same answer."""
    for name, answer in answers.items():
        setattr(module, name, lambda *_, answer=answer, **__: answer)


def _empty_cache():
    usage.emptied_caches += 1


def _install_mps():
    _answer(torch.backends.mps, is_available=True, is_macos_or_newer=True)
    _answer(torch.mps, _lazy_init=None, manual_seed=None)
    torch.mps.get_rng_state = lambda *_: torch.get_rng_state()
    torch.mps.set_rng_state = lambda state, *_: torch.set_rng_state(state)
    torch.mps.empty_cache = _empty_cache
    F.scaled_dot_product_attention = _mps_attention


def _mps_attention(queries, *args, **kwargs):
    if not queries.is_mps:
        return _torch_attention(queries, *args, **kwargs)
    attended, _ = aten._scaled_dot_product_attention_math(queries, *args, **kwargs)
    return attended


def _install_cuda(card):
    _answer(
        torch.cuda,
        _exchange_device=0,
        _lazy_init=None,
        _maybe_exchange_device=0,
        current_device=0,
        device_count=1,
        get_arch_list=[],
        get_device_capability=card.capability,
        get_device_name=card.name,
        is_available=True,
        is_current_stream_capturing=False,
        manual_seed_all=None,
        synchronize=None,
    )
    torch.cuda.is_bf16_supported = functools.partial(_supports_bfloat16, card)
    torch.cuda.max_memory_allocated = lambda *_: usage.largest_tensor
    torch.cuda.empty_cache = _empty_cache
    # The card's random numbers are the CPU's.
    torch.cuda.default_generators = (torch.Generator(),)
    torch.cuda.get_rng_state = lambda *_: torch.get_rng_state()
    torch.cuda.set_rng_state = lambda state, *_: torch.set_rng_state(state)
    F.scaled_dot_product_attention = functools.partial(_cuda_attention, card)
    varlen.varlen_attn = _flash_attention_of(card)
    transformer.LONGEST_MASKED_ROW = 24  # so that the tests' short rows take both paths


def _supports_bfloat16(card, including_emulation=True):
    return including_emulation or card.capability >= _AMPERE


def _cuda_attention(card, queries, keys, *args, **kwargs):
    is_16_bit = queries.element_size() == 2 or torch.is_autocast_enabled("cuda")
    prefers_cudnn = card.capability >= _HOPPER and torch.backends.cuda.cudnn_sdp_enabled()
    if queries.is_cuda and is_16_bit and prefers_cudnn:
        usage.cudnn_plans.add((queries.shape, keys.shape))
    return _torch_attention(queries, keys, *args, **kwargs)


def _flash_attention_of(card):
    def varlen_attn(queries, keys, values, bounds, _, longest, __, *, num_splits=None):
        """Attend within spans. The inputs are [tokens, heads, head_dim]."""
        if card.capability < _AMPERE:
            raise RuntimeError("FlashAttention only supports Ampere GPUs or newer.")
        if not queries.dtype == keys.dtype == values.dtype or queries.element_size() != 2:
            raise RuntimeError("FlashAttention only supports fp16 and bf16.")
        lengths = bounds.on_cpu.diff()
        assert bounds.dtype == torch.int32 and lengths.max() <= longest
        spans = torch.repeat_interleave(lengths)  # each token's
        by_head = [part.transpose(0, 1) for part in (queries, keys, values)]
        attended = _torch_attention(*by_head, OnCard(spans[:, None] == spans))
        return attended.transpose(0, 1).contiguous()

    return varlen_attn
