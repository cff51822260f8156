"""--subword-dropout: splitting cached tokens at random, in the manner of BPE-dropout.

A token falls into two pieces of the vocabulary that spell it, and those may fall apart in turn.
It works on ids, so the text is tokenized only once.
"""

import sys
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from xlm.config import TrainOptions
from xlm.data.iterators import BPTTIterator
from xlm.errors import OptionError
from xlm.tasks.base import Task
from xlm.tasks.batch import NO_TARGET, Feed
from xlm.tasks.multitask import data_formats
from xlm.text.splitters import SPACE_MARK
from xlm.text.tokenizer import Tokenizer


class SubwordDropout:
    def __init__(self, tokenizer: Tokenizer, rate: float, marks_tokens: bool = False) -> None:
        """With `marks_tokens`, a word's first token bears its tag, and so is never a bare space."""
        if tokenizer.splitter.kind != "sentencepiece":
            raise OptionError("--subword-dropout needs a bpe or unigram vocabulary of xlm's own.")
        self.rate = rate
        self._pad_id = tokenizer.pad_id

        special = {*tokenizer.controls.values(), *tokenizer.splitter.byte_ids}
        pieces = {token: i for i, token in enumerate(tokenizer.tokens) if i not in special}
        if marks_tokens:
            pieces.pop(SPACE_MARK, None)
        all_halves: list[tuple[int, int]] = []
        counts = []
        for token_id, token in enumerate(tokenizer.tokens):
            halves = [] if token_id in special else _ways_to_halve(token, pieces)
            all_halves += halves
            counts.append(len(halves))
        # Token i can fall into any of the `_counts[i]` rows of `_halves` from `_starts[i]` on.
        self._halves = torch.tensor(all_halves, dtype=torch.long)  # [ways, 2]
        self._counts = torch.tensor(counts)  # [vocabulary]
        self._starts = self._counts.cumsum(0) - self._counts

    @classmethod
    def for_run(cls, tokenizer: Tokenizer, options: TrainOptions) -> "SubwordDropout":
        # Apart from tags and labels, what a format keeps beside its text would no longer match.
        formats = [data_format for data_format in data_formats(options) if data_format.layout]
        if not all(data_format.marks_tokens or data_format.labels_rows for data_format in formats):
            raise OptionError(
                "--subword-dropout is for plain text, sentence pairs, labelled texts and tags."
            )
        marks_tokens = any(data_format.marks_tokens for data_format in formats)
        return cls(tokenizer, options.subword_dropout, marks_tokens)

    def split_sides(
        self, sides: Sequence[Tensor], task: Task, feed: Feed, rng: torch.Generator
    ) -> tuple[Tensor, ...]:
        """Split a feed's batch anew, within the lengths that `task` takes."""
        if task.data.marks_tokens:
            return self.with_targets(sides, rng)
        options = task.options
        if task.data.labels_rows:  # A text that grows is read in more windows.
            *texts, labels = sides
            return *(self(side, sys.maxsize, False, rng) for side in texts), labels
        is_pair = len(sides) > 1
        longest = min(options.src_maxlen, options.tgt_maxlen) if is_pair else options.bptt_len
        is_stream = isinstance(feed.batches, BPTTIterator)
        return tuple(self(side, longest, is_stream, rng) for side in sides)

    def __call__(self, side: Tensor, longest: int, is_stream: bool, rng: torch.Generator) -> Tensor:
        """Split `side` [rows, time] anew. A stream's window keeps its width, and loses its end.

        Any other row stays as it was if it would grow past `longest`.
        """
        is_real = side != self._pad_id
        ids, origins = self._split(side[is_real], rng)
        rows = []
        for number, row in enumerate(ids.split(_row_lengths(is_real, origins))):
            if is_stream:
                rows.append(row[: side.size(1)])
            elif len(row) <= longest:
                rows.append(row)
            else:
                rows.append(side[number][is_real[number]])
        return self._padded(rows)

    def with_targets(self, sides: Sequence[Tensor], rng: torch.Generator) -> tuple[Tensor, ...]:
        """Split tokens [rows, time] anew. Each one's target goes to its first piece."""
        tokens, targets = sides
        is_real = tokens != self._pad_id
        ids, origins = self._split(tokens[is_real], rng)
        is_first_piece = origins.diff(prepend=origins.new_tensor([-1])) > 0
        targets = targets[is_real][origins].where(is_first_piece, NO_TARGET)
        lengths = _row_lengths(is_real, origins)
        return self._padded(ids.split(lengths)), self._padded(targets.split(lengths))

    def _split(self, ids: Tensor, rng: torch.Generator) -> tuple[Tensor, Tensor]:
        """Return the new ids, and for each the index of the one in `ids` that it is part of."""
        origins = torch.arange(len(ids))
        is_new = torch.ones_like(ids, dtype=torch.bool)  # each piece gets one chance to fall apart
        while True:
            draws, picks = torch.rand(2, len(ids), generator=rng, dtype=torch.float64)
            falls = is_new & (draws < self.rate) & (self._counts[ids] > 0)
            if not falls.any():
                return ids, origins
            ways = self._starts[ids] + (picks * self._counts[ids]).long()
            repeats = torch.where(falls, 2, 1)
            ids = ids.repeat_interleave(repeats)
            origins = origins.repeat_interleave(repeats)
            is_new = falls.repeat_interleave(repeats)
            ids[is_new] = self._halves[ways[falls]].flatten()

    def _padded(self, rows: Sequence[Tensor]) -> Tensor:
        return pad_sequence(list(rows), batch_first=True, padding_value=self._pad_id)


def _ways_to_halve(token: str, pieces: dict[str, int]) -> list[tuple[int, int]]:
    ways = []
    for cut in range(1, len(token)):
        if token[:cut] in pieces and token[cut:] in pieces:
            ways.append((pieces[token[:cut]], pieces[token[cut:]]))
    return ways


def _row_lengths(is_real: Tensor, origins: Tensor) -> list[int]:
    """Count each row's pieces. `origins` index the tokens where `is_real` [rows, time] is true."""
    row_of_piece = is_real.nonzero()[origins, 0]
    lengths: list[int] = row_of_piece.bincount(minlength=len(is_real)).tolist()
    return lengths
