"""The model of the table task, which gives vectors for a text's tokens and a table's columns."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from xlm.config import EmbedOptions, GenerateOptions, TrainOptions
from xlm.errors import OptionError, warn
from xlm.tables.batches import CONTROLS_IN_CELL, TokenBudget, stack_tables
from xlm.tables.layout import BAR, ROW, TYPES, TableBatch, TableLayout
from xlm.tables.modules import CellHead, PooledStates, VerticalAttention
from xlm.tables.options import TableOptions
from xlm.tables.table import Table
from xlm.tables.view import TableView
from xlm.tasks.batch import Batch
from xlm.tasks.masked import MaskingTask
from xlm.text.tokenizer import MASK

# Of a table's tokens. A few unknown ones are normal; more mean that the model lacks the script.
_MOST_UNKNOWN_SHARE = 0.2
# The default length of a cell grows with --bptt-len. From here on, it always leaves room.
_SHORTEST_ADVISED_LENGTH = 32

V = TypeVar("V")


@dataclass(frozen=True)
class EncodedTable(Generic[V]):
    """The vectors of a text and a table: arrays from a `Model`, and tensors from a `TableLM`."""

    tokens: V  # [pieces, dim]
    columns: V  # [names, dim]
    pieces: tuple[str, ...]  # the text's tokens
    names: tuple[str, ...]  # the names of the columns
    rows: tuple[tuple[str, ...], ...]  # the content snapshot
    dropped: int = 0  # the columns without a vector, of which there are none


class TableEncoder(MaskingTask):
    """A transformer over each row, and vertical attention across them. `TableLM` trains it."""

    Options = TableOptions
    options: TableOptions
    layout_class = TableLayout
    layout: TableLayout

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.token_budget = self.layout.budget(self.options.bptt_len)
        self._check_token_budget()
        self.across_rows = None
        self.cell_head = None
        if self.options.table_rows > 1:
            config = self.transformer.config
            self.across_rows = VerticalAttention(config, self.options.table_layers)
            self.cell_head = CellHead(config, self.token_budget.cell)

    def _check_token_budget(self) -> None:
        budget = self.token_budget
        longest_column = 2 * budget.cell + budget.name_masks + CONTROLS_IN_CELL
        missing_tokens = budget.context + longest_column - budget.row
        if missing_tokens > 0:
            # Half of any further tokens go to the context.
            advised = max(_SHORTEST_ADVISED_LENGTH, self.options.bptt_len + 2 * missing_tokens)
            raise OptionError(
                f"--bptt-len {self.options.bptt_len} has no room for a context and a column. Raise "
                f"it to {advised}, or lower --table-cell-len or --table-name-len."
            )

    @classmethod
    def control_tokens(cls, options: TrainOptions, pairs: Sequence[tuple[str, str]]) -> list[str]:
        return list(cls.control_words(options))

    @classmethod
    def control_words(cls, options: TrainOptions) -> dict[str, str]:
        words = {token: token.strip("<>") for token in (BAR, *TYPES)}
        # It is added to other tokens, so it starts at zero and leaves a pretrained model as it is.
        words[ROW] = ""
        return words

    @classmethod
    def needs_far_heads(cls, options: TrainOptions) -> bool:
        return True

    def longest_input(self) -> tuple[int, str]:
        return self.options.bptt_len, "--bptt-len"

    def pool(self, batch: TableBatch) -> PooledStates:
        """Run the transformer on each row by itself, and pool the states across the rows."""
        assert batch.prefix is not None
        has_row = batch.prefix > 0  # [tables, rows]
        tokens = batch.tokens[has_row]
        rows = Batch(
            name=batch.name,
            tokens=tokens,
            targets=tokens,
            prefix=batch.prefix[has_row],
            segments=None if batch.segments is None else batch.segments[has_row],
            added=None if batch.added is None else batch.added[has_row],
        )
        return PooledStates(batch, self.hidden(rows), self.across_rows)

    def encode(
        self, tables: Iterable[Table], options: EmbedOptions
    ) -> Iterator[tuple[int, EncodedTable[Tensor]]]:
        """Yield each table's index and vectors.

        A long text, long cells and a wide table are read in windows, each with each of the others.
        A token's or a column's vector is then its mean over the windows that have it.
        """
        # An imported model may read more at once than the length that it was fine-tuned with.
        budget = self.layout.budget(self.context)
        wholes = []
        windows_by_table = []  # for each window of a table's text, how many its cells take
        views = []
        for table in tables:
            is_hidden = [name == MASK for name in table.header]
            whole = TableView.of_snapshot(table, is_hidden, self.layout)
            wholes.append(whole)
            window_counts = []
            for part in whole.by_context(budget):
                windows = []
                for view in part.by_cells(budget):
                    windows += view.windows(budget)
                views += windows
                window_counts.append(len(windows))
            windows_by_table.append(window_counts)

        vectors_by_view: dict[int, tuple[Tensor, Tensor]] = {}
        for indices, batch in self.view_batches(views, budget, options):
            vectors = self._vectors(batch, [views[index] for index in indices])
            vectors_by_view.update(zip(indices, vectors, strict=True))

        in_order = (vectors_by_view[index] for index in range(len(views)))
        for index, whole in enumerate(wholes):
            tokens_by_part = []
            columns_by_part = []
            for count in windows_by_table[index]:
                tokens, columns = zip(*itertools.islice(in_order, count), strict=True)
                tokens_by_part.append(torch.stack(tokens).mean(0))
                # Each window of the cells gives every column once.
                by_cells = torch.cat(columns).unflatten(0, (-1, whole.width))
                columns_by_part.append(by_cells.mean(0))
            encoded = EncodedTable(
                tokens=torch.cat(tokens_by_part),
                columns=torch.stack(columns_by_part).mean(0),
                pieces=tuple(self.tokenizer.tokens[token] for token in whole.ids.context),
                names=tuple(whole.table.header),
                rows=tuple(map(tuple, whole.table.rows)),
            )
            yield index, encoded

    def _vectors(
        self, batch: TableBatch, views: Sequence[TableView]
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Return the vectors of each view's context tokens, with those of its columns."""
        pooled = self.pool(batch)
        lengths = [len(view.ids.context) for view in views]
        widths = [view.width for view in views]
        is_token = torch.arange(batch.targets.size(1)) < torch.tensor(lengths)[:, None]
        is_column = torch.arange(max(widths)) < torch.tensor(widths)[:, None]
        tokens = pooled.tokens(is_token).split(lengths)
        columns = pooled.columns(is_column).split(widths)
        return zip(tokens, columns, strict=True)

    def view_batches(
        self,
        views: Sequence[TableView],
        budget: TokenBudget,
        options: EmbedOptions | GenerateOptions,
    ) -> Iterator[tuple[list[int], TableBatch]]:
        """Yield batches of one language, each with its tables' indices in `views`."""
        indices_by_language: dict[str, list[int]] = {}
        for index, view in enumerate(views):
            indices_by_language.setdefault(self._language_of(view, options), []).append(index)

        for language, all_indices in indices_by_language.items():
            for start in range(0, len(all_indices), options.batch_size):
                indices = all_indices[start : start + options.batch_size]
                ids = [views[index].ids for index in indices]
                tables = stack_tables(ids, budget, self.tokenizer.pad_id)
                is_hidden = torch.zeros_like(tables.types, dtype=torch.bool)
                for place, index in enumerate(indices):
                    is_hidden[place, : views[index].width] = torch.tensor(views[index].is_hidden)
                yield indices, self.layout.linearize(tables, is_hidden, language)

    def _language_of(self, view: TableView, options: EmbedOptions | GenerateOptions) -> str:
        """Judge by the context and the first row, and warn if the model cannot read them."""
        ids = list(view.ids.context)
        for cell in view.ids.rows[0]:
            ids += cell
        if ids.count(self.tokenizer.unk_id) > _MOST_UNKNOWN_SHARE * len(ids):
            warn(
                f"over {_MOST_UNKNOWN_SHARE:.0%} of a table's tokens are unknown to the "
                "vocabulary, so the model cannot read it well"
            )
        return self.layout.input_language(ids, options)
