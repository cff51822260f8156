"""`xlm evaluate`."""

import json
from collections.abc import Mapping
from typing import Any

from xlm.cli.common import (
    CHECKPOINT_HELP,
    add_json_flag,
    add_model_arguments,
    open_model,
    options_in,
)
from xlm.cli.parser import Parser
from xlm.config import EvaluateOptions
from xlm.metrics.base import Metrics


def add_arguments(parser: Parser) -> None:
    parser.usage = "%(prog)s CKPT --data DATA [DATA ...] [options]"
    add = parser.add_argument
    add("checkpoint", metavar="CKPT", help=CHECKPOINT_HELP)
    add("--data", nargs="+", action="extend", required=True, metavar="DATA",
        help="text, pairs, labelled tables, tagged words or minimal pairs, "
        "named as for --train")  # fmt: skip
    add_json_flag(parser)
    parser.add_options(EvaluateOptions)
    add_model_arguments(parser.add_argument_group("Model").add_argument)


def run(flags: dict[str, Any]) -> int:
    options = options_in(flags, EvaluateOptions)
    model = open_model(flags)
    scores = model.evaluate(flags["data"], **options.to_dict())
    metrics = model.network(options.adapter).metrics
    print(json.dumps(scores, ensure_ascii=False) if flags["json"] else _readable(scores, metrics))
    return 0


def _readable(scores: Mapping[str, Any], metrics: Metrics) -> str:
    """Format the scores, with a line for each objective and language."""
    rows: dict[str, list[str]] = {}
    signatures: dict[str, None] = {}
    for name, score in scores.items():
        subject, _, metric = name.rpartition("/")
        layer = metric.partition("@")[2]
        if metric.endswith("_signature"):
            signatures[f"{metric.removesuffix('_signature')}: {score}"] = None
        elif subject:
            title = f"layer {layer}" if layer else metric.replace("_", " ")
            rows.setdefault(subject, []).append(f"{title} {metrics.of(name).shown(score)}")
    width = max(map(len, rows), default=0)
    lines = [f"{subject:{width}}  {', '.join(cells)}" for subject, cells in rows.items()]
    return "\n".join([*lines, *signatures])
