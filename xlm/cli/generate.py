"""`xlm generate`. What needs torch is imported only once it runs, so that --help is quick."""

import itertools
import json
import logging
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from xlm.cli.common import (
    CHECKPOINT_HELP,
    add_input_arguments,
    add_model_arguments,
    add_table_arguments,
    input_files,
    open_model,
    refuse_table_flags,
    table_files,
)
from xlm.cli.output import guard_output, output_file, text_output
from xlm.cli.parser import Parser
from xlm.config import GenerateOptions
from xlm.config.train import check_encoding
from xlm.errors import OptionError, XLMError

if TYPE_CHECKING:
    from xlm.dispatch import Dispatcher
    from xlm.model import Model
    from xlm.tasks.batch import Output

log = logging.getLogger(__name__)

Write = Callable[[str], object]

_BATCHES_AT_ONCE = 16  # read together, so that lines of similar length can share a batch
_OUTPUTS_AT_ONCE = 32_768  # This bounds the memory that a large --num-samples takes.
# JSON allows these in a string, but some readers of JSON Lines take them for newlines.
_ESCAPED_LINE_SEPARATORS = {0x85: r"\u0085", 0x2028: r"\u2028", 0x2029: r"\u2029"}


def add_arguments(parser: Parser) -> None:
    parser.usage = "%(prog)s [--checkpoint CKPT] [--prompt TEXT | --input FILE] [options]"
    model = parser.add_argument_group("Model")
    model.add_argument(
        "--checkpoint",
        default="./checkpoints",
        metavar="CKPT",
        help=f"{CHECKPOINT_HELP} (default: %(default)s)",
    )
    add_model_arguments(model.add_argument)

    files = parser.add_argument_group("Input and output")
    files.add_argument(
        "--prompt", metavar="TEXT", help="one input (default: a prompt loop, or standard input)"
    )
    files.add_argument(
        "--input",
        metavar="FILE",
        help="one input a line or a row of a table; subtitles, HTML, XLIFF or PO to translate; "
        "CoNLL to tag; or a CSV or TSV file whose columns lack names; - is standard input",
    )
    add_input_arguments(files.add_argument)
    files.add_argument("--output", metavar="FILE", help="where to write (default: standard output)")
    files.add_argument(
        "--format",
        choices=("text", "jsonl"),
        default="text",
        help="jsonl adds scores, a translation's confidence, candidates, a target's fields, "
        "labels' probabilities, and a tagger's words and spans (default: %(default)s)",
    )
    parser.add_options(GenerateOptions)
    add_table_arguments(parser.add_argument_group("Naming columns").add_argument)


def run(flags: dict[str, Any]) -> int:
    decoding = {name: value for name, value in flags.items() if name in GenerateOptions.declared()}
    GenerateOptions.each_of(decoding)  # A bad option fails here, before the model is loaded.
    check_encoding(flags["encoding"])
    if flags["prompt"] is not None:
        if flags["input"] is not None:
            raise OptionError("give --prompt or --input, not both.")
        if flags["columns"]:
            raise OptionError("--columns is for a table as --input, and not for --prompt.")
        refuse_table_flags(flags)
    inputs = guard_output(flags, flags.get("glossary"))

    model = open_model(flags)
    dispatcher = model.dispatcher(**decoding)
    as_json = flags["format"] == "jsonl"
    if flags["prompt"] is not None:
        with text_output(flags["output"], inputs) as write:
            _answer_prompt(dispatcher, flags, as_json, write)
    elif flags["input"] is None and sys.stdin.isatty():
        with text_output(flags["output"], inputs) as write:
            _prompt_loop(dispatcher, as_json, write)
    else:
        with input_files(flags["input"] or "-", flags["encoding"]) as paths:
            if _is_document(dispatcher, paths, flags):
                _translate_document(model, paths[0], flags, decoding, inputs)
                return 0
            with text_output(flags["output"], inputs) as write:
                _answer_files(model, dispatcher, paths, flags, as_json, write)
    return 0


# Typed prompts


def _answer_prompt(
    dispatcher: "Dispatcher", flags: dict[str, Any], as_json: bool, write: Write
) -> None:
    # In an ASCII locale, Python hands over the other bytes of an argument undecoded.
    prompt = flags["prompt"].encode(errors="surrogateescape").decode(errors="surrogateescape")
    (outputs,) = dispatcher([prompt])
    goes_to_file = flags["output"] not in (None, "-")
    if goes_to_file and len(outputs) > 1:
        write(_as_lines(outputs, as_json))
    else:
        write(_as_display(outputs, as_json))


def _prompt_loop(dispatcher: "Dispatcher", as_json: bool, write: Write) -> None:
    log.info("Type a prompt. Ctrl-D leaves.")
    while True:
        print("> ", end="", file=sys.stderr, flush=True)
        line = sys.stdin.readline()
        if not line:
            print(file=sys.stderr)
            return
        try:
            (outputs,) = dispatcher([line.rstrip("\n")])
            write(_as_display(outputs, as_json))
        except XLMError as error:
            log.warning("%s", error)


# Documents


