"""The table task: TaBERT's three pretraining losses, and its part in `generate`."""

import dataclasses
import math
import sys
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from xlm.config import EmbedOptions, GenerateOptions, TrainOptions
from xlm.data.dataset import Corpus
from xlm.data.iterators import Ids
from xlm.errors import CheckpointError, DataError
from xlm.metrics.base import Metric
from xlm.nn.loss import Loss
from xlm.nn.ops import to_device
from xlm.tables.batches import TableIterator, TableTensors, TokenBudget, stack_tables
from xlm.tables.cached import CachedTables
from xlm.tables.data import TableFormat
from xlm.tables.encoder import EncodedTable, TableEncoder
from xlm.tables.layout import TableBatch
from xlm.tables.naming import name_columns
from xlm.tables.options import TableOptions
from xlm.tables.table import Table, as_table
from xlm.tables.view import TableView
from xlm.tasks.base import Task
from xlm.tasks.batch import NO_TARGET, Batch, Example, Feed, Output, Request
from xlm.tasks.defaults import Data
from xlm.tasks.lengths import fitted_length, loses_too_much, room_in
from xlm.tasks.model_config import MOST_CONTROLS
from xlm.text.tokenizer import MASK

NAME_COLUMNS = "name columns"  # the task's job in `generate`

# The share of a table's named columns that is masked, as in TaBERT.
HIDDEN_SHARE = 0.2
# By default the masks are enough for this share of the names. A rare long one must not add more.
_NAMES_THAT_FIT = 0.95


