"""Reading a text word by word: each word's pieces, and their hidden states at any length."""

import dataclasses
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from xlm.inference.pooling import batches_by_length, layer_states, longest_sentence
from xlm.tasks.base import Task
from xlm.tasks.batch import NO_TARGET, Batch
from xlm.text.splitters import Characters, Splitter
from xlm.text.tokenizer import Tokenizer


@dataclasses.dataclass(frozen=True)
class Pieces:
    """A sentence's tokens, and how they make up its words."""

    ids: list[int]
    sizes: list[int]  # how many of the ids each word has; at least one

    @property
    def owners(self) -> Tensor:
        """The index of each piece's word."""
        return torch.repeat_interleave(torch.tensor(self.sizes, dtype=torch.long))

    def by_word(self, states: Tensor) -> Tensor:
        """Average `states` [pieces, layers, dim] within each word."""
        sums = states.new_zeros(len(self.sizes), *states.shape[1:])
        sums.index_add_(0, self.owners, states)
        return sums / torch.tensor(self.sizes)[:, None, None]


def split_words(tokenizer: Tokenizer, sentences: Sequence[Sequence[str]]) -> list[Pieces]:
    """Tokenize words as if joined by spaces. One that the tokenizer drops becomes <unk>."""
    splitter = tokenizer.splitter
    spaced_sentences = [_with_spaces(splitter, words) for words in sentences]
    # Each distinct word is encoded once, which in a corpus saves most of the work.
    first_words: set[str] = set()
    later_words: set[str] = set()
    for words in spaced_sentences:
        first_words.update(words[:1])
        later_words.update(words[1:])
    ids_if_first = _ids_by_word(splitter, list(first_words), continued=False)
    ids_if_later = _ids_by_word(splitter, list(later_words), continued=True)

    split_sentences = []
    for words in spaced_sentences:
        ids: list[int] = []
        sizes: list[int] = []
        for index, word in enumerate(words):
            word_ids = ids_if_first[word] if index == 0 else ids_if_later[word]
            word_ids = word_ids or [tokenizer.unk_id]
            ids += word_ids
            sizes.append(len(word_ids))
        split_sentences.append(Pieces(ids, sizes))
    return split_sentences


def _with_spaces(splitter: Splitter, words: Sequence[str]) -> list[str]:
    """Attach each space to a word: to the next one, as in subwords, unless it is its own token."""
    if isinstance(splitter, Characters):  # A word's first token must tell something of the word.
        return [f"{word} " for word in words[:-1]] + list(words[-1:])
    return list(words[:1]) + [f" {word}" for word in words[1:]]


def _ids_by_word(splitter: Splitter, words: list[str], continued: bool) -> dict[str, list[int]]:
    if not words:
        return {}
    return dict(zip(words, splitter.encode(words, continued), strict=True))


def _windows(length: int, room: int) -> Iterator[tuple[int, range]]:
    """Yield each window's start, and the tokens that it answers for: its middle half, or an end."""
    margin = room // 4  # the context that each of those tokens has on both sides
    answered = 0
    while answered < length:
        start = max(0, min(answered - margin, length - room))
        is_last = start + room >= length
        end = length if is_last else start + room - margin
        yield start, range(answered, end)
        answered = end


def in_windows(task: Task, rows: Sequence[Tensor], language: str, room: int) -> Batch:
    """Lay out unpadded `rows`, a longer one as overlapping windows of `room` tokens.

    The targets number the tokens of all rows in turn. Each number stands once, in the window that
    gives its token the most context.
    """
    before, after = task.layout.around_sentence()
    windows = []
    numbering = []  # for each window, its first numbered column and the numbers from there on
    earlier_tokens = 0
    for row in rows:
        for start, answered in _windows(len(row), room):
            windows.append(row[start : start + room])
            column = len(before) + answered.start - start
            numbering.append((column, earlier_tokens + torch.arange(answered.start, answered.stop)))
        earlier_tokens += len(row)

    padded = pad_sequence(windows, batch_first=True, padding_value=task.tokenizer.pad_id)
    batch = task.layout.pack([[before, padded, after]], [language])
    targets = torch.full_like(batch.tokens, NO_TARGET)
    for window, (column, numbers) in enumerate(numbering):
        targets[window, column : column + len(numbers)] = numbers
    return dataclasses.replace(batch, targets=targets, prefix=task.layout.prefix(batch.tokens))


@torch.no_grad()
def piece_states(
    task: Task, sentences: Sequence[Pieces], language: str, layers: range, batch_size: int
) -> list[Tensor]:
    """Return each sentence's hidden states [pieces, layers, dim], on the CPU."""
    room = longest_sentence(task)
    no_states = torch.zeros(0, len(layers), task.transformer.config.embed_dim)
    states_by_sentence = [no_states] * len(sentences)
    for indices in batches_by_length([pieces.ids for pieces in sentences], batch_size):
        rows = [torch.tensor(sentences[index].ids) for index in indices]
        parts = []
        # Long sentences make more windows than a batch holds.
        for batch in in_windows(task, rows, language, room).split(batch_size):
            by_layer = list(layer_states(task, batch.tokens, language, layers))
            states = torch.stack(by_layer, 2).float().cpu()  # [windows, time, layers, dim]
            parts.append(states[batch.targets != NO_TARGET])
        lengths = [len(row) for row in rows]
        for index, states in zip(indices, torch.cat(parts).split(lengths), strict=True):
            states_by_sentence[index] = states
    return states_by_sentence
