"""`xlm embed`. What needs torch is imported only once it runs, so that --help is quick."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from xlm.cli.common import (
    CHECKPOINT_HELP,
    add_input_arguments,
    add_model_arguments,
    add_table_arguments,
    input_files,
    open_model,
    options_in,
    refuse_table_flags,
    table_files,
)
from xlm.cli.output import guard_output, output_file
from xlm.cli.parser import Parser
from xlm.config import EmbedOptions
from xlm.config.train import check_encoding
from xlm.errors import OptionError
from xlm.paths import user_path

if TYPE_CHECKING:
    from xlm.model import Model
    from xlm.tasks.multitask import MultiTaskModel

log = logging.getLogger(__name__)


def add_arguments(parser: Parser) -> None:
    parser.usage = "%(prog)s CKPT --input FILE --output OUT.npy [options]"
    parser.add_argument("checkpoint", metavar="CKPT", help=CHECKPOINT_HELP)
    parser.add_argument(
        "--input",
        required=True,
        metavar="FILE",
        help="one text a line or a table's row, or tables for a table model; - is standard input",
    )
    parser.add_argument(
        "--output",
        required=True,
        metavar="OUT.npy",
        help="a NumPy array of float32, with a row for each text or for each column of the "
        "tables; a .npz also has their tokens', or the vectors of --words",
    )
    add_input_arguments(parser.add_argument)
    parser.add_options(EmbedOptions)
    add_table_arguments(parser.add_argument_group("Tables").add_argument)
    add_model_arguments(parser.add_argument_group("Model").add_argument)


def run(flags: dict[str, Any]) -> int:
    options = options_in(flags, EmbedOptions)
    check_encoding(flags["encoding"])
    inputs = guard_output(flags)
    output = flags["output"]
    if options.words and not output.endswith(".npz"):
        raise OptionError(f"with --words, --output {output} must end in .npz.")
    if not output.endswith((".npy", ".npz")):
        raise OptionError(f"--output {output} must end in .npy, or for tables in .npz.")

    model = open_model(flags)
    network = model.network(options.adapter)
    with (
        input_files(flags["input"], flags["encoding"]) as paths,
        output_file(output, inputs) as file,
    ):
        summary = _embed_tables(network, paths, flags, options, file)
        if summary is None:
            summary = _embed_lines(model, paths, flags, options, file)
    log.info("Wrote %s to %s.", summary, output)
    return 0


def _embed_tables(
    network: "MultiTaskModel",
    paths: Sequence[Path],
    flags: dict[str, Any],
    options: EmbedOptions,
    file: BinaryIO,
) -> str | None:
    """Embed the input and return a summary, if it has tables and the model reads those."""
    from xlm.tables.commands import has_tables_to_embed, write_vectors
    from xlm.tables.task import TableLM

    if options.words or flags["columns"]:
        return None
    files = table_files(paths, flags)
    for task in network.by_name.values():
        if isinstance(task, TableLM) and has_tables_to_embed(task, files):
            return write_vectors(task, files, options, file)
    return None


def _embed_lines(
    model: "Model",
    paths: Sequence[Path],
    flags: dict[str, Any],
    options: EmbedOptions,
    file: BinaryIO,
) -> str:
    """Embed each line or each word of the input, and return a summary."""
    from tqdm import tqdm

    from xlm.cli.inputs import prompts_to_embed
    from xlm.inference.embedding import Embedder
    from xlm.inference.word_embedding import WordEmbedder

    output = flags["output"]
    refuse_table_flags(flags)
    if output.endswith(".npz") and not options.words:
        raise OptionError(
            f"--output {output} must end in .npy. A .npz is for a table model, or --words."
        )

    prompts = prompts_to_embed(model, options, paths, flags)
    bar = tqdm(prompts, total=prompts.check(), unit="line", disable=None, delay=2, leave=False)
    network = model.network(options.adapter)
    embedder = WordEmbedder(network, options) if options.words else Embedder(network, options)
    vector_count = embedder.save(bar, file, scratch=user_path(output).parent)
    return f"{vector_count:,} vectors of {embedder.width} numbers"
