"""The data format of whole tables: JSON Lines with one a line, or a CSV or TSV file each."""

import dataclasses
import hashlib
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xlm.data.arrays import Side, array_writer, mapped
from xlm.data.blocks import BLOCK_CHARACTERS, LONGEST_PIECE, BadRows, Block, Findings, pieces_of
from xlm.data.dataset import SPLITS
from xlm.data.files import read_lines, unpacked_name
from xlm.data.formats import Claim, DataFormat, ReadOptions, Source
from xlm.data.iterators import Ids
from xlm.data.layout import FileLayout
from xlm.data.sniff import TABLE_SUFFIXES, is_json, sniff_text, start_of
from xlm.data.tabular import parse_record
from xlm.errors import DataError, warn
from xlm.sample import PAIRS, PAIRS_EACH
from xlm.tables.csv_table import CsvTable, file_context, open_csv_table, sniff_csv_table
from xlm.tables.sample import sample_tables
from xlm.tables.table import SPILLING, Table, chosen_columns, spills, table_of
from xlm.text.tokenizer import Tokenizer

LONGEST_TABLE = 50_000_000  # characters in a line of JSON
PART_ROWS = 100
_Part = tuple[int, Table, int]  # a line number, a part of a table, and that part's index

_PARTS_HELD_TOGETHER = 10  # held out together; all parts of a huge table would be too much
_FILES = ("tokens", "lengths", "columns", "parts")
_SAMPLES, _SAMPLE_ROWS, _SAMPLE_COLUMNS = 20, 3, 6


@dataclass(frozen=True)
class TableIds:
    """One table as token ids, with whether each column is numeric."""

    context: list[int]
    names: list[list[int]]
    numeric: list[bool]
    rows: list[list[list[int]]]


def draw_rows(is_filled: NDArray[np.bool_], height: int, rng: np.random.Generator) -> Ids:
    """Sample a source row for each cell [height, columns]. Height 1 mixes non-empty cells."""
    if height > 1:
        return rng.permutation(len(is_filled))[:height, None].repeat(is_filled.shape[1], 1)
    rows: Ids = (rng.random(is_filled.shape) + is_filled).argmax(0, keepdims=True)
    return rows


class CachedTables:
    """Tokenized tables, memory-mapped. A part is its context, its names, then its cells by row."""

    def __init__(self, folder: Path, split: str) -> None:
        arrays = (np.asarray(mapped(folder / f"{split}.{name}")) for name in _FILES)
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
        self.samples = [Table(**sample) for sample in samples]

    def __len__(self) -> int:
        return len(self.widths)

    def draw(self, part: int, width: int, height: int, rng: np.random.Generator) -> TableIds:
        """Return a part's first `width` columns, with `height` randomly sampled rows."""
        lengths = self._lengths[self._texts[part] : self._texts[part + 1]]
        starts = self._starts[part] + np.cumsum(lengths) - lengths

        def ids(texts: Ids) -> list[list[int]]:
            return [self._tokens[starts[n] : starts[n] + lengths[n]].tolist() for n in texts]

        grid = np.arange(1, len(lengths)).reshape(-1, self.widths[part])[:, :width]
        names, cells = grid[0], grid[1:]
        rows = np.take_along_axis(cells, draw_rows(lengths[cells] > 0, height, rng), 0)
        numeric = self._numeric[self._columns[part] :][:width].astype(bool).tolist()
        return TableIds(ids(np.zeros(1, int))[0], ids(names), numeric, list(map(ids, rows)))


