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
from xlm.nn.attention import dense_mask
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
MOST_PREFILL = 128  # tokens; for more, torch's overhead matters little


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
    function.argtypes, function.restype = [*[ctypes.c_void_p] * 12, ctypes.c_float], None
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
        self._transformer, self._cache, self._kernel = transformer, cache, load_kernel()
        weights = [weight for block in transformer.layers for weight in _weights(block)]
        weights += [
            transformer.norm.weight,
            transformer.output_weight,
            transformer.inv_freq.float(),
        ]
        self._weights = [weight.contiguous() for weight in weights]
        addresses = [weight.data_ptr() for weight in self._weights]
        self._blocks, self._others = _array(addresses[:-3]), addresses[-3:]
        self._shape: tuple[int, ...] = ()  # that the buffers are made for
        self._scratch = self._logits = torch.empty(0)

    @staticmethod
    def suits(transformer: Transformer, cache: "KVCache") -> bool:
        """Whether the kernel can run this default block."""
        config, (rows, width, slots) = transformer.config, cache.shape
        return (
            all(each.is_cpu and each.dtype == torch.float32 for each in transformer.parameters())
            and not torch.is_autocast_enabled("cpu")
            and config.head_dim % _LANES == config.intermediate_size % _LANES == 0
            and config.vocab_size >= 4
            and slots <= _MOST_SLOTS
            and load_kernel() is not None
            and rows * width <= _MOST_ROWS[torch.backends.cpu.get_cpu_capability()]
        )

    def prefill(self, x: Tensor, positions: Tensor, prefix: Tensor, lengths: Tensor) -> Tensor:
        """Cache the embedded prompts [rows, time, dim], and return their next tokens' logits."""
        config, cache, (rows, time, _) = self._transformer.config, self._cache, x.shape
        assert not cache.filled and 0 < lengths.min() <= lengths.max() <= time
        shape = config.layers, 2, rows, config.heads, cache.shape[2], config.head_dim
        cache.layers = list(x.new_empty(shape).unbind())
        cache.advance(time)
        mask = dense_mask(prefix, None, time, x).bias
        return self._run(x, positions, mask, lengths.long().contiguous())

    def __call__(
        self,
        tokens: Tensor,
        positions: Tensor,
        segments: Tensor | None,
        added: Tensor | None = None,
    ) -> Tensor:
        x, width = self._transformer.embed(tokens, positions, segments, added), tokens.size(1)
        positions = positions if width == 1 else positions.expand(-1, width)
        return self._run(x, positions, self._cache.advance(width), None)

    def _run(
        self, x: Tensor, positions: Tensor, mask: Tensor | None, lengths: Tensor | None
    ) -> Tensor:
        config, cache, (rows, width, _) = self._transformer.config, self._cache, x.shape
        shape = rows, width, width if lengths is None else 1
        # C checks no bounds.
        assert self._kernel and mask is not None and mask.shape == (rows, 1, width, cache.filled)
        assert positions.shape == (rows, width)
        if self._shape != shape:
            self._scratch = x.new_empty(
                5, rows * width, max(config.embed_dim, config.intermediate_size)
            )
            self._shape, self._logits = shape, x.new_empty(rows, shape[2], config.vocab_size)
        sizes = (
            torch.get_num_threads(), config.layers, config.embed_dim, config.intermediate_size,
            config.heads, config.vocab_size, rows, width, cache.shape[2], cache.filled,
        )  # fmt: skip
        inputs = [each.contiguous() for each in (x, positions.long(), mask.float())]
        self._kernel(
            _array(sizes), self._blocks, _array(layer.data_ptr() for layer in cache.layers),
            *self._others, *(each.data_ptr() for each in (*inputs, self._scratch, self._logits)),
            None if lengths is None else lengths.data_ptr(), config.norm_eps,
        )  # fmt: skip
        return self._logits
