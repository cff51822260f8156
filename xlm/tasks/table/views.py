"""What the model sees of a caller's table: a few of its rows, and the columns that fit."""

import dataclasses
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from xlm.config import EmbedOptions, GenerateOptions
from xlm.data.sheet_batches import AROUND_CELL, NO_COLUMN, Room, stack
from xlm.data.sheet_cache import SheetIds, draw_rows
from xlm.data.sheets import Sheet
from xlm.data.snapshot import snapshot
from xlm.errors import XLMWarning
from xlm.tasks.base import Task
from xlm.tasks.table.rows import TableBatch, lay_out_rows

_MOST_UNKNOWN = 0.2  # of a table's tokens; a few are usual


@dataclass(frozen=True)
class View:
    """Some of a sheet's rows, as text and as ids."""

    sheet: Sheet
    ids: SheetIds
    hidden: list[bool]
    start: int = 0  # the first column's place in the whole sheet

    @classmethod
    def of(cls, task: Task, sheet: Sheet, hidden: list[bool], room: Room) -> "View":
        """The snapshot. `hidden` says which names become masks."""
        return cls._encoded(task, sheet, snapshot(sheet, task.options.table_rows), hidden, room)

    @classmethod
    def drawn(cls, task: Task, sheet: Sheet, room: Room, rng: np.random.Generator) -> "View":
        """Rows at random, as in training."""
        is_filled = np.array([[*map(bool, row)] for row in sheet.rows])
        numbers = draw_rows(is_filled, task.options.table_rows, rng).tolist()
        rows = [[sheet.rows[n][column] for column, n in enumerate(row)] for row in numbers]
        return cls._encoded(task, sheet, rows, [False] * len(sheet.header), room)

    @classmethod
    def _encoded(
        cls, task: Task, sheet: Sheet, rows: list[list[str]], hidden: list[bool], room: Room
    ) -> "View":
        (context,), names, *cells = (
            task.tokenizer.splitter.encode(texts, continued=False)
            for texts in ([sheet.context], sheet.names, *rows)
        )
        masks = [task.tokenizer.mask_id] * room.hidden_name
        names = [masks if is_hidden else ids for ids, is_hidden in zip(names, hidden, strict=True)]
        ids = SheetIds(context, names, sheet.numeric, cells)
        return cls(dataclasses.replace(sheet, rows=rows), ids, hidden)

    def window(self, start: int, room: Room, hidden_share: float = 0) -> "View":
        """As many columns from `start` on as fit."""
        ids = self.ids
        names, *values = (np.array([*map(len, row[start:])]) for row in (ids.names, *ids.rows))
        shape = np.array([len(ids.context)]), np.array([len(names)])
        (width,), _ = room.fit(*shape, names, np.max(values, 0), hidden_share)
        kept = slice(start, start + int(width))
        rows = [row[kept] for row in ids.rows]
        return View(
            self.sheet.columns(range(kept.start, kept.stop)),
            SheetIds(ids.context[: room.context], ids.names[kept], ids.numeric[kept], rows),
            self.hidden[kept],
            start,
        )

    @property
    def stop(self) -> int:
        return self.start + len(self.hidden)

    def windows_on_hidden(self, room: Room) -> Iterator["View"]:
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


def batches_of(
    task: Task, views: Sequence[View], room: Room, options: EmbedOptions | GenerateOptions
) -> Iterator[tuple[list[int], TableBatch]]:
    """With the places in `views` of each batch's tables."""
    groups: dict[str, list[int]] = {}
    for place, view in enumerate(views):
        words = [*view.ids.context, *(i for cell in view.ids.rows[0] for i in cell)]
        if words.count(task.tokenizer.unk_id) > _MOST_UNKNOWN * len(words):
            message = f"over {_MOST_UNKNOWN:.0%} of a table's tokens are unknown to the vocabulary"
            warnings.warn(f"{message}, so the model cannot read it well", XLMWarning, stacklevel=1)
        groups.setdefault(task.input_language(words, options), []).append(place)
    for language, places in groups.items():
        for start in range(0, len(places), options.batch_size):
            some = places[start : start + options.batch_size]
            sides = stack([views[place].ids for place in some], room, task.tokenizer.pad_id)
            hidden = torch.zeros_like(sides[2], dtype=torch.bool)
            hidden[sides[2] != NO_COLUMN] = torch.tensor([h for n in some for h in views[n].hidden])
            yield some, lay_out_rows(task, sides, hidden, language)
