"""The data format of whole tables: JSON Lines with one a line, or a CSV or TSV file each."""

import dataclasses
import hashlib
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from xlm.data.arrays import Side
from xlm.data.blocks import BLOCK_CHARACTERS, LONGEST_PIECE, BadRows, Block, Findings, pieces_of
from xlm.data.files import read_lines, unpacked_name
from xlm.data.formats import Claim, DataFormat, ReadOptions, Source
from xlm.data.layout import FileLayout
from xlm.data.sniff import TABLE_SUFFIXES, is_json, sniff_text, start_of
from xlm.data.tabular import parse_record
from xlm.errors import DataError
from xlm.sample import PAIRS, PAIRS_EACH
from xlm.tables.cached import CachedTables, write_tables
from xlm.tables.csv_layout import sniff_csv_table
from xlm.tables.csv_table import CsvTable, file_context
from xlm.tables.sample import sample_tables
from xlm.tables.table import OVERFULL_ROWS, Table, column_indices, is_overfull, parse_json_table
from xlm.text.tokenizer import Tokenizer

# In characters. A line of JSON is parsed whole, so this bounds the memory.
LONGEST_TABLE = 50_000_000
# A long table is split into parts of this many rows, so that it is sampled more often.
PART_ROWS = 100
# This many parts are held out together. All parts of a huge table would be too much to lose.
_PARTS_HELD_OUT_TOGETHER = 10
# So that a message about a very wide table stays readable.
_SHOWN_CHARACTERS = 200


class TablePart(NamedTuple):
    """Up to `PART_ROWS` consecutive rows of a table, under its header and context."""

    table: Table
    line: int
    table_number: int  # in the file
    part_number: int  # in the table, from 0


class _Piece(NamedTuple):
    """One row of a `Block`."""

    line: int
    text: str
    is_start: bool
    is_end: bool
    part: TablePart | None
    holdout_key: str


class TableFormat(DataFormat):
    """Reads tables in parts.

    For the tokenizer and for other tasks, a part is one long sentence of all its text. The payload
    is the `TablePart` at the row where that sentence starts, and None at the others.
    """

    layout = "sheets"
    longest_line = LONGEST_TABLE

    def claim(self, path: Path, language: str, options: ReadOptions) -> Claim:
        if is_json(path, options.encoding) and _starts_with_table(path, options.encoding):
            return Claim.BY_CONTENT
        if holds_tables(path, options.encoding):
            return Claim.BY_NAME
        return Claim.NONE

    def source(self, path: Path, language: str, options: ReadOptions) -> Source:
        return Source((language,), self.layout, ((path,),), options, self)

    def sample(self) -> dict[str, str]:
        # The seeds below this one give the sample's sentence pairs.
        tables = sample_tables(PAIRS_EACH, seed=len(PAIRS))
        return {"en=synthetic.tables.jsonl": "".join(json.dumps(table) + "\n" for table in tables)}

    def sniff(self, source: Source, path: Path) -> FileLayout:
        encoding = source.options.encoding
        if is_json(path, encoding):
            return dataclasses.replace(sniff_text(path, encoding), is_json=True)
        return sniff_csv_table(path, encoding)

    def digest(self, source: Source) -> list[object]:
        """Return the CSV files' contexts for the cache key, since those come from file names."""
        contexts: list[object] = []
        for path in source.paths:
            if not is_json(path, source.options.encoding):
                contexts.append(file_context(path))
        return contexts

    def read(self, source: Source, file: int, findings: Findings) -> Iterator[Block]:
        if source.file_layout(file).is_json:
            parts = _read_json_parts(source, file, findings)
        else:
            parts = _read_csv_parts(source, file, findings)
        return _blocks(parts, file)

    def encode(
        self, source: Source, blocks: Iterable[tuple[str, Block]], tokenizer: Tokenizer, to: Path
    ) -> None:
        write_tables(to, _parts_by_split(blocks), tokenizer)

    def load(
        self, source: Source, sides: Sequence[Side], folder: Path, split: str
    ) -> CachedTables | None:
        tables = CachedTables(folder, split)
        if len(tables) == 0:
            return None
        return tables

    def size(self, source: Source, side: Side, encoded: Any) -> tuple[str, float]:
        if encoded is None:
            return "tables", 0
        return "tables", int(encoded.is_first.sum())


def holds_tables(path: Path, encoding: str | None) -> bool:
    """Whether a table model should read this file as tables rather than as plain text."""
    if is_json(path, encoding):
        return bool(re.search(r'"(header|rows)"\s*:', start_of(path, encoding)))
    return unpacked_name(path).suffix.lower() in TABLE_SUFFIXES


