"""What the commands that read a corpus, but do not train on it, have in common."""

import argparse
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from xlm.cli.parser import Parser
from xlm.config import TrainOptions

if TYPE_CHECKING:
    from xlm.data.sources import Source

_READING = ("columns", "encoding")


def add_reading_arguments(parser: Parser) -> None:
    parser.add_argument(
        "--json", action=argparse.BooleanOptionalAction, default=False,
        help="print one flat JSON object (default: off)",
    )  # fmt: skip
    parser.add_options(TrainOptions, only=_READING)


@contextmanager
def named_sources(
    flags: dict[str, Any], *, pairs: bool
) -> Iterator[Callable[[list[str]], list["Source"]]]:
    """Yields a function from names of data to sources. Pipes are kept until the block ends."""
    from xlm.data.cache import Cache
    from xlm.data.sources import ReadOptions, find_sources, map_paths

    options = TrainOptions.of({name: flags.get(name) for name in _READING})
    reading = ReadOptions(columns=options.columns, encoding=options.encoding)
    with tempfile.TemporaryDirectory() as scratch:
        keep = Cache(scratch).keep_pipe
        yield lambda specs: find_sources([map_paths(s, keep) for s in specs], reading, pairs=pairs)
