"""`xlm embed`."""

import itertools
import logging
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from xlm.cli.common import (
    CHECKPOINT_HELP,
    add_model_arguments,
    add_table_arguments,
    input_files,
    lines_of,
    open_model,
    options_in,
    refuse_table_flags,
    warn_of_tables,
)
from xlm.cli.output import guard_output, output_file
from xlm.cli.parser import Parser
from xlm.config import EmbedOptions
from xlm.config.train import ENCODING_HELP, check_encoding
from xlm.errors import OptionError
from xlm.paths import user_path

if TYPE_CHECKING:
    from xlm.inference.embedding import Embedder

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
    add("--encoding", metavar="NAME", help=ENCODING_HELP)
    parser.add_options(EmbedOptions)
    add_table_arguments(parser.add_argument_group("Tables").add_argument)
    add_model_arguments(parser.add_argument_group("Model").add_argument)


def run(flags: dict[str, Any]) -> int:
    options = options_in(flags, EmbedOptions)
    check_encoding(flags["encoding"])
    guard_output(flags)
    if not flags["output"].endswith((".npy", ".npz")):
        raise OptionError(f"--output {flags['output']} must end in .npy, or for tables in .npz.")
    network = open_model(flags)._network(options.adapter)

    from xlm.inference.embedding import Embedder

    output, encoding = flags["output"], flags["encoding"]
    with input_files(flags["input"], encoding) as paths, output_file(output) as file:
        answers = (t.embed_file(paths, flags, options, file) for t in network.by_name.values())
        if not (written := next(filter(None, answers), None)):
            refuse_table_flags(flags)
            if output.endswith(".npz"):
                raise OptionError(
                    f"--output {output} must end in .npy. A .npz is for a table model."
                )
            warn_of_tables(paths, encoding)
            embedder, scratch = Embedder(network, options), user_path(output).parent
            count = sum(1 for _ in lines_of(paths, encoding))  # so that a bad line fails early
            _write(embedder, lines_of(paths, encoding), count, file, scratch)
            written = f"{count:,} vectors of {embedder.width} numbers"
    log.info("Wrote %s to %s.", written, output)
    return 0


def _write(
    embedder: "Embedder", lines: Iterable[str], count: int, file: BinaryIO, scratch: Path
) -> None:
    """Embed and save the lines, buffering on disk until the means for centring are known."""
    from tqdm import tqdm

    from xlm.inference.embedding import RowsOnDisk, save_array

    unread = iter(tqdm(lines, total=count, unit="line", disable=None, delay=2, leave=False))
    buffer, languages = RowsOnDisk(scratch, embedder.width), RowsOnDisk(scratch, 1)
    with closing(buffer), closing(languages):
        while chunk := list(itertools.islice(unread, _LINES_AT_ONCE)):
            vectors, language_ids = embedder(chunk)
            buffer.append(vectors)
            languages.append(language_ids)
        array, all_ids = buffer.array(), languages.array()[:, 0]
        for rows in (slice(n, n + _LINES_AT_ONCE) for n in range(0, count, _LINES_AT_ONCE)):
            array[rows] = embedder.finish(array[rows], all_ids[rows].astype("i4"))
        save_array(file, array)
