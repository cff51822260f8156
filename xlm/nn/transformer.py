"""The transformer that every task shares: its configuration, blocks and stack.

The default block is Llama's: RMSNorm before each sub-layer and at the end, half-split rotary
positions, SwiGLU, no biases. Other architectures are sets of switches on the same code. The
attention mask is an argument of the call, so one stack is causal, bidirectional or a prefix LM.

You may edit this file. `xlm.nn.stock` notices when it computes something else: decoding then runs
the `forward` below in place of the fast steps, and exporting to transformers is refused.
"""

import copy
import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from xlm.nn.adapters import Adapter
from xlm.nn.attention import AttentionMask, attend, attention_mask, can_attend_by_spans, dense_mask
from xlm.nn.init import tune_weights
from xlm.nn.kv_cache import KVCache
from xlm.nn.loss import Loss, loss_of_logits, output_loss
from xlm.nn.ops import (
    Embedding,
    LayerNorm,
    Linear,
    RMSNorm,
    dropout,
    linear,
    skipping_init,
    swiglu,
    to_device,
)
from xlm.nn.rotary import Rotation, inverse_frequencies
from xlm.nn.shapes import BatchPadding, in_few_shapes, padded_rows

# The weights that have a row for each token.
VOCABULARY_WEIGHTS = ("embedding.weight", "head.weight", "output_bias")
# Name prefixes of the weights that only the language-model head uses.
LANGUAGE_HEAD = ("before_head.", "head.", "output_bias")
# An adapter's name follows this. The _ keeps the name from clashing with a module's method.
ADAPTERS = "adapters._"
# Up to this many tokens, a GPU attends sooner through a mask than by spans, which take two calls.
LONGEST_MASKED_ROW = 128


@dataclass(frozen=True)
class Architecture:
    norm: Literal["rms", "layer"] = "layer"
    post_norm: bool = False  # after each sub-layer and the embeddings, not before each and the head
    positions: Literal["rotary", "learned"] = "learned"
    activation: Literal["swiglu", "geglu", "gelu", "gelu-tanh"] = "gelu"
    bias: bool = True
    head: Literal["plain", "biased", "dense"] = "plain"  # dense: a layer and a norm, then biased
    embedding_norm: bool = False  # with pre-norm; it takes the place of the first block's

    @property
    def is_gated(self) -> bool:
        return self.activation.endswith("glu")


ARCHITECTURES = {
    "llama": Architecture(norm="rms", positions="rotary", activation="swiglu", bias=False),
    "gpt2": Architecture(activation="gelu-tanh"),
    "bert": Architecture(post_norm=True, head="dense"),
    "xlm": Architecture(post_norm=True, head="biased"),
    "distilbert": Architecture(post_norm=True, head="dense"),
    "modernbert": Architecture(
        positions="rotary", activation="geglu", bias=False, head="dense", embedding_norm=True
    ),
}


@dataclass(frozen=True)
class TransformerConfig:
    """A model's sizes and switches. Checkpoints store these fields by name."""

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
    def is_plain_llama(self) -> bool:
        """Whether this is the default block, without the switches of imported models."""
        variations = (self.kv_heads, self.projection_bias, self.head_width, self.qk_norm)
        return self.architecture == "llama" and not any(variations)

    @property
    def has_tuned_init(self) -> bool:
        """Whether `tune_weights` fits: it needs a llama whose projections are all square."""
        return self.architecture == "llama" and not (self.kv_heads or self.head_width)

    @property
    def embed_std(self) -> float:
        """The embeddings' initial std, which gives a tied head logits of std near 1."""
        return float(0.1 * (128 / self.embed_dim) ** 0.5)


@dataclass(frozen=True)
class Context:
    """What a block needs of one call, besides its input."""

    rotation: Rotation | None  # None with learned positions
    mask: AttentionMask
    cache: KVCache | None
    # The last block may skip unwanted positions: these are the wanted ones of [batch * time].
    select: Tensor | None = None

    def selected(self, x: Tensor) -> Tensor:
        """Reduce `x` [batch, time, dim] to the wanted [n, dim], unless that has been done."""
        if self.select is None or x.dim() == 2:
            return x
        return x.flatten(0, 1).index_select(0, self.select)


def make_norm(config: TransformerConfig) -> RMSNorm | LayerNorm:
    if config.switches.norm == "rms":
        return RMSNorm(config.embed_dim, config.norm_eps)
    return LayerNorm(config.embed_dim, config.norm_eps, bias=config.switches.bias)


