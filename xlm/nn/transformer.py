"""The transformer that every task shares: its configuration, rotary positions, blocks and stack.

The default block is Llama's: RMSNorm before each sub-layer and at the end, half-split rotary
positions, SwiGLU, no biases. Anything added to it would stop its weights from loading elsewhere.
Other architectures are sets of switches on the same code. The attention mask is an argument of
the call, so one stack is causal, bidirectional or a prefix LM.
"""

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Literal, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from xlm.nn.attention import AttentionMask, attend, attention_mask, can_attend_by_spans, dense_mask
from xlm.nn.init import init_weights
from xlm.nn.loss import Loss, output_loss
from xlm.nn.ops import Embedding, LayerNorm, Linear, RMSNorm, dropout, linear, to_device

if TYPE_CHECKING:
    from xlm.nn.decode_step import KVCache

# The weights that have a row for each token.
VOCABULARY_WEIGHTS = ("embedding.weight", "head.weight", "output_bias")
# Name prefixes of the weights that only the language-model head uses.
LANGUAGE_HEAD = ("before_head.", "head.", "output_bias")
ADAPTERS = "adapters._"  # the name follows; the _ keeps it from clashing with a module's method


@dataclass(frozen=True)
class Architecture:
    norm: Literal["rms", "layer"]
    post_norm: bool  # after each sub-layer and the embeddings, not before each and the head
    positions: Literal["rotary", "learned"]
    activation: Literal["swiglu", "geglu", "gelu", "gelu-tanh"]
    bias: bool
    head: Literal["plain", "biased", "dense"]  # dense is a layer and a norm before a biased head
    embedding_norm: bool = False  # with pre-norm; it takes the place of the first block's

    @property
    def is_gated(self) -> bool:
        return self.activation.endswith("glu")


ARCHITECTURES = {
    "llama": Architecture("rms", False, "rotary", "swiglu", False, "plain"),
    "gpt2": Architecture("layer", False, "learned", "gelu-tanh", True, "plain"),
    "bert": Architecture("layer", True, "learned", "gelu", True, "dense"),
    "xlm": Architecture("layer", True, "learned", "gelu", True, "biased"),
    "distilbert": Architecture("layer", True, "learned", "gelu", True, "dense"),
    "modernbert": Architecture("layer", False, "rotary", "geglu", False, "dense", True),
}


@dataclass(frozen=True)
class TransformerConfig:
    vocab_size: int
    embed_dim: int
    intermediate_size: int  # the feed-forward layer's width, also where it has no gate
    layers: int
    heads: int
    segments: int = 0  # number of language or token-type embeddings; 0 for none
    tied_embed: bool = True
    dropout: float = 0.0
    attention_dropout: float = 0.0
    activation_dropout: float = 0.0
    rotary_base: float = 10_000.0
    norm_eps: float = 1e-5
    architecture: str = "llama"
    positions: int = 0  # how many learned positions there are; rotary ones have no limit
    adapters: tuple[tuple[str, int], ...] = ()  # names and widths
    adapter_rows: int = 0  # tokens after `vocab_size`, which each adapter embeds itself
    adapter_writes: bool = False  # whether those tokens have logits too
    # Only imported models set the rest.
    first_position: int = 0  # offset into the position embeddings, as in RoBERTa
    context: int = 0  # the longest sequence of its pretraining
    kv_heads: int = 0  # key/value heads for grouped-query attention; 0 is one per query head
    projection_bias: bool = False  # on queries, keys and values alone, as in Qwen2
    # Llama 3's RoPE scaling: factor, low_freq_factor, high_freq_factor, original context length.
    rope_scaling: tuple[float, float, float, int] | None = None
    head_width: int = 0  # if the heads together are not as wide as the model
    qk_norm: bool = False  # a norm on each head's queries and keys, as in Qwen3
    # ModernBERT's local layers attend `local_reach` tokens either way, with their own RoPE base.
    local_layers: tuple[int, ...] = ()
    local_reach: int = 64
    local_rotary_base: float = 10_000.0

    @property
    def switches(self) -> Architecture:
        return ARCHITECTURES[self.architecture]

    @property
    def head_dim(self) -> int:
        return self.head_width or self.embed_dim // self.heads

    @property
    def is_fused(self) -> bool:
        """Whether the block is the default one, which has the fast paths."""
        changes = self.kv_heads, self.projection_bias, self.head_width, self.qk_norm
        return self.architecture == "llama" and not any(changes)

    @property
    def embed_std(self) -> float:
        """The embeddings' initial std, which gives a tied head logits of std near 1."""
        return float(0.1 * (128 / self.embed_dim) ** 0.5)


