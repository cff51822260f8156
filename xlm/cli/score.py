"""`xlm score`: write the log-probability of each line."""

import itertools
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from xlm.cli.common import (
    CHECKPOINT_HELP,
    add_model_arguments,
    input_files,
    lines_of,
    open_model,
    options_in,
    warn_of_tables,
)
from xlm.cli.output import guard_output, text_output
from xlm.cli.parser import Parser
from xlm.config import GenerateOptions
from xlm.config.train import ENCODING_HELP, check_encoding
from xlm.errors import DataError, XLMError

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
        help="one text, source<TAB>target or record a line; - is standard input",
    )
    parser.add_argument("--encoding", metavar="NAME", help=ENCODING_HELP)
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
    guard_output(flags)
    tasks = open_model(flags).network(options.adapter).by_name
    as_row = _json_row if flags["format"] == "jsonl" else _text_row

    with input_files(flags["input"], encoding) as paths, text_output(flags["output"]) as write:
        _warn_of_unread_columns(tasks, paths, encoding)
        # A first pass finds a bad line before any output, and before a long wait.
        count = _check_lines(tasks, lines_of(paths, encoding), options)
        lines = lines_of(paths, encoding)
        with tqdm(total=count, unit="line", disable=None, delay=2, leave=False) as bar:
            for _ in range(0, count, _LINES_AT_ONCE):
                scores = _score_lines(tasks, itertools.islice(lines, _LINES_AT_ONCE), options)
                bar.clear()  # The rows may go to the same terminal as the bar.
                write("".join(as_row(score) + "\n" for score in scores))
                bar.update(len(scores))
    return 0


def _warn_of_unread_columns(
    tasks: Mapping[str, "Task"], paths: list[Path], encoding: str | None
) -> None:
    formats = [task.data for task in tasks.values()]
    # A task with a file format of its own takes records, and reads their fields itself.
    if any(data_format.layout for data_format in formats):
        return
    is_pair = next(lines_of(paths, encoding), "").count("\t") == 1
    takes_pairs = any(data_format.parallel for data_format in formats)
    warn_of_tables(paths, encoding, fields=is_pair and takes_pairs)


def _check_lines(
    tasks: Mapping[str, "Task"], lines: Iterable[str], options: GenerateOptions
) -> int:
    """Raise for the first line that the model cannot score. Return the number of lines."""
    from xlm.inference.scoring import scoring_batches

    count = 0
    for line in lines:
        count += 1
        if not line.strip():
            continue
        try:
            scoring_batches(tasks, line.strip(), options)
        except XLMError as error:
            raise DataError(f"input line {count}: {error}") from None
    return count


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
