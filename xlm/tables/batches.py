"""Batching tables. Each row is linearized as the context, then `name | type | value` a column."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from xlm.data.iterators import BucketIterator, Ids, Spans
from xlm.tables.data import CachedTables, TableIds
from xlm.tasks.batch import NO_TARGET, Batch

if TYPE_CHECKING:
    from xlm.tables.task import TableLM

AROUND_CELL = 4  # two bars, the type, and the separator after it
NO_COLUMN = -1
# Special tokens, so that each is one token in any vocabulary and no cell's text can produce it.
BAR, TYPES = "<|>", ("<text>", "<number>")
ROW = "<row>"  # its embedding is added to a row's tokens, if the model has no token types


@dataclass(frozen=True)
class Room:
    """The token budget of one linearized row: the maximum length of each of its parts."""

    row: int  # for the context and the columns together
    context: int
    cell: int  # for a name, and for a value
    hidden_name: int  # the masks that replace a masked column name

    def fit(
        self, contexts: Ids, widths: Ids, names: Ids, values: Ids, hidden_share: float = 0
    ) -> tuple[Ids, Ids]:
        """Return how many leading columns of each table fit, and its longest row in tokens.

        `names` and `values` are each column's longest lengths, concatenated over the tables.
        """
        table_ids, firsts = np.repeat(np.arange(len(widths)), widths), np.cumsum(widths) - widths
        costs = np.minimum(names, self.cell) + np.minimum(values, self.cell) + AROUND_CELL
        totals = np.cumsum(costs)
        totals += (np.minimum(contexts, self.context) - (totals - costs)[firsts])[table_ids]
        so_far = np.arange(1, len(costs) + 1) - firsts[table_ids]
        totals += np.ceil(hidden_share * so_far).astype(int) * self.hidden_name
        fitting = np.bincount(table_ids[totals <= self.row], minlength=len(widths))
        return fitting, totals[firsts + fitting - 1]


def stack(tables: Sequence[TableIds], room: Room, pad_id: int) -> tuple[Tensor, ...]:
    """Pad and truncate tables into the contexts [tables, time], the names [tables, columns, time],
    the types [tables, columns], the values [tables, rows, columns, time] and the heights [tables].

    Names keep one extra token, which shows whether they were truncated.
    """
    width, height = max(len(s.names) for s in tables), max(len(s.rows) for s in tables)
    time = max(1, min(room.context, max(len(table.context) for table in tables)))
    contexts = np.full((len(tables), time), pad_id)
    cells = np.full((len(tables), 1 + height, width, room.cell + 1), pad_id)
    types = np.full((len(tables), width), NO_COLUMN)
    for index, table in enumerate(tables):
        contexts[index, : len(table.context)] = table.context[:time]
        types[index, : len(table.numeric)] = table.numeric
        for row, texts in enumerate([table.names, *table.rows]):
            for column, ids in enumerate(texts):
                cells[index, row, column, : len(ids)] = ids[: room.cell + 1]
    heights = np.array([len(table.rows) for table in tables])
    sides = contexts, cells[:, 0], types, cells[:, 1:, :, :-1], heights
    return tuple(map(torch.from_numpy, sides))


class TableBatches(BucketIterator):
    """Yields batches as `stack` returns them. If shuffled, each epoch samples different rows."""

    def __init__(
        self,
        tables: CachedTables,
        room: Room,
        height: int,
        hidden_share: float,
        controls: int,
        **batching: Any,
    ) -> None:
        lengths = tables.context_lengths, tables.widths, tables.name_lengths, tables.value_lengths
        self.widths, tokens = room.fit(*lengths, hidden_share)
        numbers = Spans.tiling([np.arange(len(tables))], np.ones(len(tables), int))
        super().__init__(numbers, extra_tokens=height * (tokens + controls) - 1, **batching)
        self._tables, self._room, self._height = tables, room, height

    def _plan(self, rng: np.random.Generator) -> None:
        super()._plan(rng)
        self._pass_seed = int(rng.integers(1 << 62)) if self._shuffle else 0

    def _read(self, step: int) -> tuple[Tensor, ...]:
        rng, (parts,) = np.random.default_rng([self._pass_seed, step]), super()._read(step)
        drawn = [
            self._tables.draw(part, self.widths[part], self._height, rng)
            for part in parts[:, 0].tolist()
        ]
        return stack(drawn, self._room, self._pad_id)


@dataclass(frozen=True, kw_only=True)
class TableBatch(Batch):
    """`tokens` are [tables, rows, time], and a row that is only padding has a `prefix` of 0.

    The `targets` are the context's [tables, context], since all rows have the same.
    """

    # [tables, rows, context + columns, 2]: the token span pooled into each vector, or empty.
    spans: Tensor
    headers: Tensor  # [tables, columns, hidden name + 1]: the targets of a name, then of its type
    is_sayable: Tensor  # [tables, columns]: whether those targets spell the whole name
    values: Tensor  # [tables, rows, columns, time]: the targets of a masked column's values


def controls_in_row(task: "TableLM") -> int:
    """Count a row's special tokens outside its cells. The last column has no separator."""
    return sum(map(len, task.layout.around_sentence())) + len(task.layout.between) - 1


