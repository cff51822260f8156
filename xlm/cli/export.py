"""`xlm export`."""

import argparse
from typing import Any

from xlm.cli.common import CHECKPOINT_HELP
from xlm.cli.parser import Parser


def add_arguments(parser: Parser) -> None:
    add = parser.add_argument
    add("checkpoint", metavar="CKPT", help=CHECKPOINT_HELP)
    add("folder", metavar="DIR", help="the folder to write, or an adapter's file")
    add("--as", dest="as_", choices=("causal", "masked", "classifier", "tagger", "adapter"),
        help="the kind of class, for a model that was trained to be several")  # fmt: skip
    add("--adapter", metavar="NAME", help="which to write, of several")
    add("--overwrite", action=argparse.BooleanOptionalAction, default=False,
        help="write into a folder that is not empty, or replace the file "
        "(default: off)")  # fmt: skip
    add("--task", help="repeat a custom task's name, to allow importing its module")


def run(flags: dict[str, Any]) -> int:
    from xlm.model import load

    model = load(flags["checkpoint"], device="cpu", task=flags["task"])
    model.export(
        flags["folder"], as_=flags["as_"], adapter=flags["adapter"], overwrite=flags["overwrite"]
    )
    return 0
