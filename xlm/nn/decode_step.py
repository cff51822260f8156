"""One step of incremental decoding: the model's own `forward`, and a faster one in torch.

A step is too small to hide torch's per-call overhead, and a CPU multiplies a few rows by a wide
matrix slowly. So `TorchStep` makes few calls, and splits each matrix into narrow parts that one
batched matmul spreads over the cores. The price is a copy of the matrices that follow a norm.
It serves the machines that cannot build the step of `decode_kernel`, which is faster still.

Both fast steps restate the default block, so they are only for a model that `stock` has passed.
"""

import dataclasses
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from xlm.nn.kv_cache import KVCache
from xlm.nn.ops import WEIGHT_PARTS, multiply_by_parts, split_weight
from xlm.nn.transformer import Block, Transformer


@dataclass(frozen=True)
class Inputs:
    """Tokens [rows, time], with what `Transformer.embed` adds to them.

    After the prompts, the tokens are [rows, hypotheses] and the rest has one entry a row.
    """

    tokens: Tensor
    positions: Tensor
    segments: Tensor | None = None
    added: Tensor | None = None

    def embedded_by(self, transformer: Transformer) -> Tensor:
        return transformer.embed(self.tokens, self.positions, self.segments, self.added)

    def __getitem__(self, index: Tensor | tuple[Tensor, Tensor]) -> "Inputs":
        return Inputs(
            tokens=self.tokens[index],
            positions=self.positions[index],
            segments=None if self.segments is None else self.segments[index],
            added=None if self.added is None else self.added[index],
        )

    def followed_by(self, tokens: Tensor) -> "Inputs":
        """Return the next step's inputs: `tokens`, one position on."""
        return dataclasses.replace(self, tokens=tokens, positions=self.positions + 1)


class PlainStep:
    """Decoding by the model's own `forward`, with a KV cache."""

    def __init__(self, transformer: Transformer, cache: KVCache) -> None:
        self.transformer = transformer
        self.cache = cache

    def prefill(self, prompts: Inputs, prefix: Tensor, lengths: Tensor) -> Tensor:
        """Cache the right-padded prompts, and return the next tokens' logits [rows, 1, vocab]."""
        steps = torch.arange(prompts.tokens.size(1), device=lengths.device)
        hidden = self.transformer(
            **vars(prompts),
            prefix=prefix if prefix.any() else None,
            select=steps == lengths[:, None] - 1,
            cache=self.cache,
        )
        return self.transformer.logits(hidden)[:, None]

    def __call__(self, inputs: Inputs) -> Tensor:
        """Return the logits [rows, hypotheses, vocab]. The next call may overwrite them."""
        return self.transformer.logits(self.transformer(**vars(inputs), cache=self.cache))


def has_default_block(transformer: Transformer) -> bool:
    """Whether a stock model has the block that the fast steps restate, in 32 bits or more."""
    config = transformer.config
    if not config.is_plain_llama or transformer.adapter is not None:
        return False
    return transformer.layers[0].attention.output.weight.element_size() > 2


def _interleave_halves(x: Tensor, axis: int) -> Tensor:
    """Put each rotary pair side by side, where it is one complex number. No score changes."""
    return torch.stack(x.chunk(2, axis), axis + 1).flatten(axis, axis + 1)


@dataclass(frozen=True)
class _SplitMatrices:
    """A block's matrices in parts, with each RMSNorm's scales folded into the one after it."""

    query_key_value: Tensor  # a part for each head of the three
    output: Tensor
    gate_and_up: Tensor
    down: Tensor

    @classmethod
    def of(cls, block: Block, heads: int) -> "_SplitMatrices":
        attention = block.attention
        feed_forward = block.feed_forward
        width = attention.value.in_features
        projections = []
        for layer in (attention.query, attention.key):
            by_head = layer.weight.view(heads, -1, width)
            projections.append(_interleave_halves(by_head, axis=1).flatten(0, 1))
        query_key_value = torch.cat([*projections, attention.value.weight])
        gate_and_up = torch.cat([feed_forward.gate.weight, feed_forward.up.weight])
        # The step divides by a vector's length, which is √width times its root mean square.
        query_key_value *= width**0.5 * block.attention_norm.weight
        gate_and_up *= width**0.5 * block.feed_forward_norm.weight
        return cls(
            query_key_value=split_weight(query_key_value, 3 * heads),
            output=split_weight(attention.output.weight, 2),
            gate_and_up=split_weight(gate_and_up, 2),
            down=split_weight(feed_forward.down.weight, 2),
        )