def room_in(task: "TableLM", length: int) -> Room:
    """Return the token budget for a sequence of `length` tokens."""
    cell, row = task.options.longest_cell, length - controls_in_row(task)
    return Room(row, row // 2, cell, task.options.table_name_len or cell)


def lay_out_rows(
    task: "TableLM", sides: Sequence[Tensor], hidden: Tensor, language: str
) -> TableBatch:
    """Linearize the `sides` that `stack` returns into a batch, without the context's targets.

    Names marked in `hidden` [tables, columns] become a fixed number of masks, hiding their length.
    """
    contexts, names, types, values, heights = sides
    slots = room_in(task, task.options.bptt_len).hidden_name
    tokenizer, (before, after) = task.tokenizer, task.layout.around_sentence()
    pad, mask, (tables, rows, _, _) = tokenizer.pad_id, tokenizer.mask_id, values.shape
    has_column, has_row = types != NO_COLUMN, torch.arange(rows) < heights[:, None]
    is_sayable = (names[..., slots] == pad) & (names != tokenizer.unk_id).all(2)
    names = names[..., :-1]
    type_ids = torch.tensor([tokenizer.controls[name] for name in TYPES])[types.relu()]

    masks = torch.where(torch.arange(names.size(2)) < slots, mask, pad)
    bars = torch.full_like(types, tokenizer.controls[BAR])
    typed = torch.stack([bars, type_ids.masked_fill(hidden, mask), bars], 2)
    heads = torch.cat([masks.where(hidden[..., None], names), typed], 2)
    cells = torch.cat([heads[:, None].expand(-1, rows, -1, -1), values], 3)
    cells = cells.masked_fill(~has_column[:, None, :, None], pad)
    separators = torch.where(F.pad(has_column[:, 1:], (0, 1)), tokenizer.sep_id, pad)

    def in_each_row(ids: Sequence[int] | Tensor) -> Tensor:
        return torch.as_tensor(ids, dtype=torch.long).expand(rows, tables, -1).transpose(0, 1)

    first = torch.cat([in_each_row(ids) for ids in (before, contexts, task.layout.between)], 2)
    separated = torch.cat([cells, in_each_row(separators)[..., None]], 3)
    whole = torch.cat([first, separated.flatten(2), in_each_row(after)], 2)
    is_real = (whole != pad) & has_row[..., None]
    lengths = is_real.sum(2)
    steps = torch.arange(int(lengths.max()))
    tokens = torch.full((tables, rows, len(steps)), pad)
    tokens[steps < lengths[..., None]] = whole[is_real]

    row_start, sizes = (first != pad).sum(2, keepdim=True), (separated != pad).sum(3)
    cell_starts = row_start + sizes.cumsum(2) - sizes
    starts = torch.cat([in_each_row(len(before) + torch.arange(contexts.size(1))), cell_starts], 2)
    ends = starts + torch.cat([in_each_row(contexts != pad), (cells != pad).sum(3)], 2)

    in_row, segments, added = steps >= row_start, task.segments(tokens, language), None
    if segments is None and task.transformer.config.segments > 1:
        segments = in_row.long()
    else:
        added = torch.where(in_row, tokenizer.controls[ROW], -1)[..., None]

    closed = names[..., :slots].where(names[..., :slots] != pad, NO_TARGET)
    is_end = torch.arange(slots) == (names != pad).sum(2, keepdim=True)
    headers = torch.cat([closed.masked_fill(is_end, tokenizer.eos_id), type_ids[..., None]], 2)
    return TableBatch(
        language,
        tokens,
        torch.full_like(contexts, NO_TARGET),
        lengths,
        segments=segments,
        added=added,
        spans=torch.stack([starts, ends], 3) * has_row[..., None, None],
        headers=headers.masked_fill(~hidden[..., None], NO_TARGET),
        is_sayable=is_sayable,
        values=values.where(hidden[:, None, :, None] & (values != pad), NO_TARGET),
    )
