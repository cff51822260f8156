"""Reading a text word by word: each word's pieces, and their hidden states at any length."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from xlm.inference.pooling import longest_sentence
from xlm.tasks.base import Task
from xlm.tasks.batch import NO_TARGET, Batch
from xlm.text.splitters import Characters
from xlm.text.tokenizer import Tokenizer


@dataclasses.dataclass(frozen=True)
class Pieces:
    ids: list[int]
    sizes: list[int]  # how many of the ids each word has; at least one

    @property
    def owners(self) -> Tensor:
        """The index of each piece's word."""
        return torch.repeat_interleave(torch.tensor(self.sizes, dtype=torch.long))

    def by_word(self, states: Tensor) -> Tensor:
        """Average `states` [pieces, layers, dim] within each word."""
        sums = states.new_zeros(len(self.sizes), *states.shape[1:])
        return sums.index_add_(0, self.owners, states) / torch.tensor(self.sizes)[:, None, None]


def split_words(tokenizer: Tokenizer, sentences: Sequence[Sequence[str]]) -> list[Pieces]:
    """Tokenize words as if joined by spaces. One that the tokenizer drops becomes <unk>."""
    splitter = tokenizer.splitter
    if isinstance(splitter, Characters):  # a word must begin with a letter of its own
        spelt = [[f"{word} " for word in words[:-1]] + [*words[-1:]] for words in sentences]
    else:
        spelt = [[*words[:1]] + [f" {word}" for word in words[1:]] for words in sentences]
    firsts = list({text: None for texts in spelt for text in texts[:1]})
    others = list({text: None for texts in spelt for text in texts[1:]})
    first, other = (
        dict(zip(texts, splitter.encode(texts, continued) if texts else (), strict=True))
        for texts, continued in ((firsts, False), (others, True))
    )
    found = []
    for texts in spelt:
        ids = [(other if n else first)[text] or [tokenizer.unk_id] for n, text in enumerate(texts)]
        found.append(Pieces(list(itertools.chain(*ids)), list(map(len, ids))))
    return found


def _windows(length: int, room: int) -> Iterator[tuple[int, int, int]]:
    """Yield each window's start, and the span that it answers for: its middle half, or an end."""
    margin, done = room // 4, 0
    while done < length:
        start = max(0, min(done - margin, length - room))
        end = length if start + room >= length else start + room - margin
        yield start, done, end
        done = end


def in_windows(task: Task, rows: Sequence[Tensor], language: str, room: int) -> Batch:
    """Lay out unpadded `rows`, a longer one as overlapping windows of `room` tokens.

    The targets number the tokens of all rows in turn. Each number stands once, in the window that
    gives its token the most context.
    """
    (before, after), offset = task.layout.around_sentence(), 0
    windows, numbers = [], []
    for row in rows:
        for start, first, end in _windows(len(row), room):
            windows.append(row[start : start + room])
            numbers.append((len(before) + first - start, torch.arange(first, end) + offset))
        offset += len(row)
    padded = pad_sequence(windows, True, task.tokenizer.pad_id)
    batch = task.layout.pack([[before, padded, after]], [language])
    targets = torch.full_like(batch.tokens, NO_TARGET)
    for window, (place, own) in enumerate(numbers):
        targets[window, place : place + len(own)] = own
    return dataclasses.replace(batch, targets=targets, prefix=task.layout.prefix(batch.tokens))


@torch.no_grad()
def piece_states(
    task: Task, sentences: Sequence[Pieces], language: str, layers: range, batch_size: int
) -> list[Tensor]:
    """Return each sentence's hidden states [pieces, layers, dim], on the CPU."""
    transformer = task.transformer
    room = longest_sentence(task)
    found = [torch.zeros(0, len(layers), transformer.config.embed_dim)] * len(sentences)
    filled = (index for index, each in enumerate(sentences) if each.ids)
    order = sorted(filled, key=lambda index: len(sentences[index].ids))
    for start in range(0, len(order), batch_size):
        chosen = order[start : start + batch_size]
        rows, states = [torch.tensor(sentences[index].ids) for index in chosen], []
        for batch in in_windows(task, rows, language, room).split(batch_size):
            tokens = batch.tokens.to(transformer.device)
            segments = task.segments(tokens, language)
            every = transformer.states(tokens, prefix=batch.prefix, segments=segments)
            wanted = torch.stack([*itertools.islice(every, layers.start, layers.stop)], 2)
            states.append(wanted.float().cpu()[batch.targets != NO_TARGET])
        for index, own in zip(chosen, torch.cat(states).split([*map(len, rows)]), strict=True):
            found[index] = own
    return found
