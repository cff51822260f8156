"""Incremental decoding: the KV cache, and a step that takes half the time of `Transformer.forward`.

A step is too small to hide the cost of each call into torch, and a CPU multiplies a few rows by a
wide matrix slowly. So it makes few calls, and views each matrix as narrow parts that one batched
multiplication shares out among the cores. The price is a copy of the matrices that follow a norm.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from xlm.nn.transformer import Block, Transformer

_HEAD_PARTS = 8


class KVCache:
    """Preallocated slots for keys and values: the right-padded prompts, then `width` a step.

    A row holds all `width` hypotheses of one prompt, and a mask says which slots each of them
    sees. So they share the prompt's slots, and a beam changes places without copying any.
    With a `window`, a token sees only that many tokens, as it did in training.
    """

    def __init__(
        self, lengths: Tensor, new_tokens: int, width: int = 1, window: int | None = None
    ) -> None:
        self.filled = 0
        self._width, self._window, self._longest = width, window, int(lengths.max())
        slots = torch.arange(self._longest + width * new_tokens, device=lengths.device)
        is_new = slots >= self._longest
        # [batch, slots] the step that writes each slot; the prompts' count back from -1.
        self._steps = torch.where(
            is_new, (slots - self._longest) // width, slots - lengths[:, None]
        )
        is_own = (slots - self._longest) % width == torch.arange(width, device=slots.device)[
            :, None
        ]
        seen = torch.where(is_new, is_own, self._steps[:, None] < 0)
        self._mask = torch.where(seen, 0.0, -torch.inf)  # [batch, width, slots]
        self._layers: list[Tensor] = []  # each [2, batch, heads, slots, head_dim]

    def advance(self, steps: int) -> Tensor | None:
        """Claim the next slots. After the prompts, return what the new tokens see."""
        start, self.filled = self.filled, self.filled + steps
        if start == 0:
            return None
        step = (start - self._longest) // self._width
        if self._window and self._longest + step >= self._window:
            self._mask.masked_fill_(self._steps[:, None] <= step - self._window, -torch.inf)
        return self._mask[:, None, :, : self.filled]

    def store(self, layer: int, new: Tensor) -> tuple[Tensor, ...]:
        """Add a layer's keys and values [2, batch, heads, steps, head_dim]; return all so far."""
        if layer == len(self._layers):
            self._layers.append(new.new_empty(*new.shape[:3], self._mask.size(2), new.size(4)))
        stored, steps = self._layers[layer], new.size(3)
        stored.narrow(3, self.filled - steps, steps).copy_(new)
        return stored.narrow(3, 0, self.filled).unbind()

    def follow(self, parents: Tensor) -> None:
        """Let each hypothesis go on from the one of its row that `parents` [batch, width] names."""
        past = self._mask[:, :, : self.filled]
        past.copy_(past.gather(1, parents[:, :, None].expand_as(past)))

    def select(self, rows: Tensor) -> None:
        """Keep only these rows."""
        self._steps, self._mask = self._steps[rows], self._mask[rows]
        for layer, old in enumerate(self._layers):
            new = old.new_empty(2, len(rows), *old.shape[2:])
            new[:, :, :, : self.filled] = old[:, rows, :, : self.filled]
            self._layers[layer] = new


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


def decode_step(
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
    return FastDecodeStep(transformer, cache) if is_default else plain_step


class FastDecodeStep:
    """For the default block. Each call overwrites the logits of the last."""

    def __init__(self, transformer: Transformer, cache: KVCache) -> None:
        self._transformer, self._cache, config = transformer, cache, transformer.config
        self._floor = transformer.inv_freq.new_tensor((config.norm_eps * config.embed_dim) ** 0.5)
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
        freqs_cis = torch.view_as_complex(transformer.freqs_cis(positions)).permute(2, 3, 0, 1, 4)
        split = (3, transformer.config.heads, rows, width, -1)
        mask = cache.advance(width)
        for layer, (projection, output, gate_and_up, down) in enumerate(self._layers):
            projected = _times(self._unit(x), projection)
            torch.view_as_complex(projected.view(*split, 2)).mul_(freqs_cis)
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
