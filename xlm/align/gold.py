"""Gold alignments, and the alignment error rate (AER) of Och and Ney (2003)."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from xlm.data.files import read_lines
from xlm.data.sniff import sniff_text
from xlm.errors import DataError

Link = tuple[int, int]
_LINK = re.compile(r"(\d{1,9})([-p?])(\d{1,9})")


class Gold:
    def __init__(self, path: Path, sizes: Sequence[tuple[int, int]], base: int | None) -> None:
        """`sizes` are each pair's numbers of words. `base` is the first word's number, if known."""
        self._path = path
        lines = list(read_lines(path, sniff_text(path, None)))
        if any(map(sum, sizes[len(lines) :])) or any(map(str.strip, lines[len(sizes) :])):
            raise DataError(
                f"{path} has {len(lines):,} lines, but there are {len(sizes):,} pairs. Give a line "
                "of links for each pair, as in 0-0 1-2 2p1."
            )
        lines = (lines + [""] * len(sizes))[: len(sizes)]  # either may end in more blank lines
        self._links = [self._parse(n, line) for n, line in enumerate(lines, start=1)]
        if not any(is_sure for links in self._links for is_sure in links.values()):
            raise DataError(f"{path} has no sure link, such as 0-0.")
        self._base = self._find_base(sizes, base)

    def _parse(self, number: int, line: str) -> dict[Link, bool]:
        """Return whether each link is sure."""
        links: dict[Link, bool] = {}
        for written in line.split():
            if not (match := _LINK.fullmatch(written)):
                raise DataError(
                    f"{self._path}, line {number}: {written[:40]!r} is no link. Write a sure one "
                    "as 2-3, and a possible one as 2p3."
                )
            link = int(match[1]), int(match[3])
            links[link] = links.get(link, False) or match[2] == "-"
        return links

    def _find_base(self, sizes: Sequence[tuple[int, int]], given: int | None) -> int:
        """Published sets count from 0 or from 1. Only one of those keeps every link in its pair."""
        outside = {
            base: [
                f"line {number} links {i}-{j}, in a pair of {first} and {second} words"
                for number, (links, (first, second)) in enumerate(
                    zip(self._links, sizes, strict=True), 1
                )
                for i, j in links
                if not (0 <= i - base < first and 0 <= j - base < second)
            ]
            for base in ((0, 1) if given is None else (given,))
        }
        fitting = [base for base, faults in outside.items() if not faults]
        if not fitting:
            base = min(outside, key=lambda base: len(outside[base]))
            raise DataError(
                f"{self._path}, {outside[base][0]} that are counted from {base}. Are the links for "
                "these pairs, with the sides in this order, and for words split at spaces?"
            )
        if len(fitting) > 1:
            raise DataError(
                f"{self._path} does not show whether it counts words from 0 or from 1. Add "
                "--gold-base 0 or --gold-base 1."
            )
        return fitting[0]

    def scores(self, found: Sequence[Sequence[Link]]) -> dict[str, float]:
        n = Counter[str]()
        for links, gold in zip(found, self._links, strict=True):
            hits = [gold.get((i + self._base, j + self._base)) for i, j in links]
            n.update(found=len(links), wanted=sum(gold.values()), sure=hits.count(True))
            n.update(possible=len(hits) - hits.count(None))
        return {
            "aer": 1 - (n["sure"] + n["possible"]) / (n["found"] + n["wanted"]),
            "precision": n["possible"] / max(1, n["found"]),
            "recall": n["sure"] / n["wanted"],
        }


def diagonal(first: int, second: int) -> list[Link]:
    """Return the links of a floor: each word of the first side with the word at its place."""
    return [(i, int((i + 0.5) * second / first)) for i in range(first) if second]
