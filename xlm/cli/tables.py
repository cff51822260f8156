"""What `xlm generate` and `xlm embed` do with whole tables."""

import itertools
import logging
import shutil
import tempfile
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import numpy as np
from tqdm import tqdm

from xlm.config import EmbedOptions, GenerateOptions
from xlm.data.cache import is_pipe
from xlm.data.lines import read_lines
from xlm.data.sheet_files import LONGEST_TABLE, given_sheet, is_json
from xlm.data.sheets import Sheet, lacks_name
from xlm.data.spreadsheet import Spreadsheet
from xlm.errors import DataError, OptionError
from xlm.tasks.batch import Output
from xlm.tasks.network import Network
from xlm.tasks.table import TableLM, table_task
from xlm.tasks.table.encoding import encode_tables
from xlm.tasks.table.naming import name_columns
from xlm.text.tokenizer import MASK

log = logging.getLogger(__name__)


def _open(path: Path, flags: dict[str, Any]) -> Spreadsheet:
    spreadsheet = Spreadsheet(path, flags["encoding"], flags["header_line"])
    for note in spreadsheet.notes if flags["header_line"] is None else ():
        log.info("%s: %s; --header-line picks another.", path.name, note)
    if is_pipe(flags["input"] or "-"):
        spreadsheet.context = " - ".join(spreadsheet.titles)
    return spreadsheet


def _with_context(sheet: Sheet, flags: dict[str, Any]) -> Sheet:
    return sheet if flags["context"] is None else sheet.about(flags["context"])


def name_spreadsheet(
    network: Network, paths: Sequence[Path], flags: dict[str, Any], options: GenerateOptions
) -> tuple[Output, str]:
    """The suggestions, and the file's text with the best ones in its header."""
    if len(paths) > 1:
        raise OptionError(f"--input names {len(paths)} files. Name one CSV or TSV file at a time.")
    spreadsheet = _open(paths[0], flags)
    if not any(map(lacks_name, spreadsheet.header)):
        raise DataError(
            f"every column has a name: {', '.join(spreadsheet.header)[:200]}. "
            f"Write {MASK} in the header, for each that should get one."
        )
    sheet = _with_context(given_sheet(spreadsheet), flags)
    (output,) = name_columns(table_task(network.by_name), [sheet], options)
    places, header = output.details["columns"], output.details["header"]
    for place, candidates in zip(places, output.details["candidates"], strict=True):
        listed = (f"{each['token']!r} {each['probability']:.1%}" for each in candidates)
        log.info("Column %d: %s", place + 1, ", ".join(listed) or header[place])
    text = spreadsheet.renamed({place: header[place] for place in places})
    # The output is UTF-8, which Excel believes only of a file with the mark.
    is_marked = spreadsheet.is_marked and flags["output"] not in (None, "-")
    return output, "\ufeff" * is_marked + text


def _sheets(paths: Sequence[Path], flags: dict[str, Any]) -> Iterator[Sheet]:
    for path in paths:
        if not is_json(path, flags["encoding"]):
            yield given_sheet(_open(path, flags))
            continue
        for number, line in enumerate(read_lines(path, flags["encoding"], LONGEST_TABLE), start=1):
            try:
                if line.strip():
                    yield given_sheet(line)
            except DataError as error:
                raise DataError(f"{path.name}, line {number}: {error}") from None


def write_vectors(
    task: TableLM,
    paths: Sequence[Path],
    flags: dict[str, Any],
    options: EmbedOptions,
    file: IO[bytes],
) -> str:
    """A .npy gets the columns' vectors, and a .npz the tokens' too. Return what was written."""
    in_json = [path for path in paths if is_json(path, flags["encoding"])]
    count = len(paths) - len(in_json) + sum(1 for _ in _sheets(in_json, flags))  # to fail early
    sheets = (_with_context(sheet, flags) for sheet in _sheets(paths, flags))
    unread = iter(tqdm(sheets, total=count, unit="table", disable=None, delay=2, leave=False))
    labels: dict[str, list[Any]] = {"pieces": [], "names": []}
    sizes: dict[str, list[int]] = {"tokens": [], "columns": []}
    scratch, width = Path(flags["output"]).expanduser().parent, task.transformer.config.embed_dim
    with ExitStack() as stack:
        waiting = {name: stack.enter_context(tempfile.TemporaryFile(dir=scratch)) for name in sizes}
        while some := encode_tables(task, itertools.islice(unread, options.batch_size), options):
            for table, (name, label) in itertools.product(some, zip(sizes, labels, strict=True)):
                waiting[name].write(getattr(table, name).astype("<f4").tobytes())
                sizes[name].append(len(getattr(table, label)))
                labels[label] += getattr(table, label)
        if flags["output"].endswith(".npy"):
            _copy_array(waiting["columns"], (sum(sizes["columns"]), width), file)
            return f"the vectors of {sum(sizes['columns']):,} columns"
        with zipfile.ZipFile(file, "w") as archive:
            for name, vectors in waiting.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    _copy_array(vectors, (sum(sizes[name]), width), member)
            for name, array in _indices(labels, sizes):
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
    return f"the vectors of {sum(sizes['tokens']):,} tokens and {sum(sizes['columns']):,} columns"


def _indices(
    labels: dict[str, list[Any]], sizes: dict[str, list[int]]
) -> Iterable[tuple[str, np.ndarray]]:
    for name, texts in labels.items():
        yield name, np.array([text[:100] for text in texts], str)  # all get the longest's room
    for name, counts in sizes.items():
        yield f"{name[:-1]}_tables", np.repeat(np.arange(len(counts)), counts)


def _copy_array(numbers: IO[bytes], shape: tuple[int, int], file: IO[bytes]) -> None:
    header = {"descr": "<f4", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)
    numbers.seek(0)
    shutil.copyfileobj(numbers, file)
