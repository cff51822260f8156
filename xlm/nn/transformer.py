"""One transformer for every task. Who may attend to whom is an argument of the call.

The block is Llama's: RMSNorm before each sub-layer and at the end, half-split rotary positions,
SwiGLU, no biases. Anything added to it would stop its weights from loading elsewhere.
"""

from dataclasses import dataclass
from functools import lru_cache, partial
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from xlm.nn.cache import KVCache
from xlm.nn.first_weights import set_first_weights
from xlm.nn.layers import RMSNorm, dropout


@dataclass(frozen=True)
class TransformerConfig:
    vocab_size: int
    embed_dim: int
    gated_dim: int
    layers: int
    heads: int
    segments: int = 0  # rows of the additive segment (language) table; 0 is no table
    tied_embed: bool = True
    dropout: float = 0.0
    attention_dropout: float = 0.0
    activation_dropout: float = 0.0
    rotary_base: float = 10_000.0
    norm_eps: float = 1e-5

    @property
    def embed_std(self) -> float:
        """Gives a tied head first logits of deviation near 1, at any width."""
        return float(0.1 * (128 / self.embed_dim) ** 0.5)


@dataclass(frozen=True)
class _Context:
    """What all layers of one call share."""

    turns: Tensor
    mask: Tensor | None  # [batch, 1, queries, keys], added to the scores
    causal: bool
    cache: KVCache | None


@lru_cache  # not a buffer, which casting the model would round
def _speeds(config: TransformerConfig, device: torch.device) -> Tensor:
    """Radians a position, [3, 1, head_dim / 2]: for queries, for keys, and none for values."""
    head_dim = config.embed_dim // config.heads
    speeds = config.rotary_base ** -(torch.arange(0, head_dim, 2, device=device) / head_dim)
    return torch.stack([speeds, speeds, 0 * speeds])[:, None]


def _rotate(x: Tensor, turns: Tensor) -> Tensor:
    """Projections [batch, time, 3 * dim], turned, as [batch, time, 3, heads, head_dim]."""
    exact = x.to(torch.promote_types(x.dtype, torch.float32))  # there is no complex bfloat16
    pairs = exact.view(*x.shape[:2], 3, -1, turns.size(-1), 2)
    turned = torch.view_as_real(torch.view_as_complex(pairs) * turns)
    return turned.flatten(4).to(x.dtype)


class Attention(nn.Module):
    def __init__(self, config: TransformerConfig, layer: int) -> None:
        super().__init__()
        self.layer, self.heads, self.dropout = layer, config.heads, config.attention_dropout
        self.query = nn.Linear(config.embed_dim, config.embed_dim, bias=False)
        self.key = nn.Linear(config.embed_dim, config.embed_dim, bias=False)
        self.value = nn.Linear(config.embed_dim, config.embed_dim, bias=False)
        self.output = nn.Linear(config.embed_dim, config.embed_dim, bias=False)

    def projection(self) -> Tensor:
        """Query, key and value weights as one matrix.

        The two halves of each query and key are interleaved. That changes no score, and makes
        each rotary pair one complex number, which a single product turns.
        """
        width = self.value.in_features
        interleaved = (
            linear.weight.view(self.heads, 2, -1, width).transpose(1, 2).reshape(width, width)
            for linear in (self.query, self.key)
        )
        return torch.cat([*interleaved, self.value.weight])

    def forward(self, x: Tensor, context: _Context, select: Tensor | None = None) -> Tensor:
        projected = _rotate(F.linear(x, self.projection()), context.turns)
        queries, keys, values = (part.transpose(1, 2) for part in projected.unbind(2))
        if context.cache is not None:
            keys, values = context.cache.store(self.layer, torch.stack([keys, values]))
        rate = self.dropout if self.training else 0.0
        mixed = F.scaled_dot_product_attention(
            queries, keys, values, context.mask, rate, is_causal=context.causal
        )
        result: Tensor = self.output(_selected(mixed.transpose(1, 2).reshape(x.shape), select))
        return result


def _selected(x: Tensor, select: Tensor | None) -> Tensor:
    return x if select is None else x.flatten(0, 1).index_select(0, select)


