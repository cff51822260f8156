"""`xlm export`: write a folder that transformers loads, or an adapter's file."""

import argparse
from typing import Any

from xlm.cli.common import CHECKPOINT_HELP
from xlm.cli.parser import Parser


def add_arguments(parser: Parser) -> None:
    parser.add_argument("checkpoint", metavar="CKPT", help=CHECKPOINT_HELP)
    parser.add_argument("folder", metavar="DIR", help="the folder to write, or an adapter's file")
    parser.add_argument(
        "--as",
        dest="as_",
        choices=("causal", "masked", "classifier", "tagger", "adapter"),
        help="the kind of class, for a model that was trained to be several",
    )
    parser.add_argument("--adapter", metavar="NAME", help="which to write, of several")
    parser.add_argument(
        "--overwrite",
        action=argparse.BooleanOptionalAction,
        default=False,
        help="write into a folder that is not empty, or replace the file (default: off)",
    )
    parser.add_argument("--task", help="repeat a custom task's name, to allow importing its module")


def run(flags: dict[str, Any]) -> int:
    from xlm.model import load

    model = load(flags["checkpoint"], device="cpu", task=flags["task"])
    model.export(
        flags["folder"], as_=flags["as_"], adapter=flags["adapter"], overwrite=flags["overwrite"]
    )
    return 0
