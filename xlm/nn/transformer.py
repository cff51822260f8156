"""One transformer for every task. Who may attend to whom is an argument of the call.

The default block is Llama's: RMSNorm before each sub-layer and at the end, half-split rotary
positions, SwiGLU, no biases. Anything added to it would stop its weights from loading elsewhere.
"""

import copy
from collections.abc import Iterator
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from xlm.nn.adapter import Adapter
from xlm.nn.attending import Sight, can_attend_by_spans, sight_of
from xlm.nn.blocks import Block, Context, make_norm
from xlm.nn.cache import KVCache
from xlm.nn.config import TransformerConfig
from xlm.nn.device import send
from xlm.nn.first_weights import set_first_weights
from xlm.nn.layers import Embedding, Linear, dropout, linear
from xlm.nn.loss import Loss, output_loss
from xlm.nn.rotary import speeds_of

# The weights that have a row for each token.
VOCABULARY_WEIGHTS = ("embedding.weight", "head.weight", "output_bias")
# What the names of those start with that only predicting a token needs.
LANGUAGE_HEAD = ("before_head.", "head.", "output_bias")
ADAPTERS = "adapters._"  # and the name, which without the _ might be that of a method


class Transformer(nn.Module):
    def __init__(
        self, config: TransformerConfig, *, blank: bool = False, far_heads: bool = False
    ) -> None:
        """A `blank` one is about to be loaded, and takes no time to draw first weights."""
        super().__init__()
        self.config, switches, width = config, config.switches, config.embed_dim
        self.checkpoint_activations = False
        self.embedding = Embedding(config.vocab_size, width)
        self.segment_embedding = Embedding(config.segments, width) if config.segments else None
        rows = config.first_position + config.positions
        self.position_embedding = Embedding(rows, width) if config.positions else None
        self.blocks = nn.ModuleList(Block(config, layer) for layer in range(config.layers))
        self.norm = make_norm(config)  # of the last states; if post-norm, of the embeddings
        self.head = None if config.tied_embed else Embedding(config.vocab_size, width)
        self.before_head = nn.Sequential()
        if switches.head == "dense":
            self.before_head.extend([Linear(width, width), nn.GELU(), make_norm(config)])
        is_plain = switches.head == "plain"
        self.output_bias = None if is_plain else nn.Parameter(torch.zeros(config.vocab_size))
        if not blank:
            set_first_weights(self, far_heads)
        self.adapters = nn.ModuleDict(
            {f"_{name}": Adapter(config, width) for name, width in config.adapters}
        )
        self._adapter_name = config.adapters[0][0] if len(config.adapters) == 1 else None

    def through(self, adapter: str) -> "Transformer":
        """A view of the same weights that uses `adapter`, if that is one of several."""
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
    def _written_rows(self) -> Tensor | None:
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
    def speeds(self) -> Tensor:
        return speeds_of(self.config, self.device)

    def _look_up(self, tokens: Tensor) -> Tensor:
        size, rows = self.config.vocab_size, self.adapter and self.adapter.rows
        known: Tensor = self.embedding(tokens.clamp(max=size - 1) if rows else tokens)
        return (
            known.where(tokens[..., None] < size, rows((tokens - size).relu())) if rows else known
        )

    def embed(
        self, tokens: Tensor, positions: Tensor, segments: Tensor | None, added: Tensor | None
    ) -> Tensor:
        """Without `segments`, all tokens are in the first."""
        x = self._look_up(tokens)
        if added is not None:
            x = x + (self._look_up(added.relu()) * (added >= 0)[..., None]).sum(-2)
        if (table := self.segment_embedding) is not None:
            x = x + (table.weight[0] if segments is None else table(segments))
        if self.position_embedding is not None:
            x = x + self.position_embedding(positions + self.config.first_position)
        return self.norm(x) if self.config.switches.post_norm else x

    def turns(self, positions: Tensor) -> Tensor:
        """The rotations at `positions` [batch, time]: [batch, time, 3, 1, head_dim / 2, 2]."""
        angles = positions[:, :, None, None, None] * self.speeds
        return torch.stack([angles.cos(), angles.sin()], -1)

    def logits(self, hidden: Tensor) -> Tensor:
        hidden, more = self.before_head(hidden), self._written_rows
        logits = linear(hidden, self.output_weight, self.output_bias)
        return logits if more is None else torch.cat([logits, F.linear(hidden, more)], -1)

    def loss(self, hidden: Tensor, targets: Tensor, smoothing: float = 0.0) -> Loss:
        """The cross-entropy of the logits of `hidden` [n, dim] against `targets` [n]."""
        weight, bias = self.output_weight, cast(Tensor | None, self.output_bias)
        if (more := self._written_rows) is not None:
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
        cache: KVCache | None = None,
    ) -> Tensor:
        """Hidden states [batch, time, dim] of right-padded `tokens` [batch, time].

        A token sees the tokens up to itself, and the first `prefix` [batch] tokens of its row.
        So no prefix is causal, a row's length is bidirectional, and a source's length is a
        prefix LM; and no row is ever left with nothing to see. With `parts` [batch, time], it
        sees only those of them that are in its own part, so texts can share a row.

        The embeddings of the tokens `added` [batch, time, n] are added to each one's; -1 is none.

        With `select` [batch, time], only the states where it is true come back, as [n, dim],
        and the last block skips the others once it has attended.

        `prefix`, `parts` and `select` are best left on the CPU, or a GPU must stop to be asked.
        """
        x, context = self._begin(tokens, prefix, positions, segments, parts, added, select, cache)
        chosen = None
        if select is not None and not select.all():
            chosen = send(select.flatten().nonzero()[:, 0], self.device)
        for layer, block in enumerate(self.blocks, start=1):
            inputs = (x, context, chosen if layer == len(self.blocks) else None)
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
        """The embeddings, then each block's output as it is asked for. The last is `forward`'s."""
        x, context = self._begin(tokens, prefix, None, segments, None, None, None, None)
        for layer, block in enumerate(self.blocks):
            yield x
            x = self._adapted(block(x, context), layer)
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
        cache: KVCache | None,
    ) -> tuple[Tensor, Context]:
        time, config, like = tokens.size(1), self.config, self.embedding.weight
        positions = torch.arange(time, device=self.device)[None] if positions is None else positions
        x = dropout(self.embed(tokens, positions, segments, added), self.training * config.dropout)
        if cache is not None and (mask := cache.advance(time)) is not None:
            sight = Sight(mask.to(like.dtype))
        else:
            by_spans = cache is None and can_attend_by_spans(config, self.device, self.training)
            sight = sight_of(prefix, parts, select, time, like, by_spans)
        turns = self.turns(positions) if config.switches.positions == "rotary" else None
        return x, Context(turns, sight, cache)
