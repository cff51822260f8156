"""What `xlm generate`, `xlm embed` and `Model.encode_table` do with whole tables."""

import itertools
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch
from numpy.typing import NDArray
from tqdm import tqdm

from xlm.config import EmbedOptions, GenerateOptions
from xlm.data.files import read_lines
from xlm.data.sniff import is_json, sniff_text
from xlm.errors import DataError, OptionError, warn
from xlm.inference.embedding import RowsOnDisk, Vectors, save_array
from xlm.paths import user_path
from xlm.tables.csv_table import BYTE_ORDER_MARK, CsvTable, open_csv_table
from xlm.tables.data import LONGEST_TABLE, holds_tables, shown_header
from xlm.tables.encoder import EncodedTable
from xlm.tables.naming import name_columns
from xlm.tables.table import Table, as_table, lacks_name
from xlm.tables.task import TableLM
from xlm.tasks.batch import Output
from xlm.text.tokenizer import MASK

log = logging.getLogger(__name__)

# In characters. NumPy stores every text of an array at the length of the longest.
_LONGEST_LABEL = 100


@dataclass(frozen=True)
class TableFiles:
    """A command's input and output files, and what the user has said about the input."""

    paths: Sequence[Path]
    is_piped: bool  # If so, the path is that of a copy, whose name says nothing.
    encoding: str | None
    header_line: int | None
    context: str | None
    output: str | None


def _is_only_task(task: TableLM) -> bool:
    return "+" not in task.options.task


def _open_csv(path: Path, files: TableFiles) -> CsvTable:
    csv_table = open_csv_table(path, files.encoding, files.header_line)
    if files.header_line is None:
        for note in csv_table.notes:
            log.info("%s: %s; --header-line picks another.", path.name, note)
    if files.is_piped:
        csv_table.context = " - ".join(csv_table.titles)
    return csv_table


def _with_context(table: Table, files: TableFiles) -> Table:
    if files.context is None:
        return table
    return table.with_context(files.context)


# xlm generate


def is_csv_to_name(task: TableLM, files: TableFiles) -> bool:
    """Whether `xlm generate` reads the input as one table, and not as a prompt a line."""
    if is_json(files.paths[0], files.encoding):
        return False
    return _is_only_task(task) or holds_tables(files.paths[0], files.encoding)


def name_csv_columns(
    task: TableLM, files: TableFiles, options: GenerateOptions
) -> tuple[Output, str]:
    """Return the suggested column names, and the file's text with the best ones in its header."""
    if len(files.paths) > 1:
        raise OptionError(
            f"--input names {len(files.paths)} files. Name one CSV or TSV file at a time."
        )
    csv_table = _open_csv(files.paths[0], files)
    if not any(map(lacks_name, csv_table.header)):
        raise DataError(
            f"every column has a name: {shown_header(csv_table.header)}. "
            f"Write {MASK} in the header, for each that should get one."
        )
    (output,) = name_columns(task, [_with_context(csv_table.read(), files)], options)

    new_names = {}
    details = output.details
    for column, candidates in zip(details["columns"], details["candidates"], strict=True):
        new_names[column] = details["header"][column]
        ranking = [f"{name['token']!r} {name['probability']:.1%}" for name in candidates]
        log.info("Column %d: %s", column + 1, ", ".join(ranking) or new_names[column])

    text = csv_table.renamed(new_names)
    # The output is UTF-8, which Excel detects only by a byte-order mark.
    is_to_file = files.output not in (None, "-")
    if is_to_file and not csv_table.is_plain_utf8:
        text = BYTE_ORDER_MARK + text
    return output, text


# xlm embed


def has_tables_to_embed(task: TableLM, files: TableFiles) -> bool:
    """Whether `xlm embed` reads the input as tables, and not as a text a line."""
    if str(files.output).endswith(".npz"):
        return True
    if files.context is not None or files.header_line is not None:
        return True
    if files.is_piped and _is_only_task(task):  # A pipe has no file suffix to go by.
        return True
    return holds_tables(files.paths[0], files.encoding)


class _LabelledVectors:
    """The vectors of all tables end to end, each with its text and its table's number."""

    def __init__(self, scratch_folder: Path, dim: int) -> None:
        self.vectors = RowsOnDisk(scratch_folder, dim)
        self._labels: list[str] = []
        self._counts: list[int] = []

    def __len__(self) -> int:
        return len(self._labels)

    def add_table(self, vectors: Vectors, labels: Sequence[str]) -> None:
        self.vectors.append(vectors)
        self._labels += [label[:_LONGEST_LABEL] for label in labels]
        self._counts.append(len(labels))

    def labels(self) -> NDArray[np.str_]:
        return np.array(self._labels, str)

    def table_numbers(self) -> NDArray[np.int64]:
        return np.repeat(np.arange(len(self._counts)), self._counts)

    def close(self) -> None:
        self.vectors.close()


