"""Sheets as the reader's blocks."""

import hashlib
import itertools
from collections.abc import Iterator

from xlm.data.blocks import BLOCK_CHARACTERS, LONGEST_PIECE, Block, pieces_of, refuse_bad_rows
from xlm.data.findings import Findings
from xlm.data.sheet_files import read_parts
from xlm.data.sheets import Sheet
from xlm.data.sources import Source

_PARTS_HELD_TOGETHER = 10  # of a sheet; all of a huge one would be too much to hold out


def sheet_blocks(source: Source, file: int, findings: Findings) -> Iterator[Block]:
    """A part's text is one long sentence. Sheets with the same cells are held out together."""
    waiting: list[tuple[int, str, bool, bool, str, tuple[Sheet, int] | None]] = []

    def block() -> Block:
        lines, texts, starts, ends, keys, sheets = zip(*waiting, strict=True)
        return Block(file, lines, [texts], starts, ends, keys=keys, sheets=sheets)

    path, options = source.paths[file], source.options
    good, bad, first_bad, key = 0, 0, "", ""
    for number, found in read_parts(path, options.encoding, options.column_names, file, findings):
        if isinstance(found, str):
            bad, first_bad = bad + 1, first_bad or f"line {number} ({found})"
            if bad > max(1000, good):
                break
            continue
        part, place = found
        good += place == 0
        cells = " ".join(filter(None, itertools.chain(part.header, *part.rows)))
        if place % _PARTS_HELD_TOGETHER == 0:
            key = hashlib.blake2b(cells.encode(), digest_size=16).hexdigest()
        pieces = list(pieces_of(f"{part.context} {cells}".strip()))
        for n, piece in enumerate(pieces):
            sheet = None if n else (part, good)
            waiting.append((number, piece, not n, n == len(pieces) - 1, key, sheet))
        if len(waiting) * LONGEST_PIECE >= BLOCK_CHARACTERS:
            yield block()
            waiting = []
    way_out = 'Write one table a line, as {"context": …, "header": […], "rows": [[…], …]}.'
    refuse_bad_rows(path, good, bad, first_bad, way_out)
    if waiting:
        yield block()
