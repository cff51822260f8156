"""The decoding step in C, for Linux on x86 with gcc: compiled once, and kept in the cache."""

import ctypes
import functools
import logging
import platform
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import cast

import torch
from torch import Tensor

from xlm.data.cache import Cache
from xlm.errors import StorageError
from xlm.nn.attention import dense_mask
from xlm.nn.decode_step import Inputs, PlainStep
from xlm.nn.kv_cache import KVCache
from xlm.nn.transformer import Block, Transformer

log = logging.getLogger(__name__)

_SOURCE = Path(__file__).with_suffix(".c")
# Not -march=native, since machines may share a cache. gcc's OpenMP threads are also torch's.
_COMMAND = ["gcc", "-O3", "-mavx2", "-mfma", "-fno-math-errno", "-fopenmp", "-shared", "-fPIC"]
_LANES = 8  # The kernel reads every inner width in vectors of this many floats,
_TILE_COLUMNS = 4  # and computes this many outputs at once.
_SCRATCH_BUFFERS = 5
# The most hypotheses for each kind of CPU. For more, torch's AVX-512 products have twice the lanes.
_MAX_HYPOTHESES = {"AVX2": sys.maxsize, "AVX512": 16}
_MAX_SLOTS = 2**16  # A thread's stack holds a score for each.
_MAX_PREFILL_TOKENS = 128  # For more, torch's overhead matters little.


class _Sizes(ctypes.Structure):
    """`Sizes` in the C file, which explains the fields."""

    _fields_ = (
        ("threads", ctypes.c_long),
        ("layers", ctypes.c_long),
        ("dim", ctypes.c_long),
        ("intermediate_size", ctypes.c_long),
        ("heads", ctypes.c_long),
        ("vocab_size", ctypes.c_long),
        ("rows", ctypes.c_long),
        ("width", ctypes.c_long),
        ("slots", ctypes.c_long),
        ("filled", ctypes.c_long),
    )


@functools.cache
def load_kernel() -> Callable[..., None] | None:
    """Return the compiled function, or None where it cannot be built."""
    if sys.platform != "linux" or torch.backends.cpu.get_cpu_capability() not in _MAX_HYPOTHESES:
        return None
    try:
        key = [_COMMAND, _SOURCE.read_text("utf-8"), platform.libc_ver()]
        folder = Cache().entry("kernel", key, _build)
        function = ctypes.CDLL(str(folder / "step.so")).decode_step
    except (OSError, StorageError, subprocess.CalledProcessError) as error:
        log.debug("Decoding without the compiled step: %s", error)
        return None
    function.argtypes = [ctypes.c_void_p] * 12 + [ctypes.c_float]
    function.restype = None
    return function


def _build(folder: Path) -> None:
    command = [*_COMMAND, str(_SOURCE), "-o", str(folder / "step.so"), "-lm"]
    subprocess.run(command, check=True, capture_output=True, stdin=subprocess.DEVNULL)


def _block_weights(block: Block) -> list[Tensor]:
    """Return them in the order of `Block` in the C file."""
    layers = (
        block.attention_norm,
        block.attention.query,
        block.attention.key,
        block.attention.value,
        block.attention.output,
        block.feed_forward_norm,
        block.feed_forward.gate,
        block.feed_forward.up,
        block.feed_forward.down,
    )
    return [cast(Tensor, layer.weight).contiguous() for layer in layers]


def _pointers(tensors: Sequence[Tensor]) -> "ctypes.Array[ctypes.c_void_p]":
    addresses = [tensor.data_ptr() for tensor in tensors]
    return (ctypes.c_void_p * len(addresses))(*addresses)