class TableLM(TableEncoder):
    """Predicts masked tokens of the context, hidden column names, and the values under those."""

    data = TableFormat
    metrics = (Metric("name_accuracy", scale=1, title="names", needs="a table model, and tables"),)
    defaults: ClassVar[Mapping[str, Any]] = {"valid_share": 1}

    @classmethod
    def writes_controls(cls, options: TrainOptions) -> bool:
        return True  # A hidden column's type is a target.

    @classmethod
    def auto_rules(cls, options: TrainOptions) -> None:
        return None

    @classmethod
    def defaults_for(
        cls, options: TrainOptions, data: Data, init: TrainOptions | None
    ) -> dict[str, Any]:
        assert isinstance(options, TableOptions)
        sources = list(data.train.encoded(TableFormat.layout))
        if not sources:
            raise DataError(
                "--task table needs tables, but --train names none. Give files that end in .csv or "
                '.tsv, or JSON Lines of {"context": …, "header": […], "rows": [[…], …]}.'
            )
        name_lengths = np.concatenate([tables.name_lengths for _, tables in sources])
        if not name_lengths.any():
            raise DataError("no column in --train has a name, so there is none to learn.")
        long_name = math.ceil(np.quantile(name_lengths[name_lengths > 0], _NAMES_THAT_FIT))
        name_masks = options.table_name_len or min(long_name, options.longest_cell)
        defaults = {"table_name_len": name_masks}

        lengths = [
            _whole_lengths(tables, options.longest_cell, name_masks) for _, tables in sources
        ]
        longest = fitted_length(np.concatenate(lengths), options.bptt_len, room_in(data.context))
        if longest > options.bptt_len:
            defaults["bptt_len"] = longest
            defaults["table_cell_len"] = options.longest_cell  # The room is for more columns.
        return defaults

    def check_lengths(self, data: Data, chosen: Collection[str]) -> None:
        if "bptt_len" in chosen:
            return
        budget = self.token_budget
        for _, tables in data.train.encoded(TableFormat.layout):
            widths, _ = budget.fit_cached(tables, HIDDEN_SHARE)
            columns = int(tables.widths.sum())
            lost_columns = columns - int(widths.sum())
            cut_contexts = int(np.count_nonzero(tables.context_lengths > budget.context))
            if loses_too_much(lost_columns, columns) or loses_too_much(cut_contexts, len(tables)):
                raise DataError(
                    f"rows of {self.options.bptt_len:,} tokens would drop {lost_columns:,} of "
                    f"{columns:,} columns, and cut {cut_contexts:,} of {len(tables):,} contexts. "
                    "Split the tables, or raise --bptt-len if the model has room. To train on "
                    f"what fits, give --bptt-len {self.options.bptt_len}."
                )

    @property
    def learns_masks(self) -> bool:
        return False  # It sees masks only beside a table, and never in plain text or in pairs.

    def describe(self) -> str:
        options = self.options
        rows = "one row of drawn cells"
        if options.table_rows > 1:
            rows = f"{options.table_rows} rows with {options.table_layers} block(s) across them"
        return (
            f"{rows}; names and values of up to {self.token_budget.cell} tokens; "
            f"{self.token_budget.name_masks} mask(s) hide {HIDDEN_SHARE:.0%} of the names"
        )

    # Training

    def feeds(self, corpus: Corpus) -> list[Feed]:
        sources = corpus.encoded(TableFormat.layout)
        return [self._feed(language, tables) for language, tables in sources]

    def _feed(self, language: str, tables: CachedTables) -> Feed:
        batches = TableIterator(
            tables, self.token_budget, self.options.table_rows, HIDDEN_SHARE, **self.batching()
        )
        # The columns of a table in several parts are counted once.
        columns = int(tables.widths[tables.is_first].sum())
        kept_columns = int(batches.widths[tables.is_first].sum())
        dropped: Counter[str] = Counter()
        if kept_columns < columns:
            dropped["column(s) that do not fit --bptt-len"] = columns - kept_columns
        return Feed(
            languages=(language,),
            batches=batches,
            summary=f"{columns:,} columns",
            dropped=dropped,
            samples=list(map(_naming_example, tables.samples)),
        )

    def batches(
        self, sides: Sequence[Tensor], languages: Sequence[str], rng: torch.Generator | None
    ) -> list[Batch]:
        """Mask the contexts and some column names. `sides` are `TableTensors`."""
        tables = TableTensors(*sides)
        contexts, targets = self.mask(tables.contexts, rng)
        is_hidden = self._choose_hidden(tables.names, rng)
        batch = self.layout.linearize(tables._replace(contexts=contexts), is_hidden, languages[0])
        return [dataclasses.replace(batch, targets=targets)]

    def _choose_hidden(self, names: Tensor, rng: torch.Generator | None) -> Tensor:
        """Choose among the [tables, columns] whose names to mask: at least one of each table."""
        table_count, width, _ = names.shape
        # A name that the table has twice would be given away by its copy.
        is_same_name = (names[:, :, None] == names[:, None]).all(3)  # [tables, columns, columns]
        is_unique = is_same_name.sum(2) == 1
        can_hide = is_unique & (names[..., 0] != self.tokenizer.pad_id)

        # Each table gets one draw to round its count at random, and one to rank each column.
        draws = torch.rand(table_count, 1 + width, generator=rng)
        counts = (HIDDEN_SHARE * can_hide.sum(1) + draws[:, 0]).floor().clamp(min=1)
        ranks = draws[:, 1:].masked_fill(~can_hide, 1).argsort(1).argsort(1)
        return can_hide & (ranks < counts[:, None])

    def losses(self, batch: Batch) -> dict[str, Loss]:
        assert isinstance(batch, TableBatch)
        pooled = self.pool(batch)
        header_states = pooled.headers(batch.header_targets != NO_TARGET)
        context_states = pooled.tokens(batch.targets != NO_TARGET)
        context_loss = self._token_loss(context_states, batch.targets)
        column_loss = self._token_loss(header_states, batch.header_targets)
        # Counting has to wait for a GPU, so only validation does it.
        if not self.training:
            counts = {**column_loss.counts, **self._count_names(header_states, batch)}
            column_loss = dataclasses.replace(column_loss, counts=counts)

        losses = {
            f"table_context/{batch.name}": context_loss,
            f"table_column/{batch.name}": column_loss,
        }
        if self.cell_head is not None:
            cells, positions = pooled.cells(batch.value_targets != NO_TARGET)
            value_states = self.cell_head(cells, positions)
            losses[f"table_cell/{batch.name}"] = self._token_loss(value_states, batch.value_targets)
        return losses

    def _token_loss(self, states: Tensor, padded_targets: Tensor) -> Loss:
        targets = padded_targets[padded_targets != NO_TARGET]
        return self.transformer.loss(states, to_device(targets, states.device))

    def _count_names(self, header_states: Tensor, batch: TableBatch) -> dict[str, Tensor]:
        """Count the hidden names, and those in which every token is predicted right."""
        targets = batch.header_targets
        predictions = targets.clone()
        predictions[targets != NO_TARGET] = self.transformer.logits(header_states).argmax(1).cpu()
        tokens_match = (predictions == targets)[..., :-1].all(2)  # The last target is the type.
        is_right = tokens_match & batch.is_hidden & batch.is_whole_name
        return {"names": batch.is_hidden.sum(), "right_names": is_right.sum()}

    def scores(
        self, feed: Feed, loss: float, targets: int, counts: Mapping[str, Tensor]
    ) -> dict[str, float]:
        scores = super().scores(feed, loss, targets, counts)
        if "names" in counts:
            scores["name_accuracy"] = int(counts["right_names"]) / int(counts["names"])
        return scores

    # In a hand-written loop, where tables come as dicts and not as ids

    def forward(  # type: ignore[override]
        self, tables: Sequence[Mapping[str, Any]], *, lang: str | None = None
    ) -> list[EncodedTable[Tensor]]:
        """Like `Model.encode_table` on each table's "context", but in one batch, with gradients."""
        parsed = _parse_tables(tables)
        encoded = dict(self.encode(parsed, EmbedOptions(batch_size=len(parsed), lang=lang)))
        return [encoded[index] for index in range(len(parsed))]

    def loss(  # type: ignore[override]
        self,
        tables: Sequence[Mapping[str, Any]],
        *,
        languages: Sequence[str] = (),
        rng: torch.Generator | None = None,
    ) -> Tensor:
        """Return the mean of the pretraining losses, on randomly sampled rows."""
        row_rng = np.random.default_rng(int(torch.randint(1 << 62, (), generator=rng)))
        ids = []
        for table in _parse_tables(tables):
            view = TableView.of_random_rows(table, self.layout, row_rng)
            ids.append(view.window(0, self.token_budget, HIDDEN_SHARE).ids)
        sides = stack_tables(ids, self.token_budget, self.tokenizer.pad_id)
        return super().loss(*sides, languages=languages, rng=rng)

    # In `generate`

    def job(self, prompt: str, options: GenerateOptions) -> str | None:
        return NAME_COLUMNS if looks_like_table(prompt) else None

    def check_prompt(self, prompt: str, options: GenerateOptions) -> None:
        """Raise DataError if `prompt` is no valid table."""
        as_table(prompt)

    def respond(
        self, job: str, requests: Sequence[Request], options: GenerateOptions
    ) -> list[list[Output]]:
        tables = (as_table(request.text) for request in requests)
        return [[output] for output in name_columns(self, tables, options)]


