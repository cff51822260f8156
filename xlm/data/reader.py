"""The reader: a source's rows, in blocks. It follows each file's layout, and never guesses."""

import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from xlm.data.blocks import (
    LONGEST_PIECE,
    BadRows,
    Block,
    Findings,
    TextRow,
    blocks_of,
    pieces_of,
    shortened,
)
from xlm.data.files import aligned_lines, read_chunks, read_lines
from xlm.data.formats import ALIGNED, TABLE, Source
from xlm.data.layout import FileLayout
from xlm.data.tabular import MISSING, BadRow, read_cells
from xlm.data.tagged.text import sentences_in
from xlm.errors import DataError, listed

# Begins the note of a table whose rows span lines.
JOINED_LINES = "line breaks in cells"
# In characters. A passage of a paragraph ends at a blank line, and one of a page at any line.
_SHORTEST_PASSAGE = 200
_LONGEST_PASSAGE = 2000
# In a file with a verse a line, such as eBible's, it marks a verse that the line above includes.
_RANGE = "<range>"
_RANGE_LINE = re.compile(rf"^[^\S\n]*{_RANGE}[^\S\n]*$", re.MULTILINE)

# A line's number, and its sides or cells.
_Line = tuple[int, list[str]]


def read_source(source: Source, findings: Findings | None = None) -> Iterator[Block]:
    """Stream a source in blocks of bounded size, noting drops and guesses in `findings`."""
    findings = findings or Findings()
    has_text = False
    first_file = 0
    for part in source.parts:
        for file in range(first_file, first_file + len(part)):
            for note in source.file_layout(file).notes:
                findings.notes.append((file, note))
        for block in read_part(source, first_file, findings):
            if not has_text:
                findings.first_row = _first_row(source, block)
                has_text = bool(findings.first_row)
            yield source.format.edit(source, block, findings)
        first_file += len(part)
    if not has_text:
        raise DataError(f"{source.name} holds no text: it is empty, or all its lines are blank.")


def read_part(source: Source, file: int, findings: Findings) -> Iterator[Block]:
    """Stream the part that starts at path number `file`, before its format edits it."""
    if source.kind == source.format.layout:
        return source.format.read(source, file, findings)
    if source.kind == ALIGNED:
        return blocks_of(aligned_rows(source, file, findings), file)
    is_document = source.options.lines == "document"
    if source.kind == TABLE:
        return blocks_of(table_rows(source, file, findings, keep_line_breaks=is_document), file)
    chunks = read_chunks(source.paths[file], source.file_layout(file))
    if is_document:
        return blocks_of(_passages(chunks), file)
    return _sentences(chunks, file, findings)


def _first_row(source: Source, block: Block) -> str:
    """Describe the block's first row that is not blank."""
    for row, texts in enumerate(zip(*block.sides, strict=True)):
        if not any(map(str.strip, texts)):
            continue
        named_texts = list(zip(source.languages, texts, strict=True))
        if block.payload and type(block.payload[row]) is str:
            named_texts.append(("label", block.payload[row]))
        return listed((f"{name} {shortened(text)!r}" for name, text in named_texts), 4)
    return ""


# Plain text


def _sentences(chunks: Iterable[str], file: int, findings: Findings) -> Iterator[Block]:
    """Yield a row for each line that is not blank, or several for a long one."""
    first_line = 1
    starts = True  # whether the next text starts a sentence
    for chunk in chunks:
        if _RANGE in chunk:
            chunk = _RANGE_LINE.sub("", chunk)
        *lines, unfinished = chunk.split("\n")
        if starts and not unfinished and max(map(len, lines), default=0) <= LONGEST_PIECE:
            block = _short_sentences(lines, first_line, file, findings)
            if len(block):
                yield block
        else:
            rows = list(_cut_sentences([*lines, unfinished], first_line, starts, findings))
            yield from blocks_of(rows, file)
            if rows:
                _, _, _, has_ended = rows[-1]
                starts = has_ended
        first_line += len(lines)


