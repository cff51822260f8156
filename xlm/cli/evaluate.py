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
from xlm.cli.output import guard_output, text_output
from xlm.cli.parser import Parser
from xlm.config import EvaluateOptions
from xlm.errors import OptionError
from xlm.metrics.base import Metrics

_UNWRITTEN_FORMATS = (".json", ".ndjson", ".parquet", ".xlsx", ".gz", ".bz2", ".xz", ".zst")


def add_arguments(parser: Parser) -> None:
    parser.usage = "%(prog)s CKPT --data DATA [DATA ...] [options]"
    add_checkpoint_and_data(
        parser,
        metavar="DATA",
        help="text, pairs, labelled tables, tagged words or minimal pairs, named as for --train",
    )
    parser.add_argument(
        "--output",
        metavar="FILE",
        help="keep the translations or labels that were scored, one a line; a .tsv, .csv or .jsonl "
        "file also has their inputs and references",
    )
    add_json_flag(parser)
    parser.add_options(EvaluateOptions)
    add_model_arguments(parser.add_argument_group("Model").add_argument)


def run(flags: dict[str, Any]) -> int:
    options = options_in(flags, EvaluateOptions)
    if flags["output"] == "-":
        raise OptionError("standard output is for the scores. Name a file for --output.")
    if flags["output"] and flags["output"].lower().endswith(_UNWRITTEN_FORMATS):
        raise OptionError(f"--output {flags['output']}: name it .txt, .tsv, .csv or .jsonl.")

    from xlm.data.sources import split_spec
    from xlm.evaluation.evaluate import Details
    from xlm.evaluation.outputs import as_file

    patterns = [pattern for spec in flags["data"] for pattern in split_spec(spec)[1]]
    inputs = guard_output(flags, *patterns, options.glossary)
    model = open_model(flags)
    details = Details() if flags["output"] else None
    scores = model.evaluate_in_detail(flags["data"], options, details)
    if flags["json"]:
        print(json.dumps(scores, ensure_ascii=False))
    else:
        print(_readable(scores, model.network(options.adapter).metrics))
    if details is not None:
        text = as_file(details.rows, flags["output"])
        with text_output(flags["output"], inputs) as write:
            write(text)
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
