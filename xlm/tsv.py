"""Writing users' text as a table that `xlm train` reads, and that a spreadsheet opens safely."""

import csv
import io
from collections.abc import Iterable

# A spreadsheet runs a cell that starts with one of these as a formula, in CJK locales also if it
# has full width.
_FORMULA_STARTS = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")


def as_tsv(rows: Iterable[Iterable[str]]) -> str:
    return as_table(rows, "\t")


def as_table(rows: Iterable[Iterable[str]], delimiter: str) -> str:
    table = io.StringIO()
    writer = csv.writer(table, delimiter=delimiter, lineterminator="\n")
    for row in rows:
        writer.writerow(map(_cell, row))
    return table.getvalue()


def _cell(text: str) -> str:
    # Tools such as `cut` ignore quoting, and would split the row at these.
    text = text.replace("\t", " ").replace("\r", " ").replace("\n", " ")
    if text.startswith(_FORMULA_STARTS):
        # After a space, a spreadsheet sees no formula. Our reader trims the space again.
        return " " + text
    return text
