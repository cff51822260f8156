"""A transformer block, in whichever architecture its config names."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from xlm.nn.attending import Sight, attend
from xlm.nn.cache import KVCache
from xlm.nn.config import TransformerConfig
from xlm.nn.layers import LayerNorm, Linear, RMSNorm, dropout
from xlm.nn.rotary import rotate_halves, rotate_pairs


@dataclass(frozen=True)
class Context:
    """What all layers of one call share."""

    turns: Tensor | None  # with cosine and sine on the last axis; None where positions are learned
    sight: Sight
    cache: KVCache | None


def make_norm(config: TransformerConfig) -> RMSNorm | LayerNorm:
    kind = RMSNorm if config.switches.norm == "rms" else LayerNorm
    return kind(config.embed_dim, config.norm_eps)


def _selected(x: Tensor, select: Tensor | None) -> Tensor:
    return x if select is None else x.flatten(0, 1).index_select(0, select)


class Attention(nn.Module):
    def __init__(self, config: TransformerConfig, layer: int) -> None:
        super().__init__()
        self.config, self.layer = config, layer
        width, bias = config.embed_dim, config.switches.bias or config.projection_bias
        shared = (config.shared_heads or config.heads) * config.head_dim
        self.query = Linear(width, width, bias)
        self.key = Linear(width, shared, bias)
        self.value = Linear(width, shared, bias)
        self.output = Linear(width, width, config.switches.bias)

    def projection(self) -> Tensor:
        """The default block's query, key and value weights as one matrix.

        The two halves of each query and key are interleaved. That changes no score, and makes
        each rotary pair one complex number, which a single product turns.
        """
        width, heads = self.config.embed_dim, self.config.heads
        interleaved = (
            linear.weight.view(heads, 2, -1, width).transpose(1, 2).reshape(width, width)
            for linear in (self.query, self.key)
        )
        return torch.cat([*interleaved, self.value.weight])

    def _project(self, x: Tensor, turns: Tensor | None) -> tuple[Tensor, ...]:
        """Queries, keys and values [batch, time, heads, head_dim]."""
        layers = self.query, self.key, self.value
        if turns is None or not self.config.is_fused:
            projected = [linear(x) for linear in layers]
        elif torch.compiler.is_compiling():  # which has no complex numbers, and needs none
            projected = [*F.linear(x, torch.cat([linear.weight for linear in layers])).chunk(3, -1)]
        else:
            return rotate_pairs(F.linear(x, self.projection()), turns).unbind(2)
        queries, keys, values = (p.unflatten(-1, (-1, self.config.head_dim)) for p in projected)
        if turns is None:
            return queries, keys, values
        return rotate_halves(queries, turns), rotate_halves(keys, turns), values

    def forward(self, x: Tensor, context: Context, select: Tensor | None = None) -> Tensor:
        queries, keys, values = (part.transpose(1, 2) for part in self._project(x, context.turns))
        if context.cache is not None:
            keys, values = context.cache.store(self.layer, torch.stack([keys, values]))
        rate = self.training * self.config.attention_dropout
        mixed = attend(queries, keys, values, context.sight, rate)
        result: Tensor = self.output(_selected(mixed.reshape(x.shape), select))
        return result


class FeedForward(nn.Module):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.dropout, self.activation = config.activation_dropout, config.switches.activation
        width, inner, bias = config.embed_dim, config.gated_dim, config.switches.bias
        if self.activation == "swiglu":
            self.gate = Linear(width, inner, bias)
        self.up = Linear(width, inner, bias)
        self.down = Linear(inner, width, bias)

    def forward(self, x: Tensor) -> Tensor:
        if self.activation == "swiglu":
            inner = F.silu(self.gate(x)) * self.up(x)
        else:
            inner = F.gelu(self.up(x), approximate="none" if self.activation == "gelu" else "tanh")
        result: Tensor = self.down(dropout(inner, self.training * self.dropout))
        return result


class Block(nn.Module):
    def __init__(self, config: TransformerConfig, layer: int) -> None:
        super().__init__()
        self.dropout, self.post_norm = config.dropout, config.switches.post_norm
        self.attention_norm = make_norm(config)
        self.attention = Attention(config, layer)
        self.feed_forward_norm = make_norm(config)
        self.feed_forward = FeedForward(config)

    def forward(self, x: Tensor, context: Context, select: Tensor | None = None) -> Tensor:
        rate = self.training * self.dropout
        if self.post_norm:
            attended = self.attention(x, context, select)
            x = self.attention_norm(_selected(x, select) + dropout(attended, rate))
            normed: Tensor = self.feed_forward_norm(x + dropout(self.feed_forward(x), rate))
            return normed
        attended = self.attention(self.attention_norm(x), context, select)
        x = _selected(x, select) + dropout(attended, rate)
        return x + dropout(self.feed_forward(self.feed_forward_norm(x)), rate)
