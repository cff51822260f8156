"""Weight initialization that skips the early loss plateau, without changing the architecture.

From random weights, a masked model stays at the unigram loss until attention finds a token's
neighbours. The default block starts out attending to them. All embeddings share one direction,
which queries and keys read as a bias; its rotary phases make a head's scores peak at one offset.

Such a head is slow to learn long-range attention, which TLM needs to search the other sentence.
With `far_heads`, half of the heads above the first block keep their random initialization.

A translation mostly follows its source's order. With a `target_position`, the n-th source token
is always that far behind the n-th target token, and the far heads start out attending around it.
In the last two blocks they also start out copying what they see, as names and numbers need.
"""

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from xlm.nn.transformer import Transformer

_OFFSETS = (-1, 1, -2, 2)  # relative positions that successive heads attend to
# The rotary frequencies used, in radians per position, and the peak's score. Slower pairs are left
# for content, and faster ones make the peak sharp.
_LOCAL = (0.05, math.inf, 24)
_DIAGONAL = (0.005, 0.35, 6)
_COPY_GAIN = 3  # of a copied embedding, over the token's own


@torch.no_grad()
def init_weights(
    transformer: "Transformer", weight_init: str, far_heads: bool, target_position: int
) -> None:
    config = transformer.config
    for layer in transformer.modules():
        if isinstance(layer, nn.Embedding):
            nn.init.normal_(layer.weight, std=config.embed_std)
        elif isinstance(layer, nn.Linear):
            nn.Linear.reset_parameters(layer)
    if weight_init == "tuned" and config.is_fused:
        _init_attention(transformer, far_heads or target_position > 0, target_position)


def _init_attention(transformer: "Transformer", far_heads: bool, target_position: int) -> None:
    config = transformer.config
    transformer.embedding.weight += config.embed_std  # the shared direction: all ones
    # With equal signs, a tied head would begin by predicting each token to be its own input.
    transformer.norm.weight[1::2] = -1

    inv_freq = transformer.inv_freq[0]  # [1, head_dim / 2]
    offsets = torch.tensor(_OFFSETS).repeat(config.heads)[: config.heads, None]
    to_source = torch.full_like(offsets, -target_position)
    for layer, block in enumerate(transformer.layers):
        near = config.head_dim * (config.heads // 2 if far_heads and layer else config.heads)
        for weight, moves in ((block.attention.query.weight, 1), (block.attention.key.weight, 0)):
            weight[:near] += _bias(inv_freq, moves * offsets, *_LOCAL)[:near]
            if target_position:
                weight[near:] += _bias(inv_freq, moves * to_source, *_DIAGONAL)[near:]
        # Each block starts as the identity, so depth does not slow the first updates.
        block.attention.output.weight.zero_()
        block.feed_forward.down.weight.zero_()
    if target_position:
        _init_copying(transformer)


def _init_copying(transformer: "Transformer") -> None:
    """Make the far heads raise the tied logits of the tokens that they attend to."""
    config, width = transformer.config, transformer.config.embed_dim
    near = config.head_dim * (config.heads // 2)
    read = torch.eye(width) - 1 / width  # without the shared direction
    write = _COPY_GAIN * config.embed_std * transformer.norm.weight.diag()
    # Half of the heads carry half of an embedding, so it takes two blocks.
    halves = slice(width - near), slice(near, None)
    for block, half in zip(transformer.layers[:0:-1], halves, strict=False):
        block.attention.value.weight[near:] = read[half]
        block.attention.output.weight[:, near:] = write[:, half]


def _bias(inv_freq: Tensor, offsets: Tensor, slowest: float, fastest: float, peak: float) -> Tensor:
    """Return [width, 1], which added to every weight column gives each head its offset's phases."""
    used, head_dim = (slowest < inv_freq) & (inv_freq < fastest), 2 * inv_freq.size(1)
    # With very few heads, a sharp peak can keep all of them from learning to look further.
    peak *= min(1, len(offsets) / len(_OFFSETS))
    radius = used * (peak / used.sum().clamp(min=1) * head_dim**0.5) ** 0.5
    phases = torch.cat(
        [radius * (inv_freq * offsets).cos(), radius * (inv_freq * offsets).sin()], 1
    )
    width = phases.numel()
    return phases.view(width, 1) * math.sqrt(2) / width  # a normed embedding sums to width / √2
