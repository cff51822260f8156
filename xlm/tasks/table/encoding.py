"""The vectors of a caller's text and table."""

import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from xlm.config import EmbedOptions
from xlm.data.sheets import Sheet
from xlm.errors import OptionError, XLMWarning
from xlm.tasks.table.pooling import Pooled
from xlm.tasks.table.rows import room_in
from xlm.tasks.table.views import View, batches_of
from xlm.text.tokenizer import MASK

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
