"""`xlm embed`."""

import itertools
import logging
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from xlm.cli.parser import Parser
from xlm.cli.using import (
    CHECKPOINT_HELP,
    add_model_arguments,
    add_table_arguments,
    has_table_flags,
    input_files,
    lines_of,
    open_network,
    options_in,
    output_file,
    refuse_replacing_inputs,
)
from xlm.config import EmbedOptions
from xlm.config.train import check_encoding
from xlm.errors import OptionError

if TYPE_CHECKING:
    from xlm.embedding import Embedder

SUMMARY = "Write a vector for each line of a file, or for a table's tokens and columns."

log = logging.getLogger(__name__)

_LINES_AT_ONCE = 2048


def add_arguments(parser: Parser) -> None:
    parser.usage = "%(prog)s CKPT --input FILE --output OUT.npy [options]"
    add = parser.add_argument
    add("checkpoint", metavar="CKPT", help=CHECKPOINT_HELP)
    add("--input", required=True, metavar="FILE",
        help="one text a line, or tables for a table model; - is standard input")  # fmt: skip
    add("--output", required=True, metavar="OUT.npy",
        help="a NumPy array of float32, with a row for each line or for each column of the "
        "tables; a .npz also has their tokens'")  # fmt: skip
    add("--encoding", metavar="NAME", help="of --input, if not UTF-8 or UTF-16 (default: detected)")
    parser.add_options(EmbedOptions)
    add_table_arguments(parser.add_argument_group("Tables").add_argument)
    add_model_arguments(parser.add_argument_group("Model").add_argument)


def run(flags: dict[str, Any]) -> int:
    options = options_in(flags, EmbedOptions)
    check_encoding(flags["encoding"])
    refuse_replacing_inputs(flags)
    if not flags["output"].endswith((".npy", ".npz")):
        raise OptionError(f"--output {flags['output']} must end in .npy, or for tables in .npz.")
    network, _ = open_network(flags)
    from xlm.cli.tables import write_vectors
    from xlm.data.cache import is_pipe
    from xlm.data.sheet_files import holds_sheets
    from xlm.embedding import Embedder
    from xlm.tasks.table import table_task

    output, encoding, tasks = flags["output"], flags["encoding"], network.by_name
    knows_tables = any(task.reads_tables for task in tasks.values())
    if output.endswith(".npz") and not knows_tables:
        raise OptionError(f"--output {output} must end in .npy. A .npz is for a table model.")
    with input_files(flags["input"], encoding) as paths, output_file(output) as file:
        is_asked = output.endswith(".npz") or has_table_flags(flags)
        # A pipe has no name to tell by.
        is_asked |= is_pipe(flags["input"]) and all(task.reads_tables for task in tasks.values())
        if is_asked or (knows_tables and holds_sheets(paths[0], encoding)):
            written = write_vectors(table_task(tasks), paths, flags, options, file)
        else:
            embedder, scratch = Embedder(network, options), Path(output).expanduser().parent
            count = sum(1 for _ in lines_of(paths, encoding))  # so that a bad line fails early
            _write(embedder, lines_of(paths, encoding), count, file, scratch)
            written = f"{count:,} vectors of {embedder.width} numbers"
    log.info("Wrote %s to %s.", written, output)
    return 0


def _write(
    embedder: "Embedder", lines: Iterable[str], count: int, file: BinaryIO, scratch: Path
) -> None:
    """The vectors wait on disk until the means that centre them are known."""
    import numpy as np
    from tqdm import tqdm

    header = {"descr": "<f4", "fortran_order": False, "shape": (count, embedder.width)}
    np.lib.format.write_array_header_1_0(file, header)
    record = np.dtype([("vector", "<f4", (embedder.width,)), ("kind", "<i4")])
    unread = iter(tqdm(lines, total=count, unit="line", disable=None, delay=2, leave=False))
    with tempfile.TemporaryFile(dir=scratch) as waiting:
        while chunk := list(itertools.islice(unread, _LINES_AT_ONCE)):
            records = np.empty(len(chunk), record)
            records["vector"], records["kind"] = embedder(chunk)
            waiting.write(records.tobytes())
        waiting.seek(0)
        while len(records := np.frombuffer(waiting.read(_LINES_AT_ONCE * record.itemsize), record)):
            file.write(embedder.finish(records["vector"], records["kind"]).tobytes())
