"""The slower checks, which only `xlm check` makes: sizes, scripts and duplicates."""

import dataclasses
import functools
import hashlib
import re
import unicodedata
from collections import Counter
from typing import Any

import numpy as np

from xlm.check.inspection import MOST_REMEMBERED, Check, Problem, Rows, code_points

_LONG_WORDS = 200
_STRAY_SHARE = 0.05  # a script with fewer of the letters than this is reported with its lines


class Sizes(Check):
    def __init__(self) -> None:
        self._lengths: Counter[int] = Counter()  # of lines, in words
        self._characters = self._words_in_line = 0
        self._long = Problem("long_lines", f"line(s) of over {_LONG_WORDS} words")

    def add(self, rows: Rows) -> None:
        (texts,) = rows.sides
        self._characters += sum(map(len, texts))
        for index, (text, ends) in enumerate(zip(texts, rows.ends, strict=True)):
            self._words_in_line += len(text.split())
            if ends and self._words_in_line:
                self._lengths[self._words_in_line] += 1
                if self._words_in_line > _LONG_WORDS:
                    self._long.add(rows, [index])
                self._words_in_line = 0

    def figures(self) -> dict[str, Any]:
        lengths = sorted(self._lengths) or [0]
        lines = np.cumsum([self._lengths[length] for length in lengths])
        shares = {"shortest": 0, "median": 0.5, "p95": 0.95, "longest": 1}
        return {
            "lines": self._lengths.total(),
            "words": sum(length * count for length, count in self._lengths.items()),
            "characters": self._characters,
            **{
                f"words_per_line_{name}": lengths[np.searchsorted(lines, share * lines[-1])]
                for name, share in shares.items()
            },
        }

    def problems(self) -> list[Problem]:
        return [self._long]


def digest_of(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())


class Duplicates(Check):
    """Counts duplicate lines: exactly in a small corpus, from a hash sample in a large one."""

    def __init__(self) -> None:
        self._counts: dict[int, int] = {}
        self._halvings = 0
        self._problem = Problem("duplicates", "line(s) that repeat an earlier one")

    def add(self, rows: Rows) -> None:
        threshold, counts = 1 << (64 - self._halvings), self._counts
        for index, sides in enumerate(zip(*rows.sides, strict=True)):
            if all(sides) and (digest := digest_of("\t".join(sides))) < threshold:
                counts[digest] = counts.get(digest, 0) + 1
                if counts[digest] > 1:
                    self._problem.add(rows, [index])
        while len(self._counts) > MOST_REMEMBERED:
            self._halvings, threshold = self._halvings + 1, threshold // 2
            self._counts = {digest: n for digest, n in self._counts.items() if digest < threshold}

    def problems(self) -> list[Problem]:
        if not self._halvings:
            return [self._problem]
        estimate = (sum(self._counts.values()) - len(self._counts)) << self._halvings
        description = f"{self._problem.description} (estimated from a sample)"
        count = max(estimate, self._problem.count)
        return [dataclasses.replace(self._problem, count=count, description=description)]


@functools.cache
def script_of(character: str) -> str | None:
    """Return a letter's script, which is the first word of nearly every Unicode name."""
    if unicodedata.category(character) not in ("Lu", "Ll", "Lo"):
        return None
    words = unicodedata.name(unicodedata.normalize("NFKC", character)[0], "UNKNOWN").split()
    return "Han" if words[0] == "CJK" else words[0].title()


class Scripts(Check):
    def __init__(self) -> None:
        self._letters: Counter[str] = Counter()
        self._lines: dict[str, Problem] = {}

    def add(self, rows: Rows) -> None:
        (texts,) = rows.sides
        counts = np.bincount(code_points(texts))
        present: dict[str, str] = {}
        for code in counts.nonzero()[0].tolist():
            if script := script_of(chr(code)):
                self._letters[script] += int(counts[code])
                present[script] = present.get(script, "") + chr(code)
        for script, letters in present.items():
            blank = Problem(f"stray_{script.lower()}", f"line(s) with {script} letters")
            found = map(re.compile(f"[{letters}]").search, texts)
            self._lines.setdefault(script, blank).add(rows, (i for i, m in enumerate(found) if m))

    def figures(self) -> dict[str, Any]:
        total = self._letters.total()
        return {f"script_{name}": count / total for name, count in self._letters.most_common()}

    def problems(self) -> list[Problem]:
        rare = _STRAY_SHARE * self._letters.total()
        return [self._lines[name] for name, count in self._letters.most_common() if count < rare]


def slow_checks(sides: int) -> list[Check]:
    return [Duplicates()] if sides > 1 else [Sizes(), Scripts(), Duplicates()]
