"""`xlm embed`."""

import itertools
import logging
from collections.abc import Iterator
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
        "tables; a .npz also has their tokens', or the vectors of --words")  # fmt: skip
    add("--encoding", metavar="NAME", help=ENCODING_HELP)
    parser.add_options(EmbedOptions)
    add_table_arguments(parser.add_argument_group("Tables").add_argument)
    add_model_arguments(parser.add_argument_group("Model").add_argument)


def run(flags: dict[str, Any]) -> int:
    options = options_in(flags, EmbedOptions)
    check_encoding(flags["encoding"])
    guard_output(flags)
    if options.words and not flags["output"].endswith(".npz"):
        raise OptionError(f"with --words, --output {flags['output']} must end in .npz.")
    if not flags["output"].endswith((".npy", ".npz")):
        raise OptionError(f"--output {flags['output']} must end in .npy, or for tables in .npz.")
    network = open_model(flags)._network(options.adapter)

    from tqdm import tqdm

    from xlm.inference.embedding import Embedder
    from xlm.inference.word_embedding import WordEmbedder

    output, encoding = flags["output"], flags["encoding"]
    with input_files(flags["input"], encoding) as paths, output_file(output) as file:
        tasks = () if options.words else network.by_name.values()
        answers = (task.embed_file(paths, flags, options, file) for task in tasks)
        if not (written := next(filter(None, answers), None)):
            refuse_table_flags(flags)
            if output.endswith(".npz") and not options.words:
                raise OptionError(
                    f"--output {output} must end in .npy. A .npz is for a table model, or --words."
                )
            warn_of_tables(paths, encoding)
            count = sum(1 for _ in lines_of(paths, encoding))  # so that a bad line fails early
            lines, scratch = lines_of(paths, encoding), user_path(output).parent
            shown = tqdm(lines, total=count, unit="line", disable=None, delay=2, leave=False)
            if options.words:
                count = WordEmbedder(network, options).save(shown, file, scratch)
            else:
                _write(Embedder(network, options), iter(shown), file, scratch)
            written = f"{count:,} vectors of {network.transformer.config.embed_dim} numbers"
    log.info("Wrote %s to %s.", written, output)
    return 0


def _write(embedder: "Embedder", unread: Iterator[str], file: BinaryIO, scratch: Path) -> None:
    """Embed and save the lines, buffering on disk until the means for centring are known."""
    from xlm.inference.embedding import RowsOnDisk, save_array

    buffer, languages = RowsOnDisk(scratch, embedder.width), RowsOnDisk(scratch, 1)
    with closing(buffer), closing(languages):
        while chunk := list(itertools.islice(unread, _LINES_AT_ONCE)):
            vectors, language_ids = embedder(chunk)
            buffer.append(vectors)
            languages.append(language_ids)
        embedder.finish_in_place(array := buffer.array(), languages.array()[:, 0].astype("i4"))
        save_array(file, array)