def _starts_with_table(path: Path, encoding: str | None) -> bool:
    first_line, line_break, _ = start_of(path, encoding).partition("\n")
    record = parse_record(first_line)
    if record:
        return "header" in record and "rows" in record
    if line_break:
        return False
    # The line is longer than the start of the file that was read, and so does not parse.
    return bool(re.search(r'"rows"\s*:\s*\[\s*\[', first_line))


def shown_header(header: Sequence[str]) -> str:
    return ", ".join(header)[:_SHOWN_CHARACTERS]


def _read_json_parts(source: Source, file: int, findings: Findings) -> Iterator[TablePart]:
    path = source.paths[file]
    columns = source.options.column_names
    advice = 'Write one table a line, as {"context": …, "header": […], "rows": [[…], …]}.'
    bad_lines = BadRows(path, file, findings, advice)
    lines = read_lines(path, source.file_layout(file), LONGEST_TABLE)
    for number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        try:
            table, overfull_rows = parse_json_table(line)
            if columns:
                table = table.select_columns(column_indices(table.header, columns))
        except DataError as error:
            bad_lines.drop(number, str(error), line)
            continue
        bad_lines.good += 1
        if overfull_rows:
            # The line is shown once, and all its overfull rows are counted.
            findings.drop_row(OVERFULL_ROWS, file, number, line)
            findings.drop(OVERFULL_ROWS, overfull_rows - 1)
        for part_number, start in enumerate(range(0, len(table.rows), PART_ROWS)):
            part = Table(table.context, table.header, table.rows[start : start + PART_ROWS])
            yield TablePart(part, number, table_number=bad_lines.good, part_number=part_number)
    bad_lines.check()


def _read_csv_parts(source: Source, file: int, findings: Findings) -> Iterator[TablePart]:
    csv_table = CsvTable(source.paths[file], source.file_layout(file))
    header = csv_table.header
    for note in csv_table.notes:
        findings.notes.append((file, note))
    try:
        indices = column_indices(header, source.options.column_names)
    except DataError as error:
        raise DataError(f"{csv_table.path}: {error}. It has {shown_header(header)}.") from None

    unread_rows = csv_table.rows()
    for part_number in itertools.count():
        numbered_rows = list(itertools.islice(unread_rows, PART_ROWS))
        if not numbered_rows:
            return
        rows = []
        for number, cells in numbered_rows:
            if is_overfull(cells, header):
                findings.drop_row(OVERFULL_ROWS, file, number, " | ".join(cells))
            else:
                rows.append(cells)
        part = Table.of(csv_table.context, header, rows)
        if indices:
            part = part.select_columns(indices)
        first_line, _ = numbered_rows[0]
        yield TablePart(part, first_line, table_number=1, part_number=part_number)


def _blocks(parts: Iterable[TablePart], file: int) -> Iterator[Block]:
    pending: list[_Piece] = []
    holdout_key = ""
    for part in parts:
        table = part.table
        cells = " ".join(filter(None, itertools.chain(table.header, *table.rows)))
        # The key leaves out the context, so that the questions on one table are held out together.
        if part.part_number % _PARTS_HELD_OUT_TOGETHER == 0:
            holdout_key = hashlib.blake2b(cells.encode(), digest_size=16).hexdigest()
        texts = list(pieces_of(f"{table.context} {cells}".strip()))
        for index, text in enumerate(texts):
            piece = _Piece(
                line=part.line,
                text=text,
                is_start=index == 0,
                is_end=index == len(texts) - 1,
                part=part if index == 0 else None,
                holdout_key=holdout_key,
            )
            pending.append(piece)
        if len(pending) * LONGEST_PIECE >= BLOCK_CHARACTERS:
            yield _as_block(pending, file)
            pending = []
    if pending:
        yield _as_block(pending, file)


def _as_block(pieces: list[_Piece], file: int) -> Block:
    lines, texts, starts, ends, parts, holdout_keys = zip(*pieces, strict=True)
    return Block(file, lines, [texts], starts, ends, payload=parts, keys=holdout_keys)


def _parts_by_split(blocks: Iterable[tuple[str, Block]]) -> Iterator[tuple[str, Table, bool]]:
    """Yield each part with its split, and whether it is the first of its table in that split."""
    latest_tables: dict[str, tuple[int, int]] = {}
    for split, block in blocks:
        for part in block.payload:
            if part is None:
                continue
            table_id = (block.file, part.table_number)
            yield split, part.table, table_id != latest_tables.get(split)
            latest_tables[split] = table_id
