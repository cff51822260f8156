"""`xlm evaluate`: print a model's scores on some data."""

import json
from collections.abc import Mapping
from typing import Any

from xlm.cli.common import (
    add_checkpoint_and_data,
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
    add_checkpoint_and_data(
        parser,
        metavar="DATA",
        help="text, pairs, labelled tables, tagged words or minimal pairs, named as for --train",
    )
    add_json_flag(parser)
    parser.add_options(EvaluateOptions)
    add_model_arguments(parser.add_argument_group("Model").add_argument)


def run(flags: dict[str, Any]) -> int:
    options = options_in(flags, EvaluateOptions)
    model = open_model(flags)
    scores = model.evaluate(flags["data"], **options.to_dict())
    if flags["json"]:
        print(json.dumps(scores, ensure_ascii=False))
    else:
        print(_readable(scores, model.network(options.adapter).metrics))
    return 0


def _readable(scores: Mapping[str, Any], metrics: Metrics) -> str:
    """Format the scores, with a line for each objective and language."""
    cells_by_subject: dict[str, list[str]] = {}
    signatures = []
    for name, score in scores.items():
        subject, _, metric = name.rpartition("/")
        if metric.endswith("_signature"):
            signature = f"{metric.removesuffix('_signature')}: {score}"
            # Directions that are scored alike have the same signature.
            if signature not in signatures:
                signatures.append(signature)
        elif subject:
            cell = f"{_title(metric)} {metrics.of(name).shown(score)}"
            cells_by_subject.setdefault(subject, []).append(cell)

    width = max(map(len, cells_by_subject), default=0)
    lines = []
    for subject, cells in cells_by_subject.items():
        lines.append(f"{subject:{width}}  {', '.join(cells)}")
    return "\n".join(lines + signatures)


def _title(metric: str) -> str:
    """Return "bits per byte" for `bits_per_byte`, and "layer 2" for retrieval's `accuracy@2`."""
    layer = metric.partition("@")[2]
    if layer:
        return f"layer {layer}"
    return metric.replace("_", " ")
