"""Gold alignments, and the alignment error rate (AER) of Och and Ney (2003).

A gold link is sure or only possible. Missing a sure link is an error, and so is predicting a link
that is not even possible.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from xlm.data.files import read_lines
from xlm.data.sniff import sniff_text
from xlm.errors import DataError

# The index of a word of the source, and that of a word of the target.
Link = tuple[int, int]

# 2-3 is sure, and 2p3 or 2?3 possible. The digits are limited, as `int` refuses very many.
_LINK = re.compile(r"(\d{1,9})([-p?])(\d{1,9})")
_SHOWN_CHARACTERS = 40  # enough to recognise a word in an error message


@dataclass(frozen=True)
class _GoldPair:
    source_words: int
    target_words: int
    sure: set[Link]
    possible: list[Link]  # every link, the sure ones too, in the file's order


class Gold:
    """The reference links for a list of sentence pairs, from a file with a line for each."""

    def __init__(self, path: Path, sizes: Sequence[tuple[int, int]], base: int | None) -> None:
        """`sizes` are each pair's numbers of words. `base` is the first word's number, if known."""
        self._path = path
        self._pairs = []
        for index, line in enumerate(self._read_lines(sizes)):
            self._pairs.append(self._parse(index + 1, line, sizes[index]))
        if not any(pair.sure for pair in self._pairs):
            raise DataError(f"{path} has no sure link, such as 0-0.")
        self._base = self._find_base(base)

    def scores(self, predicted: Sequence[Sequence[Link]]) -> dict[str, float]:
        """Score each pair's links, counted from 0. `aer_diagonal` is a baseline's AER."""
        diagonals = [_diagonal(pair.source_words, pair.target_words) for pair in self._pairs]
        scores = self._compare(predicted)
        scores["aer_diagonal"] = self._compare(diagonals)["aer"]
        return scores

    def _compare(self, predicted: Sequence[Sequence[Link]]) -> dict[str, float]:
        predicted_links = 0
        sure_links = 0
        sure_hits = 0
        possible_hits = 0
        for links, gold in zip(predicted, self._pairs, strict=True):
            renumbered = {(i + self._base, j + self._base) for i, j in links}
            predicted_links += len(renumbered)
            sure_links += len(gold.sure)
            sure_hits += len(renumbered.intersection(gold.sure))
            possible_hits += len(renumbered.intersection(gold.possible))
        return {
            "aer": 1 - (sure_hits + possible_hits) / (predicted_links + sure_links),
            "precision": possible_hits / max(1, predicted_links),
            "recall": sure_hits / sure_links,
        }

    def _read_lines(self, sizes: Sequence[tuple[int, int]]) -> list[str]:
        """Return a line for each pair. The links or the pairs may end in more blank lines."""
        lines = list(read_lines(self._path, sniff_text(self._path, None)))
        has_extra_pairs = any(size != (0, 0) for size in sizes[len(lines) :])
        has_extra_links = any(line.strip() for line in lines[len(sizes) :])
        if has_extra_pairs or has_extra_links:
            raise DataError(
                f"{self._path} has {len(lines):,} lines, but there are {len(sizes):,} pairs. Give "
                "a line of links for each pair, as in 0-0 1-2 2p1."
            )
        while len(lines) < len(sizes):
            lines.append("")
        return lines[: len(sizes)]

    def _parse(self, number: int, line: str, size: tuple[int, int]) -> _GoldPair:
        sure = set()
        possible = []
        for written in line.split():
            match = _LINK.fullmatch(written)
            if not match:
                raise DataError(
                    f"{self._path}, line {number}: {written[:_SHOWN_CHARACTERS]!r} is no link. "
                    "Write a sure one as 2-3, and a possible one as 2p3."
                )
            source, mark, target = match.groups()
            link = (int(source), int(target))
            possible.append(link)
            if mark == "-":
                sure.add(link)
        source_words, target_words = size
        return _GoldPair(source_words, target_words, sure, list(dict.fromkeys(possible)))

    def _find_base(self, stated_base: int | None) -> int:
        """Published sets count from 0 or from 1. Only one of those keeps every link in its pair."""
        bases = [0, 1] if stated_base is None else [stated_base]
        faults = {base: self._links_out_of_range(base) for base in bases}
        best_base = min(bases, key=lambda base: len(faults[base]))
        if faults[best_base]:
            raise DataError(
                f"{self._path}, {faults[best_base][0]} that are counted from {best_base}. Are the "
                "links for these pairs, with the sides in this order, and for words split at "
                "spaces?"
            )
        if stated_base is None and not faults[0] and not faults[1]:
            raise DataError(
                f"{self._path} does not show whether it counts words from 0 or from 1. Add "
                "--gold-base 0 or --gold-base 1."
            )
        return best_base

    def _links_out_of_range(self, base: int) -> list[str]:
        """Describe each link that names no word, if the first word has the number `base`."""
        faults = []
        for number, pair in enumerate(self._pairs, start=1):
            for i, j in pair.possible:
                if not (0 <= i - base < pair.source_words and 0 <= j - base < pair.target_words):
                    faults.append(
                        f"line {number} links {i}-{j}, in a pair of {pair.source_words} and "
                        f"{pair.target_words} words"
                    )
        return faults


def _diagonal(source_words: int, target_words: int) -> list[Link]:
    """Link each word of the source to the target's word at the same relative position."""
    if target_words == 0:
        return []
    # Adding a half measures from the middle of the word.
    return [(i, int((i + 0.5) * target_words / source_words)) for i in range(source_words)]
