"""Bitext mining by the ratio margin of Artetxe and Schwenk (2019).

Some sentences are near everything, so a pair's cosine is divided by the mean cosine of both
sentences' nearest neighbours. The similarities are computed a block at a time, and never all kept.
"""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from xlm.config import EmbedOptions
from xlm.errors import DataError
from xlm.inference.embedding import Embedder
from xlm.inference.pooling import embedding_task
from xlm.mine.options import MineOptions
from xlm.tasks.multitask import MultiTaskModel
from xlm.text.tokenizer import checked

# Only this many lines have 32-bit vectors at a time. A square of their cosines takes 16 MB.
_BLOCK_LINES = 2048
# The mean vector of fewer lines is mostly their meaning, and not their language.
_FEWEST_LINES_TO_CENTRE = 10
# In a tiny text, the neighbours' mean cosine can be zero or negative, which is no divisor.
_LEAST_MEAN_COSINE = 1e-3


@dataclass(frozen=True)
class Mined:
    source: str
    target: str
    margin: float


class Match(NamedTuple):
    """A candidate pair, as the rows of its two vectors."""

    margin: float
    source: int
    target: int


def mine(
    network: MultiTaskModel,
    texts: Sequence[Sequence[str]],
    options: MineOptions,
    languages: Sequence[str | None] = (None, None),
) -> list[Mined]:
    """Return the pairs that two `texts` hold, the best first. No line is in two of them."""
    sources = _distinct_lines(texts[0])
    targets = _distinct_lines(texts[1])
    if not sources or not targets:
        raise DataError("mining needs lines in both texts, but one is blank.")
    source_vectors = _embed(network, sources, languages[0], options)
    target_vectors = _embed(network, targets, languages[1], options)

    device = network.transformer.device
    pairs = []
    for match in best_pairs(source_vectors, target_vectors, options.neighbours, device):
        if match.margin >= options.threshold:
            pairs.append(Mined(sources[match.source], targets[match.target], match.margin))
    return pairs


def _distinct_lines(lines: Iterable[str]) -> list[str]:
    """Drop blank lines, and repeats: a line's copy would be a neighbour, and lower its margin."""
    stripped = [checked(line).strip() for line in lines]
    return [line for line in dict.fromkeys(stripped) if line]


def _embed(
    network: MultiTaskModel, lines: Sequence[str], language: str | None, options: MineOptions
) -> Tensor:
    """Return centred unit vectors [lines, dim], in 16 bits to halve their memory."""
    layer = _default_layer(network) if options.layer is None else options.layer
    embedder = Embedder(
        network, EmbedOptions(layer=layer, lang=language, batch_size=options.batch_size)
    )
    vectors = torch.empty(len(lines), embedder.width, dtype=torch.float16)
    total = torch.zeros(embedder.width, dtype=torch.float64)
    with tqdm(total=len(lines), unit="line", disable=None, delay=2, leave=False) as bar:
        for start in range(0, len(lines), _BLOCK_LINES):
            embeddings, _ = embedder(lines[start : start + _BLOCK_LINES])
            block = F.normalize(torch.from_numpy(embeddings))
            vectors[start : start + len(block)] = block
            total += block.sum(0)
            bar.update(len(block))

    # Subtracting a text's mean removes what its lines share, which is their language.
    mean = torch.zeros(embedder.width)
    if len(lines) >= _FEWEST_LINES_TO_CENTRE:
        mean = total.float() / len(lines)
    for block in vectors.split(_BLOCK_LINES):
        block.copy_(F.normalize(block.float() - mean))
    return vectors


def _default_layer(network: MultiTaskModel) -> int:
    """Training on pairs aligns the last layer. Without it, languages are closest further down."""
    layers = network.transformer.config.layers
    if embedding_task(network.by_name.values()).data.parallel:
        return layers
    return round(2 * layers / 3)


def best_pairs(
    sources: Tensor,
    targets: Tensor,
    neighbours: int,
    device: torch.device,
    block_lines: int = _BLOCK_LINES,
) -> list[Match]:
    """Match two texts' unit vectors, the best pair first. `block_lines` only bounds the memory."""
    near_sources = _Neighbours(len(sources), min(neighbours, len(targets)))
    near_targets = _Neighbours(len(targets), min(neighbours, len(sources)))
    rows = range(0, len(sources), block_lines)
    columns = range(0, len(targets), block_lines)
    corners = list(itertools.product(rows, columns))
    for row, column in tqdm(corners, unit="block", disable=None, delay=2, leave=False):
        source_block = sources[row : row + block_lines].to(device).float()
        target_block = targets[column : column + block_lines].to(device).float()
        cosines = source_block @ target_block.T
        near_sources.update(cosines, row, column)
        near_targets.update(cosines.T, column, row)

    # Every line of either text proposes its best partner.
    candidates = []
    for source, (margin, target) in enumerate(near_sources.best_partners(near_targets)):
        candidates.append(Match(margin, source, target))
    for target, (margin, source) in enumerate(near_targets.best_partners(near_sources)):
        candidates.append(Match(margin, source, target))
    return _one_to_one(candidates)


def _one_to_one(candidates: Iterable[Match]) -> list[Match]:
    """Take the candidates from the best down, but none with a line that is taken already."""
    matches = []
    taken_sources = set()
    taken_targets = set()
    for match in sorted(candidates, key=lambda match: match.margin, reverse=True):
        if match.source not in taken_sources and match.target not in taken_targets:
            matches.append(match)
            taken_sources.add(match.source)
            taken_targets.add(match.target)
    return matches


class _Neighbours:
    """For each line of one text, the `count` nearest lines of the other text so far."""

    def __init__(self, lines: int, count: int) -> None:
        self.count = count
        self.cosines = torch.full((lines, count), -torch.inf)
        self.indices = torch.zeros(lines, count, dtype=torch.long)

    def update(self, block: Tensor, first_row: int, first_column: int) -> None:
        """Take in a block of cosines. Its rows are this text's lines, its columns the other's."""
        rows = slice(first_row, first_row + len(block))
        nearest = block.topk(min(self.count, block.size(1)))
        cosines = torch.cat([self.cosines[rows], nearest.values.cpu()], 1)
        indices = torch.cat([self.indices[rows], nearest.indices.cpu() + first_column], 1)
        kept = cosines.topk(self.count)
        self.cosines[rows] = kept.values
        self.indices[rows] = indices.gather(1, kept.indices)

    def best_partners(self, other: "_Neighbours") -> Iterable[tuple[float, int]]:
        """Return each line's highest margin, and the line of the `other` text that gives it."""
        line_means = self.cosines.mean(1, keepdim=True)  # [lines, 1]
        neighbour_means = other.cosines.mean(1)[self.indices]  # [lines, count]
        means = (line_means + neighbour_means) / 2
        # No margin is negative, so that a threshold of 0 keeps every candidate.
        margins = self.cosines.relu() / means.clamp(min=_LEAST_MEAN_COSINE)
        best = margins.max(1, keepdim=True)
        partners = self.indices.gather(1, best.indices)
        return zip(best.values[:, 0].tolist(), partners[:, 0].tolist(), strict=True)
