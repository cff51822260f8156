"""How much text there is, and how long its lines are."""

from collections import Counter
from typing import Any

import numpy as np

from xlm.inspection.check import Check, Problem, Rows

_LONG_WORDS = 200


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
