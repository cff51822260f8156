"""The files of `xlm mine`: two texts go in, and a table of pairs comes out."""

import logging
from collections.abc import Iterable, Sequence

from xlm.check.cleaning import whole_rows
from xlm.data.blocks import Findings
from xlm.data.formats import Source
from xlm.data.languages import UNDETERMINED
from xlm.errors import DataError
from xlm.mine.margin import Mined
from xlm.tsv import as_tsv

log = logging.getLogger(__name__)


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


def mined_table(pairs: Iterable[Mined], languages: Sequence[str]) -> str:
    rows = [[*languages, "margin"]]
    for pair in pairs:
        rows.append([pair.source, pair.target, f"{pair.margin:.4f}"])
    return as_tsv(rows)
