"""What reading gives: blocks of rows, and a record of what was dropped or assumed."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from xlm.data.files import find_cut
from xlm.errors import DataError, listed

# In characters. A longer line of plain text comes as several rows, so that it needs no limit.
LONGEST_PIECE = 4000
# Enough text for the tokenizer to work in bulk, and little memory beside a model.
BLOCK_CHARACTERS = 1 << 18

# A file may have this many bad rows, or this share if that is more. Beyond, it is being misread.
_TOLERATED_BAD_ROWS = 10
_TOLERATED_BAD_SHARE = 0.01
# If this many are bad, and they are the majority, there is no need to read on.
_HOPELESS_BAD_ROWS = 1000
# These keep a run's header on one screen.
_MOST_EXAMPLES = 3
_MOST_NOTES = 10
_SHOWN_CHARACTERS = 80

# The line number, the sides, and whether the row starts and ends a sentence.
TextRow = tuple[int, Sequence[str], bool, bool]


@dataclass(frozen=True)
class Block:
    """Consecutive rows of raw text. A row whose `starts` is false continues the previous one."""

    file: int  # index into the source's paths
    lines: Sequence[int]
    sides: Sequence[Sequence[str]]  # [side][row]; "" is a blank side
    starts: Sequence[bool]
    ends: Sequence[bool]
    payload: Sequence[Any] = ()  # per row: the format's extra data, such as a label
    keys: Sequence[str] = ()  # if set, the validation split hashes these instead of the text

    def __len__(self) -> int:
        return len(self.lines)

    def select(self, rows: Sequence[int]) -> "Block":
        def selected(column: Sequence[Any]) -> Sequence[Any]:
            if not column:
                return column
            return [column[row] for row in rows]

        return Block(
            file=self.file,
            lines=selected(self.lines),
            sides=[selected(side) for side in self.sides],
            starts=selected(self.starts),
            ends=selected(self.ends),
            payload=selected(self.payload),
            keys=selected(self.keys),
        )


def blocks_of(rows: Iterable[TextRow], file: int) -> Iterator[Block]:
    """Gather rows into blocks of about `BLOCK_CHARACTERS`."""
    pending: list[TextRow] = []
    characters = 0
    try:
        for row in rows:
            pending.append(row)
            characters += 1 + sum(map(len, row[1]))
            if characters >= BLOCK_CHARACTERS:
                yield _as_block(pending, file)
                pending = []
                characters = 0
    except DataError:
        # `xlm check` learns most from the rows just before an error.
        if pending:
            yield _as_block(pending, file)
        raise
    if pending:
        yield _as_block(pending, file)


def _as_block(rows: list[TextRow], file: int) -> Block:
    lines, sides_by_row, starts, ends = zip(*rows, strict=True)
    return Block(file, lines, list(zip(*sides_by_row, strict=True)), starts, ends)


def pieces_of(text: str) -> Iterator[str]:
    """Cut a text into pieces of at most `LONGEST_PIECE` characters, between words if possible."""
    start = 0
    while len(text) - start > LONGEST_PIECE:
        cut = find_cut(text, start + LONGEST_PIECE, start)
        yield text[start:cut]
        start = cut
    yield text[start:]


def shortened(text: str) -> str:
    if len(text) <= _SHOWN_CHARACTERS:
        return text
    return text[: _SHOWN_CHARACTERS - 1] + "…"


@dataclass
class Findings:
    """Dropped rows and warnings from reading a source. Files go by index, as paths may change."""

    dropped: dict[str, int] = field(default_factory=dict)  # the number of rows, by reason
    # By reason: the file, line and text of the first few rows.
    examples: dict[str, list[tuple[int, int, str]]] = field(default_factory=dict)
    notes: list[tuple[int, str]] = field(default_factory=list)  # each with its file
    first_row: str = ""  # as it was read, so that a wrong column or language shows

    def drop(self, reason: str, rows: int = 1) -> None:
        if rows:
            self.dropped[reason] = self.dropped.get(reason, 0) + rows

    def drop_row(self, reason: str, file: int, line: int, text: str) -> None:
        self.drop(reason)
        examples = self.examples.setdefault(reason, [])
        if len(examples) < _MOST_EXAMPLES:
            examples.append((file, line, shortened(text)))

    def describe(self, name: str, paths: Sequence[Path]) -> list[str]:
        """Return the lines to show for the source called `name`."""
        files_by_note: dict[str, list[str]] = {}
        for file, note in self.notes:
            files_by_note.setdefault(note, []).append(str(paths[file]))
        lines = [f"{listed(files, 1)}: {note}" for note, files in files_by_note.items()]
        if len(lines) > _MOST_NOTES:
            lines[_MOST_NOTES:] = [f"{name}: {len(lines) - _MOST_NOTES:,} more notes like these"]
        if self.first_row:
            lines.append(f"{name}: first row: {self.first_row}")
        for reason, rows in self.dropped.items():
            lines.append(f"{name}: dropped {rows:,} ({reason})")
            for file, line, text in self.examples.get(reason, []):
                lines.append(f"  {paths[file]}, line {line}: {text!r}")
        return lines


class BadRows:
    """Counts a file's malformed rows. A few are dropped; more raise, as the file is misread."""

    def __init__(self, path: Path, file: int, findings: Findings, advice: str) -> None:
        self._path = path
        self._file = file
        self._findings = findings
        self._advice = advice
        self.good = 0  # the caller counts these
        self._bad = 0
        self._first_bad = ""

    def drop(self, line: int, reason: str, text: str) -> None:
        self._findings.drop_row(reason, self._file, line, text)
        if not self._first_bad:
            self._first_bad = f"line {line} ({reason}): {text[:_SHOWN_CHARACTERS]!r}"
        self._bad += 1
        if self._bad > max(_HOPELESS_BAD_ROWS, self.good):
            self.check()

    def check(self) -> None:
        tolerated = max(_TOLERATED_BAD_ROWS, _TOLERATED_BAD_SHARE * self.good)
        # In a very small file, even a few may be a large part.
        if self._bad > tolerated or self._bad > self.good / 2:
            raise DataError(
                f"{self._path}: {self._bad:,} of the {self.good + self._bad:,} rows read are bad, "
                f"the first on {self._first_bad}. {self._advice}"
            )
