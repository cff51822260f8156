"""What the model reads of a user's table: a few of its rows, and the columns that fit."""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from xlm.tables.batches import CONTROLS_IN_CELL, TokenBudget
from xlm.tables.cached import TableIds, draw_rows
from xlm.tables.layout import TableLayout
from xlm.tables.snapshot import snapshot
from xlm.tables.table import Table
from xlm.tasks.lengths import equal_windows


@dataclass(frozen=True)
class TableView:
    """Some rows and consecutive columns of a table, as text and as ids."""

    table: Table
    ids: TableIds
    is_hidden: list[bool]  # whether each column's name is masked
    start: int = 0  # the first column's index in the whole table

    @classmethod
    def of_snapshot(cls, table: Table, is_hidden: list[bool], layout: TableLayout) -> "TableView":
        """View the rows that are most relevant to the context, in all columns."""
        rows = snapshot(table, layout.options.table_rows)
        return cls._tokenize(dataclasses.replace(table, rows=rows), table, is_hidden, layout)

    @classmethod
    def of_random_rows(
        cls, table: Table, layout: TableLayout, rng: np.random.Generator
    ) -> "TableView":
        """View rows that are drawn as in training, in all columns."""
        is_filled = np.array([list(map(bool, row)) for row in table.rows])
        rows = []
        for source_rows in draw_rows(is_filled, layout.options.table_rows, rng).tolist():
            rows.append([table.rows[row][column] for column, row in enumerate(source_rows)])
        is_hidden = [False] * len(table.header)
        return cls._tokenize(dataclasses.replace(table, rows=rows), table, is_hidden, layout)

    @classmethod
    def _tokenize(
        cls, excerpt: Table, whole: Table, is_hidden: list[bool], layout: TableLayout
    ) -> "TableView":
        def encode(texts: list[str]) -> list[list[int]]:
            return layout.tokenizer.splitter.encode(texts, continued=False)

        # A hidden name takes as much of the budget as its masks do.
        names = encode(excerpt.names)
        for column in np.flatnonzero(is_hidden):
            names[column] = [layout.tokenizer.mask_id] * layout.name_masks
        ids = TableIds(
            context=encode([excerpt.context])[0],
            names=names,
            numeric=whole.numeric,  # All rows have a say in a column's type.
            rows=list(map(encode, excerpt.rows)),
        )
        return cls(excerpt, ids, is_hidden)

    @property
    def width(self) -> int:
        return len(self.is_hidden)

    @property
    def stop(self) -> int:
        return self.start + self.width

    def window(self, start: int, budget: TokenBudget, hidden_share: float = 0) -> "TableView":
        """Return a view of as many columns from `start` on as fit the budget."""
        ids = self.ids
        name_lengths = _lengths(ids.names[start:])
        value_lengths = [_lengths(row[start:]) for row in ids.rows]
        widths, _ = budget.fit(
            context_lengths=np.array([len(ids.context)]),
            widths=np.array([len(name_lengths)]),
            name_lengths=np.array(name_lengths),
            value_lengths=np.max(value_lengths, 0),
            hidden_share=hidden_share,
        )
        stop = start + int(widths[0])
        window_ids = TableIds(
            context=ids.context[: budget.context],
            names=ids.names[start:stop],
            numeric=ids.numeric[start:stop],
            rows=[row[start:stop] for row in ids.rows],
        )
        table = self.table.select_columns(range(start, stop))
        return TableView(table, window_ids, self.is_hidden[start:stop], start)

    def by_context(self, budget: TokenBudget) -> list["TableView"]:
        """Return a view for each window of the context. Mostly, that is this one alone."""
        views = []
        for context in equal_windows(self.ids.context, budget.context):
            ids = dataclasses.replace(self.ids, context=list(context))
            views.append(dataclasses.replace(self, ids=ids))
        return views or [self]

    def by_cells(self, budget: TokenBudget) -> list["TableView"]:
        """Return a view for each window of the longest name or value. Shorter ones are repeated."""
        texts = [self.ids.names, *self.ids.rows]
        longest = max(max(_lengths(row)) for row in texts)
        if longest <= budget.cell:
            return [self]
        windows_by_cell = []  # [the names and then each row, columns, windows]
        for row in texts:
            windows_by_cell.append([equal_windows(ids, budget.cell) or [[]] for ids in row])
        views = []
        for index in range(math.ceil(longest / budget.cell)):
            rows = []
            for cells in windows_by_cell:
                rows.append([list(windows[index % len(windows)]) for windows in cells])
            ids = dataclasses.replace(self.ids, names=rows[0], rows=rows[1:])
            views.append(dataclasses.replace(self, ids=ids))
        return views

    def windows(self, budget: TokenBudget) -> list["TableView"]:
        """Return consecutive windows that together have every column."""
        windows = [self.window(0, budget)]
        while windows[-1].stop < self.width:
            windows.append(self.window(windows[-1].stop, budget))
        return windows

    def windows_on_hidden(self, budget: TokenBudget) -> Iterator["TableView"]:
        """Yield windows that together have every hidden column."""
        covered = 0
        for column in np.flatnonzero(self.is_hidden).tolist():
            if column >= covered:
                window = self._window_around(column, budget)
                covered = window.stop
                yield window

    def _window_around(self, column: int, budget: TokenBudget) -> "TableView":
        """Slide a window right, until `column` is at its centre or it reaches the table's end."""
        # No window is wider than this, even if all its cells are empty.
        widest = budget.row // CONTROLS_IN_CELL
        for start in range(max(0, column - widest), column):
            window = self.window(start, budget)
            if window.stop == self.stop or window.stop - column > column - start:
                return window
        return self.window(column, budget)


def _lengths(texts: list[list[int]]) -> list[int]:
    return list(map(len, texts))
