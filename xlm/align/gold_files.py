"""Reading gold links, as published sets write them: a line for each pair, or for each link."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from xlm.data.files import read_lines
from xlm.data.sniff import sniff_text
from xlm.errors import DataError

# The digits are limited, as `int` refuses very many.
_NUMBER = r"(\d{1,9})"
_CONFIDENCE = r"[01](?:\.\d*)?|\.\d+"
# Sure: 2-3, 2s3 and 2-3-S. Possible: 2p3, 2?3, 2-3-P and 2-3/P. A confidence may follow.
_JOINED_LINK = re.compile(
    rf"(?i){_NUMBER}([-sp?]){_NUMBER}(?:[-/:]?([sp]))?(?:[/:](?:{_CONFIDENCE}))?"
)
# The shared task of NAACL 2003: the pair, its two words, and perhaps S or P and a confidence.
_LINK_LINE = re.compile(
    rf"(?i){_NUMBER} {_NUMBER} {_NUMBER}(?: ([sp])(?:ure|ossible)?)?(?: (?:{_CONFIDENCE}))?"
)
# A few pairs may have no link at all. If more lack a line, the file covers only part of the data.
_TOLERATED_UNLINKED_PAIRS = 2
_TOLERATED_UNLINKED_SHARE = 0.05
_SHOWN_CHARACTERS = 40  # enough to recognise a word in an error message


@dataclass(frozen=True)
class WrittenLink:
    """A link with its words' numbers as the file has them."""

    line: int
    pair: int  # counted from 0
    source: int
    target: int
    is_sure: bool


@dataclass(frozen=True)
class GoldFile:
    links: list[WrittenLink]
    # With a line for each link, words count from 1 by convention, and 0 stands for no word.
    has_link_lines: bool


def read_gold(path: Path, sizes: Sequence[tuple[int, int]]) -> GoldFile:
    """`sizes` are each pair's numbers of words."""
    lines = list(read_lines(path, sniff_text(path, None)))
    first_line = next(filter(str.strip, lines), "")
    if _LINK_LINE.fullmatch(_with_single_spaces(first_line)):
        return GoldFile(_link_lines(path, lines, sizes), has_link_lines=True)
    return GoldFile(_pair_lines(path, lines, sizes), has_link_lines=False)


def _with_single_spaces(line: str) -> str:
    return " ".join(re.findall(r"[^\s,;\"]+", line))


def _pair_lines(
    path: Path, lines: list[str], sizes: Sequence[tuple[int, int]]
) -> list[WrittenLink]:
    # The links or the pairs may end in more blank lines.
    has_extra_pairs = any(size != (0, 0) for size in sizes[len(lines) :])
    has_extra_links = any(line.strip() for line in lines[len(sizes) :])
    if has_extra_pairs or has_extra_links:
        raise DataError(
            f"{path} has {len(lines):,} lines, but there are {len(sizes):,} pairs. Give a line of "
            "links for each pair, as in 0-0 1-2 2p1, or a line for each link, as in 1 2 3 S."
        )
    links = []
    for pair, line in enumerate(lines):
        for written in _with_single_spaces(line).split():
            match = _JOINED_LINK.fullmatch(written)
            if not match:
                raise DataError(
                    f"{path}, line {pair + 1}: {written[:_SHOWN_CHARACTERS]!r} is no link. "
                    "Write a sure one as 2-3, and a possible one as 2p3."
                )
            source, separator, target, mark = match.groups()
            is_sure = (mark or separator) not in "pP?"
            links.append(WrittenLink(pair + 1, pair, int(source), int(target), is_sure))
    return links


def _link_lines(
    path: Path, lines: list[str], sizes: Sequence[tuple[int, int]]
) -> list[WrittenLink]:
    rows = []
    for number, line in enumerate(lines, start=1):
        written = _with_single_spaces(line)
        if not written:
            continue
        match = _LINK_LINE.fullmatch(written)
        if not match:
            raise DataError(
                f"{path}, line {number}: {line[:_SHOWN_CHARACTERS]!r} is no link. Write the "
                "numbers of the pair and of its two words, and S or P, as in 1 2 3 S."
            )
        rows.append((number, int(match[1]), int(match[2]), int(match[3]), match[4] or "S"))

    first_pair = _first_pair_number(path, {row[1] for row in rows}, sizes)
    links = []
    for number, pair, source, target, mark in rows:
        links.append(WrittenLink(number, pair - first_pair, source, target, mark in "sS"))
    return links


def _first_pair_number(path: Path, numbers: set[int], sizes: Sequence[tuple[int, int]]) -> int:
    """Pairs count from 1. A set that was cut from a larger one may start anywhere."""
    lowest = min(numbers)
    highest = max(numbers)
    first = min(lowest, 1)
    if highest - lowest + 1 == len(sizes):
        first = lowest
    if highest - first >= len(sizes):
        raise DataError(
            f"{path} numbers its pairs from {lowest} to {highest}, but there are {len(sizes):,}. "
            "Give all of its pairs, and number them from 1 in their order."
        )
    linkable = [first + index for index, size in enumerate(sizes) if all(size)]
    unlinked = [number for number in linkable if number not in numbers]
    if len(unlinked) > max(_TOLERATED_UNLINKED_PAIRS, _TOLERATED_UNLINKED_SHARE * len(linkable)):
        raise DataError(
            f"{path} has no line for {len(unlinked):,} of the {len(sizes):,} pairs. Give only the "
            f"pairs that it covers, or a line such as `{unlinked[0]} 1 0` for one without links."
        )
    return first
