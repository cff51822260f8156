"""The decoding step in C, for Linux on x86 with gcc: compiled once, and kept in the cache."""

import ctypes
import functools
import logging
import platform
import subprocess
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor

from xlm.data.cache import Cache
from xlm.errors import StorageError
from xlm.nn.transformer import Block, Transformer

if TYPE_CHECKING:
    from xlm.nn.decode_step import KVCache

log = logging.getLogger(__name__)

_SOURCE = Path(__file__).with_suffix(".c")
# Not -march=native, since machines may share a cache. gcc's OpenMP threads are also torch's.
_COMMAND = ["gcc", "-O3", "-mavx2", "-mfma", "-fno-math-errno", "-fopenmp", "-shared", "-fPIC"]
_LANES = 8
# The most hypotheses for each kind of CPU. For more, torch's AVX-512 products have twice the lanes.
_MOST_ROWS = {"AVX2": sys.maxsize, "AVX512": 16}
_MOST_SLOTS = 2**16  # a thread's stack holds a score for each


@functools.cache
def load_kernel() -> Callable[..., None] | None:
    """Return the compiled function, or None where it cannot be built."""

    def build(folder: Path) -> None:
        command = [*_COMMAND, str(_SOURCE), "-o", str(folder / "step.so"), "-lm"]
        subprocess.run(command, check=True, capture_output=True, stdin=subprocess.DEVNULL)

    if sys.platform != "linux" or torch.backends.cpu.get_cpu_capability() not in _MOST_ROWS:
        return None
    try:
        key = [_COMMAND, _SOURCE.read_text("utf-8"), platform.libc_ver()]
        function = ctypes.CDLL(str(Cache().entry("kernel", key, build) / "step.so")).decode_step
    except (OSError, StorageError, subprocess.CalledProcessError) as error:
        log.debug("Decoding without the compiled step: %s", error)
        return None
    function.argtypes, function.restype = [*[ctypes.c_void_p] * 11, ctypes.c_float], None
    return function


def _weights(block: Block) -> list[Tensor]:
    """Return them in the order of the C struct."""
    attention, feed_forward = block.attention, block.feed_forward
    modules = (
        block.attention_norm, attention.query, attention.key, attention.value, attention.output,
        block.feed_forward_norm, feed_forward.gate, feed_forward.up, feed_forward.down,
    )  # fmt: skip
    return [cast(Tensor, module.weight) for module in modules]


def _array(numbers: Iterable[int]) -> "ctypes.Array[ctypes.c_long]":
    listed = list(numbers)
    return (ctypes.c_long * len(listed))(*listed)


class CompiledDecodeStep:
    """`FastDecodeStep` in one call. Each call overwrites the previous logits."""

    def __init__(self, transformer: Transformer, cache: "KVCache") -> None:
        self._transformer, self._cache = transformer, cache
        weights = [weight for block in transformer.layers for weight in _weights(block)]
        weights += [
            transformer.norm.weight,
            transformer.output_weight,
            transformer.inv_freq.float(),
        ]
        self._weights = [weight.contiguous() for weight in weights]
        addresses = [weight.data_ptr() for weight in self._weights]
        self._blocks, self._others = _array(addresses[:-3]), addresses[-3:]
        self._scratch = self._logits = torch.empty(0)

    @staticmethod
    def suits(transformer: Transformer, cache: "KVCache") -> bool:
        """Whether the kernel can run this default block, whose prompts are in `cache`."""
        config, (_, rows, _, slots, _) = transformer.config, cache.layers[0].shape
        tensors = (*cache.layers, *transformer.parameters())
        return (
            all(each.is_cpu and each.dtype == torch.float32 for each in tensors)
            and config.head_dim % _LANES == config.gated_dim % _LANES == 0
            and config.vocab_size >= 4
            and slots <= _MOST_SLOTS
            and load_kernel() is not None
            and rows * cache.width <= _MOST_ROWS[torch.backends.cpu.get_cpu_capability()]
        )

    def __call__(
        self,
        tokens: Tensor,
        positions: Tensor,
        segments: Tensor | None,
        added: Tensor | None = None,
    ) -> Tensor:
        transformer, cache, (rows, width) = self._transformer, self._cache, tokens.shape
        config, kernel, mask = transformer.config, load_kernel(), cache.advance(width)
        slots = cache.layers[0].size(3)
        # C checks no bounds.
        assert kernel and mask is not None and mask.shape == (rows, 1, width, cache.filled)
        assert positions.shape == (rows, 1)
        x = transformer.embed(tokens, positions, segments, added)
        if self._logits.shape[:2] != tokens.shape:
            self._scratch = x.new_empty(5, rows * width, max(config.embed_dim, config.gated_dim))
            self._logits = x.new_empty(rows, width, config.vocab_size)
        sizes = (
            torch.get_num_threads(), config.layers, config.embed_dim, config.gated_dim,
            config.heads, config.vocab_size, rows, width, slots, cache.filled,
        )  # fmt: skip
        inputs = [each.contiguous() for each in (x, positions.long(), mask.float())]
        kernel(
            _array(sizes), self._blocks, _array(layer.data_ptr() for layer in cache.layers),
            *self._others,
            *(each.data_ptr() for each in (*inputs, self._scratch, self._logits)), config.norm_eps,
        )  # fmt: skip
        return self._logits
