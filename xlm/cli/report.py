"""`xlm report`."""

import logging
from pathlib import Path
from typing import Any

from xlm.cli.output import output_file
from xlm.cli.parser import Parser
from xlm.errors import OptionError, require

log = logging.getLogger(__name__)


def add_arguments(parser: Parser) -> None:
    parser.add_argument("runs", metavar="RUN", nargs="+", help="run folders; they may be running")
    parser.add_argument(
        "--output", metavar="FILE.html",
        help="the page (default: report.html, in the run folder if there is one run)",
    )  # fmt: skip


def run(flags: dict[str, Any]) -> int:
    if flags["output"] and not flags["output"].lower().endswith((".html", ".htm")):
        raise OptionError(f"--output {flags['output']} must end in .html.")
    require("matplotlib", "xlm report", "report")
    from xlm.report.page import page
    from xlm.report.runs import read_runs

    runs = read_runs(flags["runs"])
    output = flags["output"] or str((runs[0].folder if len(runs) == 1 else Path()) / "report.html")
    text = page(runs)
    with output_file(output) as file:
        file.write(text.encode(errors="replace"))
    log.info("Wrote %s.", output)
    return 0
