"""Reading the pairs to align.

Links are written a line for each line of the input, and count its words. So where training would
drop a row or guess at a quotation mark, this raises an error.
"""

import logging
import re
from collections.abc import Sequence
from pathlib import Path

from xlm.data.blocks import Findings
from xlm.data.files import read_lines
from xlm.data.formats import TABLE, Source
from xlm.data.reader import JOINED_LINES, read_source
from xlm.errors import DataError
from xlm.text.tokenizer import checked

log = logging.getLogger(__name__)

Pair = tuple[str, str]

# Every word is compared with every word of the other side, and the HMM's time grows with the cube
# of the length. A pair of this size takes it under a second.
MOST_WORDS = 1000
# This leaves room for that many long words, and keeps out a text that has no spaces.
MOST_CHARACTERS = 10_000

# A quotation mark that starts a cell and stands alone, as a word of tokenized text does. One that
# is followed by a space and a formula's first character is how `xlm mine` quotes a cell.
_LONE_QUOTE = re.compile(r'(?:^|\t)"(?:\t|$| [^=+@-])')
# A blank row of a table still has these between its cells.
_DELIMITERS = "|,;"


def read_pairs(source: Source) -> list[Pair]:
    """Return the pairs, with a blank one for each blank line, so that the links keep in step."""
    findings = Findings()
    pairs_by_file: dict[int, dict[int, Pair]] = {}  # by file, and then by line number
    for block in read_source(source, findings):
        pairs_by_line = pairs_by_file.setdefault(block.file, {})
        for line, first, second in zip(block.lines, *block.sides, strict=True):
            pairs_by_line[line] = (first, second)
    _refuse_dropped_rows(source, findings)
    for note in findings.describe(source.name, source.paths):
        log.info("%s", note)

    # Where cells hold line breaks, a blank line may be part of a cell, and is no row.
    rows_span_lines = any(note.startswith(JOINED_LINES) for _, note in findings.notes)
    pairs = []
    for file, pairs_by_line in sorted(pairs_by_file.items()):
        path = source.paths[file]
        layout = source.file_layout(file)
        for line, text in enumerate(read_lines(path, layout), start=1):
            if source.kind == TABLE:
                _refuse_lost_quote(path, line, text, pairs_by_line.get(line, ("", "")))
            is_blank = not text.strip().strip(_DELIMITERS)
            if is_blank and line > layout.header_line and not rows_span_lines:
                pairs_by_line.setdefault(line, ("", ""))
        for line in sorted(pairs_by_line):
            pairs.append(pairs_by_line[line])
    refuse_long_pairs(pairs)
    return pairs


def refuse_long_pairs(pairs: Sequence[Pair]) -> None:
    for number, pair in enumerate(pairs, start=1):
        for text in map(checked, pair):
            words = len(text.split())
            if words > MOST_WORDS or len(text) > MOST_CHARACTERS:
                raise DataError(
                    f"pair {number:,} has a side of {words:,} word(s) and {len(text):,} "
                    f"characters. The limit for aligning is {MOST_WORDS:,} words and "
                    f"{MOST_CHARACTERS:,} characters. Split it into pairs of sentences."
                )


def _refuse_dropped_rows(source: Source, findings: Findings) -> None:
    for reason, examples in findings.examples.items():
        file, line, text = examples[0]
        raise DataError(
            f"{source.paths[file]}, line {line} ({reason}): {text!r}. Repair it, or run "
            "`xlm clean` first. Otherwise the links after it would be out of step."
        )


def _refuse_lost_quote(path: Path, line: int, text: str, pair: Pair) -> None:
    """Raise if reading `text` as `pair` removed a quotation mark that may have been a word."""
    if "\t" not in text or not _LONE_QUOTE.search(text):
        return
    if "".join(pair).count('"') < text.count('"'):
        raise DataError(
            f"{path}, line {line}: a quotation mark could be a word, or a spreadsheet's. "
            "Give two aligned files, or lines of `source ||| target`."
        )
