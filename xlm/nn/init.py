"""Weight initialization that skips the early loss plateau, without changing the architecture.

From random weights, a masked model stays at the unigram loss until attention finds a token's
neighbours. The default block starts out attending to them. All embeddings share one direction,
which queries and keys read as a bias; its rotary phases make a head's scores peak at one offset.

Such a head is slow to learn long-range attention, which TLM needs to search the other sentence.
With `far_heads`, half of the heads above the first block keep their random initialization.
"""

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from xlm.nn.transformer import Transformer

_OFFSETS = (-1, 1, -2, 2)  # relative positions that successive heads attend to
_MIN_FREQUENCY = 0.05  # radians per position; slower rotary pairs are left for content
_PEAK_SCORE = 24


@torch.no_grad()
def init_weights(transformer: "Transformer", far_heads: bool) -> None:
    config = transformer.config
    for layer in transformer.modules():
        if isinstance(layer, nn.Embedding):
            nn.init.normal_(layer.weight, std=config.embed_std)
        elif isinstance(layer, nn.Linear):
            nn.Linear.reset_parameters(layer)
    if config.is_fused:
        _init_local_attention(transformer, far_heads)


def _init_local_attention(transformer: "Transformer", far_heads: bool) -> None:
    config = transformer.config
    transformer.embedding.weight += config.embed_std  # the shared direction: all ones
    # With equal signs, a tied head would begin by predicting each token to be its own input.
    transformer.norm.weight[1::2] = -1

    inv_freq = transformer.inv_freq[0]  # [1, head_dim / 2]
    offsets = torch.tensor(_OFFSETS).repeat(config.heads)[: config.heads, None]
    for layer, block in enumerate(transformer.layers):
        near = config.head_dim * (config.heads // 2 if far_heads and layer else config.heads)
        block.attention.query.weight[:near] += _bias(inv_freq, offsets, config.embed_dim)[:near]
        block.attention.key.weight[:near] += _bias(inv_freq, 0 * offsets, config.embed_dim)[:near]
        # Each block starts as the identity, so depth does not slow the first updates.
        block.attention.output.weight.zero_()
        block.feed_forward.down.weight.zero_()


def _bias(inv_freq: Tensor, offsets: Tensor, width: int) -> Tensor:
    """Return [width, 1], which added to every weight column gives each head its offset's phases."""
    used, head_dim = inv_freq > _MIN_FREQUENCY, 2 * inv_freq.size(1)
    # With very few heads, a sharp peak can keep all of them from learning to look further.
    peak = _PEAK_SCORE * min(1, len(offsets) / len(_OFFSETS))
    radius = used * (peak / used.sum() * head_dim**0.5) ** 0.5
    phases = torch.cat(
        [radius * (inv_freq * offsets).cos(), radius * (inv_freq * offsets).sin()], 1
    )
    return phases.view(width, 1) * math.sqrt(2) / width  # a normed embedding sums to width / √2
