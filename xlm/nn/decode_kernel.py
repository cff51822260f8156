"""The decoding step in C: kernels/decode.c."""

import ctypes
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from xlm.nn import kernels
from xlm.nn.attention import dense_mask
from xlm.nn.decode_step import Inputs, PlainStep
from xlm.nn.kv_cache import KVCache
from xlm.nn.transformer import Block, Transformer

_LANES = 8  # The kernel reads every inner width in vectors of this many floats,
_TILE_COLUMNS = 4  # and computes this many outputs at once.
_SCRATCH_BUFFERS = 5
_MAX_SLOTS = 2**16  # A thread's stack holds a score for each.
_MAX_PREFILL_TOKENS = 128  # For more, torch's overhead matters little.


class _Sizes(ctypes.Structure):
    """`Sizes` in the C file, which explains the fields."""

    _fields_ = (
        ("layers", ctypes.c_long),
        ("dim", ctypes.c_long),
        ("intermediate_size", ctypes.c_long),
        ("heads", ctypes.c_long),
        ("vocab_size", ctypes.c_long),
        ("rows", ctypes.c_long),
        ("stored_rows", ctypes.c_long),
        ("width", ctypes.c_long),
        ("slots", ctypes.c_long),
        ("filled", ctypes.c_long),
    )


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
        return (
            kernels.can_take(*transformer.parameters())
            and not torch.is_autocast_enabled("cpu")
            and config.head_dim % _LANES == 0
            and config.intermediate_size % _LANES == 0
            and config.vocab_size >= _TILE_COLUMNS
            and cache.slots <= _MAX_SLOTS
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
        rows, width, _ = x.shape
        # C checks no bounds.
        assert mask is not None
        assert mask.shape == (rows, 1, width, self.cache.filled)
        assert positions.shape == (rows, width)

        outputs = width if lengths is None else 1
        if self._buffer_shape != (rows, width, outputs):
            self._buffer_shape = (rows, width, outputs)
            widest = max(config.embed_dim, config.intermediate_size)
            self._scratch = x.new_empty(_SCRATCH_BUFFERS, rows * width, widest)
            self._logits = x.new_empty(rows, outputs, config.vocab_size)

        sizes = _Sizes(
            layers=config.layers,
            dim=config.embed_dim,
            intermediate_size=config.intermediate_size,
            heads=config.heads,
            vocab_size=config.vocab_size,
            rows=rows,
            stored_rows=self.cache.layers[0].size(1),
            width=width,
            slots=self.cache.slots,
            filled=self.cache.filled,
        )
        x = x.contiguous()
        positions = positions.long().contiguous()
        mask = mask.float().contiguous()
        kernels.call(
            "decode_step",
            sizes,
            self._blocks,
            _pointers(self.cache.layers),
            self.cache.stored_rows,
            self._final_norm,
            self._head,
            self._inv_freq,
            x,
            positions,
            mask,
            self._scratch,
            self._logits,
            lengths,
            float(config.norm_eps),
        )
        return self._logits