class KernelStep(PlainStep):
    """The default block in one call of C."""

    def __init__(self, transformer: Transformer, cache: KVCache) -> None:
        super().__init__(transformer, cache)
        # C gets bare addresses, so these tensors must stay alive.
        self._weights: list[Tensor] = []
        for block in transformer.layers:
            self._weights += _block_weights(block)
        self._blocks = _pointers(self._weights)
        self._final_norm = transformer.norm.weight.contiguous()
        self._head = transformer.output_weight.contiguous()
        self._inv_freq = transformer.inv_freq()

        self._buffer_shape: tuple[int, ...] = ()
        self._scratch = torch.empty(0)
        self._logits = torch.empty(0)

    @staticmethod
    def suits(transformer: Transformer, cache: KVCache) -> bool:
        """Whether the kernel can run this default block, and is the faster step for it."""
        config = transformer.config
        for parameter in transformer.parameters():
            if not parameter.is_cpu or parameter.dtype != torch.float32:
                return False
        return (
            not torch.is_autocast_enabled("cpu")
            and config.head_dim % _LANES == 0
            and config.intermediate_size % _LANES == 0
            and config.vocab_size >= _TILE_COLUMNS
            and cache.slots <= _MAX_SLOTS
            and load_kernel() is not None
            and cache.rows * cache.width <= _MAX_HYPOTHESES[torch.backends.cpu.get_cpu_capability()]
        )

    def prefill(self, prompts: Inputs, prefix: Tensor, lengths: Tensor) -> Tensor:
        if prompts.tokens.numel() > _MAX_PREFILL_TOKENS:
            return super().prefill(prompts, prefix, lengths)
        config = self.transformer.config
        rows, time = prompts.tokens.shape
        assert not self.cache.filled and 0 < lengths.min() <= lengths.max() <= time
        x = prompts.embedded_by(self.transformer)
        shape = (config.layers, 2, rows, config.heads, self.cache.slots, config.head_dim)
        self.cache.layers = list(x.new_empty(shape).unbind())
        self.cache.advance(time)
        mask = dense_mask(prefix, None, time, x).bias
        return self._run(x, prompts.positions, mask, lengths.long().contiguous())

    def __call__(self, inputs: Inputs) -> Tensor:
        width = inputs.tokens.size(1)
        positions = inputs.positions if width == 1 else inputs.positions.expand(-1, width)
        x = inputs.embedded_by(self.transformer)
        return self._run(x, positions, self.cache.advance(width), lengths=None)

    def _run(
        self, x: Tensor, positions: Tensor, mask: Tensor | None, lengths: Tensor | None
    ) -> Tensor:
        """Return the logits of all of `x` [rows, width, dim] or, given `lengths`, of the last."""
        config = self.transformer.config
        kernel = load_kernel()
        rows, width, _ = x.shape
        # C checks no bounds.
        assert kernel is not None and mask is not None
        assert mask.shape == (rows, 1, width, self.cache.filled)
        assert positions.shape == (rows, width)

        outputs = width if lengths is None else 1
        if self._buffer_shape != (rows, width, outputs):
            self._buffer_shape = (rows, width, outputs)
            widest = max(config.embed_dim, config.intermediate_size)
            self._scratch = x.new_empty(_SCRATCH_BUFFERS, rows * width, widest)
            self._logits = x.new_empty(rows, outputs, config.vocab_size)

        sizes = _Sizes(
            threads=torch.get_num_threads(),
            layers=config.layers,
            dim=config.embed_dim,
            intermediate_size=config.intermediate_size,
            heads=config.heads,
            vocab_size=config.vocab_size,
            rows=rows,
            width=width,
            slots=self.cache.slots,
            filled=self.cache.filled,
        )
        x = x.contiguous()
        positions = positions.long().contiguous()
        mask = mask.float().contiguous()
        kernel(
            ctypes.byref(sizes),
            self._blocks,
            _pointers(self.cache.layers),
            self._final_norm.data_ptr(),
            self._head.data_ptr(),
            self._inv_freq.data_ptr(),
            x.data_ptr(),
            positions.data_ptr(),
            mask.data_ptr(),
            self._scratch.data_ptr(),
            self._logits.data_ptr(),
            None if lengths is None else lengths.data_ptr(),
            config.norm_eps,
        )
        return self._logits
