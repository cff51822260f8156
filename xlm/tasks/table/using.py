"""A trained table model at work: vectors of a text and a table, and names for its columns."""

import dataclasses
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray

from xlm.config import EmbedOptions, GenerateOptions
from xlm.data.sheet_batches import AROUND_CELL, NO_COLUMN, Room, stack
from xlm.data.sheet_cache import SheetIds
from xlm.data.sheets import Sheet, lacks_name
from xlm.data.snapshot import snapshot
from xlm.errors import OptionError, XLMWarning
from xlm.inference.filling import Candidate
from xlm.inference.naming import rank_names
from xlm.tasks.batch import NO_TARGET, Output
from xlm.tasks.table.rows import TableBatch
from xlm.text.tokenizer import MASK, Tokenizer

if TYPE_CHECKING:
    from xlm.tasks.table.task import TableLM


@dataclass(frozen=True)
class EncodedTable:
    """The vectors of a text and a table that were read together."""

    tokens: NDArray[np.float32]  # [pieces, dim]
    columns: NDArray[np.float32]  # [names, dim]
    pieces: tuple[str, ...]  # the text's tokens
    names: tuple[str, ...]  # of the first columns, as many as fit
    rows: tuple[tuple[str, ...], ...]  # the snapshot
    dropped: int  # the columns that did not fit


@dataclass(frozen=True)
class _View:
    """A sheet's snapshot, as text and as ids."""

    sheet: Sheet
    ids: SheetIds
    hidden: list[bool]
    start: int = 0  # the first column's place in the whole sheet

    @classmethod
    def of(cls, task: "TableLM", sheet: Sheet, hidden: list[bool], room: Room) -> "_View":
        rows = snapshot(sheet, task.options.table_rows)
        (context,), names, *cells = (
            task.tokenizer.splitter.encode(texts, continued=False)
            for texts in ([sheet.context], sheet.header, *rows)
        )
        masks = [task.tokenizer.mask_id] * room.hidden_name
        names = [masks if is_hidden else ids for ids, is_hidden in zip(names, hidden, strict=True)]
        ids = SheetIds(context, names, sheet.numeric, cells)
        return cls(dataclasses.replace(sheet, rows=rows), ids, hidden)

    def window(self, start: int, room: Room) -> "_View":
        """As many columns from `start` on as fit."""
        ids = self.ids
        names, *values = (np.array([*map(len, row[start:])]) for row in (ids.names, *ids.rows))
        shape = np.array([len(ids.context)]), np.array([len(names)])
        kept = slice(start, start + int(room.fit(*shape, names, np.max(values, 0))[0][0]))
        rows = [row[kept] for row in ids.rows]
        return _View(
            self.sheet.columns(range(kept.start, kept.stop)),
            SheetIds(ids.context[: room.context], ids.names[kept], ids.numeric[kept], rows),
            self.hidden[kept],
            start,
        )

    @property
    def stop(self) -> int:
        return self.start + len(self.hidden)

    def windows_on_hidden(self, room: Room) -> Iterator["_View"]:
        """Each is centred on the first hidden column that the one before does not reach."""
        view = None
        for place in np.flatnonzero(self.hidden).tolist():
            if view is None or place >= view.stop:
                for start in range(max(0, place - room.row // AROUND_CELL), place + 1):
                    view = self.window(start, room)
                    if view.stop == self.stop or view.stop - place > place - start:
                        break
                assert view is not None
                yield view


def _batches(
    task: "TableLM", views: Sequence[_View], room: Room, options: EmbedOptions | GenerateOptions
) -> Iterator[tuple[list[int], TableBatch]]:
    """With the places in `views` of each batch's tables."""
    groups: dict[str, list[int]] = {}
    for place, view in enumerate(views):
        words = [*view.ids.context, *(i for cell in view.ids.rows[0] for i in cell)]
        groups.setdefault(task.input_language(words, options), []).append(place)
    for language, places in groups.items():
        for start in range(0, len(places), options.batch_size):
            some = places[start : start + options.batch_size]
            sides = stack([views[place].ids for place in some], room, task.tokenizer.pad_id)
            hidden = torch.zeros_like(sides[2], dtype=torch.bool)
            hidden[sides[2] != NO_COLUMN] = torch.tensor([h for n in some for h in views[n].hidden])
            yield some, task.lay_out(sides, hidden, language)


@torch.inference_mode()
def encode_tables(
    task: "TableLM", sheets: Iterable[Sheet], options: EmbedOptions
) -> list[EncodedTable]:
    if options.center or options.layer != -1:
        raise OptionError("a table's vectors are the last layer's. Leave out --layer and --center.")
    room = task.room(task.context)
    whole = [_View.of(task, s, [name == MASK for name in s.header], room) for s in sheets]
    views = [view.window(0, room) for view in whole]
    dropped = [len(a.hidden) - len(b.hidden) for a, b in zip(whole, views, strict=True)]
    if any(dropped):
        message = f"{sum(dropped):,} last column(s) do not fit the model, and get no vector"
        warnings.warn(message, XLMWarning, stacklevel=1)
    if any(len(view.ids.context) > room.context for view in whole):
        message = f"a text has over {room.context} tokens, and the rest of it is not read"
        warnings.warn(message, XLMWarning, stacklevel=1)

    encoded: dict[int, EncodedTable] = {}
    for places, batch in _batches(task, views, room, options):
        pooled, some = task.read(batch), [views[place] for place in places]
        lengths, widths = [len(v.ids.context) for v in some], [len(v.hidden) for v in some]
        tokens = pooled.tokens(torch.arange(batch.targets.size(1)) < torch.tensor(lengths)[:, None])
        columns = pooled.columns(torch.arange(max(widths)) < torch.tensor(widths)[:, None])
        own = zip(tokens.cpu().split(lengths), columns.cpu().split(widths), strict=True)
        for place, view, vectors in zip(places, some, own, strict=True):
            encoded[place] = EncodedTable(
                vectors[0].numpy().copy(),
                vectors[1].numpy().copy(),
                tuple(task.tokenizer.tokens[i] for i in view.ids.context),
                tuple(view.sheet.header),
                tuple(map(tuple, view.sheet.rows)),
                dropped[place],
            )
    return [encoded[place] for place in range(len(views))]


@torch.inference_mode()
def name_columns(
    task: "TableLM", sheets: Iterable[Sheet], options: GenerateOptions
) -> list[Output]:
    """A wide table is read in windows of columns, so that any of them can be named."""
    if options.num_samples > 1:
        raise OptionError("names are ranked, not sampled. Use --candidates N instead.")
    room = task.room(task.options.bptt_len)
    headers: list[list[str]] = []
    windows: list[tuple[int, _View]] = []
    for sheet in sheets:
        whole = _View.of(task, sheet, list(map(lacks_name, sheet.header)), room)
        windows += [(len(headers), view) for view in whole.windows_on_hidden(room)]
        headers.append(sheet.header)
    if not all(any(map(lacks_name, header)) for header in headers):
        message = f"a table has no blank or {MASK} name, so none is suggested"
        warnings.warn(message, XLMWarning, stacklevel=1)

    rankings: list[dict[int, list[Candidate]]] = [{} for _ in headers]
    for places, batch in _batches(task, [view for _, view in windows], room, options):
        masks = (batch.headers[..., -1:] != NO_TARGET).repeat(1, 1, batch.headers.size(2))
        masks[..., -1] = False  # the type's
        states = task.read(batch).headers(masks).unflatten(0, (-1, room.hidden_name))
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
