"""`xlm score`."""

import itertools
import json
from typing import Any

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

_LINES_AT_ONCE = 512


def add_arguments(parser: Parser) -> None:
    parser.usage = "%(prog)s CKPT --input FILE [options]"
    add = parser.add_argument
    add("checkpoint", metavar="CKPT", help=CHECKPOINT_HELP)
    add("--input", required=True, metavar="FILE",
        help="one text, source<TAB>target or record a line; - is standard input")  # fmt: skip
    add("--encoding", metavar="NAME", help=ENCODING_HELP)
    add("--output", metavar="FILE", help="where to write (default: standard output)")
    add("--format", choices=("text", "jsonl"), default="text",
        help="jsonl adds the tokens and the perplexity (default: %(default)s)")  # fmt: skip
    parser.add_options(GenerateOptions, only=("to", "lang", "adapter", "template", "batch_size"))
    add_model_arguments(parser.add_argument_group("Model").add_argument)


def run(flags: dict[str, Any]) -> int:
    options, encoding = options_in(flags, GenerateOptions), flags["encoding"]
    check_encoding(encoding)
    guard_output(flags)
    tasks = open_model(flags).network(options.adapter).by_name

    from tqdm import tqdm

    from xlm.inference.scoring import score_texts, scoring_batches

    with input_files(flags["input"], encoding) as paths, text_output(flags["output"]) as write:
        formats = [task.data for task in tasks.values()]
        if not any(each.layout for each in formats):
            is_pair = next(lines_of(paths, encoding), "").count("\t") == 1
            warn_of_tables(paths, encoding, is_pair and any(each.parallel for each in formats))
        count = 0
        for count, line in enumerate(lines_of(paths, encoding), start=1):  # to fail early
            try:
                if line.strip():
                    scoring_batches(tasks, line.strip(), options)
            except XLMError as error:
                raise DataError(f"input line {count}: {error}") from None
        lines = map(str.strip, lines_of(paths, encoding))
        with tqdm(total=count, unit="line", disable=None, delay=2, leave=False) as bar:
            while chunk := list(itertools.islice(lines, _LINES_AT_ONCE)):
                scores = score_texts(tasks, list(filter(None, chunk)), options)
                rows = [_row(next(scores) if line else None, flags["format"]) for line in chunk]
                bar.clear()
                write("".join(f"{row}\n" for row in rows))
                bar.update(len(chunk))
    return 0


def _row(score: Any, style: str) -> str:
    """A blank line has no score, and keeps its place."""
    if style == "text":
        return f"{score.log_probability:.4f}" if score else ""
    names = "log_probability", "tokens", "perplexity"
    return json.dumps({name: getattr(score, name, None) for name in names})
