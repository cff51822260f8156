"""`xlm generate`."""

import argparse
import itertools
import json
import logging
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from xlm.atomic import replacing, writing_to
from xlm.cli.parser import Parser
from xlm.config import GenerateOptions
from xlm.config.train import check_encoding
from xlm.errors import DataError, OptionError, XLMError

if TYPE_CHECKING:
    from xlm.model import Responder
    from xlm.tasks.batch import Output

SUMMARY = "Continue text, fill masks or translate: whatever a checkpoint was trained for."

log = logging.getLogger(__name__)

_BATCHES_AT_ONCE = 16  # read together, so that lines of like length can share a batch


def add_arguments(parser: Parser) -> None:
    parser.usage = "%(prog)s [--checkpoint CKPT] [--prompt TEXT | --input FILE] [options]"
    add = parser.add_argument_group("Model").add_argument
    add("--checkpoint", default="./checkpoints", metavar="CKPT",
        help="a checkpoint, a run folder's best, or a Hugging Face folder or name "
        "(default: %(default)s)")  # fmt: skip
    add("--task", help="repeat a custom task's name, to allow importing its module")
    add("--device", default="auto", help="auto, cpu, cuda or cuda:N (default: %(default)s)")
    add("--gpu", action=argparse.BooleanOptionalAction, default=False,
        help="require a GPU (default: off)")  # fmt: skip
    add("--threads", type=int, metavar="N", help="CPU threads (default: torch's choice)")
    add = parser.add_argument_group("Input and output").add_argument
    add("--prompt", metavar="TEXT", help="one input (default: a prompt loop, or standard input)")
    add("--input", metavar="FILE", help="one input a line; - is standard input")
    add("--encoding", metavar="NAME", help="of --input, if not UTF-8 or UTF-16 (default: detected)")
    add("--output", metavar="FILE", help="where to write (default: standard output)")
    add("--format", choices=("text", "jsonl"), default="text",
        help="jsonl adds scores and candidates (default: %(default)s)")  # fmt: skip
    parser.add_options(GenerateOptions)


def run(flags: dict[str, Any]) -> int:
    options = GenerateOptions.of(
        {k: v for k, v in flags.items() if k in GenerateOptions.declared()}
    )
    check_encoding(flags["encoding"])
    if flags["prompt"] is not None and flags["input"] is not None:
        raise OptionError("give --prompt or --input, not both.")
    given, output = (Path(flags[name] or "-").expanduser() for name in ("input", "output"))
    if given.is_file() and output.is_file() and given.samefile(output):
        raise OptionError(f"--output would replace the input, {given}. Name another file.")
    if flags["threads"] is not None and flags["threads"] < 1:
        raise OptionError("--threads must be at least 1.")
    import torch

    from xlm.model import Responder, load
    from xlm.nn.device import pick_device

    if flags["threads"]:
        torch.set_num_threads(flags["threads"])
    device = pick_device(flags["device"], require_gpu=flags["gpu"])
    respond = Responder(load(flags["checkpoint"], device=str(device), task=flags["task"]), options)
    as_json = flags["format"] == "jsonl"
    with _destination(flags["output"]) as write:
        if flags["prompt"] is not None:
            # In an ASCII locale, Python hands over the other bytes of an argument undecoded.
            typed = flags["prompt"].encode(errors="surrogateescape")
            write(_shown(respond([typed.decode(errors="surrogateescape")])[0], as_json))
        elif flags["input"] is None and sys.stdin.isatty():
            _prompt_loop(respond, as_json, write)
        else:
            with _input_lines(flags["input"] or "-", flags["encoding"]) as read:
                _answer_lines(respond, read, options, as_json, write)
    return 0


@contextmanager
def _destination(name: str | None) -> Iterator[Callable[[str], object]]:
    if name is None or name == "-":
        yield lambda text: print(text, end="", flush=True)
        return
    path = Path(name).expanduser()
    with writing_to(path), ExitStack() as stack:
        path.parent.mkdir(parents=True, exist_ok=True)
        # A device or a pipe is written in place; a file appears only once it is complete.
        in_place = path.exists() and not path.is_file()
        file = stack.enter_context(path.open("wb") if in_place else replacing(path.resolve()))
        yield lambda text: file.write(text.encode())


@contextmanager
def _input_lines(name: str, encoding: str | None) -> Iterator[Callable[[], Iterable[str]]]:
    from xlm.data.cache import copy_pipe, is_pipe
    from xlm.data.encoding import detect_form
    from xlm.data.files import find_files
    from xlm.data.lines import read_lines

    with tempfile.TemporaryDirectory() as scratch:
        if is_pipe(name):
            paths = [Path(scratch) / "input"]
            copy_pipe(name, paths[0])
        else:
            paths = find_files(name)
        for path in paths:
            if note := detect_form(path, encoding).note:
                log.warning("%s: %s", path, note)
        yield lambda: (line for path in paths for line in read_lines(path, encoding))


def _answer_lines(
    respond: "Responder",
    read: Callable[[], Iterable[str]],
    options: GenerateOptions,
    as_json: bool,
    write: Callable[[str], object],
) -> None:
    from tqdm import tqdm

    from xlm.tasks.batch import Output
    from xlm.text.tokenizer import on_one_line

    count = 0
    for count, line in enumerate(read(), start=1):  # so that a bad last line does not cost an hour
        try:
            if line.strip():
                respond.check(line.strip())
        except XLMError as error:
            raise DataError(f"input line {count}: {error}") from None
    lines = map(str.strip, read())
    with tqdm(total=count, unit="line", disable=None, delay=2, leave=False) as bar:
        while chunk := list(itertools.islice(lines, _BATCHES_AT_ONCE * options.batch_size)):
            answers = iter(respond([line for line in chunk if line]))
            bar.clear()
            for line in chunk:
                for output in next(answers) if line else [Output("")] * options.num_samples:
                    write((_as_json(output) if as_json else on_one_line(output.text)) + "\n")
            bar.update(len(chunk))


def _prompt_loop(respond: "Responder", as_json: bool, write: Callable[[str], object]) -> None:
    log.info("Type a prompt. Ctrl-D leaves.")
    while True:
        print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            print(file=sys.stderr)
            return
        try:
            write(_shown(respond([line.rstrip("\n")])[0], as_json))
        except XLMError as error:
            log.warning("%s", error)


def _as_json(output: "Output") -> str:
    row = json.dumps({"text": output.text, **output.details}, ensure_ascii=False)
    # Some readers take these for line ends.
    return row.translate({code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)})


def _shown(outputs: list["Output"], as_json: bool) -> str:
    """The answer to a single prompt, which has room for newlines and candidates."""
    lines = []
    for output in outputs:
        lines.append(_as_json(output) if as_json else output.text)
        for number, mask in enumerate(() if as_json else output.details.get("candidates", ()), 1):
            listed = (f"{each['token']!r} {each['probability']:.1%}" for each in mask)
            lines.append(f"  mask {number}: {', '.join(listed)}")
    return "".join(line + "\n" for line in lines)
