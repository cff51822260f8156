"""Gold alignments, and the alignment error rate (AER) of Och and Ney (2003).

A gold link is sure or only possible. Missing a sure link is an error, and so is predicting a link
that is not even possible.
"""

from collections.abc import Sequence
from pathlib import Path

from xlm.align.gold_files import GoldFile, WrittenLink, read_gold
from xlm.errors import DataError

# The index of a word of the source, and that of a word of the target.
Link = tuple[int, int]

# Among this many pairs, some sentence's last word has a link.
_PAIRS_THAT_LINK_A_LAST_WORD = 50


class Gold:
    """The reference links for a list of sentence pairs."""

    def __init__(self, path: Path, sizes: Sequence[tuple[int, int]], base: int | None) -> None:
        """`sizes` are each pair's numbers of words. `base` is the first word's number, if known."""
        self._path = path
        self._sizes = sizes
        file = read_gold(path, sizes)
        if base is None:
            base = self._find_base(file)
        self._refuse_stray_links(file, base)

        self._sure: list[set[Link]] = [set() for _ in sizes]
        self._possible: list[set[Link]] = [set() for _ in sizes]  # with the sure ones
        for written in file.links:
            link = (written.source - base, written.target - base)
            if min(link) < 0:  # it only says that a word has no partner
                continue
            self._possible[written.pair].add(link)
            if written.is_sure:
                self._sure[written.pair].add(link)
        if not any(self._sure):
            raise DataError(f"{path} has no sure link, such as 0-0.")

    def scores(self, predicted: Sequence[Sequence[Link]]) -> dict[str, float]:
        """Score each pair's links, counted from 0. `aer_diagonal` is a baseline's AER."""
        diagonals = [_diagonal(*size) for size in self._sizes]
        scores = self._compare(predicted)
        scores["aer_diagonal"] = self._compare(diagonals)["aer"]
        return scores

    def _compare(self, predicted: Sequence[Sequence[Link]]) -> dict[str, float]:
        predicted_links = 0
        sure_links = 0
        sure_hits = 0
        possible_hits = 0
        for links, sure, possible in zip(predicted, self._sure, self._possible, strict=True):
            predicted_links += len(set(links))
            sure_links += len(sure)
            sure_hits += len(sure.intersection(links))
            possible_hits += len(possible.intersection(links))
        return {
            "aer": 1 - (sure_hits + possible_hits) / (predicted_links + sure_links),
            "precision": possible_hits / max(1, predicted_links),
            "recall": sure_hits / sure_links,
        }

    def _find_base(self, file: GoldFile) -> int:
        """Published sets count from 0 or from 1. Mostly, only one keeps each link in its pair."""
        strays_from_0 = len(self._stray_links(file, 0))
        strays_from_1 = len(self._stray_links(file, 1))
        if file.has_link_lines:
            # They count from 1, unless no last word is linked then, and a 0 is not meant as none.
            has_two_zeros = any(link.source == link.target == 0 for link in file.links)
            has_zero = any(0 in (link.source, link.target) for link in file.links)
            is_large = len(self._sizes) >= _PAIRS_THAT_LINK_A_LAST_WORD
            seems_from_0 = has_two_zeros or (has_zero and is_large)
            return 0 if seems_from_0 and not strays_from_0 else 1
        if file.links and not strays_from_0 and not strays_from_1:
            raise DataError(
                f"{self._path} does not show whether it counts words from 0 or from 1. Add "
                "--gold-base 0 or --gold-base 1."
            )
        return 0 if strays_from_0 <= strays_from_1 else 1

    def _stray_links(self, file: GoldFile, base: int) -> list[WrittenLink]:
        """Return the links that name no word, if the first word has the number `base`."""
        lowest = 0 if file.has_link_lines else base
        strays = []
        for link in file.links:
            source_words, target_words = self._sizes[link.pair]
            has_source = lowest <= link.source < source_words + base
            has_target = lowest <= link.target < target_words + base
            if not (has_source and has_target):
                strays.append(link)
        return strays

    def _refuse_stray_links(self, file: GoldFile, base: int) -> None:
        strays = self._stray_links(file, base)
        if not strays:
            return
        link = strays[0]
        source_words, target_words = self._sizes[link.pair]
        raise DataError(
            f"{self._path}, line {link.line} links {link.source}-{link.target}, in a pair of "
            f"{source_words} and {target_words} words that are counted from {base}. Are the links "
            "for these pairs, with the sides in this order, and for words split at spaces?"
        )


def _diagonal(source_words: int, target_words: int) -> list[Link]:
    """Link each word of the source to the target's word at the same relative position."""
    if target_words == 0:
        return []
    # Adding a half measures from the middle of the word.
    return [(i, int((i + 0.5) * target_words / source_words)) for i in range(source_words)]
