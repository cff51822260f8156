"""`xlm generate`."""

import itertools
import json
import logging
import sys
from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

from xlm.cli.common import (
    CHECKPOINT_HELP,
    add_model_arguments,
    add_table_arguments,
    input_files,
    lines_of,
    open_model,
    refuse_table_flags,
    warn_of_tables,
)
from xlm.cli.output import guard_output, text_output
from xlm.cli.parser import Parser
from xlm.config import GenerateOptions
from xlm.config.train import ENCODING_HELP, check_encoding
from xlm.errors import DataError, OptionError, XLMError

if TYPE_CHECKING:
    from xlm.inference.dispatch import Dispatcher
    from xlm.tasks.batch import Output

log = logging.getLogger(__name__)

_BATCHES_AT_ONCE = 16  # read together, so that lines of similar length can share a batch
_OUTPUTS_AT_ONCE = 1 << 15


def add_arguments(parser: Parser) -> None:
    parser.usage = "%(prog)s [--checkpoint CKPT] [--prompt TEXT | --input FILE] [options]"
    add = parser.add_argument_group("Model").add_argument
    add("--checkpoint", default="./checkpoints", metavar="CKPT",
        help=f"{CHECKPOINT_HELP} (default: %(default)s)")  # fmt: skip
    add_model_arguments(add)
    add = parser.add_argument_group("Input and output").add_argument
    add("--prompt", metavar="TEXT", help="one input (default: a prompt loop, or standard input)")
    add("--input", metavar="FILE", help="one input a line, a record or a table as JSON; CoNLL "
        "to tag; or a CSV or TSV file whose columns lack names; - is standard input")  # fmt: skip
    add("--encoding", metavar="NAME", help=ENCODING_HELP)
    add("--output", metavar="FILE", help="where to write (default: standard output)")
    add("--format", choices=("text", "jsonl"), default="text",
        help="jsonl adds scores, candidates, a target's fields, labels' probabilities, and a "
        "tagger's words and spans (default: %(default)s)")  # fmt: skip
    parser.add_options(GenerateOptions)
    add_table_arguments(parser.add_argument_group("Naming columns").add_argument)


def run(flags: dict[str, Any]) -> int:
    decoding = {name: value for name, value in flags.items() if name in GenerateOptions.declared()}
    options = GenerateOptions.each_of(decoding)[0]
    check_encoding(flags["encoding"])
    if flags["prompt"] is not None and flags["input"] is not None:
        raise OptionError("give --prompt or --input, not both.")
    if flags["prompt"] is not None:
        refuse_table_flags(flags)
    guard_output(flags)
    respond, as_json = open_model(flags)._dispatcher(decoding), flags["format"] == "jsonl"
    with text_output(flags["output"]) as write:
        if flags["prompt"] is not None:
            # In an ASCII locale, Python hands over the other bytes of an argument undecoded.
            typed = flags["prompt"].encode(errors="surrogateescape")
            (outputs,) = respond([typed.decode(errors="surrogateescape")])
            is_list = len(outputs) > 1 and flags["output"] not in (None, "-")
            write((_as_lines if is_list else _as_display)(outputs, as_json))
        elif flags["input"] is None and sys.stdin.isatty():
            _prompt_loop(respond, as_json, write)
        else:
            with input_files(flags["input"] or "-", flags["encoding"]) as paths:
                answers = (task.generate_file(paths, flags, options) for task in respond.tasks)
                if parts := next(filter(None, answers), None):
                    for output, text in parts:
                        write(_as_json(output) + "\n" if as_json else text)
                else:
                    refuse_table_flags(flags)
                    longest = max(task.data_format().longest_line for task in respond.tasks)
                    read = partial(lines_of, paths, flags["encoding"], longest)
                    first = next(filter(str.strip, read()), "")
                    if not any(task.priority(first) > 0 for task in respond.tasks):
                        fields = any(task.data_format().has_fields for task in respond.tasks)
                        warn_of_tables(paths, flags["encoding"], fields or "<mask>" in first)
                    _answer_lines(respond, read, options.batch_size, as_json, write)
    return 0


def _answer_lines(
    respond: "Dispatcher",
    read: Callable[[], Iterable[str]],
    batch_size: int,
    as_json: bool,
    write: Callable[[str], object],
) -> None:
    from tqdm import tqdm

    count = 0
    for count, line in enumerate(read(), start=1):  # validate first, so that a bad line fails early
        try:
            if line.strip():
                respond.check(line.strip())
        except XLMError as error:
            raise DataError(f"input line {count}: {error}") from None
    lines = map(str.strip, read())
    with tqdm(total=count, unit="line", disable=None, delay=2, leave=False) as bar:
        size = max(1, min(_BATCHES_AT_ONCE * batch_size, _OUTPUTS_AT_ONCE // respond.outputs))
        while chunk := list(itertools.islice(lines, size)):
            answers = iter(respond([line for line in chunk if line]))
            bar.clear()
            for line in chunk:
                write(
                    _as_lines(next(answers) if line else [respond.blank] * respond.outputs, as_json)
                )
            bar.update(len(chunk))


def _prompt_loop(respond: "Dispatcher", as_json: bool, write: Callable[[str], object]) -> None:
    log.info("Type a prompt. Ctrl-D leaves.")
    while True:
        print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            print(file=sys.stderr)
            return
        try:
            write(_as_display(respond([line.rstrip("\n")])[0], as_json))
        except XLMError as error:
            log.warning("%s", error)


def _as_text(output: "Output") -> str:
    probability = output.details.get("probability")
    return output.text if probability is None else f"{output.text}\t{probability:.4f}"


def _as_json(output: "Output") -> str:
    row = json.dumps({output.kind: output.text, **output.details}, ensure_ascii=False)
    # Escape the Unicode line separators, which some readers treat as newlines.
    return row.translate({code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)})


def _as_lines(outputs: list["Output"], as_json: bool) -> str:
    from xlm.text.tokenizer import on_one_line

    return "".join((_as_json(o) if as_json else on_one_line(_as_text(o))) + "\n" for o in outputs)


def _as_display(outputs: list["Output"], as_json: bool) -> str:
    """Format the outputs for a single prompt, with real newlines and each mask's candidates."""
    lines = []
    for output in outputs:
        lines.append(_as_json(output) if as_json else _as_text(output))
        for number, mask in enumerate(() if as_json else output.details.get("candidates", ()), 1):
            listed = (f"{each['token']!r} {each['probability']:.1%}" for each in mask)
            lines.append(f"  mask {number}: {', '.join(listed)}")
    return "".join(line + "\n" for line in lines)
