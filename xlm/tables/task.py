"""The table task: its data, its three pretraining losses, and its part in `generate`."""

import dataclasses
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from xlm.config import EmbedOptions, GenerateOptions, TrainOptions
from xlm.data.dataset import Corpus
from xlm.errors import CheckpointError, DataError, OptionError
from xlm.metrics.base import Metric
from xlm.nn.loss import Loss
from xlm.nn.ops import to_device
from xlm.tables.batches import (
    AROUND_CELL,
    BAR,
    ROW,
    TYPES,
    TableBatch,
    TableBatches,
    controls_in_row,
    lay_out_rows,
    room_in,
    stack,
)
from xlm.tables.data import CachedTables, TableFormat, given_table
from xlm.tables.inference import EncodedTable, View, name_columns, read_tables
from xlm.tables.modules import AcrossRows, CellHead, Pooled
from xlm.tables.options import TableOptions
from xlm.tables.table import Table
from xlm.tasks.base import Task
from xlm.tasks.batch import NO_TARGET, Batch, Example, Feed, Output, Request
from xlm.tasks.defaults import Data
from xlm.tasks.masked import MaskingTask
from xlm.text.tokenizer import MASK

NAME_COLUMNS = "name columns"
HIDDEN_SHARE = 0.2  # the share of a table's named columns that is masked
_NAMES_THAT_FIT = 0.95


