"""Incremental decoding: the KV cache, and a step that takes half the time of `Transformer.forward`.

A step is too small to hide torch's per-call overhead, and a CPU multiplies a few rows by a wide
matrix slowly. So the step makes few calls, and splits each matrix into narrow parts that one
batched matmul spreads over the cores. The price is a copy of the matrices that follow a norm.
Where it can be built, the step of `decode_kernel` is faster still.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from xlm.nn.decode_kernel import CompiledDecodeStep
from xlm.nn.transformer import Block, Transformer

_HEAD_PARTS = 8


class KVCache:
    """Preallocated slots for keys and values: the right-padded prompts, then `width` per step.

    A row holds all `width` hypotheses of one prompt, and an attention mask gives each its
    slots. So they share the prompt's slots, and beams are reordered without copying any.
    With a sliding `window`, a token attends to only that many tokens, as it did in training.
    """

    def __init__(
        self, lengths: Tensor, new_tokens: int, width: int = 1, window: int | None = None
    ) -> None:
        self.filled = 0
        self.width, self._window, self._longest = width, window, int(lengths.max())
        slots = torch.arange(self._longest + width * new_tokens, device=lengths.device)
        is_new = slots >= self._longest
        # [batch, slots] the step that writes each slot; prompt slots count back from -1.
        self._steps = torch.where(
            is_new, (slots - self._longest) // width, slots - lengths[:, None]
        )
        beams = torch.arange(width, device=slots.device)[:, None]
        is_own = (slots - self._longest) % width == beams
        allowed = torch.where(is_new, is_own, self._steps[:, None] < 0)
        self._mask = torch.where(allowed, 0.0, -torch.inf)  # [batch, width, slots]
        self.layers: list[Tensor] = []  # each [2, batch, heads, slots, head_dim]

    @property
    def shape(self) -> torch.Size:
        """[batch, width, slots]"""
        return self._mask.shape

    def advance(self, steps: int) -> Tensor | None:
        """Claim the next slots. Return the new tokens' attention mask, or None for the prefill."""
        start, self.filled = self.filled, self.filled + steps
        if start == 0:
            return None
        step = (start - self._longest) // self.width
        if self._window and self._longest + step >= self._window:
            self._mask.masked_fill_(self._steps[:, None] <= step - self._window, -torch.inf)
        return self._mask[:, None, :, : self.filled]

    def within(self, reach: int) -> Tensor:
        """Return the last step's mask for a local layer, which sees `reach` earlier tokens."""
        step = (self.filled - self._longest) // self.width - 1
        mask = self._mask.masked_fill(self._steps[:, None] < step - reach, -torch.inf)
        return mask[:, None, :, : self.filled]

    def store(self, layer: int, new: Tensor) -> tuple[Tensor, ...]:
        """Add a layer's keys and values [2, batch, heads, steps, head_dim]; return all so far."""
        if layer == len(self.layers):
            self.layers.append(new.new_empty(*new.shape[:3], self._mask.size(2), new.size(4)))
        stored, steps = self.layers[layer], new.size(3)
        stored.narrow(3, self.filled - steps, steps).copy_(new)
        return stored.narrow(3, 0, self.filled).unbind()

    def follow(self, parents: Tensor) -> None:
        """Reorder the beams: each continues the hypothesis given by `parents` [batch, width]."""
        past = self._mask[:, :, : self.filled]
        past.copy_(past.gather(1, parents[:, :, None].expand_as(past)))

    def select(self, rows: Tensor) -> None:
        """Keep only these rows."""
        self._steps, self._mask = self._steps[rows], self._mask[rows]
        for layer, old in enumerate(self.layers):
            new = old.new_empty(2, len(rows), *old.shape[2:])
            new[:, :, :, : self.filled] = old[:, rows, :, : self.filled]
            self.layers[layer] = new


