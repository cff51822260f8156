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
    input_lines,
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

SUMMARY = "Write a vector for each line of a file."

log = logging.getLogger(__name__)

_LINES_AT_ONCE = 2048


def add_arguments(parser: Parser) -> None:
    parser.usage = "%(prog)s CKPT --input FILE --output OUT.npy [options]"
    add = parser.add_argument
    add("checkpoint", metavar="CKPT", help=CHECKPOINT_HELP)
    add("--input", required=True, metavar="FILE", help="one text a line; - is standard input")
    add("--output", required=True, metavar="OUT.npy",
        help="a NumPy array of float32, with a row for each line")  # fmt: skip
    add("--encoding", metavar="NAME", help="of --input, if not UTF-8 or UTF-16 (default: detected)")
    parser.add_options(EmbedOptions)
    add_model_arguments(parser.add_argument_group("Model").add_argument)


def run(flags: dict[str, Any]) -> int:
    options = options_in(flags, EmbedOptions)
    check_encoding(flags["encoding"])
    refuse_replacing_inputs(flags)
    if not flags["output"].endswith(".npy"):
        raise OptionError(f"--output {flags['output']} must end in .npy, NumPy's format.")
    network, _ = open_network(flags)
    from xlm.embedding import Embedder

    embedder = Embedder(network, options)
    with input_lines(flags["input"], flags["encoding"]) as read:
        count = sum(1 for _ in read())  # so that a bad last line does not cost an hour
        with output_file(flags["output"]) as file:
            _write(embedder, read(), count, file, Path(flags["output"]).expanduser().parent)
    log.info("Wrote %s vectors of %d numbers to %s.", f"{count:,}", embedder.width, flags["output"])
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
