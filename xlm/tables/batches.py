"""Batching tables: how many columns fit a row, and padding tables into tensors."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from xlm.data.iterators import BucketIterator, Ids, Spans
from xlm.tables.cached import CachedTables, TableIds, Window
from xlm.tasks.lengths import equal_windows

# Beside its name and its value, a cell has two bars, the type, and the separator after it.
CONTROLS_IN_CELL = 4
# The type of a column that is only padding. A column of text has 0, and one of numbers 1.
NO_COLUMN = -1


@dataclass(frozen=True)
class TokenBudget:
    """The most tokens that each part of one linearized row may take."""

    row: int  # the context and the columns together
    context: int
    cell: int  # a name, and likewise a value
    name_masks: int  # the masks that replace a hidden name
    controls: int  # the special tokens outside the cells, which come on top of `row`

    def fit(
        self,
        context_lengths: Ids,
        widths: Ids,
        name_lengths: Ids,
        value_lengths: Ids,
        hidden_share: float = 0,
    ) -> tuple[Ids, Ids]:
        """Return how many leading columns of each table fit, and the tokens of its longest row.

        `context_lengths` and `widths` are [tables]. `name_lengths` and `value_lengths` are the
        longest of each column, for all tables end to end. `hidden_share` of the names get masks.
        """
        first_columns = np.cumsum(widths) - widths  # [tables]
        table_of_column = np.repeat(np.arange(len(widths)), widths)  # [columns]
        costs = np.minimum(name_lengths, self.cell) + np.minimum(value_lengths, self.cell)
        costs += CONTROLS_IN_CELL

        # For each column, the length of a row that ends with it. One running sum serves all
        # tables, once the part that belongs to the earlier tables is taken off.
        running_costs = np.cumsum(costs)
        earlier_costs = (running_costs - costs)[first_columns]
        context_costs = np.minimum(context_lengths, self.context)
        row_lengths = running_costs + (context_costs - earlier_costs)[table_of_column]
        columns_so_far = np.arange(1, len(costs) + 1) - first_columns[table_of_column]
        row_lengths += np.ceil(hidden_share * columns_so_far).astype(int) * self.name_masks

        fitting = np.bincount(table_of_column[row_lengths <= self.row], minlength=len(widths))
        return fitting, row_lengths[first_columns + fitting - 1]

    def fit_cached(self, tables: CachedTables, hidden_share: float) -> tuple[Ids, Ids]:
        return self.fit(
            tables.context_lengths,
            tables.widths,
            tables.name_lengths,
            tables.value_lengths,
            hidden_share,
        )


class TableTensors(NamedTuple):
    """Padded tables. These are the `sides` of the table task's feeds."""

    contexts: Tensor  # [tables, time]
    names: Tensor  # [tables, columns, cell + 1]; the extra token shows that a name is too long
    types: Tensor  # [tables, columns]
    values: Tensor  # [tables, rows, columns, cell]
    heights: Tensor  # [tables]


def stack_tables(tables: Sequence[TableIds], budget: TokenBudget, pad_id: int) -> TableTensors:
    """Pad the tables to one shape, and cut their texts to the budget."""
    heights = np.array([len(table.rows) for table in tables])
    width = max(len(table.names) for table in tables)
    longest_context = max(len(table.context) for table in tables)
    # Tables need no context, but a tensor to mask needs at least one position.
    context_length = max(1, min(budget.context, longest_context))

    contexts = np.full((len(tables), context_length), pad_id)
    types = np.full((len(tables), width), NO_COLUMN)
    cells = np.full((len(tables), 1 + heights.max(), width, budget.cell + 1), pad_id)
    for index, table in enumerate(tables):
        contexts[index, : len(table.context)] = table.context[:context_length]
        types[index, : len(table.numeric)] = table.numeric
        for row, texts in enumerate([table.names, *table.rows]):
            for column, ids in enumerate(texts):
                cells[index, row, column, : len(ids)] = ids[: budget.cell + 1]
    return TableTensors(
        contexts=torch.from_numpy(contexts),
        names=torch.from_numpy(cells[:, 0]),
        types=torch.from_numpy(types),
        values=torch.from_numpy(cells[:, 1:, :, : budget.cell]),
        heights=torch.from_numpy(heights),
    )


class TableIterator(BucketIterator):
    """Yields `TableTensors` of `height` random rows. If shuffled, each epoch draws other rows.

    Training takes what fits of each table. Scoring, which is not shuffled, takes all in windows.
    """

    def __init__(
        self,
        tables: CachedTables,
        budget: TokenBudget,
        height: int,
        hidden_share: float,
        **batching: Any,
    ) -> None:
        self._tables = tables
        self._budget = budget
        self._height = height
        self.widths, row_lengths = budget.fit_cached(tables, hidden_share)
        # By the index of an example. Without them, an example is what fits of that table.
        self._windows: list[Window] = []
        if not batching.get("shuffle", True):
            lengths = []
            for part in range(len(tables)):
                for window, length in _windows_of(tables, part, budget, hidden_share):
                    self._windows.append(window)
                    lengths.append(length)
            self.widths = tables.widths
            row_lengths = np.array(lengths)
        # The base class buckets sequences. Each example gives it one of a single token, which is
        # its index, and declares the rest of its size as extra tokens.
        indices = Spans.tiling([np.arange(len(row_lengths))], np.ones(len(row_lengths), int))
        table_sizes = height * (row_lengths + budget.controls)
        super().__init__(indices, extra_tokens=table_sizes - 1, **batching)

    def _plan(self, rng: np.random.Generator) -> None:
        super()._plan(rng)
        # Validation is not shuffled, and must draw the same rows every time.
        self._epoch_seed = int(rng.integers(1 << 62)) if self._shuffle else 0

    def _read(self, step: int) -> TableTensors:
        (indices,) = super()._read(step)  # [tables, 1]
        rng = np.random.default_rng([self._epoch_seed, step])
        tables = []
        for index in indices[:, 0].tolist():
            tables.append(self._tables.draw(self._window(index), self._height, rng))
        return stack_tables(tables, self._budget, self._pad_id)

    def _window(self, index: int) -> Window:
        if self._windows:
            return self._windows[index]
        return Window(index, slice(self.widths[index]), slice(self._budget.context))


def _windows_of(
    tables: CachedTables, part: int, budget: TokenBudget, hidden_share: float
) -> Iterator[tuple[Window, int]]:
    """Yield windows until every column and all of the context were in one, with their lengths."""
    name_lengths, value_lengths = tables.column_lengths(part)
    context = range(tables.context_lengths[part])
    contexts = equal_windows(context, budget.context) or [context]
    widest = budget.row // CONTROLS_IN_CELL  # even if all cells are empty
    start = 0
    has_covered_columns = False
    for count, tokens in enumerate(itertools.cycle(contexts), start=1):
        names = name_lengths[start : start + widest]
        widths, lengths = budget.fit(
            context_lengths=np.array([len(tokens)]),
            widths=np.array([len(names)]),
            name_lengths=names,
            value_lengths=value_lengths[start : start + widest],
            hidden_share=hidden_share,
        )
        stop = start + int(widths[0])
        context_slice = slice(tokens[0], tokens[-1] + 1) if tokens else slice(0)
        yield Window(part, slice(start, stop), context_slice), int(lengths[0])
        has_covered_columns = has_covered_columns or stop == len(name_lengths)
        if has_covered_columns and count >= len(contexts):
            return
        start = stop % len(name_lengths)
