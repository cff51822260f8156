"""Which row of a spreadsheet is its header, when that may lack names and titles stand above it."""

import itertools
from collections import Counter
from collections.abc import Sequence

from xlm.data.sheets import has_value, holds_numbers, is_number
from xlm.text.tokenizer import MASK

_LONGEST_NAME = 4  # words; a longer lone cell is a title


def filled_width(cells: Sequence[str]) -> int:
    return max((place for place, cell in enumerate(cells, start=1) if cell.strip()), default=0)


def find_header(rows: Sequence[list[str]]) -> int:
    """A spreadsheet pads titles to the table's width, so the row below one has to tell."""
    width, filled = Counter(map(len, rows)).most_common(1)[0][0], max(map(filled_width, rows))
    for index, (cells, following) in enumerate(itertools.pairwise(rows)):
        if MASK in cells or width == 1:
            return index
        is_data, is_short = looks_like_data(following, rows[index + 2 :]), len(cells) < width
        if 2 * sum(map(bool, cells)) > filled:
            is_header = not (is_short and is_data is False)
        elif len(cells) < max(2, width - 1) or len(cells[0].split()) > _LONGEST_NAME:
            is_header = False
        elif is_data is None:
            is_gappy = any(following[1:]) and _has_usual_gaps(following[:filled], rows[index + 2 :])
            is_header = any(cells[1:]) or (any(cells) and is_gappy)
        else:
            is_header = is_data
        if is_header:
            return index
    return next(index for index, cells in enumerate(rows) if any(cells))


def _has_usual_gaps(cells: list[str], below: Sequence[list[str]]) -> bool:
    """Whether it has gaps as a row of data would. One above a full column is a missing name."""
    gaps = [place for place, cell in enumerate(cells) if not cell]
    is_full = (all(any(row[place : place + 1]) for row in below) for place in gaps)
    return bool(gaps) and (len(below) < 2 or not all(is_full))


def looks_like_data(cells: list[str], below: Sequence[list[str]]) -> bool | None:
    """Whether its cells are like those below them, in the columns of numbers. None is no sign."""
    counts = [int(cell) for cell in cells if cell.isdecimal() and len(cell) < 3]
    if MASK in cells or (len(counts) > 2 and counts == list(range(1, len(counts) + 1))):
        return False
    signs = []
    for place, cell in enumerate(cells):
        column = [row[place] for row in below or [cells] if place < len(row)]
        if has_value(cell) and holds_numbers(column):
            signs.append(is_number(cell) and (not _is_year(cell) or any(map(_is_year, column))))
    return 2 * sum(signs) > len(signs) if signs else None


def _is_year(cell: str) -> bool:
    return cell.isdecimal() and len(cell) == 4 and 1500 < int(cell) < 2200
