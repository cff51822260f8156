"""The cache of a source's sheets as ids, from which single cells are read."""

import json
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from xlm.data.blocks import Block
from xlm.data.sheets import Sheet
from xlm.data.spans import Ids, mapped
from xlm.text.tokenizer import Tokenizer

_SPLITS = ("train", "held")
_FILES = ("tokens", "lengths", "columns", "parts")
_TYPE = np.dtype("<i4")
_SAMPLES, _SAMPLE_ROWS, _SAMPLE_COLUMNS = 20, 3, 6


@dataclass(frozen=True)
class SheetIds:
    """What a model reads of one sheet."""

    context: list[int]
    names: list[list[int]]
    numeric: list[bool]
    rows: list[list[list[int]]]


def draw_rows(is_filled: NDArray[np.bool_], height: int, rng: np.random.Generator) -> Ids:
    """The row that each cell [height, columns] comes from. One row is made of any filled cells."""
    if height > 1:
        return rng.permutation(len(is_filled))[:height, None].repeat(is_filled.shape[1], 1)
    rows: Ids = (rng.random(is_filled.shape) + is_filled).argmax(0, keepdims=True)
    return rows


class CachedSheets:
    """Each part is its context, its names and then its cells, row by row."""

    def __init__(self, folder: Path, split: str) -> None:
        arrays = (np.asarray(mapped(folder / f"{split}.{name}", _TYPE)) for name in _FILES)
        self._tokens, self._lengths, columns, parts = arrays
        # For each column of each part: its name's length, its longest value's, and its type.
        self.name_lengths, self.value_lengths, self._numeric = columns.reshape(-1, 3).T
        parts = parts.reshape(-1, 5).astype(np.int64)
        self.context_lengths, self.widths, heights, sizes, self.is_first = parts.T
        self._columns, self._texts, self._starts = (
            np.cumsum([0, *counts.tolist()])
            for counts in (self.widths, 1 + (1 + heights) * self.widths, sizes)
        )
        samples = json.loads((folder / "samples.json").read_bytes())[split]
        self.samples = [Sheet(**sample) for sample in samples]

    def __len__(self) -> int:
        return len(self.widths)

    def draw(self, part: int, width: int, height: int, rng: np.random.Generator) -> SheetIds:
        """Its first columns, in rows at random."""
        lengths = self._lengths[self._texts[part] : self._texts[part + 1]]
        starts = self._starts[part] + np.cumsum(lengths) - lengths

        def ids(texts: Ids) -> list[list[int]]:
            return [self._tokens[starts[n] : starts[n] + lengths[n]].tolist() for n in texts]

        grid = np.arange(1, len(lengths)).reshape(-1, self.widths[part])[:, :width]
        names, cells = grid[0], grid[1:]
        rows = np.take_along_axis(cells, draw_rows(lengths[cells] > 0, height, rng), 0)
        numeric = self._numeric[self._columns[part] :][:width].astype(bool).tolist()
        return SheetIds(ids(np.zeros(1, int))[0], ids(names), numeric, list(map(ids, rows)))


def write_sheets(folder: Path, splits: Iterable[tuple[Block, Block]], tokenizer: Tokenizer) -> None:
    samples: dict[str, list[dict[str, object]]] = {split: [] for split in _SPLITS}
    last: dict[str, tuple[int, int]] = {}
    with ExitStack() as stack:
        names = [f"{split}.{name}" for split in _SPLITS for name in _FILES]
        files = {name: stack.enter_context((folder / name).open("wb")) for name in names}
        for split, block in (each for two in splits for each in zip(_SPLITS, two, strict=True)):
            for part, number in filter(None, block.sheets):
                is_first = last.get(split) != (block.file, number)
                last[split] = block.file, number
                for name, array in zip(_FILES, _arrays(part, is_first, tokenizer), strict=True):
                    files[f"{split}.{name}"].write(array.astype(_TYPE).tobytes())
                if is_first and len(samples[split]) < _SAMPLES:
                    small = part.columns(range(min(_SAMPLE_COLUMNS, len(part.header))))
                    samples[split].append(vars(small) | {"rows": small.rows[:_SAMPLE_ROWS]})
    (folder / "samples.json").write_bytes(json.dumps(samples).encode())


def _arrays(part: Sheet, is_first: bool, tokenizer: Tokenizer) -> list[Ids]:
    texts = [part.context, *part.names, *(cell for row in part.rows for cell in row)]
    ids, lengths = tokenizer.splitter.encode_lines(texts)
    grid = lengths[1:].reshape(-1, len(part.header))
    columns = np.stack([grid[0], grid[1:].max(0), part.numeric], 1)
    shape = [lengths[0], len(part.header), len(part.rows), len(ids), is_first]
    return [ids, lengths, columns, np.array(shape)]
