"""Finding a table's label, and the one or two texts that it is for."""

import re
from collections.abc import Sequence
from pathlib import Path

from xlm.data.columns import TEXT_WORDS, asked_column, holds_text, is_header, words_in
from xlm.errors import DataError

# The likeliest first: a table of pairs may have a topic beside its label.
_LABEL_NAMES = (
    "gold label", "label", "labels", "class", "sentiment", "polarity", "intent", "emotion",
    "category", "topic", "target",
)  # fmt: skip
_TEXT_WORDS = TEXT_WORDS | {"premise", "hypothesis", "question", "answer", "passage", "review"}


def _name(cell: str) -> str:
    return " ".join(words_in(cell.casefold()))


def is_labelled_header(cells: list[str], below: Sequence[list[str]], asked: Sequence[str]) -> bool:
    """Also where a word that is no label stands over labels, beside other names."""
    below = [row for row in below if row != cells]
    are_names = all(re.fullmatch(r"[\w.-]*( [\w-]+)?", cell) for cell in cells)
    over_labels = any(
        all(row[column : column + 1] != [cell] for row in below)
        and (_name(cell) in _LABEL_NAMES or (are_names and cell and _repeats(below, column)))
        for column, cell in enumerate(cells)
    )
    return over_labels or is_header(cells, below, (), asked)


def choose_labelled_columns(
    path: Path,
    header: list[str] | None,
    rows: Sequence[list[str]],
    width: int,
    asked: Sequence[str],
) -> tuple[list[int], bool]:
    """The texts' columns and then the label's, and whether that is a guess."""
    listing = ", ".join(filter(None, header)) if header else f"1 to {width}"
    way_out = "Name them, the label last: --columns TEXT LABEL, or --columns FIRST SECOND LABEL."
    if asked:
        columns = [asked_column(path, name, header or [], width, listing) for name in asked]
        if len(columns) not in (2, 3) or len(set(columns)) < len(columns):
            raise DataError(f"classifying needs one or two texts and a label. {way_out}")
        return columns, False
    names = list(map(_name, header or []))
    repeating = [column for column in range(width) if _repeats(rows, column)]
    label = next((names.index(name) for name in _LABEL_NAMES if names.count(name) == 1), None)
    guessed = label is None
    if guessed and len(repeating) == 1:
        label = repeating[0]
    texts = [column for column in range(width) if column != label and holds_text(rows, column)]
    named = [c for c in texts if c < len(names) and _is_text_name(names[c])]
    named.sort(key=lambda column: names[column] == "hypothesis")
    # Beside the label, a column that repeats is its name, a split or a source.
    varied = [column for column in texts if column not in repeating] or texts
    chosen = named or varied
    if label is None or len(chosen) not in (1, 2):
        raise DataError(
            f"cannot tell the text and the label among the columns of {path} ({listing}). {way_out}"
        )
    return [*chosen, label], guessed or len(varied) > max(1, len(named))


def _is_text_name(name: str) -> bool:
    """As `text`, `sentence1` and `text_b` are, and `sentence1_parse` is not."""
    first, *rest = name.split() or [""]
    return first in _TEXT_WORDS and all(len(word) == 1 for word in rest)


def _repeats(rows: Sequence[list[str]], column: int) -> bool:
    cells = [row[column] for row in rows if column < len(row) and row[column]]
    is_short = sum(map(len, cells)) <= 30 * len(cells)
    return bool(cells) and is_short and 2 * len(set(cells)) <= len(cells)