class TableFormat(DataFormat):
    """Reads tables. A long one is split into parts, to bound memory and to be sampled more often.

    A part's text is one long sentence. The payload, at the row where that starts, is the part and
    its table's number in the file.
    """

    layout = "sheets"
    longest_line = LONGEST_TABLE

    def claim(self, path: Path, language: str, options: ReadOptions) -> Claim:
        if is_json(path, options.encoding) and has_json_tables(path, options.encoding):
            return Claim.BY_CONTENT
        return Claim.BY_NAME if holds_tables(path, options.encoding) else Claim.NONE

    def source(self, path: Path, language: str, options: ReadOptions) -> Source:
        return Source((language,), self.layout, ((path,),), options, self)

    def sample(self) -> dict[str, str]:
        lines = (json.dumps(table) + "\n" for table in sample_tables(PAIRS_EACH, len(PAIRS)))
        return {"en=synthetic.tables.jsonl": "".join(lines)}

    def sniff(self, source: Source, path: Path) -> FileLayout:
        encoding = source.options.encoding
        if is_json(path, encoding):
            return dataclasses.replace(sniff_text(path, encoding), is_json=True)
        return sniff_csv_table(path, encoding)

    def digest(self, source: Source) -> list[object]:
        """Return the CSV files' contexts for the cache key, since those come from file names."""
        return [file_context(p) for p in source.paths if not is_json(p, source.options.encoding)]

    def read(self, source: Source, file: int, findings: Findings) -> Iterator[Block]:
        pending: list[tuple[int, str, bool, bool, tuple[Table, int] | None, str]] = []

        def block() -> Block:
            lines, texts, *rest = zip(*pending, strict=True)
            return Block(file, lines, [texts], *rest)

        path, options, key = source.paths[file], source.options, ""
        hint = 'Write one table a line, as {"context": …, "header": […], "rows": [[…], …]}.'
        rows = BadRows(path, file, findings, hint)
        layout = source.file_layout(file)
        if layout.is_json:
            parts = _json_parts(path, layout, options.column_names, file, findings, rows)
        else:
            parts = _csv_parts(CsvTable(path, layout), options.column_names, file, findings)
        for number, part, index in parts:
            rows.good += index == 0
            cells = " ".join(filter(None, itertools.chain(part.header, *part.rows)))
            if index % _PARTS_HELD_TOGETHER == 0:  # tables with the same cells share a key
                key = hashlib.blake2b(cells.encode(), digest_size=16).hexdigest()
            pieces = list(pieces_of(f"{part.context} {cells}".strip()))
            for n, piece in enumerate(pieces):
                payload = None if n else (part, rows.good)
                pending.append((number, piece, not n, n == len(pieces) - 1, payload, key))
            if len(pending) * LONGEST_PIECE >= BLOCK_CHARACTERS:
                yield block()
                pending = []
        rows.check()
        if pending:
            yield block()

    def encode(
        self, source: Source, blocks: Iterable[tuple[str, Block]], tokenizer: Tokenizer, to: Path
    ) -> None:
        samples: dict[str, list[dict[str, object]]] = {split: [] for split in SPLITS}
        last: dict[str, tuple[int, int]] = {}
        with array_writer(to) as append:
            for split, block in blocks:
                for part, number in filter(None, block.payload):
                    is_first = last.get(split) != (block.file, number)
                    last[split] = block.file, number
                    for name, array in zip(_FILES, _arrays(part, is_first, tokenizer), strict=True):
                        append(f"{split}.{name}", array)
                    if is_first and len(samples[split]) < _SAMPLES:
                        small = part.columns(range(min(_SAMPLE_COLUMNS, len(part.header))))
                        samples[split].append(vars(small) | {"rows": small.rows[:_SAMPLE_ROWS]})
        (to / "samples.json").write_bytes(json.dumps(samples).encode())

    def load(
        self, source: Source, sides: Sequence[Side], folder: Path, split: str
    ) -> CachedTables | None:
        return CachedTables(folder, split) or None

    def size(self, source: Source, side: Side, encoded: Any) -> tuple[str, float]:
        return "tables", int(encoded.is_first.sum()) if encoded else 0


def has_json_tables(path: Path, encoding: str | None) -> bool:
    first, has_more, _ = start_of(path, encoding).partition("\n")
    if (record := parse_record(first)) or has_more:
        return {"header", "rows"} <= {*(record or ())}
    return bool(re.search(r'"rows"\s*:\s*\[\s*\[', first))  # the line is longer than the head


