"""What several commands share: flags for a model and for data, and input files.

Whatever needs torch is imported inside the functions, so that --help is quick.
"""

import argparse
import functools
import logging
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from xlm.cli.parser import Parser
from xlm.config import TrainOptions
from xlm.config.fields import Options
from xlm.config.train import ENCODING_HELP
from xlm.errors import OptionError
from xlm.paths import find_files

if TYPE_CHECKING:
    from xlm.data.formats import Source
    from xlm.model import Model
    from xlm.tables.commands import TableFiles

log = logging.getLogger(__name__)

OptionsType = TypeVar("OptionsType", bound=Options)

CHECKPOINT_HELP = "a checkpoint, a run folder's best, or a Hugging Face folder or name"
# The options of `xlm train` that say how to read a file.
READING_OPTIONS = ("columns", "encoding")


# Flags


def add_checkpoint_and_data(parser: Parser, metavar: str, help: str) -> None:
    """Add the two arguments of a command that runs a model on data: CKPT --data …"""
    parser.add_argument("checkpoint", metavar="CKPT", help=CHECKPOINT_HELP)
    parser.add_argument(
        "--data", nargs="+", action="extend", required=True, metavar=metavar, help=help
    )


def add_model_arguments(add: Callable[..., object]) -> None:
    """Add the flags that `open_model` reads. `add` is a parser's or a group's `add_argument`."""
    add("--task", help="repeat a custom task's name, to allow importing its module")
    add("--device", default="auto", help="auto, cpu, cuda, cuda:N or mps (default: auto)")
    add(
        "--gpu",
        action=argparse.BooleanOptionalAction,
        default=False,
        help="require a GPU (default: off)",
    )
    add(
        "--precision",
        default="float32",
        choices=TrainOptions.declared()["precision"].choices,
        help="16 bits halve the blocks' memory, and may change outputs a little; auto takes them "
        "on a CUDA GPU (default: float32)",
    )
    add("--threads", type=int, metavar="N", help="CPU threads (default: torch's choice)")


def add_input_arguments(add: Callable[..., object]) -> None:
    """Add the flags that say how to read --input."""
    add(
        "--columns",
        nargs="+",
        action="extend",
        default=[],
        metavar="COLUMN",
        help="columns of a table to read, by name or by number from 1 (default: as in training)",
    )
    add("--encoding", metavar="NAME", help=ENCODING_HELP)


def add_table_arguments(add: Callable[..., object]) -> None:
    add(
        "--context",
        metavar="TEXT",
        help="what a table is about (default: its own, or a file's name and title)",
    )
    add("--header-line", type=int, metavar="N", help="of a CSV or TSV file (default: detected)")


def add_json_flag(parser: Parser) -> None:
    parser.add_argument(
        "--json",
        action=argparse.BooleanOptionalAction,
        default=False,
        help="print one flat JSON object (default: off)",
    )


def add_reading_arguments(parser: Parser) -> None:
    """Add the flags of a command that reads a corpus and reports on it."""
    add_json_flag(parser)
    parser.add_options(TrainOptions, only=READING_OPTIONS)


def refuse_table_flags(flags: dict[str, Any]) -> None:
    """Raise if --context or --header-line is given for input that is not read as a table."""
    if flags["context"] is not None or flags["header_line"] is not None:
        raise OptionError(
            "--context and --header-line are for a table model, with a CSV file as --input."
        )


def options_in(flags: dict[str, Any], kind: type[OptionsType]) -> OptionsType:
    """Build options of this `kind` from those of the flags that it declares."""
    return kind.of({name: value for name, value in flags.items() if name in kind.declared()})


# The model


def open_model(flags: dict[str, Any]) -> "Model":
    """Load the command's checkpoint on the device that its flags select."""
    threads = flags["threads"]
    if threads is not None and threads < 1:
        raise OptionError("--threads must be at least 1.")

    import torch

    from xlm.model import load
    from xlm.nn.device import pick_device

    if threads is not None:
        torch.set_num_threads(threads)
    device = pick_device(flags["device"], require_gpu=flags["gpu"])
    return load(
        flags["checkpoint"], device=str(device), task=flags["task"], precision=flags["precision"]
    )


# Input files


@contextmanager
def input_files(name: str, encoding: str | None) -> Iterator[list[Path]]:
    """Yield the input's paths. A pipe is copied to a temporary file, to be read twice."""
    from xlm.data.cache import copy_pipe, is_pipe
    from xlm.data.code_pages import require_right_code_page
    from xlm.data.sniff import sniff_text

    with tempfile.TemporaryDirectory() as scratch:
        if is_pipe(name):
            copy = Path(scratch) / "input"
            copy_pipe(name, copy)
            paths = [copy]
        else:
            paths = find_files(name)
        for path in paths:
            layout = sniff_text(path, encoding)
            if not encoding:
                require_right_code_page(path, layout)
            for note in layout.notes:
                log.warning("%s: %s", path, note)
        yield paths


def table_files(paths: Sequence[Path], flags: dict[str, Any]) -> "TableFiles":
    """Describe a command's files to a table model."""
    from xlm.data.cache import is_pipe
    from xlm.tables.commands import TableFiles

    return TableFiles(
        paths=paths,
        is_piped=is_pipe(flags["input"] or "-"),
        encoding=flags["encoding"],
        header_line=flags["header_line"],
        context=flags["context"],
        output=flags["output"],
    )


@contextmanager
def named_sources(
    flags: dict[str, Any], *, pairs: bool
) -> Iterator[Callable[[list[str]], list["Source"]]]:
    """Yield a function from data arguments to sources. Pipes are kept until the block ends."""
    from xlm.data.cache import Cache
    from xlm.data.formats import ReadOptions
    from xlm.data.sources import find_sources, map_paths

    # Going through the training options checks these flags as `xlm train` would.
    options = TrainOptions.of({name: flags.get(name) for name in READING_OPTIONS})
    reading = ReadOptions(columns=options.columns, encoding=options.encoding)
    with tempfile.TemporaryDirectory() as scratch:
        # A pipe can be copied only once, and may be met again among the other arguments.
        keep_pipe = functools.cache(Cache(scratch).keep_pipe)

        def find(specs: list[str]) -> list["Source"]:
            rereadable = [map_paths(spec, keep_pipe) for spec in specs]
            all_specs = [*flags["data"], *(flags.get("valid") or ())]
            beside = [map_paths(spec, keep_pipe) for spec in all_specs]
            return find_sources(rereadable, reading, pairs=pairs, beside=beside)

        yield find