def _whole_lengths(tables: CachedTables, longest_cell: int, name_masks: int) -> Ids:
    """Return the --bptt-len that each table needs for all of its columns and its context."""
    unlimited = TokenBudget(
        row=sys.maxsize, context=sys.maxsize, cell=longest_cell, name_masks=name_masks, controls=0
    )
    _, row_lengths = unlimited.fit_cached(tables, HIDDEN_SHARE)
    # A context may take half of a row.
    lengths: Ids = np.maximum(row_lengths, 2 * tables.context_lengths) + MOST_CONTROLS
    return lengths


def looks_like_table(prompt: str) -> bool:
    return prompt.lstrip().startswith("{") and '"header"' in prompt


def table_task(tasks: Mapping[str, Task]) -> TableLM:
    for task in tasks.values():
        if isinstance(task, TableLM):
            return task
    raise CheckpointError(
        f"this {'+'.join(tasks)} model was not trained on tables. To train one that is: "
        "xlm train --task table --train TABLES --init THIS_MODEL --savedir NEW_FOLDER"
    )


def _parse_tables(tables: object) -> list[Table]:
    if not isinstance(tables, list | tuple) or not tables:
        raise DataError(
            'a TableLM takes a list of one or more {"context": …, "header": […], "rows": [[…], …]}.'
        )
    return list(map(as_table, tables))


def _naming_example(table: Table) -> Example:
    """Hide the last column's name."""
    hidden = dataclasses.replace(table, header=[*table.header[:-1], MASK])
    return Example(hidden.to_json(), expected=table.header[-1])