def _short_sentences(lines: list[str], first_line: int, file: int, findings: Findings) -> Block:
    """The fast path, for whole lines that need no cutting. It has no Python loop over them."""
    texts = list(map(str.strip, lines))
    numbers = list(itertools.compress(itertools.count(first_line), texts))
    findings.drop("blank lines", len(lines) - len(numbers))
    all_true = [True] * len(numbers)
    return Block(file, numbers, [list(filter(None, texts))], starts=all_true, ends=all_true)


def _cut_sentences(
    lines: list[str], first_line: int, starts: bool, findings: Findings
) -> Iterator[TextRow]:
    """Yield rows, with long lines cut into pieces. The last line continues in the next chunk."""
    last_line = first_line + len(lines) - 1
    for number, line in enumerate(lines, start=first_line):
        ends = number < last_line
        if starts:
            line = line.lstrip()
        if ends:
            line = line.rstrip()
        *pieces, last_piece = pieces_of(line)
        for piece in pieces:
            yield number, (piece,), starts, False
            starts = False
        # Even an empty piece is a row if it ends a sentence, since that gets the <eos>.
        if last_piece or (ends and not starts):
            yield number, (last_piece,), starts, ends
            starts = ends
        elif ends:
            findings.drop("blank lines")


def _passages(chunks: Iterable[str]) -> Iterator[TextRow]:
    """Yield a document verbatim, in passages, so that held-out text is contiguous."""
    passage = ""
    first_line = 1
    next_line = 1
    for line in _lines_with_newlines(chunks):
        passage += line
        if line.endswith("\n"):
            next_line += 1
        enough = _SHORTEST_PASSAGE if line.isspace() else _LONGEST_PASSAGE
        if len(passage) >= enough:
            for piece in pieces_of(passage):
                yield first_line, (piece,), False, False
            passage = ""
            first_line = next_line
    # Only the end of the file gets an <eos>.
    if next_line > 1:
        yield first_line, (passage,), False, True


def _lines_with_newlines(chunks: Iterable[str]) -> Iterator[str]:
    """A line that spans chunks comes in parts, of which only the last has the newline."""
    for chunk in chunks:
        *lines, unfinished = chunk.split("\n")
        for line in lines:
            yield line + "\n"
        if unfinished:
            yield unfinished


# Rows of several sides


def aligned_rows(source: Source, first_file: int, findings: Findings) -> Iterator[TextRow]:
    """Yield the rows of the part of line-aligned files that starts at path `first_file`."""
    lines = _join_ranges(_aligned_lines(source, first_file), first_file, findings)
    return _filled_rows(lines, first_file, findings)


def _aligned_lines(source: Source, first_file: int) -> Iterator[_Line]:
    files = []
    for file in range(first_file, first_file + len(source.parts[0])):
        files.append((source.paths[file], source.file_layout(file)))
    if any(_is_tagged(layout) for _, layout in files):
        readers = [_texts(path, layout) for path, layout in files]
    else:
        readers = aligned_lines(files, may_ask=not source.is_resumed)
    for number, lines in enumerate(itertools.zip_longest(*readers), start=1):
        sides = [(line or "").strip() for line in lines]
        # Further blank lines at the end of one file do no harm.
        if None in lines and any(sides):
            raise _unequal_lengths(files)
        yield number, sides


def _is_tagged(layout: FileLayout) -> bool:
    """Of aligned files, only one of tagged words has columns."""
    return bool(layout.columns or layout.fields)


def _texts(path: Path, layout: FileLayout) -> Iterator[str]:
    return sentences_in(path, layout) if _is_tagged(layout) else read_lines(path, layout)