@lru_cache  # not a buffer, which casting the model would round
def inverse_frequencies(config: TransformerConfig, device: torch.device, local: bool) -> Tensor:
    """Return the rotary frequencies [3, 1, head_dim / 2] of queries, keys and values (zero)."""
    pairs = torch.arange(0, config.head_dim, 2, device=device)
    inv_freq = (config.local_rotary_base if local else config.rotary_base) ** -(
        pairs / config.head_dim
    )
    if config.rope_scaling:
        factor, low, high, length = config.rope_scaling
        unchanged = ((inv_freq * length / math.tau - low) / (high - low)).clamp(0, 1)
        inv_freq = torch.lerp(inv_freq / factor, inv_freq, unchanged)
    return torch.stack([inv_freq, inv_freq, 0 * inv_freq])[:, None]


def rotate_pairs(x: Tensor, freqs_cis: Tensor) -> Tensor:
    """Apply RoPE to interleaved [batch, time, 3 * dim], as [batch, time, 3, heads, head_dim]."""
    exact = x.to(torch.promote_types(x.dtype, torch.float32))  # there is no complex bfloat16
    pairs = exact.view(*x.shape[:2], 3, -1, freqs_cis.size(-2), 2)
    rotated = torch.view_as_real(torch.view_as_complex(pairs) * torch.view_as_complex(freqs_cis))
    return rotated.flatten(4).to(x.dtype)


def rotate_halves(x: Tensor, freqs_cis: Tensor) -> Tensor:
    """Apply half-split RoPE to queries or keys [batch, time, heads, head_dim]."""
    (first, second), (cos, sin) = x.chunk(2, -1), freqs_cis[:, :, 0].unbind(-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)


@dataclass(frozen=True)
class Context:
    """The rotary embeddings, attention mask and KV cache that all blocks of one call share."""

    freqs_cis: Tensor | None  # cosine and sine on the last axis; None with learned positions
    mask: AttentionMask
    cache: "KVCache | None"


def make_norm(config: TransformerConfig) -> RMSNorm | LayerNorm:
    if config.switches.norm == "rms":
        return RMSNorm(config.embed_dim, config.norm_eps)
    return LayerNorm(config.embed_dim, config.norm_eps, bias=config.switches.bias)


def _selected(x: Tensor, select: Tensor | None) -> Tensor:
    return x if select is None else x.flatten(0, 1).index_select(0, select)


