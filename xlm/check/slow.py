"""The slower checks, which only `xlm check` makes: sizes, scripts, duplicates and overlap."""

import dataclasses
import functools
import hashlib
import re
import unicodedata
from collections import Counter, defaultdict
from typing import Any

import numpy as np

from xlm.check.base import MAX_REMEMBERED, SHOWN_PLACES, Check, Place, Problem, Rows, code_points

_LONG_LINE_WORDS = 200  # a longer line is a paragraph or a document, and no sentence
_QUANTILES = {"shortest": 0, "median": 0.5, "p95": 0.95, "longest": 1}
_STRAY_SHARE = 0.05  # a script with fewer of the letters than this is reported with its lines
_DIGEST_BITS = 64  # two of a billion lines seldom get the same digest


class Sizes(Check):
    """Counts lines, words and characters, and finds very long lines."""

    def __init__(self) -> None:
        self._lines_by_length: Counter[int] = Counter()  # the length is in words
        self._characters = 0
        self._words_in_line = 0  # so far; a long line comes in several rows
        self._long = Problem("long_lines", f"line(s) of over {_LONG_LINE_WORDS} words")

    def add(self, rows: Rows) -> None:
        self._characters += sum(map(len, rows.texts))
        for index, (text, ends_line) in enumerate(zip(rows.texts, rows.ends, strict=True)):
            self._words_in_line += len(text.split())
            if ends_line and self._words_in_line:
                self._lines_by_length[self._words_in_line] += 1
                if self._words_in_line > _LONG_LINE_WORDS:
                    self._long.add(rows, [index])
                self._words_in_line = 0

    def figures(self) -> dict[str, Any]:
        lines = self._lines_by_length.total()
        figures = {
            "lines": lines,
            "words": sum(length * count for length, count in self._lines_by_length.items()),
            "characters": self._characters,
        }
        lengths = sorted(self._lines_by_length) or [0]
        lines_up_to = np.cumsum([self._lines_by_length[length] for length in lengths])
        for name, share in _QUANTILES.items():
            figures[f"words_per_line_{name}"] = lengths[np.searchsorted(lines_up_to, share * lines)]
        return figures

    def problems(self) -> list[Problem]:
        return [self._long]


def digest_of(text: str) -> int:
    """Return a hash that is the same in every process, which Python's `hash` is not."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=_DIGEST_BITS // 8).digest())


class Duplicates(Check):
    """Counts duplicate lines: exactly in a small corpus, from a hash sample in a large one.

    The sample is the lines whose digest is below a limit, so it has all copies of a line or none.
    That limit is halved whenever there are more than `capacity` distinct lines to remember.
    """

    def __init__(self, capacity: int = MAX_REMEMBERED) -> None:
        self._capacity = capacity
        self._copies: dict[int, int] = {}  # by digest
        self._one_in = 1  # the sample has one distinct line in this many
        self._problem = Problem("duplicates", "line(s) that repeat an earlier one")

    def add(self, rows: Rows) -> None:
        limit = 2**_DIGEST_BITS // self._one_in
        for index, sides in enumerate(zip(*rows.sides, strict=True)):
            if not all(sides):
                continue
            digest = digest_of("\t".join(sides))
            if digest in self._copies:
                self._copies[digest] += 1
                self._problem.add(rows, [index])
            elif digest < limit:
                self._copies[digest] = 1

        while len(self._copies) > self._capacity:
            self._one_in *= 2
            limit //= 2
            self._copies = {digest: n for digest, n in self._copies.items() if digest < limit}

    def problems(self) -> list[Problem]:
        if self._one_in == 1:
            return [self._problem]
        repeats_in_sample = sum(self._copies.values()) - len(self._copies)
        estimated = dataclasses.replace(
            self._problem,
            # The repeats that were actually met are a lower bound.
            count=max(repeats_in_sample * self._one_in, self._problem.count),
            description=f"{self._problem.description} (estimated from a sample)",
        )
        return [estimated]


@functools.cache
def script_of(character: str) -> str | None:
    """Return a letter's script, which is the first word of nearly every Unicode name."""
    if unicodedata.category(character) not in ("Lu", "Ll", "Lo"):
        return None
    # NFKC turns a variant such as FULLWIDTH LATIN CAPITAL LETTER A into the ordinary letter.
    ordinary = unicodedata.normalize("NFKC", character)[0]
    first_word = unicodedata.name(ordinary, "UNKNOWN").split()[0]
    return "Han" if first_word == "CJK" else first_word.title()


class Scripts(Check):
    """Measures each script's share of the letters, and finds the lines with a rare script."""

    def __init__(self) -> None:
        self._letters: Counter[str] = Counter()  # by script
        # Which scripts are rare is known only at the end, so the lines of all are recorded.
        self._lines_with: dict[str, Problem] = {}

    def add(self, rows: Rows) -> None:
        counts = np.bincount(code_points(rows.texts))
        alphabets: defaultdict[str, str] = defaultdict(str)  # each script's letters in these rows
        for code in np.flatnonzero(counts).tolist():
            script = script_of(chr(code))
            if script:
                self._letters[script] += int(counts[code])
                alphabets[script] += chr(code)

        for script, alphabet in alphabets.items():
            new_problem = Problem(f"stray_{script.lower()}", f"line(s) with {script} letters")
            problem = self._lines_with.setdefault(script, new_problem)
            search = re.compile(f"[{alphabet}]").search
            problem.add(rows, [index for index, text in enumerate(rows.texts) if search(text)])

    def figures(self) -> dict[str, Any]:
        total = self._letters.total()
        return {f"script_{script}": count / total for script, count in self._letters.most_common()}

    def problems(self) -> list[Problem]:
        problems = []
        for script, count in self._letters.most_common():
            if count < _STRAY_SHARE * self._letters.total():
                problems.append(self._lines_with[script])
        return problems


class Overlap(Check):
    """Finds validation lines in the training data. Call `add` first, then `add_training`."""

    def __init__(self) -> None:
        self._unmatched: dict[str, Place] = {}  # the validation lines not yet met in training
        self._matched: list[Place] = []
        self._is_full = False

    def add(self, rows: Rows) -> None:
        for index, text in enumerate(rows.texts):
            if len(self._unmatched) >= MAX_REMEMBERED:
                self._is_full = True
            elif text.strip():
                self._unmatched.setdefault(text, rows.place(index))

    def add_training(self, rows: Rows) -> None:
        for text in self._unmatched.keys() & rows.texts:
            self._matched.append(self._unmatched.pop(text))

    def problems(self) -> list[Problem]:
        description = "validation line(s) that are also in the training data"
        if self._is_full:
            description += f", of the first {MAX_REMEMBERED:,}"
        problem = Problem(
            key="overlap",
            description=description,
            count=len(self._matched),
            places=sorted(self._matched)[:SHOWN_PLACES],
        )
        return [problem]