def _unequal_lengths(files: list[tuple[Path, FileLayout]]) -> DataError:
    lengths = []
    for path, layout in files:
        lines = sum(1 for _ in _texts(path, layout))
        unit = " tagged sentences" if _is_tagged(layout) else ""
        lengths.append(f"{path} has {lines:,}{unit}")
    return DataError(
        f"aligned files must have the same number of lines, but {' and '.join(lengths)}. "
        "A line is missing or split on one side; `xlm check` looks for the place."
    )


def table_rows(
    source: Source, file: int, findings: Findings, keep_line_breaks: bool = False
) -> Iterator[TextRow]:
    """Yield the rows of a table, with the cells that its layout picks."""
    lines = _table_lines(source, file, findings, keep_line_breaks)
    layout = source.file_layout(file)
    has_label = len(layout.columns or layout.fields) > len(source.languages)
    if has_label:  # which cannot be joined, as text can
        lines = (line for line in lines if _RANGE not in line[1])
    else:
        lines = _join_ranges(lines, file, findings)
    return _filled_rows(lines, file, findings)


def _table_lines(
    source: Source, file: int, findings: Findings, keep_line_breaks: bool
) -> Iterator[_Line]:
    path = source.paths[file]
    advice = "Repair them, or save the table again as TSV or JSON Lines."
    bad_rows = BadRows(path, file, findings, advice)
    has_noted_breaks = False
    for number, cells in read_cells(path, source.file_layout(file)):
        if isinstance(cells, BadRow):
            bad_rows.drop(number, cells.reason, cells.text)
            # As a blank row, it keeps a range below it from joining the row above it.
            yield number, [""] * len(source.languages)
            continue
        bad_rows.good += 1
        if not keep_line_breaks:
            if not has_noted_breaks and any("\n" in cell.strip() for cell in cells):
                findings.notes.append((file, f"{JOINED_LINES}, as on line {number}, become spaces"))
                has_noted_breaks = True
            cells = [_one_line(cell) for cell in cells]
        yield number, cells
    bad_rows.check()


def _one_line(cell: str) -> str:
    if "\n" not in cell:
        return cell.strip()
    lines = [line.strip() for line in cell.split("\n")]
    return " ".join(filter(None, lines))


def _join_ranges(lines: Iterable[_Line], file: int, findings: Findings) -> Iterator[_Line]:
    """Join a line in which any side is `<range>` to the line above it, on all sides."""
    first_number = 0
    verses: list[list[str]] = []  # the lines of the range so far
    for number, sides in lines:
        if _RANGE in sides:
            findings.drop_row(
                f"{_RANGE}: joined to the line above", file, number, " | ".join(sides)
            )
            if verses:
                verses.append(sides)
            continue
        if verses:
            yield first_number, _joined_verses(verses)
        first_number = number
        verses = [sides]
    if verses:
        yield first_number, _joined_verses(verses)


def _joined_verses(verses: list[list[str]]) -> list[str]:
    if len(verses) == 1:
        return verses[0]
    sides = []
    for texts in zip(*verses, strict=True):
        # A side that lacks one of the verses is no translation of the whole range.
        is_whole = all(texts) and MISSING.isdisjoint(texts)
        sides.append(" ".join(text for text in texts if text != _RANGE) if is_whole else "")
    return sides


def _filled_rows(lines: Iterable[_Line], file: int, findings: Findings) -> Iterator[TextRow]:
    for number, sides in lines:
        if not MISSING.isdisjoint(sides):
            sides = _without_missing(sides, file, number, findings)
        if any(map(str.strip, sides)):
            yield number, sides, True, True


def _without_missing(sides: list[str], file: int, line: int, findings: Findings) -> list[str]:
    """Blank the sides that are marked as missing, or drop them all if no pair is left."""
    kept = ["" if side in MISSING else side for side in sides]
    if len(kept) - kept.count("") < 2:
        findings.drop_row("with a missing value", file, line, " | ".join(sides))
        return []
    findings.drop("missing values such as NULL", kept.count("") - sides.count(""))
    return kept
