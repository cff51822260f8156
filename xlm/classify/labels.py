"""Which values in a column of labels are classes, and which only mark a row that has none."""

import re
import shlex
import statistics
from collections import Counter
from collections.abc import Mapping

from xlm.errors import DataError, listed

# What data sets and spreadsheets write where a row has no label, in lower case.
_SURE_MARKS = {"-100", "-", "?", "??", "???", "nan", "unlabeled", "unlabelled"}
# These are also the names of real classes: negative, no relation, no stance, North America.
_USUAL_MARKS = {"-1", "na", "n/a", "null"}
_POSSIBLE_MARKS = {"none", "unknown", "unk", "missing"}
_MARKS = _SURE_MARKS | _USUAL_MARKS | _POSSIBLE_MARKS
# A value is rare below this share of the median class's rows. The -1 of SNLI is on 2% of the
# rows at most, which is about 0.05 of a class.
_RARE = 0.25
_SHOWN_CLASSES = 12  # so that a message stays on a line or two
_WHOLE_NUMBER = re.compile(r"\+?(-?\d+)(\.0+)?")


def plain_label(label: str) -> str:
    """Write 1.0 and +1 as 1. pandas makes floats of a column in which one label is missing."""
    number = _WHOLE_NUMBER.fullmatch(label)
    return number[1] if number else label


def may_mean_no_label(label: str) -> bool:
    return plain_label(label).casefold() in _MARKS


def classes_among(counts: Mapping[str, int]) -> set[str]:
    """Return the classes, given how many rows have each value. Raise if that is in doubt."""
    spellings: dict[str, str] = {}
    merged: Counter[str] = Counter()
    for label in sorted(counts, key=len):
        spelling = spellings.setdefault(plain_label(label), label)
        merged[spelling] += counts[label]

    sure_classes = {label: rows for label, rows in merged.items() if not may_mean_no_label(label)}
    if not sure_classes:
        raise DataError(
            f"no row of --train has a label, but only {listed(merged)}. Train on a file with "
            "labels or, if those are the classes, name them with --labels."
        )
    classes = set(sure_classes)
    for label, rows in merged.items():
        if label not in sure_classes and _is_class(label, rows, sure_classes):
            classes.add(label)
    return classes


def _is_class(label: str, rows: int, classes: Mapping[str, int]) -> bool:
    """Judge a value that may mean no label, by the rows of the values that surely are classes."""
    mark = plain_label(label).casefold()
    others = {plain_label(name) for name in classes}
    are_numbers = all(map(_WHOLE_NUMBER.fullmatch, others))
    is_rare = rows < _RARE * statistics.median(classes.values())

    if mark in _SURE_MARKS:
        return mark == "-" and "+" in others
    # A number among words, or a word among numbers, is not of their kind.
    if are_numbers != (mark == "-1"):
        return False
    if len(others) == 1 or "-2" in others:
        return True

    # -1, 0 and 1 are the usual scale of sentiment.
    is_usual_class = mark in _POSSIBLE_MARKS or others == {"0", "1"}
    if is_usual_class and not is_rare:
        return True
    if is_rare and not is_usual_class:
        return False
    named = listed(map(shlex.quote, sorted(classes)), _SHOWN_CLASSES).replace(", ", " ")
    raise DataError(
        f"{rows:,} row(s) of --train have the label {label!r}, which may mean that they have none. "
        f"To leave them out, name the classes: --labels {named}. If it is a class, name it too."
    )
