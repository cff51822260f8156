"""Sheets in batches: how much of each fits, and which of its rows a pass draws."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xlm.data.iterators import BucketIterator
from xlm.data.sheet_cache import CachedSheets, SheetIds
from xlm.data.spans import Ids, Spans

AROUND_CELL = 4  # two bars, the type, and the separator after it
NO_COLUMN = -1


@dataclass(frozen=True)
class Room:
    """In tokens."""

    row: int  # for the context and the columns together
    context: int
    cell: int  # for a name, and for a value
    hidden_name: int

    def fit(
        self, contexts: Ids, widths: Ids, names: Ids, values: Ids, hidden_share: float = 0
    ) -> tuple[Ids, Ids]:
        """How many of each sheet's first columns fit, and the most tokens that a row then has.

        `names` and `values` are the longest of each column, with the sheets end to end.
        """
        sheets, firsts = np.repeat(np.arange(len(widths)), widths), np.cumsum(widths) - widths
        costs = np.minimum(names, self.cell) + np.minimum(values, self.cell) + AROUND_CELL
        totals = np.cumsum(costs)
        totals += (np.minimum(contexts, self.context) - (totals - costs)[firsts])[sheets]
        so_far = np.arange(1, len(costs) + 1) - firsts[sheets]
        totals += np.ceil(hidden_share * so_far).astype(int) * self.hidden_name
        fitting = np.bincount(sheets[totals <= self.row], minlength=len(widths))
        return fitting, totals[firsts + fitting - 1]


def stack(sheets: Sequence[SheetIds], room: Room, pad_id: int) -> tuple[Tensor, ...]:
    """Padded and cut to length: the contexts [sheets, time], the names [sheets, columns, time],
    the types [sheets, columns], the values [sheets, rows, columns, time] and the heights [sheets].

    Names have one step more, which shows whether they were cut.
    """
    width, height = max(len(s.names) for s in sheets), max(len(s.rows) for s in sheets)
    time = max(1, min(room.context, max(len(sheet.context) for sheet in sheets)))
    contexts = np.full((len(sheets), time), pad_id)
    cells = np.full((len(sheets), 1 + height, width, room.cell + 1), pad_id)
    types = np.full((len(sheets), width), NO_COLUMN)
    for index, sheet in enumerate(sheets):
        contexts[index, : len(sheet.context)] = sheet.context[:time]
        types[index, : len(sheet.numeric)] = sheet.numeric
        for row, texts in enumerate([sheet.names, *sheet.rows]):
            for column, ids in enumerate(texts):
                cells[index, row, column, : len(ids)] = ids[: room.cell + 1]
    heights = np.array([len(sheet.rows) for sheet in sheets])
    sides = contexts, cells[:, 0], types, cells[:, 1:, :, :-1], heights
    return tuple(map(torch.from_numpy, sides))


class SheetBatches(BucketIterator):
    """Batches as `stack` gives them. Each pass draws other rows, unless it is not shuffled."""

    def __init__(
        self,
        sheets: CachedSheets,
        room: Room,
        height: int,
        hidden_share: float,
        controls: int,
        **batching: Any,
    ) -> None:
        lengths = sheets.context_lengths, sheets.widths, sheets.name_lengths, sheets.value_lengths
        self.widths, tokens = room.fit(*lengths, hidden_share)
        numbers = Spans.tiling([np.arange(len(sheets))], np.ones(len(sheets), int))
        super().__init__(numbers, extra_tokens=height * (tokens + controls) - 1, **batching)
        self._sheets, self._room, self._height = sheets, room, height

    def _plan(self, rng: np.random.Generator) -> None:
        super()._plan(rng)
        self._pass_seed = int(rng.integers(1 << 62)) if self._shuffle else 0

    def _read(self, step: int) -> tuple[Tensor, ...]:
        rng, (parts,) = np.random.default_rng([self._pass_seed, step]), super()._read(step)
        drawn = [
            self._sheets.draw(part, self.widths[part], self._height, rng)
            for part in parts[:, 0].tolist()
        ]
        return stack(drawn, self._room, self._pad_id)