class TorchStep(PlainStep):
    """The default block in as few calls of torch as possible."""

    def __init__(self, transformer: Transformer, cache: KVCache) -> None:
        super().__init__(transformer, cache)
        config = transformer.config
        self._blocks = [_SplitMatrices.of(block, config.heads) for block in transformer.layers]
        self._inv_freq = transformer.inv_freq()
        self._unit = torch.ones_like(self._inv_freq)
        # RMSNorm's epsilon, as the shortest length that a vector is divided by.
        self._least_length = self._unit.new_full((), (config.norm_eps * config.embed_dim) ** 0.5)
        self._final_scales = transformer.norm.weight * config.embed_dim**0.5

        divisible = config.vocab_size - config.vocab_size % WEIGHT_PARTS
        self._head = split_weight(transformer.output_weight[:divisible], WEIGHT_PARTS)
        self._rest_of_head = transformer.output_weight[divisible:].T
        # The logits' buffers are reused, since allocating them costs more than filling them.
        self._logit_parts = torch.empty(0)
        self._logits = torch.empty(0)

    def prefill(self, prompts: Inputs, prefix: Tensor, lengths: Tensor) -> Tensor:
        logits = super().prefill(prompts, prefix, lengths)
        for layer in self.cache.layers:
            keys = layer[0, :, :, : self.cache.filled]
            keys.copy_(_interleave_halves(keys, axis=3))  # The steps' queries are laid out so.
        return logits

    def __call__(self, inputs: Inputs) -> Tensor:
        rows, width = inputs.tokens.shape
        x = inputs.embedded_by(self.transformer).view(rows * width, -1)
        # A weight in two parts gives two halves of a vector. Adding them to this view adds to x.
        halves_of_x = x.view(rows * width, 2, -1).transpose(0, 1)
        turns = torch.polar(self._unit, inputs.positions[:, :, None] * self._inv_freq)
        by_head = (3, self.transformer.config.heads, rows, width, -1)
        mask = self.cache.advance(width)
        assert mask is not None
        mask = mask.to(x.dtype)  # A CPU misreads a float32 mask beside float64 queries.

        for layer, block in enumerate(self._blocks):
            projected = multiply_by_parts(self._normalize(x), block.query_key_value)
            torch.view_as_complex(projected.view(*by_head, 2)[:2]).mul_(turns)  # RoPE
            projected = projected.view(by_head).transpose(1, 2)  # [3, rows, heads, width, head_dim]
            keys, values = self.cache.store_stacked(layer, projected[1:])
            attended = F.scaled_dot_product_attention(projected[0], keys, values, mask)
            attended = attended.transpose(1, 2).reshape(x.shape)
            halves_of_x += multiply_by_parts(attended, block.output)

            gate, up = multiply_by_parts(self._normalize(x), block.gate_and_up).unbind()
            halves_of_x += multiply_by_parts(F.silu(gate, inplace=True).mul_(up), block.down)

        hidden = self._normalize(x).mul_(self._final_scales)
        return self._head_logits(hidden).view(rows, width, -1)

    def _normalize(self, x: Tensor) -> Tensor:
        return x.div(torch.linalg.vector_norm(x, dim=-1, keepdim=True).hypot_(self._least_length))

    def _head_logits(self, hidden: Tensor) -> Tensor:
        if len(self._logits) != len(hidden):
            self._logit_parts = hidden.new_empty(WEIGHT_PARTS, len(hidden), self._head.size(2))
            self._logits = hidden.new_empty(len(hidden), self.transformer.config.vocab_size)
        torch.bmm(hidden.expand(WEIGHT_PARTS, -1, -1), self._head, out=self._logit_parts)
        pieces = [*self._logit_parts.unbind(), hidden @ self._rest_of_head]
        return torch.cat(pieces, 1, out=self._logits)