class Attention(nn.Module):
    def __init__(self, config: TransformerConfig, layer: int) -> None:
        super().__init__()
        self.config, self.layer = config, layer
        width, bias = config.embed_dim, config.switches.bias or config.projection_bias
        shared = (config.kv_heads or config.heads) * config.head_dim
        self.query = Linear(width, config.heads * config.head_dim, bias)
        self.key = Linear(width, shared, bias)
        self.value = Linear(width, shared, bias)
        self.output = Linear(config.heads * config.head_dim, width, config.switches.bias)
        if config.qk_norm:
            self.query_norm = RMSNorm(config.head_dim, config.norm_eps)
            self.key_norm = RMSNorm(config.head_dim, config.norm_eps)

    def projection(self) -> Tensor:
        """Return the default block's query, key and value weights as one fused matrix.

        The two halves of each query and key are interleaved. That changes no score, and makes
        each rotary pair one complex number, which a single multiplication rotates.
        """
        width, heads = self.config.embed_dim, self.config.heads
        interleaved = (
            linear.weight.view(heads, 2, -1, width).transpose(1, 2).reshape(width, width)
            for linear in (self.query, self.key)
        )
        return torch.cat([*interleaved, self.value.weight])

    def _project(self, x: Tensor, freqs_cis: Tensor | None) -> tuple[Tensor, ...]:
        """Return queries, keys and values [batch, time, heads, head_dim], after any RoPE."""
        layers = self.query, self.key, self.value
        if freqs_cis is None or not self.config.is_fused:
            projected = [linear(x) for linear in layers]
        elif torch.compiler.is_compiling():  # the compiler does not support complex numbers
            projected = [*F.linear(x, torch.cat([linear.weight for linear in layers])).chunk(3, -1)]
        else:
            return rotate_pairs(F.linear(x, self.projection()), freqs_cis).unbind(2)
        queries, keys, values = (p.unflatten(-1, (-1, self.config.head_dim)) for p in projected)
        if self.config.qk_norm:
            queries, keys = self.query_norm(queries), self.key_norm(keys)
        if freqs_cis is None:
            return queries, keys, values
        return rotate_halves(queries, freqs_cis), rotate_halves(keys, freqs_cis), values

    def forward(self, x: Tensor, context: Context, select: Tensor | None = None) -> Tensor:
        queries, keys, values = (p.transpose(1, 2) for p in self._project(x, context.freqs_cis))
        if context.cache is not None:
            keys, values = context.cache.store(self.layer, torch.stack([keys, values]))
        rate = self.training * self.config.attention_dropout
        attended = attend(queries, keys, values, context.mask, rate)
        result: Tensor = self.output(_selected(attended.flatten(2), select))
        return result


class FeedForward(nn.Module):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.dropout, self.activation = config.activation_dropout, config.switches.activation
        width, inner, bias = config.embed_dim, config.intermediate_size, config.switches.bias
        if config.switches.is_gated:
            self.gate = Linear(width, inner, bias)
        self.up = Linear(width, inner, bias)
        self.down = Linear(inner, width, bias)

    def forward(self, x: Tensor) -> Tensor:
        if self.activation == "swiglu":
            inner = F.silu(self.gate(x)) * self.up(x)
        elif self.activation == "geglu":
            inner = F.gelu(self.gate(x)) * self.up(x)
        else:
            inner = F.gelu(self.up(x), approximate="none" if self.activation == "gelu" else "tanh")
        result: Tensor = self.down(dropout(inner, self.training * self.dropout))
        return result


class Block(nn.Module):
    def __init__(self, config: TransformerConfig, layer: int) -> None:
        super().__init__()
        self.dropout, self.post_norm = config.dropout, config.switches.post_norm
        is_normed = config.switches.embedding_norm and not layer
        self.attention_norm = nn.Identity() if is_normed else make_norm(config)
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


class Adapter(nn.Module):
    def __init__(self, config: TransformerConfig, width: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            _Bottleneck(config.embed_dim, width) for _ in range(config.layers)
        )
        # The embeddings of the tokens that follow the base's vocabulary.
        self.rows = (
            nn.Embedding(config.adapter_rows, config.embed_dim) if config.adapter_rows else None
        )


class _Bottleneck(nn.Module):
    """An adapter layer after a block. It is initialized to the identity."""

    def __init__(self, outer: int, inner: int) -> None:
        super().__init__()
        self.norm = LayerNorm(outer)
        self.down, self.up = nn.Linear(outer, inner), nn.Linear(inner, outer)
        nn.init.zeros_(self.up.weight)
        nn.init.zeros_(self.up.bias)

    def forward(self, x: Tensor) -> Tensor:
        change: Tensor = self.up(self.down(self.norm(x)).relu())
        return x + change