class Attention(nn.Module):
    def __init__(self, config: TransformerConfig, layer: int) -> None:
        super().__init__()
        self.layer = layer
        self.head_dim = config.head_dim
        self.dropout = config.attention_dropout
        query_width = config.heads * config.head_dim
        key_width = (config.kv_heads or config.heads) * config.head_dim
        bias = config.switches.bias or config.projection_bias
        self.query = Linear(config.embed_dim, query_width, bias)
        self.key = Linear(config.embed_dim, key_width, bias)
        self.value = Linear(config.embed_dim, key_width, bias)
        self.output = Linear(query_width, config.embed_dim, config.switches.bias)
        self.query_norm: nn.Module = nn.Identity()
        self.key_norm: nn.Module = nn.Identity()
        if config.qk_norm:
            self.query_norm = RMSNorm(config.head_dim, config.norm_eps)
            self.key_norm = RMSNorm(config.head_dim, config.norm_eps)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        by_head = (-1, self.head_dim)  # The three below are [batch, time, heads, head_dim].
        queries = self.query_norm(self.query(x).unflatten(-1, by_head))
        keys = self.key_norm(self.key(x).unflatten(-1, by_head))
        values = self.value(x).unflatten(-1, by_head)
        if context.rotation is not None:
            queries = context.rotation.apply(queries)
            keys = context.rotation.apply(keys)

        queries = queries.transpose(1, 2)  # [batch, heads, time, head_dim]
        keys = keys.transpose(1, 2)
        values = values.transpose(1, 2)
        if context.cache is not None:
            keys, values = context.cache.store(self.layer, keys, values)
        rate = self.dropout if self.training else 0.0
        attended = attend(queries, keys, values, context.mask, rate).flatten(2)
        result: Tensor = self.output(context.selected(attended))
        return result


class FeedForward(nn.Module):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.activation = config.switches.activation
        self.dropout = config.activation_dropout
        bias = config.switches.bias
        if config.switches.is_gated:
            self.gate = Linear(config.embed_dim, config.intermediate_size, bias)
        self.up = Linear(config.embed_dim, config.intermediate_size, bias)
        self.down = Linear(config.intermediate_size, config.embed_dim, bias)

    def forward(self, x: Tensor) -> Tensor:
        if self.activation == "swiglu":
            inner = swiglu(self.gate(x), self.up(x))
        elif self.activation == "geglu":
            inner = F.gelu(self.gate(x)) * self.up(x)
        elif self.activation == "gelu":
            inner = F.gelu(self.up(x))
        else:
            inner = F.gelu(self.up(x), approximate="tanh")
        result: Tensor = self.down(dropout(inner, self.dropout, self.training))
        return result


class Block(nn.Module):
    def __init__(self, config: TransformerConfig, layer: int) -> None:
        super().__init__()
        self.dropout = config.dropout
        self.post_norm = config.switches.post_norm
        input_is_normed = config.switches.embedding_norm and layer == 0
        self.attention_norm = nn.Identity() if input_is_normed else make_norm(config)
        self.attention = Attention(config, layer)
        self.feed_forward_norm = make_norm(config)
        self.feed_forward = FeedForward(config)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        if self.post_norm:
            attended = context.selected(self.attention(x, context))
            x = self.attention_norm(context.selected(x) + self._drop(attended))
            normed: Tensor = self.feed_forward_norm(x + self._drop(self.feed_forward(x)))
            return normed
        attended = context.selected(self.attention(self.attention_norm(x), context))
        x = context.selected(x) + self._drop(attended)
        return x + self._drop(self.feed_forward(self.feed_forward_norm(x)))

    def _drop(self, x: Tensor) -> Tensor:
        return dropout(x, self.dropout, self.training)