def _is_document(dispatcher: "Dispatcher", paths: Sequence[Path], flags: dict[str, Any]) -> bool:
    """Whether a translator is given a file that must keep its form."""
    from xlm.data.converters import binary_converter
    from xlm.documents.formats import START_BYTES, TEXT, format_of
    from xlm.tasks.translation import TranslationLM
    from xlm.textfile import open_bytes

    translators = [task for task in dispatcher.tasks if isinstance(task, TranslationLM)]
    if not any(task.translates for task in translators) or flags["columns"]:
        return False
    for path in paths:
        if binary_converter(path):  # a workbook or Parquet, which is a table
            continue
        with open_bytes(path) as file:
            if format_of(path.name, file.read(START_BYTES)) == TEXT:
                continue
        if len(paths) > 1:
            raise OptionError(f"{path} is a document, so it needs an --input of its own.")
        refuse_table_flags(flags)
        return True
    return False


def _translate_document(
    model: "Model", path: Path, flags: dict[str, Any], decoding: dict[str, Any], inputs: list[Path]
) -> None:
    if flags["format"] == "jsonl":
        rows = model.translate_document(path, encoding=flags["encoding"], details=True, **decoding)
        with text_output(flags["output"], inputs) as write:
            write("".join(_as_json(row) + "\n" for row in rows))
        return
    document = model.translate_document(path, encoding=flags["encoding"], **decoding)
    if flags["output"] in (None, "-"):
        sys.stdout.buffer.write(document)
        return
    with output_file(flags["output"], inputs) as file:
        file.write(document)
    log.info("Wrote %s.", flags["output"])


# Files


def _answer_files(
    model: "Model",
    dispatcher: "Dispatcher",
    paths: Sequence[Path],
    flags: dict[str, Any],
    as_json: bool,
    write: Write,
) -> None:
    from xlm.cli.inputs import prompts_to_answer

    rewritten = _rewrite_files(dispatcher, paths, flags)
    if rewritten is not None:
        for output, text in rewritten:
            write(_as_json(output.row()) + "\n" if as_json else text)
        return

    refuse_table_flags(flags)
    prompts = prompts_to_answer(model, dispatcher.options, paths, flags)
    count = prompts.check(dispatcher.check)
    dispatcher.settle_direction(prompts)
    _answer_lines(dispatcher, prompts, count, as_json, write)


def _rewrite_files(
    dispatcher: "Dispatcher", paths: Sequence[Path], flags: dict[str, Any]
) -> Iterable[tuple["Output", str]] | None:
    """Tag a file of words, or name a table's columns. Return None for one prompt a line.

    Each output comes with its part of the file, in the file's own format.
    """
    from xlm.tables.commands import is_csv_to_name, name_csv_columns
    from xlm.tables.task import TableLM
    from xlm.tag.commands import tag_files
    from xlm.tag.task import Tagger

    for task in dispatcher.tasks:
        if isinstance(task, Tagger):
            sentences = tag_files(
                task, paths, flags["encoding"], dispatcher.options, flags["columns"]
            )
            if sentences is not None:
                return sentences
        if isinstance(task, TableLM) and not flags["columns"]:
            files = table_files(paths, flags)
            if is_csv_to_name(task, files):
                return [name_csv_columns(task, files, dispatcher.options)]
    return None


def _answer_lines(
    dispatcher: "Dispatcher", lines: Iterable[str], count: int, as_json: bool, write: Write
) -> None:
    from tqdm import tqdm

    most_prompts = max(1, _OUTPUTS_AT_ONCE // dispatcher.outputs_per_prompt)
    chunk_size = min(_BATCHES_AT_ONCE * dispatcher.options.batch_size, most_prompts)
    prompts = (_as_prompt(dispatcher, line) for line in lines)
    with tqdm(total=count, unit="line", disable=None, delay=2, leave=False) as bar:
        while True:
            chunk = list(itertools.islice(prompts, chunk_size))
            if not chunk:
                return
            answers = iter(dispatcher([prompt for prompt in chunk if prompt]))
            bar.clear()
            for prompt in chunk:
                # A blank line keeps its place, so that the output lines up with the input.
                outputs = next(answers) if prompt else dispatcher.blank_outputs()
                write(_as_lines(outputs, as_json))
            bar.update(len(chunk))


def _as_prompt(dispatcher: "Dispatcher", line: str) -> str:
    return line if line.strip() and dispatcher.keeps_spacing(line) else line.strip()


# Formatting outputs


def _as_text(output: "Output") -> str:
    if "probability" in output.details:  # a label's
        return f"{output.text}\t{output.details['probability']:.4f}"
    return output.text


def _as_json(row: dict[str, Any]) -> str:
    return json.dumps(row, ensure_ascii=False).translate(_ESCAPED_LINE_SEPARATORS)


def _as_lines(outputs: Sequence["Output"], as_json: bool) -> str:
    """Format each output as exactly one line."""
    from xlm.text.tokenizer import on_one_line

    lines = []
    for output in outputs:
        lines.append(_as_json(output.row()) if as_json else on_one_line(_as_text(output)))
    return "".join(line + "\n" for line in lines)


def _as_display(outputs: Sequence["Output"], as_json: bool) -> str:
    """Format the outputs for a single prompt, with real newlines and each mask's candidates."""
    if as_json:
        return _as_lines(outputs, as_json)
    lines = []
    for output in outputs:
        lines.append(_as_text(output))
        for number, candidates in enumerate(output.details.get("candidates", ()), start=1):
            shown = [f"{item['token']!r} {item['probability']:.1%}" for item in candidates]
            lines.append(f"  mask {number}: {', '.join(shown)}")
    return "".join(line + "\n" for line in lines)
