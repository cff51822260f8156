"""A trained table model at work: vectors of a text and a table, and names for its columns."""

import dataclasses
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from xlm.config import EmbedOptions, GenerateOptions
from xlm.data.sheets import Sheet, lacks_name
from xlm.errors import OptionError, XLMWarning
from xlm.inference.filling import Candidate
from xlm.inference.naming import rank_names
from xlm.tasks.batch import NO_TARGET, Output
from xlm.tasks.table.pooling import Pooled
from xlm.tasks.table.rows import room_in
from xlm.tasks.table.views import View, batches_of
from xlm.text.tokenizer import MASK, Tokenizer

if TYPE_CHECKING:
    from xlm.tasks.table.task import TableLM

V = TypeVar("V")


@dataclass(frozen=True)
class EncodedTable(Generic[V]):
    """The vectors of a text and a table: arrays from a `Model`, and tensors from a `TableLM`."""

    tokens: V  # [pieces, dim]
    columns: V  # [names, dim]
    pieces: tuple[str, ...]  # the text's tokens
    names: tuple[str, ...]  # of the first columns, as many as fit
    rows: tuple[tuple[str, ...], ...]  # the snapshot
    dropped: int  # the columns that did not fit


def read_tables(
    task: "TableLM", sheets: Iterable[Sheet], options: EmbedOptions
) -> Iterator[tuple[int, EncodedTable[Tensor]]]:
    """Each with its place among `sheets`, since batches are of one language."""
    room = room_in(task, task.context)
    whole = [View.of(task, s, [name == MASK for name in s.header], room) for s in sheets]
    views = [view.window(0, room) for view in whole]
    dropped = [len(a.hidden) - len(b.hidden) for a, b in zip(whole, views, strict=True)]
    if any(dropped):
        message = f"{sum(dropped):,} last column(s) do not fit the model, and get no vector"
        warnings.warn(message, XLMWarning, stacklevel=1)
    if any(len(view.ids.context) > room.context for view in whole):
        message = f"a text has over {room.context} tokens, and the rest of it is not read"
        warnings.warn(message, XLMWarning, stacklevel=1)

    for places, batch in batches_of(task, views, room, options):
        pooled, some = Pooled(task, task.across_rows, batch), [views[place] for place in places]
        lengths, widths = [len(v.ids.context) for v in some], [len(v.hidden) for v in some]
        tokens = pooled.tokens(torch.arange(batch.targets.size(1)) < torch.tensor(lengths)[:, None])
        columns = pooled.columns(torch.arange(max(widths)) < torch.tensor(widths)[:, None])
        own = zip(tokens.split(lengths), columns.split(widths), strict=True)
        for place, view, vectors in zip(places, some, own, strict=True):
            pieces = tuple(task.tokenizer.tokens[i] for i in view.ids.context)
            names, rows = tuple(view.sheet.header), tuple(map(tuple, view.sheet.rows))
            yield place, EncodedTable(*vectors, pieces, names, rows, dropped[place])


@torch.inference_mode()
def encode_tables(
    task: "TableLM", sheets: Iterable[Sheet], options: EmbedOptions
) -> list[EncodedTable[NDArray[np.float32]]]:
    if options.center or options.layer != -1:
        raise OptionError("a table's vectors are the last layer's. Leave out --layer and --center.")
    encoded = {}
    for place, table in read_tables(task, sheets, options):
        tokens, columns = (each.cpu().numpy().copy() for each in (table.tokens, table.columns))
        labels = table.pieces, table.names, table.rows, table.dropped
        encoded[place] = EncodedTable(tokens, columns, *labels)
    return [encoded[place] for place in range(len(encoded))]


@torch.inference_mode()
def name_columns(
    task: "TableLM", sheets: Iterable[Sheet], options: GenerateOptions
) -> list[Output]:
    """A wide table is read in windows of columns, so that any of them can be named."""
    if options.num_samples > 1:
        raise OptionError("names are ranked, not sampled. Use --candidates N instead.")
    room = room_in(task, task.options.bptt_len)
    headers: list[list[str]] = []
    windows: list[tuple[int, View]] = []
    for sheet in sheets:
        whole = View.of(task, sheet, list(map(lacks_name, sheet.header)), room)
        windows += [(len(headers), view) for view in whole.windows_on_hidden(room)]
        headers.append(sheet.header)
    if not all(any(map(lacks_name, header)) for header in headers):
        message = f"a table has no blank or {MASK} name, so none is suggested"
        warnings.warn(message, XLMWarning, stacklevel=1)

    rankings: list[dict[int, list[Candidate]]] = [{} for _ in headers]
    for places, batch in batches_of(task, [view for _, view in windows], room, options):
        masks = (batch.headers[..., -1:] != NO_TARGET).repeat(1, 1, batch.headers.size(2))
        masks[..., -1] = False  # the type's
        pooled = Pooled(task, task.across_rows, batch)
        states = pooled.headers(masks).unflatten(0, (-1, room.hidden_name))
        for (table, column), name in zip(masks[..., 0].nonzero().tolist(), states, strict=True):
            owner, view = windows[places[table]]
            if (place := view.start + column) not in rankings[owner]:
                logits = task.transformer.logits(name)
                rankings[owner][place] = rank_names(logits, task.tokenizer, options.candidates)
    return [
        _named(*each, task.tokenizer, options.candidates)
        for each in zip(headers, rankings, strict=True)
    ]


def _named(
    header: Sequence[str], rankings: Mapping[int, list[Candidate]], tokenizer: Tokenizer, count: int
) -> Output:
    """No name is suggested that the table has; if only such are left, a number sets it apart."""

    def plain(name: str) -> str:
        """As the model would write it, perhaps without accents."""
        return "".join(tokenizer.decode(tokenizer.encode(name)).casefold().split())

    names, taken, listed = list(header), set(map(plain, header)), []
    for place, ranking in sorted(rankings.items()):
        free = [each for each in ranking if plain(each.token) not in taken][:count]
        names[place] = free[0].token if free else f"{ranking[0].token} {place + 1}"
        taken.add(plain(names[place]))
        listed.append([dataclasses.asdict(each) for each in free])
    details = {"header": names, "columns": sorted(rankings), "candidates": listed}
    return Output("\t".join(names[place] for place in sorted(rankings)), details)
