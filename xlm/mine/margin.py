"""Bitext mining by the ratio margin of Artetxe and Schwenk (2019).

Some sentences are near everything, so a pair's cosine is divided by the mean cosine of both
sentences' nearest neighbours. The similarities are computed a block at a time, and never all kept.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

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

_LINES_AT_ONCE = 2048
_BLOCK = 2048  # rows and columns of similarities
_FEWEST_CENTRED = 10  # lines; the mean of fewer is mostly their meaning, not their language
_LEAST_MEAN = 1e-3  # of the neighbours' cosines, which a tiny text can make negative


@dataclass(frozen=True)
class Mined:
    source: str
    target: str
    margin: float


def mine(
    network: MultiTaskModel,
    texts: Sequence[Sequence[str]],
    options: MineOptions,
    languages: Sequence[str | None] = (None, None),
) -> list[Mined]:
    """Return the pairs that two `texts` hold, the best first. No line is in two of them."""
    # A repeated line would be its own neighbour, and lower its margin.
    first, second = (
        list(dict.fromkeys(filter(None, (checked(t).strip() for t in side)))) for side in texts
    )
    if not first or not second:
        raise DataError("mining needs lines in both texts, but one is blank.")
    vectors = [
        _embed(network, *each, options) for each in zip((first, second), languages, strict=True)
    ]
    found = best_pairs(vectors[0], vectors[1], options.neighbours, network.transformer.device)
    return [
        Mined(first[a], second[b], margin) for margin, a, b in found if margin >= options.threshold
    ]


def _embed(
    network: MultiTaskModel, lines: Sequence[str], language: str | None, options: MineOptions
) -> Tensor:
    """Return centred unit vectors, in 16 bits to halve their memory."""
    layer, task = options.layer, embedding_task(network.by_name.values())
    if layer is None:
        layer = -1 if task.data.parallel else round(2 * task.transformer.config.layers / 3)
    embedder = Embedder(
        network, EmbedOptions(layer=layer, lang=language, batch_size=options.batch_size)
    )
    vectors = torch.empty(len(lines), embedder.width, dtype=torch.float16)
    total = torch.zeros(embedder.width, dtype=torch.float64)
    with tqdm(total=len(lines), unit="line", disable=None, delay=2, leave=False) as bar:
        for start in range(0, len(lines), _LINES_AT_ONCE):
            found = torch.from_numpy(embedder(lines[start : start + _LINES_AT_ONCE])[0])
            vectors[start : start + len(found)] = found = F.normalize(found)
            total += found.sum(0)
            bar.update(len(found))
    mean = total.float() / len(lines) * (len(lines) >= _FEWEST_CENTRED)
    for block in vectors.split(_BLOCK):
        block.copy_(F.normalize(block.float() - mean))
    return vectors


class _Nearest:
    """Each line's highest cosines so far, and the lines of the other text that have them."""

    def __init__(self, lines: int, count: int) -> None:
        self.cosines = torch.full((lines, count), -torch.inf)
        self.indices = torch.zeros(lines, count, dtype=torch.long)

    def add(self, start: int, block: Tensor, offset: int) -> None:
        rows, count = slice(start, start + len(block)), self.cosines.size(1)
        cosines, indices = (each.cpu() for each in block.topk(min(count, block.size(1))))
        self.cosines[rows], kept = torch.cat([self.cosines[rows], cosines], 1).topk(count)
        self.indices[rows] = torch.cat([self.indices[rows], indices + offset], 1).gather(1, kept)

    def best(self, other: "_Nearest") -> tuple[list[float], list[int]]:
        """Return each line's highest margin, and the line that it has it with."""
        means = (self.cosines.mean(1, keepdim=True) + other.cosines.mean(1)[self.indices]) / 2
        margins, places = (self.cosines.relu() / means.clamp(min=_LEAST_MEAN)).max(1, keepdim=True)
        return margins[:, 0].tolist(), self.indices.gather(1, places)[:, 0].tolist()


def best_pairs(
    first: Tensor, second: Tensor, neighbours: int, device: torch.device
) -> list[tuple[float, int, int]]:
    """Return each line's best pair as its margin and rows, unless a better pair takes a row."""
    forward = _Nearest(len(first), min(neighbours, len(second)))
    backward = _Nearest(len(second), min(neighbours, len(first)))
    blocks = list(itertools.product(range(0, len(first), _BLOCK), range(0, len(second), _BLOCK)))
    for a, b in tqdm(blocks, unit="block", disable=None, delay=2, leave=False):
        rows, columns = first[a : a + _BLOCK].to(device), second[b : b + _BLOCK].to(device)
        cosines = rows.float() @ columns.float().T
        forward.add(a, cosines, b)
        backward.add(b, cosines.T, a)
    candidates = [(m, a, b) for a, (m, b) in enumerate(zip(*forward.best(backward), strict=True))]
    candidates += [(m, a, b) for b, (m, a) in enumerate(zip(*backward.best(forward), strict=True))]
    pairs, firsts, seconds = [], set[int](), set[int]()
    for margin, a, b in sorted(candidates, key=lambda each: -each[0]):
        if a not in firsts and b not in seconds:
            pairs.append((margin, a, b))
            firsts.add(a)
            seconds.add(b)
    return pairs
