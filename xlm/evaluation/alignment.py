"""How well a model aligns two languages: translation retrieval accuracy, and the TLM gain."""

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from xlm.data.dataset import Corpus
from xlm.data.iterators import Ids, Spans
from xlm.errors import warn
from xlm.inference.pooling import embedding_task, sentence_vectors
from xlm.tasks.base import Task
from xlm.tasks.batch import NO_TARGET, Batch
from xlm.tasks.lengths import loses_too_much
from xlm.tasks.masked import MaskingTask
from xlm.tasks.model_config import MOST_CONTROLS
from xlm.tasks.multitask import MultiTaskModel
from xlm.tasks.pair_lengths import ANY_LENGTH

Sentence = tuple[int, ...]  # its token ids

_FEWEST_PAIRS = 2  # both scores need a wrong translation to compare the true one with
_QUERIES_AT_ONCE = 1024  # their cosines with 10,000 sentences take 41 MB


@dataclass(frozen=True)
class Pool:
    """A retrieval pool: tokenized sentence pairs in which each sentence has one translation."""

    languages: tuple[str, str]
    sides: tuple[Sequence[Sentence], Sequence[Sentence]]

    def __len__(self) -> int:
        return len(self.sides[0])

    def first(self, count: int | None) -> "Pool":
        sources, targets = self.sides
        return Pool(self.languages, (sources[:count], targets[:count]))


def pools_of(network: MultiTaskModel, corpus: Corpus, most: int) -> list[Pool]:
    """Return a pool per language pair: up to `most` evenly spaced pairs, without duplicates."""
    pools = []
    for languages in corpus.language_pairs:
        pairs = corpus.pairs(*languages, ANY_LENGTH)
        available = len(pairs.first)
        count = min(available, most)
        if count < _FEWEST_PAIRS:
            continue
        rows = np.linspace(0, available - 1, count).round().astype(int)
        sources = _sentences(pairs.first, rows)
        targets = _sentences(pairs.second, rows)
        pool = Pool(languages, _without_repeats(sources, targets))
        if len(pool) >= _FEWEST_PAIRS:
            pools.append(pool)
    return pools


def _sentences(side: Spans, rows: Ids) -> list[Sentence]:
    """Read each row by itself, since one long document would pad all the others."""
    sentences = []
    for index in range(len(rows)):
        (ids,) = side.read(rows[index : index + 1], pad_id=0).tolist()
        sentences.append(tuple(ids))
    return sentences


def _without_repeats(
    sources: Iterable[Sentence], targets: Iterable[Sentence]
) -> tuple[list[Sentence], list[Sentence]]:
    """Drop a pair if an earlier one has either of its sentences, so that one answer is right."""
    translations: dict[Sentence, Sentence] = {}
    kept_targets = set()
    for source, target in zip(sources, targets, strict=True):
        if source not in translations and target not in kept_targets:
            translations[source] = target
            kept_targets.add(target)
    return list(translations), list(translations.values())


# Retrieval


def pool_vectors(
    network: MultiTaskModel, pool: Pool, center: bool, batch_size: int
) -> list[Tensor]:
    """Return each side's L2-normalised sentence embeddings, [layers + 1, pairs, dim]."""
    task = embedding_task(network.by_name.values())
    layers = range(network.transformer.config.layers + 1)
    sides = []
    for sentences, language in zip(pool.sides, pool.languages, strict=True):
        vectors = sentence_vectors(task, sentences, language, layers, batch_size)
        if center:
            # A side's mean is what its sentences share, which is mostly their language.
            vectors = vectors - vectors.mean(1, keepdim=True)
        sides.append(F.normalize(vectors, dim=-1))
    return sides


def retrieval_scores(pool: Pool, vectors: Sequence[Tensor]) -> dict[str, float]:
    """Return, per layer and direction, how often the nearest neighbour is the translation."""
    scores = {}
    for source, target in ((0, 1), (1, 0)):
        name = f"retrieval/{pool.languages[source]}-{pool.languages[target]}"
        for layer in range(len(vectors[source])):
            accuracy = _retrieval_accuracy(vectors[source][layer], vectors[target][layer])
            scores[f"{name}/accuracy@{layer}"] = accuracy
        scores[f"{name}/chance"] = 1 / len(pool)
    return scores


def _retrieval_accuracy(queries: Tensor, keys: Tensor) -> float:
    """Return the share of queries whose nearest key is in the same row. Both are [pairs, dim]."""
    nearest = [(chunk @ keys.T).argmax(1) for chunk in queries.split(_QUERIES_AT_ONCE)]
    is_hit = torch.cat(nearest) == torch.arange(len(queries))
    return int(is_hit.sum()) / len(queries)