class Transformer(nn.Module):
    def __init__(
        self,
        config: TransformerConfig,
        *,
        weight_init: str = "tuned",
        skip_init: bool = False,
        far_heads: bool = False,
        target_position: int = 0,
    ) -> None:
        """Build a new model. `skip_init` saves time when weights are about to be loaded.

        The "standard" weights are those that each layer draws for itself. "tuned" goes on to shape
        the default block's, as `xlm.nn.init` explains along with the last two arguments.
        """
        super().__init__()
        self.config = config
        self.checkpoint_activations = False
        # Whether the last block skips unwanted positions, and `loss` bypasses `logits`.
        # `xlm.nn.stock` turns this off for a changed model whose results it would alter.
        self.takes_shortcuts = True
        with skipping_init(skip_init):
            self._build_layers()
        if weight_init == "tuned" and config.has_tuned_init and not skip_init:
            tune_weights(
                embedding=self.embedding,
                blocks=self.layers,
                final_norm=self.norm,
                inv_freq=self.inv_freq(),
                embed_std=config.embed_std,
                far_heads=far_heads,
                target_position=target_position,
            )

        self.adapters = nn.ModuleDict()
        for name, width in config.adapters:
            self.adapters[f"_{name}"] = Adapter(
                config.embed_dim, width, layers=config.layers, new_tokens=config.adapter_rows
            )
        self._adapter_name = config.adapters[0][0] if len(config.adapters) == 1 else None

    def _build_layers(self) -> None:
        # Keep this order: it is that of the random draws, and of a saved optimizer's state.
        config = self.config
        switches = config.switches

        def table(rows: int) -> Embedding:
            return Embedding(rows, config.embed_dim, std=config.embed_std)

        self.embedding = table(config.vocab_size)
        self.segment_embedding = table(config.segments) if config.segments else None
        position_rows = config.first_position + config.positions
        self.position_embedding = table(position_rows) if config.positions else None
        self.embedding_norm = make_norm(config) if switches.embedding_norm else nn.Identity()
        self.dropout = config.dropout
        self.blocks = nn.ModuleList(Block(config, layer) for layer in range(config.layers))
        self.norm = make_norm(config)  # the final norm; with post-norm, the embeddings'
        self.head = None if config.tied_embed else table(config.vocab_size)
        self.before_head = nn.Sequential()
        if switches.head == "dense":
            dense = Linear(config.embed_dim, config.embed_dim, switches.bias)
            self.before_head.extend([dense, nn.GELU(), make_norm(config)])
        has_bias = switches.head != "plain"
        self.output_bias = nn.Parameter(torch.zeros(config.vocab_size)) if has_bias else None

    @in_few_shapes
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
        cache: KVCache | None = None,
    ) -> Tensor:
        """Return the hidden states [batch, time, dim] of right-padded `tokens` [batch, time].

        The attention mask: a token attends to itself, to earlier tokens, and to the first `prefix`
        [batch] tokens of its row. So None is causal, the row's length is bidirectional, and the
        source's length is a prefix LM; no token is ever fully masked. With `parts` [batch, time],
        attention also stays within a token's own part, so texts can be packed into one row.

        `added` [batch, time, n] holds ids whose embeddings are added to each token's; -1 is none.

        With `select` [batch, time], only the states where it is true come back, as [n, dim].

        Keep `prefix`, `parts` and `select` on the CPU: reading them would synchronize a GPU.
        """
        if positions is None:
            positions = torch.arange(tokens.size(1), device=self.device)[None]
        x = self.embed(tokens, positions, segments, added)
        x = dropout(x, self.dropout, self.training)
        contexts = self._contexts(tokens.size(1), positions, prefix, parts, select, cache)

        last = contexts[-1]
        if select is not None and not select.all():
            wanted = to_device(select.flatten().nonzero()[:, 0], self.device)
            last = dataclasses.replace(last, select=padded_rows(wanted))
        if self.takes_shortcuts:
            contexts[-1] = last

        for layer, block in enumerate(self.blocks):
            if self.checkpoint_activations and self.training:
                x = checkpoint(block, x, contexts[layer], use_reentrant=False)
            else:
                x = block(x, contexts[layer])
            x = self._adapted(x, layer)
        if select is not None:
            x = last.selected(x).flatten(0, -2)
        return x if self.config.switches.post_norm else self.norm(x)

    def set_dropout(self, rate: float) -> None:
        for module in self.modules():
            if isinstance(module, Transformer | Block):
                module.dropout = rate

    def states(
        self, tokens: Tensor, *, prefix: Tensor | None = None, segments: Tensor | None = None
    ) -> Iterator[Tensor]:
        """Lazily yield the embeddings, then each block's output. The last equals `forward`'s."""
        padding = BatchPadding.of(tokens)
        positions = padding.added_to(torch.arange(tokens.size(1), device=self.device)[None])
        tokens = padding.added_to(tokens)
        x = self.embed(tokens, positions, padding.added_to(segments), None)
        x = dropout(x, self.dropout, self.training)
        contexts = self._contexts(tokens.size(1), positions, padding.prefix(prefix))
        for layer, block in enumerate(self.blocks):
            yield padding.removed_from(x)
            x = self._adapted(block(x, contexts[layer]), layer)
        yield padding.removed_from(x if self.config.switches.post_norm else self.norm(x))

    def embed(
        self, tokens: Tensor, positions: Tensor, segments: Tensor | None, added: Tensor | None
    ) -> Tensor:
        """Return the input embeddings. Without `segments`, all tokens are in segment 0."""
        x = self._look_up(tokens)
        if added is not None:
            is_token = (added >= 0)[..., None]
            x = x + self._look_up(added.clamp(min=0)).where(is_token, 0).sum(-2)
        if self.segment_embedding is not None:
            if segments is None:
                x = x + self.segment_embedding.weight[0]
            else:
                x = x + self.segment_embedding(segments)
        if self.position_embedding is not None:
            x = x + self.position_embedding(positions + self.config.first_position)
        norm = self.norm if self.config.switches.post_norm else self.embedding_norm
        normed: Tensor = norm(x)
        return normed

    def logits(self, hidden: Tensor) -> Tensor:
        hidden = self.before_head(hidden)
        logits = linear(hidden, self.output_weight, self.output_bias)
        adapter_head = self._adapter_head()
        if adapter_head is None:
            return logits
        return torch.cat([logits, F.linear(hidden, adapter_head)], -1)

    def loss(
        self, hidden: Tensor, targets: Tensor, smoothing: float = 0.0, rdrop: float = 0.0
    ) -> Loss:
        """The cross-entropy of the logits of `hidden` [n, dim] against `targets` [n]."""
        if not self.takes_shortcuts:
            return loss_of_logits(self.logits(hidden), targets, smoothing, rdrop)
        weight = self.output_weight
        bias: Tensor | None = self.output_bias
        adapter_head = self._adapter_head()
        if adapter_head is not None:
            weight = torch.cat([weight, adapter_head])
            if bias is not None:
                bias = F.pad(bias, (0, len(adapter_head)))
        return output_loss(self.before_head(hidden), weight, targets, smoothing, bias, rdrop)

    def inv_freq(self, local: bool = False) -> Tensor:
        """Return RoPE's frequencies [head_dim / 2], or those of ModernBERT's local layers."""
        config = self.config
        base = config.local_rotary_base if local else config.rotary_base
        dtype = torch.promote_types(self.embedding.weight.dtype, torch.float32)
        return inverse_frequencies(config.head_dim, base, config.rope_scaling, self.device, dtype)

    def _contexts(
        self,
        time: int,
        positions: Tensor,
        prefix: Tensor | None,
        parts: Tensor | None = None,
        select: Tensor | None = None,
        cache: KVCache | None = None,
    ) -> list[Context]:
        """Return each block's rotation and attention mask."""
        config = self.config
        like = self.embedding.weight
        step_mask = None if cache is None else cache.advance(time)
        if step_mask is not None:
            mask = AttentionMask(step_mask.to(like.dtype))
        else:
            by_spans = cache is None and self._can_attend_by_spans(time)
            mask = attention_mask(prefix, parts, select, time, like, by_spans)
        rotation = None
        if config.switches.positions == "rotary":
            rotation = Rotation.at(positions, self.inv_freq())
        contexts = [Context(rotation, mask, cache)] * len(self.blocks)

        if config.local_layers:
            if cache is not None and step_mask is not None:
                mask = AttentionMask(cache.mask_within(config.local_reach).to(like.dtype))
            elif time > config.local_reach + 1:
                mask = dense_mask(prefix, parts, time, like, config.local_reach)
            local = Context(Rotation.at(positions, self.inv_freq(local=True)), mask, cache)
            for layer in config.local_layers:
                contexts[layer] = local
        return contexts

    def _can_attend_by_spans(self, time: int) -> bool:
        if time <= LONGEST_MASKED_ROW:
            return False
        # That kernel has neither grouped heads nor dropout.
        if self.config.kv_heads or (self.training and self.config.attention_dropout):
            return False
        return can_attend_by_spans(self.device, self.config.head_dim)

    @property
    def device(self) -> torch.device:
        return self.embedding.weight.device

    @property
    def layers(self) -> list[Block]:
        """`blocks`, for a type checker."""
        return cast(list[Block], list(self.blocks))

    @property
    def output_weight(self) -> Tensor:
        return self.embedding.weight if self.head is None else self.head.weight

    # Where an adapter joins in.

    @property
    def adapter(self) -> Adapter | None:
        if self._adapter_name is None:
            return None
        return cast(Adapter, self.adapters[f"_{self._adapter_name}"])

    def through(self, adapter: str) -> "Transformer":
        """Return a view of the same weights that uses `adapter`, if it is one of several."""
        if f"_{adapter}" not in self.adapters or len(self.adapters) == 1:
            return self
        view = copy.copy(self)
        view._adapter_name = adapter
        return view

    def _look_up(self, tokens: Tensor) -> Tensor:
        if self.adapter is not None:
            return self.adapter.embed(tokens, self.embedding)
        vectors: Tensor = self.embedding(tokens)
        return vectors

    def _adapted(self, x: Tensor, layer: int) -> Tensor:
        if self.adapter is not None:
            x = self.adapter.layers[layer](x)
        return x

    def _adapter_head(self) -> Tensor | None:
        """Return the output weights of the adapter's own tokens, if they have logits."""
        if self.adapter is None or self.adapter.rows is None or not self.config.adapter_writes:
            return None
        return self.adapter.rows.weight
