"""`xlm compare`: print several runs' scores on the same data, with intervals and paired tests."""

import functools
import tempfile
from typing import TYPE_CHECKING, Any

from xlm.cli.common import CHECKPOINT_HELP, add_model_arguments, open_model, options_in
from xlm.cli.parser import Parser
from xlm.config import EvaluateOptions

if TYPE_CHECKING:
    from xlm.model import Model


def add_arguments(parser: Parser) -> None:
    parser.usage = "%(prog)s RUN [RUN ...] --data DATA [DATA ...] [options]"
    parser.add_argument(
        "runs",
        metavar="RUN",
        nargs="+",
        help=f"{CHECKPOINT_HELP}. The first is the baseline; those that differ only in --seed "
        "share a row",
    )
    parser.add_argument(
        "--data",
        nargs="+",
        action="extend",
        required=True,
        metavar="DATA",
        help="the test data, as for `xlm evaluate`",
    )
    parser.add_argument(
        "--format",
        choices=("text", "json", "csv", "markdown", "latex"),
        default="text",
        help="of the table (default: text)",
    )
    parser.add_options(EvaluateOptions)
    add_model_arguments(parser.add_argument_group("Model").add_argument)


def run(flags: dict[str, Any]) -> int:
    options = options_in(flags, EvaluateOptions)

    from xlm.compare.comparison import compare
    from xlm.compare.tables import formatted
    from xlm.data.cache import Cache
    from xlm.data.sources import map_paths

    def open_run(name: str) -> "Model":
        return open_model(flags | {"checkpoint": name})

    with tempfile.TemporaryDirectory() as scratch:
        # A pipe can be read only once, and every run needs the data.
        keep_pipe = functools.cache(Cache(scratch).keep_pipe)
        data = [map_paths(spec, keep_pipe) for spec in flags["data"]]
        rows = compare(flags["runs"], data, options, open_run)
    print(formatted(rows, flags["format"]), end="")
    return 0
