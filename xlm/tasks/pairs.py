"""How a sentence pair becomes a row of tokens, for TLM and for translating.

    TLM:          first <eos> second <eos>      all of it is read in both directions
    translating:  source <2xx> target <eos>     the target is read from left to right

An imported model also gets its own special tokens before and between the two texts.
"""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from xlm.decoding.prompts import Prompt
from xlm.tasks.batch import NO_TARGET, Batch
from xlm.tasks.layout import TokenLayout
from xlm.text.splitters import language_tag

Direction = tuple[str, str]  # the source's language, and the target's

# A longer side is surely no sentence. Only a model that was trained on such texts reads it at once.
_LONGEST_SENTENCE = 1024  # tokens


class PairLayout(TokenLayout):
    """The layout of sentence pairs. Texts are given as padded ids, [rows, time]."""

    @property
    def controls_in_row(self) -> int:
        """The most special tokens in a row: before, between and after its two texts."""
        return len(self.frame.opening) + len(self.between) + 1

    @property
    def longest_trained(self) -> int:
        """The most tokens that a side had in training."""
        return max(self.options.src_maxlen, self.options.tgt_maxlen)

    def longest_readable(self, trained: int) -> int:
        """Return the most tokens of a side that had up to `trained` in training."""
        if not self.config.positions:
            return max(trained, _LONGEST_SENTENCE)
        # The two sides share the positions that training has left unused.
        used = self.options.src_maxlen + self.options.tgt_maxlen + self.controls_in_row
        return trained + (self.config.positions - used) // 2

    def around_sentence(self) -> tuple[Sequence[int], Sequence[int]]:
        return self.frame.opening, [self.tokenizer.eos_id]

    def tlm_rows(self, first: Tensor, second: Tensor, languages: Sequence[str]) -> Batch:
        """Build `first <eos> second <eos>`, with nothing masked yet."""
        first_side = (self.frame.opening, first, self.between)
        second_side = (second, [self.tokenizer.eos_id])
        return self.pack([first_side, second_side], languages)

    def translation_rows(self, source: Tensor, target: Tensor, direction: Direction) -> Batch:
        """Build `source <2xx> target <eos>`, whose bidirectional prefix ends with the tag."""
        tag = self.tokenizer.controls[language_tag(direction[1])]
        source_side = (self.frame.opening, source)
        target_side = ([tag], target, [self.tokenizer.eos_id])
        rows = self.pack([source_side, target_side], direction)

        tag_index = len(self.frame.opening) + (source != self.tokenizer.pad_id).sum(1)  # [rows]
        positions = rows.positions
        if self.options.target_position:
            positions = self._fixed_target_positions(tag_index[:, None], rows.tokens.size(1))
        return dataclasses.replace(rows, prefix=tag_index + 1, positions=positions)

    def _fixed_target_positions(self, tag_index: Tensor, width: int) -> Tensor:
        """Start each target at --target-position, or later if its source reaches that far.

        The target's n-th token is then always as far from the source's n-th, whatever their length.
        """
        steps = torch.arange(width)
        jump = (self.options.target_position - tag_index).clamp(min=0)  # [rows, 1]
        return torch.where(steps >= tag_index, steps + jump, steps)

    def translation_batch(
        self, source: Tensor, target: Tensor, direction: Direction, label_smoothing: float
    ) -> Batch:
        """Build the batch in which the tag and each token of the target predict the next token."""
        rows = self.translation_rows(source, target, direction)
        assert rows.prefix is not None
        next_tokens = rows.tokens[:, 1:]
        next_steps = torch.arange(1, rows.tokens.size(1))
        is_given = next_steps < rows.prefix[:, None]
        is_padding = next_tokens == self.tokenizer.pad_id
        return Batch(
            name=f"translation/{'-'.join(direction)}",
            tokens=rows.tokens[:, :-1],
            targets=next_tokens.masked_fill(is_given | is_padding, NO_TARGET),
            prefix=rows.prefix,
            positions=None if rows.positions is None else rows.positions[:, :-1],
            segments=None if rows.segments is None else rows.segments[:, :-1],
            label_smoothing=label_smoothing,
        )


def one_row(ids: Sequence[int]) -> Tensor:
    return torch.tensor([ids], dtype=torch.long)


def prefix_prompts(rows: Batch) -> list[Prompt]:
    """Return each row's bidirectional prefix as a prompt, with its positions and segments."""
    assert rows.prefix is not None
    tokens = rows.tokens.tolist()
    positions = None if rows.positions is None else rows.positions.tolist()
    segments = None if rows.segments is None else rows.segments.tolist()
    prompts = []
    for row, length in enumerate(rows.prefix.tolist()):
        prompt = Prompt(
            tokens[row][:length],
            prefix=length,
            positions=None if positions is None else positions[row][:length],
            segments=None if segments is None else segments[row][:length],
        )
        prompts.append(prompt)
    return prompts