class Transformer(nn.Module):
    def __init__(
        self,
        config: TransformerConfig,
        *,
        weight_init: Literal["tuned", "standard"] = "tuned",
        skip_init: bool = False,
        far_heads: bool = False,
        target_position: int = 0,
    ) -> None:
        """`skip_init` saves the time of initialization when weights are about to be loaded."""
        super().__init__()
        self.config, switches, width = config, config.switches, config.embed_dim
        self.checkpoint_activations = False
        self.embedding = Embedding(config.vocab_size, width)
        self.segment_embedding = Embedding(config.segments, width) if config.segments else None
        rows = config.first_position + config.positions
        self.position_embedding = Embedding(rows, width) if config.positions else None
        self.embedding_norm = make_norm(config) if switches.embedding_norm else nn.Identity()
        self.blocks = nn.ModuleList(Block(config, layer) for layer in range(config.layers))
        self.norm = make_norm(config)  # the final norm; with post-norm, the embedding norm
        self.head = None if config.tied_embed else Embedding(config.vocab_size, width)
        self.before_head = nn.Sequential()
        if switches.head == "dense":
            self.before_head.extend(
                [Linear(width, width, switches.bias), nn.GELU(), make_norm(config)]
            )
        is_plain = switches.head == "plain"
        self.output_bias = None if is_plain else nn.Parameter(torch.zeros(config.vocab_size))
        if not skip_init:
            init_weights(self, weight_init, far_heads, target_position)
        self.adapters = nn.ModuleDict(
            {f"_{name}": Adapter(config, width) for name, width in config.adapters}
        )
        self._adapter_name = config.adapters[0][0] if len(config.adapters) == 1 else None

    def through(self, adapter: str) -> "Transformer":
        """Return a view of the same weights that uses `adapter`, if it is one of several."""
        if f"_{adapter}" not in self.adapters or len(self.adapters) == 1:
            return self
        view = copy.copy(self)
        view._adapter_name = adapter
        return view

    @property
    def adapter(self) -> Adapter | None:
        name = self._adapter_name
        return None if name is None else cast(Adapter, self.adapters[f"_{name}"])

    @property
    def output_weight(self) -> Tensor:
        return (self.head or self.embedding).weight

    @property
    def _adapter_head(self) -> Tensor | None:
        rows = self.adapter.rows if self.adapter and self.config.adapter_writes else None
        return None if rows is None else rows.weight

    @property
    def device(self) -> torch.device:
        return self.embedding.weight.device

    @property
    def layers(self) -> list[Block]:
        """`blocks`, for a type checker."""
        return cast(list[Block], list(self.blocks))

    @property
    def inv_freq(self) -> Tensor:
        return inverse_frequencies(self.config, self.device, False)

    def _look_up(self, tokens: Tensor) -> Tensor:
        size, rows = self.config.vocab_size, self.adapter and self.adapter.rows
        known: Tensor = self.embedding(tokens.clamp(max=size - 1) if rows else tokens)
        return (
            known.where(tokens[..., None] < size, rows((tokens - size).relu())) if rows else known
        )

    def embed(
        self, tokens: Tensor, positions: Tensor, segments: Tensor | None, added: Tensor | None
    ) -> Tensor:
        """Return the input embeddings. Without `segments`, all tokens are in segment 0."""
        x = self._look_up(tokens)
        if added is not None:
            x = x + (self._look_up(added.relu()) * (added >= 0)[..., None]).sum(-2)
        if (table := self.segment_embedding) is not None:
            x = x + (table.weight[0] if segments is None else table(segments))
        if self.position_embedding is not None:
            x = x + self.position_embedding(positions + self.config.first_position)
        return cast(
            Tensor, (self.norm if self.config.switches.post_norm else self.embedding_norm)(x)
        )

    def freqs_cis(self, positions: Tensor, local: bool = False) -> Tensor:
        """Return RoPE's cosines and sines at `positions`: [batch, time, 3, 1, head_dim / 2, 2]."""
        angles = positions[:, :, None, None, None] * inverse_frequencies(
            self.config, self.device, local
        )
        return torch.stack([angles.cos(), angles.sin()], -1)

    def logits(self, hidden: Tensor) -> Tensor:
        hidden, more = self.before_head(hidden), self._adapter_head
        logits = linear(hidden, self.output_weight, self.output_bias)
        return logits if more is None else torch.cat([logits, F.linear(hidden, more)], -1)

    def loss(self, hidden: Tensor, targets: Tensor, smoothing: float = 0.0) -> Loss:
        """The cross-entropy of the logits of `hidden` [n, dim] against `targets` [n]."""
        weight, bias = self.output_weight, cast(Tensor | None, self.output_bias)
        if (more := self._adapter_head) is not None:
            weight = torch.cat([weight, more])
            bias = None if bias is None else F.pad(bias, (0, len(more)))
        return output_loss(self.before_head(hidden), weight, targets, smoothing, bias)

    def forward(
        self,
        tokens: Tensor,
        *,
        prefix: Tensor | None = None,
        positions: Tensor | None = None,
        segments: Tensor | None = None,
        parts: Tensor | None = None,
        added: Tensor | None = None,
        select: Tensor | None = None,
        cache: "KVCache | None" = None,
    ) -> Tensor:
        """Return the hidden states [batch, time, dim] of right-padded `tokens` [batch, time].

        The attention mask: a token attends to itself, to earlier tokens, and to the first `prefix`
        [batch] tokens of its row. So None is causal, the row's length is bidirectional, and the
        source's length is a prefix LM; no token is ever fully masked. With `parts` [batch, time],
        attention also stays within a token's own part, so texts can be packed into one row.

        `added` [batch, time, n] holds ids whose embeddings are added to each token's; -1 is none.

        With `select` [batch, time], only the states where it is true come back, as [n, dim],
        and the last block skips the other positions after its attention.

        Keep `prefix`, `parts` and `select` on the CPU: reading them would synchronize a GPU.
        """
        x, contexts = self._begin(tokens, prefix, positions, segments, parts, added, select, cache)
        chosen = None
        if select is not None and not select.all():
            chosen = to_device(select.flatten().nonzero()[:, 0], self.device)
        for layer, block in enumerate(self.blocks, start=1):
            inputs = (x, contexts[layer - 1], chosen if layer == len(self.blocks) else None)
            if self.checkpoint_activations and self.training:
                x = checkpoint(block, *inputs, use_reentrant=False)
            else:
                x = block(*inputs)
            x = self._adapted(x, layer - 1)
        x = x if select is None else x.flatten(0, -2)
        return x if self.config.switches.post_norm else self.norm(x)

    def states(
        self, tokens: Tensor, *, prefix: Tensor | None = None, segments: Tensor | None = None
    ) -> Iterator[Tensor]:
        """Lazily yield the embeddings, then each block's output. The last equals `forward`'s."""
        x, contexts = self._begin(tokens, prefix, None, segments, None, None, None, None)
        for layer, block in enumerate(self.blocks):
            yield x
            x = self._adapted(block(x, contexts[layer]), layer)
        yield x if self.config.switches.post_norm else self.norm(x)

    def _adapted(self, x: Tensor, layer: int) -> Tensor:
        return x if self.adapter is None else cast(Tensor, self.adapter.layers[layer](x))

    def _begin(
        self,
        tokens: Tensor,
        prefix: Tensor | None,
        positions: Tensor | None,
        segments: Tensor | None,
        parts: Tensor | None,
        added: Tensor | None,
        select: Tensor | None,
        cache: "KVCache | None",
    ) -> tuple[Tensor, list[Context]]:
        """Return the input embeddings, and each block's context."""
        time, config, like = tokens.size(1), self.config, self.embedding.weight
        positions = torch.arange(time, device=self.device)[None] if positions is None else positions
        x = dropout(self.embed(tokens, positions, segments, added), self.training * config.dropout)
        if (bias := None if cache is None else cache.advance(time)) is not None:
            mask = AttentionMask(bias.to(like.dtype))
        else:
            is_simple = not config.kv_heads and not (self.training and config.attention_dropout)
            by_spans = cache is None and is_simple
            by_spans = by_spans and can_attend_by_spans(self.device, config.head_dim)
            mask = attention_mask(prefix, parts, select, time, like, by_spans)
        freqs_cis = self.freqs_cis(positions) if config.switches.positions == "rotary" else None
        local = usual = Context(freqs_cis, mask, cache)
        if config.local_layers:
            if cache is not None and bias is not None:
                mask = AttentionMask(cache.within(config.local_reach).to(like.dtype))
            elif time > config.local_reach + 1:
                mask = dense_mask(prefix, parts, time, like, config.local_reach)
            local = Context(self.freqs_cis(positions, local=True), mask, cache)
        return x, [local if n in config.local_layers else usual for n in range(config.layers)]
