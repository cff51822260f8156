"""One decoding step: what `Transformer.forward` computes for a new token, in half the time.

A step is too small to hide the cost of each call into torch, and a CPU multiplies a few rows by a
wide matrix slowly. So it makes few calls, and views each matrix as narrow parts that one batched
product shares out among the cores. The price is a copy of the matrices that follow a norm.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from xlm.nn.blocks import Block
from xlm.nn.cache import KVCache
from xlm.nn.transformer import Transformer

_HEAD_PARTS = 8


def _in_parts(weight: Tensor, parts: int) -> Tensor:
    """[outputs, inputs] as [parts, inputs, outputs / parts]."""
    return weight.view(parts, len(weight) // parts, weight.size(1)).mT


def _times(x: Tensor, parts: Tensor) -> Tensor:
    return torch.bmm(x.expand(parts.size(0), -1, -1), parts)


def _matrices(block: Block) -> tuple[Tensor, ...]:
    """Those that follow a norm take in its scales, and leave it only rows of length 1 to make."""
    attention, feed_forward = block.attention, block.feed_forward
    root = attention.value.in_features**0.5
    gate_and_up = torch.cat([feed_forward.gate.weight, feed_forward.up.weight])
    return (
        _in_parts(
            attention.projection().mul_(root * block.attention_norm.weight),
            3 * attention.config.heads,
        ),
        _in_parts(attention.output.weight, 2),
        _in_parts(gate_and_up.mul_(root * block.feed_forward_norm.weight), 2),
        _in_parts(feed_forward.down.weight, 2),
    )


def stepper_for(
    transformer: Transformer, cache: KVCache
) -> Callable[[Tensor, Tensor, Tensor | None, Tensor | None], Tensor]:
    def plain_step(
        tokens: Tensor, positions: Tensor, segments: Tensor | None, added: Tensor | None
    ) -> Tensor:
        hidden = transformer(
            tokens, positions=positions, segments=segments, added=added, cache=cache
        )
        return transformer.logits(hidden)

    is_default = transformer.config.is_fused and transformer.adapter is None
    return Stepper(transformer, cache) if is_default else plain_step


class Stepper:
    """For the default block. Each call overwrites the logits of the last."""

    def __init__(self, transformer: Transformer, cache: KVCache) -> None:
        self._transformer, self._cache, config = transformer, cache, transformer.config
        self._floor = transformer.speeds.new_tensor((config.norm_eps * config.embed_dim) ** 0.5)
        self._layers = [_matrices(block) for block in transformer.layers]
        self._last_scales = transformer.norm.weight * config.embed_dim**0.5
        even = config.vocab_size - config.vocab_size % _HEAD_PARTS
        self._head = _in_parts(transformer.output_weight[:even], _HEAD_PARTS)
        self._rest_of_head = transformer.output_weight[even:].T
        self._parts = self._whole = torch.empty(0, 0)

    def _unit(self, x: Tensor) -> Tensor:
        return x.div(torch.linalg.vector_norm(x, dim=-1, keepdim=True).hypot_(self._floor))

    def __call__(
        self,
        tokens: Tensor,
        positions: Tensor,
        segments: Tensor | None,
        added: Tensor | None = None,
    ) -> Tensor:
        """Logits after `tokens` [rows, hypotheses]; `positions` and `segments` are [rows, 1]."""
        transformer, cache, (rows, width) = self._transformer, self._cache, tokens.shape
        x = transformer.embed(tokens, positions, segments, added).view(rows * width, -1)
        halves = x.view(rows * width, 2, -1).transpose(0, 1)  # a view, so adding to it adds to x
        turns = torch.view_as_complex(transformer.turns(positions)).permute(2, 3, 0, 1, 4)
        split = (3, transformer.config.heads, rows, width, -1)
        mask = cache.advance(width)
        for layer, (projection, output, gate_and_up, down) in enumerate(self._layers):
            projected = _times(self._unit(x), projection)
            torch.view_as_complex(projected.view(*split, 2)).mul_(turns)
            projected = projected.view(split).transpose(1, 2)  # [3, rows, heads, width, head_dim]
            keys, values = cache.store(layer, projected[1:])
            mixed = F.scaled_dot_product_attention(projected[0], keys, values, mask)
            halves += _times(mixed.transpose(1, 2).reshape(x.shape), output)
            gate, up = _times(self._unit(x), gate_and_up).unbind()
            halves += _times(F.silu(gate, inplace=True).mul_(up), down)
        return self._logits(self._unit(x).mul_(self._last_scales)).view(rows, width, -1)

    def _logits(self, hidden: Tensor) -> Tensor:
        """In the same memory at each step: new blocks this large cost more than filling them."""
        if self._parts.size(1) != len(hidden):
            self._parts = hidden.new_empty(_HEAD_PARTS, len(hidden), self._head.size(2))
            self._whole = hidden.new_empty(len(hidden), self._transformer.config.vocab_size)
        torch.bmm(hidden.expand(_HEAD_PARTS, -1, -1), self._head, out=self._parts)
        return torch.cat([*self._parts.unbind(), hidden @ self._rest_of_head], 1, out=self._whole)
