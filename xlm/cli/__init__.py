"""The `xlm` command. Nothing here imports torch until a command runs."""

import errno
import io
import os
import sys
from collections.abc import Sequence

from xlm import __version__
from xlm.cli import check, embed, evaluate, export, generate, report, train, vocab
from xlm.cli.console import reporting
from xlm.cli.parser import Parser
from xlm.errors import XLMError

_COMMANDS = {
    "train": train, "generate": generate, "evaluate": evaluate, "embed": embed, "vocab": vocab,
    "check": check, "report": report, "export": export,
}  # fmt: skip


def build_parser() -> Parser:
    parser = Parser(prog="xlm", description="Pretrain language models on raw text, and use them.")
    parser.add_argument("--version", action="version", version=f"xlm {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.SUMMARY, description=module.SUMMARY)
        module.add_arguments(command)
        command.set_defaults(command=module.run, parser=command)
    return parser


def _write_utf8() -> None:
    """Results are UTF-8 in any locale, and a path that the locale cannot spell keeps its bytes."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper) and (
            stream is sys.stdout or stream.encoding in ("ascii", "utf-8")
        ):
            stream.reconfigure(encoding="utf-8", errors="surrogateescape")


def main(argv: Sequence[str] | None = None) -> int:
    _write_utf8()
    try:
        namespace, unknown = build_parser().parse_known_args(argv)
        arguments = vars(namespace)
        command, parser = arguments.pop("command"), arguments.pop("parser")
        parser.refuse(unknown)
        with reporting():
            status: int = command(arguments)
        sys.stdout.flush()
        return status
    except XLMError as error:
        print(f"xlm: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("\nxlm: interrupted.", file=sys.stderr)
        return 130
    except OSError as error:
        if error.errno not in (errno.EPIPE, errno.ENOSPC, errno.EDQUOT):
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or exiting would retry
        if error.errno == errno.EPIPE:  # as in `xlm generate … | head`
            return 141
        print(f"xlm: error: {error.strerror}. Free some space.", file=sys.stderr)
        return 2