class FeedForward(nn.Module):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.dropout = config.activation_dropout
        self.gate = nn.Linear(config.embed_dim, config.gated_dim, bias=False)
        self.up = nn.Linear(config.embed_dim, config.gated_dim, bias=False)
        self.down = nn.Linear(config.gated_dim, config.embed_dim, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        gated = F.silu(self.gate(x)) * self.up(x)
        result: Tensor = self.down(dropout(gated, self.training * self.dropout))
        return result


class Block(nn.Module):
    def __init__(self, config: TransformerConfig, layer: int) -> None:
        super().__init__()
        self.dropout = config.dropout
        self.attention_norm = RMSNorm(config.embed_dim, config.norm_eps)
        self.attention = Attention(config, layer)
        self.feed_forward_norm = RMSNorm(config.embed_dim, config.norm_eps)
        self.feed_forward = FeedForward(config)

    def forward(self, x: Tensor, context: _Context, select: Tensor | None = None) -> Tensor:
        rate = self.training * self.dropout
        attended = self.attention(self.attention_norm(x), context, select)
        x = _selected(x, select) + dropout(attended, rate)
        return x + dropout(self.feed_forward(self.feed_forward_norm(x)), rate)


class Transformer(nn.Module):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.config = config
        table = partial(nn.Embedding, embedding_dim=config.embed_dim)
        self.embedding = table(config.vocab_size)
        self.segment_embedding = table(config.segments) if config.segments else None
        self.blocks = nn.ModuleList(Block(config, layer) for layer in range(config.layers))
        self.norm = RMSNorm(config.embed_dim, config.norm_eps)
        self.head = None if config.tied_embed else table(config.vocab_size)
        set_first_weights(self)

    @property
    def output_weight(self) -> Tensor:
        return (self.head or self.embedding).weight

    @property
    def device(self) -> torch.device:
        return self.embedding.weight.device

    @property
    def layers(self) -> list[Block]:
        """`blocks`, for a type checker."""
        return cast(list[Block], list(self.blocks))

    @property
    def speeds(self) -> Tensor:
        return _speeds(self.config, self.device)

    def embed(self, tokens: Tensor, segments: Tensor | None) -> Tensor:
        x: Tensor = self.embedding(tokens)
        if self.segment_embedding is not None and segments is not None:
            x = x + self.segment_embedding(segments)
        return x

    def turns(self, positions: Tensor) -> Tensor:
        """The rotations at `positions` [batch, time]: complex [batch, time, 3, 1, head_dim / 2]."""
        angles = positions[:, :, None, None, None] * self.speeds
        return torch.complex(angles.cos(), angles.sin())

    def logits(self, hidden: Tensor) -> Tensor:
        return F.linear(hidden, self.output_weight)

    def forward(
        self,
        tokens: Tensor,
        *,
        prefix: Tensor | None = None,
        positions: Tensor | None = None,
        segments: Tensor | None = None,
        select: Tensor | None = None,
        cache: KVCache | None = None,
    ) -> Tensor:
        """Hidden states [batch, time, dim] of right-padded `tokens` [batch, time].

        A token sees the tokens up to itself, and the first `prefix` [batch] tokens of its row.
        So no prefix is causal, a row's length is bidirectional, and a source's length is a
        prefix LM; and no row is ever left with nothing to see.

        With `select` [batch, time], only the states where it is true come back, as [n, dim],
        and the last block skips the others once it has attended.
        """
        x = dropout(self.embed(tokens, segments), self.training * self.config.dropout)
        context = self._context(tokens.size(1), prefix, positions, cache)
        chosen = None if select is None else select.flatten().nonzero()[:, 0].to(self.device)
        for layer, block in enumerate(self.blocks, start=1):
            x = block(x, context, chosen if layer == len(self.blocks) else None)
        hidden: Tensor = self.norm(x)
        return hidden

    def _context(
        self, time: int, prefix: Tensor | None, positions: Tensor | None, cache: KVCache | None
    ) -> _Context:
        if positions is None:
            positions = torch.arange(time, device=self.device)[None]
        mask = None if cache is None else cache.advance(time)
        if mask is None and prefix is not None and bool((prefix < time).any()):
            steps = torch.arange(time, device=self.device)
            in_prefix = steps < prefix.to(self.device)[:, None, None, None]
            mask = torch.where(in_prefix | (steps <= steps[:, None]), 0.0, -torch.inf)
        if mask is not None:  # a CPU misreads a float32 mask beside float64 queries
            mask = mask.to(self.embedding.weight.dtype)
        return _Context(self.turns(positions), mask, mask is None and prefix is None, cache)
