"""The files of `xlm mine`: two texts go in, and a table of pairs comes out."""

import csv
import io
import logging
from collections.abc import Iterable, Sequence

from xlm.check.cleaning import whole_rows
from xlm.data.blocks import Findings
from xlm.data.formats import Source
from xlm.data.languages import UNDETERMINED
from xlm.errors import DataError
from xlm.mine.margin import Mined

log = logging.getLogger(__name__)

# A spreadsheet runs a cell that starts with one of these as a formula, in CJK locales also if it
# has full width.
_FORMULA_STARTS = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")


def read_texts(sources: Sequence[Source]) -> dict[str, list[str]]:
    """Return the lines of each of the two languages."""
    languages = {source.languages[0] for source in sources}
    has_pairs = any(len(source.languages) > 1 for source in sources)
    if has_pairs or len(languages) != 2 or UNDETERMINED in languages:
        raise DataError("name two texts with their languages, as in --data en=a.txt de=b.txt.")

    texts: dict[str, list[str]] = {}
    for source in sources:
        findings = Findings()
        lines = texts.setdefault(source.languages[0], [])
        for row in whole_rows(source, findings):
            lines.append(row.texts[0])
        for note in findings.describe(source.name, source.paths):
            log.info("%s", note)
    return texts


def as_tsv(pairs: Iterable[Mined], languages: Sequence[str]) -> str:
    """Return a table that `xlm train` reads as pairs, and that a spreadsheet opens safely."""
    table = io.StringIO()
    writer = csv.writer(table, delimiter="\t", lineterminator="\n")
    writer.writerow([*languages, "margin"])
    for pair in pairs:
        writer.writerow([_cell(pair.source), _cell(pair.target), f"{pair.margin:.4f}"])
    return table.getvalue()


def _cell(text: str) -> str:
    # Tools such as `cut` ignore quoting, and would split the row at these.
    text = text.replace("\t", " ").replace("\r", " ").replace("\n", " ")
    if text.startswith(_FORMULA_STARTS):
        # After a space, a spreadsheet sees no formula. Our reader trims the space again.
        return " " + text
    return text
