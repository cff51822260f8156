"""The one reader: a source's rows, streamed in blocks."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from xlm.config.templates import Template
from xlm.data.encoding import detect_form
from xlm.data.findings import Findings
from xlm.data.lines import find_cut, read_chunks, read_lines
from xlm.data.record_files import RecordRow, read_records
from xlm.data.records import Case, RecordError, Reference, cases_of
from xlm.data.sources import Source
from xlm.data.tables import Wanted, open_table
from xlm.errors import DataError

LONGEST_PIECE = 4000  # characters; a longer line of plain text comes as several rows
_BLOCK_CHARACTERS, _BLOCK_EXAMPLES = 1 << 18, 2048
_SHORTEST_PASSAGE, _LONGEST_PASSAGE = 200, 2000
_FEW_BAD_ROWS, _FEW_BAD_SHARE = 10, 0.01

# The line number, the sides, and whether the row starts and ends a sentence.
_Row = tuple[int, Sequence[str], bool, bool]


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
        )


def read_source(source: Source, findings: Findings | None = None) -> Iterator[Block]:
    """Blocks of bounded size. What is dropped or assumed on the way goes into `findings`."""
    findings = findings or Findings()
    encoding, file, has_text = source.options.encoding, 0, False
    for part in source.parts:
        for index, path in enumerate(part, start=file):
            if note := detect_form(path, encoding).note:
                findings.notes.append((index, note))
        if source.template:
            blocks = _records(source, source.template, part, file, findings)
        elif source.layout == "aligned":
            blocks = _in_blocks(_aligned_rows(part, encoding), file)
        elif source.layout == "table":
            blocks = _in_blocks(_table_rows(source, file, findings), file)
        elif source.layout == "labelled":
            blocks = _labelled(source, file, findings)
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
            if size >= _BLOCK_CHARACTERS:
                yield block()
                waiting, size = [], 0
    except DataError as error:
        failure = error  # `xlm check` learns most from the rows just before it
    if waiting:
        yield block()
    if failure:
        raise failure


def _pieces(text: str) -> Iterator[str]:
    start = 0
    while len(text) - start > LONGEST_PIECE:
        cut = find_cut(text, start + LONGEST_PIECE, start)
        yield text[start:cut]
        start = cut
    yield text[start:]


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
        *leading, text = _pieces(text.rstrip() if ends else text)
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
                yield from ((first, (piece,), False, False) for piece in _pieces(passage))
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
    _refuse_bad_rows(path, good, bad, first_bad, way_out)


def _records(
    source: Source, template: Template, part: Sequence[Path], file: int, findings: Findings
) -> Iterator[Block]:
    """A row for each reference of each case."""
    waiting: list[tuple[int, str, str, tuple[Case, Reference], str]] = []

    def block() -> Block:
        lines, prompts, targets, examples, keys = zip(*waiting, strict=True)
        whole = [True] * len(lines)
        return Block(
            file,
            lines,
            [prompts, targets],
            whole,
            whole,
            (),
            examples,
            () if source.pairs else keys,
        )

    good, bad, first_bad = 0, 0, ""
    for number, line, record in _record_rows(source, template, part, file, findings):
        try:
            if isinstance(record, str):
                raise RecordError(record)
            cases = cases_of(template, record)
        except RecordError as fault:
            findings.drop_row(f"the record {fault}", file, number, line)
            bad, first_bad = bad + 1, first_bad or f"line {number} (the record {fault})"
            if bad > max(1000, good):
                break
            continue
        good, key = good + 1, cases[-1].question.key
        for case in cases:
            question, references = case.question, case.references
            waiting += [
                (number, question.text, " ".join(question.to_model(r)), (case, r), key)
                for r in references
            ]
        if len(waiting) >= _BLOCK_EXAMPLES:
            yield block()
            waiting = []
    _refuse_bad_rows(
        part[0], good, bad, first_bad, "Repair them, or name the fields with --columns."
    )
    if waiting:
        yield block()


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


def _refuse_bad_rows(path: Path, good: int, bad: int, first_bad: str, way_out: str) -> None:
    if bad > min(good / 2, max(_FEW_BAD_ROWS, _FEW_BAD_SHARE * good)):
        raise DataError(
            f"{path}: {bad:,} of the {good + bad:,} rows read are bad, the first on {first_bad}. "
            + way_out
        )
