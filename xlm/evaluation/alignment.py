"""Cross-lingual alignment metrics: translation retrieval accuracy and the TLM gain."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from xlm.data.dataset import Corpus
from xlm.inference.pooling import embedding_task, sentence_vectors
from xlm.tasks.base import Task
from xlm.tasks.batch import NO_TARGET
from xlm.tasks.masked import MaskingTask
from xlm.tasks.multitask import MultiTaskModel

_MOST_CONTROLS = 4  # special tokens around and between the two sentences
_QUERIES_AT_ONCE = 1024


@dataclass(frozen=True)
class Pool:
    """A retrieval pool: tokenized sentence pairs in which each sentence has one translation."""

    languages: tuple[str, str]
    sides: tuple[Sequence[Sequence[int]], ...]

    def __len__(self) -> int:
        return len(self.sides[0])

    def first(self, count: int | None) -> "Pool":
        return Pool(self.languages, tuple(side[:count] for side in self.sides))


def pools_of(network: MultiTaskModel, corpus: Corpus, most: int) -> list[Pool]:
    """Return a pool per language pair: up to `most` evenly spaced pairs, without duplicates."""
    options, positions = network.options, network.transformer.config.positions
    longest = max(options.src_maxlen, options.tgt_maxlen)
    if positions:
        longest = min(longest, (positions - _MOST_CONTROLS) // 2)
    pools = []
    for languages in corpus.language_pairs:
        pairs = corpus.pairs(*languages, [(1, longest)] * 2)
        if min(size := len(pairs.first), most) < 2:
            continue
        chosen = np.linspace(0, size - 1, min(size, most)).round().astype(int)
        halves = (half.read(chosen, -1).tolist() for half in (pairs.first, pairs.second))
        firsts: dict[tuple[int, ...], None] = {}
        seconds: dict[tuple[int, ...], None] = {}
        for padded in zip(*halves, strict=True):
            first, second = (tuple(i for i in row if i >= 0) for row in padded)
            if first not in firsts and second not in seconds:
                firsts[first] = seconds[second] = None
        if len(firsts) > 1:
            pools.append(Pool(languages, (list(firsts), list(seconds))))
    return pools


def pool_vectors(
    network: MultiTaskModel, pool: Pool, center: bool, batch_size: int
) -> list[Tensor]:
    """Return each side's L2-normalised sentence embeddings, [layers + 1, pairs, dim]."""
    task = embedding_task(network.by_name.values())
    layers = range(network.transformer.config.layers + 1)
    sides = (
        sentence_vectors(task, rows, language, layers, batch_size)
        for rows, language in zip(pool.sides, pool.languages, strict=True)
    )
    return [F.normalize(v - center * v.mean(1, keepdim=True), dim=-1) for v in sides]


def retrieval_scores(pool: Pool, vectors: Sequence[Tensor]) -> dict[str, float]:
    """Return, per layer and direction, how often the nearest neighbour is the translation."""
    scores = {}
    for direction in (1, -1):
        name = f"retrieval/{'-'.join(pool.languages[::direction])}"
        for layer, (queries, keys) in enumerate(zip(*vectors[::direction], strict=True)):
            nearest = [(chunk @ keys.T).argmax(1) for chunk in queries.split(_QUERIES_AT_ONCE)]
            hits = int((torch.cat(nearest) == torch.arange(len(pool))).sum())
            scores[f"{name}/accuracy@{layer}"] = hits / len(pool)
        scores[f"{name}/chance"] = 1 / len(pool)
    return scores


@torch.no_grad()
def gain_scores(network: MultiTaskModel, pool: Pool, batch_size: int) -> dict[str, float]:
    """Return the TLM gain: masked loss with wrong translations minus that with true ones."""
    tasks = [t for t in network.by_name.values() if isinstance(t, MaskingTask) and t.learns_masks]
    if not tasks:
        return {}
    task, pad_id, rng = tasks[0], network.tokenizer.pad_id, torch.Generator().manual_seed(0)
    sides = []
    for rows in pool.sides:
        tokens = pad_sequence([torch.tensor(ids) for ids in rows], True, pad_id)
        inputs, targets = task.mask(tokens, rng)
        sides.append(torch.stack([inputs, targets.masked_fill(tokens == pad_id, pad_id)]))
    # After sorting by length, a neighbour's translation is wrong but about as long.
    order = torch.tensor([len(ids) for ids in pool.sides[1]]).argsort(stable=True)
    true, wrong = (
        _pair_loss(task, sides[0][:, order], sides[1][:, partners], pool.languages, batch_size)
        for partners in (order, order.roll(1))
    )
    return {f"tlm/{'-'.join(pool.languages)}/gain": wrong - true}


def _pair_loss(
    task: Task, first: Tensor, second: Tensor, languages: Sequence[str], batch_size: int
) -> float:
    """Return the mean masked loss of the pairs. A side is [2, pairs, time]: inputs, targets."""
    opening, eos = task.layout.frame.opening, [task.tokenizer.eos_id]
    special_ids = torch.tensor(list(task.tokenizer.controls.values()))
    total, count = 0.0, 0
    for chunks in zip(first.split(batch_size, 1), second.split(batch_size, 1), strict=True):
        batch, answers = (
            task.layout.pack([[opening, a, task.layout.between], [b, eos]], languages)
            for a, b in zip(*chunks, strict=True)
        )
        targets = answers.tokens.masked_fill(torch.isin(answers.tokens, special_ids), NO_TARGET)
        (loss,) = Task.losses(task, dataclasses.replace(batch, targets=targets)).values()
        total, count = total + float(loss.logged), count + loss.count
    return total / max(1, count)
