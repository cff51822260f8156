"""The `xlm` command. Nothing here imports torch until a command runs."""

import errno
import io
import logging
import os
import signal
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from xlm import __version__, registry
from xlm.cli.parser import Parser
from xlm.errors import XLMError, XLMWarning, is_out_of_memory


def build_parser(argv: Sequence[str] | None = None) -> Parser:
    """Build the parser. Given `argv`, import only the command it names and add only its flags."""
    parser = Parser(prog="xlm", description="Pretrain language models on raw text, and use them.")
    parser.add_argument("--version", action="version", version=f"xlm {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, (target, summary) in registry.COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if argv is None or name == next((word for word in argv if word[:1] != "-"), None):
            module, command.argv = registry.load(target), argv or ()
            module.add_arguments(command)
            command.set_defaults(command=module.run, parser=command)
    return parser


def _write_utf8() -> None:
    """Write UTF-8 in any locale. A path that the locale cannot decode keeps its bytes."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper) and (
            stream is sys.stdout or stream.encoding in ("ascii", "utf-8")
        ):
            stream.reconfigure(encoding="utf-8", errors="surrogateescape")


def main(argv: Sequence[str] | None = None) -> int:
    _write_utf8()
    argv = sys.argv[1:] if argv is None else argv
    try:
        namespace, unknown = build_parser(argv).parse_known_args(argv)
        arguments = vars(namespace)
        command, parser = arguments.pop("command"), arguments.pop("parser")
        parser.refuse(unknown)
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
            return 141
        print(f"xlm: error: {error.strerror}. Free some space.", file=sys.stderr)
        return 2


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm  # tqdm.write does not garble a progress bar

        prefix = "Note: " if record.levelno >= logging.WARNING else ""
        with suppress(OSError):  # a closed terminal must not prevent the last checkpoint
            tqdm.write(prefix + record.getMessage(), file=sys.stderr)


@contextmanager
def _logging_to_stderr() -> Iterator[None]:
    log, handler = logging.getLogger("xlm"), _Handler()
    level, shown = log.level, set()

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
