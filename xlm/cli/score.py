"""`xlm score`: write the log-probability of each line."""

import itertools
import json
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from xlm.cli.common import (
    CHECKPOINT_HELP,
    add_input_arguments,
    add_model_arguments,
    input_files,
    open_model,
    options_in,
)
from xlm.cli.output import guard_output, text_output
from xlm.cli.parser import Parser
from xlm.config import GenerateOptions
from xlm.config.train import check_encoding

if TYPE_CHECKING:
    from xlm.inference.scoring import Score
    from xlm.tasks.base import Task

# Enough to find lines of equal length for a batch, and few enough that the output keeps coming.
_LINES_AT_ONCE = 512


def add_arguments(parser: Parser) -> None:
    parser.usage = "%(prog)s CKPT --input FILE [options]"
    parser.add_argument("checkpoint", metavar="CKPT", help=CHECKPOINT_HELP)
    parser.add_argument(
        "--input",
        required=True,
        metavar="FILE",
        help="one text, source<TAB>target or record a line, or a table; - is standard input",
    )
    add_input_arguments(parser.add_argument)
    parser.add_argument(
        "--output", metavar="FILE", help="where to write (default: standard output)"
    )
    parser.add_argument(
        "--format",
        choices=("text", "jsonl"),
        default="text",
        help="jsonl adds the tokens and the perplexity (default: %(default)s)",
    )
    parser.add_options(GenerateOptions, only=("to", "lang", "adapter", "template", "batch_size"))
    add_model_arguments(parser.add_argument_group("Model").add_argument)


def run(flags: dict[str, Any]) -> int:
    options = options_in(flags, GenerateOptions)
    encoding = flags["encoding"]
    check_encoding(encoding)
    inputs = guard_output(flags)

    from xlm.cli.inputs import prompts_to_score
    from xlm.inference.scoring import scoring_batches

    model = open_model(flags)
    tasks = model.predicting_network(options.adapter).by_name
    as_row = _json_row if flags["format"] == "jsonl" else _text_row

    with (
        input_files(flags["input"], encoding) as paths,
        text_output(flags["output"], inputs) as write,
    ):
        prompts = prompts_to_score(model, options, paths, flags)
        count = prompts.check(lambda text: scoring_batches(tasks, text, options))
        lines = iter(prompts)
        with tqdm(total=count, unit="line", disable=None, delay=2, leave=False) as bar:
            for _ in range(0, count, _LINES_AT_ONCE):
                scores = _score_lines(tasks, itertools.islice(lines, _LINES_AT_ONCE), options)
                bar.clear()  # The rows may go to the same terminal as the bar.
                write("".join(as_row(score) + "\n" for score in scores))
                bar.update(len(scores))
    return 0


def _score_lines(
    tasks: Mapping[str, "Task"], lines: Iterable[str], options: GenerateOptions
) -> list["Score | None"]:
    """A blank line has no score, but keeps its place."""
    from xlm.inference.scoring import score_texts

    texts = [line.strip() for line in lines]
    scores = score_texts(tasks, [text for text in texts if text], options)
    return [next(scores) if text else None for text in texts]


def _text_row(score: "Score | None") -> str:
    if score is None:
        return ""
    return f"{score.log_probability:.4f}"


def _json_row(score: "Score | None") -> str:
    row = {}
    for name in ("log_probability", "tokens", "perplexity"):
        row[name] = None if score is None else getattr(score, name)
    return json.dumps(row)
