"""Inference on tables: token and column vectors, and names for unnamed columns."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from xlm.config import EmbedOptions, GenerateOptions
from xlm.decoding.filling import Candidate
from xlm.errors import OptionError, warn
from xlm.tables.batches import (
    AROUND_CELL,
    NO_COLUMN,
    Room,
    TableBatch,
    lay_out_rows,
    room_in,
    stack,
)
from xlm.tables.data import TableIds, draw_rows
from xlm.tables.modules import Pooled
from xlm.tables.table import Table, lacks_name, snapshot
from xlm.tasks.batch import NO_TARGET, Output
from xlm.text.tokenizer import MASK, Tokenizer

if TYPE_CHECKING:
    from xlm.tables.task import TableLM

_MOST_UNKNOWN = 0.2  # of a table's tokens; a few are usual
V = TypeVar("V")
_BEAM = 32


@dataclass(frozen=True)
class View:
    """The part of a table that the model reads: some rows and columns, as text and as ids."""

    table: Table
    ids: TableIds
    hidden: list[bool]
    start: int = 0  # the first column's index in the whole table

    @classmethod
    def of(cls, task: "TableLM", table: Table, hidden: list[bool], room: Room) -> "View":
        """Return TaBERT's content snapshot. `hidden` says which column names are masked."""
        return cls._encoded(task, table, snapshot(table, task.options.table_rows), hidden, room)

    @classmethod
    def drawn(cls, task: "TableLM", table: Table, room: Room, rng: np.random.Generator) -> "View":
        """Return a view of randomly sampled rows, as in training."""
        is_filled = np.array([[*map(bool, row)] for row in table.rows])
        numbers = draw_rows(is_filled, task.options.table_rows, rng).tolist()
        rows = [[table.rows[n][column] for column, n in enumerate(row)] for row in numbers]
        return cls._encoded(task, table, rows, [False] * len(table.header), room)

    @classmethod
    def _encoded(
        cls, task: "TableLM", table: Table, rows: list[list[str]], hidden: list[bool], room: Room
    ) -> "View":
        (context,), names, *cells = (
            task.tokenizer.splitter.encode(texts, continued=False)
            for texts in ([table.context], table.names, *rows)
        )
        masks = [task.tokenizer.mask_id] * room.hidden_name
        names = [masks if is_hidden else ids for ids, is_hidden in zip(names, hidden, strict=True)]
        ids = TableIds(context, names, table.numeric, cells)
        return cls(dataclasses.replace(table, rows=rows), ids, hidden)

    def window(self, start: int, room: Room, hidden_share: float = 0) -> "View":
        """Return a view of as many columns from `start` on as fit the token budget."""
        ids = self.ids
        names, *values = (np.array([*map(len, row[start:])]) for row in (ids.names, *ids.rows))
        shape = np.array([len(ids.context)]), np.array([len(names)])
        (width,), _ = room.fit(*shape, names, np.max(values, 0), hidden_share)
        kept = slice(start, start + int(width))
        rows = [row[kept] for row in ids.rows]
        return View(
            self.table.columns(range(kept.start, kept.stop)),
            TableIds(ids.context[: room.context], ids.names[kept], ids.numeric[kept], rows),
            self.hidden[kept],
            start,
        )

    @property
    def stop(self) -> int:
        return self.start + len(self.hidden)

    def windows_on_hidden(self, room: Room) -> Iterator["View"]:
        """Yield windows, each centred on the first masked column that the previous one misses."""
        view = None
        for index in np.flatnonzero(self.hidden).tolist():
            if view is None or index >= view.stop:
                for start in range(max(0, index - room.row // AROUND_CELL), index + 1):
                    view = self.window(start, room)
                    if view.stop == self.stop or view.stop - index > index - start:
                        break
                assert view is not None
                yield view


def batches_of(
    task: "TableLM", views: Sequence[View], room: Room, options: EmbedOptions | GenerateOptions
) -> Iterator[tuple[list[int], TableBatch]]:
    """Yield batches of one language, each with its tables' indices in `views`."""
    groups: dict[str, list[int]] = {}
    for index, view in enumerate(views):
        words = [*view.ids.context, *(i for cell in view.ids.rows[0] for i in cell)]
        if words.count(task.tokenizer.unk_id) > _MOST_UNKNOWN * len(words):
            message = f"over {_MOST_UNKNOWN:.0%} of a table's tokens are unknown to the vocabulary"
            warn(f"{message}, so the model cannot read it well")
        groups.setdefault(task.layout.input_language(words, options), []).append(index)
    for language, indices in groups.items():
        for start in range(0, len(indices), options.batch_size):
            some = indices[start : start + options.batch_size]
            sides = stack([views[index].ids for index in some], room, task.tokenizer.pad_id)
            hidden = torch.zeros_like(sides[2], dtype=torch.bool)
            hidden[sides[2] != NO_COLUMN] = torch.tensor([h for n in some for h in views[n].hidden])
            yield some, lay_out_rows(task, sides, hidden, language)


@dataclass(frozen=True)
class EncodedTable(Generic[V]):
    """The vectors of a text and a table: arrays from a `Model`, and tensors from a `TableLM`."""

    tokens: V  # [pieces, dim]
    columns: V  # [names, dim]
    pieces: tuple[str, ...]  # the text's tokens
    names: tuple[str, ...]  # the names of the leading columns that fit
    rows: tuple[tuple[str, ...], ...]  # the content snapshot
    dropped: int  # the number of columns that did not fit


def read_tables(
    task: "TableLM", tables: Iterable[Table], options: EmbedOptions
) -> Iterator[tuple[int, EncodedTable[Tensor]]]:
    """Yield (index in `tables`, vectors). Batches are by language, so the order may change."""
    room = room_in(task, task.context)
    whole = [View.of(task, s, [name == MASK for name in s.header], room) for s in tables]
    views = [view.window(0, room) for view in whole]
    dropped = [len(a.hidden) - len(b.hidden) for a, b in zip(whole, views, strict=True)]
    if any(dropped):
        warn(f"{sum(dropped):,} last column(s) do not fit the model, and get no vector")
    if any(len(view.ids.context) > room.context for view in whole):
        warn(f"a text has over {room.context} tokens, and the rest of it is not read")

    for indices, batch in batches_of(task, views, room, options):
        pooled, some = Pooled(task, task.across_rows, batch), [views[index] for index in indices]
        lengths, widths = [len(v.ids.context) for v in some], [len(v.hidden) for v in some]
        tokens = pooled.tokens(torch.arange(batch.targets.size(1)) < torch.tensor(lengths)[:, None])
        columns = pooled.columns(torch.arange(max(widths)) < torch.tensor(widths)[:, None])
        own = zip(tokens.split(lengths), columns.split(widths), strict=True)
        for index, view, vectors in zip(indices, some, own, strict=True):
            pieces = tuple(task.tokenizer.tokens[i] for i in view.ids.context)
            names, rows = tuple(view.table.header), tuple(map(tuple, view.table.rows))
            yield index, EncodedTable(*vectors, pieces, names, rows, dropped[index])


@torch.inference_mode()
def encode_tables(
    task: "TableLM", tables: Iterable[Table], options: EmbedOptions
) -> list[EncodedTable[NDArray[np.float32]]]:
    if options.center or options.layer != -1:
        raise OptionError("a table's vectors are the last layer's. Leave out --layer and --center.")
    encoded = {}
    for index, each in read_tables(task, tables, options):
        tokens, columns = (x.cpu().numpy().copy() for x in (each.tokens, each.columns))
        labels = each.pieces, each.names, each.rows, each.dropped
        encoded[index] = EncodedTable(tokens, columns, *labels)
    return [encoded[index] for index in range(len(encoded))]


@torch.inference_mode()
def name_columns(
    task: "TableLM", tables: Iterable[Table], options: GenerateOptions
) -> list[Output]:
    """Suggest names for unnamed columns. A wide table is read in windows, to reach them all."""
    options.refuse_ensemble("name columns")
    if options.num_samples > 1:
        raise OptionError("names are ranked, not sampled. Use --candidates N instead.")
    room = room_in(task, task.options.bptt_len)
    headers: list[list[str]] = []
    windows: list[tuple[int, View]] = []
    for table in tables:
        whole = View.of(task, table, list(map(lacks_name, table.header)), room)
        windows += [(len(headers), view) for view in whole.windows_on_hidden(room)]
        headers.append(table.header)
    if not all(any(map(lacks_name, header)) for header in headers):
        warn(f"a table has no blank or {MASK} name, so none is suggested")

    rankings: list[dict[int, list[Candidate]]] = [{} for _ in headers]
    for indices, batch in batches_of(task, [view for _, view in windows], room, options):
        masks = (batch.headers[..., -1:] != NO_TARGET).repeat(1, 1, batch.headers.size(2))
        masks[..., -1] = False  # the mask of the column's type
        pooled = Pooled(task, task.across_rows, batch)
        states = pooled.headers(masks).unflatten(0, (-1, room.hidden_name))
        for (number, column), name in zip(masks[..., 0].nonzero().tolist(), states, strict=True):
            owner, view = windows[indices[number]]
            if (index := view.start + column) not in rankings[owner]:
                logits = task.transformer.logits(name)
                rankings[owner][index] = rank_names(logits, task.tokenizer, options.candidates)
    return [
        _named(*each, task.tokenizer, options.candidates)
        for each in zip(headers, rankings, strict=True)
    ]


def _named(
    header: Sequence[str], rankings: Mapping[int, list[Candidate]], tokenizer: Tokenizer, count: int
) -> Output:
    """Pick each column's best name not yet in the header; if none is left, append a number."""

    def plain(name: str) -> str:
        """Normalize a name by a round trip through the tokenizer, which may drop accents."""
        return "".join(tokenizer.decode(tokenizer.encode(name)).casefold().split())

    names, taken, listed = list(header), set(map(plain, header)), []
    for index, ranking in sorted(rankings.items()):
        free = [each for each in ranking if plain(each.token) not in taken][:count]
        names[index] = free[0].token if free else f"{ranking[0].token} {index + 1}"
        taken.add(plain(names[index]))
        listed.append([dataclasses.asdict(each) for each in free])
    details = {"header": names, "columns": sorted(rankings), "candidates": listed}
    return Output("\t".join(names[index] for index in sorted(rankings)), details)


def rank_names(logits: Tensor, tokenizer: Tokenizer, count: int) -> list[Candidate]:
    """Beam-search names in `logits` [masks, vocabulary]. A name ends at <eos> or the last mask."""
    scores, width = logits.float().log_softmax(1).cpu(), max(_BEAM, count)
    ends = scores[:, tokenizer.eos_id].tolist()
    scores[:, [i for i in tokenizer.controls.values() if i < scores.size(1)]] = -math.inf
    best = scores.topk(min(width, scores.size(1)))
    finished: list[tuple[float, list[int]]] = []
    beam: list[tuple[float, list[int]]] = [(0.0, [])]
    for end, logps, tokens in zip(ends, best.values.tolist(), best.indices.tolist(), strict=True):
        finished += [(score + end, ids) for score, ids in beam]
        steps = [(logp, i) for logp, i in zip(logps, tokens, strict=True) if logp > -math.inf]
        longer = ((score + logp, [*ids, i]) for score, ids in beam for logp, i in steps)
        beam = sorted(longer, reverse=True)[:width]
    names: dict[str, float] = {}
    for score, ids in sorted(finished + beam, reverse=True):
        name = " ".join(tokenizer.decode(ids).replace("\ufffd", "").split())
        if name and min(name) >= " ":  # bytes can spell control characters
            names.setdefault(name, math.exp(score))
    return [Candidate(name, probability) for name, probability in names.items()]
