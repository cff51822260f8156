"""The reader: a source's rows, streamed in blocks, and a record of what it dropped or assumed."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from xlm.data.files import encoding_note, find_cut, read_chunks, read_lines
from xlm.data.formats import MISSING
from xlm.data.sources import Source
from xlm.errors import DataError, listed

if TYPE_CHECKING:
    from xlm.data.columns import ColumnChoice

LONGEST_PIECE = 4000  # characters; a longer line of plain text comes as several rows
BLOCK_CHARACTERS = 1 << 18
JOINED_LINES = "line breaks in cells"  # begins the note of a table whose rows span lines
_MAX_BAD_ROWS, _MAX_BAD_SHARE = 10, 0.01
_EXAMPLES, _MOST_NOTES = 3, 10
_SHORTEST_PASSAGE, _LONGEST_PASSAGE = 200, 2000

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
        def chosen(column: Sequence[Any]) -> Sequence[Any]:
            return column and [column[row] for row in rows]

        rest = map(chosen, (self.starts, self.ends, self.payload, self.keys))
        return Block(self.file, chosen(self.lines), list(map(chosen, self.sides)), *rest)


def pieces_of(text: str) -> Iterator[str]:
    start = 0
    while len(text) - start > LONGEST_PIECE:
        cut = find_cut(text, start + LONGEST_PIECE, start)
        yield text[start:cut]
        start = cut
    yield text[start:]


@dataclass
class Findings:
    """Dropped rows and warnings from reading a source. Files go by index, as paths may change."""

    dropped: dict[str, int] = field(default_factory=dict)  # reason: rows
    examples: dict[str, list[tuple[int, int, str]]] = field(default_factory=dict)
    notes: list[tuple[int, str]] = field(default_factory=list)
    first_row: str = ""  # as it was read, so that a wrong column or language shows

    def drop(self, reason: str, rows: int = 1) -> None:
        if rows:
            self.dropped[reason] = self.dropped.get(reason, 0) + rows

    def drop_row(self, reason: str, file: int, line: int, text: str) -> None:
        self.drop(reason)
        shown = self.examples.setdefault(reason, [])
        if len(shown) < _EXAMPLES:
            shown.append((file, line, _shortened(text)))

    def describe(self, name: str, paths: Sequence[Path]) -> list[str]:
        files_of: dict[str, list[int]] = {}
        for file, note in self.notes:
            files_of.setdefault(note, []).append(file)
        lines = [
            f"{listed((str(paths[f]) for f in files), 1)}: {n}" for n, files in files_of.items()
        ]
        if len(lines) > _MOST_NOTES:
            lines[_MOST_NOTES:] = [f"{name}: {len(lines) - _MOST_NOTES:,} more notes like these"]
        lines += [f"{name}: first row: {self.first_row}"] * bool(self.first_row)
        for reason, rows in self.dropped.items():
            lines.append(f"{name}: dropped {rows:,} ({reason})")
            for file, line, text in self.examples.get(reason, []):
                lines.append(f"  {paths[file]}, line {line}: {text!r}")
        return lines


def _shortened(text: str) -> str:
    return text if len(text) <= 80 else text[:79] + "…"


class BadRows:
    """Counts a file's malformed rows. A few are dropped; more raise, as the file is misread."""

    def __init__(self, path: Path, file: int, findings: Findings, advice: str) -> None:
        self._path, self._file, self._findings, self._advice = path, file, findings, advice
        self.good, self._bad, self._first = 0, 0, ""

    def drop(self, line: int, reason: str, text: str) -> None:
        self._findings.drop_row(reason, self._file, line, text)
        self._first = self._first or f"line {line} ({reason}): {text[:80]!r}"
        self._bad += 1
        if self._bad > max(1000, self.good):  # no need to read on
            self.check()

    def check(self) -> None:
        if self._bad > min(self.good / 2, max(_MAX_BAD_ROWS, _MAX_BAD_SHARE * self.good)):
            raise DataError(
                f"{self._path}: {self._bad:,} of the {self.good + self._bad:,} rows read are bad, "
                f"the first on {self._first}. {self._advice}"
            )


def read_source(source: Source, findings: Findings | None = None) -> Iterator[Block]:
    """Stream a source in blocks of bounded size, noting drops and guesses in `findings`."""
    findings = findings or Findings()
    encoding, file, has_text = source.options.encoding, 0, False
    for part in source.parts:
        for index, path in enumerate(part, start=file):
            if note := encoding_note(path, encoding):
                findings.notes.append((index, note))
        if source.layout == source.format.layout:
            blocks = source.format.read(source, file, findings)
        elif source.layout == "aligned":
            blocks = blocks_of(aligned_rows(part, encoding, file, findings), file)
        elif source.layout == "table":
            blocks = blocks_of(table_rows(source, file, findings), file)
        elif source.options.lines == "document":
            blocks = blocks_of(_passages(part[0], encoding), file)
        else:
            blocks = _sentences(part[0], encoding, file, findings)
        for block in blocks:
            if not has_text:
                findings.first_row = _first_row(source, block)
                has_text = bool(findings.first_row)
            yield source.format.edit(source, block, findings)
        file += len(part)
    if not has_text:
        raise DataError(f"{source.name} holds no text: it is empty, or all its lines are blank.")


def _first_row(source: Source, block: Block) -> str:
    for row, texts in enumerate(zip(*block.sides, strict=True)):
        if any(map(str.strip, texts)):
            sides = list(zip(source.languages, texts, strict=True))
            sides += [("label", each) for each in block.payload[row : row + 1] if type(each) is str]
            return listed((f"{name} {_shortened(text)!r}" for name, text in sides), 4)
    return ""


