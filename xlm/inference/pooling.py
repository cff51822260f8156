"""Sentence embeddings by mean pooling a layer's hidden states, special tokens included."""

import itertools
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from xlm.errors import OptionError
from xlm.nn.ops import mean_where
from xlm.tasks.base import Task


def embedding_task(tasks: Iterable[Task]) -> Task:
    """Pick the task that embeds sentences: one trained on pairs, or else a bidirectional one."""
    return min(tasks, key=lambda task: (not task.data.parallel, task.exports_as == "causal"))


def layer_index(layer: int, layers: int) -> int:
    """Return --layer as an index into the embeddings and the blocks' outputs."""
    if not -layers - 1 <= layer <= layers:
        raise OptionError(f"--layer {layer}: this model has layers 0 (the embeddings) to {layers}.")
    return layer % (layers + 1)


def longest_sentence(task: Task) -> int:
    return max(1, task.context - sum(map(len, task.layout.around_sentence())))


@torch.no_grad()
def sentence_vectors(
    task: Task, rows: Sequence[Sequence[int]], language: str, layers: range, batch_size: int
) -> Tensor:
    """Return mean-pooled embeddings [layers, rows, dim] on the CPU. Layer 0 is the embeddings."""
    transformer, pad_id = task.transformer, task.tokenizer.pad_id
    (before, after), longest = task.layout.around_sentence(), longest_sentence(task)
    framed = [torch.tensor([*before, *ids[:longest], *after], dtype=torch.long) for ids in rows]
    vectors = torch.zeros(len(layers), len(rows), transformer.config.embed_dim)
    order = sorted((i for i, ids in enumerate(rows) if len(ids)), key=lambda i: len(rows[i]))
    for start in range(0, len(order), batch_size):
        batch = order[start : start + batch_size]
        tokens = pad_sequence([framed[i] for i in batch], True, pad_id).to(transformer.device)
        states = transformer.states(
            tokens, prefix=task.layout.prefix(tokens), segments=task.segments(tokens, language)
        )
        for index, layer in enumerate(itertools.islice(states, layers.start, layers.stop)):
            vectors[index, batch] = mean_where(layer.float(), tokens != pad_id).cpu()
    return vectors
