"""`xlm evaluate`."""

import argparse
import json
from collections.abc import Mapping
from typing import Any

from xlm.cli.parser import Parser
from xlm.cli.using import CHECKPOINT_HELP, add_model_arguments, open_model, options_in
from xlm.config import EvaluateOptions

SUMMARY = "Score a model: losses, translations, labels, and how well its languages align."

_SHARES = ("accuracy", "macro_f1", "name_accuracy", "chance")


def add_arguments(parser: Parser) -> None:
    parser.usage = "%(prog)s CKPT --data DATA [DATA ...] [options]"
    add = parser.add_argument
    add("checkpoint", metavar="CKPT", help=CHECKPOINT_HELP)
    add("--data", nargs="+", action="extend", required=True, metavar="DATA",
        help="text, pairs or labelled tables, named as for --train")  # fmt: skip
    add("--json", action=argparse.BooleanOptionalAction, default=False,
        help="print one flat JSON object (default: off)")  # fmt: skip
    parser.add_options(EvaluateOptions)
    add_model_arguments(parser.add_argument_group("Model").add_argument)


def run(flags: dict[str, Any]) -> int:
    options = options_in(flags, EvaluateOptions)
    scores = open_model(flags).evaluate(flags["data"], **options.to_dict())
    print(json.dumps(scores, ensure_ascii=False) if flags["json"] else _readable(scores))
    return 0


def _readable(scores: Mapping[str, Any]) -> str:
    """A line for each objective and language."""
    rows: dict[str, list[str]] = {}
    signatures: dict[str, None] = {}
    for name, score in scores.items():
        subject, _, metric = name.rpartition("/")
        kind, _, layer = metric.partition("@")
        if metric.endswith("_signature"):
            signatures[f"{metric.removesuffix('_signature')}: {score}"] = None
        elif subject:
            shown = f"{score:.1%}" if kind in _SHARES else f"{score:.{2 if score >= 10 else 3}f}"
            title = f"layer {layer}" if layer else metric.replace("_", " ")
            rows.setdefault(subject, []).append(f"{title} {shown}")
    width = max(map(len, rows), default=0)
    lines = [f"{subject:{width}}  {', '.join(cells)}" for subject, cells in rows.items()]
    return "\n".join([*lines, *signatures])