def blocks_of(rows: Iterable[TextRow], file: int) -> Iterator[Block]:
    def block() -> Block:
        lines, sides, starts, ends = zip(*pending, strict=True)
        return Block(file, lines, list(zip(*sides, strict=True)), starts, ends)

    pending: list[TextRow] = []
    size = 0
    failure = None
    try:
        for row in rows:
            pending.append(row)
            size += 1 + sum(map(len, row[1]))
            if size >= BLOCK_CHARACTERS:
                yield block()
                pending, size = [], 0
    except DataError as error:
        failure = error  # `xlm check` learns most from the rows just before it
    if pending:
        yield block()
    if failure:
        raise failure


def _sentences(path: Path, encoding: str | None, file: int, findings: Findings) -> Iterator[Block]:
    number, starts = 1, True
    for chunk in read_chunks(path, encoding):
        *lines, unfinished = chunk.split("\n")
        if starts and not unfinished and max(map(len, lines), default=0) <= LONGEST_PIECE:
            # The fast path: no Python loop over the lines.
            texts = list(map(str.strip, lines))
            numbers = list(itertools.compress(itertools.count(number), texts))
            findings.drop("blank lines", len(lines) - len(numbers))
            if whole := [True] * len(numbers):
                yield Block(file, numbers, [list(filter(None, texts))], whole, whole)
        elif rows := list(_cut_sentences([*lines, unfinished], number, starts, findings)):
            yield from blocks_of(rows, file)
            starts = rows[-1][3]
        number += len(lines)


def _cut_sentences(
    lines: list[str], first: int, starts: bool, findings: Findings
) -> Iterator[TextRow]:
    """Yield rows, with long lines cut into pieces. The last line continues in the next chunk."""
    for number, line in enumerate(lines, start=first):
        ends = number < first + len(lines) - 1
        text = line.lstrip() if starts else line
        *leading, text = pieces_of(text.rstrip() if ends else text)
        for piece in leading:
            yield number, (piece,), starts, False
            starts = False
        if text or (ends and not starts):
            yield number, (text,), starts, ends
            starts = ends
        elif ends:
            findings.drop("blank lines")


def _passages(path: Path, encoding: str | None) -> Iterator[TextRow]:
    """Yield a document verbatim, in passages, so that held-out text is contiguous."""
    first = number = 1
    passage = ""
    for chunk in read_chunks(path, encoding):
        *lines, unfinished = chunk.split("\n")
        for line in itertools.chain((line + "\n" for line in lines), filter(None, [unfinished])):
            passage += line
            number += line.endswith("\n")
            if len(passage) >= (_SHORTEST_PASSAGE if line.isspace() else _LONGEST_PASSAGE):
                yield from ((first, (piece,), False, False) for piece in pieces_of(passage))
                first, passage = number, ""
    if number > 1:
        yield first, (passage,), False, True


def _without_missing(sides: list[str], file: int, line: int, findings: Findings) -> list[str]:
    """Blank the sides that are marked as missing, or all of them if no pair is left."""
    kept = ["" if side in MISSING else side for side in sides]
    if sum(map(bool, kept)) > 1:
        findings.drop("missing values such as NULL", sum(map(str.__ne__, kept, sides)))
        return kept
    findings.drop_row("with a missing value", file, line, " | ".join(sides))
    return []


def aligned_rows(
    paths: Sequence[Path], encoding: str | None, file: int, findings: Findings
) -> Iterator[TextRow]:
    readers = [read_lines(path, encoding) for path in paths]
    for number, lines in enumerate(itertools.zip_longest(*readers), start=1):
        sides = [(line or "").strip() for line in lines]
        if None in lines and any(sides):  # further blank lines at the end do no harm
            counts = [f"{p} has {sum(1 for _ in read_lines(p, encoding)):,}" for p in paths]
            raise DataError(
                f"aligned files must have the same number of lines, but {' and '.join(counts)}. "
                "A line is missing or split on one side; `xlm check` looks for the place."
            )
        if not MISSING.isdisjoint(sides):
            sides = _without_missing(sides, file, number, findings)
        if any(sides):
            yield number, sides, True, True


def _one_line(cell: str) -> str:
    return " ".join(filter(None, map(str.strip, cell.split("\n"))))


def table_rows(
    source: Source, file: int, findings: Findings, choice: "ColumnChoice | None" = None
) -> Iterator[TextRow]:
    from xlm.data.columns import ColumnChoice  # a run on plain text never loads these
    from xlm.data.tabular import open_table

    path, options = source.paths[file], source.options
    choice = choice or ColumnChoice(source.languages, options.column_names, bool(options.settled))
    table = open_table(path, options.encoding, choice)
    findings.notes += [(file, note) for note in table.notes]
    rows = BadRows(
        path, file, findings, "Repair them, or save the table again as TSV or JSON Lines."
    )
    joined = False
    for number, cells in table.rows():
        if isinstance(cells, tuple):
            rows.drop(number, *cells)
            continue
        rows.good += 1
        if options.lines != "document" or source.format.has_fields:
            if not joined and (joined := any("\n" in cell.strip() for cell in cells)):
                note = f"{JOINED_LINES}, as on line {number}, become spaces"
                findings.notes.append((file, note))
            cells = [_one_line(cell) for cell in cells]
        if not MISSING.isdisjoint(cells):
            cells = _without_missing(cells, file, number, findings)
        if any(map(str.strip, cells)):
            yield number, cells, True, True
    rows.check()
