"""`xlm align`."""

import json
import logging
import re
from typing import TYPE_CHECKING, Any

from xlm.align.options import AlignCommandOptions
from xlm.cli.common import (
    CHECKPOINT_HELP,
    add_model_arguments,
    add_reading_arguments,
    input_files,
    named_sources,
    open_model,
    options_in,
)
from xlm.cli.output import guard_output, text_output
from xlm.cli.parser import Parser
from xlm.errors import DataError, OptionError

if TYPE_CHECKING:
    from xlm.data.formats import Source

log = logging.getLogger(__name__)

_LONE_QUOTE = re.compile(r'(?:^|\t)"(?:\t|$| [^=+@-])')  # at the start of a cell


def add_arguments(parser: Parser) -> None:
    parser.usage = "%(prog)s CKPT --data PAIRS [--output FILE] [--gold FILE] [options]"
    add = parser.add_argument
    add("checkpoint", metavar="CKPT", help=CHECKPOINT_HELP)
    add("--data", nargs="+", action="extend", required=True, metavar="PAIRS",
        help="sentence pairs, named as for --train; words are split at spaces")  # fmt: skip
    add("--output", metavar="FILE", help="where to write a line of i-j links for each pair, "
        "counted from 0 (default: standard output, unless --gold prints scores there)")  # fmt: skip
    add_reading_arguments(parser)
    parser.add_options(AlignCommandOptions)
    add_model_arguments(parser.add_argument_group("Model").add_argument)


def run(flags: dict[str, Any]) -> int:
    options, output = options_in(flags, AlignCommandOptions), flags["output"]
    if flags["json"] and not options.gold:
        raise OptionError(
            "--json prints the scores against --gold. Name that file, or omit --json."
        )
    with named_sources(flags, pairs=True) as find:
        sources = find(flags["data"])
        if len(sources) > 1 or len(sources[0].languages) != 2:
            raise DataError(
                "--data must be the pairs of two languages: a table (en,de=pairs.tsv), lines of "
                "`source ||| target`, or two aligned files (en,de=test.en,test.de)."
            )
        guard_output(flags, *sources[0].paths, options.gold)
        pairs, languages = _pairs(sources[0]), sources[0].languages

    from tqdm import tqdm

    from xlm.align.aligner import Aligner, Scorer
    from xlm.data.languages import UNNAMED_PAIR

    scorer = None
    if options.gold:
        with input_files(options.gold, flags.get("encoding")) as (path, *others):
            if others:
                raise OptionError(f"--gold {options.gold} names several files. Name one.")
            scorer = Scorer(pairs, path, options.gold_base, "-".join(languages))
    network = open_model(flags).network(options.adapter)
    aligner, found = Aligner(network, options, () if languages == UNNAMED_PAIR else languages), []
    shown = tqdm(aligner(pairs), total=len(pairs), unit="pair", disable=None, delay=2, leave=False)
    with text_output(output) as write:
        for links in shown:
            found += [links] if scorer else []
            if output or not scorer:
                write(" ".join(f"{i}-{j}" for i, j in links) + "\n")
    if scorer:
        scores = scorer(found)
        print(json.dumps(scores) if flags["json"] else _readable(scores))
    return 0


def _pairs(source: "Source") -> list[tuple[str, str]]:
    """Return the pairs, with a blank one for each blank line, so that the links keep in step."""
    from xlm.data.blocks import Findings
    from xlm.data.files import read_lines
    from xlm.data.reader import JOINED_LINES, read_source

    findings, rows = Findings(), dict[tuple[int, int], tuple[str, str]]()
    for block in read_source(source, findings):
        places = ((block.file, line) for line in block.lines)
        rows.update(zip(places, zip(*block.sides, strict=True), strict=True))
    for reason, ((file, line, text), *_) in findings.examples.items():
        raise DataError(
            f"{source.paths[file]}, line {line} ({reason}): {text!r}. Repair it, or the links "
            "after it would be out of step."
        )
    for note in findings.describe(source.name, source.paths):
        log.info("%s", note)
    spans_lines = any(note.startswith(JOINED_LINES) for _, note in findings.notes)
    for file in {file for file, _ in rows}:
        path = source.paths[file]
        for number, text in enumerate(read_lines(path, source.file_layout(file)), 1):
            lone = _LONE_QUOTE.findall(text) if source.kind == "table" and "\t" in text else ()
            if lone and "".join(rows.get((file, number), ())).count('"') < text.count('"'):
                raise DataError(
                    f"{path}, line {number}: a quotation mark could be a word, or a spreadsheet's. "
                    "Give two aligned files, or lines of `source ||| target`."
                )
            if not text.strip().strip("|,;") and not spans_lines:
                rows.setdefault((file, number), ("", ""))
    return [rows[place] for place in sorted(rows)]


def _readable(scores: dict[str, float]) -> str:
    subject = next(iter(scores)).rpartition("/")[0]
    aer, precision, recall, floor = scores.values()
    return (
        f"{subject}  AER {aer:.1%} (the diagonal: {floor:.1%}), precision {precision:.1%}, "
        f"recall {recall:.1%}"
    )
