"""The one reader: a source's rows, streamed in blocks."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from xlm.config.templates import Template
from xlm.data.blocks import BLOCK_CHARACTERS, LONGEST_PIECE, Block, pieces_of, refuse_bad_rows
from xlm.data.encoding import detect_form
from xlm.data.findings import Findings
from xlm.data.lines import read_chunks, read_lines
from xlm.data.record_blocks import record_blocks
from xlm.data.record_files import RecordRow, read_records
from xlm.data.sheet_blocks import sheet_blocks
from xlm.data.sources import Source
from xlm.data.tables import Wanted, open_table
from xlm.errors import DataError

_SHORTEST_PASSAGE, _LONGEST_PASSAGE = 200, 2000

# The line number, the sides, and whether the row starts and ends a sentence.
_Row = tuple[int, Sequence[str], bool, bool]


def read_source(source: Source, findings: Findings | None = None) -> Iterator[Block]:
    """Blocks of bounded size. What is dropped or assumed on the way goes into `findings`."""
    findings = findings or Findings()
    encoding, file, has_text = source.options.encoding, 0, False
    for part in source.parts:
        for index, path in enumerate(part, start=file):
            if note := detect_form(path, encoding).note:
                findings.notes.append((index, note))
        if source.template:
            records = _record_rows(source, source.template, part, file, findings)
            blocks = record_blocks(source, records, file, findings)
        elif source.layout == "aligned":
            blocks = _in_blocks(_aligned_rows(part, encoding), file)
        elif source.layout == "table":
            blocks = _in_blocks(_table_rows(source, file, findings), file)
        elif source.layout == "labelled":
            blocks = _labelled(source, file, findings)
        elif source.layout == "sheets":
            blocks = sheet_blocks(source, file, findings)
        elif source.options.lines == "document":
            blocks = _in_blocks(_passages(part[0], encoding), file)
        else:
            blocks = _sentences(part[0], encoding, file, findings)
        for block in blocks:
            has_text = has_text or any(text.strip() for side in block.sides for text in side)
            yield block
        file += len(part)
    if not has_text:
        raise DataError(f"{source.name} holds no text: it is empty, or all its lines are blank.")


def _in_blocks(rows: Iterable[_Row], file: int) -> Iterator[Block]:
    def block() -> Block:
        lines, sides, starts, ends = zip(*waiting, strict=True)
        return Block(file, lines, list(zip(*sides, strict=True)), starts, ends)

    waiting: list[_Row] = []
    size = 0
    failure = None
    try:
        for row in rows:
            waiting.append(row)
            size += 1 + sum(map(len, row[1]))
            if size >= BLOCK_CHARACTERS:
                yield block()
                waiting, size = [], 0
    except DataError as error:
        failure = error  # `xlm check` learns most from the rows just before it
    if waiting:
        yield block()
    if failure:
        raise failure


def _sentences(path: Path, encoding: str | None, file: int, findings: Findings) -> Iterator[Block]:
    number, starts = 1, True
    for chunk in read_chunks(path, encoding):
        *lines, unfinished = chunk.split("\n")
        if starts and not unfinished and max(map(len, lines), default=0) <= LONGEST_PIECE:
            # The usual case, without a step in Python for each line.
            texts = list(map(str.strip, lines))
            numbers = list(itertools.compress(itertools.count(number), texts))
            findings.drop("blank lines", len(lines) - len(numbers))
            if whole := [True] * len(numbers):
                yield Block(file, numbers, [list(filter(None, texts))], whole, whole)
        elif rows := list(_cut_sentences([*lines, unfinished], number, starts, findings)):
            yield from _in_blocks(rows, file)
            starts = rows[-1][3]
        number += len(lines)


def _cut_sentences(
    lines: list[str], first: int, starts: bool, findings: Findings
) -> Iterator[_Row]:
    """Long lines in pieces. The last line goes on in the next chunk."""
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


def _passages(path: Path, encoding: str | None) -> Iterator[_Row]:
    """A document verbatim, cut at blank lines, so that what is held out hangs together."""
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


def _aligned_rows(paths: Sequence[Path], encoding: str | None) -> Iterator[_Row]:
    readers = [read_lines(path, encoding) for path in paths]
    for number, lines in enumerate(itertools.zip_longest(*readers), start=1):
        sides = [(line or "").strip() for line in lines]
        if None in lines and any(sides):  # further blank lines at the end do no harm
            counts = [f"{p} has {sum(1 for _ in read_lines(p, encoding)):,}" for p in paths]
            raise DataError(
                f"aligned files must have the same number of lines, but {' and '.join(counts)}. "
                "A line is missing or split on one side; `xlm check` looks for the place."
            )
        if any(sides):
            yield number, sides, True, True


def _one_line(cell: str) -> str:
    return " ".join(filter(None, map(str.strip, cell.split("\n"))))


def _labelled(source: Source, file: int, findings: Findings) -> Iterator[Block]:
    def whole_rows() -> Iterator[_Row]:
        for row in _table_rows(source, file, findings):
            if all(row[1]) and row[1][-1] != "-":  # SNLI's mark for no label
                yield row
            else:
                findings.drop_row("with a blank text or label", file, row[0], " | ".join(row[1]))

    for block in _in_blocks(whole_rows(), file):
        yield dataclasses.replace(block, sides=block.sides[:-1], labels=block.sides[-1])


def _table_rows(source: Source, file: int, findings: Findings) -> Iterator[_Row]:
    path, options = source.paths[file], source.options
    wanted = Wanted(source.languages, options.column_names, source.layout == "labelled")
    table = open_table(path, options.encoding, wanted)
    findings.notes += [(file, note) for note in table.notes]
    good = bad = 0
    first_bad, joined = "", False
    for number, cells in table.rows():
        if isinstance(cells, tuple):
            reason, text = cells
            findings.drop_row(reason, file, number, text)
            first_bad = first_bad or f"line {number} ({reason}): {text[:80]!r}"
            bad += 1
            if bad > max(1000, good):
                break
        else:
            good += 1
            if options.lines != "document" or wanted.labelled:
                if not joined and (joined := any("\n" in cell.strip() for cell in cells)):
                    findings.notes.append(
                        (file, f"line breaks in cells, as on line {number}, become spaces")
                    )
                cells = [_one_line(cell) for cell in cells]
            if any(map(str.strip, cells)):
                yield number, cells, True, True
    way_out = "Repair them, or save the table again as TSV or JSON Lines."
    refuse_bad_rows(path, good, bad, first_bad, way_out)


def _record_rows(
    source: Source, template: Template, part: Sequence[Path], file: int, findings: Findings
) -> Iterator[RecordRow]:
    encoding, pairs = source.options.encoding, source.pairs
    if pairs is None:
        yield from read_records(part[0], encoding, template, source.options.column_names)
        return
    names = [field.name[0] for field in (*template.required, *template.targets)]
    rows = _aligned_rows(part, encoding) if len(part) > 1 else _table_rows(pairs, file, findings)
    for number, sides, _, _ in rows:
        yield number, " | ".join(sides), dict(zip(names, sides, strict=True))
