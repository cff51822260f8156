"""The `xlm` command. Nothing here imports torch until a command runs."""

import errno
import importlib
import io
import logging
import os
import signal
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from tqdm import tqdm

from xlm import __version__, registry
from xlm.cli.parser import Parser
from xlm.errors import XLMError, XLMWarning, is_out_of_memory


def build_parser(argv: Sequence[str] | None = None) -> Parser:
    """Build the parser. Given `argv`, import only the command it names and add only its flags."""
    parser = Parser(prog="xlm", description="Pretrain language models on raw text, and use them.")
    parser.add_argument("--version", action="version", version=f"xlm {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in registry.COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if argv is None or name == _command_in(argv):
            module = importlib.import_module(f"xlm.cli.{name}")
            command.argv = argv or ()
            module.add_arguments(command)
            command.set_defaults(command=module.run, parser=command)
    return parser


def _command_in(argv: Sequence[str]) -> str | None:
    for word in argv:
        if not word.startswith("-"):
            return word
    return None


def _write_utf8() -> None:
    """Write UTF-8 in any locale. A path that the locale cannot decode keeps its bytes."""
    for stream in (sys.stdout, sys.stderr):
        if not isinstance(stream, io.TextIOWrapper):
            continue
        # Results are always UTF-8. Notes are read on the terminal, which may have its own encoding.
        if stream is sys.stdout or stream.encoding in ("ascii", "utf-8"):
            stream.reconfigure(encoding="utf-8", errors="surrogateescape")


def main(argv: Sequence[str] | None = None) -> int:
    _write_utf8()
    argv = sys.argv[1:] if argv is None else argv
    try:
        namespace, unknown = build_parser(argv).parse_known_args(argv)
        arguments = vars(namespace)
        command = arguments.pop("command")
        arguments.pop("parser").refuse(unknown)
        with _logging_to_stderr():
            status: int = command(arguments)
        sys.stdout.flush()
        return status
    except XLMError as error:
        print(f"xlm: error: {error}", file=sys.stderr)
        return 2
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        print(
            "xlm: error: out of memory. Where a model runs, use a smaller --batch-size, which "
            "gives the same result, a smaller --beam, --precision bfloat16 or float16, or "
            "--device cpu in place of a small GPU.",
            file=sys.stderr,
        )
        return 2
    except KeyboardInterrupt as stop:
        print("\nxlm: interrupted.", file=sys.stderr)
        return 128 + int(getattr(stop, "number", signal.SIGINT))
    except OSError as error:
        if error.errno not in (errno.EPIPE, errno.ENOSPC, errno.EDQUOT):
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or exiting would retry
        if error.errno == errno.EPIPE:  # as in `xlm generate … | head`
            return 141  # a shell's status for a death by SIGPIPE
        print(f"xlm: error: {error.strerror}. Free some space.", file=sys.stderr)
        return 2


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Note: " if record.levelno >= logging.WARNING else ""
        with suppress(OSError):  # a closed terminal must not prevent the last checkpoint
            # Unlike print, this does not garble a progress bar.
            tqdm.write(prefix + record.getMessage(), file=sys.stderr)


@contextmanager
def _logging_to_stderr() -> Iterator[None]:
    log = logging.getLogger("xlm")
    level = log.level
    handler = _Handler()
    shown: set[str] = set()  # a warning may come up for every line of a file

    def show(message: Warning | str, *_: Any, **__: Any) -> None:
        if str(message) not in shown:
            shown.add(str(message))
            log.warning("%s", message)

    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always", XLMWarning)
            warnings.showwarning = show
            yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
