"""Finding the training rows that are in the validation data too, so that they can leave training.

As for the held-out slice, a row is known by either of its sides, or by its format's key.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from xlm.data.blocks import Block
from xlm.data.formats import TEXT, Source
from xlm.data.holdout import MOST_SHARE, SPARE_ROWS, identifying_texts
from xlm.data.reader import read_source

# A stock phrase, such as `yes` or a heading, is no longer than this.
_PHRASE_WORDS = 3
_PHRASE_BYTES = 30
# No sentence has more translations or references. A side with more partners is a canned answer.
_MOST_PARTNERS = 50


class Overlap(NamedTuple):
    texts: list[str]  # a training row that has any of these is in the validation data
    rows: list[int]  # how many of each training source's rows do
    sizes: list[int]  # all rows of each


def find_overlap(train: Sequence[Source], valid: Sequence[Source]) -> Overlap:
    """This holds the validation text in memory, and reads the training data once."""
    valid_texts: set[str] = set()
    for source in valid:
        for block in read_source(source):
            for texts in identifying_texts(block):
                valid_texts.update(texts)
            if _is_document(source):
                valid_texts.update(_lines(block.sides[0]))
    valid_texts = set(filter(str.strip, valid_texts))

    all_matches = [_Matches(source, valid_texts) for source in train]
    shared: set[str] = set()
    common: set[str] = set()
    for matches in all_matches:
        shared |= matches.texts()
        common |= matches.common_texts()
    shared -= common
    return Overlap(
        texts=sorted(shared),
        rows=[matches.rows_with(shared) for matches in all_matches],
        sizes=[matches.size for matches in all_matches],
    )


class _Matches:
    """The rows of one training source that have a text of the validation data."""

    def __init__(self, source: Source, valid_texts: set[str]) -> None:
        self.size = 0
        self._rows_by_texts: Counter[frozenset[str]] = Counter()
        self._distinct_rows: dict[str, set[int]] = {}  # their hashes, by text
        for block in read_source(source):
            self.size += len(block)
            if _is_document(source):
                self._add_passages(block, valid_texts)
            else:
                self._add_rows(block, valid_texts)

    def _add_rows(self, block: Block, valid_texts: set[str]) -> None:
        columns = identifying_texts(block)
        if all(map(valid_texts.isdisjoint, columns)):
            return
        for row in zip(*columns, strict=True):
            texts = frozenset(valid_texts.intersection(row))
            if texts:
                self._rows_by_texts[texts] += 1
            for text in texts:
                hashes = self._distinct_rows.setdefault(text, set())
                if len(hashes) <= _MOST_PARTNERS:
                    hashes.add(hash(row))

    def _add_passages(self, block: Block, valid_texts: set[str]) -> None:
        """Two files are cut into passages at other places, so their lines are compared."""
        for passage in block.sides[0]:
            lines = list(_lines([passage]))
            shared_lines = [line for line in lines if line in valid_texts]
            if 2 * sum(map(len, shared_lines)) > sum(map(len, lines)):
                self._rows_by_texts[frozenset([passage])] += 1

    def texts(self) -> set[str]:
        return set().union(*self._rows_by_texts)

    def common_texts(self) -> set[str]:
        """Return the texts that any sample of such data would have, which are no leak."""
        repeats: Counter[str] = Counter()
        for texts, rows in self._rows_by_texts.items():
            for text in texts:
                repeats[text] += rows
        most_partners = min(_MOST_PARTNERS, max(SPARE_ROWS, MOST_SHARE * self.size))
        common = set()
        for text, hashes in self._distinct_rows.items():
            is_stock_phrase = repeats[text] > SPARE_ROWS and _is_short(text)
            if is_stock_phrase or len(hashes) > most_partners:
                common.add(text)
        return common

    def rows_with(self, wanted: set[str]) -> int:
        return sum(rows for texts, rows in self._rows_by_texts.items() if texts & wanted)


def _is_short(text: str) -> bool:
    words = [word for word in text.split() if re.search(r"\w", word)]
    return len(words) <= _PHRASE_WORDS and len(text.encode()) <= _PHRASE_BYTES


def _is_document(source: Source) -> bool:
    return source.kind == TEXT and source.options.lines == "document"


def _lines(passages: Iterable[str]) -> Iterator[str]:
    for passage in passages:
        yield from map(str.strip, passage.split("\n"))
