"""Sentence embeddings by mean pooling a layer's hidden states, special tokens included."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from xlm.errors import OptionError
from xlm.nn.ops import mean_where
from xlm.tasks.base import Task
from xlm.tasks.lengths import equal_windows


def embedding_task(tasks: Iterable[Task]) -> Task:
    """Pick the task that embeds sentences: one trained on pairs, or else a bidirectional one."""
    return min(tasks, key=lambda task: (not task.data.parallel, task.exports_as == "causal"))


def layer_index(layer: int, layers: int) -> int:
    """Return --layer as an index into the embeddings and the blocks' outputs."""
    if not -layers - 1 <= layer <= layers:
        raise OptionError(f"--layer {layer}: this model has layers 0 (the embeddings) to {layers}.")
    return layer % (layers + 1)


def longest_sentence(task: Task) -> int:
    """Return how many tokens of a sentence fit the context beside its special tokens."""
    before, after = task.layout.around_sentence()
    return max(1, task.context - len(before) - len(after))


def batches_by_length(rows: Sequence[Sequence[int]], batch_size: int) -> list[list[int]]:
    """Return the indices of the non-empty rows, in batches that need little padding."""
    indices = [index for index, ids in enumerate(rows) if len(ids)]
    indices.sort(key=lambda index: len(rows[index]))
    return [indices[start : start + batch_size] for start in range(0, len(indices), batch_size)]


def layer_states(task: Task, tokens: Tensor, language: str, layers: range) -> Iterator[Tensor]:
    """Yield the hidden states [rows, time, dim] of each of `layers`. Later layers are not run."""
    prefix = task.layout.prefix(tokens)  # On the CPU, reading it does not wait for a GPU.
    tokens = tokens.to(task.transformer.device)
    states = task.transformer.states(
        tokens, prefix=prefix, segments=task.segments(tokens, language)
    )
    return itertools.islice(states, layers.start, layers.stop)


@torch.no_grad()
def sentence_vectors(
    task: Task, rows: Sequence[Sequence[int]], language: str, layers: range, batch_size: int
) -> Tensor:
    """Return mean-pooled embeddings [layers, rows, dim] on the CPU. Layer 0 is the embeddings.

    A row longer than the context is read in windows, each of which counts by its tokens.
    """
    longest = longest_sentence(task)
    windows = []
    row_of_window = []
    for row, ids in enumerate(rows):
        for window in equal_windows(ids, longest):
            windows.append(window)
            row_of_window.append(row)

    pad_id = task.tokenizer.pad_id
    before, after = task.layout.around_sentence()
    vectors = torch.zeros(len(layers), len(rows), task.transformer.config.embed_dim)
    for indices in batches_by_length(windows, batch_size):
        framed_windows = []
        shares = []
        for index in indices:
            ids = [*before, *windows[index], *after]
            framed_windows.append(torch.tensor(ids, dtype=torch.long))
            shares.append(len(windows[index]) / len(rows[row_of_window[index]]))
        tokens = pad_sequence(framed_windows, batch_first=True, padding_value=pad_id)
        is_token = (tokens != pad_id).to(task.transformer.device)
        batch_rows = torch.tensor([row_of_window[index] for index in indices])
        weights = torch.tensor(shares)[:, None]
        for layer, states in enumerate(layer_states(task, tokens, language, layers)):
            means = mean_where(states.float(), is_token).cpu()  # [windows, dim]
            vectors[layer].index_add_(0, batch_rows, weights * means)
    return vectors
