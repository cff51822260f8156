"""What `xlm generate`, `xlm embed` and `Model.encode_table` do with whole tables."""

import itertools
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from tqdm import tqdm

from xlm.config import EmbedOptions, GenerateOptions
from xlm.data.files import read_lines
from xlm.data.sniff import is_json, sniff_text
from xlm.errors import DataError, OptionError
from xlm.inference.embedding import RowsOnDisk, Vectors, save_array
from xlm.paths import user_path
from xlm.tables.csv_table import CsvTable, open_csv_table
from xlm.tables.data import LONGEST_TABLE, given_table, holds_tables, table_in_file
from xlm.tables.inference import EncodedTable, encode_tables, name_columns
from xlm.tables.table import Table, lacks_name
from xlm.tables.task import TableLM
from xlm.tasks.batch import Output
from xlm.text.tokenizer import MASK

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TableFiles:
    """A command's input and output files, and what the user has said about the input."""

    paths: Sequence[Path]
    is_piped: bool  # If so, the path is that of a copy, whose name says nothing.
    encoding: str | None
    header_line: int | None
    context: str | None
    output: str | None


def is_csv_to_name(task: TableLM, files: TableFiles) -> bool:
    """Whether `xlm generate` reads the input as one table, and not as a prompt a line."""
    if is_json(files.paths[0], files.encoding):
        return False
    return _is_only_task(task) or holds_tables(files.paths[0], files.encoding)


def has_tables_to_embed(task: TableLM, files: TableFiles) -> bool:
    """Whether `xlm embed` reads the input as tables, and not as a text a line."""
    if str(files.output).endswith(".npz"):
        return True
    if files.context is not None or files.header_line is not None:
        return True
    if files.is_piped and _is_only_task(task):  # A pipe has no file suffix to go by.
        return True
    return holds_tables(files.paths[0], files.encoding)


def _is_only_task(task: TableLM) -> bool:
    return "+" not in task.options.task


def _open(path: Path, files: TableFiles) -> CsvTable:
    csv_table = open_csv_table(path, files.encoding, files.header_line)
    for note in csv_table.notes if files.header_line is None else ():
        log.info("%s: %s; --header-line picks another.", path.name, note)
    if files.is_piped:
        csv_table.context = " - ".join(csv_table.titles)
    return csv_table


def _with_context(table: Table, files: TableFiles) -> Table:
    return table if files.context is None else table.about(files.context)


def name_csv_columns(
    task: TableLM, files: TableFiles, options: GenerateOptions
) -> tuple[Output, str]:
    """Return the suggested column names, and the file's text with the best ones in its header."""
    paths = files.paths
    if len(paths) > 1:
        raise OptionError(f"--input names {len(paths)} files. Name one CSV or TSV file at a time.")
    csv_table = _open(paths[0], files)
    if not any(map(lacks_name, csv_table.header)):
        raise DataError(
            f"every column has a name: {', '.join(csv_table.header)[:200]}. "
            f"Write {MASK} in the header, for each that should get one."
        )
    table = _with_context(given_table(csv_table), files)
    (output,) = name_columns(task, [table], options)
    indices, header = output.details["columns"], output.details["header"]
    for index, candidates in zip(indices, output.details["candidates"], strict=True):
        listed = (f"{each['token']!r} {each['probability']:.1%}" for each in candidates)
        log.info("Column %d: %s", index + 1, ", ".join(listed) or header[index])
    text = csv_table.renamed({index: header[index] for index in indices})
    # The output is UTF-8, which Excel detects only by a byte-order mark.
    is_marked = csv_table.is_marked and files.output not in (None, "-")
    return output, "\ufeff" * is_marked + text


def _tables(paths: Sequence[Path], files: TableFiles) -> Iterator[Table]:
    for path in paths:
        if not is_json(path, files.encoding):
            yield given_table(_open(path, files))
            continue
        layout = sniff_text(path, files.encoding)
        for number, line in enumerate(read_lines(path, layout, LONGEST_TABLE), start=1):
            try:
                if line.strip():
                    yield given_table(line)
            except DataError as error:
                raise DataError(f"{path.name}, line {number}: {error}") from None


def write_vectors(
    task: TableLM,
    files: TableFiles,
    options: EmbedOptions,
    file: BinaryIO,
) -> str:
    """Write column vectors to a .npy, or token vectors too to a .npz. Return a summary."""
    paths = files.paths
    in_json = [path for path in paths if is_json(path, files.encoding)]
    count = len(paths) - len(in_json) + sum(1 for _ in _tables(in_json, files))  # to fail early
    tables = (_with_context(table, files) for table in _tables(paths, files))
    unread = iter(tqdm(tables, total=count, unit="table", disable=None, delay=2, leave=False))
    labels: dict[str, list[Any]] = {"pieces": [], "names": []}
    sizes: dict[str, list[int]] = {"tokens": [], "columns": []}
    scratch, width = user_path(str(files.output)).parent, task.transformer.config.embed_dim
    with (
        closing(RowsOnDisk(scratch, width)) as tokens,
        closing(RowsOnDisk(scratch, width)) as columns,
    ):
        while some := encode_tables(task, itertools.islice(unread, options.batch_size), options):
            for each in some:
                tokens.append(each.tokens)
                columns.append(each.columns)
                for name, label in zip(sizes, labels, strict=True):
                    sizes[name].append(len(getattr(each, label)))
                    labels[label] += getattr(each, label)
        written = f"{sum(sizes['columns']):,} columns"
        if str(files.output).endswith(".npy"):
            save_array(file, columns.array())
            return f"the vectors of {written}"
        arrays: dict[str, Any] = {"tokens": tokens.array(), "columns": columns.array()}
        for name, texts in labels.items():
            arrays[name] = np.array([text[:100] for text in texts], str)  # as wide as the longest
        for name, counts in sizes.items():
            arrays[f"{name[:-1]}_tables"] = np.repeat(np.arange(len(counts)), counts)
        np.savez(file, **arrays)
    return f"the vectors of {sum(sizes['tokens']):,} tokens and {written}"


def encode_given(
    task: TableLM,
    texts: Sequence[str],
    tables: object,
    options: EmbedOptions,
    encoding: str | None,
    header_line: int | None,
) -> list[EncodedTable[Vectors]]:
    """Encode texts with one table, or a list of one for each. A table is a dict or a path."""
    given = tables if isinstance(tables, list | tuple) else [tables]
    if len(given) not in (1, len(texts)):
        raise DataError(
            f"there are {len(texts)} text(s) and {len(given)} tables. Give one table, as "
            '{"header": […], "rows": [[…], …]}, or one for each text.'
        )

    def read(table: object) -> Table:
        if isinstance(table, str | os.PathLike):
            return table_in_file(user_path(table), encoding, header_line)
        return given_table(table)

    pairs = zip(texts, itertools.cycle(map(read, given)))
    return encode_tables(task, (table.about(text) for text, table in pairs), options)
