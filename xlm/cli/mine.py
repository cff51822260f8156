"""`xlm mine`."""

import logging
import re
from typing import Any

from xlm.cli.common import (
    CHECKPOINT_HELP,
    add_model_arguments,
    named_sources,
    open_model,
    options_in,
)
from xlm.cli.output import guard_output, text_output
from xlm.cli.parser import Parser
from xlm.config import TrainOptions
from xlm.errors import DataError, OptionError
from xlm.mine.options import MineOptions
from xlm.paths import shell_line

log = logging.getLogger(__name__)


def add_arguments(parser: Parser) -> None:
    parser.usage = "%(prog)s CKPT --data LANG=FILE LANG=FILE --output PAIRS.tsv [options]"
    add = parser.add_argument
    add("checkpoint", metavar="CKPT", help=CHECKPOINT_HELP)
    add("--data", nargs="+", action="extend", required=True, metavar="DATA",
        help="text in two languages, a sentence a line, named as for --train")  # fmt: skip
    add("--output", metavar="PAIRS.tsv", help="where to write the pairs and their margins, the "
        "best first (default: standard output)")  # fmt: skip
    parser.add_options(TrainOptions, only=("columns", "encoding"))
    parser.add_options(MineOptions)
    add_model_arguments(parser.add_argument_group("Model").add_argument)


def run(flags: dict[str, Any]) -> int:
    from xlm.check.cleaning import whole_rows
    from xlm.data.blocks import Findings
    from xlm.data.languages import UNDETERMINED

    options, output = options_in(flags, MineOptions), flags["output"]
    if re.search(r"(?i)\.(csv|jsonl?|ndjson|parquet|xlsx|gz|bz2|xz|zst)$", output or ""):
        raise OptionError(f"--output {output}: the pairs are text with tabs, so name it .tsv.")
    texts: dict[str, list[str]] = {}
    with named_sources(flags, pairs=False) as find:
        sources = find(flags["data"])
        names = {source.languages for source in sources}
        if sorted(map(len, names)) != [1, 1] or (UNDETERMINED,) in names:
            raise DataError("name two texts with their languages, as in --data en=a.txt de=b.txt.")
        guard_output(flags, *(path for source in sources for path in source.paths))
        for source in sources:
            findings = Findings()
            lines = (text for _, _, (text,) in whole_rows(source, findings))
            texts.setdefault(source.languages[0], []).extend(lines)
            for note in findings.describe(source.name, source.paths):
                log.info("%s", note)

    from xlm.mine.margin import mine

    network = open_model(flags).network(options.adapter)
    pairs = mine(network, list(texts.values()), options, list(texts))
    sizes = " and ".join(f"{len(lines):,}" for lines in texts.values())
    if not pairs:
        raise DataError(
            f"no pair among {sizes} lines has a margin of {options.threshold:g}. Lower "
            "--threshold, or use a model that knows both languages."
        )
    with text_output(output) as write:
        write("\t".join([*texts, "margin"]) + "\n")
        for pair in pairs:
            write(f"{_cell(pair.source)}\t{_cell(pair.target)}\t{pair.margin:.4f}\n")
    log.info("Found %s pairs among %s lines.", f"{len(pairs):,}", sizes)
    if copies := sum(pair.source == pair.target for pair in pairs):
        log.warning(
            "%s of them have one text on both sides; `xlm clean` drops those.", f"{copies:,}"
        )
    if output not in (None, "-"):
        log.info("Train with: %s", shell_line(["--train", f"{','.join(texts)}={output}"]))
    return 0


def _cell(text: str) -> str:
    """Quote as a spreadsheet does. After a space, which readers trim, it sees no formula."""
    text = re.sub("[\t\r]", " ", text)
    if '"' in text:
        return '"' + " " * (text[0] in "=+-@") + text.replace('"', '""') + '"'
    return " " * (text[0] in "=+-@") + text
