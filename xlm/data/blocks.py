"""What the reader gives for every kind of file, and what its parts have in common."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from xlm.data.lines import find_cut
from xlm.data.records import Case, Reference
from xlm.data.sheets import Sheet
from xlm.errors import DataError

LONGEST_PIECE = 4000  # characters; a longer line of plain text comes as several rows
BLOCK_CHARACTERS = 1 << 18
_FEW_BAD_ROWS, _FEW_BAD_SHARE = 10, 0.01


@dataclass(frozen=True)
class Block:
    """Consecutive rows. A row that does not start a sentence continues the row before it."""

    file: int  # index into the source's paths
    lines: Sequence[int]
    sides: Sequence[Sequence[str]]  # [side][row]; "" is a blank side
    starts: Sequence[bool]
    ends: Sequence[bool]
    labels: Sequence[str] = ()
    examples: Sequence[tuple[Case, Reference]] = ()
    keys: Sequence[str] = ()  # alike for the examples of one record, which are held out together
    # At the row where its text starts: a part of a sheet, and that sheet's number in its file.
    sheets: Sequence[tuple[Sheet, int] | None] = ()

    def __len__(self) -> int:
        return len(self.lines)

    def select(self, rows: Sequence[int]) -> "Block":
        return Block(
            self.file,
            [self.lines[row] for row in rows],
            [[side[row] for row in rows] for side in self.sides],
            [self.starts[row] for row in rows],
            [self.ends[row] for row in rows],
            self.labels and [self.labels[row] for row in rows],
            self.examples and [self.examples[row] for row in rows],
            self.keys and [self.keys[row] for row in rows],
            self.sheets and [self.sheets[row] for row in rows],
        )


def pieces_of(text: str) -> Iterator[str]:
    start = 0
    while len(text) - start > LONGEST_PIECE:
        cut = find_cut(text, start + LONGEST_PIECE, start)
        yield text[start:cut]
        start = cut
    yield text[start:]


def refuse_bad_rows(path: Path, good: int, bad: int, first_bad: str, way_out: str) -> None:
    if bad > min(good / 2, max(_FEW_BAD_ROWS, _FEW_BAD_SHARE * good)):
        raise DataError(
            f"{path}: {bad:,} of the {good + bad:,} rows read are bad, the first on {first_bad}. "
            + way_out
        )
