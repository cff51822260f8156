"""The tuned initialization, which skips the early loss plateau without changing the architecture.

From random weights, a masked model stays at the unigram loss until attention finds a token's
neighbours. The default block starts out attending to them. All embeddings share one direction,
which queries and keys read as a bias; its rotary phases make a head's scores peak at one offset.

Such a head is slow to learn long-range attention, which TLM needs to search the other sentence.
With `far_heads`, half of the heads above the first block keep their random initialization.

A translation mostly follows its source's order. With a `target_position`, the n-th source token
is always that far behind the n-th target token, and the far heads start out attending around it.
In the last two blocks they also start out copying what they see, as names and numbers need.

In a changed block, only the layers that kept their usual names and shapes are touched.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class _Peak:
    """The shape of a head's initial scores around the offset that it attends to."""

    # The rotary frequencies that build the peak, in radians per position. Slower pairs are left
    # for content, and faster ones make the peak sharp.
    slowest: float
    fastest: float
    score: float


_NEIGHBOUR_PEAK = _Peak(slowest=0.05, fastest=math.inf, score=24)  # one token wide
_DIAGONAL_PEAK = _Peak(slowest=0.005, fastest=0.35, score=6)  # broad, as word order varies
_NEIGHBOURS = (-1, 1, -2, 2)  # the relative positions that successive heads attend to
_COPY_GAIN = 3  # A copied embedding outweighs the token's own by this much.


@dataclass(frozen=True)
class _Projections:
    """The four weights of one attention layer, each [width, width]."""

    query: Tensor
    key: Tensor
    value: Tensor
    output: Tensor


@torch.no_grad()
def tune_weights(
    *,
    embedding: nn.Embedding,
    blocks: Sequence[nn.Module],
    final_norm: nn.Module,
    inv_freq: Tensor,
    embed_std: float,
    far_heads: bool,
    target_position: int,
) -> None:
    """Shape the random weights of a new model. This draws no random numbers itself."""
    signs = getattr(final_norm, "weight", None)
    if signs is None:
        return  # Without its scales, a tied head would be swamped by the shared direction.
    embedding.weight += embed_std  # The shared direction is all ones.
    # With equal signs, a tied head would begin by predicting each token to be its own input.
    signs[1::2] *= -1

    width = embedding.embedding_dim
    head_dim = 2 * len(inv_freq)
    heads = width // head_dim
    half_of_heads = head_dim * (heads // 2)  # in rows of a projection
    has_far_heads = far_heads or target_position > 0
    attentions = [_projections(block, width) for block in blocks]

    for layer, attention in enumerate(attentions):
        if attention is None:
            continue
        near_rows = half_of_heads if has_far_heads and layer > 0 else width
        neighbours = torch.tensor(_NEIGHBOURS).repeat(heads)[:heads]
        _aim(attention, slice(near_rows), neighbours, _NEIGHBOUR_PEAK, inv_freq)
        if target_position:
            source = torch.full([heads], -target_position)
            _aim(attention, slice(near_rows, None), source, _DIAGONAL_PEAK, inv_freq)
        # Each block starts as the identity, so depth does not slow the first updates.
        attention.output.zero_()
    for block in blocks:
        down = _weight(block, "feed_forward.down")
        if down is not None and len(down) == width:
            down.zero_()

    if target_position:
        _start_copying(attentions[1:], half_of_heads, _COPY_GAIN * embed_std * signs)


def _weight(block: nn.Module, name: str) -> Tensor | None:
    layer = dict(block.named_modules()).get(name)
    return layer.weight if isinstance(layer, nn.Linear) else None


def _projections(block: nn.Module, width: int) -> _Projections | None:
    """Return the block's attention weights, or None if it has other ones than usual."""
    weights = {}
    for name in ("query", "key", "value", "output"):
        weight = _weight(block, f"attention.{name}")
        if weight is None or weight.shape != (width, width):
            return None
        weights[name] = weight
    return _Projections(**weights)


def _aim(
    attention: _Projections, rows: slice, offsets: Tensor, peak: _Peak, inv_freq: Tensor
) -> None:
    """Make the heads in `rows` attend to their `offsets` [heads] from the current token."""
    attention.query[rows] += _phase_bias(offsets, peak, inv_freq)[rows]
    attention.key[rows] += _phase_bias(torch.zeros_like(offsets), peak, inv_freq)[rows]


def _phase_bias(offsets: Tensor, peak: _Peak, inv_freq: Tensor) -> Tensor:
    """Return [width, 1], which added to every weight column gives each head its offset's phases."""
    head_dim = 2 * len(inv_freq)
    # With very few heads, a sharp peak can keep all of them from learning to look further.
    score = peak.score * min(1, len(offsets) / len(_NEIGHBOURS))
    is_used = (peak.slowest < inv_freq) & (inv_freq < peak.fastest)
    # Each used pair adds radius² / √head_dim to the score at the peak.
    radius = (score / is_used.sum().clamp(min=1) * head_dim**0.5) ** 0.5
    radii = torch.where(is_used, radius, 0)
    angles = inv_freq * offsets[:, None]  # [heads, head_dim / 2]
    phases = torch.cat([radii * angles.cos(), radii * angles.sin()], 1)
    width = phases.numel()
    return phases.view(width, 1) * math.sqrt(2) / width  # A normed embedding sums to width / √2.


def _start_copying(
    attentions: Sequence[_Projections | None], near_rows: int, gains: Tensor
) -> None:
    """Make the far heads raise the tied logits of the tokens that they attend to."""
    width = len(gains)
    read = torch.eye(width) - 1 / width  # This leaves out the shared direction.
    write = gains.diag()
    # Half of the heads carry half of an embedding, so it takes the last two blocks.
    halves = (slice(width - near_rows), slice(near_rows, None))
    for attention, half in zip(reversed(attentions), halves, strict=False):
        if attention is not None:
            attention.value[near_rows:] = read[half]
            attention.output[:, near_rows:] = write[:, half]


@torch.no_grad()
def scale_copying(blocks: Iterable[nn.Module], factor: float) -> None:
    """Keep up with enlarged embeddings. Only the heads that copy have an output as yet."""
    for block in blocks:
        output = _weight(block, "attention.output")
        if output is not None:
            output *= factor
