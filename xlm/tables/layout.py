"""Linearizing tables: each row becomes a sequence of its own, which begins with the context.

With xlm's own special tokens, a row of two columns reads:
`<eos> context <eos> name <|> <text> <|> value <sep> name <|> <number> <|> value <eos>`
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from xlm.tables.batches import NO_COLUMN, TableTensors, TokenBudget
from xlm.tables.options import TableOptions
from xlm.tasks.batch import NO_TARGET, Batch
from xlm.tasks.layout import TokenLayout

# Special tokens, so that each is one token in any vocabulary and no cell's text can produce it.
BAR = "<|>"
TYPES = ("<text>", "<number>")
# Its embedding is added to the tokens of the row, where BERT would use its second token type.
ROW = "<row>"


@dataclass(frozen=True, kw_only=True)
class TableBatch(Batch):
    """`tokens` are [tables, rows, time], and a row that is only padding has a `prefix` of 0.

    The `targets` are the context's [tables, context], since all rows have the same.
    """

    # [tables, rows, context + columns, 2]: where each context token and each cell starts and ends.
    # Padding has an empty span.
    spans: Tensor
    header_targets: Tensor  # [tables, columns, name masks + 1]: a hidden name, and then its type
    is_whole_name: Tensor  # [tables, columns]: whether those targets spell all of the name
    value_targets: Tensor  # [tables, rows, columns, cell]: the values under a hidden name

    @property
    def is_hidden(self) -> Tensor:
        """Whether each of the [tables, columns] has its name and its type masked."""
        return self.header_targets[..., -1] != NO_TARGET


class TableLayout(TokenLayout):
    """The layout of a table's rows."""

    options: TableOptions

    @property
    def name_masks(self) -> int:
        """How many masks replace a name. They are always as many, to hide its length too."""
        return self.options.table_name_len or self.options.longest_cell

    def budget(self, sequence_length: int) -> TokenBudget:
        before, after = self.around_sentence()
        # Each cell is counted with a separator, but the last one has none.
        controls = len(before) + len(self.between) + len(after) - 1
        row = sequence_length - controls
        return TokenBudget(
            row=row,
            context=row // 2,
            cell=self.options.longest_cell,
            name_masks=self.name_masks,
            controls=controls,
        )

    def linearize(self, tables: TableTensors, is_hidden: Tensor, language: str) -> TableBatch:
        """Lay out every row, and mask the names that `is_hidden` [tables, columns] marks.

        The context gets no targets here.
        """
        pad_id = self.tokenizer.pad_id
        table_count, height, _, _ = tables.values.shape
        has_row = torch.arange(height) < tables.heights[:, None]  # [tables, rows]
        before, after = self.around_sentence()

        def in_each_row(ids: Sequence[int] | Tensor) -> Tensor:
            """Repeat [time] or [tables, time] into [tables, rows, time]."""
            ids = torch.as_tensor(ids, dtype=torch.long)
            return ids.expand(height, table_count, -1).transpose(0, 1)

        # Put each piece in a slot of its full size, and then close the gaps that padding leaves.
        contexts = in_each_row(tables.contexts)
        opening = torch.cat([in_each_row(before), contexts, in_each_row(self.between)], 2)
        cells = self._cells(tables, is_hidden)  # [tables, rows, columns, time]
        separated_cells = torch.cat([cells, in_each_row(self._separators(tables))[..., None]], 3)
        with_gaps = torch.cat([opening, separated_cells.flatten(2), in_each_row(after)], 2)
        tokens, lengths = _close_gaps(with_gaps.masked_fill(~has_row[..., None], pad_id), pad_id)

        # Count the tokens of those pieces, to find where each has ended up.
        opening_lengths = (opening != pad_id).sum(2, keepdim=True)  # [tables, rows, 1]
        strides = (separated_cells != pad_id).sum(3)  # [tables, rows, columns]
        cell_starts = opening_lengths + strides.cumsum(2) - strides
        context_starts = in_each_row(len(before) + torch.arange(tables.contexts.size(1)))
        starts = torch.cat([context_starts, cell_starts], 2)
        sizes = torch.cat([contexts != pad_id, (cells != pad_id).sum(3)], 2)
        spans = torch.stack([starts, starts + sizes], 3)

        is_in_row = torch.arange(tokens.size(2)) >= opening_lengths
        segments, added = self._tell_row_from_context(is_in_row, language)
        is_hidden_value = is_hidden[:, None, :, None] & (tables.values != pad_id)
        return TableBatch(
            name=language,
            tokens=tokens,
            targets=torch.full_like(tables.contexts, NO_TARGET),
            prefix=lengths,
            segments=segments,
            added=added,
            spans=spans.masked_fill(~has_row[..., None, None], 0),
            header_targets=self._header_targets(tables, is_hidden),
            is_whole_name=self._is_whole_name(tables.names),
            value_targets=tables.values.where(is_hidden_value, NO_TARGET),
        )

    def _cells(self, tables: TableTensors, is_hidden: Tensor) -> Tensor:
        """Return `name <|> type <|> value` as [tables, rows, columns, time], with gaps."""
        pad_id = self.tokenizer.pad_id
        mask_id = self.tokenizer.mask_id
        _, height, _, cell_length = tables.values.shape

        masked_name = torch.where(torch.arange(cell_length) < self.name_masks, mask_id, pad_id)
        names = torch.where(is_hidden[..., None], masked_name, tables.names[..., :cell_length])
        types = self._type_ids(tables.types).masked_fill(is_hidden, mask_id)
        bars = torch.full_like(types, self.tokenizer.controls[BAR])
        headers = torch.cat([names, torch.stack([bars, types, bars], 2)], 2)

        cells = torch.cat([headers[:, None].expand(-1, height, -1, -1), tables.values], 3)
        is_padding = tables.types == NO_COLUMN
        return cells.masked_fill(is_padding[:, None, :, None], pad_id)

    def _separators(self, tables: TableTensors) -> Tensor:
        """Return [tables, columns], with <sep> for each column that another one follows."""
        has_next_column = F.pad(tables.types[:, 1:] != NO_COLUMN, (0, 1))
        return torch.where(has_next_column, self.tokenizer.sep_id, self.tokenizer.pad_id)

    def _type_ids(self, types: Tensor) -> Tensor:
        type_ids = torch.tensor([self.tokenizer.controls[token] for token in TYPES])
        return type_ids[types.clamp(min=0)]  # Any type will do for a column of padding.

    def _tell_row_from_context(
        self, is_in_row: Tensor, language: str
    ) -> tuple[Tensor | None, Tensor | None]:
        """Return a batch's `segments` and `added`, given `is_in_row` [tables, rows, time]."""
        segments = None
        if self.options.lang_embed:
            segments = torch.full(is_in_row.shape, self.segment(language))
        elif self.config.segments > 1:
            return is_in_row.long(), None  # BERT's token types
        added = torch.where(is_in_row, self.tokenizer.controls[ROW], -1)
        return segments, added[..., None]

    def _header_targets(self, tables: TableTensors, is_hidden: Tensor) -> Tensor:
        """A name that is shorter than its masks ends in <eos>. The masks beyond have no target."""
        names = tables.names[..., : self.name_masks]
        is_token = names != self.tokenizer.pad_id
        is_end = torch.arange(self.name_masks) == is_token.sum(2, keepdim=True)
        name_targets = names.where(is_token, NO_TARGET).masked_fill(is_end, self.tokenizer.eos_id)
        targets = torch.cat([name_targets, self._type_ids(tables.types)[..., None]], 2)
        return targets.masked_fill(~is_hidden[..., None], NO_TARGET)

    def _is_whole_name(self, names: Tensor) -> Tensor:
        fits_the_masks = names[..., self.name_masks] == self.tokenizer.pad_id
        return fits_the_masks & (names != self.tokenizer.unk_id).all(2)


def _close_gaps(with_gaps: Tensor, pad_id: int) -> tuple[Tensor, Tensor]:
    """Move the padding of [tables, rows, time] to the rows' ends. Also return their lengths."""
    is_token = with_gaps != pad_id
    lengths = is_token.sum(2)
    steps = torch.arange(int(lengths.max()))
    tokens = torch.full((*lengths.shape, len(steps)), pad_id)
    tokens[steps < lengths[..., None]] = with_gaps[is_token]
    return tokens, lengths
