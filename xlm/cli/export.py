"""`xlm export`: write a folder that transformers loads, or a model or an adapter as one file."""

import argparse
from typing import Any

from xlm.cli.common import CHECKPOINT_HELP
from xlm.cli.parser import Parser


def add_arguments(parser: Parser) -> None:
    parser.add_argument("checkpoint", metavar="CKPT", help=CHECKPOINT_HELP)
    parser.add_argument("folder", metavar="DIR", help="the folder to write, or the one file")
    parser.add_argument(
        "--as",
        dest="as_",
        choices=("causal", "masked", "classifier", "tagger", "model", "adapter"),
        help="model or adapter for one small file that xlm opens; else the kind of class for "
        "transformers, if the model was trained to be several",
    )
    parser.add_argument("--adapter", metavar="NAME", help="which to write, of several")
    parser.add_argument(
        "--overwrite",
        action=argparse.BooleanOptionalAction,
        default=False,
        help="write into a folder that is not empty, or replace the file (default: off)",
    )
    parser.add_argument(
        "--ngrams",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="refuse a classifier or a tagger that uses n-grams, which transformers cannot run; "
        "--no-ngrams writes its network alone (default: on)",
    )
    parser.add_argument("--task", help="repeat a custom task's name, to allow importing its module")


def run(flags: dict[str, Any]) -> int:
    from xlm.model import load

    model = load(flags["checkpoint"], device="cpu", task=flags["task"])
    model.export(
        flags["folder"],
        as_=flags["as_"],
        adapter=flags["adapter"],
        overwrite=flags["overwrite"],
        ngrams=flags["ngrams"],
    )
    return 0
