"""`xlm report`: write one page with the curves, scores and samples of runs."""

import logging
from typing import Any

from xlm.cli.output import output_file
from xlm.cli.parser import Parser
from xlm.errors import OptionError, require
from xlm.paths import user_path

log = logging.getLogger(__name__)

_DEFAULT_NAME = "report.html"


def add_arguments(parser: Parser) -> None:
    parser.add_argument("runs", metavar="RUN", nargs="+", help="run folders; they may be running")
    parser.add_argument(
        "--output",
        metavar="FILE.html",
        help=f"the page (default: {_DEFAULT_NAME}, in the run folder if there is one run)",
    )


def run(flags: dict[str, Any]) -> int:
    output = flags["output"]
    if output and not output.lower().endswith((".html", ".htm")):
        raise OptionError(f"--output {output} must end in .html.")
    require("matplotlib", "xlm report", "report")

    from xlm.checkpoint import refuse_replacing_data
    from xlm.report.page import page
    from xlm.report.runs import read_runs

    runs = read_runs(flags["runs"])
    if not output:
        output = str(runs[0].folder / _DEFAULT_NAME) if len(runs) == 1 else _DEFAULT_NAME
    sources = []
    for reported in runs:
        refuse_replacing_data(user_path(output), reported.folder)
        sources += reported.files
    with output_file(output, sources) as file:
        # A folder's name may hold bytes that are not UTF-8.
        file.write(page(runs).encode(errors="replace"))
    log.info("Wrote %s.", output)
    return 0