class TableLM(MaskingTask):
    Options = TableOptions
    options: TableOptions
    data = TableFormat
    metrics = (Metric("name_accuracy", scale=1, title="names", needs="a table model, and tables"),)
    defaults: ClassVar[Mapping[str, Any]] = {"valid_share": 1}

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        options, config = self.options, self.transformer.config
        self._room = room = room_in(self, options.bptt_len)
        widest = 2 * room.cell + room.hidden_name + AROUND_CELL
        if (lacking := room.context + widest - room.row) > 0:
            raise OptionError(
                f"--bptt-len {options.bptt_len} has no room for a context and a column. Raise it "
                f"to {max(32, options.bptt_len + 2 * lacking)}, or lower --table-cell-len or "
                "--table-name-len."
            )
        self.across_rows = self.cell_head = None
        if options.table_rows > 1:
            self.across_rows = AcrossRows(config, options.table_layers)
            self.cell_head = CellHead(config, room.cell)

    @classmethod
    def control_tokens(cls, options: TrainOptions, pairs: Sequence[tuple[str, str]]) -> list[str]:
        return list(cls.control_words(options))

    @classmethod
    def control_words(cls, options: TrainOptions) -> dict[str, str]:
        return {token: token[1:-1] for token in (BAR, *TYPES)} | {ROW: ""}

    @classmethod
    def writes_controls(cls, options: TrainOptions) -> bool:
        return True

    @classmethod
    def needs_far_heads(cls, options: TrainOptions) -> bool:
        return True

    @classmethod
    def auto_rules(cls, options: TrainOptions) -> None:
        return None

    @classmethod
    def defaults_for(
        cls, options: TrainOptions, data: Data, init: TrainOptions | None
    ) -> dict[str, Any]:
        assert isinstance(options, TableOptions)
        lengths = [tables.name_lengths for _, tables in data.train.encoded(TableFormat.layout)]
        if not lengths:
            raise DataError(
                "--task table needs tables, but --train names none. Give files that end in .csv or "
                '.tsv, or JSON Lines of {"context": …, "header": […], "rows": [[…], …]}.'
            )
        if not (named := np.concatenate(lengths)).any():
            raise DataError("no column in --train has a name, so there is none to learn.")
        usual = math.ceil(np.quantile(named[named > 0], _NAMES_THAT_FIT))
        return {"table_name_len": options.table_name_len or min(usual, options.longest_cell)}

    @property
    def learns_masks(self) -> bool:
        return False  # not in plain text, nor in pairs

    def longest_input(self) -> tuple[int, str]:
        return self.options.bptt_len, "--bptt-len"

    def describe(self) -> str:
        options, room = self.options, self._room
        rows = f"{options.table_rows} rows with {options.table_layers} block(s) across them"
        return (
            f"{rows if self.across_rows else 'one row of drawn cells'}; names and values of up to "
            f"{room.cell} tokens; {room.hidden_name} mask(s) hide {HIDDEN_SHARE:.0%} of the names"
        )

    # Training

    def feeds(self, corpus: Corpus) -> list[Feed]:
        return [self._feed(*each) for each in corpus.encoded(TableFormat.layout)]

    def _feed(self, language: str, tables: CachedTables) -> Feed:
        height, controls = self.options.table_rows, controls_in_row(self)
        batches = TableBatches(
            tables, self._room, height, HIDDEN_SHARE, controls, **self.batching()
        )
        whole, kept = (int(widths @ tables.is_first) for widths in (tables.widths, batches.widths))
        dropped = +Counter({"column(s) that do not fit --bptt-len": whole - kept})
        samples = list(map(_example_of, tables.samples))
        return Feed((language,), batches, f"{whole:,} columns", dropped, samples=samples)

    def batches(
        self, sides: Sequence[Tensor], languages: Sequence[str], rng: torch.Generator | None
    ) -> list[Batch]:
        """Mask the contexts and some column names. `sides` are what `stack` returns."""
        (contexts, targets), names = self.mask(sides[0], rng), sides[1]
        is_unique = (names[:, :, None] == names[:, None]).all(3).sum(2) == 1  # a duplicate leaks
        is_named = is_unique & (names[..., 0] != self.tokenizer.pad_id)
        noise = torch.rand(len(names), 1 + names.size(1), generator=rng)
        counts = (HIDDEN_SHARE * is_named.sum(1) + noise[:, 0]).floor().clamp(min=1)
        ranks = noise[:, 1:].masked_fill(~is_named, 1).argsort(1).argsort(1)
        hidden = is_named & (ranks < counts[:, None])
        batch = lay_out_rows(self, (contexts, *sides[1:]), hidden, languages[0])
        return [dataclasses.replace(batch, targets=targets)]

    def losses(self, batch: Batch) -> dict[str, Loss]:
        assert isinstance(batch, TableBatch)
        pooled, transformer = Pooled(self, self.across_rows, batch), self.transformer

        def loss(states: Tensor, targets: Tensor) -> Loss:
            return transformer.loss(states, to_device(targets[targets != NO_TARGET], states.device))

        headers = pooled.headers(batch.headers != NO_TARGET)
        losses = {
            "context": loss(pooled.tokens(batch.targets != NO_TARGET), batch.targets),
            "column": loss(headers, batch.headers),
        }
        if not self.training:  # counting forces a GPU sync
            counts = {**losses["column"].counts, **self._count_names(headers, batch)}
            losses["column"] = dataclasses.replace(losses["column"], counts=counts)
        if self.cell_head:
            states = self.cell_head(*pooled.cells(batch.values != NO_TARGET))
            losses["cell"] = loss(states, batch.values)
        return {f"table_{name}/{batch.name}": each for name, each in losses.items()}

    def _count_names(self, states: Tensor, batch: TableBatch) -> dict[str, Tensor]:
        targets, found = batch.headers, batch.headers.clone()
        found[targets != NO_TARGET] = self.transformer.logits(states).argmax(1).cpu()
        is_hidden, is_right = targets[..., 0] != NO_TARGET, (found == targets)[..., :-1].all(2)
        is_right &= is_hidden & batch.is_sayable
        return {"names": is_hidden.sum(), "right_names": is_right.sum()}

    def scores(
        self, feed: Feed, loss: float, targets: int, counts: Mapping[str, Tensor]
    ) -> dict[str, float]:
        scores = super().scores(feed, loss, targets, counts)
        if "names" in counts:
            scores["name_accuracy"] = int(counts["right_names"]) / int(counts["names"])
        return scores

    # For a custom training loop, where tables come as dicts and not as ids

    def forward(  # type: ignore[override]
        self, tables: Sequence[Mapping[str, Any]], *, lang: str | None = None
    ) -> list[EncodedTable[Tensor]]:
        """Like `Model.encode_table` on each table's "context", but in one batch, with gradients."""
        given = _tables_of(tables)
        encoded = dict(read_tables(self, given, EmbedOptions(batch_size=len(given), lang=lang)))
        return [encoded[place] for place in range(len(given))]

    def loss(  # type: ignore[override]
        self,
        tables: Sequence[Mapping[str, Any]],
        *,
        languages: Sequence[str] = (),
        rng: torch.Generator | None = None,
    ) -> Tensor:
        """Return the mean of the pretraining losses, on randomly sampled rows."""
        room = self._room
        row_rng = np.random.default_rng(int(torch.randint(1 << 62, (), generator=rng)))
        views = (View.drawn(self, table, room, row_rng) for table in _tables_of(tables))
        ids = [view.window(0, room, HIDDEN_SHARE).ids for view in views]
        return super().loss(*stack(ids, room, self.tokenizer.pad_id), languages=languages, rng=rng)

    # In `generate`

    def job(self, prompt: str, options: GenerateOptions) -> str | None:
        return NAME_COLUMNS if looks_like_table(prompt) else None

    def check_prompt(self, prompt: str, options: GenerateOptions) -> None:
        given_table(prompt)

    def respond(
        self, job: str, requests: Sequence[Request], options: GenerateOptions
    ) -> list[list[Output]]:
        tables = (given_table(request.text) for request in requests)
        return [[output] for output in name_columns(self, tables, options)]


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


def _tables_of(tables: object) -> list[Table]:
    if not (isinstance(tables, list | tuple) and tables):
        raise DataError(
            'a TableLM takes a list of one or more {"context": …, "header": […], "rows": [[…], …]}.'
        )
    return list(map(given_table, tables))


def _example_of(table: Table) -> Example:
    *others, last = table.header
    return Example(dataclasses.replace(table, header=[*others, MASK]).to_json(), last)