def holds_tables(path: Path, encoding: str | None) -> bool:
    """Whether a table model should read this file as tables rather than as plain text."""
    if is_json(path, encoding):
        return bool(re.search(r'"(header|rows)"\s*:', start_of(path, encoding)))
    return unpacked_name(path).suffix.lower() in TABLE_SUFFIXES


def _json_parts(
    path: Path,
    layout: FileLayout,
    columns: Sequence[str],
    file: int,
    findings: Findings,
    rows: BadRows,
) -> Iterator[_Part]:
    for number, line in enumerate(read_lines(path, layout, LONGEST_TABLE), start=1):
        if not line.strip():
            continue
        try:
            table, spilling = _parse(line)
            table = table.columns(chosen_columns(table.header, columns)) if columns else table
        except DataError as error:
            rows.drop(number, str(error), line)
            continue
        if spilling:
            findings.drop_row(SPILLING, file, number, line)
            findings.drop(SPILLING, spilling - 1)
        for start in range(0, len(table.rows), PART_ROWS):
            part = Table(table.context, table.header, table.rows[start : start + PART_ROWS])
            yield number, part, start // PART_ROWS


def _parse(line: str) -> tuple[Table, int]:
    if (record := parse_record(line)) is None:
        raise DataError("the table is not a JSON object on one line")
    return table_of(record)


def _csv_parts(
    csv_table: CsvTable, columns: Sequence[str], file: int, findings: Findings
) -> Iterator[_Part]:
    header = csv_table.header
    findings.notes += [(file, note) for note in csv_table.notes]
    try:
        indices = chosen_columns(header, columns)
    except DataError as error:
        raise DataError(f"{csv_table.path}: {error}. It has {', '.join(header)[:200]}.") from None
    rows, counter = csv_table.rows(), itertools.count()
    while some := list(itertools.islice(rows, PART_ROWS)):
        for number, cells in (row for row in some if spills(row[1], header)):
            findings.drop_row(SPILLING, file, number, " | ".join(cells))
        part = Table.of(csv_table.context, header, (c for _, c in some if not spills(c, header)))
        yield some[0][0], part.columns(indices) if indices else part, next(counter)


def given_table(given: object) -> Table:
    """Convert a user's table to a `Table`: a dict, a line of JSON, or a `CsvTable`."""
    where = ""
    if isinstance(given, CsvTable):
        rows = list(given.rows())
        lines = [number for number, cells in rows if spills(cells, given.header)]
        fitting = (cells for _, cells in rows if not spills(cells, given.header))
        table, spilling = Table.of(given.context, given.header, fitting), len(lines)
        where = f", the first on line {lines[0]} of {given.path.name}" if lines else ""
    else:
        try:
            table, spilling = _parse(given) if isinstance(given, str) else table_of(given)
        except DataError as error:
            example = '{"header": ["City", "People"], "rows": [["Oslo", "717,710"]]}'
            raise DataError(f"{error}. Write it as {example}") from None
    if spilling:
        warn(f"{SPILLING} are not read: {spilling:,}{where}")
    return table


def table_in_file(path: Path, encoding: str | None, header_line: int | None) -> Table:
    """Read a CSV or TSV file for the Python API, which reports by warnings and not by the log."""
    if is_json(path, encoding):
        raise DataError(f"{path} is JSON, not CSV or TSV. Pass its tables as dicts.")
    csv_table = open_csv_table(path, encoding, header_line)
    for note in csv_table.notes if header_line is None else ():
        warn(f"{path}: {note}; header_line picks another")
    return given_table(csv_table)


def _arrays(part: Table, is_first: bool, tokenizer: Tokenizer) -> list[Ids]:
    texts = [part.context, *part.names, *(cell for row in part.rows for cell in row)]
    ids, lengths = tokenizer.splitter.encode_lines(texts)
    grid = lengths[1:].reshape(-1, len(part.header))
    columns = np.stack([grid[0], grid[1:].max(0), part.numeric], 1)
    shape = [lengths[0], len(part.header), len(part.rows), len(ids), is_first]
    return [ids, lengths, columns, np.array(shape)]
