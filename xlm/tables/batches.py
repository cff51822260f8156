"""Batching tables: how many columns fit a row, and padding tables into tensors."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from xlm.data.iterators import BucketIterator, Ids, Spans
from xlm.tables.cached import CachedTables, TableIds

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
    """Yields `TableTensors` of `height` random rows. If shuffled, each epoch draws other rows."""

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
        # The base class buckets sequences. Each table gives it one of a single token, which is the
        # table's index, and declares the rest of its size as extra tokens.
        indices = Spans.tiling([np.arange(len(tables))], np.ones(len(tables), int))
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
            tables.append(self._tables.draw(index, self.widths[index], self._height, rng))
        return stack_tables(tables, self._budget, self._pad_id)