def _in_parts(weight: Tensor, parts: int) -> Tensor:
    """View a weight [outputs, inputs] as [parts, inputs, outputs / parts]."""
    return weight.view(parts, len(weight) // parts, weight.size(1)).mT


def _matmul(x: Tensor, parts: Tensor) -> Tensor:
    return torch.bmm(x.expand(parts.size(0), -1, -1), parts)


def _matrices(block: Block) -> tuple[Tensor, ...]:
    """Return a block's matrices, with each RMSNorm's scale folded into the one that follows it."""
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
    is_default &= transformer.layers[0].attention.output.weight.element_size() > 2
    if not is_default:
        return plain_step
    is_compiled = CompiledDecodeStep.suits(transformer, cache)
    return (CompiledDecodeStep if is_compiled else FastDecodeStep)(transformer, cache)


class FastDecodeStep:
    """A fused decoding step for the default block. Each call overwrites the previous logits."""

    def __init__(self, transformer: Transformer, cache: KVCache) -> None:
        self._transformer, self._cache, config = transformer, cache, transformer.config
        self._floor = transformer.inv_freq.new_tensor((config.norm_eps * config.embed_dim) ** 0.5)
        self._layers = [_matrices(block) for block in transformer.layers]
        self._last_scales = transformer.norm.weight * config.embed_dim**0.5
        even = config.vocab_size - config.vocab_size % _HEAD_PARTS
        self._head = _in_parts(transformer.output_weight[:even], _HEAD_PARTS)
        self._rest_of_head = transformer.output_weight[even:].T
        self._parts = self._whole = torch.empty(0, 0)

    def _normalize(self, x: Tensor) -> Tensor:
        return x.div(torch.linalg.vector_norm(x, dim=-1, keepdim=True).hypot_(self._floor))

    def __call__(
        self,
        tokens: Tensor,
        positions: Tensor,
        segments: Tensor | None,
        added: Tensor | None = None,
    ) -> Tensor:
        """Return logits for `tokens` [rows, beams]; `positions` and `segments` are [rows, 1]."""
        transformer, cache, (rows, width) = self._transformer, self._cache, tokens.shape
        x = transformer.embed(tokens, positions, segments, added).view(rows * width, -1)
        halves = x.view(rows * width, 2, -1).transpose(0, 1)  # a view, so adding to it adds to x
        freqs_cis = torch.view_as_complex(transformer.freqs_cis(positions)).permute(2, 3, 0, 1, 4)
        split = (3, transformer.config.heads, rows, width, -1)
        mask = cache.advance(width)
        for layer, (projection, output, gate_and_up, down) in enumerate(self._layers):
            projected = _matmul(self._normalize(x), projection)
            torch.view_as_complex(projected.view(*split, 2)).mul_(freqs_cis)
            projected = projected.view(split).transpose(1, 2)  # [3, rows, heads, width, head_dim]
            keys, values = cache.store(layer, projected[1:])
            attended = F.scaled_dot_product_attention(projected[0], keys, values, mask)
            halves += _matmul(attended.transpose(1, 2).reshape(x.shape), output)
            gate, up = _matmul(self._normalize(x), gate_and_up).unbind()
            halves += _matmul(F.silu(gate, inplace=True).mul_(up), down)
        return self._logits(self._normalize(x).mul_(self._last_scales)).view(rows, width, -1)

    def _logits(self, hidden: Tensor) -> Tensor:
        """Compute the logits in reused buffers, since allocating them costs more than filling."""
        if self._parts.size(1) != len(hidden):
            self._parts = hidden.new_empty(_HEAD_PARTS, len(hidden), self._head.size(2))
            self._whole = hidden.new_empty(len(hidden), self._transformer.config.vocab_size)
        torch.bmm(hidden.expand(_HEAD_PARTS, -1, -1), self._head, out=self._parts)
        return torch.cat([*self._parts.unbind(), hidden @ self._rest_of_head], 1, out=self._whole)