def write_vectors(task: TableLM, files: TableFiles, options: EmbedOptions, file: BinaryIO) -> str:
    """Write column vectors to a .npy, or token vectors too to a .npz. Return a summary."""
    output = str(files.output)
    scratch_folder = user_path(output).parent
    dim = task.transformer.config.embed_dim
    with (
        closing(_LabelledVectors(scratch_folder, dim)) as tokens,
        closing(_LabelledVectors(scratch_folder, dim)) as columns,
    ):
        for encoded in _encode_files(task, files, options):
            tokens.add_table(encoded.tokens, encoded.pieces)
            columns.add_table(encoded.columns, encoded.names)
        if output.endswith(".npy"):
            save_array(file, columns.vectors.array())
            return f"the vectors of {len(columns):,} columns"
        np.savez(
            file,
            tokens=tokens.vectors.array(),
            columns=columns.vectors.array(),
            pieces=tokens.labels(),
            names=columns.labels(),
            token_tables=tokens.table_numbers(),
            column_tables=columns.table_numbers(),
        )
        return f"the vectors of {len(tokens):,} tokens and {len(columns):,} columns"


def _encode_files(
    task: TableLM, files: TableFiles, options: EmbedOptions
) -> Iterator[EncodedTable[Vectors]]:
    count = _count_tables(files)
    progress = tqdm(_tables(files), total=count, unit="table", disable=None, delay=2, leave=False)
    unread = iter(progress)
    while True:
        encoded = _encode_as_arrays(task, itertools.islice(unread, options.batch_size), options)
        if not encoded:
            return
        yield from encoded


def _count_tables(files: TableFiles) -> int:
    """Count by parsing, so that a bad line of JSON fails before any work is done."""
    count = 0
    for path in files.paths:
        if is_json(path, files.encoding):
            count += sum(1 for _ in _json_tables(path, files.encoding))
        else:
            count += 1
    return count


def _tables(files: TableFiles) -> Iterator[Table]:
    for path in files.paths:
        if is_json(path, files.encoding):
            for table in _json_tables(path, files.encoding):
                yield _with_context(table, files)
        else:
            yield _with_context(_open_csv(path, files).read(), files)


def _json_tables(path: Path, encoding: str | None) -> Iterator[Table]:
    lines = read_lines(path, sniff_text(path, encoding), LONGEST_TABLE)
    for number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        try:
            table = as_table(line)
        except DataError as error:
            raise DataError(f"{path.name}, line {number}: {error}") from None
        yield table


@torch.inference_mode()
def _encode_as_arrays(
    task: TableLM, tables: Iterable[Table], options: EmbedOptions
) -> list[EncodedTable[Vectors]]:
    if options.center or options.layer != -1:
        raise OptionError("a table's vectors are the last layer's. Leave out --layer and --center.")
    arrays = {}
    for index, encoded in task.encode(tables, options):
        # Without a copy, one table's arrays would keep the memory of its whole batch alive.
        arrays[index] = EncodedTable(
            tokens=encoded.tokens.cpu().numpy().copy(),
            columns=encoded.columns.cpu().numpy().copy(),
            pieces=encoded.pieces,
            names=encoded.names,
            rows=encoded.rows,
            dropped=encoded.dropped,
        )
    return [arrays[index] for index in range(len(arrays))]


# Model.encode_table


def encode_with_tables(
    task: TableLM,
    texts: Sequence[str],
    tables: object,
    options: EmbedOptions,
    encoding: str | None,
    header_line: int | None,
) -> list[EncodedTable[Vectors]]:
    """Encode texts with one table, or a list of one for each. A table is a dict or a path."""
    if not isinstance(tables, list | tuple):
        tables = [tables]
    if len(tables) not in (1, len(texts)):
        raise DataError(
            f"there are {len(texts)} text(s) and {len(tables)} tables. Give one table, as "
            '{"header": […], "rows": [[…], …]}, or one for each text.'
        )
    parsed = [_read_table(table, encoding, header_line) for table in tables]
    in_context = []
    for text, table in zip(texts, itertools.cycle(parsed)):
        in_context.append(table.with_context(text))
    return _encode_as_arrays(task, in_context, options)


def _read_table(dict_or_path: object, encoding: str | None, header_line: int | None) -> Table:
    if not isinstance(dict_or_path, str | os.PathLike):
        return as_table(dict_or_path)
    path = user_path(dict_or_path)
    if is_json(path, encoding):
        raise DataError(f"{path} is JSON, not CSV or TSV. Pass its tables as dicts.")
    csv_table = open_csv_table(path, encoding, header_line)
    # The Python API reports by warnings, and not by the log.
    if header_line is None:
        for note in csv_table.notes:
            warn(f"{path}: {note}; header_line picks another")
    return csv_table.read()
