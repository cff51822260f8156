"""Tokenized tables in the cache: writing them, and drawing random rows from them for training.

A long table is stored as several parts, each of which is a `Table` and one training example.
"""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from xlm.data.arrays import array_writer, mapped
from xlm.data.dataset import SPLITS
from xlm.data.iterators import Ids
from xlm.tables.table import Table
from xlm.text.tokenizer import Tokenizer

# The training log shows some tables with the model's name for a column. They must be small.
_SAMPLES_FILE = "samples.json"
_SAMPLE_TABLES = 20
_SAMPLE_ROWS = 3
_SAMPLE_COLUMNS = 6


@dataclass(frozen=True)
class TableIds:
    """One table as token ids, with whether each column is numeric."""

    context: list[int]
    names: list[list[int]]
    numeric: list[bool]
    rows: list[list[list[int]]]


class Window(NamedTuple):
    """The columns and the context's tokens that one example has of a part."""

    part: int
    columns: slice
    context: slice


def write_tables(
    folder: Path, parts: Iterable[tuple[str, Table, bool]], tokenizer: Tokenizer
) -> None:
    """Write `parts`. Each comes with its split, and whether it is its table's first there."""
    samples: dict[str, list[dict[str, object]]] = {split: [] for split in SPLITS}
    with array_writer(folder) as append:
        for split, part, is_first in parts:
            texts = [part.context, *part.names]
            for row in part.rows:
                texts += row
            tokens, lengths = tokenizer.splitter.encode_lines(texts)
            width = len(part.header)
            grid = lengths[1:].reshape(-1, width)  # [the names and then each row, columns]

            append(f"{split}.tokens", tokens)
            append(f"{split}.lengths", lengths)
            # `CachedTables` unpacks these two in the same order.
            append(f"{split}.columns", np.stack([grid[0], grid[1:].max(0), part.numeric], 1))
            append(f"{split}.parts", [lengths[0], width, len(part.rows), len(tokens), is_first])
            if is_first and len(samples[split]) < _SAMPLE_TABLES:
                samples[split].append(vars(_top_left_corner(part)))
    (folder / _SAMPLES_FILE).write_bytes(json.dumps(samples).encode())


def _top_left_corner(table: Table) -> Table:
    top = Table(table.context, table.header, table.rows[:_SAMPLE_ROWS])
    return top.select_columns(range(min(_SAMPLE_COLUMNS, len(table.header))))


class CachedTables:
    """The parts of one split, memory-mapped. A part's texts are its context, names and cells."""

    def __init__(self, folder: Path, split: str) -> None:
        def load(name: str) -> Ids:
            # A plain array is faster to slice than a memory map, and shares its memory.
            return np.asarray(mapped(folder / f"{split}.{name}"))

        self._tokens = load("tokens")
        self._text_lengths = load("lengths")
        # For each column of each part: its name's length, its longest value's, and its type.
        self.name_lengths, self.value_lengths, self._numeric = load("columns").reshape(-1, 3).T
        parts = load("parts").reshape(-1, 5).astype(np.int64)
        self.context_lengths, self.widths, heights, token_counts, is_first = parts.T
        self.is_first = is_first.astype(bool)  # whether a part is its table's first

        # Where each part starts among all columns, among all texts, and among all tokens.
        self._first_columns = _offsets(self.widths)
        self._first_texts = _offsets(1 + self.widths + heights * self.widths)
        self._first_tokens = _offsets(token_counts)

        samples = json.loads((folder / _SAMPLES_FILE).read_bytes())
        self.samples = [Table(**sample) for sample in samples[split]]

    def __len__(self) -> int:
        return len(self.widths)

    def column_lengths(self, part: int) -> tuple[Ids, Ids]:
        """Return the lengths of a part's names, and of each column's longest value."""
        columns = slice(self._first_columns[part], self._first_columns[part + 1])
        return self.name_lengths[columns], self.value_lengths[columns]

    def draw(self, window: Window, height: int, rng: np.random.Generator) -> TableIds:
        """Return a window of a part, with `height` randomly sampled rows."""
        part = window.part
        lengths = self._text_lengths[self._first_texts[part] : self._first_texts[part + 1]]
        ends = self._first_tokens[part] + np.cumsum(lengths)
        starts = ends - lengths

        def tokens_of(texts: Iterable[int]) -> list[list[int]]:
            return [self._tokens[starts[text] : ends[text]].tolist() for text in texts]

        # Text 0 is the context. The numbers of the others form a grid, with the names on top.
        grid = np.arange(1, len(lengths)).reshape(-1, self.widths[part])[:, window.columns]
        cells = grid[1:]
        drawn_rows = draw_rows(lengths[cells] > 0, height, rng)
        drawn_cells = np.take_along_axis(cells, drawn_rows, 0)
        numeric = self._numeric[self._first_columns[part] :][window.columns]
        return TableIds(
            context=tokens_of([0])[0][window.context],
            names=tokens_of(grid[0]),
            numeric=numeric.astype(bool).tolist(),
            rows=list(map(tokens_of, drawn_cells)),
        )


def _offsets(counts: Ids) -> Ids:
    return np.concatenate([[0], np.cumsum(counts)])


def draw_rows(is_filled: NDArray[np.bool_], height: int, rng: np.random.Generator) -> Ids:
    """Return the row to take each cell from, as [height, columns]. `is_filled` has every row."""
    row_count, width = is_filled.shape
    if height > 1:
        return rng.permutation(row_count)[:height, None].repeat(width, 1)
    # A single row is synthetic: each column gives a random cell, and a filled one if it can.
    priorities = rng.random(is_filled.shape)
    priorities[is_filled] += 1
    rows: Ids = priorities.argmax(0, keepdims=True)
    return rows
