"""One transformer for every task. Who may attend to whom is an argument of the call.

The block is Llama's: RMSNorm before each sub-layer and at the end, half-split rotary positions,
SwiGLU, no biases. Anything added to it would stop its weights from loading elsewhere.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from xlm.nn.cache import KVCache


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

    cos: Tensor  # [batch or 1, time, 1, head_dim]
    sin: Tensor
    mask: Tensor | None  # [batch, 1, queries, keys]; True where a query sees a key
    causal: bool
    cache: KVCache | None


def _rotate(x: Tensor, context: _Context) -> Tensor:
    # The first half of `sin` is negated, so swapping halves completes the rotation.
    swapped = x.roll(x.size(-1) // 2, dims=-1)
    return torch.addcmul(x * context.cos, swapped, context.sin).to(x.dtype)


class Attention(nn.Module):
    def __init__(self, config: TransformerConfig, layer: int) -> None:
        super().__init__()
        self.layer, self.heads, self.dropout = layer, config.heads, config.attention_dropout
        self.query = nn.Linear(config.embed_dim, config.embed_dim, bias=False)
        self.key = nn.Linear(config.embed_dim, config.embed_dim, bias=False)
        self.value = nn.Linear(config.embed_dim, config.embed_dim, bias=False)
        self.output = nn.Linear(config.embed_dim, config.embed_dim, bias=False)

    def forward(self, x: Tensor, context: _Context) -> Tensor:
        split = (*x.shape[:2], self.heads, -1)  # [batch, time, heads, head_dim]
        queries = _rotate(self.query(x).view(split), context).transpose(1, 2)
        keys = _rotate(self.key(x).view(split), context).transpose(1, 2)
        values = self.value(x).view(split).transpose(1, 2)
        if context.cache is not None:
            keys, values = context.cache.store(self.layer, keys, values)
        dropout = self.dropout if self.training else 0.0
        mixed = F.scaled_dot_product_attention(
            queries, keys, values, context.mask, dropout, is_causal=context.causal
        )
        result: Tensor = self.output(mixed.transpose(1, 2).reshape(x.shape))
        return result


class FeedForward(nn.Module):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.gate = nn.Linear(config.embed_dim, config.gated_dim, bias=False)
        self.up = nn.Linear(config.embed_dim, config.gated_dim, bias=False)
        self.dropout = nn.Dropout(config.activation_dropout)
        self.down = nn.Linear(config.gated_dim, config.embed_dim, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.down(self.dropout(F.silu(self.gate(x)) * self.up(x)))
        return result


class Block(nn.Module):
    def __init__(self, config: TransformerConfig, layer: int) -> None:
        super().__init__()
        self.attention_norm = nn.RMSNorm(config.embed_dim, eps=config.norm_eps)
        self.attention = Attention(config, layer)
        self.feed_forward_norm = nn.RMSNorm(config.embed_dim, eps=config.norm_eps)
        self.feed_forward = FeedForward(config)
        self.dropout = nn.Dropout(config.dropout)
        # Each block starts as the identity, so depth does not slow the first updates.
        nn.init.zeros_(self.attention.output.weight)
        nn.init.zeros_(self.feed_forward.down.weight)

    def forward(self, x: Tensor, context: _Context, select: Tensor | None = None) -> Tensor:
        x = x + self.dropout(self.attention(self.attention_norm(x), context))
        if select is not None:
            x = x.flatten(0, 1).index_select(0, select)
        result: Tensor = x + self.dropout(self.feed_forward(self.feed_forward_norm(x)))
        return result


class Transformer(nn.Module):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.config = config
        self.embedding = self._table(config.vocab_size)
        self.segment_embedding = self._table(config.segments) if config.segments else None
        self.dropout = nn.Dropout(config.dropout)
        self.blocks = nn.ModuleList(Block(config, layer) for layer in range(config.layers))
        self.norm = nn.RMSNorm(config.embed_dim, eps=config.norm_eps)
        self.head = None if config.tied_embed else self._table(config.vocab_size)

    def _table(self, rows: int) -> nn.Embedding:
        table = nn.Embedding(rows, self.config.embed_dim)
        nn.init.normal_(table.weight, std=self.config.embed_std)
        return table

    @property
    def output_weight(self) -> Tensor:
        return (self.head or self.embedding).weight

    @property
    def device(self) -> torch.device:
        return self.embedding.weight.device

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
        and the last feed-forward layer skips the others.
        """
        x = self.embedding(tokens)
        if self.segment_embedding is not None and segments is not None:
            x = x + self.segment_embedding(segments)
        x = self.dropout(x)
        context = self._context(tokens.size(1), prefix, positions, cache)
        chosen = None if select is None else select.flatten().nonzero()[:, 0].to(self.device)
        for layer, block in enumerate(self.blocks, start=1):
            x = block(x, context, chosen if layer == len(self.blocks) else None)
        hidden: Tensor = self.norm(x)
        return hidden

    def _context(
        self, time: int, prefix: Tensor | None, positions: Tensor | None, cache: KVCache | None
    ) -> _Context:
        steps = torch.arange(time, device=self.device)
        head_dim = self.config.embed_dim // self.config.heads
        exponents = torch.arange(0, head_dim, 2, device=self.device) / head_dim
        positions = steps[None] if positions is None else positions
        angles = positions[:, :, None, None] * self.config.rotary_base**-exponents
        cos, sin = angles.cos(), angles.sin()
        cos, sin = torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)

        mask = None if cache is None else cache.advance(time)
        if mask is None and prefix is not None and bool((prefix < time).any()):
            in_prefix = steps < prefix.to(self.device)[:, None, None, None]
            mask = in_prefix | (steps <= steps[:, None])
        return _Context(cos, sin, mask, mask is None and prefix is None, cache)