# The TLM gain


@dataclass(frozen=True)
class _MaskedSide:
    inputs: Tensor  # [pairs, time]
    targets: Tensor  # [pairs, time], padded as the inputs are

    def select(self, rows: Tensor | slice) -> "_MaskedSide":
        return _MaskedSide(self.inputs[rows], self.targets[rows])


@torch.no_grad()
def gain_scores(
    network: MultiTaskModel, pool: Pool, batch_size: int, most_pairs: int | None = None
) -> dict[str, float]:
    """Return the TLM gain: masked loss with wrong translations minus that with true ones."""
    task = _masking_task(network)
    if task is None:
        return {}
    pool = _within_one_row(network, pool).first(most_pairs)
    if len(pool) < _FEWEST_PAIRS:
        return {}
    # Each sentence is masked once, so that the two losses have the same targets.
    rng = torch.Generator().manual_seed(0)
    first = _mask(task, pool.sides[0], rng)
    second = _mask(task, pool.sides[1], rng)

    # After sorting by length, a neighbour's translation is wrong but about as long.
    order = torch.tensor([len(ids) for ids in pool.sides[1]]).argsort(stable=True)
    sentences = first.select(order)
    true_loss = _pair_loss(task, sentences, second.select(order), pool.languages, batch_size)
    neighbours = second.select(order.roll(1))
    wrong_loss = _pair_loss(task, sentences, neighbours, pool.languages, batch_size)
    return {f"tlm/{'-'.join(pool.languages)}/gain": wrong_loss - true_loss}


def _within_one_row(network: MultiTaskModel, pool: Pool) -> Pool:
    """Return the pairs that the gain is defined for: those whose sentences can share a row."""
    longest = max(network.options.src_maxlen, network.options.tgt_maxlen)
    positions = network.transformer.config.positions
    if positions:
        longest = min(longest, (positions - MOST_CONTROLS) // 2)
    sources = []
    targets = []
    for source, target in zip(*pool.sides, strict=True):
        if max(len(source), len(target)) <= longest:
            sources.append(source)
            targets.append(target)
    if loses_too_much(len(pool) - len(sources), len(pool)):
        warn(
            f"the TLM gain is that of the {len(sources):,} of {len(pool):,} "
            f"{'-'.join(pool.languages)} pairs with up to {longest} tokens a side"
        )
    return Pool(pool.languages, (sources, targets))


def _masking_task(network: MultiTaskModel) -> MaskingTask | None:
    for task in network.by_name.values():
        if isinstance(task, MaskingTask) and task.learns_masks:
            return task
    return None


def _mask(task: MaskingTask, sentences: Sequence[Sentence], rng: torch.Generator) -> _MaskedSide:
    pad_id = task.tokenizer.pad_id
    rows = [torch.tensor(ids) for ids in sentences]
    tokens = pad_sequence(rows, batch_first=True, padding_value=pad_id)
    inputs, targets = task.mask(tokens, rng)
    return _MaskedSide(inputs, targets.masked_fill(tokens == pad_id, pad_id))


def _pair_loss(
    task: Task, first: _MaskedSide, second: _MaskedSide, languages: Sequence[str], batch_size: int
) -> float:
    """Return the mean masked loss of the pairs, with each pair in one row."""
    total = 0.0
    count = 0
    for start in range(0, len(first.inputs), batch_size):
        rows = slice(start, start + batch_size)
        batch = _pair_batch(task, first.select(rows), second.select(rows), languages)
        # This is the plain cross-entropy, whatever the task's own `losses` adds to it.
        (loss,) = Task.losses(task, batch).values()
        total += float(loss.logged)
        count += loss.count
    return total / max(1, count)


def _pair_batch(
    task: Task, first: _MaskedSide, second: _MaskedSide, languages: Sequence[str]
) -> Batch:
    layout = task.layout

    def pack(first_ids: Tensor, second_ids: Tensor) -> Batch:
        first_side = (layout.frame.opening, first_ids, layout.between)
        second_side = (second_ids, [task.tokenizer.eos_id])
        return layout.pack([first_side, second_side], languages)

    # Packing the targets as the inputs keeps them in step. The special tokens are no targets.
    targets = pack(first.targets, second.targets).tokens
    special_ids = torch.tensor(list(task.tokenizer.controls.values()))
    targets = targets.masked_fill(torch.isin(targets, special_ids), NO_TARGET)
    return dataclasses.replace(pack(first.inputs, second.inputs), targets=targets)
